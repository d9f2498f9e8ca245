"""A tuned model's export is its base with our changes and nothing else, and an adapter can be trained on from."""

import json
import re
import shutil

import pytest
import torch
from helpers import GPT, ROOT, assert_equal, options, records, summary
from safetensors.torch import load_file, save_file
from tiny_base import BRACKETS, COMPOSITES, PAIRS, SPECIAL, make_base, sharegpt, write_jsonl

import train
from utils.build import build_model, load_data
from utils.errors import Refusal
from utils.finetune.template import stops_of
from utils.model.weights import load_weights
from utils.ownership import RUN_MARK
from utils.run.origin import weights_at
from utils.stored.migrate import migrate, with_old_defaults

FULL = {"adapter": None, "lora_r": None, "lora_dropout": None}
TOKENS = torch.arange(5, 25)[None]


def tuned(job, **changes):
    """A model whose trained weights have all moved, and its tokenizer."""
    o = options(**job | changes)
    tokenizer = load_data(o).tokenizer
    o.vocab_size = tokenizer.size
    model = build_model(o, torch.device("cpu"), tokenizer).eval()
    for p in model.parameters():
        if p.requires_grad:
            p.data += 0.02 * torch.randn_like(p)
    return model, tokenizer, o


def exported(job, folder, **changes):
    model, tokenizer, _ = tuned(job, **changes)
    model.export(folder, tokenizer)
    torch.testing.assert_close(*model.logits_here_and_in(folder, TOKENS), atol=1e-4, rtol=0)
    return tokenizer


def export_run(checkpoint, folder):
    """--export, in this process."""
    state = train.load_state(checkpoint / "state.pt")
    state.model.export(folder, state.about.tokenizer)
    (folder / RUN_MARK).touch()


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def weights(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def distance(out):
    return float(re.search(r"logits are within (\S+) of the run's", out)[1])


def test_the_models_own_files_keep_their_bytes_and_no_other_is_exported(job, tmp_path):
    base = make_base(tmp_path / "base", template=BRACKETS)
    edit(base / "generation_config.json", temperature=0.9, eos_token_id=[7, 0])  # which transformers would not save
    edit(base / "tokenizer_config.json", padding_side="left", model_max_length=77)
    edit(base / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    (base / "modeling_own.py").write_text("from .layers import Layer")
    for name in ("LICENSE", "preprocessor_config.json", "tokenizer.model", "layers.py"):
        (base / name).write_text("{}")
    theirs = {file.name: file.read_bytes() for file in base.iterdir() if file.suffix != ".safetensors"}
    for name in ("service-account.json", "notes.txt", "vocab.txt", "upload.py", "README.md", "other.model", "a.jinja"):
        (base / name).write_text("{}")
    exported(job, tmp_path / "out", base_model=base, chat_template=None, **FULL)
    ours = {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir() if file.suffix != ".safetensors"}
    assert ours == theirs


def files_with(text, folder):
    return [file.name for file in folder.rglob("*") if file.is_file() and str(text).encode() in file.read_bytes()]


def test_a_fine_tunes_export_names_no_folder_and_no_access_token(job, tmp_path):
    base = make_base(tmp_path / "base")
    edit(base / "config.json", _name_or_path=str(base))
    edit(base / "tokenizer_config.json", special_tokens_map_file=f"{base}/map.json", use_auth_token="made-up")
    exported(job, tmp_path / "out", base_model=base)
    assert files_with(tmp_path, tmp_path / "out") == files_with("made-up", tmp_path / "out") == []


def test_an_export_has_no_path_and_serves_as_its_run_does(run, job, tmp_path):
    shutil.copy(ROOT / "docs/examples/gpt.py", tmp_path)
    model, data = f"--model={tmp_path}/gpt.py:GPT", f"--data={ROOT / 'data'}"
    own = {"model": f"{tmp_path}/gpt.py:GPT", "tokenizer": job["base_model"] / "tokenizer.json", "max_steps": 2}
    run("a", base=GPT, cache_dir=tmp_path / "cache", lr=0.0123, eval_rows=None, **own)
    run.command("--init_from=a", model, "--export=out")
    assert not any(part in (tmp_path / "out/options.json").read_text() for part in ("/", "0.0123"))

    assert "Name the text with --data" in run.command("--init_from=out", model, "--eval", code=2).err
    run.command("--init_from=out", model, "--eval", data, "--logdir=scored")
    assert summary(tmp_path / "scored")["valid_loss"] == summary(tmp_path / "a")["valid_loss"]
    run.command("--init_from=out", model, data, "--max_steps=2", "--stop_at_step=1", "--logdir=b")
    run.command("--resume", "--logdir=b", model)


def test_new_tokens_a_template_and_a_stop_are_added_to_the_bases_settings(job, tmp_path):
    from transformers import AutoTokenizer, GenerationConfig

    base = make_base(tmp_path / "base", special=SPECIAL[:1])
    edit(base / "generation_config.json", eos_token_id=[7, 0], top_k=3, do_sample=True)
    edit(base / "tokenizer_config.json", padding_side="left", chat_template=BRACKETS, added_tokens_decoder={})
    (base / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    ours = exported(
        job, tmp_path / "out", base_model=base, special_tokens="{eos_token: <|im_end|>}", add_tokens=["[x]"]
    )
    theirs, asked = AutoTokenizer.from_pretrained(tmp_path / "out"), [{"role": "user", "content": "a [x]"}]
    assert theirs.apply_chat_template(asked, add_generation_prompt=True)["input_ids"] == ours.encode_prompt("a [x]")
    assert (theirs.padding_side, theirs.eos_token, len(theirs)) == ("left", "<|im_end|>", ours.size)
    assert "[x]" in theirs.get_added_vocab()
    generation = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (generation.eos_token_id, generation.top_k) == ([7, 0, theirs.eos_token_id], 3)


@pytest.mark.parametrize(("kind", "form"), [("gemma3", {}), ("gemma3", FULL), ("qwen3_5", {}), ("mistral3", FULL)])
def test_a_vision_language_base_keeps_its_towers_and_its_architecture(job, tmp_path, kind, form):
    base = make_base(tmp_path / "base", kind, **COMPOSITES[kind])
    exported(job, tmp_path / "out", base_model=base, **form)
    before, after = weights(base), weights(tmp_path / "out")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert before.keys() == after.keys() and changed and any("vis" in name for name in before)
    assert all("language_model" in name or "lm_head" in name for name in changed)
    assert (base / "config.json").read_bytes() == (tmp_path / "out/config.json").read_bytes()


def test_every_default_adapter_of_a_hybrid_model_gets_a_gradient(job, tmp_path):
    layout = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}
    model = tuned(job, base_model=make_base(tmp_path / "base", "jamba", **layout))[0]
    model(TOKENS, TOKENS)[0].backward()
    assert all(p.grad is not None and p.grad.any() for p in model.parameters() if p.requires_grad)


def test_layers_are_chosen_by_a_regular_expression_or_as_a_released_run_chose_them(job, tmp_path):
    base = make_base(tmp_path / "base", "gemma3", **COMPOSITES["gemma3"])
    model, _, _ = tuned(
        job, base_model=base, lora_target_modules=r"model.language_model.layers.[\d]+.mlp.(up|down)_proj"
    )
    assert len(model.adapted) == 4
    assert migrate({"format": 1, "options": {}, "resolved": {"base_model": "a"}})["resolved"]["legacy_layers"]
    assert any("vision" in name for name in tuned(job, base_model=base, legacy_layers=True)[0].adapted)


@pytest.mark.parametrize("legacy", [False, True])
def test_fused_experts_are_written_as_the_base_has_them(job, tmp_path, legacy):
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    base = make_base(tmp_path / "base", "qwen2_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    exported(job, tmp_path / "out", base_model=base, legacy_layers=legacy, lora_dropout=0)
    before, after = weights(base), weights(tmp_path / "out")
    assert before.keys() == after.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before if ".experts." in name) == legacy


def test_both_adapters_of_fused_experts_are_saved_and_a_released_checkpoint_may_lack_one(job, tmp_path, said):
    sizes = {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    base = make_base(tmp_path / "base", "qwen2_moe", num_experts=4, num_experts_per_tok=2, **sizes)
    first, model = (tuned(job, base_model=base, legacy_layers=True, lora_dropout=0)[0] for _ in range(2))
    load_weights(model, first.state_dict(), complete=True)
    assert_equal(list(model.parameters()), list(first.parameters()))

    released = {"base": first.base_digest, "model": first.state_dict()}
    released["model"] = {name: x for name, x in released["model"].items() if "base_layer" not in name}
    model.expect(released)
    load_weights(model, released["model"], complete=True)
    assert "so those start anew" in said.text


def test_the_config_of_a_released_run_trains_the_layers_that_it_did(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("base_model: a\n# Derived:\n")
    assert train.parse_args([f"--config={config}"]).legacy_layers
    assert not train.parse_args([f"--config={config}", "--base_model=b"]).legacy_layers


@pytest.mark.parametrize("layout", ["shards", "pickled"])
def test_a_bfloat16_base_in_another_layout(job, tmp_path, layout):
    from transformers import AutoModelForCausalLM

    base = make_base(tmp_path / "base", "gemma3_text", width=40, head_dim=16)  # bfloat16 rounds the root of 40
    net = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    tensors = {name: x.clone() for name, x in net.state_dict().items()}
    net.save_pretrained(tmp_path / "new", max_shard_size="30KB")
    (base / "model.safetensors").unlink()
    shutil.copytree(tmp_path / "new", base, dirs_exist_ok=True)
    if layout == "pickled":
        for file in base.glob("model*"):
            file.unlink()
        torch.save(tensors | {"unused": torch.ones(3)}, base / "pytorch_model.bin")
    exported(job, tmp_path / "out", base_model=base, lora_target_modules="q_proj")
    after = weights(tmp_path / "out")
    assert {name for name in tensors if name in after and after[name].dtype == torch.float32} == {
        f"model.layers.{i}.self_attn.q_proj.weight" for i in range(2)
    }
    assert "unused" in after if layout == "pickled" else len(list((tmp_path / "out").glob("model-*"))) > 1


@pytest.mark.parametrize("pretrained", [True, False])
def test_an_export_says_how_far_it_is_and_may_be_bfloat16(run, job, tmp_path, pretrained):
    run("a", max_steps=2, **{"base": job} if pretrained else {})
    (tmp_path / "job.yaml").write_text("bf16: true")  # the precision of training, and not of the export
    exact = distance(run.command("--config=job.yaml", "--init_from=a", "--export=full").out)
    rounded = distance(run.command("--init_from=a", "--export=half", "--bf16").out)
    assert exact < 1e-4 < rounded < 0.5
    full, half = weights(tmp_path / "full"), weights(tmp_path / "half")
    assert all(tensor.dtype == torch.float32 for tensor in full.values())
    assert all(half[name].dtype == torch.bfloat16 and torch.equal(half[name], full[name].bfloat16()) for name in full)
    assert not pretrained or json.loads((tmp_path / "half/config.json").read_text())["dtype"] == "bfloat16"


def test_a_change_to_rope_keeps_the_rest_of_it_or_is_refused(job, tmp_path):
    base = make_base(tmp_path / "base", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    scaling = {"rope_type": "linear", "factor": 2.0}
    for name in ("rope_scaling", "rope_parameters"):
        model = tuned(job, base_model=base, model_config={name: scaling})[0]
        assert model.net.config.rope_parameters == scaling | {"rope_theta": 5e5}
    gemma = make_base(tmp_path / "gemma", "gemma3_text", head_dim=16)
    with pytest.raises(Refusal, match="for each kind of layer, so give rope_parameters"):
        tuned(job, base_model=gemma, model_config={"rope_theta": 10})


def with_unlearnt_end(base):
    tensors = weights(base)
    table = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    table[1:9] = table[1].clone()
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    return base


def test_the_output_layer_is_trained_if_the_end_is_unlearnt_unless_the_layers_are_given(job, tmp_path, said):
    def whole(**changes):
        return [name for name in tuned(job, **changes)[0].state_dict() if ".lora_" not in name]

    base = with_unlearnt_end(make_base(tmp_path / "base"))
    tied = with_unlearnt_end(make_base(tmp_path / "tied", tie_word_embeddings=True))
    assert (whole(), whole(base_model=base)) == ([], ["lm_head.weight"])
    assert whole(base_model=tied) == ["model.embed_tokens.weight"]
    assert "leaves out" not in said.text
    stored = with_old_defaults({"adapter": "lora"}, 1)["lora_modules_to_save"]
    assert whole(base_model=base, lora_modules_to_save=stored) == [] and "leaves out lm_head" in said.text


def test_an_unlearnt_end_is_learnt_across_a_resume_and_exported(run, job, tmp_path):
    base = with_unlearnt_end(make_base(tmp_path / "base"))
    data = write_jsonl(tmp_path / "one.jsonl", [sharegpt(*PAIRS[1])])
    run.resumes_exactly([29], base=job, base_model=base, data=data, val_set_size=0, max_steps=30, batch_size=1)
    export_run(tmp_path / "broken/checkpoint-30", tmp_path / "out")
    asking = f"--generate={PAIRS[1][0]}", "--temperature=0"
    assert run.command("--init_from=out/adapter", "--base_model=base", *asking).out == PAIRS[1][1] + "\n"


# Adapters


def their_adapter(base, folder, **settings):
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "up_proj"]} | settings)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for p in model.parameters():
        if p.requires_grad:
            p.data += 0.05 * torch.randn_like(p)
    model.save_pretrained(folder)
    return model


def export_adapter(adapter, folder):
    """--init_from=ADAPTER --export=FOLDER, in this process."""
    stored = weights_at(adapter).saved
    names = "base_model", "adapter", "lora_r", "lora_alpha", "lora_target_modules", "lora_modules_to_save"
    job = {name: stored["options"][name] for name in names}
    model, tokenizer, _ = tuned(job, data=ROOT / "data", tgt_len=16, init_from=adapter)
    model.expect(stored)
    load_weights(model, stored["model"], complete=True)
    model.export(folder, tokenizer)


def test_our_own_adapter_goes_on_from_its_loss_and_resumes_without_its_folder(run, job, tmp_path):
    job = job | {"base_model": make_base(tmp_path / "base", "gpt2", SPECIAL[:1]), "max_steps": 3}  # tied, and grown
    run("a", base=job)
    export_run(tmp_path / "a/checkpoint-3", tmp_path / "out")
    with pytest.raises(Refusal, match="is a peft adapter. Give --init_from"):
        tuned(job, base_model=tmp_path / "out/adapter")
    bare = job | dict.fromkeys(("adapter", "lora_r", "chat_template")) | {"max_steps": 1, "lr": 0}
    run("still", base=bare, init_from="out/adapter")
    assert summary(tmp_path / "still")["valid_loss"] == summary(tmp_path / "a")["valid_loss"]

    run("straight", base=job, lora_model_dir="out/adapter")
    run("broken", base=job, init_from="out/adapter/adapter_model.safetensors", stop_at_step=1)
    shutil.rmtree(tmp_path / "out")
    run.command("--resume", "--logdir=broken")
    assert records(tmp_path / "straight") == records(tmp_path / "broken") != records(tmp_path / "a")
    assert summary(tmp_path / "straight")["fingerprint"] == summary(tmp_path / "broken")["fingerprint"]


def test_an_adapter_or_more_training_on_text_keeps_the_template_the_stop_and_the_config(run, job, tmp_path):
    run("a", base=job, model_config="{rope_theta: 10}", max_steps=2)
    export_run(tmp_path / "a/checkpoint-2", tmp_path / "first")
    run.command("--init_from=first/adapter", f"--base_model={job['base_model']}", "--export=second")
    for name in ("config.json", "generation_config.json", "chat_template.jinja", "model.safetensors"):
        assert (tmp_path / "first" / name).read_bytes() == (tmp_path / "second" / name).read_bytes()

    text = {"data": ROOT / "data/valid.txt", "tgt_len": 8, "max_steps": 2, "max_eval_steps": 1, "max_new_tokens": 1}
    run("on", base=text, base_model=job["base_model"], init_from="a", stop_at_step=1)
    run.command("--resume", "--logdir=on")
    export_run(tmp_path / "on/checkpoint-2", tmp_path / "third")
    assert stops_of(tmp_path / "third") == [0, SPECIAL.index("<|im_end|>")]


@pytest.mark.parametrize(("kind", "targets"), [("gemma3", "all-linear"), ("qwen3_5", ["q_proj", "v_proj"])], ids=str)
def test_anothers_adapter_for_a_vision_language_base(tmp_path, kind, targets):
    import peft
    from transformers import AutoModelForImageTextToText as Whole

    base = make_base(tmp_path / "base", kind, **COMPOSITES[kind])
    theirs = peft.get_peft_model(Whole.from_pretrained(base), peft.LoraConfig(target_modules=targets))
    for name, p in theirs.named_parameters():
        if "lora_B" in name and "language_model" in name:  # as training on text leaves it
            p.data.normal_(std=0.05)
    theirs.save_pretrained(tmp_path / "adapter")
    export_adapter(tmp_path / "adapter", tmp_path / "out")
    ours = Whole.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "modules_to_save": ["lm_head"]},
        {"layers_to_transform": [1]},
        {"target_modules": "all-linear"},
    ],
    ids=str,
)
def test_anothers_adapter_gives_pefts_logits(run, job, tmp_path, settings):
    from transformers import AutoModelForCausalLM

    theirs = their_adapter(job["base_model"], tmp_path / "adapter", **settings)
    if "use_rslora" in settings:  # one case is enough for the command line
        run.command("--init_from=adapter", "--export=out")
    else:
        export_adapter(tmp_path / "adapter", tmp_path / "out")
    ours = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits, atol=1e-4, rtol=0)


def test_an_adapter_that_cannot_go_on_is_refused_with_a_remedy(run, job, tmp_path):
    their_adapter(job["base_model"], tmp_path / "dora", use_dora=True)
    with pytest.raises(Refusal, match="use_dora=True. Merge it"):
        weights_at(tmp_path / "dora")
    their_adapter(job["base_model"], tmp_path / "cut")
    assert "--lora_r cannot change (4 → 2)" in run("a", base=job, init_from="cut", code=2).err
    (tmp_path / "cut/adapter_model.safetensors").write_bytes(b"x")
    with pytest.raises(Refusal, match="not a whole adapter"):
        weights_at(tmp_path / "cut")
    with pytest.warns(UserWarning):
        their_adapter(job["base_model"], tmp_path / "head", target_modules=["q_proj", "lm_head"])
    with pytest.raises(Refusal, match="merge_and_unload"):
        export_adapter(tmp_path / "head", tmp_path / "out")
    tied = make_base(tmp_path / "tied", tie_word_embeddings=True)
    with pytest.warns(UserWarning):
        their_adapter(tied, tmp_path / "apart", modules_to_save=["lm_head"])
    with pytest.raises(Refusal, match="apart, which the base ties"):
        export_adapter(tmp_path / "apart", tmp_path / "out")

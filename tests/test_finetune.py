"""Pretrained models in the loop: LoRA, QLoRA, ReLoRA and exports, on a tiny random Llama and GPT-2."""

import shutil
from argparse import Namespace

import pytest
import torch
from helpers import (
    ROOT,
    SHARED,
    assert_same_run,
    assert_same_training,
    needs_cuda,
    needs_shared,
    options,
    records,
    saved,
    saved_steps,
    skip_without_bfloat16,
    summary,
)
from safetensors.torch import load_file
from tiny_base import PAIRS, SPECIAL, make_base, sharegpt, write_jsonl
from utils.optim.pruning import prune_moments

import train
from utils.errors import Refusal
from utils.finetune.frozen import FrozenLinear
from utils.model.build import build_model
from utils.optim.schedules import relora_factor
from utils.run import device
from utils.text.corpus import load_corpus

RELORA = {"relora_steps": 4, "relora_warmup_steps": 2, "relora_anneal_steps": 2}
INT8, NF4 = {"load_in_8bit": True}, {"load_in_4bit": True, "adapter": "qlora"}
MOMENTS8 = {"optim": "adamw_8bit", "lora_r": 64, "lora_alpha": 64}  # smaller tensors would get float32 moments
FULL = {"adapter": None, "lora_r": None, "lora_dropout": None, "lr": 0.003}
TEXT = {"data": ROOT / "data", "dataset": None, "chat_template": None, "sample_packing": None, "val_set_size": None}
WEIGHT = "model.layers.0.self_attn.q_proj.weight"


def build(job, **changes):
    o = options(**job | {"lora_dropout": 0} | changes)
    corpus = load_corpus(o)
    o.vocab_size = corpus.tokenizer.size
    torch.manual_seed(0)
    model = build_model(o, torch.device("cpu"), corpus.tokenizer)
    for name, p in model.named_parameters():
        if "lora_B" in name:
            p.data.normal_(0, 0.02)
    return model, corpus, o


def total_loss(model, batches):
    return sum(model(batch.inputs, batch.targets, None, *batch.layout)[0] for batch in batches)


def plain(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("form", [{}, INT8, NF4, MOMENTS8, INT8 | MOMENTS8, NF4 | MOMENTS8], ids=str)
def test_relora_resumes_before_on_and_after_a_restart_and_across_two(run, job, tmp_path, form):
    run.resumes_exactly([3, 4, 5, 9], base=job, eval_interval=4, **RELORA, **form)
    for name in ("adapter/adapter_model.safetensors", "relora/model.safetensors"):
        a, b = (tmp_path / folder / "checkpoint-8" / name for folder in ("straight", "broken"))
        assert a.read_bytes() == b.read_bytes()


FEATURES = [
    FULL,
    {"sample_packing": False, "micro_batch_size": 1},
    TEXT | {"tgt_len": 16},
    RELORA | {"bf16": True, "relora_cpu_offload": True},
    INT8 | {"fp16": True, "gradient_checkpointing": True},
    {"train_on_inputs": True, "add_tokens": "Yes.", "parse_special_tokens": True, "eot_tokens": "<|im_end|>"},
    {"warmup_steps": None, "warmup_ratio": 0.7, "saves_per_epoch": 2, "bf16": "auto"},
    {"ema": 0.9, "optim": "muon", "param_groups": '[{match: "*lora_B*", lr_scale: 4}]'},
]


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: ",".join(feature))
def test_each_kind_of_fine_tuning_resumes_exactly(run, job, tmp_path, feature):
    run.resumes_exactly([5], base=job, eval_interval=4, **feature)
    run("without", base=job)
    assert summary(tmp_path / "without")["fingerprint"] != summary(tmp_path / "broken")["fingerprint"]


def test_text_with_a_bos_and_documents_among_chats_resume_exactly(run, job, tmp_path):
    base, text = make_base(tmp_path / "base", bos=True), write_jsonl(tmp_path / "a.jsonl", [{"text": "It is 2."}] * 40)
    entries = [{"path": str(job["data"])}, {"path": str(text), "type": "completion"}]
    for changes in (TEXT | {"data": text, "tgt_len": 8}, {"data": None, "dataset": None, "datasets": entries}):
        run.resumes_exactly([5], base=job, base_model=base, **changes)
        for name in ("straight", "broken"):
            shutil.rmtree(tmp_path / name)


@needs_cuda
@pytest.mark.parametrize("feature", [*FEATURES, RELORA | INT8 | MOMENTS8, RELORA | NF4], ids=str)
def test_fine_tuning_resumes_exactly_on_cuda(run, job, feature):
    skip_without_bfloat16(feature)
    run.resumes_exactly([5], base=job, device="cuda", **feature)


def test_workers_and_a_kill_inside_a_restart_cost_no_bit(run, job, tmp_path):
    exact = {"base": job, "exact_reduce": True, "micro_batch_size": 1, "resume": True, **RELORA, **INT8}
    run("straight", **exact)
    run("broken", workers=2, stop_at_step=5, **exact)
    kill = "from utils.run import relora\nbefore(relora, 'prune_moments', lambda *_: send(signal.SIGKILL))"
    run("broken", code=-9, edit=kill, **exact)
    assert saved_steps(tmp_path / "broken") == [4, 5]
    run("broken", **exact)
    assert_same_run(tmp_path / "straight", tmp_path / "broken")


def test_two_workers_resume_exactly_on_ddp(run, job):
    run.resumes_exactly([5], base=job, workers=2, **RELORA)


def test_checkpointing_and_observing_change_no_bit(run, job, tmp_path):
    run("a", base=job, eval_interval=0, **NF4)
    run("b", base=job, eval_interval=1, gradient_checkpointing=True, **NF4)
    assert_same_training(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_and_unpacked_losses_equal_transformers_own(job, tmp_path, kind):
    base = make_base(tmp_path / kind, kind)
    losses, gradients = [], []
    for packing in (True, False):
        model, chats, o = build(job, base_model=base, sample_packing=packing, **FULL)
        batches = [chats.train_batch(o, i) for i in range(chats.batches_per_epoch(o))]
        losses.append(total_loss(model.eval(), batches) / sum(batch.n_targets for batch in batches))
        gradients.append(torch.autograd.grad(losses[-1], model.net.get_input_embeddings().weight)[0])
    theirs, total = plain(base), 0
    for sample in chats.splits["train"]:
        ids = torch.tensor(sample.ids).long()[None]
        labels = ids.masked_fill(~torch.tensor(sample.trained), -100)
        total = total + theirs(ids, labels=labels).loss * int(sample.trained.sum())
    expected = total / sum(batch.n_targets for batch in batches)
    expected.backward()
    for loss, gradient in zip(losses, gradients, strict=True):
        assert abs(loss.item() - expected.item()) < 1e-5
        torch.testing.assert_close(gradient, theirs.get_input_embeddings().weight.grad)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize(("form", "tolerance"), [({}, 1e-6), (INT8, 2e-3), (NF4, 3e-2)], ids=str)
def test_a_merge_reaches_the_live_layer_and_keeps_the_loss(job, tmp_path, kind, form, tolerance):
    model, chats, o = build(job, base_model=make_base(tmp_path / kind, kind), **RELORA, **form)
    batches = [chats.train_batch(o, 0)]
    name, layer = next(iter(model.adapted.items()))
    A, B = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    B.data *= 10
    update, old_A, x = 8 * (B @ A).detach(), A.detach().clone(), torch.randn(50, 64)
    loss, before, weight = total_loss(model.eval(), batches), layer.base_layer(x), model.exact_weight(name).clone()
    model.merge()
    assert total_loss(model, batches).item() == pytest.approx(loss.item(), rel=tolerance)
    torch.testing.assert_close(model.exact_weight(name) - weight, update.T if kind == "gpt2" else update)
    assert (layer.base_layer(x) - before - x @ update.T).norm() < 0.2 * (x @ update.T).norm()
    assert not B.any() and not torch.equal(A, old_A)


@pytest.mark.parametrize(("form", "tolerance"), [("int8", 0.01), ("nf4", 0.11)])
@pytest.mark.parametrize("shape", [(8, 128), (16, 16), (48, 80), (7, 100), (6, 33), (7, 33)], ids=str)
def test_a_quantised_layer_of_any_shape_stays_near_its_weight(form, tolerance, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expanded = FrozenLinear(weight, None, form, torch.device("cpu")).expand()
    assert 0 < (expanded - weight).norm() < tolerance * weight.norm()


@pytest.mark.parametrize(("form", "tolerance"), [(INT8, 0.05), (NF4, 0.6)], ids=str)
def test_a_quantised_base_has_nearly_the_exact_gradient(job, form, tolerance):
    gradients = []
    for model, chats, o in (build(job), build(job, **form)):
        total_loss(model, [chats.train_batch(o, 0)]).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert 0 < (gradients[0] - gradients[1]).norm() < tolerance * gradients[0].norm()


def test_restarts_write_their_files_and_raise_the_rank(run, job, tmp_path):
    run("a", base=job, keep=0, **RELORA, **NF4)
    weight = base = load_file(job["base_model"] / "model.safetensors")[WEIGHT]
    for folder in (tmp_path / "a/checkpoint-4", tmp_path / "a/checkpoint-8"):
        adapter = load_file(folder / "adapter/adapter_model.safetensors")
        A, B = (adapter["base_model.model." + WEIGHT.replace("weight", f"lora_{x}.weight")] for x in "AB")
        weight = weight + 8 * B @ A  # never rounded to 4 bits
        torch.testing.assert_close(load_file(folder / "relora/model.safetensors")[WEIGHT], weight)
    assert torch.linalg.matrix_rank(weight - base, rtol=1e-5) == 4 > job["lora_r"]
    for state in saved(tmp_path / "a", 8)["optimizer"]["state"].values():
        for moment in (state["exp_avg"], state["exp_avg_sq"]):
            assert (moment == 0).sum() == int(0.9 * moment.numel())
    assert plain(tmp_path / "a/checkpoint-8/relora").state_dict()[WEIGHT].equal(saved(tmp_path / "a")["model"][WEIGHT])


def test_rotation_spares_the_newest_pair(run, job, tmp_path):
    run("a", base=job, keep=2, save_interval=1, max_steps=11, eval_interval=0, **RELORA)
    assert saved_steps(tmp_path / "a") == [8, 10, 11]


def test_the_rate_dips_around_each_restart(run, job, tmp_path):
    o = Namespace(relora_steps=10, relora_warmup_steps=4, relora_anneal_steps=3)
    t = [1] * 8 + [2 / 3, 1 / 3] + [0, 1 / 4, 2 / 4, 3 / 4, 1, 1, 1, 1, 2 / 3, 1 / 3, 0]
    assert [relora_factor(o, step) for step in range(21)] == pytest.approx([0.001 + 0.999 * x for x in t])
    run("a", base=job, scheduler="constant", warmup_steps=0, max_steps=7, **RELORA)
    assert [r["lr"] for r in records(tmp_path / "a")] == pytest.approx([0.01] * 3 + [0.005005, 1e-5, 0.005005, 0.01])


def test_8_bit_moments_are_pruned_by_value():
    import bitsandbytes as bnb

    p = torch.nn.Parameter(torch.zeros(64, 64))
    p.grad = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(-2, 0, 64)[:, None]
    optimizer = bnb.optim.AdamW8bit([p])
    optimizer.step()
    state = optimizer.state[p]

    def values(n):
        return bnb.functional.dequantize_blockwise(
            state[f"state{n}"], absmax=state[f"absmax{n}"], code=state[f"qmap{n}"], blocksize=256
        )

    before = values(1), values(2)
    prune_moments(optimizer, [p], 0.75)
    for old, new in zip(before, (values(1), values(2)), strict=True):
        kept = new != 0
        assert kept.sum() == 1024 and torch.equal(new[kept], old[kept])
        assert old[kept].abs().min() >= old[~kept].abs().max()


@pytest.mark.parametrize(
    ("kind", "special", "changes"),
    [("llama", SPECIAL, {}), ("llama", SPECIAL, RELORA), ("llama", SPECIAL, FULL), ("gpt2", SPECIAL[:1], {})],
    ids=["lora", "relora", "full", "gpt2 with new tokens"],
)
def test_exported_logits_match(run, job, tmp_path, kind, special, changes):
    from peft import PeftModel
    from transformers import AutoTokenizer

    base = make_base(tmp_path / "base", kind, special)
    run("a", base=job, base_model=base, eval_interval=0, **changes)
    run.command("--init_from=a", "--export=out")
    state = train.load_state(tmp_path / "a/checkpoint-10/state.pt")
    tokenizer, asked = AutoTokenizer.from_pretrained(tmp_path / "out"), [{"role": "user", "content": PAIRS[0][0]}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert ids[0].tolist() == state.tokenizer.encode_prompt(PAIRS[0][0])
    expected, exported = state.model.eval().net(ids).logits, plain(tmp_path / "out")
    torch.testing.assert_close(exported(ids).logits, expected, atol=1e-4, rtol=0)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in exported.generation_config.eos_token_id
    assert (tmp_path / "out/adapter").exists() == (not changes)
    if not changes:
        model = plain(base)
        model.resize_token_embeddings(len(tokenizer))
        adapted = PeftModel.from_pretrained(model, tmp_path / "out/adapter")
        torch.testing.assert_close(adapted(ids).logits, expected, atol=1e-4, rtol=0)


def test_merge_lora_exports_unless_the_load_is_quantised(run, job, tmp_path):
    run("a", base=job, **NF4)
    assert "quantised load" in run.command("--merge_lora", "--logdir=a", code=2).err
    run.command("--merge_lora", "--logdir=a", "--no_load_in_4bit")
    run.command("--export=b", "--init_from=a")
    assert (tmp_path / "a/merged/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


@pytest.mark.parametrize("special", [SPECIAL, SPECIAL[:1]], ids=["known tokens", "new tokens"])
def test_an_overfitted_model_stops_at_its_end_of_turn(run, job, tmp_path, special):
    data = write_jsonl(tmp_path / "two.jsonl", [sharegpt(*PAIRS[1]), sharegpt(*PAIRS[6])])
    base = make_base(tmp_path / "base", special=special)
    run("a", base=job, base_model=base, data=data, val_set_size=0, lora_r=8, max_steps=60)
    data.unlink()
    for question, answer in (PAIRS[1], PAIRS[6]):
        assert run.command("--init_from=a", f"--generate={question}", "--temperature=0").out == answer + "\n"


def test_generation_with_a_cache_equals_recomputation_and_outlasts_the_context(job):
    model, _, _ = build(job)
    read, text = model.eval().reader(0), [5, 6, 7]
    with torch.no_grad():
        for ids in (text[:], [8], [9]):
            text += ids * (ids != text)
            torch.testing.assert_close(read(ids), model.net(torch.tensor([text])).logits[0, -1].log_softmax(-1))
        assert read([4] * 300).isfinite().all()


def test_a_checkpoint_carries_its_merges_and_checks_its_base(run, job, tmp_path):
    shutil.copytree(job["base_model"], tmp_path / "base")
    run("a", base=job, base_model="base", eval_interval=0, **RELORA, **INT8)
    assert not any("embed" in name for name in saved(tmp_path / "a")["model"])
    run.command("--eval", "--init_from=a", "--logdir=scored")
    assert summary(tmp_path / "scored")["valid_loss"] == summary(tmp_path / "a")["valid_loss"]
    run("next", base=job, init_from="a", lr=0, max_steps=1)  # no ReLoRA now
    assert summary(tmp_path / "next")["valid_loss"] == summary(tmp_path / "a")["valid_loss"]

    make_base(tmp_path / "base", seed=1)
    assert "is not the base" in run.command("--resume", "--logdir=a", "--max_steps=11", code=2).err
    run.command("--resume", "--logdir=a", "--max_steps=11", f"--base_model={job['base_model']}")  # moved


def test_a_restarts_model_is_a_whole_base_and_one_without_a_tokenizer_is_refused(run, job, tmp_path):
    run("a", base=job, base_model=make_base(tmp_path / "gpt2", "gpt2"), max_steps=4, **RELORA)
    merged = tmp_path / "a/checkpoint-4/relora"
    run("b", base=job, base_model=merged, eval=True, val_set_size=None)
    run.command(
        "--eval", "--init_from=a", "--logdir=c", f"--data={shutil.copy(job['data'], tmp_path)}", "--dataset=chat"
    )
    assert summary(tmp_path / "b")["valid_loss"] == pytest.approx(summary(tmp_path / "c")["valid_loss"], abs=1e-5)
    for file in merged.glob("tokenizer*"):
        file.unlink()
    assert "has no tokenizer" in run("d", base=job, base_model=merged, code=2).err


def test_relora_can_be_turned_off_and_the_adapter_cannot(run, job):
    run("a", base=job, stop_at_step=5, **RELORA)
    run.command("--resume", "--logdir=a", "--relora_steps=0", "--stop_at_step=6")
    assert "ReLoRA" not in run.command("--resume", "--logdir=a").out
    assert "cannot be taken off" in run.command("--resume", "--logdir=a", "--adapter=none", code=2).err


def test_using_the_bare_base_is_announced(run, job):
    assert "no checkpoint, so this is" in run("typo", base=job, generate="hi", tgt_len=None).err
    assert "has no checkpoint" in run("typo", base=job, generate="hi", resume=True, code=2).err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--relora_steps=5", "restarts an adapter"),
        ("--adapter=lora --relora_steps=5 --lr_scheduler=one_cycle", "one_cycle"),
        ("--adapter=qlora", "needs a 4-bit base"),
        ("--adapter=qlora --load_in_8bit", "qlora is 4-bit"),
        ("--adapter=lora --load_in_8bit --load_in_4bit", "exclude each other"),
        ("--load_in_8bit", "cannot learn"),
        ("--lora_r=4", "no adapter"),
        ("--n_layer=4", "--n_layer: --base_model brings its own"),
        ("--base_model=none --adapter=lora", "add --base_model"),
        *((f"--{name}=x", f"--{name}: .*not offered") for name in ("fsdp", "deepspeed", "gptq", "hub_model_id")),
        ("--load_4bit", "load_in_4bit"),
        ("--max_packed_sequence_len=2048", "sample_packing"),
        ("--datasets=[{path:a}]", "--datasets"),
        ("--adapter=lora --lora_target_modules=qproj", "no such layer as qproj. Choose from: q_proj"),
        ("--sequence_len=129", "128 tokens at most"),
    ],
)
def test_refusals(run, job, tmp_path, line, message):
    common = f"--base_model={job['base_model']}", f"--data={ROOT / 'data'}", "--sequence_len=16", "--logdir=a"
    with pytest.raises(Refusal, match=message):
        raise Refusal(run.command(*common, *line.split(), code=2).err)
    assert not (tmp_path / "a").exists()


def test_without_the_extra_the_message_says_what_to_install(run, job):
    assert (
        "pip install '.[hf]'" in run("a", base=job, code=2, edit="import sys; sys.modules['transformers'] = None").err
    )


def test_notices(run, job):
    out = run("a", base=job, max_steps=1, trust_remote_code=True, flash_attention=True).out
    assert "warning: --trust_remote_code" in out and "falls back to torch's fused attention" in out
    assert "optim=adamw" in out
    o = options(**job | INT8)
    device.adapt(o, torch.device("mps"))
    assert not o.load_in_8bit


@needs_shared
def test_the_example_runs_as_a_config_and_as_flags(run, job, tmp_path):
    import yaml

    example = SHARED / "examples/relora.yaml"
    keys = yaml.safe_load(example.read_text())
    inline = [
        f"--{k}={yaml.safe_dump(v, default_flow_style=True).removesuffix('...' + chr(10)).strip()}"
        for k, v in keys.items()
    ]
    assert vars(train.parse_args(inline)) == vars(train.parse_args([f"--config={example}"])) | {"config": None}
    chats = keys["datasets"][0] | {"path": str(SHARED / "corpora/chat/conversations.json")}
    small = f"--base_model={job['base_model']}", f"--datasets={[chats]}", "--sequence_len=128", "--stop_at_step=2"
    run.command(f"--config={example}", *small)
    assert len(records(tmp_path / "out/relora")) == 2

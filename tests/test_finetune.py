"""Pretrained models in the loop: LoRA, QLoRA, ReLoRA and exports, on a tiny random Llama and GPT-2."""

import shutil
import sys
from argparse import Namespace
from contextlib import closing

import pytest
import torch
from helpers import (
    ROOT,
    SHARED,
    Runner,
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

import train
from utils import hub
from utils.build import build_model, load_data
from utils.config.resolve import resolve
from utils.errors import Refusal
from utils.finetune import adapters
from utils.finetune.frozen import FrozenLinear
from utils.model.weights import load_weights
from utils.optim.schedules import relora_factor
from utils.run import device

RELORA = {"relora_steps": 4, "relora_warmup_steps": 2, "relora_anneal_steps": 2}
INT8, NF4 = {"load_in_8bit": True}, {"load_in_4bit": True, "adapter": "qlora"}
MOMENTS8 = {"optim": "adamw_8bit", "lora_r": 64, "lora_alpha": 64}  # smaller tensors would get float32 moments
FULL = {"adapter": None, "lora_r": None, "lora_dropout": None, "lr": 0.003}
TEXT = {"data": ROOT / "data", "dataset": None, "chat_template": None, "sample_packing": None, "val_set_size": None}
WEIGHT = "model.layers.0.self_attn.q_proj.weight"


def build(job, **changes):
    o = options(**job | {"lora_dropout": 0} | changes)
    corpus = load_data(o)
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


@pytest.fixture(scope="module")
def relora_job(job):
    """A 4-bit run with restarts after steps 4 and 8."""
    return job | RELORA | NF4 | {"keep": 0, "scheduler": "constant", "warmup_steps": 0, "relora_prune_ratio": 0.75}


@pytest.fixture(scope="module")
def relora_run(tmp_path_factory, relora_job):
    """Its folder. A test that writes must copy it."""
    runner = Runner(tmp_path_factory.mktemp("once"))
    with closing(runner):
        runner("a", base=relora_job)
    return runner.folder / "a"


def assert_same_restart(a, b):
    for name in ("adapter/adapter_model.safetensors", "relora/model.safetensors"):
        assert (a / "checkpoint-8" / name).read_bytes() == (b / "checkpoint-8" / name).read_bytes()


def test_relora_resumes_on_and_after_a_restart(run, job, tmp_path):
    run.resumes_exactly([4, 5], base=job, max_steps=8, eval_interval=4, workers=2, **RELORA)
    assert_same_restart(tmp_path / "straight", tmp_path / "broken")


def test_4_bit_relora_resumes_across_two_restarts_and_checkpointing_changes_no_bit(run, relora_job, relora_run):
    observed = relora_job | {"eval_interval": 3, "gradient_checkpointing": True}
    run("b", base=observed, stop_at_step=3)
    run("b", base=observed, resume=True)
    assert_same_training(relora_run, run.folder / "b")
    assert_same_restart(relora_run, run.folder / "b")


UNPACKED = {"sample_packing": False, "micro_batch_size": 1}
BY_EPOCH = {"warmup_steps": None, "warmup_ratio": 0.7, "saves_per_epoch": 2}
OPTIMISING = {"ema": 0.9, "optim": "muon", "param_groups": '[{match: "*lora_B*", lr_scale: 4}]'}
FEATURES = {
    "full": FULL | UNPACKED | BY_EPOCH | {"bf16": "auto"},
    "bf16": RELORA | {"bf16": True, "relora_cpu_offload": True},
    "fp16": INT8 | OPTIMISING | {"fp16": True, "gradient_checkpointing": True},
}


@pytest.mark.parametrize("feature", FEATURES.values(), ids=FEATURES)
def test_each_kind_of_fine_tuning_on_chats_resumes_exactly(run, job, feature):
    run.resumes_exactly([4], base=job, max_steps=6, **feature)


def test_text_with_a_bos_resumes_exactly(run, job, tmp_path):
    base = make_base(tmp_path / "base", bos=True)
    text = write_jsonl(tmp_path / "a.jsonl", [{"text": "It is 2."}] * 40)
    run.resumes_exactly([2], base=job | TEXT, base_model=base, data=text, tgt_len=8, max_steps=4)


ON_CUDA = TEXT | {"tgt_len": 16}, RELORA | INT8 | MOMENTS8, RELORA | NF4


@needs_cuda
@pytest.mark.parametrize("feature", [*FEATURES.values(), *ON_CUDA], ids=str)
def test_fine_tuning_resumes_exactly_on_cuda(run, job, feature):
    skip_without_bfloat16(feature)
    run.resumes_exactly([5], base=job, device="cuda", **feature)


def test_workers_and_a_kill_inside_an_8_bit_restart_cost_no_bit(run, job, tmp_path):
    exact = {"base": job, "exact_reduce": True, "micro_batch_size": 1, "resume": True, "max_steps": 9}
    exact |= RELORA | INT8 | MOMENTS8
    run("straight", **exact)
    run("broken", workers=2, stop_at_step=5, **exact)
    kill = "from utils.finetune import adapters\nbefore(adapters, 'prune_moments', lambda *_: send(signal.SIGKILL))"
    run("broken", code=-9, edit=kill, **exact)
    assert saved_steps(tmp_path / "broken") == [4, 5]
    run("broken", **exact)
    assert_same_run(tmp_path / "straight", tmp_path / "broken")


@pytest.mark.parametrize(("checkpointing", "n_calls"), [(False, 1), (True, 2)])
def test_gradient_checkpointing_runs_each_layer_again(job, checkpointing, n_calls):
    model, chats, o = build(job, gradient_checkpointing=checkpointing)
    calls = []
    model.net.model.layers[1].self_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    total_loss(model, [chats.train_batch(o, 0)]).backward()
    assert len(calls) == n_calls


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_lora_dropout_acts_in_training_only(job, dropout):
    model, chats, o = build(job, lora_dropout=dropout)
    batches = [chats.train_batch(o, 0)]
    assert (total_loss(model, batches) != total_loss(model, batches)) == bool(dropout)
    assert total_loss(model.eval(), batches) == total_loss(model, batches)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_and_unpacked_losses_equal_transformers_own(job, tmp_path, kind):
    base = make_base(tmp_path / kind, kind)
    losses, gradients = [], []
    for packing in (True, False):
        model, chats, o = build(job, base_model=base, sample_packing=packing, **FULL)
        batches = [chats.train_batch(o, i) for i in range(chats.batches_per_epoch(o))]
        assert (len(chats.plan) < len(chats.splits["train"])) == packing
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


@pytest.mark.parametrize(
    ("kind", "form", "tolerance"), [("llama", {}, 1e-6), ("llama", INT8, 2e-3), ("gpt2", NF4, 3e-2)], ids=str
)
def test_a_merge_reaches_the_live_layer_and_keeps_the_loss(job, tmp_path, kind, form, tolerance):
    model, chats, o = build(job, base_model=make_base(tmp_path / kind, kind), **RELORA, **form)
    batches = [chats.train_batch(o, 0)]
    name, layer = next(iter(model.adapted.items()))
    A, B = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    B.data *= 10
    update, old_A, x = 8 * (B @ A).detach(), A.detach().clone(), torch.randn(50, 64)
    loss, before, weight = total_loss(model.eval(), batches), layer.base_layer(x), model.exact_weight(name).clone()
    assert torch.equal(adapters.update(layer), layer.get_delta_weight("default"))
    model.restart(4, Namespace(state={}), attach=lambda *_: None)
    assert total_loss(model, batches).item() == pytest.approx(loss.item(), rel=tolerance)
    torch.testing.assert_close(model.exact_weight(name) - weight, update.T if kind == "gpt2" else update)
    assert (layer.base_layer(x) - before - x @ update.T).norm() < 0.2 * (x @ update.T).norm()
    assert not B.any() and not torch.equal(A, old_A)


@pytest.mark.parametrize(("form", "tolerance"), [("int8", 0.01), ("nf4", 0.11)])
@pytest.mark.parametrize("shape", [(8, 128), (16, 16), (48, 80), (6, 33)], ids=str)
def test_a_quantised_layer_of_any_shape_stays_near_its_weight(form, tolerance, shape):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    expanded = FrozenLinear(weight, None, form, torch.device("cpu")).weight
    assert 0 < (expanded - weight).norm() < tolerance * weight.norm()


@pytest.mark.parametrize(("form", "tolerance"), [(INT8, 0.05), (NF4, 0.6)], ids=str)
def test_a_quantised_base_has_nearly_the_exact_gradient(job, form, tolerance):
    gradients = []
    for model, chats, o in (build(job), build(job, **form)):
        total_loss(model, [chats.train_batch(o, 0)]).backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))
    assert 0 < (gradients[0] - gradients[1]).norm() < tolerance * gradients[0].norm()


def test_restarts_write_their_files_and_raise_the_rank(job, relora_run):
    weight = base = load_file(job["base_model"] / "model.safetensors")[WEIGHT]
    for folder in (relora_run / "checkpoint-4", relora_run / "checkpoint-8"):
        adapter = load_file(folder / "adapter/adapter_model.safetensors")
        A, B = (adapter["base_model.model." + WEIGHT.replace("weight", f"lora_{x}.weight")] for x in "AB")
        weight = weight + 8 * B @ A  # never rounded to 4 bits
        torch.testing.assert_close(load_file(folder / "relora/model.safetensors")[WEIGHT], weight)
    assert torch.linalg.matrix_rank(weight - base, rtol=1e-5) == 4 > job["lora_r"]
    for state in saved(relora_run, 8)["optimizer"]["state"].values():
        for moment in (state["exp_avg"], state["exp_avg_sq"]):
            assert (moment == 0).sum() == int(0.75 * moment.numel())
    assert options(**job | RELORA).relora_prune_ratio == 0.9
    assert plain(relora_run / "checkpoint-8/relora").state_dict()[WEIGHT].equal(saved(relora_run)["model"][WEIGHT])


def test_keep_never_removes_the_newest_restarts_checkpoint(run, job, tmp_path):
    # At a high rate the loss may rise, and the last healthy checkpoint is kept too.
    run("a", base=job, keep=2, save_interval=1, max_steps=11, eval_interval=0, lr=1e-4, **RELORA)
    assert saved_steps(tmp_path / "a") == [8, 10, 11]


def test_the_rate_dips_around_each_restart(relora_run):
    o = Namespace(relora_steps=10, relora_warmup_steps=4, relora_anneal_steps=3)
    t = [1] * 8 + [2 / 3, 1 / 3] + [0, 1 / 4, 2 / 4, 3 / 4, 1, 1, 1, 1, 2 / 3, 1 / 3, 0]
    assert [relora_factor(o, step) for step in range(21)] == pytest.approx([0.001 + 0.999 * x for x in t])
    dip = [0.005005, 1e-5, 0.005005]
    assert [r["lr"] for r in records(relora_run)] == pytest.approx([0.01] * 3 + dip + [0.01] + dip)


def test_8_bit_moments_are_pruned_by_value():
    hub.import_bitsandbytes("functional", "This test")  # a plain import may ask the hub for a kernel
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
    adapters.prune_moments(state, p.shape, 0.75)
    for old, new in zip(before, (values(1), values(2)), strict=True):
        kept = new != 0
        assert kept.sum() == 1024 and torch.equal(new[kept], old[kept])
        assert old[kept].abs().min() >= old[~kept].abs().max()


@pytest.mark.parametrize(
    ("kind", "special", "changes"),
    [("llama", SPECIAL, {}), ("llama", SPECIAL, RELORA), ("gpt2", SPECIAL[:1], {})],
    ids=["lora", "relora", "gpt2 with new tokens"],
)
def test_exported_logits_match(job, tmp_path, kind, special, changes):
    from peft import PeftModel
    from transformers import AutoTokenizer

    base = make_base(tmp_path / "base", kind, special)
    ours, chats, _ = build(job, base_model=base, **changes)
    ours.export(tmp_path / "out", chats.tokenizer)
    tokenizer, asked = AutoTokenizer.from_pretrained(tmp_path / "out"), [{"role": "user", "content": PAIRS[0][0]}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    assert ids[0].tolist() == chats.tokenizer.encode_prompt(PAIRS[0][0])
    expected, exported = ours.eval().net(ids).logits, plain(tmp_path / "out")
    torch.testing.assert_close(exported(ids).logits, expected, atol=5e-4, rtol=0)  # a merge rounds otherwise
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in exported.generation_config.eos_token_id
    assert (tmp_path / "out/adapter").exists() == (not changes)
    if not changes:
        model = plain(base)
        model.resize_token_embeddings(len(tokenizer))
        adapted = PeftModel.from_pretrained(model, tmp_path / "out/adapter")
        torch.testing.assert_close(adapted(ids).logits, expected, atol=1e-4, rtol=0)


def test_merge_lora_exports_unless_the_load_is_quantised(run, relora_run, tmp_path):
    shutil.copytree(relora_run, tmp_path / "a")
    assert "quantised load" in run.command("--merge_lora", "--logdir=a", code=2).err
    run.command("--merge_lora", "--logdir=a", "--no_load_in_4bit")
    weight = load_file(tmp_path / "a/merged/model.safetensors")[WEIGHT]
    last = saved(relora_run)["model"]
    A, B = (last[WEIGHT.replace("weight", f"lora_{x}.weight")] for x in "AB")
    torch.testing.assert_close(weight, last[WEIGHT] + 8 * B @ A)


def test_an_overfitted_model_stops_at_a_new_end_of_turn(run, job, tmp_path):
    data = write_jsonl(tmp_path / "two.jsonl", [sharegpt(*PAIRS[1]), sharegpt(*PAIRS[6])])
    base = make_base(tmp_path / "base", special=SPECIAL[:1])
    run("a", base=job, base_model=base, data=data, val_set_size=0, lora_r=8, max_steps=60)
    data.unlink()
    question, answer = PAIRS[6]
    assert run.command("--init_from=a", f"--generate={question}", "--temperature=0").out == answer + "\n"


def test_generation_with_a_cache_equals_recomputation_and_outlasts_the_context(job):
    model, _, _ = build(job)
    read = model.eval().reader(0)

    def recomputed(text):
        return model.net(torch.tensor([text])).logits[0, -1].log_softmax(-1)

    with torch.no_grad():
        torch.testing.assert_close(read([5, 6, 7]), recomputed([5, 6, 7]))
        torch.testing.assert_close(read([8]), recomputed([5, 6, 7, 8]))
        torch.testing.assert_close(read([9]), recomputed([5, 6, 7, 8, 9]))
        long = list(range(200))
        torch.testing.assert_close(read(long), recomputed(long[-64:]))  # half of the context


def test_a_checkpoint_carries_its_merges_and_checks_its_base(job, relora_run, tmp_path):
    checkpoint = saved(relora_run)
    assert not any("embed" in name for name in checkpoint["model"])
    model, chats, o = build(job, base_model=shutil.copytree(job["base_model"], tmp_path / "moved"), **NF4)  # no ReLoRA
    model.expect(checkpoint)
    load_weights(model, checkpoint["model"], complete=True)
    batches = list(chats.eval_batches(o, "valid"))
    loss = total_loss(model.eval(), batches).item() / sum(batch.n_targets for batch in batches)
    assert loss == pytest.approx(summary(relora_run)["valid_loss"], abs=1e-5)
    with pytest.raises(Refusal, match="is not the base"):
        build(job, base_model=make_base(tmp_path / "other", seed=1), **NF4)[0].expect(checkpoint)


def test_a_restarts_model_is_a_whole_base_and_one_without_a_tokenizer_is_refused(job, tmp_path):
    model, chats, o = build(job, base_model=make_base(tmp_path / "gpt2", "gpt2"), **RELORA)
    model.restart(4, Namespace(state={}), attach=lambda name, write: write(tmp_path / name))
    merged, batches = tmp_path / "relora", [chats.train_batch(o, 0)]
    again = build(job, base_model=merged, chat_template=None, **FULL)[0]
    torch.testing.assert_close(total_loss(again.eval(), batches), total_loss(model.eval(), batches))
    for file in merged.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(Refusal, match="has no tokenizer"):
        build(job, base_model=merged)


def test_relora_can_be_turned_off_and_the_adapter_cannot(run, job, relora_run, tmp_path):
    shutil.copytree(relora_run, tmp_path / "a")
    moved = shutil.copytree(job["base_model"], tmp_path / "moved")
    run.command("--resume", "--logdir=a", "--relora_steps=0", "--max_steps=12", "--stop_at_step=11")
    run.command("--resume", "--logdir=a", f"--base_model={moved}")
    assert [step for step in (8, 12) if (tmp_path / f"a/checkpoint-{step}/relora").exists()] == [8]
    assert records(tmp_path / "a")[11]["lr"] == 0.01  # no dip
    assert "cannot be taken off" in run.command("--resume", "--logdir=a", "--adapter=none", code=2).err


def test_using_the_bare_base_is_announced(run, job):
    assert "as it is, without a checkpoint" in run("typo", base=job, generate="hi", tgt_len=None).err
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
def test_refusals(job, line, message):
    common = f"--base_model={job['base_model']}", f"--data={ROOT / 'data'}", "--sequence_len=16"
    with pytest.raises(Refusal, match=message):
        o = resolve(train.parse_args([*common, *line.split()]), workers=1)
        tokenizer = load_data(o).tokenizer
        o.vocab_size = tokenizer.size
        build_model(o, torch.device("cpu"), tokenizer)


def test_a_run_that_is_refused_after_the_base_is_loaded_leaves_no_folder(run, job, tmp_path):
    assert "no such layer" in run("a", base=job, lora_target_modules="qproj", code=2).err
    assert not (tmp_path / "a").exists()


def test_without_the_extra_the_message_says_what_to_install(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(Refusal, match=r"pip install '\.\[hf\]'"):
        build(job)


def test_notices(run, job):
    out = run("a", base=job, stop_at_step=0, trust_remote_code=True, flash_attention=True).out
    assert "warning: --trust_remote_code" in out and "only choose kernels" in out
    assert "optim=adamw" in out
    o = options(**job | INT8)
    device.report(o, torch.device("mps"))
    vars(o).update(device.settings(o, torch.device("mps")))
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
    assert vars(train.parse_args(inline)) | {"config": str(example)} == vars(train.parse_args([f"--config={example}"]))
    chats = keys["datasets"][0] | {"path": str(SHARED / "corpora/chat/conversations.json")}
    small = f"--base_model={job['base_model']}", f"--datasets={[chats]}", "--sequence_len=128", "--stop_at_step=1"
    run.command(f"--config={example}", *small, "--allow_drops")  # the tiny tokenizer needs more tokens
    assert len(records(tmp_path / "out/relora")) == 1

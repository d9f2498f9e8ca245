"""--model: a user's file and transformers' types get all that Transformer-XL gets."""

import itertools
import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from helpers import (
    ANY,
    GPT,
    LLAMA,
    LSTM,
    ROOT,
    assert_equal,
    assert_same_run,
    needs_cuda,
    options,
    records,
    saved,
    skip_without_bfloat16,
    summary,
)
from safetensors.torch import load_file

import train
from utils.build import build_model
from utils.config.flags import OPTIMIZERS
from utils.config.resolve import resolve
from utils.errors import Refusal
from utils.model.interface import LanguageModel
from utils.optim.optimizers import build_optimizer
from utils.run.exports import load_export
from utils.text.batches import Batch
from utils.text.tokenizers import Bytes

MODELS = {"gpt": GPT, "lstm": LSTM, "llama": LLAMA}
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)

# Nested memory, a head that only an extra loss trains, an extra loss that not every micro-batch has, and a buffer.
RICH = """
import torch
from torch import nn

class Rich(nn.Module):
    def __init__(self, vocab_size, weight=1e-2, drift=False):
        super().__init__()
        self.weight, self.drift = weight, drift
        self.head = nn.Linear(8, vocab_size)
        self.table = nn.Embedding(vocab_size, 8)
        self.cell = nn.GRU(8, 8, batch_first=True)
        self.side = nn.Linear(8, 1)
        self.register_buffer("offset", torch.zeros(8))

    def forward(self, tokens, mems=None):
        y, h = self.cell(self.table(tokens) + self.offset, mems and mems["h"][0])
        if self.training and self.drift:
            self.offset += 0.1 * y.detach().mean((0, 1))
        losses = {"side": self.weight * (self.side(y) - 1).square().mean()}
        if tokens[0, 0] % 2:
            losses["odd"] = self.weight * y.square().mean()
        return {"logits": self.head(y), "mems": {"h": [h], "unused": (None, y.transpose(0, 1)[-1:])}, "losses": losses}
"""


@pytest.fixture
def rich(tmp_path):
    (tmp_path / "rich.py").write_text(RICH)
    return ANY | {"model": "rich.py:Rich"}


def again(model):
    return [f"--model={model['model']}"]


def build(base, **changes):
    o = options(**base | changes)
    o.vocab_size = 256
    torch.manual_seed(0)
    return build_model(o, torch.device("cpu"), Bytes()), o


@pytest.mark.parametrize(
    "model",
    [
        GPT | {"fp16": True, "optim": "adamw", "bpe": True, "gradient_checkpointing": True},
        LSTM | {"bf16": True, "optim": "muon", "ema": 0.9, "micro_batch_size": 4},
        LLAMA | {"bf16": True, "optim": "muon", "gradient_checkpointing": True},
    ],
    ids=MODELS,
)
def test_each_model_resumes_exactly_and_learns(run, tmp_path, model):
    run.resumes_exactly([5], base=model, eval_interval=4, max_steps=8, workers=2 if model["model"] == "llama" else 1)
    losses = [record["loss"] for record in records(tmp_path / "broken", "valid")]
    assert losses[-1] < losses[0]


@needs_cuda
@each_model
@pytest.mark.parametrize("feature", [{}, {"bf16": True}, {"fp16": True, "micro_batch_size": 4}], ids=str)
def test_each_model_resumes_exactly_on_cuda(run, model, feature):
    skip_without_bfloat16(feature)
    run.resumes_exactly([5], base=model, device="cuda", eval_interval=4, **feature)


@pytest.mark.parametrize(("optim", "model"), list(zip(OPTIMIZERS, itertools.cycle(MODELS.values()))), ids=OPTIMIZERS)
def test_each_optimizer_lowers_a_models_loss(model, optim):
    built, o = build(model, optim=optim, lr=0.3 if optim == "sgd" else None)
    optimizer, tokens, losses = build_optimizer(built, o), torch.arange(18).view(2, 9), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(built.losses(Batch(tokens[:, :-1], tokens[:, 1:], True), None).loss / 16)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


def test_auto_options(run, tmp_path):
    out = run("a", base=LSTM, lr="auto", batch_size="auto", eval_batch_size="auto", max_steps=3).out
    assert all(f"tuned: --{name}=" in out for name in ("lr", "batch_size", "eval_batch_size"))
    run.command("--config=a/config.yaml", "--logdir=b", *again(LSTM))
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("model", [LSTM, LLAMA], ids=["lstm", "llama"])
def test_an_export_scores_and_generates_as_its_run_does(run, tmp_path, model):
    run("a", base=model, eval_interval=0, eval_rows=None, max_steps=3)
    run.command("--init_from=a", "--export=out", *again(model))
    run.command("--init_from=out", "--eval", f"--data={model['data']}", "--logdir=b", *again(model))
    assert summary(tmp_path / "b")["valid_loss"] == pytest.approx(summary(tmp_path / "a")["valid_loss"], abs=1e-6)
    assert len(run.command("--init_from=out", "--generate=the ", "--max_new_tokens=20", *again(model)).out) > 10
    exported, _ = load_export(tmp_path / "out", model=model["model"])
    assert_equal(dict(exported.state_dict()), saved(tmp_path / "a")["model"])


def test_a_users_class_loads_its_export_and_starts_from_its_own_state_dict(run, tmp_path):
    from docs.examples.gpt import GPT as Plain

    run("a", base=GPT, stop_at_step=1)
    run.command("--init_from=a", "--export=out", *again(GPT))
    plain = Plain(256, layers=2, width=16, heads=2)
    plain.load_state_dict(load_file(tmp_path / "out/model.safetensors"))
    torch.save(plain.state_dict(), tmp_path / "plain.pt")
    run("b", base=GPT, init_from="plain.pt", stop_at_step=0)
    assert_equal(saved(tmp_path / "b")["model"], saved(tmp_path / "a")["model"])


@pytest.mark.parametrize(("model", "seen"), [(GPT, 16), (LSTM, 50)], ids=["a window", "all, through its memory"])
@torch.no_grad()
def test_generation_sees(model, seen):
    built, _ = build(model)
    read, text = built.eval().reader(16), torch.randint(256, (50,)).tolist()
    read(text[:37])
    found = [read([token]) for token in text[37:]][-1]
    logits, _ = built.states(torch.tensor([text[-seen:]]), None, None)
    torch.testing.assert_close(found, logits[0, -1].log_softmax(-1))


def test_memory_is_carried_and_empties_where_rows_begin(run, tmp_path):
    watch = """
from utils.model.user import UserModel
show = lambda model, batch, mems: mems is None and print("empty at", g.state.step)
in_step(1, lambda: before(UserModel, "losses", show))  # after the passes that count FLOPs
"""
    out = run("a", base=LSTM, max_steps=16, shuffle=0, edit=watch).out
    assert re.findall(r"empty at (\d+)", out) == ["0", "14"]
    assert [list(mem.shape) for mem in saved(tmp_path / "a")["mems"]] == [[1, 6, 16]] * 2
    assert run("b", base=LSTM, mem_len=0, max_steps=3, edit=watch).out.count("empty at") == 3


def test_nested_memory_extra_losses_and_buffers_resume_exactly_under_ddp(run, tmp_path, rich):
    run.resumes_exactly([5], base=rich, model_args="{drift: true}", workers=2, max_steps=8, micro_batch_size=2)
    state = saved(tmp_path / "broken")
    assert state["mems"]["unused"][0] is None and state["mems"]["h"][0].shape == (1, 6, 8)
    assert state["model"]["offset"].any()


def test_memory_and_extra_losses_do_not_depend_on_the_workers(run, tmp_path, rich):
    exact = {"base": rich, "exact_reduce": True, "micro_batch_size": 3, "resume": True}
    run("a", **exact)
    run("b", workers=3, stop_at_step=7, **exact)  # one of them is idle
    run("b", **exact)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert {"odd" in record for record in records(tmp_path / "a")} == {True, False}


def test_an_extra_loss_is_weighted_by_its_targets_optimised_and_logged_apart(run, tmp_path, rich):
    plain = {"base": rich, "optim": "sgd", "lr": 1, "clip": 0, "warmup_steps": 0, "max_steps": 1}
    assert "| side " in run("whole", **plain).out
    run("parts", micro_batch_size=4, **plain)
    run("off", model_args="{weight: 0}", **plain)
    whole, parts, off = (records(tmp_path / name)[0] for name in ("whole", "parts", "off"))
    assert whole["loss"] == off["loss"] and off["side"] == 0 < whole["side"] == pytest.approx(parts["side"])
    whole, parts, off = (saved(tmp_path / name)["model"]["side.bias"] for name in ("whole", "parts", "off"))
    assert off != whole == pytest.approx(parts)


def test_a_file_is_run_only_when_the_user_names_it(run, tmp_path):
    (tmp_path / "my gpt.py").write_text((ROOT / "docs/examples/gpt.py").read_text() + "open('ran', 'w')\n")
    paused = run("a", base=GPT, model="my gpt.py:GPT", stop_at_step=1, max_steps=2)
    run.command("--init_from=a", "--export=out", "--model=my gpt.py:GPT")
    (tmp_path / "ran").unlink()
    for command in ("--resume --logdir=a", "--config=a/config.yaml", "--init_from=out --generate=a"):
        assert "add '--model=" in run.command(*command.split(), code=2).err
    with pytest.raises(Refusal, match="pass model="):
        load_export(tmp_path / "out")
    with pytest.raises(Refusal, match="pass model="):
        train.load_state(tmp_path / "a/checkpoint-1/state.pt")

    about = json.loads((tmp_path / "out/options.json").read_text())  # nor by any other part of an export's options
    about["step"], about["options"]["model"] = 1, "xl"
    about["options"]["earlier_options"] = [{"until_step": 5, "model": "my gpt.py:GPT"}]
    (tmp_path / "out/options.json").write_text(json.dumps(about))
    assert "run only if you name it" in run.command("--init_from=out", "--generate=a", code=2).err
    assert not (tmp_path / "ran").exists()

    run.command(*shlex.split(paused.out.partition("to go on: ")[2].splitlines()[0])[2:])
    assert summary(tmp_path / "a")["status"] == "finished"


def test_a_models_file_may_move_but_its_arguments_and_kind_cannot_change(run, tmp_path):
    run("a", base=GPT, stop_at_step=1, max_steps=2)
    resume = "--resume", "--logdir=a"
    assert "--model cannot change" in run.command(*resume, "--model=llama", code=2).err
    assert "--model_args cannot change" in run.command(*resume, *again(GPT), "--model_args={heads: 4}", code=2).err
    shutil.copy(ROOT / "docs/examples/gpt.py", tmp_path)
    assert "this resume is exact" in run.command(*resume, "--model=gpt.py:GPT").out


def test_model_args_keep_their_types_as_a_flag_and_in_a_config(run, tmp_path):
    text = "{a: 1, b: 1e-3, c: '1e-3', d: false, e: 'no', f: [1, {g-h: 2.5}], i: null, j: 2024-01-02}"
    expected = {"a": 1, "b": 0.001, "c": "1e-3", "d": False, "e": "no", "f": [1, {"g-h": 2.5}], "i": None}
    expected["j"] = "2024-01-02"
    (tmp_path / "a.yaml").write_text(f"model_args: {text}\n")
    for flag in (f"--model_args={text}", f"--config={tmp_path}/a.yaml"):
        assert json.dumps(train.parse_args([flag]).model_args) == json.dumps(expected)
    (tmp_path / "any.py").write_text(
        "from docs.examples.lstm import LSTM\ndef make(vocab_size, **_): return LSTM(vocab_size)"
    )
    run("a", base=ANY, model="any.py:make", model_args=text, stop_at_step=0)
    repeated = train.parse_args([f"--config={tmp_path}/a/config.yaml", "--model=any.py:make"])
    assert json.dumps(repeated.model_args) == json.dumps(expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--model=gpt.py", "FILE.py:NAME"),
        ("--model=org/name", "go to --base_model"),
        ("--model=a.py:A --n_layer=2 --mem_len=8", "--mem_len: .* --model_args"),
        ("--model=llama --n_layer=2 --qk_norm", "^--qk_norm: "),
        ("--model=llama --base_model=x", "--model: --base_model brings"),
        ("--model_args={a:1} --model=llama", "a space after each colon"),
        ("--model_args=[1] --model=llama", "a mapping"),
        ('--model_args={"a":1}', "Transformer-XL takes flags"),
    ],
)
def test_refused_options(line, message):
    with pytest.raises(Refusal, match=message):
        resolve(train.parse_args(line.split()), workers=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "lama"}, "no causal language model"),
        ({"model": "t5"}, "no causal language model"),
        ({"dropout": 0.1}, "--dropout: llama has no such setting"),
        ({"model_args": {"hiden_size": 8}}, "has no hiden_size. Its config has: .*hidden_size"),
        ({"model_args": {"attn_implementation": "some/code"}}, "has no attn_implementation"),
        ({"model_args": {"vocab_size": 9}}, "comes from the tokenizer"),
        ({"model_args": {"hidden_act": "nothing"}}, "cannot be built"),
        ({"d_model": 2**17, "n_layer": 8}, "cannot fit in memory"),
    ],
    ids=str,
)
def test_refused_types(changes, message):
    with pytest.raises(Refusal, match=message):
        build(LLAMA, **changes)


def test_a_type_without_the_extra_says_what_to_install(run):
    missing = "import sys; sys.modules['transformers'] = sys.modules['tokenizers'] = None"
    assert "pip install '.[hf]'" in run("a", base=LLAMA, edit=missing, code=2).err


def test_a_type_takes_its_size_from_our_flags_unless_model_args_say_otherwise():
    def config(model="llama", **changes):
        return build({"model": model}, **changes)[0].net.config

    c = config()
    assert (c.num_hidden_layers, c.hidden_size, c.num_attention_heads, c.intermediate_size) == (3, 128, 4, 512)
    c = config(d_inner=24, not_tied=True, model_args={"hidden_size": 32, "num_attention_heads": 2})
    assert (c.hidden_size, c.num_key_value_heads, c.head_dim, c.intermediate_size) == (32, 2, 16, 24)
    assert not c.tie_word_embeddings
    c = config("gpt2", n_layer=1, dropout=0.2, model_args={"n_embd": 32})
    assert (c.n_layer, c.n_embd, c.n_inner, c.n_positions, c.resid_pdrop, c.attn_pdrop) == (1, 32, 128, 64, 0.2, 0)


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "qwen3", "mixtral", "opt", "gpt_neox", "mamba"])
def test_a_types_loss_is_transformers_own(kind):
    from utils.model import contract

    built, o = build(ANY, model=kind, d_model=16, n_layer=2)
    contract.check(built, o, torch.device("cpu"))
    tokens = torch.randint(256, (2, 9))
    output = built.losses(Batch(tokens[:, :-1], tokens[:, 1:], True), None)
    assert output.loss.item() / 16 == pytest.approx(built.net(tokens, labels=tokens).loss.item(), abs=1e-5)
    assert list(output.extra) == (["router_loss"] if kind == "mixtral" else [])


@pytest.mark.parametrize(
    ("kind", "tokens"),
    [("llama", {}), ("gpt2", {"tokenizer": "word"}), ("qwen2", {"bpe": True})],
    ids=str,
)
def test_a_types_export_loads_in_plain_transformers_with_its_tokenizer(run, tmp_path, kind, tokens):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    run("a", base=LLAMA, model=kind, stop_at_step=1, **tokens)
    assert "warning" not in run.command("--init_from=a", "--export=out").out
    state = train.load_state(tmp_path / "a/checkpoint-1/state.pt")
    text = "The sea is\n  wide </s>"
    tokenizer, model = (loader.from_pretrained(tmp_path / "out") for loader in (AutoTokenizer, AutoModelForCausalLM))
    inputs = tokenizer(text, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == state.about.tokenizer.encode_prompt(text)
    assert torch.equal(model(**inputs).logits, state.model.eval().states(inputs["input_ids"], None, None)[0])
    ids = model.generate(**inputs, max_new_tokens=2, do_sample=False)[0].tolist()
    assert tokenizer.decode(ids) == state.about.tokenizer.decode(ids)


def test_a_types_export_is_a_base_model(run, tmp_path):
    run("a", base=LLAMA, bpe=True, stop_at_step=1)
    run.command("--init_from=a", "--export=out")
    lora = "--base_model=out", "--adapter=lora", "--sequence_len=16", "--stop_at_step=0"
    run.command(*lora, f"--data={ROOT / 'data'}", "--logdir=b")
    trained, tuned = (train.load_state(next(tmp_path.glob(f"{name}/checkpoint-*/state.pt"))) for name in "ab")
    ids = trained.about.tokenizer.encode_prompt("The sea is wide")
    assert tuned.about.tokenizer.encode_prompt("The sea is wide") == ids
    torch.testing.assert_close(tuned.model.eval().reader(16)(ids), trained.model.eval().reader(16)(ids))


def test_token_ids_train_a_type_that_exports(run, tmp_path):
    np.save(tmp_path / "train.npy", np.arange(900) % 40)
    run("a", base=LLAMA, data="train.npy", vocab_size=40, stop_at_step=1)
    assert "warning" not in run.command("--init_from=a", "--export=out").out


def test_a_subclass_writes_one_method():
    class Bigram(LanguageModel):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(5, 5)

        def states(self, tokens, mems, mem_len):
            return self.table(tokens), None

    model, tokens, targets = Bigram(), torch.tensor([[1, 2]]), torch.tensor([[2, 3]])
    log_probs = model.table.weight.log_softmax(-1)
    assert model.losses(Batch(tokens, targets, True), None) == (-log_probs[1, 2] - log_probs[2, 3], None, {})
    assert torch.equal(model.reader(2)([0, 1, 4]), log_probs[4])


def test_a_new_run_can_take_back_an_argument_that_the_code_has_lost(run, tmp_path):
    source = """
from torch import nn
def M(vocab_size, width{}):
    return nn.Sequential(nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size))
"""
    (tmp_path / "m.py").write_text(source.format(", old"))
    run("a", base=ANY, model="m.py:M", model_args="{width: 8, old: 1}", stop_at_step=1)
    (tmp_path / "m.py").write_text(source.format(""))
    anew = {"base": ANY, "model": "m.py:M", "init_from": "a"}
    assert "`{name: null}` takes back" in run("b", code=2, **anew).err
    run("b", model_args="{old: null}", stop_at_step=0, **anew)
    assert_equal(saved(tmp_path / "b")["model"], saved(tmp_path / "a")["model"])


def test_a_new_run_may_change_the_length_and_some_model_args(run, tmp_path):
    run("a", base=LLAMA, model="gpt2", model_args="{n_inner: 24}", stop_at_step=0)
    start = "--init_from=a", f"--data={ROOT / 'data'}", "--tgt_len=8", "--model_args={resid_pdrop: 0.1}"
    run.command(*start, "--logdir=b", "--stop_at_step=1")
    run.command("--resume", "--logdir=b", "--stop_at_step=2")
    resolved = saved(tmp_path / "b")["resolved"]
    assert (resolved["model_args"], resolved["max_positions"]) == ({"n_inner": 24, "resid_pdrop": 0.1}, 16)

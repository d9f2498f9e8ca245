"""What is not a language model is refused before step 1, with the cause. Asking changes no bit."""

import textwrap

import pytest
import torch
from helpers import ANY, GPT, assert_equal, assert_same_run, options

from utils.build import build_model
from utils.errors import Refusal
from utils.model import contract
from utils.text.tokenizers import Bytes

MODEL = """
import torch
import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.norm, self.lstm, self.zero = nn.BatchNorm1d(8), nn.LSTM(8, 8), nn.Parameter(torch.zeros(8, 8))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, tokens{parameters}):
        x, T = self.table(tokens), tokens.size(1)
{body}
"""


def model_from(tmp_path, body, **changes):
    parameters = ", mems=None" if "mems" in body else ""
    (tmp_path / "model.py").write_text(MODEL.format(body=textwrap.indent(body, " " * 8), parameters=parameters))
    o = options(**ANY | {"model": f"{tmp_path}/model.py:Model", "vocab_size": 256} | changes)
    return build_model(o, torch.device("cpu"), Bytes()), o


ATTEND = "return self.head(x + F.scaled_dot_product_attention(x, x, x, {})"
FAULTS = {
    "no mask": (ATTEND.format("None") + ")", "depend on later tokens"),
    "a mask that is off by one": (ATTEND.format("torch.ones(T, T).tril(1).bool()") + ")", "depend on later tokens"),
    "behind a matrix of zeros": (ATTEND.format("None") + " @ self.zero)", "depend on later tokens"),
    "a mask in training only": (ATTEND.format("is_causal=self.training") + ")", "in evaluation, .* later tokens"),
    "a mask in evaluation only": (ATTEND.format("is_causal=not self.training") + ")", "in training, .* later tokens"),
    "with memory only": (
        "return {'logits': self.head(x if mems is None else x + x.roll(-1, 1)), 'mems': x.transpose(0, 1)}",
        "later tokens",
    ),
    "beside a masked token": (ATTEND.format("None") + ").index_fill(-1, torch.tensor(0), -torch.inf)", "later tokens"),
    "a buffer made late": ("self.register_buffer('mean', x.mean())\nreturn self.head(x)", "adds mean to the model's"),
    "a buffer that grows": (
        "self.calls = torch.ones(T)\nreturn self.head(x)",
        r"calls .* resizes it.*persistent=False",
    ),
    "BatchNorm": ("return self.head(self.norm(x.mT).mT)", "in training, .* other rows.*BatchNorm"),
    "rows taken for time": ("return self.head(self.lstm(x)[0])", "other rows.*batch_first"),
    "transposed": ("return self.head(x).mT", r"logits are \[1, 256, 16\].*\[1, 16, 256\]"),
    "the last position only": ("return self.head(x[:, -1:])", r"logits are \[1, 1, 256\]"),
    "hidden states": ("return x", r"logits are \[1, 16, 8\]"),
    "a tuple": ("return self.head(x), None", "logits are a tuple"),
    "no logits": ("return {'scores': self.head(x)}", "logits are missing"),
    "one row only": ("return self.head(x.view(1, T, 8))", r"fails on tokens \[4, 16\].*model.py, line 15"),
    "too few positions": ("return self.head(x + torch.zeros(9, 8)[:T])", r"fails on tokens \[1, 16\].*--tgt_len"),
    "rows on dimension 0": ("return {'logits': self.head(x), 'mems': x[:, -1]}", "rows on dimension 1"),
    "a number in mems": ("return {'logits': self.head(x), 'mems': (x[None], 3)}", "mems .* hold a int"),
    "a loss for each token": ("return {'logits': self.head(x), 'losses': {'z': x}}", r"loss 'z' is \[1, 16, 8\]"),
    "a loss without targets": ("return {'logits': self.head(x), 'loss': x.mean()}", "tokens, targets=None"),
    "losses without names": ("return {'logits': self.head(x), 'losses': x.mean()}", "dict of name -> mean"),
    "a loss called loss": ("return {'logits': self.head(x), 'losses': {'loss': x.mean()}}", "cannot be called 'loss'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_with_its_cause(tmp_path, fault):
    body, message = FAULTS[fault]
    with pytest.raises(Refusal, match=message):
        contract.check(*model_from(tmp_path, body), torch.device("cpu"))


def test_a_look_ahead_is_found_in_mixed_precision(tmp_path):
    with pytest.raises(Refusal, match="later tokens"):
        contract.check(*model_from(tmp_path, FAULTS["no mask"][0], bf16=True), torch.device("cpu"))


@pytest.mark.parametrize("tgt_len", [1, 2, 16])
def test_noise_and_counters_pass_and_are_left_as_they_were(tmp_path, tgt_len):
    body = """
self.calls += 1
self.lengths.append(T)
if T > self.cached:
    self.cached = T
    self.register_buffer("positions", torch.arange(T)[:, None], persistent=False)
x = F.dropout(x, 0.5) * self.calls * len(self.lengths)
return self.head(x + torch.rand(8) + x @ self.zero + self.positions[:T])
"""
    model, o = model_from(tmp_path, body, tgt_len=tgt_len)
    model.net.table.max_norm, model.net.cached, model.net.lengths = 1.0, 0, []  # max_norm changes the weights
    model.net.norm.eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}, torch.get_rng_state()
    contract.check(model, o, torch.device("cpu"))
    assert_equal((dict(model.state_dict()), torch.get_rng_state()), before)
    assert (model.net.cached, model.net.lengths) == (0, [])
    assert model.net.training and not model.net.norm.training


def test_the_check_changes_no_bit_even_of_a_frozen_parameter_that_the_model_updates(run, tmp_path):
    body = """
y = F.dropout(x - self.zero[0], 0.1, self.training)
if self.training:
    self.zero.data += x.detach().mean()
return {"logits": self.head(y), "aux": x.mean()}
"""
    model_from(tmp_path, body)
    file = tmp_path / "model.py"
    file.write_text(file.read_text().replace("torch.zeros(8, 8))", "torch.zeros(8, 8), requires_grad=False)"))
    mine = ANY | {"model": "model.py:Model"}
    assert run("unchecked", base=mine, check_model=False).out.count("`aux` is not used") == 1
    run("checked", base=mine, stop_at_step=5)
    run("checked", base=mine, resume=True)
    assert_same_run(tmp_path / "checked", tmp_path / "unchecked")


@pytest.mark.parametrize("dropout", ["F.dropout(x[chosen], 0.5, self.training)", "self.drop(x[chosen])"])
def test_dropout_in_an_expert_is_no_look_ahead(tmp_path, dropout):
    body = f"chosen = x[..., 0] > 0\nx[chosen] = {dropout}\nreturn self.head(x)"
    model, o = model_from(tmp_path, body)
    model.net.drop = torch.nn.Dropout(0.5)
    contract.check(model, o, torch.device("cpu"))
    assert model.net.drop(torch.ones(99)).min() == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "No such file.*check the path"),
        ("def Model(:", "cannot be imported: SyntaxError.*line 1"),
        ("x = 1\nimport nothing_like_it", r"cannot be imported: ModuleNotFoundError.*model.py, line 2"),
        ("class Other: pass", "no class or function Model. It has: Other"),
        ("def Model(): pass", r"Model\(vocab_size=256\) fails: TypeError"),
        ("def Model(vocab_size): return 3", "returns a int"),
        ("import torch\ndef Model(vocab_size): return torch.nn.Identity()", "no parameter to train"),
        ("import torch\ndef Model(vocab_size): return torch.nn.LazyLinear(3)", "is lazy"),
        ("import torch\ndef Model(vocab_size): return torch.nn.Embedding(3, 3, sparse=True)", "sparse=True"),
        ("from utils import width", r"`from \.utils import"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, source, message):
    (tmp_path / "utils.py").write_text("width = 8")
    if source:
        (tmp_path / "model.py").write_text(source)
    o = options(model=f"{tmp_path}/model.py:Model", vocab_size=256)
    with pytest.raises(Refusal, match=message):
        build_model(o, torch.device("cpu"), Bytes())


def test_a_refusal_leaves_nothing_and_can_be_overridden(run, tmp_path):
    model_from(tmp_path, FAULTS["no mask"][0])
    assert "--no_check_model" in run("a", base=ANY, model="model.py:Model", lr="auto", code=2).err
    assert not (tmp_path / "a").exists()
    run("a", base=ANY, model="model.py:Model", check_model=False, max_steps=1)


def test_an_edit_of_transformer_xl_is_checked_too(run):
    edit = "from utils.model import xl\nxl.attention_mask = lambda T, K, *_: torch.zeros(T, K)"
    assert "depend on later tokens" in run("a", edit=edit, check_model=None, code=2).err


def test_muon_and_eval_refuse_a_failing_model_too(run, tmp_path):
    model_from(tmp_path, "return self.head(x @ x)")
    assert "the model fails on" in run("a", base=ANY, model="model.py:Model", optim="muon", code=2).err
    run("b", base=GPT, stop_at_step=0)
    scoring = "--eval", "--init_from=b", f"--model={GPT['model']}"
    assert "--eval_tgt_len" in run.command(*scoring, "--eval_tgt_len=300", code=2).err

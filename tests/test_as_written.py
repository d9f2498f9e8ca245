"""A model trains as it was written: its own loss and metrics, its initial values, its types and its modes."""

import math
import textwrap

import pytest
import torch
import torch.nn.functional as F
from helpers import ANY, OLD_DEFAULTS, TINY, assert_equal, flags, needs_cuda, options, saved, summary
from safetensors.torch import load_file
from torch import nn

import train
from benchmarks.common import start_run
from utils import g
from utils.build import build_model
from utils.config.resolve import fit_vocabulary
from utils.errors import Refusal
from utils.model import rnn, xl
from utils.model.blank import blank, blank_parameter
from utils.optim.muon import adam_rates
from utils.run import evaluation
from utils.run.exports import load_export
from utils.text.tokenizers import Bytes

MODEL = """
import torch
import torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
{init}

    def forward(self, tokens, targets=None):
        x = self.table(tokens)
        logits = self.head(x)
{body}
"""
OWN = "return logits if targets is None else {{'logits': logits, {}}}"
MEAN = "F.cross_entropy(logits.mT, targets)"
DENOISING = "logits if targets is None else self.head(self.table(targets.clamp(min=0)))"


def write(tmp_path, body="return logits", init=""):
    parts = {name: textwrap.indent(text, " " * 8) for name, text in (("init", init), ("body", body))}
    (tmp_path / "model.py").write_text(MODEL.format(**parts))
    return ANY | {"model": f"{tmp_path}/model.py:Model"}


def set_up(job, **changes):
    vars(g).pop("state", None)
    start_run(*flags(**job | changes))
    return g.state.model


# A model's own loss and metrics


def test_an_own_loss_is_weighted_by_its_targets_in_steps_and_evaluations(tmp_path):
    own = OWN.format(f"'loss': 2 * {MEAN}, 'metrics': {{'plain': {MEAN}}}, 'losses': {{'none': 0 * {MEAN}}}")
    found = []
    for body, micro_batch in (("return logits", None), (own, 4)):
        set_up(write(tmp_path, body), micro_batch_size=micro_batch)
        scores, batch = evaluation.evaluate("valid"), g.corpus.train_batch(g.options, 0)
        batch.targets[4:], batch.targets[0, :5] = -100, -100  # the second micro-batch has no target
        loss, norm, _ = train.forward_backward([batch])
        found.append((loss, norm, scores))
    (loss, norm, scores), (own_loss, own_norm, own_scores) = found
    assert (own_loss, own_norm, g.reducer.extra_losses["plain"]) == pytest.approx((2 * loss, 2 * norm, loss))
    assert own_scores.pop("loss") == pytest.approx(2 * scores["loss"])
    as_cross_entropy = {"plain": scores["loss"], "cross_entropy": scores.pop("loss")}
    assert own_scores == pytest.approx(scores | as_cross_entropy)  # with perplexity and bits per byte


def test_a_metric_is_the_mean_of_the_micro_batches_that_have_it(tmp_path):
    set_up(write(tmp_path, OWN.format("'metrics': {'one': 1} if len(tokens) == 2 else {}")), micro_batch_size=4)
    assert train.train_step()["one"] == 1


def test_accuracy_is_the_share_of_targets_that_are_the_likeliest_token(tmp_path):
    set_up(write(tmp_path, "return logits + 100 * (torch.arange(256) == 32)"))
    targets = g.corpus.splits["valid"].tokens[1:]
    assert evaluation.evaluate("valid")["accuracy"] == (targets == 32).mean() > 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (OWN.format("'loss': F.cross_entropy(logits.mT, targets, reduction='none')"), r"loss is \[4, 16\]"),
        (OWN.format(f"'loss': {MEAN}.item()"), "loss is a float"),
        (OWN.format(f"'loss': {MEAN}.detach()"), "no gradient"),
        (OWN.format("'loss': logits.gather(-1, targets[..., None]).mean()"), "leave out the targets that are -100"),
        (f"return {{'logits': logits, 'loss': {MEAN}}}", "without targets, as in sampling"),
        (f"return logits if targets is None else 2 * {MEAN}", "returns a loss and no dict"),
        (f"return logits if targets is None else (logits, 2 * {MEAN})", "returns a loss and no dict"),
        ("return logits if targets is None else logits + targets[..., None]", "logits depend on its targets"),
        (f"return logits if targets is None else {{'logits': logits.flip(1), 'loss': {MEAN}}}", "later tokens"),
        (OWN.format("'metrics': {'lr': 1}"), "cannot be called 'lr'"),
        (OWN.format("'metrics': {'z': 1}, 'losses': {'z': x.mean()}"), "cannot be called 'z'"),
        (OWN.format("'metrics': {'z': x}"), r"metric 'z' is \[4, 16, 8\]"),
        ("logits = logits.flip(1)\n" + OWN.format(f"'loss': {MEAN}"), "depend on later tokens"),
    ],
)
def test_a_bad_loss_or_metric_is_refused(tmp_path, body, message):
    with pytest.raises(Refusal, match=message):
        set_up(write(tmp_path, body))


@pytest.mark.parametrize(("logits", "is_causal"), [("logits", True), ("logits.flip(1)", False), (DENOISING, False)])
def test_a_model_with_its_own_objective_may_see_its_targets_and_then_has_no_perplexity(tmp_path, logits, is_causal):
    set_up(write(tmp_path, f"logits = {logits}\n" + OWN.format("'loss': logits.square().mean()")), max_new_tokens=None)
    scores = evaluation.evaluate("valid")
    assert ("perplexity" in scores) == ("bits_per_byte" in scores) == is_causal == bool(evaluation.sample())


def test_nanochats_conventions_train_as_plain_logits_do(tmp_path):
    """It refuses one token, gives a bare loss for targets, and knows only -1 as padding."""
    body = """
assert tokens.size(1) > 1
return logits if targets is None else F.cross_entropy(logits.mT, targets, ignore_index=-1)
"""
    found = []
    for each in ("return logits", body, "assert tokens.size(1) in (16, 5)\nreturn logits"):
        model = set_up(write(tmp_path, each), eval_tgt_len=5)
        found.append((train.train_step(), evaluation.evaluate("valid")["loss"], model.reader(5)([7]).max().item()))
    (step, *scores), *others = found
    assert all(other[0] == step and list(other[1:]) == pytest.approx(scores) for other in others)


# Types, modes and state


@pytest.mark.parametrize(
    ("dtype", "optim"), [("bfloat16", "adamw"), ("float16", "lamb"), ("float64", "muon"), ("complex64", "sgd")]
)
def test_a_parameter_that_is_not_float32_is_refused(tmp_path, dtype, optim):
    with pytest.raises(Refusal, match=f"gain is torch.{dtype}.*--bf16"):
        set_up(write(tmp_path, init=f"self.gain = nn.Parameter(torch.ones(2, dtype=torch.{dtype}))"), optim=optim)


def test_a_frozen_part_stays_in_eval_and_may_have_any_type(tmp_path):
    init = """
self.teacher = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).bfloat16().requires_grad_(False).eval()
self.frozen = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).requires_grad_(False)
self.pretrained = nn.Sequential(nn.Linear(8, 8), nn.Dropout()).eval()
"""
    for keeps in (True, False):
        net = set_up(write(tmp_path, init=init), keep_eval_mode=keeps).network
        evaluation.evaluate("valid")
        assert [part[1].training for part in (net.teacher, net.frozen, net.pretrained)] == [not keeps, True, True]


def test_state_that_is_no_tensor_resumes_exports_and_starts_a_run(run, tmp_path):
    job = write(tmp_path, "self.calls += self.training\nreturn logits * min(1, self.calls / 20)", "self.calls = 1")
    with open(tmp_path / "model.py", "a") as file:
        file.write("    def get_extra_state(self): return {3: (self.calls, torch.ones(2))}\n")
        file.write("    def set_extra_state(self, state): self.calls = state[3][0]\n")
    run.resumes_exactly([5], base=job)
    assert "within 0 of" in run.command("--init_from=broken", "--export=out", f"--model={job['model']}").out
    assert load_export(tmp_path / "out", model=job["model"])[0].network.calls == 13
    weights = load_file(tmp_path / "out/model.safetensors") | torch.load(tmp_path / "out/extra_state.pt")
    assert_equal(weights, dict(saved(tmp_path / "broken")["model"]))
    torch.save(weights, tmp_path / "plain.pt")
    assert set_up(job, init_from=tmp_path / "plain.pt").network.calls == 13

    (tmp_path / "model.py").write_text((tmp_path / "model.py").read_text().replace("torch.ones(2)", "{2}"))
    with pytest.raises(Refusal, match="_extra_state.3 is a set"):
        set_up(job)


def orthogonalised(job, **changes):
    o = options(**job | changes, optim="muon", vocab_size=256)
    model = build_model(o, torch.device("cpu"), Bytes())
    for_adam = adam_rates(model, o)
    return {name.split(".", 3)[-1] for name, p in model.network.named_parameters() if p not in for_adam}


def test_look_ups_get_muons_full_rate():
    o = options(optim="muon", bigram_rows=5, copy_len=9, layer_embeddings=True)
    fit_vocabulary(o, 256)
    model = build_model(o, torch.device("cpu"), Bytes())
    tables = [*model.ngrams.parameters(), *model.vocabulary.layer_tables]
    assert {adam_rates(model, o)[p] for p in tables} == {1.0}


def test_muon_takes_the_matrices_of_linear_maps(tmp_path):
    mamba = ANY | {"model": "mamba", "n_layer": 1, "d_model": 16}
    linear = {f"mixer.{name}_proj.weight" for name in ("in", "x", "dt", "out")}
    assert orthogonalised(mamba) == linear == orthogonalised(mamba, muon_matrices="all") - {"mixer.A_log"}
    assert len(orthogonalised(mamba, model="gpt2")) == 4  # whose layers are no nn.Linear

    init = """
self.blocks = nn.ModuleList([nn.Module()])
for name in ("map", "masked", "table", "expert"):
    self.blocks[0].register_parameter(name, nn.Parameter(torch.randn(8, 8)))
"""
    body = """
block = self.blocks[0]
return self.head(torch.einsum("btd,ed->bte", x, block.map) @ block.masked.tril() * block.table[:1])
"""
    assert orthogonalised(write(tmp_path, body, init)) == {"map", "masked", "expert"}  # which no token reached


AS_FORMAT_2 = """
from utils.run import checkpoint, state
checkpoint.FORMAT, describe = 2, state.About.state_dict
def without_new_flags(about):
    saved = describe(about)
    old = {key: {name: x for name, x in saved[key].items() if name not in NEW} for key in ("options", "resolved")}
    return saved | old
state.About.state_dict = without_new_flags
"""


def test_a_stored_run_keeps_the_rules_that_it_began_with(run, tmp_path):
    init = """
self.block = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Dropout()))
self.block[0].rates = nn.Parameter(torch.ones(8, 8, dtype=torch.float64))
self.block[0][1].eval()
"""
    body = "logits = self.head(self.block(x) * self.block[0].rates[0].float())\n" + OWN.format(f"'loss': 2 * {MEAN}")
    job = write(tmp_path, body, init) | OLD_DEFAULTS | {"optim": "muon", "eval_rows": 0}
    then = {"pass_targets": False, "keep_eval_mode": False, "muon_matrices": "all", "check_model": False}
    run("straight", base=job | then)
    run("old", base=job | then, stop_at_step=5, edit=f"NEW = {[*then, 'init_by_name']}\n{AS_FORMAT_2}")
    (tmp_path / "old/launches.jsonl").unlink()
    assert "pass_targets" not in saved(tmp_path / "old")["options"]
    run.command("--resume", "--logdir=old", f"--model={job['model']}")
    assert summary(tmp_path / "old")["fingerprint"] == summary(tmp_path / "straight")["fingerprint"]


# cuDNN's RNNs, as far as a CPU can show


def test_an_rnn_leaves_bfloat16_autocast_and_reseeds_its_dropout_on_cuda(monkeypatch):
    calls, lstm = [], nn.LSTM(4, 4, num_layers=2, dropout=0.5)
    monkeypatch.setattr(nn.Parameter, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: "state")
    monkeypatch.setattr(torch.cuda, "set_rng_state", calls.append)

    def forward(x, hx):
        calls.append((torch.is_autocast_enabled("cuda"), x.dtype, hx[1].dtype))

    x, was = torch.zeros(2, 4, dtype=torch.bfloat16), torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)
    try:
        for o, is_training in ((options(bf16=True), True), (options(fp16=True), False)):
            lstm.train(is_training).forward = forward
            rnn.mend_rnns(lstm, o)
            lstm(x, hx=(x, x))
    finally:
        torch.set_autocast_enabled("cuda", was)
    assert calls == ["state", (False, torch.float32, torch.float32), (True, torch.bfloat16, torch.bfloat16)]


@needs_cuda
def test_two_rnns_with_dropout_are_recomputed_with_their_masks_on_cuda(tmp_path):
    init = "self.rnns = nn.ModuleList(nn.GRU(8, 8, 2, batch_first=True, dropout=0.5) for _ in range(2))"
    job = write(tmp_path, "return self.head(self.rnns[1](self.rnns[0](x)[0])[0])", init)
    steps = []
    for recomputes in (False, True):
        set_up(job, device="cuda", bf16="auto", gradient_checkpointing=recomputes, check_model=False)
        steps.append(train.train_step())
    assert steps[0] == steps[1]


# Edits of Transformer-XL


def weights(monkeypatch, edit=lambda block: None, **changes):
    original = xl.Block.__init__

    def edited(self, config):
        original(self, config)
        edit(self)

    with monkeypatch.context() as patch:
        patch.setattr(xl.Block, "__init__", edited)
        return dict(set_up(TINY, **changes).state_dict())


def test_what_an_edit_initialises_stays_and_the_other_tensors_are_those_without_it(monkeypatch):
    def edit(block):
        block.gate, block.plain = nn.Linear(16, 16), nn.Linear(16, 16)
        nn.init.zeros_(block.gate.weight)
        block.ff_norm = nn.Module()
        block.ff_norm.weight = nn.Parameter(torch.zeros(16))  # the gain is 1 + weight
        block.attention.out.weight.data.zero_()
        nn.init.constant_(block.attention.qkv.weight[:16], 0.5)
        block.ours, block.bare = blank(nn.Linear(16, 16)), blank_parameter(16, 16)

    plain, edited = weights(monkeypatch), weights(monkeypatch, edit)
    zeros = [name for name in edited if name.endswith(("gate.weight", "ff_norm.weight", "out.weight"))]
    assert len(zeros) == 6 and not any(edited.pop(name).any() for name in zeros)
    qkv = edited.pop("layers.0.attention.qkv.weight"), edited.pop("layers.1.attention.qkv.weight")
    assert (qkv[0][:16] == 0.5).all() and torch.equal(qkv[0][16:], plain["layers.0.attention.qkv.weight"][16:])
    assert all(torch.equal(edited[name], plain[name]) for name in edited.keys() & plain.keys())
    assert edited["layers.0.plain.weight"].abs().max() <= 1 / 4  # as torch draws it
    for name in ("layers.0.ours.weight", "layers.1.bare"):
        assert edited[name].std() == pytest.approx(0.7 / math.sqrt(16), rel=0.15)


def test_runs_at_one_seed_share_the_tensors_that_they_both_have(monkeypatch):
    plain, larger = weights(monkeypatch), weights(monkeypatch, n_layer=3, not_tied=True, token_shift=1)
    assert all(torch.equal(plain[name], larger[name]) for name in plain)
    up = [f"layers.{i}.ff.up.weight" for i in range(2)]
    for other in (plain[up[1]], weights(monkeypatch, seed=2)[up[0]], weights(monkeypatch, init_by_name=False)[up[0]]):
        assert F.cosine_similarity(plain[up[0]].flatten(), other.flatten(), dim=0).abs() < 0.2


@pytest.mark.parametrize(
    "edit",
    [
        lambda block: block.ff.down.weight.data.mul_(0.5),
        lambda block: setattr(block, "extra", nn.Parameter(torch.empty(3))),
    ],
    ids=["scaled while blank", "left empty"],
)
def test_an_edit_that_would_be_lost_is_refused(monkeypatch, edit):
    with pytest.raises(Refusal, match=r"an edit leaves layers.0.* after initialise\(\)"):
        weights(monkeypatch, edit)

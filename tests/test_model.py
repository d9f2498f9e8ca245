import json
from dataclasses import replace

import numpy as np
import plain_model
import pytest
import torch
from helpers import ROOT, SHARED, flags, needs_shared, summary
from safetensors.torch import load_file

from utils.model import attention, loss
from utils.model.config import XLConfig
from utils.model.dropout import add_dropout, dropout, relu_dropout
from utils.model.original import from_original
from utils.model.positions import sinusoids
from utils.model.weights import load_weights
from utils.model.xl import TransformerXL

BASE = XLConfig(vocab_size=30, n_layer=2, n_head=2, d_head=6, d_model=8, d_embed=8, d_inner=12, mem_len=7, init_std=0.3)
OUR_CASES = "adaptive_div", "pre_lnorm"  # in xl_reference/
SHARED_CASES = "base", "absolute", "same_length", "projected", "adaptive"
ADAPTIVE = {"cutoffs": (5, 12), "div_val": 2, "proj_init_std": 0.3}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that the tiny models go through several blocks and chunks."""
    torch.manual_seed(0)
    monkeypatch.setattr(attention, "BLOCK", 3)
    monkeypatch.setattr(loss, "rows_per_chunk", lambda *_: 4)


def make(changes):
    model = TransformerXL(replace(BASE, **changes))
    for name, p in model.named_parameters():
        if any(part in name for part in ("shares", "layer_tables", "ngrams")):  # at zero, they would test nothing
            p.data.normal_(0, 0.5)
    return model


def segmented(model, tokens, tgt_len):
    """tokens [B, N] -> each loss [B, N - 1] by the evaluation path, and their sum by the training path."""
    each, total, mems = [], 0, None
    for x, y in zip(tokens[:, :-1].split(tgt_len, 1), tokens[:, 1:].split(tgt_len, 1), strict=True):
        with torch.no_grad():
            h, _ = model.states(x, mems, model.config.mem_len)
            each.append(model.vocabulary.scores(h.flatten(0, 1), y.flatten())[0].view(y.shape))
        summed, mems = model(x, y, mems)
        total = total + summed
    return torch.cat(each, 1), total


def reference(name):
    folder = (ROOT / "tests/xl_reference" if name in OUR_CASES else SHARED / "xl-reference") / name
    return folder, json.loads((folder / "case.json").read_text())


@pytest.mark.parametrize("autograd", [False, True])
@pytest.mark.parametrize("name", [*OUR_CASES, *(pytest.param(name, marks=needs_shared) for name in SHARED_CASES)])
def test_losses_and_gradients_match_the_original(name, autograd):
    folder, case = reference(name)
    settings = {"d_embed": case["flags"]["d_model"], **case["flags"], "autograd": autograd}
    tgt_len = settings.pop("tgt_len")
    model = TransformerXL(XLConfig(**settings))
    load_weights(model, from_original(load_file(folder / "weights.safetensors"), model.config), complete=True)
    each, total = segmented(model, torch.tensor([case["tokens"]]), tgt_len)
    (total / 40).backward()
    torch.testing.assert_close(each[0], torch.tensor(case["losses"]), atol=1e-4, rtol=0)
    expected = from_original(load_file(folder / "gradients.safetensors"), model.config)
    found = {name: p.grad.to(expected[name].dtype) for name, p in model.named_parameters()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", OUR_CASES)
def test_the_command_line_scores_the_originals_weights(run, tmp_path, name):
    folder, case = reference(name)
    (tmp_path / "ids").mkdir()
    for split in ("train", "valid"):
        np.save(tmp_path / "ids" / f"{split}.npy", case["tokens"])
    weights = folder / "weights.safetensors"
    if name == "adaptive_div":
        torch.save({f"module.{k}": v for k, v in load_file(weights).items()}, weights := tmp_path / "model.pt")
    model = flags(**case["flags"], init_from=weights, batch_size=1)
    run.command("--eval", "--data=ids", "--logdir=a", "--token_losses=losses.npy", *model)
    assert summary(tmp_path / "a")["valid_targets"] == 40
    assert summary(tmp_path / "a")["valid_loss"] == pytest.approx(np.mean(case["losses"]), abs=1e-4)
    np.testing.assert_allclose(np.load(tmp_path / "losses.npy"), case["losses"], atol=1e-4)


def test_untied_weights_are_not_tied_silently():
    with pytest.raises(ValueError, match="--not_tied"):
        from_original(load_file(reference("pre_lnorm")[0] / "weights.safetensors"), BASE)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"pre_lnorm": True, "mem_len": 3},
        {"same_length": True, "clamp_len": 4},
        {"attn_type": 2, "mem_len": 0},
        {"attn_type": 4, "qk_norm": True, "activation": "relu2", "pre_lnorm": True},
        {"attn_type": 4, "same_length": True, "mem_len": 3},
        {"layer_embeddings": True, "token_shift": 2, "gradient_checkpointing": True},
        {"token_shift": 3, "pre_lnorm": True, "mem_len": 0},
        {"compile": True},  # the padded memory that compiled layers get
        {"copy_len": 8, "bigram_rows": 7, "vocab_size": 4, "not_tied": True},  # so that tokens and pairs recur
        {"bigram_rows": 7, "mem_len": 0},
    ],
    ids=str,
)
def test_the_fast_model_equals_the_plain_one(changes):
    model = make(changes)
    tokens = torch.randint(model.config.vocab_size, (2, 14))
    each, total = segmented(model, tokens, 5)
    total.backward()
    weights = {name: p.detach().double().requires_grad_() for name, p in model.named_parameters()}
    expected = torch.stack([plain_model.losses(weights, model.config, row, 5) for row in tokens])
    expected.sum().backward()
    torch.testing.assert_close(each.double(), expected.detach(), atol=1e-5, rtol=1e-5)
    for name, p in model.named_parameters():
        torch.testing.assert_close(p.grad.double(), weights[name].grad, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("changes", [{"mem_len": 40}, {"mem_len": 40, "attn_type": 4}, {"same_length": True}], ids=str)
def test_segments_with_memory_score_as_the_whole_sequence(changes):
    model = TransformerXL(replace(BASE, **changes))
    tokens = torch.randint(30, (2, 33))
    torch.testing.assert_close(segmented(model, tokens, 5)[0], segmented(model, tokens, 32)[0], atol=1e-5, rtol=0)


def test_relu_dropout_equals_its_two_steps():
    x = torch.randn(20, 30, requires_grad=True)
    torch.manual_seed(1)
    fused, scale = relu_dropout(x * 1, 0.3, training=True)
    torch.manual_seed(1)
    expected = dropout(x.relu(), 0.3, training=True)
    torch.testing.assert_close(fused * scale, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (fused * scale, expected)))


@pytest.mark.parametrize("changes", [{}, ADAPTIVE, {"cutoffs": (5, 12), "d_embed": 6, "not_tied": True}], ids=str)
def test_the_three_ways_to_score_agree(changes):
    vocabulary = TransformerXL(replace(BASE, **changes)).vocabulary
    h, targets = torch.randn(30, 8), torch.arange(30)
    log_probs = vocabulary.log_probs(h)
    torch.testing.assert_close(log_probs.exp().sum(1), torch.ones(30))
    torch.testing.assert_close(vocabulary.scores(h, targets)[0], -log_probs.diagonal())
    torch.testing.assert_close(vocabulary.loss(h, targets), -log_probs.diagonal().sum())


@pytest.mark.parametrize("changes", [{}, ADAPTIVE], ids=str)
def test_a_hit_is_the_likeliest_of_all_tokens(changes):
    torch.manual_seed(0)
    vocabulary = TransformerXL(replace(BASE, init_std=2.0, **changes)).vocabulary
    h = torch.randn(200, 8)
    best = vocabulary.log_probs(h).argmax(-1)
    assert best.max() > 12 and vocabulary.scores(h, best)[1].all()
    assert not vocabulary.scores(h, (best + 1) % 30)[1].any()


def test_the_loss_of_a_very_unlikely_target_is_finite():
    inputs = torch.tensor([[300.0]]), torch.tensor([[1.0], [-1.0]]), torch.zeros(2), torch.tensor([1])
    assert loss.chunked_loss(*inputs, 0) == loss.plain_loss(*inputs) == 600


def test_dropout_drops_its_share_and_keeps_the_mean():
    x = torch.ones(400, 501)
    y = dropout(x, 0.1, training=True)
    assert (y == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert y.mean() == pytest.approx(1, abs=0.004)
    assert not torch.equal(y, dropout(x, 0.1, training=True))
    assert (add_dropout(x, x, 0.5, training=True).unique() == torch.tensor([1.0, 3.0])).all()
    assert torch.equal(dropout(x, 0.1, training=False), x)


def test_positions_stay_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        table = sinusoids(torch.tensor([1000, 1001]), 8)
    torch.testing.assert_close(table[1], plain_model.sinusoid(1001, 8).float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attn_type": 4, "token_shift": 2, "layer_embeddings": True},
        {"pre_lnorm": True, "clamp_len": 3},
        ADAPTIVE,
        ADAPTIVE | {"bigram_rows": 7, "copy_len": 20, "not_tied": True},
    ],
    ids=str,
)
@torch.no_grad()
def test_reading_with_a_cache_equals_full_recomputation(changes):
    model = make(changes | {"same_length": True}).eval()
    tokens = torch.randint(30, (1, 40))
    expected = model.vocabulary.log_probs(model.states(tokens, None, 6)[0][0])
    read = model.reader(6)
    found = [read(tokens[0, :15].tolist()), *(read([token]) for token in tokens[0, 15:].tolist())]
    torch.testing.assert_close(torch.stack(found), expected[14:], atol=1e-5, rtol=0)


@torch.no_grad()
def test_with_absolute_positions_a_reader_sees_its_last_window():
    model, text = make({"attn_type": 2, "mem_len": 0, "copy_len": 4}).eval(), torch.randint(30, (20,)).tolist()
    read = model.reader(6)
    for start, end in ((0, 4), (4, 19), (19, 20)):
        h, _ = model.states(torch.tensor([text[:end][-6:]]), None, 0)
        assert torch.equal(read(text[start:end]), model.vocabulary.log_probs(h[:, -1])[0])

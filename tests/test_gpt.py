"""--model=gpt, its copies, and the counts of parameters and FLOPs."""

import re
import shutil

import pytest
import torch
from helpers import ANY, GPT, LLAMA, LSTM, ROOT, TINY, assert_same_run, flags, summary
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import train
from benchmarks.common import start_run
from utils import g
from utils.errors import Refusal
from utils.model import gpt
from utils.run import compute

OURS = ANY | {"model": "gpt", "optim": "muon", "n_layer": 2, "d_model": 16, "dropout": 0.1, "dropatt": 0.1}
SOURCE = ROOT / "utils/model/gpt.py"


def model_of(options):
    start_run(*flags(**options))
    return g.state.model


def test_a_copy_of_its_file_has_the_same_bits_and_resumes_exactly(run, tmp_path):
    ours = OURS | {"threads": 2, "d_model": 64, "max_steps": None, "tokens_per_parameter": 0.004, "eval_interval": 4}
    out = run("straight", base=ours).out
    shutil.copy(SOURCE, tmp_path / "mine.py")
    run("broken", base=ours, model="mine.py:GPT", stop_at_step=3)
    run("broken", base=ours, model="mine.py:GPT", resume=True)
    assert_same_run(tmp_path / "straight", tmp_path / "broken")
    assert len(SOURCE.read_text().splitlines()) <= 150 and re.search(r"tokens/s \| [\d.]+ GFLOP/s", out)

    inner = 2 * (64 * (64 + 32 + 32 + 64) + 3 * 64 * 256)
    counts = summary(tmp_path / "straight")
    assert (counts["parameters"], counts["non_embedding_parameters"]) == (inner + 2 * 256 * 64, inner)
    assert 0 <= counts["tokens"] - 0.004 * inner < 6 * 16
    # Attention with dropout is not fused on a CPU: two matmuls, and four in the backward pass.
    assert counts["flops"] == counts["tokens"] * (6 * (inner + 256 * 64) + 2 * 6 * 2 * 16 * 64)
    assert counts["flops"] == summary(tmp_path / "broken")["flops"]


def test_another_layer_changes_no_other_weights_and_another_seed_does():
    shallow, deep, other = (model_of(OURS | changes).state_dict() for changes in ({}, {"n_layer": 3}, {"seed": 2}))
    assert all(torch.equal(weight, deep[name]) for name, weight in shallow.items())
    assert not torch.equal(deep["blocks.0.mlp.up.weight"], deep["blocks.1.mlp.up.weight"])
    assert not torch.equal(shallow["blocks.0.mlp.up.weight"], other["blocks.0.mlp.up.weight"])


def test_attention_depends_on_the_distance_of_two_positions_alone():
    torch.manual_seed(0)
    attention, x = gpt.Attention(16, 4, 2, 4, 0.0), torch.randn(2, 5, 16)

    def at(first, stride=1):
        angles = torch.outer(first + stride * torch.arange(5.0), torch.tensor([1.0, 0.1]))
        return attention(x, angles.cos(), angles.sin())

    assert torch.allclose(at(0), at(7), atol=1e-5) and not torch.allclose(at(0), at(0, stride=2), atol=1e-2)


def test_steps_move_the_logits_as_far_at_any_width():
    def moved(width):
        model = model_of(OURS | {"d_model": width, "n_layer": 1, "dropout": 0, "dropatt": 0, "check_model": False})
        for _ in range(3):
            train.train_step()
        return model.network(g.corpus.train_batch(g.options, 9).inputs).std().item()

    assert moved(256) == pytest.approx(moved(64), rel=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (OURS | {"not_tied": True}, "--not_tied: --model=gpt does not read that"),
        (OURS | {"model_args": "{n_kv_head: 3}"}, "n_kv_head must divide n_head"),
        (OURS | {"model_args": "{d_model: 32}"}, "--d_model: .* is not in --model_args"),
        (OURS | {"d_model": 100_000, "n_layer": 100}, "cannot fit in memory"),
        (GPT | {"dropout": 0.2}, "--dropout: .* only if that has no default"),
    ],
)
def test_a_flag_reaches_the_model_or_is_refused(options, message):
    with pytest.raises(Refusal, match=message):
        model_of(options)


@pytest.mark.parametrize("options", [TINY | {"mem_len": 32, "autograd": True}, LLAMA, GPT], ids=["xl", "llama", "file"])
def test_flops_are_those_that_torch_counts_in_a_whole_step(options, monkeypatch):
    for method in ("__enter__", "__exit__"):  # for its hooks, Transformer-XL would do more work
        monkeypatch.setattr(f"torch.utils.module_tracker.ModuleTracker.{method}", lambda *_: None)
    model_of(options | {"micro_batch_size": 4, "optim": "sgd"})
    for _ in range(2):  # which fills the memory
        train.train_step()
    with sdpa_kernel(SDPBackend.MATH):
        counted = compute.flops_per_batch(12)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        train.train_step()
    assert counted == counter.get_total_flops() > 0


def test_what_torch_passes_over_is_counted_and_a_recomputation_is_not():
    def flops(options):
        model_of(options | {"check_model": False})
        return g.state.about.flops_per_batch / (6 * 16)

    fused = OURS | {"dropatt": 0}  # its backward pass computes the scores again
    assert flops(fused) == 6 * (compute.size().non_embedding_parameters + 256 * 16) + 2 * 7 * 2 * 16 * 16
    assert flops(fused | {"gradient_checkpointing": True}) == flops(fused)
    assert flops(TINY) == flops(TINY | {"autograd": True})  # the chunked loss has a matmul in place
    assert flops(LSTM) == pytest.approx(6 * (compute.size().non_embedding_parameters + 256 * 16), rel=0.06)


def test_the_embeddings_and_the_output_layer_are_left_out_of_any_models_size(job):
    for options, outside in (
        (TINY | {"layer_embeddings": True, "bigram_rows": 5, "copy_len": 9}, 256 * (16 + 1 + 2 * 64) + (5 + 3) * 16),
        (LLAMA | {"not_tied": True}, 2 * 256 * 16),
        (GPT, 2 * 256 * 16),  # tied, and with a table of positions
        (LSTM, 256 * (2 * 16 + 1)),
        (job, 0),  # only the adapter is trained
    ):
        model_of(options)
        size = compute.size()
        assert size.parameters - size.non_embedding_parameters == outside and g.state.about.flops_per_batch

"""The forms that a step takes on CUDA, against the plain ones. They run on the CPU, and on a GPU if there is one."""

import json
import math
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    SHARED,
    needs_cuda,
    needs_shared,
    options,
    records,
    skip_without_bfloat16,
    summary,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from utils import gpu, gpu_forms
from utils.model import attention, loss
from utils.model.config import XLConfig
from utils.model.edits import is_edited
from utils.model.positions import attention_mask
from utils.model.xl import TransformerXL
from utils.optim.lamb import Lamb

# No size is aligned.
BASE = XLConfig(vocab_size=30, n_layer=2, n_head=2, d_head=5, d_model=6, d_embed=6, d_inner=12, mem_len=7, init_std=0.3)
AS_ON_CUDA = "from utils import gpu\ngpu.is_used = lambda x: True\n"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def on_cuda(request, monkeypatch):
    """A function that turns CUDA's forms on, and gives the device to run them on."""
    torch.manual_seed(0)
    monkeypatch.setattr(loss, "rows_per_chunk", lambda *_: 4)

    def switch():
        if request.param == "cpu":
            monkeypatch.setattr(gpu, "is_used", lambda x: True)
        return request.param

    return switch


def loss_and_gradients(model, tokens, dtype=None):
    """Of three segments: with no memory, with some, and a shorter one with all of it."""
    model.zero_grad()
    total, mems = 0, None
    for x, y in zip(tokens[:, :-1].split(5, 1), tokens[:, 1:].split(5, 1), strict=True):
        with torch.autocast(model.vocabulary.tables[0].device.type, dtype, enabled=dtype is not None):
            summed, mems = model(x, y, mems)
        summed.backward()
        total += summed.item()
    return total, {name: p.grad.cpu().clone() for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"d_head": 8, "vocab_size": 32, "mem_len": 3},
        {"mem_len": 0},
        {"fused_attention": False},
        {"same_length": True, "clamp_len": 4},
        {"pre_lnorm": True, "qk_norm": True, "token_shift": 2, "layer_embeddings": True},
        {"attn_type": 4, "d_head": 6},
        {"attn_type": 4, "d_head": 6, "compile": True},  # whose mask also hides the padding
        {"bigram_rows": 7, "copy_len": 8},
        {"attn_type": 2, "mem_len": 0},
        {"cutoffs": (5, 12), "div_val": 2, "proj_init_std": 0.3},
        {"cutoffs": (5, 30), "vocab_size": 33},  # no token is in the last cluster
        {"compile": True},  # the padded memory that compiled layers get
        {"gradient_checkpointing": True},
    ],
    ids=str,
)
def test_the_model_equals_the_plain_one(on_cuda, changes):
    config = replace(BASE, **changes)
    plain, model = TransformerXL(replace(config, autograd=True)), TransformerXL(config)
    model.load_state_dict(plain.state_dict())
    tokens = torch.randint(30, (3, 14))
    expected, gradients = loss_and_gradients(plain, tokens)
    model.to(on_cuda())
    torch.testing.assert_close(loss_and_gradients(model, tokens), (expected, gradients), atol=2e-4, rtol=1e-4)

    def joined(grads):
        return torch.cat([grads[name].flatten() for name in gradients])

    for dtype, tolerance in ((torch.float16, 0.03), (torch.bfloat16, 0.15)):
        found, grads = loss_and_gradients(model, tokens, dtype)
        assert found == pytest.approx(expected, rel=0.01) and found != expected
        assert (joined(grads) - joined(gradients)).norm() < tolerance * joined(gradients).norm()


@needs_cuda
@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
def test_attention_runs_on_the_memory_efficient_back_end(dtype):
    model, tokens = TransformerXL(replace(BASE, dropatt=0.1)).cuda(), torch.randint(30, (3, 14))
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):  # which raises where torch would fall back to another
        assert math.isfinite(loss_and_gradients(model, tokens, dtype)[0])


@needs_cuda
def test_rotary_attention_with_memory_runs_on_the_flash_back_end():
    skip_without_bfloat16({"bf16": True})
    model, tokens = TransformerXL(replace(BASE, attn_type=4, d_head=8)).cuda(), torch.randint(30, (3, 14))
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        assert math.isfinite(loss_and_gradients(model, tokens, torch.bfloat16)[0])


def test_the_relative_shift_holds_if_the_compiler_pads_the_matmul():
    class Padded(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            y = function(*args, **kwargs or {})
            return F.pad(y, (0, 3))[..., :-3] if function is torch.Tensor.matmul else y

    H, B, T, K, d = 2, 3, 4, 6, 8
    q, k, v = torch.randn(H, B, T, d), *torch.randn(2, H, B, K, d)
    inputs = q, torch.randn(2, H, d), k, v, torch.randn(H, 8, d), attention_mask(T, K, None, q.device), 0.0
    with Padded():
        assert not (q @ k.mT).is_contiguous()
        found = gpu_forms.relative_attention(*inputs)
    assert torch.equal(found, gpu_forms.relative_attention(*inputs))


@pytest.mark.parametrize("as_on_cuda", [False, True])
def test_float16_does_not_overflow_on_many_rows(monkeypatch, as_on_cuda):
    monkeypatch.setattr(gpu, "is_used", lambda x: as_on_cuda)
    rows, weight = 100_000, torch.zeros(8, 2, requires_grad=True)
    targets = torch.zeros(rows, dtype=torch.long)
    with torch.autocast("cpu", torch.float16):
        summed = loss.chunked_loss(torch.ones(rows, 2), weight, None, targets, options().fp16_chunk)
    (summed / rows).backward()
    torch.testing.assert_close(weight.grad[:, 0], 1 / 8 - torch.eye(8)[0], atol=0.01, rtol=0)


@pytest.mark.parametrize("trained", ["position", "bias", "ff.up"])
def test_frozen_and_unused_weights_get_no_gradient(on_cuda, trained):
    model, tokens = TransformerXL(BASE), torch.randint(30, (3, 14))
    for name, p in model.named_parameters():
        p.requires_grad_(trained in name)
    model.layers[1].ff.forward = lambda x: x
    _, expected = loss_and_gradients(model, tokens)
    model.to(on_cuda())
    seen = set()
    model.layers[0].ff.down.register_forward_pre_hook(lambda down, _: seen.add(down.weight.requires_grad))
    torch.testing.assert_close(loss_and_gradients(model, tokens, torch.float16)[1], expected, atol=0.05, rtol=0.05)
    assert seen == {False}


def test_a_model_made_in_python_uses_a_replaced_attention_and_loss(on_cuda, monkeypatch):
    monkeypatch.setattr(attention, "relative_attention", lambda qk, *_: qk * torch.nan)
    monkeypatch.setattr(loss, "chunked_loss", lambda h, *_: h.isnan().sum())
    tokens = torch.randint(30, (3, 5))
    assert TransformerXL(BASE).to(on_cuda())(tokens, tokens)[0] == 3 * 5 * BASE.d_model


def test_generation_equals_the_plain_one(on_cuda):
    model = TransformerXL(BASE).eval()

    @torch.no_grad()
    def log_probs():
        read = model.reader(window=6)
        return torch.stack([read(ids) for ids in ([1, 2, 3], [4], [5, 6, 7, 8, 9, 10, 11, 12], [13])]).cpu()

    expected = log_probs()
    model.to(on_cuda())
    torch.testing.assert_close(log_probs(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("vocab_size", [16, 13])
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_loss_equals_the_plain_one(on_cuda, vocab_size, has_bias, frozen):
    device = on_cuda()
    head = nn.Linear(6, vocab_size, has_bias, device).requires_grad_(not frozen)
    h, targets = torch.randn(11, 6, device=device, requires_grad=True), torch.randint(vocab_size, (11,), device=device)
    inputs = [h] if frozen else [h, *head.parameters()]
    found = 0.3 * loss.chunked_loss(h, head.weight, head.bias, targets, fp16_chunk=0)
    expected = 0.3 * loss.plain_loss(h, head.weight, head.bias, targets)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs))


def test_weights_are_cast_as_autocast_would_but_not_those_of_an_edit(on_cuda, monkeypatch):
    class WithRouter(nn.Module):
        def __init__(self, ff):
            super().__init__()
            self.up, self.down, self.router = ff.up, ff.down, nn.Linear(6, 1)

        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                gate = self.router(x.float())
            return self.down(self.up(x)) * gate

    model = TransformerXL(BASE)
    model.layers[0].ff = WithRouter(model.layers[0].ff)
    model.to(on_cuda())
    parameters, tokens = list(model.parameters()), torch.randint(30, (3, 14))
    seen = set()
    model.layers[1].ff.up.register_forward_pre_hook(lambda up, _: seen.add(up.weight.dtype))
    found = loss_and_gradients(model, tokens, torch.bfloat16)
    assert seen == {torch.bfloat16} and all(a is b for a, b in zip(parameters, model.parameters(), strict=True))

    monkeypatch.setattr(gpu_forms, "call_with_cast_weights", lambda layer, *inputs: layer(*inputs))
    expected = loss_and_gradients(model, tokens, torch.bfloat16)
    assert found[0] == expected[0]
    # Autocast's two copies of the keys' weights get their gradients added in float32, and our one in bfloat16.
    torch.testing.assert_close(found[1], expected[1], atol=0.02, rtol=0.02)


@pytest.mark.parametrize("apex", [False, True])
def test_lamb_equals_the_plain_one(on_cuda, monkeypatch, apex):
    monkeypatch.setattr(gpu_forms, "_LARGEST_STACKED", 12)
    shapes = (4, 3), (5,), (4, 3), (2, 2), (5,), (4, 3), (), (), (4, 4), (4, 4)
    weights = [(i + 1) * torch.randn(shape) for i, shape in enumerate(shapes)]
    grads = [torch.randn(shape) for shape in shapes]

    def stepped(device):
        params = [w.to(device, copy=True) for w in weights]
        for p, grad in zip(params, grads, strict=True):
            p.grad = grad.to(device)
        Lamb(params, 0.1, weight_decay=0.1, apex=apex).step()
        return [p.cpu() for p in params]

    torch.testing.assert_close(stepped("cpu"), stepped(on_cuda()))


@pytest.mark.parametrize(
    "feature",
    [
        {"fp16": True, "tokenizer": "word", "adaptive": True, "micro_batch_size": 4, "gradient_checkpointing": True},
        {"bf16": True, "attn_type": 4, "workers": 2},
    ],
    ids=str,
)
def test_these_forms_resume_exactly_and_their_flops_are_counted(run, tmp_path, feature):
    run.resumes_exactly([3], eval_interval=2, max_steps=5, check_model=True, edit=AS_ON_CUDA, **feature)
    assert summary(tmp_path / "broken")["flops"]


def test_an_edit_of_relative_attention_is_used(run, tmp_path):
    assert not is_edited("relative_attention"), "if gpu_forms.relative_attention still equals it, update its digest"
    replaced = AS_ON_CUDA + (
        "from utils.model import attention\n"
        "plain = attention.relative_attention\n"
        "attention.relative_attention = lambda *inputs: plain(*inputs) * (g.state.step < 2)\n"
    )
    assert "is edited" not in run("plain", edit=AS_ON_CUDA, fused_attention=False, stop_at_step=3).out
    assert "relative_attention is edited" in run("edited", edit=replaced, stop_at_step=3).out
    plain, edited = records(tmp_path / "plain"), records(tmp_path / "edited")
    assert plain[:2] == edited[:2] and plain[2] != edited[2]


@needs_shared
def test_enwik8s_step_is_lighter_than_nvidias():
    count = [sys.executable, SHARED / "pretend-gpu/count.py", "--config=enwik8_base", "--bf16", "--vocab_size=256"]
    counts = json.loads(subprocess.check_output(count, cwd=ROOT, text=True).splitlines()[-1])
    assert counts["launches"] < 898 and counts["traffic_gb"] < 75 and counts["kept_gb"] < 5.52
    assert counts["unaligned_tflop"] < 0.02 * counts["matmul_tflop"] and counts["host_waits"] == 1

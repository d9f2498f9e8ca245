"""Parts of a step in the forms that suit a GPU: few launches, aligned matmuls and few passes over memory.

All of it is plain torch, so the tests run it on a CPU too, against the code that it stands in for.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from .gpu import aligned, autocast_copy

_LARGEST_STACKED = 2**21  # elements. A larger tensor keeps the GPU busy by itself, and its copy would cost memory.

# Those of an xl.Block. One that an edit adds is left to autocast, because it may be meant to stay in float32.
_LINEAR_LAYERS = {"attention.qkv", "attention.position", "attention.out", "ff.up", "ff.down"}


def relative_attention(q: Tensor, biases: Tensor, k: Tensor, v: Tensor, r: Tensor, mask: Tensor, p: float) -> Tensor:
    """attention.relative_attention, with the position term as the bias of torch's fused attention.

    q: [H, B, T, d]. biases: [2, H, d]. k, v: [H, B, K, d]. r: [H, R, d], for the distances R - 1, ..., 0, with R > K.

    Only the memory-efficient back end takes a bias with a gradient. In torch's deterministic mode, its backward pass
    does not split the keys, so it sums in a fixed order.
    """
    H, B, T, d = q.shape
    K, R = k.size(2), r.size(1)
    if padding := aligned(d) - d:
        q, biases, k, v, r = (F.pad(x, (0, padding)) for x in (q, biases, k, v, r))
    qk, qr = (q.permute(1, 2, 0, 3) + biases[:, None, None]).unbind()  # [B, T, H, d]
    by_distance = qr.flatten(0, 1).transpose(0, 1) @ (r * d**-0.5).mT  # [H, B * T, R]
    # The relative shift. as_strided would do it too, but reads the wrong elements if the compiler pads the matmul.
    by_key = by_distance.reshape(H, B, T * R)[..., T:].view(H, B, T, R - 1)[..., -K:]
    bias = by_key.transpose(0, 1) + mask  # torch pads a copy of this, unless K is aligned
    if bias.requires_grad and not qk.requires_grad:  # the kernel would not save what its backward pass reads
        qk = qk.detach().requires_grad_()
    k, v = k.transpose(0, 1), v.transpose(0, 1)
    y = F.scaled_dot_product_attention(qk.transpose(1, 2), k, v, bias, dropout_p=p, scale=d**-0.5)
    return y[..., :d].transpose(0, 1)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, p: float) -> Tensor:
    """For queries that are the last of the keys. Flash attention takes no mask, but does take this stand-in for one."""
    from torch.nn.attention.bias import causal_lower_right  # which imports the compiler

    with _disable_current_modes():  # torch cannot make it while FLOPs are counted
        causal = causal_lower_right(q.size(2), k.size(2))
    return F.scaled_dot_product_attention(q, k, v, causal, dropout_p=p)


class ChunkedLoss(torch.autograd.Function):
    """loss.ChunkedLoss with a row of logits for each token, which is what CUDA's softmax and matmuls are fast on."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, size: int) -> Tensor:
        V = len(weight)
        h, weight = autocast_copy(h), autocast_copy(weight)
        if padding := aligned(V) - V:  # with tokens that have no probability
            weight = F.pad(weight, (0, 0, 0, padding))
            bias = F.pad(weight.new_zeros(V) if bias is None else bias, (0, padding), value=-torch.inf)
        of_targets, dh, dweight, dbias = [], [], None, None
        for x, y in zip(h.split(size), targets[:, None].split(size), strict=True):
            logits = F.linear(x, weight, bias)
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            of_targets.append(log_probs.gather(1, y))
            dlogits = torch.exp(log_probs, out=logits)  # softmax...
            dlogits.scatter_(1, y, of_targets[-1].expm1().to(dlogits.dtype))  # ...minus one-hot, before it is rounded
            del log_probs  # before the next chunk's are made
            dh.append(dlogits @ weight)
            if ctx.needs_input_grad[1]:
                dweight = _accumulated(dweight, (dlogits.T @ x)[:V])
            if ctx.needs_input_grad[2]:
                dbias = _accumulated(dbias, dlogits.sum(0, dtype=torch.float32)[:V])
        ctx.save_for_backward(torch.cat(dh), dweight, dbias)
        return -torch.cat(of_targets).sum()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        scale = scale.reshape(1)  # with a dimension, it makes the products float32
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None


def _accumulated(total: Tensor | None, part: Tensor) -> Tensor:
    """Sums are taken in float32. A single part stays as small as it is."""
    return part if total is None else total.float().add_(part)


def call_with_cast_weights(layer: nn.Module, *inputs: Any) -> Tensor:
    """layer(*inputs) under autocast, with its linear layers' weights cast in one launch, and their gradients too.

    torch.func.functional_call does such a swap too, but takes the host longer than the launches that it saves.
    """
    linears = [m for name, m in layer.named_modules() if name in _LINEAR_LAYERS and isinstance(m, nn.Linear)]
    places = [(m._parameters, name) for m in linears for name, p in m._parameters.items() if _is_trained(p)]
    weights = [parameters[name] for parameters, name in places]
    if not weights:
        return layer(*inputs)

    def put(tensors: Sequence[Any]) -> None:
        for (parameters, name), tensor in zip(places, tensors, strict=True):
            parameters[name] = tensor

    try:
        put(_CastTogether.apply(torch.get_autocast_dtype(inputs[0].device.type), *weights))
        return layer(*inputs)
    finally:
        put(weights)


def _is_trained(p: Tensor | None) -> bool:
    return p is not None and p.requires_grad


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor | None, ...]:
        ctx.set_materialize_grads(False)  # a weight that was not used gets no gradient, as under autocast
        return _copies(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *_copies(grads, torch.float32)


def _copies(tensors: Sequence[Tensor | None], dtype: torch.dtype) -> tuple[Tensor | None, ...]:
    copies = [None if x is None else torch.empty_like(x, dtype=dtype) for x in tensors]
    if originals := [x for x in tensors if x is not None]:
        torch._foreach_copy_([copy for copy in copies if copy is not None], originals)
    return tuple(copies)


def add_scaled(params: list[Tensor], directions: Sequence[Tensor], factors: Tensor, rate: float) -> None:
    """params[i] += rate * factors[i] * directions[i], for tensors of one shape at a time.

    _foreach_addcmul_ would launch a kernel for each tensor, because the factors have another shape than the tensors.
    """
    by_shape = defaultdict(list)
    for p, direction, factor in zip(params, directions, factors.unbind(), strict=True):
        by_shape[p.shape].append((p, direction, factor))
    for shape, alike in by_shape.items():
        if len(alike) == 1 or shape.numel() > _LARGEST_STACKED:
            for p, direction, factor in alike:
                p.addcmul_(direction, factor, value=rate)
            continue
        own_params, own_directions, own_factors = zip(*alike, strict=True)
        steps = torch.stack(own_directions).mul_(torch.stack(own_factors).view(-1, *[1] * len(shape)))
        torch._foreach_add_(own_params, steps.unbind(), alpha=rate)

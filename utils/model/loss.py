"""The training loss: cross-entropy, plain and in chunks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import gpu

LOGITS = {"cpu": 2**24, "gpu": 2**27}  # how many to hold at a time


def plain_loss(h: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """The summed loss of h [N, D] on targets [N]. Edit it, and it replaces chunked_loss."""
    return F.cross_entropy(F.linear(h, weight, bias).float(), targets, reduction="sum")


def logits_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed loss of logits [N, V], for models that compute their own."""
    return F.cross_entropy(logits.float(), targets, reduction="sum")


def chosen_loss(h: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: Any) -> Tensor:
    if options.autograd:  # which an edit of plain_loss turns on
        return plain_loss(h, weight, bias, targets)
    return chunked_loss(h, weight, bias, targets, options.fp16_chunk)


def chunked_loss(h: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, fp16_chunk: int) -> Tensor:
    size = rows_per_chunk(len(weight), h)
    is_fp16 = torch.is_autocast_enabled(h.device.type) and torch.get_autocast_dtype(h.device.type) == torch.float16
    if is_fp16 and fp16_chunk:  # a matmul sums a chunk's gradients, and no loss scale keeps that from overflowing
        size = min(size, fp16_chunk)
    if gpu.is_used(h):
        from .. import gpu_forms

        return gpu_forms.ChunkedLoss.apply(h, weight, bias, targets, size)
    return ChunkedLoss.apply(h, weight, bias, targets, size)


def rows_per_chunk(vocab_size: int, like: Tensor) -> int:
    return max(1, LOGITS["cpu" if gpu.is_like_cpu(like) else "gpu"] // vocab_size // 128) * 128


class ChunkedLoss(torch.autograd.Function):
    """plain_loss without all the logits in memory at once. Each chunk's gradient is taken while its logits exist."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, size: int) -> Tensor:
        loss = h.new_zeros((), dtype=torch.float32)
        dh = []
        dweight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        dbias = None if bias is None else torch.zeros_like(bias)
        for x, y in zip(h.split(size), targets[None].split(size, dim=1), strict=True):
            logits = weight @ x.T  # [V, n]: on a CPU, 1.5 times as fast as the transposed product
            dtype = logits.dtype
            logits = logits.float()
            if bias is not None:
                logits += bias[:, None]
            target = logits.sub_(logits.amax(0)).gather(0, y)
            total = logits.exp_().sum(0)
            loss += (total.log() - target).sum()
            probs = logits.div_(total)
            dlogits = probs.scatter_(0, y, probs.gather(0, y) - 1)  # softmax minus one-hot
            dh.append(dlogits.to(dtype).T @ weight)
            if dbias is not None:
                dbias += dlogits.sum(1)
            if dweight is not None and dtype == dweight.dtype:
                dweight.addmm_(dlogits, x)
            elif dweight is not None:  # mixed precision
                dweight += dlogits.to(dtype) @ x
        ctx.grads = torch.cat(dh).float(), dweight, dbias
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # scaled in place, so they serve one backward pass
        return *(None if grad is None else grad.mul_(scale) for grad in grads), None, None

"""Cross-entropy of a linear layer that never holds all the logits at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

LOGITS = {"cpu": 2**23, "gpu": 2**27}  # how many to hold at a time


def plain_loss(h: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The summed loss of h [N, D] on targets [N]. To edit the loss, edit this and run with --autograd."""
    return F.cross_entropy(F.linear(h, weight, bias).float(), targets, reduction="sum")


def rows_per_chunk(vocab_size: int, like: Tensor) -> int:
    return max(64, LOGITS["cpu" if like.is_cpu else "gpu"] // vocab_size)


class ChunkedLoss(torch.autograd.Function):
    """plain_loss, a few rows at a time. Each chunk's gradient is taken while its logits exist."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        loss = h.new_zeros((), dtype=torch.float32)
        dh, dweight, dbias = [], torch.zeros_like(weight), torch.zeros_like(bias)
        size = rows_per_chunk(len(weight), h)
        for x, y in zip(h.split(size), targets[:, None].split(size), strict=True):
            logits = F.linear(x, weight, bias)
            dtype, logits = logits.dtype, logits.float()
            target, top = logits.gather(1, y), logits.amax(1, keepdim=True)
            probs = torch.softmax(logits, 1, out=logits)
            # The top logit's probability gives the normaliser, and cannot underflow as the target's can.
            loss += (top - target - probs.amax(1, keepdim=True).log()).sum()
            dlogits = probs.scatter_(1, y, probs.gather(1, y) - 1)
            dbias += dlogits.sum(0)
            dh.append(dlogits.to(dtype) @ weight)
            if dtype == dweight.dtype:
                dweight.addmm_(dlogits.T, x)
            else:  # mixed precision
                dweight += dlogits.to(dtype).T @ x
        ctx.grads = torch.cat(dh).float(), dweight, dbias
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        del ctx.grads  # scaled in place, so they serve one backward pass
        return *(grad.mul_(scale) for grad in grads), None


chunked_loss = ChunkedLoss.apply

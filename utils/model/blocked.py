"""relative_attention for the CPU: blocks of queries that skip the keys in their future.

The backward pass is written by hand, so an edit to the forward pass alone would train wrongly.
Edit the plain twin in attention.py instead, and select it with --autograd.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .dropout import keep_mask

BLOCK = 64  # queries at a time: fewer skip more of the future, more make faster matmuls


def blocks(T: int, K: int) -> Iterator[tuple[slice, int, int]]:
    """Each block's queries, their number, and the number of keys that the last of them sees."""
    for start in range(0, T, BLOCK):
        stop = min(start + BLOCK, T)
        yield slice(start, stop), stop - start, K - T + stop


def shifted(by_distance: Tensor, t: int, n: int) -> Tensor:
    """The relative shift: [H, B * t, n + 1], by distance, as a view [H * B, t, n], by key."""
    return by_distance.view(-1, t * (n + 1))[:, t:].view(-1, t, n)


class BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qk: Tensor, qr: Tensor, k: Tensor, v: Tensor, r: Tensor, mask: Tensor, p: float) -> Tensor:
        H, B, T, d = qk.shape
        qk, k, v = qk.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        out, kept = [], []
        for rows, t, n in blocks(T, k.size(1)):
            scores = qk[:, rows] @ k[:, :n].mT
            scores += shifted(qr[:, :, rows].reshape(H, B * t, d) @ r[:, -n - 1 :].mT, t, n)
            weights = dropped = torch.softmax(scores.add_(mask[rows, :n]), -1, out=scores)
            if p:
                keep, scale = keep_mask(weights, p)
                dropped = (weights * keep).mul_(scale)
            out.append((dropped @ v[:, :n]).view(H, B, t, d).permute(1, 2, 0, 3))
            if any(ctx.needs_input_grad):
                kept += [weights, dropped]
        y = torch.cat(out, dim=1).permute(2, 0, 1, 3)  # laid out as the output projection reads it
        ctx.save_for_backward(qk, qr, k, v, r, y, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        qk, qr, k, v, r, y, *kept = ctx.saved_tensors
        H, B, T, d = qr.shape
        # Softmax's backward needs sum(weights * dweights) for each query, and that equals y · dy.
        mean = (y * dy).sum(-1, keepdim=True).flatten(0, 1)
        dy = dy.flatten(0, 1)
        dk, dv, dr = k.new_zeros(k.shape), v.new_zeros(v.shape), r.new_zeros(r.shape)
        dqk, dqr = [], []
        for (rows, t, n), weights, dropped in zip(blocks(T, k.size(1)), kept[::2], kept[1::2], strict=True):
            by_distance = qr.new_empty(H, B * t, n + 1)
            by_distance.view(H * B, -1)[:, :t] = 0  # the shifted view covers all but these
            dscores = torch.mul(dy[:, rows] @ v[:, :n].mT, dropped, out=shifted(by_distance, t, n))
            dscores.addcmul_(weights, mean[:, rows], value=-1)
            dv[:, :n] += dropped.mT @ dy[:, rows]
            dk[:, :n] += dscores.mT @ qk[:, rows]
            dr[:, -n - 1 :] += by_distance.mT @ qr[:, :, rows].reshape(H, B * t, d)
            dqk.append((dscores @ k[:, :n]).view(H, B, t, d))
            dqr.append((by_distance @ r[:, -n - 1 :]).view(H, B, t, d))
        return torch.cat(dqk, 2), torch.cat(dqr, 2), dk.view(H, B, -1, d), dv.view(H, B, -1, d), dr, None, None


blocked_attention = BlockedAttention.apply

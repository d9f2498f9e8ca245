"""Attention over a segment and its memory.

Shapes: B rows, T queries, M remembered positions, K = M + T keys, H heads of width d.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import gpu
from .blank import blank
from .config import RELATIVE, ROTARY, XLConfig
from .dropout import dropout
from .linear import QKV, is_hooked
from .positions import Positions, rotate

BLOCK = 128  # fewer queries skip more of the future, more make faster matmuls


@dataclass
class Cache:
    """What one layer keeps while generating, so that a new token needs no old one recomputed."""

    kv: Tensor | None = None  # [2, H, B, M, d]
    r: Tensor | None = None  # the projected sinusoids
    inputs: Tensor | None = None  # [B, token_shift, d_model]

    def forget(self, keep: int) -> None:
        if self.kv is not None:
            self.kv = self.kv[..., max(0, self.kv.size(3) - keep) :, :]


def relative_attention(qk: Tensor, qr: Tensor, k: Tensor, v: Tensor, r: Tensor, mask: Tensor, p: float) -> Tensor:
    """Transformer-XL's attention (Dai et al. 2019, section 3.3). Edit it, and it replaces the fused one on CUDA.

    qk, qr: [H, B, T, d], the scaled queries with their content and position bias. k, v: [H, B, K, d].
    r: [H, K + 1, d], for the distances K, ..., 0.
    """
    H, B, T, d = qk.shape
    K = k.size(2)
    by_distance = qr.reshape(H, B * T, d) @ r.mT
    # Query i needs the columns from T - i on. Rows are K + 1 long, so reading them
    # K at a time moves each one a column further: the relative shift is a view.
    by_key = by_distance.view(H, B, T * (K + 1))[..., T:].view(H, B, T, K)
    scores = (qk @ k.mT).add_(by_key).add_(mask)
    return dropout(scores.softmax(-1), p, training=True) @ v


def in_blocks(qk: Tensor, qr: Tensor, k: Tensor, v: Tensor, r: Tensor, mask: Tensor, p: float) -> Tensor:
    """relative_attention for BLOCK queries at a time, each block without the keys in its future."""
    n = mask.size(1) - len(mask)  # the keys that the queries so far can see
    parts = []
    for qk_part, qr_part, rows in zip(qk.split(BLOCK, 2), qr.split(BLOCK, 2), mask.split(BLOCK), strict=True):
        n += len(rows)
        parts.append(relative_attention(qk_part, qr_part, k[:, :, :n], v[:, :, :n], r[:, -n - 1 :], rows[:, :n], p))
    return torch.cat(parts, dim=2)


class Attention(nn.Module):
    def __init__(self, config: XLConfig) -> None:
        super().__init__()
        self.config = config
        width = config.n_head * config.d_head
        self.qkv = blank(QKV(config.d_model, 3 * width, bias=False))
        self.out = blank(nn.Linear(width, config.d_model, bias=False))
        if config.attn_type == RELATIVE:
            self.position = blank(nn.Linear(config.d_model, width, bias=False))

    def project(self, x: Tensor, mem: Tensor | None, cache: Cache | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries [H, B, T, d] from the segment; keys and values [H, B, K, d] from memory and segment."""
        H, d = self.config.n_head, self.config.d_head

        def heads(y: Tensor) -> Tensor:  # [B, N, n * H * d] -> [n, H, B, N, d]
            return y.unflatten(-1, (-1, H, d)).permute(2, 3, 0, 1, 4)

        x = gpu.autocast_copy(x)
        # Memory is projected apart from x, so that autograd computes no gradient for it.
        if type(self.qkv) is QKV and self.qkv.bias is None and not is_hooked(self.qkv):
            q, kv, mem_kv = self.qkv.parts(x, mem)
        else:  # a hook or a replacement must be called, though that computes queries for the memory too
            mem_kv = None if mem is None else self.qkv(mem)[..., H * d :]
            q, kv = (part.contiguous() for part in self.qkv(x).split([H * d, 2 * H * d], dim=-1))
        kv = heads(kv)
        if mem_kv is not None:
            kv = torch.cat([heads(mem_kv), kv], dim=3)
        if cache is not None:
            if cache.kv is not None:
                kv = torch.cat([cache.kv, kv], dim=3)
            cache.kv = kv
        k, v = kv.unbind()
        return heads(q).squeeze(0), k, v

    def forward(self, x: Tensor, mem: Tensor | None, at: Positions, biases: Tensor, cache: Cache | None) -> Tensor:
        """x: [B, T, d_model], mem: [B, M, d_model] -> [B, T, d_model]."""
        c = self.config
        p = c.dropatt if self.training else 0.0
        q, k, v = self.project(x, mem, cache)
        if c.qk_norm:
            q = F.layer_norm(q, (c.d_head,)).to(v.dtype)
            k = F.layer_norm(k, (c.d_head,)).to(v.dtype)

        if c.attn_type == RELATIVE:
            r = cache.r if cache else None
            if r is None or len(r) < len(at.table):
                r = self.position(at.table)
            if cache is not None:
                cache.r = r
            r = r.unflatten(-1, (c.n_head, c.d_head)).transpose(0, 1)  # [H, distances, d]
            if c.fused_attention and gpu.is_used(x):
                from .. import gpu_forms

                y = gpu_forms.relative_attention(q, biases, k, v, r, at.mask, p)
            else:
                biased = q.contiguous() + biases[:, :, None, None]  # [2, H, B, T, d]
                qk, qr = (biased * c.d_head**-0.5).to(v.dtype).unbind()
                attend = in_blocks if gpu.is_like_cpu(x) and x.size(1) > BLOCK else relative_attention
                y = attend(qk, qr, k, v, r[:, -k.size(2) - 1 :], at.mask, p)
        else:
            if c.attn_type == ROTARY:
                q, k = rotate(q, at.table), rotate(k, at.table)
            if at.causal and q.size(2) == k.size(2):
                y = F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)
            elif at.causal and c.fused_attention and gpu.is_autocast(x) and not c.compile:
                from .. import gpu_forms

                y = gpu_forms.causal_attention(q, k, v, p)
            else:
                y = F.scaled_dot_product_attention(q, k, v, at.mask.to(q.dtype), dropout_p=p)
        return self.out(y.permute(1, 2, 0, 3).flatten(2))

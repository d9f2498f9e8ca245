"""--model=gpt: a current decoder. It imports only torch, so that you can copy it and change it:

    cp utils/model/gpt.py my_gpt.py
    python train.py --model=my_gpt.py:GPT --optim=muon --d_model=256

Muon's best rate is about the same at every width (muP: Yang et al. 2022, 2023). Its update of a hidden matrix has the
same spectral norm at any width, so only the two ends, which AdamW trains, need the scales below.

Shapes: B rows, T tokens, D = d_model, H heads, V = vocab_size.
"""

import zlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EMBEDDING_STD = 0.025
EMBEDDING_SCALE = 12.0  # AdamW's steps do not grow with a weight, so a small one with a factor learns faster
HEAD_SCALE = 256.0  # over D: a step moves all D terms of a logit the same way
SHARPNESS = 2.0  # of attention, whose scores QK-norm bounds
ROTARY_BASE = 1000.0


def norm(x: Tensor) -> Tensor:
    """RMSNorm. It needs no gain, since a matrix follows."""
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-6).type_as(x)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions (Su et al. 2021): each pair of channels turns by an angle that grows with the position."""
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).type_as(x)


class Attention(nn.Module):
    def __init__(self, d_model: int, n_head: int, n_kv_head: int, d_head: int, dropatt: float) -> None:
        super().__init__()
        self.d_head, self.group, self.dropatt = d_head, n_head // n_kv_head, dropatt
        self.q = nn.Linear(d_model, n_head * d_head, bias=False)
        self.k = nn.Linear(d_model, n_kv_head * d_head, bias=False)
        self.v = nn.Linear(d_model, n_kv_head * d_head, bias=False)
        self.out = nn.Linear(n_head * d_head, d_model, bias=False)

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.d_head)).transpose(1, 2)  # [B, H, T, d_head]

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q = rotate(norm(self.heads(self.q(x))), cos, sin)
        k = rotate(norm(self.heads(self.k(x))), cos, sin)
        v = self.heads(self.v(x))
        # A group of queries shares a key and a value. With enable_gqa=True, float32 on CUDA has no fused kernel.
        k, v = k.repeat_interleave(self.group, dim=1), v.repeat_interleave(self.group, dim=1)
        dropatt = self.dropatt if self.training else 0.0
        scale = SHARPNESS / self.d_head**0.5
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=dropatt, is_causal=True, scale=scale)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """SwiGLU (Shazeer 2020)."""

    def __init__(self, d_model: int, d_inner: int) -> None:
        super().__init__()
        self.gate = nn.Linear(d_model, d_inner, bias=False)
        self.up = nn.Linear(d_model, d_inner, bias=False)
        self.out = nn.Linear(d_inner, d_model, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, attention: Attention, mlp: MLP, dropout: float) -> None:
        super().__init__()
        self.attention, self.mlp = attention, mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(norm(x), cos, sin))
        return x + self.dropout(self.mlp(norm(x)))


class GPT(nn.Module):
    def __init__(
        self,
        vocab_size: int,
        n_layer: int,  # these come from the flags of the same names
        n_head: int,
        d_head: int,
        d_model: int,
        d_inner: int,
        dropout: float,
        dropatt: float,
        n_kv_head: int | None = None,  # this, and any that you add, from --model_args='{n_kv_head: 1}'
    ) -> None:
        super().__init__()
        if n_kv_head is None:
            n_kv_head = n_head if n_head % 2 else n_head // 2
        if n_kv_head < 1 or n_head % n_kv_head or d_head % 2:
            raise ValueError("n_kv_head must divide n_head, and d_head must be even")
        self.d_head = d_head
        self.embedding = nn.Embedding(vocab_size, d_model)
        self.blocks = nn.ModuleList(
            Block(Attention(d_model, n_head, n_kv_head, d_head, dropatt), MLP(d_model, d_inner), dropout)
            for _ in range(n_layer)
        )
        self.head = nn.Linear(d_model, vocab_size, bias=False)
        self.initialise()

    def initialise(self) -> None:
        """Each matrix is drawn by the seed and its name. So a layer that you add changes no other's weights."""
        for name, layer in self.named_modules():
            generator = torch.Generator().manual_seed(torch.initial_seed() ^ zlib.crc32(name.encode()))
            if isinstance(layer, nn.Embedding):
                nn.init.normal_(layer.weight, std=EMBEDDING_STD, generator=generator)
            elif isinstance(layer, nn.Linear) and name.endswith((".out", "head")):  # each block starts as the identity
                nn.init.zeros_(layer.weight)
            elif isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.5 / layer.in_features**0.5, generator=generator)

    def forward(self, tokens: Tensor) -> Tensor:
        """tokens [B, T] -> logits [B, T, V]."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        channels = torch.arange(0, self.d_head, 2, device=tokens.device)
        angles = positions[:, None] * ROTARY_BASE ** (-channels / self.d_head)  # [T, d_head / 2]
        cos, sin = angles.cos(), angles.sin()

        x = EMBEDDING_SCALE * self.embedding(tokens)  # [B, T, D]
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(norm(x) * (HEAD_SCALE / x.size(-1)))

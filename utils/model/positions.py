"""What attention knows about order: sinusoids, rotations, and which keys a query may see."""

from typing import NamedTuple

import torch
from torch import Tensor


class Positions(NamedTuple):
    """Made once per forward pass and shared by all layers. T queries, K = M + T keys."""

    mask: Tensor  # [T, K], added to the scores: 0 or -inf
    table: Tensor  # relative: [≥ K + 1, d_model], sinusoids of the distances ..., 1, 0. rotary: [K, d_head]
    causal: bool  # whether the mask hides the future and nothing else


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[N] -> [N, width]: all the sines, then all the cosines. Always float32: half precision cannot count."""
    exponents = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32) / width
    angles = positions.float()[:, None] * 10000.0**-exponents
    return torch.cat([angles.sin(), angles.cos()], dim=-1)[:, :width]


def countdown(length: int, clamp_len: int, device: torch.device) -> Tensor:
    """length - 1, ..., 1, 0, capped at clamp_len if that is positive."""
    distances = torch.arange(length - 1, -1, -1, device=device)
    return distances.clamp(max=clamp_len) if clamp_len > 0 else distances


def attention_mask(T: int, K: int, window: int | None, device: torch.device) -> Tensor:
    """The last T of K positions each see themselves and the past, `window` positions at most."""
    hidden = torch.full((T, K), -torch.inf, device=device)
    future = hidden.triu(K - T + 1)
    return future if window is None else future + hidden.tril(K - T - window)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Rotary positions (Su et al. 2021): turn x [..., N, d_head] by the last N angles of the table."""
    sin, cos = table[-x.size(-2) :].chunk(2, dim=-1)
    turned = x * torch.cat([cos, cos], -1) + x.roll(sin.size(-1), -1) * torch.cat([-sin, sin], -1)
    return turned.to(x.dtype)

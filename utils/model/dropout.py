"""Dropout with masks cut from bulk random bits, because torch's CPU dropout draws one number at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import gpu

LEVELS = 2**16  # each element gets 16 random bits, so on the CPU p is rounded to a multiple of 1/65536


def use_bulk_bits(x: Tensor) -> bool:
    return gpu.is_like_cpu(x) and not torch.compiler.is_compiling()


def keep_mask(like: Tensor, p: float) -> tuple[Tensor, float]:
    """Bytes that are 0 with probability p and otherwise 1, and the factor that restores the mean."""
    # Seeded from torch's generator, so whatever seeds, saves or rewinds that one governs this one too.
    generator = np.random.SFC64(int(torch.randint(2**62, ())))
    bits = generator.random_raw(like.numel() // 4 + 1).view(np.uint16)[: like.numel()]
    dropped = min(round(p * LEVELS), LEVELS - 1)
    mask = torch.from_numpy((bits >= dropped).view(np.uint8))
    return mask.view(like.shape).to(like.device), LEVELS / (LEVELS - dropped)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    if not (training and p and use_bulk_bits(x)):
        return F.dropout(x, p, training)
    mask, scale = keep_mask(x, p)
    return (x * mask).mul_(scale)


def add_dropout(residual: Tensor, x: Tensor, p: float, training: bool) -> Tensor:
    """residual + dropout(x), in one pass."""
    if not (training and p and use_bulk_bits(x)):
        return residual + F.dropout(x, p, training)
    mask, scale = keep_mask(x, p)
    return torch.addcmul(residual, x, mask, value=scale)


def relu_dropout(x: Tensor, p: float, training: bool) -> tuple[Tensor, float]:
    """dropout(relu(x)) in place, as a tensor and a factor that the next matmul applies for free."""
    if not (training and p and use_bulk_bits(x)):
        return F.dropout(x, p, training).relu_(), 1.0  # in this order, the backward pass keeps one tensor less
    mask, scale = keep_mask(x, p)
    # Autograd need not know of the mask: ReLU's backward already gives no gradient where its output is 0.
    x.detach().mul_(mask)
    return x.relu_(), scale

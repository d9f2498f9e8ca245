"""Rounding numbers so that their float64 sum is exact, and so the same in any order (Ozaki et al. 2012)."""

import torch
from torch import Tensor

_EXPONENT = 0x7FF << 52  # those bits of a float64
_HIGHEST = 2.0**900  # takes the place of an infinity or a nan, which rounding then leaves as they are


def spare_bits(terms: int) -> int:
    """The bits that each of so many integers may have, if their sum is to fit in the 53 of a float64."""
    return 53 - (terms - 1).bit_length()


def shift_for(largest: Tensor, bits: int) -> Tensor:
    """A float64 whose last bit is worth one step of a grid: a power of two, of which 2 ** bits exceed `largest`."""
    leading_bit = (largest.double().view(torch.int64) & _EXPONENT).view(torch.float64).clamp_(max=_HIGHEST)
    return leading_bit.mul_(1.5 * 2 ** (53 - bits))


def on_grid(x: Tensor, shift: Tensor) -> Tensor:
    """x in float64. Adding the shift rounds it to the grid, and subtracting that again is exact."""
    return x.to(torch.float64, copy=True).add_(shift).sub_(shift)

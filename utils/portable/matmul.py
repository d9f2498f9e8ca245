"""Matrix products, by the machine's own BLAS, on operands so coarse that it never has to round.

Numbers are rounded to a grid on which their float64 sum is exact, and so the same in any order (Ozaki et al. 2012).
"""

import functools

import torch
from torch import Tensor

from .basic import scaled
from .rules import replaces, require_float32

_TERMS = 2048  # a longer sum is taken in parts, so that operands keep at least 21 bits
_CACHED = 2**18  # numbers that fit in a CPU's cache. A batch of matrices is multiplied in pieces of that size.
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


def _shift(x: Tensor, dim: int) -> Tensor:
    """Each row or column has a grid of its own, so that an outlier coarsens no other."""
    largest = torch.maximum(x.amax(dim, keepdim=True), x.amin(dim, keepdim=True).neg_())  # quicker than abs()
    return shift_for(largest, bits=spare_bits(x.size(dim)) // 2)


def _at_a_time(a: Tensor, b: Tensor) -> int:
    """How much of the first dimension is multiplied at once. It changes no bit."""
    if a.dim() == 2 or not a.is_cpu:
        return max(len(a), len(b))  # all of it: the first dimensions of two matrices are not a batch, and may differ
    (_, M, K), N = a.shape, b.size(2)
    threads = torch.get_num_threads()
    return max(1, _CACHED // (M * K + K * N + M * N) // threads) * threads


def _rounded_product(a: Tensor, b: Tensor) -> Tensor:
    """Exact but for the rounding of the operands, and then of the result to float32."""
    result = a.new_empty(*a.shape[:-1], b.size(-1))
    parts = [x.split(_at_a_time(a, b)) for x in (result, a, _shift(a, -1), b, _shift(b, -2))]
    for out, rows, row_shift, columns, column_shift in zip(*parts, strict=True):
        out.copy_(on_grid(rows, row_shift) @ on_grid(columns, column_shift))
        out.add_(0.0)  # the sign of a sum of zeros depends on the BLAS
    return result


@replaces("mm", "bmm")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    """[..., M, K] @ [..., K, N]."""
    require_float32("a matmul", a, b)
    if a.shape[:-2] != b.shape[:-2] or a.size(-1) != b.size(-2):
        raise RuntimeError(f"matrices of shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if not (a.numel() and b.numel()):  # empty, or all zeros
        return a @ b
    if a.size(-1) <= _TERMS:
        return _rounded_product(a, b)
    parts = map(_rounded_product, a.split(_TERMS, -1), b.split(_TERMS, -2))
    return functools.reduce(Tensor.add_, parts)


@replaces("addmm", "baddbmm")
def addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    require_float32("a matmul", x)
    product = scaled(matmul(a, b), alpha)
    return product.add_(scaled(x, beta)) if beta else product


@replaces("mv")
def mv(a: Tensor, vector: Tensor) -> Tensor:
    return matmul(a, vector[:, None])[:, 0]


@replaces("dot")
def dot(x: Tensor, y: Tensor) -> Tensor:
    return mv(x[None], y)[0]

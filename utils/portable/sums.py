"""Sums in one fixed order, and the means, variances and norms that are made of them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from .basic import div
from .functions import power, sqrt
from .rules import replaces

Dims = Sequence[int] | None  # None and [] both mean all dimensions
_SMALL = 2**16  # numbers. To copy so many costs less than a norm's calls.


def fold(x: Tensor, dim: int) -> Tensor:
    """The sum over a dimension, which is kept. The second half is added to the first until one number is left."""
    n = x.size(dim) if x.dim() else 1
    if n < 2:
        return x.sum(dim, keepdim=True).contiguous()
    half = 2 ** ((n - 1).bit_length() - 1)  # the greatest power of two below n
    first, rest = x.split(half, dim)
    if n == 2 * half:
        x = first + rest
    else:
        x = first.clone()
        x.narrow(dim, 0, n - half).add_(rest)
    while half > 1:
        x, rest = x.chunk(2, dim)
        x += rest
        half //= 2
    return x.clone(memory_format=torch.contiguous_format)


def _listed(x: Tensor, dims: Dims) -> list[int]:
    if not (dims and x.dim()):
        return list(range(x.dim()))
    listed = sorted({dim % x.dim() for dim in dims if -x.dim() <= dim < x.dim()})
    if len(listed) < len(dims):
        raise IndexError(f"dimensions {list(dims)} are out of range, or repeat, for a tensor of {list(x.shape)}")
    return listed


def _count(x: Tensor, dims: Dims) -> int:
    return math.prod(x.size(dim) for dim in _listed(x, dims))


@replaces("sum")
def total(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    dims = _listed(x, dims)
    x = x.to(dtype or x.dtype)
    if len(dims) == x.dim():
        return fold(x.flatten(), 0).view([1] * x.dim() if keepdim else [])
    for dim in dims:
        x = fold(x, dim)
    return x if keepdim else x.squeeze(dims)


@replaces("mean")
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return div(total(x, dims, keepdim, dtype=dtype), _count(x, dims))


@replaces("var_mean")
def var_mean(
    x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    centre = mean(x, dims, keepdim=True)
    centred = x - centre
    degrees = max(0, _count(x, dims) - (1 if correction is None else correction))
    variance = div(total(centred * centred, dims, keepdim), degrees)
    return variance, centre.view(variance.shape)


@replaces("var")
def var(x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@replaces("std")
def std(x: Tensor, dims: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Tensor:
    return sqrt(var(x, dims, correction=correction, keepdim=keepdim))


@replaces("linalg_vector_norm")
def norm(
    x: Tensor, order: float = 2, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if order == 0:
        return total((x != 0).to(x.dtype), dims, keepdim)
    if math.isinf(order):  # the largest or the smallest
        return torch.linalg.vector_norm(x, order, dims, keepdim)
    powers = x * x if order == 2 else power(x.abs(), order)
    return power(total(powers, dims, keepdim), 1 / order)


@replaces("_foreach_norm", any_type=True)
def norms(tensors: list[Tensor], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    """norm() of each. Small ones of one shape are taken together, which gives the same bits in fewer calls."""
    alike = defaultdict(list)
    for x in tensors:
        if x.numel() <= _SMALL:
            alike[x.shape, x.dtype, x.device].append(x)
    found: dict[Tensor, Tensor] = {}
    for group in alike.values():
        rows = torch.stack(group).reshape(len(group), group[0].numel())
        found.update(zip(group, norm(rows, order, [1], dtype=dtype), strict=True))
    return [found[x] if x in found else norm(x, order, dtype=dtype) for x in tensors]


@replaces("cumsum")
def cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    """Hillis and Steele's scan: each round doubles the number of terms that a place has."""
    dtype = dtype or x.dtype
    sums = torch.atleast_1d(x.to(dtype).to(torch.float64, copy=True))
    n, reach = sums.size(dim), 1
    while reach < n:
        sums.narrow(dim, reach, n - reach).add_(sums.narrow(dim, 0, n - reach).clone())
        reach *= 2
    return sums.to(dtype).contiguous().view(x.shape)

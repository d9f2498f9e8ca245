"""Where an index comes twice or two values are equal, torch leaves the order open. These rules fix it."""

from typing import Any

import torch
from torch import Tensor

from .basic import div, scaled
from .matmul import on_grid, shift_for, spare_bits
from .rules import refuse, replaces

_MOST_BITS = 50  # on_grid needs some of a float64's for itself


def _sums_by_place(count: int, places: Tensor, values: Tensor) -> Tensor:
    """places [N], values [N, D] -> [count, D]. The values that meet share a grid, so they add up exactly."""
    sums = values.new_zeros(count, values.size(1), dtype=torch.float64)
    if len(places):
        largest = values.new_zeros(count).scatter_reduce_(0, places, values.abs().amax(1), "amax")
        bits = min(_MOST_BITS, spare_bits(len(places)))
        sums.index_add_(0, places, on_grid(values, shift_for(largest, bits)[places, None]))
    return sums.to(values.dtype)


def _numbered(x: Tensor) -> Tensor:
    """Each element's place in x.flatten(), in the shape of x."""
    return torch.arange(x.numel(), device=x.device).view(x.shape)


def _added(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    column = values.to(x.device).expand(places.shape).reshape(-1, 1)
    return x + _sums_by_place(x.numel(), places.flatten(), column).view(x.shape)


def _overwritten(x: Tensor, places: Tensor, values: Tensor) -> Tensor:
    """The last value for a place holds."""
    values = values.to(x.device).expand(places.shape).flatten()
    places, order = places.flatten().sort(stable=True)
    last = torch.searchsorted(places, places, right=True) - 1
    return x.flatten().index_put((places,), values[order[last]]).view(x.shape)


def _corner(values: Tensor, index: Tensor) -> Tensor:
    """scatter reads only as much of its values as it has indices."""
    corner = values[tuple(slice(size) for size in index.shape)]
    if corner.numel() != index.numel():
        raise RuntimeError(f"the index is {list(index.shape)}, and the values are only {list(values.shape)}")
    return corner


def _slices(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    """The places that index_copy and index_add write to."""
    places = _numbered(x).index_select(dim, index)
    if places.numel() != values.numel():
        raise RuntimeError(f"the index selects {list(places.shape)}, and the values are {list(values.shape)}")
    return places


@replaces("scatter", any_type=True)
def scatter(x: Tensor, dim: int, index: Tensor, values: Any, *, reduce: str | None = None) -> Tensor:
    if reduce:
        refuse("scatter(reduce=)")
    is_one_per_line = index.numel() < 2 or index.size(dim) == 1
    if is_one_per_line or not isinstance(values, Tensor):  # no two different values can meet
        return x.scatter(dim, index, values)
    return _overwritten(x, _numbered(x).gather(dim, index), _corner(values, index))


@replaces("scatter_add")
def scatter_add(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _added(x, _numbered(x).gather(dim, index), _corner(values, index))


@replaces("index_copy", any_type=True)
def index_copy(x: Tensor, dim: int, index: Tensor, values: Tensor) -> Tensor:
    return _overwritten(x, _slices(x, dim, index, values), values)


@replaces("index_add")
def index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, *, alpha: float = 1) -> Tensor:
    return _added(x, _slices(x, dim, index, values), scaled(values, alpha))


@replaces("index_put", "_index_put_impl", any_type=True)
def index_put(x: Tensor, indices: Any, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    if accumulate and not x.is_floating_point():
        return torch.ops.aten.index_put(x, indices, values, accumulate)
    places = torch.ops.aten.index(_numbered(x), indices)
    return _added(x, places, values) if accumulate else _overwritten(x, places, values)


@replaces("embedding_dense_backward")
def embedding_backward(grad: Tensor, ids: Tensor, count: int, padding_id: int, by_frequency: bool) -> Tensor:
    used, places, frequencies = ids.flatten().long().unique(return_inverse=True, return_counts=True)
    rows = _sums_by_place(len(used), places, grad.reshape(-1, grad.size(-1)))
    if by_frequency:
        rows = div(rows, frequencies[:, None])
    rows.masked_fill_(used[:, None] == padding_id, 0.0)
    return grad.new_zeros(count, grad.size(-1)).index_copy_(0, used, rows)


@replaces("sort", any_type=True)
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    order = x.argsort(dim=dim, descending=descending, stable=True)
    return x.gather(dim, order), order


@replaces("topk", any_type=True)
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True) -> tuple[Tensor, Tensor]:
    values, order = sort(x, dim, descending=largest)
    if not x.dim():
        return values, order
    return values.narrow(dim, 0, k).contiguous(), order.narrow(dim, 0, k).contiguous()

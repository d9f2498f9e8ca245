"""Arithmetic that torch does in one kernel, where a machine may fuse a product and a sum, and so round only once."""

import math
from typing import Any

import torch
from torch import Tensor

from .rules import refuse, replaces

Number = Tensor | float


def scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _promoted(x: Any, *others: Number) -> Any:
    """x in the type of an operation with the others. In its own, such as uint8, a product could overflow."""
    if isinstance(x, Tensor):
        for other in others:
            x = x.to(torch.result_type(x, other))
    return x


def _term(x: Number, factor: float, beside: Number) -> Any:
    return x if factor == 1 else _promoted(x, beside) * factor


def as_tensor(value: Number, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(value, Tensor):
        return value.to(device).to(dtype)
    return torch.full((), value, dtype=dtype, device=device)


@replaces("add", any_type=True)
def add(x: Tensor, y: Number, alpha: float = 1, *, out: Tensor | None = None) -> Tensor:
    return torch.add(x, _term(y, alpha, beside=x), out=out)


@replaces("sub", any_type=True)
def sub(x: Tensor, y: Number, alpha: float = 1, *, out: Tensor | None = None) -> Tensor:
    return torch.sub(x, _term(y, alpha, beside=x), out=out)


@replaces("rsub", any_type=True)
def rsub(x: Tensor, y: Number, alpha: float = 1) -> Tensor:
    return y - _term(x, alpha, beside=y)


@replaces("div", any_type=True)
def div(x: Number, y: Number, *, rounding_mode: str | None = None, out: Tensor | None = None) -> Tensor:
    """On CUDA, torch multiplies by the reciprocal of a divisor that is a number on the host. So it is sent over."""
    dtype = torch.result_type(x, y)
    if rounding_mode and dtype.is_floating_point:
        refuse(f"div(rounding_mode={rounding_mode!r}) in {dtype}")
    is_on_host = not isinstance(y, Tensor) or (y.is_cpu and y.dim() == 0)
    if is_on_host and isinstance(x, Tensor) and not rounding_mode:
        y = as_tensor(y, dtype if dtype.is_floating_point else torch.float32, x.device)
    return torch.div(x, y, rounding_mode=rounding_mode, out=out)


@replaces("reciprocal")
def reciprocal(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return torch.div(x.new_ones(()), x, out=out)


@replaces("addcmul")
def addcmul(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1, out: Tensor | None = None) -> Tensor:
    return torch.add(x, scaled(_promoted(a, x, b), value) * b, out=out)


@replaces("addcdiv")
def addcdiv(x: Tensor, a: Tensor, b: Tensor, *, value: float = 1, out: Tensor | None = None) -> Tensor:
    return torch.add(x, div(scaled(_promoted(a, x, b), value), b), out=out)


@replaces("lerp")
def lerp(start: Tensor, end: Tensor, weight: Number, *, out: Tensor | None = None) -> Tensor:
    """From the nearer end, so that weights of 0 and 1 give the ends themselves."""
    if isinstance(weight, Tensor):
        way = end - start
        return torch.where(weight < 0.5, start + way * weight, end + way * (weight - 1), out=out)
    nearer, share = (start, weight) if weight < 0.5 else (end, weight - 1)
    return torch.add(nearer, (end - start).mul_(share), out=out)


@replaces("allclose")
def allclose(x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    return bool(x.isclose(y, rtol, atol, equal_nan).all())


@replaces("round")
def round_(x: Tensor, *, decimals: int = 0, out: Tensor | None = None) -> Tensor:
    if decimals:
        refuse("round(decimals=)")
    return torch.round(x, out=out)


@replaces("arange", any_type=True)
def arange(*bounds: float, dtype: torch.dtype | None = None, **place: Any) -> Tensor:
    dtype = dtype or torch.tensor(bounds).dtype
    if not dtype.is_floating_point:
        return torch.arange(*bounds, dtype=dtype, **place)
    start, end = (0, bounds[0]) if len(bounds) == 1 else bounds[:2]
    step = bounds[2] if len(bounds) == 3 else 1
    return _evenly_spaced(start, step, math.ceil((end - start) / step), place).to(dtype)


@replaces("linspace", any_type=True)
def linspace(start: Number, end: Number, steps: int, *, dtype: torch.dtype | None = None, **place: Any) -> Tensor:
    if dtype and not dtype.is_floating_point:
        refuse(f"linspace in {dtype}")
    start, end = float(start), float(end)
    points = _evenly_spaced(start, (end - start) / max(1, steps - 1), steps, place)
    if steps > 1:
        points[-1:].fill_(end)
    return points.to(dtype or torch.float32)


def _evenly_spaced(start: float, step: float, count: int, place: dict[str, Any]) -> Tensor:
    return torch.arange(count, **place).double().mul_(step).add_(start)

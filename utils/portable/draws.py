"""Random numbers. Each draw takes a seed from torch's CPU generator, and its bits from NumPy's SFC64.

CUDA's generator is another algorithm, and the CPU's normal and uniform kernels depend on the instruction set.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from .basic import Number, div
from .functions import cos, log, sqrt
from .indexing import topk
from .rules import refuse, replaces

Shape = Sequence[int]
_AT_A_TIME = 2**16  # normal numbers, each of which takes several float64s to make


def _integers(shape: Shape, generator: Generator | None) -> Tensor:
    """Of 63 random bits, on the CPU."""
    if generator is not None and generator.device.type != "cpu":
        refuse(f"a torch.Generator on {generator.device.type}")
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    bits = np.random.SFC64(seed).random_raw(math.prod(shape)) >> np.uint64(1)
    return torch.from_numpy(bits.view(np.int64)).view(tuple(shape))


def _uniform(shape: Shape, generator: Generator | None, bits: int = 52) -> Tensor:
    """From 0 to just below 1, in float64."""
    return (_integers(shape, generator) >> (63 - bits)).double().mul_(1 / 2**bits)


def _normal(count: int, generator: Generator | None) -> Tensor:
    """By Box and Muller's method."""
    radius = sqrt(log(1 - _uniform([count], generator)).mul_(-2).float())
    return cos(_uniform([count], generator).mul_(2 * math.pi)).mul_(radius)


def _like(x: Tensor, drawn: Tensor) -> Tensor:
    return drawn.to(x.dtype).to(x.device)


@replaces("uniform")
def uniform(x: Tensor, low: float = 0, high: float = 1, *, generator: Generator | None = None) -> Tensor:
    bits = 24 if x.dtype == torch.float32 else 52  # with more, a number could be rounded up to 1
    return _like(x, _uniform(x.shape, generator, bits).mul_(high - low).add_(low))


@replaces("normal_")
def normal_like(x: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    drawn = torch.empty(x.numel(), dtype=x.dtype, device="cpu")
    for part in drawn.split(_AT_A_TIME):
        part.copy_(_normal(len(part), generator))
    return drawn.view(x.shape).to(x.device).mul_(std).add_(mean)


@replaces("normal", any_type=True)
def normal(
    mean: Number, std: Number = 1, shape: Shape | None = None, *, generator: Generator | None = None, **options: Any
) -> Tensor:
    empty = torch.empty_like(torch.add(mean, std)) if shape is None else torch.empty(tuple(shape), **options)
    return normal_like(empty, generator=generator).mul_(std).add_(mean)


@replaces("exponential")
def exponential(x: Tensor, rate: float = 1, *, generator: Generator | None = None) -> Tensor:
    return _like(x, div(log(1 - _uniform(x.shape, generator)), -rate))


@replaces("bernoulli_", any_type=True)
def bernoulli_like(x: Tensor, p: Number = 0.5, *, generator: Generator | None = None) -> Tensor:
    chance = torch.as_tensor(p, dtype=torch.float64, device="cpu")
    if not ((chance >= 0) & (chance <= 1)).all():
        raise RuntimeError("bernoulli needs probabilities from 0 to 1")
    return _like(x, _uniform(x.shape, generator) < chance)


@replaces("bernoulli", any_type=True)
def bernoulli(x: Tensor, p: Number | None = None, *, generator: Generator | None = None) -> Tensor:
    return bernoulli_like(x, x if p is None else p, generator=generator)


@replaces("multinomial")
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Each class waits an exponential time, divided by its weight, and the first to finish are drawn."""
    if not (weights.isfinite().all() and (weights >= 0).all() and weights.any(-1).all()):
        raise RuntimeError("multinomial needs weights that are finite, not negative and not all zero")
    if replacement:
        return torch.cat([multinomial(weights, 1, generator=generator) for _ in range(count)], dim=-1)
    speeds = weights.double() / exponential(weights.double(), generator=generator)
    return topk(speeds, count)[1]


@replaces("randint", any_type=True)
def randint(*args: Any, generator: Generator | None = None, dtype: torch.dtype | None = None, **place: Any) -> Tensor:
    *bounds, shape = args
    low, high = bounds if len(bounds) == 2 else (0, bounds[0])
    if high <= low:
        raise RuntimeError(f"randint needs low < high, and has {low} and {high}")
    return (_integers(shape, generator) % (high - low) + low).to(place.get("device"), dtype)


@replaces("randperm", any_type=True)
def randperm(n: int, *, generator: Generator | None = None, dtype: torch.dtype | None = None, **place: Any) -> Tensor:
    return _integers([n], generator).argsort(stable=True).to(place.get("device"), dtype)


def _filling(make: Callable[..., Tensor], fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A rule that makes an empty tensor from its arguments, and fills it."""

    def rule(*args: Any, generator: Generator | None = None, **options: Any) -> Tensor:
        x = make(*args, **options)
        if x.is_meta:
            return x
        if x.dtype not in (torch.float32, torch.float64):
            refuse(f"random numbers in {x.dtype}")
        return fill(x, generator=generator)

    return rule


replaces("rand", any_type=True)(_filling(torch.empty, uniform))
replaces("randn", any_type=True)(_filling(torch.empty, normal_like))
replaces("rand_like", any_type=True)(_filling(torch.empty_like, uniform))
replaces("randn_like", any_type=True)(_filling(torch.empty_like, normal_like))

"""exp, log, roots, powers, sines and erf, as polynomials. Most are computed in float64 and then rounded."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .basic import Number, as_tensor, div, reciprocal
from .rules import replaces, require_float32

_LN_2 = Fraction("0.69314718055994530941723212145817656807550")
_LN_10 = Fraction("2.30258509299404568401799145468436420760110")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858")
_LOG2_E = float(1 / _LN_2)
_SQUARINGS = 7  # so whole exponents below 128 need no logarithm
_LARGEST_ANGLE = 8e8  # radians. Beyond it, _remainder loses digits.

# Coefficients, from the constant term on. These are Taylor series.
_EXP = [1 / math.factorial(n) for n in range(15)]
_SIN = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]  # sin(x) / x, in x²
_COS = [(-1) ** n / math.factorial(2 * n) for n in range(9)]  # in x²
_ATANH = [1 / (2 * n + 1) for n in range(11)]  # atanh(x) / x, in x²
_ERF = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) * 2 / math.sqrt(math.pi) for n in range(7)]  # erf(x) / x, in x²
# These are minimax fits, with relative errors of 8e-8 and 4e-8.
_EXP2 = [1.0, 0.693151295, 0.240164444, 0.0557999313, 0.00901700556, 0.00186714169]  # 2 ** x, from 0 to 1
_ERFC = [  # erfc(x) * exp(x²) / t, in t = 2 / (2 + x), for x from 0 to 10
    0.282086432, 0.282375276, 0.243104041, 0.202685609, -0.0266223289,
    0.278061748, -0.487194657, 0.284572154, -0.0590683296,
]  # fmt: skip


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule."""
    y = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        y.add_(coefficient).mul_(x)
    return y.add_(coefficients[0])


def _remainder(x: Tensor, period: Fraction) -> tuple[Tensor, Tensor]:
    """(n, x - n * period), with the nearest whole n, in float64.

    The period is subtracted in three pieces (Cody and Waite). The first two are short, so that their products
    with an n of up to 5e8 are exact.
    """
    n = (x * float(1 / period)).round_()
    for kind in (np.float32, np.float32, np.float64):
        piece = float(kind(float(period)))
        x = x - n * piece
        period -= Fraction(piece)
    return n, x


def _two_to_the(n: Tensor) -> Tensor:
    """For whole numbers from -1022 to 1023, by writing them into the exponent of a float64."""
    return ((n.long() + 1023) << 52).view(torch.float64)


@replaces("exp")
def exp(x: Tensor) -> Tensor:
    """In float32 it is quick, for softmax: the relative error is 1e-7 * (2 + |x|), and results below 1e-38 are 0."""
    if x.dtype == torch.float32:
        exponent = (x * _LOG2_E).clamp_(-127, 128)
        whole = exponent.floor()
        fraction = exponent.sub_(whole)
        two_to_the_whole = whole.add_(127).mul_(2**23).int().view(torch.float32)  # 0 and infinity at the ends
        return _polynomial(fraction, _EXP2).mul_(two_to_the_whole)
    n, rest = _remainder(x.clamp(-750, 750), _LN_2)
    half = (n * 0.5).floor_()  # 2 ** n itself may be out of range
    return _polynomial(rest, _EXP).mul_(_two_to_the(half)).mul_(_two_to_the(n - half))


@replaces("expm1")
def expm1(x: Tensor) -> Tensor:
    terms = 8 if x.dtype == torch.float32 else len(_EXP)
    return torch.where(x.abs() < 0.35, _polynomial(x, _EXP[1:terms]).mul_(x), exp(x).sub_(1))


@replaces("log")
def log(x: Tensor) -> Tensor:
    mantissa, exponent = x.double().frexp()
    is_low = mantissa < math.sqrt(0.5)
    mantissa = torch.where(is_low, mantissa * 2, mantissa)  # from 0.71 to 1.41
    ratio = (mantissa - 1).div_(mantissa + 1)  # log(mantissa) = 2 atanh(ratio)
    y = _polynomial(ratio * ratio, _ATANH).mul_(ratio).mul_(2)
    y += (exponent - is_low.int()).double().mul_(float(_LN_2))
    y.masked_fill_(x == 0, -math.inf).masked_fill_(x == math.inf, math.inf).masked_fill_(x < 0, math.nan)
    return y.to(x.dtype)


def _log_to_base(x: Tensor, base: float, its_log: Fraction) -> Tensor:
    """A power of the base gives a whole number, so that floor(log2(8)) is not 2."""
    y = div(log(x.double()), float(its_log))
    whole = y.round()
    return torch.where(power(base, whole) == x, whole, y).to(x.dtype)


@replaces("log2")
def log2(x: Tensor) -> Tensor:
    return _log_to_base(x, 2.0, _LN_2)


@replaces("log10")
def log10(x: Tensor) -> Tensor:
    return _log_to_base(x, 10.0, _LN_10)


@replaces("log1p")
def log1p(x: Tensor) -> Tensor:
    """The second factor makes up for what rounding 1 + x has lost (Goldberg 1991)."""
    exact = x.double()
    rounded = (exact + 1) - 1
    y = log(exact + 1).mul_(exact / rounded)
    return torch.where((rounded == 0) | (x == math.inf), x, y.to(x.dtype))


@replaces("sqrt")
def sqrt(x: Tensor) -> Tensor:
    """torch's may be a last bit off. In float64, that never changes what the root of a float32 is rounded to."""
    if x.dtype == torch.float32:
        return x.double().sqrt_().float()
    scale = _two_to_the(x.frexp().exponent >> 1)
    near_one = x / scale / scale
    root = sqrt(near_one.float()).double()
    for _ in range(2):  # Newton's method
        root = (root + near_one / root).mul_(0.5)
    return torch.where((x == 0) | (x == math.inf), x, root * scale)


@replaces("rsqrt")
def rsqrt(x: Tensor) -> Tensor:
    return reciprocal(sqrt(x))


@replaces("pow", any_type=True)
def power(base: Number, exponent: Number) -> Tensor:
    dtype = torch.result_type(base, exponent)
    if not dtype.is_floating_point:
        return torch.pow(base, exponent)  # type: ignore[arg-type]
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor):
        x = base.to(dtype)
        match exponent:
            case 1:
                return x.clone()
            case 2:
                return x * x
            case 3:
                return x * x * x
            case 0.5:
                return sqrt(x)
            case -0.5:
                return rsqrt(x)
            case -1:
                return reciprocal(x)

    tensors: list[Any] = [value for value in (base, exponent) if isinstance(value, Tensor)]
    device = max(tensors, key=Tensor.dim).device  # a single number may be on the CPU
    x, y = (as_tensor(value, torch.float64, device) for value in (base, exponent))
    is_small_and_whole = (y == y.floor()) & (y.abs() < 2**_SQUARINGS)
    by_squaring = _power_by_squaring(x, torch.where(is_small_and_whole, y, 0).long())
    is_usable = is_small_and_whole & (by_squaring != 0)  # x ** -n is also 0 if only x ** n is out of range
    return torch.where(is_usable, by_squaring, _power_by_log(x, y)).to(dtype)


def _power_by_squaring(x: Tensor, n: Tensor) -> Tensor:
    """Exact if the result fits in a float64, so that 2 ** 4 is not 15.99…"""
    result = torch.ones_like(x)
    for bit in range(_SQUARINGS):
        result = torch.where((n.abs() & 2**bit) > 0, result * x, result)
        x = x * x
    return torch.where(n < 0, reciprocal(result), result)


def _power_by_log(x: Tensor, y: Tensor) -> Tensor:
    size = exp(y * log(x.abs())).masked_fill_(x.abs() == 1, 1.0)
    is_whole = y == y.floor()
    is_odd = is_whole & (y * 0.5 != (y * 0.5).floor())
    is_undefined = (x < 0) & x.isfinite() & ~is_whole
    is_negative = (x < 0) | (reciprocal(x) < 0)  # the second finds -0.0
    return torch.where(is_negative & is_odd, -size, size).masked_fill_(is_undefined, math.nan)


@replaces("exp2")
def exp2(x: Tensor) -> Tensor:
    return power(2.0, x)


def _sine(x: Tensor, quarter_turns: int) -> Tensor:
    """sin(x + quarter_turns * pi / 2), or nan where that would be wrong."""
    n, angle = _remainder(x.double(), _HALF_PI)
    n += quarter_turns
    quadrant = n - (n * 0.25).floor_().mul_(4)
    square = angle * angle
    is_cosine = (quadrant == 1) | (quadrant == 3)
    y = torch.where(is_cosine, _polynomial(square, _COS), _polynomial(square, _SIN).mul_(angle))
    return torch.where(quadrant >= 2, -y, y).to(x.dtype).masked_fill_(x.abs() > _LARGEST_ANGLE, math.nan)


@replaces("sin")
def sin(x: Tensor) -> Tensor:
    return _sine(x, 0)


@replaces("cos")
def cos(x: Tensor) -> Tensor:
    return _sine(x, 1)


@replaces("erfc")
def erfc(x: Tensor) -> Tensor:
    require_float32("erf or GELU", x)
    t = reciprocal(x.abs().mul_(0.5).add_(1))
    tail = _polynomial(t, _ERFC).mul_(t).mul_(exp((x * x).neg_()))
    return torch.where(x < 0, 2 - tail, tail)


@replaces("erf")
def erf(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 0.5, _polynomial(x * x, _ERF).mul_(x), (1 - erfc(x.abs())).mul_(x.sign()))

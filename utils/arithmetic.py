"""Whether the arithmetic is torch's own or that of --portable, and the parts of Python's that depend on it.

math.cos, math.exp and ** call the system's math library, and sum() rounds in another way from Python 3.12 on.
"""

import functools
import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from .errors import Refusal

_applied = ExitStack()
_is_portable = False


def is_portable() -> bool:
    return _is_portable


def use(portable: bool) -> None:
    """For all that this process computes from now on, as with the number of threads."""
    global _is_portable
    if portable and not _is_portable:
        from .portable import mode

        _applied.enter_context(mode.applied())
    elif not portable:
        _applied.close()
    _is_portable = portable


def check_portable() -> None:
    """Before a portable run computes. The user's code has run since it was set up, and may have changed that."""
    from .portable import mode

    if not _is_portable:
        raise Refusal("the arithmetic of --portable was turned off. First call utils.arithmetic.use(portable=True).")
    mode.check_subnormals()


@contextmanager
def restored() -> Iterator[None]:
    """Afterwards, the arithmetic is as it was before."""
    before = _is_portable
    try:
        yield
    finally:
        use(before)


def _tensor(x: float) -> Tensor:
    return torch.tensor(x, dtype=torch.float64)


def cos(x: float) -> float:
    return float(_tensor(x).cos()) if _is_portable else math.cos(x)


def exp(x: float) -> float:
    return float(_tensor(x).exp()) if _is_portable else math.exp(x)


def power(base: float, exponent: float) -> float:
    return float(_tensor(base).pow(exponent)) if _is_portable else base**exponent


def total(numbers: Iterable[float]) -> float:
    return functools.reduce(operator.add, numbers, 0.0) if _is_portable else sum(numbers)

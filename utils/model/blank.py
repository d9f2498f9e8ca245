"""Parameters that TransformerXL.initialise() is to draw. What an edit writes to one of them before that stays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.utils.deterministic
from torch import Tensor, nn

# The bits of a signalling NaN. Arithmetic turns it into an ordinary NaN, so an edit that computes with it shows.
_BLANK = 0x7FA00000
M = TypeVar("M", bound=nn.Module)


def blank_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, _BLANK, dtype=torch.int32).view(torch.float32))


def blank(layer: M) -> M:
    """The layer, without the initial values that torch has given it."""
    for p in layer.parameters():
        p.data = blank_parameter(*p.shape).data
    return layer


def is_blank(p: Tensor) -> Tensor:
    """For each element."""
    return p.detach().view(torch.int32) == _BLANK if p.dtype == torch.float32 else torch.tensor(False)


@contextmanager
def empty_as_nan() -> Iterator[None]:
    """So that initialise() notices a torch.empty() that an edit has left as it is. It needs deterministic mode."""
    settings: Any = torch.utils.deterministic
    was, settings.fill_uninitialized_memory = settings.fill_uninitialized_memory, True
    try:
        yield
    finally:
        settings.fill_uninitialized_memory = was

"""The table of rules, which the other files fill in."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from ..errors import Refusal

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]  # takes the arguments of the operation's schema
    any_type: bool  # otherwise it is called only with a first argument in float32 or float64


RULES: dict[str, Rule] = {}


def replaces(*names: str, any_type: bool = False) -> Callable[[Function], Function]:
    """The rule for these operations of torch.ops.aten. It also serves their in-place, out= and _foreach_ forms.

    If it has a parameter `out`, the in-place form writes there directly, and needs no copy.
    """

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(names, Rule(function, any_type)))
        return function

    return register


def refuse(what: str) -> NoReturn:
    inner = str(Path(torch.__file__).parent), str(Path(__file__).parent)
    caller = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(inner)][-1:]
    place = f" ({caller[0].filename}, line {caller[0].lineno})" if caller else ""  # a GPU's backward pass has none
    raise Refusal(
        f"--portable has no rule for {what}{place}, so its bits could depend on the machine. Write it with "
        "other operations, add a rule as docs/scaling.md shows, or start a run without --portable."
    )


def require_float32(what: str, *tensors: Tensor) -> None:
    """For the rules that are not precise enough for float64."""
    for tensor in tensors:
        if tensor.dtype != torch.float32:
            refuse(f"{what} in {tensor.dtype}")

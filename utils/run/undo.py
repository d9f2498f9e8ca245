"""Giving the parts of a state their content back, after something that must leave no trace."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..optim import has_modes
from . import checkpoint

if TYPE_CHECKING:
    from train import State


@contextmanager
def optimizer_in_eval(state: "State") -> Iterator[None]:
    """Inside, the model has the weights that the optimizer's eval() gives it, if it has that method."""
    optimizer: Any = state.optimizer
    with ExitStack() as undo:
        if has_modes(optimizer):
            remember(optimizer, undo, seen=set())  # train() alone would bring the weights back only up to rounding
            optimizer.eval()
            undo.callback(optimizer.train)
        yield


def eval_weights(state: "State") -> dict[str, Any] | None:
    """For a checkpoint, so that its model can be used without running the optimizer's code."""
    with optimizer_in_eval(state):
        return checkpoint.snapshot(state.model.state_dict()) if has_modes(state.optimizer) else None


def remember(value: Any, undo: ExitStack, seen: set[int]) -> None:
    """Have `undo` give the value, and all that it holds, their present content again."""
    if id(value) in seen:
        return
    seen.add(id(value))
    held: Any = ()
    if isinstance(value, Tensor):
        undo.callback(lambda was: value.data.copy_(was), checkpoint.snapshot(value))
    elif hasattr(value, "param_groups"):  # torch's optimizers would replace their groups as they load
        held = [vars(value)]
    elif hasattr(value, "state_dict"):
        undo.callback(value.load_state_dict, checkpoint.snapshot(value.state_dict()))
    elif isinstance(value, dict):
        undo.callback(value.update, dict(value))
        undo.callback(value.clear)  # the last callback runs first
        held = value.values()
    elif isinstance(value, list):
        undo.callback(value.__setitem__, slice(None), list(value))
        held = value
    elif isinstance(value, tuple):
        held = value
    elif dataclasses.is_dataclass(value):
        held = [vars(value)]
    for item in held:
        remember(item, undo, seen)

"""Steps and evaluations that must leave no trace, and giving the state its content back after them."""

import dataclasses
import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import g, randomness
from ..optim import has_modes
from . import checkpoint, console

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


@contextmanager
def scratch_folder() -> Iterator[None]:
    """For steps that are not the run's. An edit of the loop may write files of its own, so it gets empty folders."""
    logdir = g.logdir
    with tempfile.TemporaryDirectory() as scratch:
        for folder in logdir.glob("*/") if logdir else ():
            Path(scratch, folder.name).mkdir()
        g.logdir = g.folder.logdir = Path(scratch)
        try:
            yield
        finally:
            g.logdir = g.folder.logdir = logdir  # type: ignore[assignment]


@contextmanager
def undone() -> Iterator[None]:
    """Inside, nothing is printed. Afterwards the state is as before, in the very objects that a script may hold."""
    state, model = g.state, g.state.model
    with ExitStack() as undo:
        undo.callback(randomness.set_state, g.device, randomness.get_state(g.device))
        undo.callback(model.load_state_dict, checkpoint.snapshot(model.state_dict()), strict=False)
        undo.callback(_set_gradients, {p: p.grad if p.grad is None else p.grad.cpu() for p in model.parameters()})
        remember([vars(state), g.summary], undo, seen=set(map(id, [state.about, model, *model.parameters()])))
        with model.snapshot().visited(), scratch_folder(), console.quietly(), redirect_stdout(io.StringIO()):
            yield


def _set_gradients(grads: dict[Any, Tensor | None]) -> None:
    for p, grad in grads.items():
        p.grad = None if grad is None else grad.to(p.device)

"""next-step.json, beside a checkpoint: what the step after it gave. A resume from there must get the same.

Where a launch ends, no step follows its checkpoint. So it takes a spare one, and undoes it.
"""

import io
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import g, randomness
from . import checkpoint, console
from .gradients import checksum
from .metrics import Record
from .undo import remember


def describe(record: Record) -> dict[str, Any]:
    """The step's line, and a checksum of each gradient and each tensor of the fingerprint. All workers call this."""
    state = g.state
    grads = {name: p.grad for name, p in state.model.network.named_parameters()}
    tensors = {} if record["skipped"] else {f"the gradient of {name}": grad for name, grad in grads.items()}
    tensors |= dict(checkpoint.leaves(checkpoint.trained_parts(state.state_dict())))
    checksums = {name: int(checksum([x])) for name, x in tensors.items() if isinstance(x, Tensor)}
    return {"line": record, "evaluated": state.evaluated, "tensors": checksums}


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

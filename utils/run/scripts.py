"""Noticing what a script has done to g between its calls of setup(), train_step() and main_loop()."""

import logging
import weakref
from pathlib import Path
from typing import Any

from .. import arithmetic, g
from ..config.flags import FLAGS
from ..config.options import recorded
from ..errors import Refusal
from . import checkpoint, plan
from .origin import Origin
from .state import State

log = logging.getLogger("samebits")

ASSIGNED = Path("g.state")  # the path of an Origin that a script has assigned, and that is no file
_built: weakref.WeakSet[State] = weakref.WeakSet()  # the last state that setup() made. Any other is a script's.
_args_at_setup: dict[str, Any] = {}


def note_built_state() -> None:
    _built.clear()
    _built.add(g.state)


def assigned_state() -> Origin | None:
    """After `g.state = load_state(path)`, the run goes on from that, unless a new --init_from is given."""
    state = getattr(g, "state", None)
    if state is None or state in _built or not state.about.get("data"):
        return None
    if recorded(g.args)["init_from"] not in (None, state.about["options"]["init_from"]):
        return None
    return Origin(ASSIGNED, checkpoint.snapshot(state.state_dict()), continues=True)


def note_args() -> None:
    """All but --logdir, which main_loop() reads and which may therefore change after setup()."""
    _args_at_setup.update({name: getattr(g.args, name) for name in FLAGS if name != "logdir"})


def warn_of_late_args() -> None:
    changed = [name for name, value in _args_at_setup.items() if getattr(g.args, name) != value]
    if changed:
        log.warning(f"g.args.{changed[0]} was changed after setup(), to no effect. Change it before setup()")


def check_still_set_up() -> None:
    """Refuse a step if a script has replaced one part of g, and the others still refer to the old one."""
    if g.reducer.state is not g.state:
        raise Refusal("g.state was replaced after setup(). Call setup() again, which goes on from it.")
    if getattr(g.options, "portable", False):  # a script's own Namespace may lack it
        arithmetic.check_portable()
    if plan.options_change_at(g.options, g.state.step):
        raise Refusal(how_to_change_options())
    model = g.state.model
    if model is not g.reducer.built_for and set(model.parameters()).isdisjoint(g.reducer.params):
        raise Refusal(
            "g.state.model was replaced after setup(), so its gradients would not be cleared or clipped. Make it in "
            "make_state(), or follow it with g.reducer = train.make_reducer(g.state)."
        )


def how_to_change_options() -> str:
    return (
        f"--earlier_options changes the options at step {g.state.step}, so the run must be set up anew. Call "
        "save_state(), give that file as g.args.load_state_fn, call setup(), and repeat the script's changes"
    )

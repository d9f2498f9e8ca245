"""A script may train in a folder that holds another run, or later steps of its own. Those are kept in earlier-*/."""

from pathlib import Path

from .. import g, ownership
from ..errors import log
from ..files import write_text
from ..imports import ROOT
from ..ownership import RECORD, RUN_MARK, SCRATCH
from . import checkpoint, record
from .logged import read_lines
from .origin import Origin


def set_aside(logdir: Path, origin: Origin) -> bool:
    """Set aside whatever did not lead to g.state. Returns whether that was the whole run."""
    losses = {line["step"]: line.get("loss") for line in read_lines(logdir) if line["split"] == "train"}
    if (origin.continues and origin.is_in(logdir)) or _led_to_state(losses):
        _set_aside_later_steps(logdir, origin, last_logged=max(losses, default=0))
        return False
    _set_aside_run(logdir)
    return True


def _led_to_state(losses: dict[int, float | None]) -> bool:
    """Whether these logged losses are of g.state's run. The state remembers its last few, to compare with."""
    step, recent = g.state.step, g.state.health.recent
    logged = [losses.get(earlier) for earlier in range(step - len(recent) + 1, step + 1)]
    return bool(recent) and logged == recent


def _set_aside_later_steps(logdir: Path, origin: Origin, last_logged: int) -> None:
    checkpoints = checkpoint.in_folder(logdir)
    later = [path for step, path in checkpoints.items() if step > g.state.step]
    at_step = checkpoints.get(g.state.step)
    if at_step and not _is_same_state(at_step / "state.pt", origin):
        later.insert(0, at_step)
    if later or last_logged > g.state.step:
        aside = ownership.set_aside(logdir, move=later, copy=ownership.descriptions(logdir))
        log.info(f"the steps that this run replaces are kept in {aside}")


def _is_same_state(path: Path, origin: Origin) -> bool:
    if path.resolve() == origin.path.resolve():
        return True
    try:
        fingerprint = checkpoint.fingerprint(checkpoint.read(path))
    except checkpoint.Damaged:
        return False
    return "optimizer" in origin.saved and fingerprint == checkpoint.fingerprint(origin.saved)


def _set_aside_run(logdir: Path) -> None:
    to_copy = [logdir / RECORD, logdir / "config.yaml"]  # without these, the folder would not be known as a run's
    to_move = list(checkpoint.in_folder(logdir).values())  # oldest first, so that a kill leaves the newest
    for path in ownership.reserved_in(logdir):
        is_running = path.resolve() == ROOT  # as in `python RUN/code/train.py`
        if not (path in (*to_move, *to_copy) or path.name == SCRATCH or is_running):
            to_move.append(path)
    aside = ownership.set_aside(logdir, move=to_move, copy=to_copy)
    write_text(logdir / RUN_MARK, "")  # the new run has had no checkpoint
    record.write_pending(logdir, g.args)
    log.info(f"the run that {logdir} held is kept in {aside}")

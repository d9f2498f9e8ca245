"""What a launch does in its folder before its first step, so that a resume finds this very run and no other."""

import logging
from pathlib import Path

from .. import g, ownership
from ..files import write_text
from ..imports import ROOT
from ..ownership import RUN_MARK, SCRATCH, START
from . import checkpoint, folder, origin, provenance, start
from .metrics import read_records
from .origin import Origin

log = logging.getLogger("samebits")


def begin(logdir: Path, source: Origin | None) -> bool:
    """All workers call this. Returns whether g.state goes on with the run that the folder holds."""
    state = g.state
    goes_on = g.workers.on_main(lambda: _make_room(logdir, source))
    if not goes_on:
        state.health.checkpoint = None  # that was in the parent's folder
    has_start = not goes_on and (source is not None or state.step > 0)
    start_state = state.state_dict() if has_start else None
    if g.workers.is_main:
        folder.prepare(logdir)
        if start_state:
            checkpoint.write(checkpoint.snapshot(start_state), logdir / START)
        if "curve" in state.about["tuned"]:
            from .range_test import write_curve

            write_curve(logdir, state.about["tuned"]["curve"])
        if not _has_ended_already(logdir):
            ownership.remove(logdir, "summary.json")
        fresh = not goes_on or source is None or source.path.name == START
        provenance.write_launch(logdir, source, fresh, has_start)
    return goes_on


def _has_ended_already(logdir: Path) -> bool:
    done, total = start.progress()
    is_at_end = done >= total or g.state.plateau.stops(g.options)
    return is_at_end and origin.read_summary(logdir).get("step") == g.state.step


def _make_room(logdir: Path, source: Origin | None) -> bool:
    """Set aside what is not of g.state's past. Returns whether the folder's run is.

    Only a script's main_loop() finds another run here, or later steps of its own: the command line refuses those.
    """
    is_at_start = source is None and g.state.step == 0
    if g.options.resume and (is_at_start or origin.is_in(source, logdir)):
        for damaged in source.damaged if source else ():
            ownership.set_aside_damaged(damaged)
        return True

    if source and source.continues:
        losses = _logged_losses(logdir)
        if origin.is_in(source, logdir) or _led_to_state(losses):
            _set_aside_later_steps(logdir, source, last_logged=max(losses, default=0))
            return True
    if folder.has_begun(logdir):
        _set_aside_run(logdir)
    return False


def _logged_losses(logdir: Path) -> dict[int, float | None]:
    path = logdir / "metrics.jsonl"
    records = (record for _, record in read_records(path)) if path.exists() else ()
    return {record["step"]: record.get("loss") for record in records if "split" not in record}


def _led_to_state(losses: dict[int, float | None]) -> bool:
    """Whether these are the losses of the run that g.state is from. A state remembers its last ones."""
    step, recent = g.state.step, g.state.health.recent
    logged = [losses.get(earlier) for earlier in range(step - len(recent) + 1, step + 1)]
    return bool(recent) and logged == recent


def _set_aside_later_steps(logdir: Path, source: Origin, last_logged: int) -> None:
    checkpoints = checkpoint.in_folder(logdir)
    later = [path for step, path in checkpoints.items() if step > g.state.step]
    if g.state.step in checkpoints and not _holds(checkpoints[g.state.step] / "state.pt", source):
        later.insert(0, checkpoints[g.state.step])
    if later or last_logged > g.state.step:
        aside = ownership.set_aside(logdir, move=later, copy=[logdir / name for name in ownership.DESCRIPTIONS])
        log.info(f"the steps that this run replaces are kept in {aside}")


def _holds(path: Path, source: Origin) -> bool:
    if path.resolve() == source.path.resolve():
        return True
    try:
        fingerprint = checkpoint.fingerprint(checkpoint.read(path))
    except checkpoint.Damaged:
        return False
    return "model" in source.saved and fingerprint == checkpoint.fingerprint(source.saved)


def _set_aside_run(logdir: Path) -> None:
    checkpoints = list(checkpoint.in_folder(logdir).values())  # oldest first, so that a kill leaves the newest
    others = [path for path in ownership.reserved_in(logdir) if path not in checkpoints]
    others = [path for path in others if path.name != SCRATCH and path.resolve() != ROOT]  # code/ may be running
    aside = ownership.set_aside(logdir, move=[*checkpoints, *others])
    write_text(logdir / RUN_MARK, "")  # the new run has had no checkpoint
    log.info(f"the run that {logdir} held is kept in {aside}")

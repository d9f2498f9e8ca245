"""Bringing the folder into line with g.state before a launch's first step, so that a later resume finds this run."""

import enum
import logging
from pathlib import Path

from .. import g, ownership
from ..errors import Refusal
from ..files import write_text
from ..imports import ROOT
from ..ownership import RECORD, RUN_MARK, SCRATCH, START
from . import checkpoint, folder, origin, provenance, record, start
from .metrics import read_records
from .origin import Origin

log = logging.getLogger("samebits")


class Kind(enum.StrEnum):
    """What g.state is, compared with the run that the folder holds."""

    NEW = "a new run"
    RESTART = "the folder's run, from its start again"
    RESUME = "the folder's run, from one of its checkpoints"
    UNSAVED = "the folder's run, from a script's state that is not saved there"


def open_launch(logdir: Path, source: Origin | None, by_script: bool) -> Kind:
    """All workers call this. `by_script`: a script has had g.state since setup(), and may have changed it."""
    state = g.state
    kind = Kind(g.workers.on_main(lambda: _make_room(logdir, source).value))
    if kind is Kind.NEW:
        state.health.checkpoint = None  # that checkpoint is in the parent's folder
    if kind is Kind.RESTART and by_script and source:
        _check_start_is_unchanged(source)

    has_start = kind is Kind.NEW and (source is not None or by_script or state.step > 0)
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
        fresh = kind in (Kind.NEW, Kind.RESTART)
        provenance.write_launch(logdir, source, fresh, has_start, by_script)
    return kind


def _check_start_is_unchanged(source: Origin) -> None:
    """A script that edits the weights `if g.state.step == 0` would now have done so twice."""
    now = g.state.state_dict()["model"]
    if not g.workers.on_main(lambda: checkpoint.digest(now) == checkpoint.digest(source.saved["model"])):
        raise Refusal(
            f"the script has changed the weights of {source.path}, which has its changes from the first launch. "
            "Make them only `if not (g.origin and g.origin.continues)`, or give another --logdir."
        )


def _has_ended_already(logdir: Path) -> bool:
    done, total = start.progress()
    is_at_end = done >= total or g.state.plateau.stops(g.options)
    return is_at_end and origin.read_summary(logdir).get("step") == g.state.step


def _make_room(logdir: Path, source: Origin | None) -> Kind:
    """Set aside whatever in the folder did not lead to g.state. Returns the kind of launch.

    That may be another run, or later steps of this one. Only a script meets those: the command line refuses them.
    """
    if not record.has_begun(logdir):
        return Kind.NEW
    if not (ownership.is_marked(logdir) or (logdir / RECORD).exists()):  # a checkpoint was copied here
        ownership.set_aside(logdir, copy=_descriptions(logdir))
    if g.options.resume and _is_as_setup_found_it(logdir, source):
        if source:
            for damaged in source.damaged:
                ownership.set_aside_damaged(damaged)
        return _kind_within_run(logdir, source)

    losses = _logged_losses(logdir)
    is_own_state = source is not None and source.continues and origin.is_in(source, logdir)
    if is_own_state or _led_to_state(losses):
        _set_aside_later_steps(logdir, source, last_logged=max(losses, default=0))
        return _kind_within_run(logdir, source)
    _set_aside_run(logdir)
    return Kind.NEW


def _descriptions(logdir: Path) -> list[Path]:
    return [logdir / name for name in ownership.DESCRIPTIONS]


def _is_as_setup_found_it(logdir: Path, source: Origin | None) -> bool:
    """A script may name another folder after setup(), and another launch may have used this one since."""
    checkpoints = checkpoint.in_folder(logdir)
    if source is None:
        looked_here = Path(g.options.logdir).resolve() == logdir.resolve()
        return looked_here and not checkpoints and g.state.step == 0
    later = {path for step, path in checkpoints.items() if step > g.state.step}
    return origin.is_in(source, logdir) and later <= source.damaged.keys()


def _kind_within_run(logdir: Path, source: Origin | None) -> Kind:
    """For a g.state that belongs to the folder's run."""
    if source is None:
        return Kind.RESTART if g.state.step == 0 else Kind.UNSAVED
    if not origin.is_in(source, logdir):
        return Kind.UNSAVED
    if source.path.name == START:
        return Kind.RESTART if g.state.step == source.saved["step"] else Kind.UNSAVED
    return Kind.RESUME


def _logged_losses(logdir: Path) -> dict[int, float | None]:
    path = logdir / "metrics.jsonl"
    if not path.exists():
        return {}
    return {line["step"]: line.get("loss") for _, line in read_records(path) if "split" not in line}


def _led_to_state(losses: dict[int, float | None]) -> bool:
    """Whether these logged losses are of g.state's run. The state remembers its last few, to compare with."""
    step, recent = g.state.step, g.state.health.recent
    logged = [losses.get(earlier) for earlier in range(step - len(recent) + 1, step + 1)]
    return bool(recent) and logged == recent


def _set_aside_later_steps(logdir: Path, source: Origin | None, last_logged: int) -> None:
    checkpoints = checkpoint.in_folder(logdir)
    later = [path for step, path in checkpoints.items() if step > g.state.step]
    at_step = checkpoints.get(g.state.step)
    if at_step and not (source and _is_same_state(at_step / "state.pt", source)):
        later.insert(0, at_step)
    if later or last_logged > g.state.step:
        aside = ownership.set_aside(logdir, move=later, copy=_descriptions(logdir))
        log.info(f"the steps that this run replaces are kept in {aside}")


def _is_same_state(path: Path, source: Origin) -> bool:
    if path.resolve() == source.path.resolve():
        return True
    try:
        fingerprint = checkpoint.fingerprint(checkpoint.read(path))
    except checkpoint.Damaged:
        return False
    return "optimizer" in source.saved and fingerprint == checkpoint.fingerprint(source.saved)


def _set_aside_run(logdir: Path) -> None:
    config = logdir / "config.yaml"  # copied and not moved: without it, the folder would not be known as a run's
    to_move = list(checkpoint.in_folder(logdir).values())  # oldest first, so that a kill leaves the newest
    for path in ownership.reserved_in(logdir):
        is_running = path.resolve() == ROOT  # as in `python RUN/code/train.py`
        if not (path in to_move or path == config or path.name == SCRATCH or is_running):
            to_move.append(path)
    aside = ownership.set_aside(logdir, move=to_move, copy=[config])
    write_text(logdir / RUN_MARK, "")  # the new run has had no checkpoint
    provenance.write_given_options(logdir)
    log.info(f"the run that {logdir} held is kept in {aside}")

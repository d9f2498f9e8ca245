"""Bringing the folder into line with g.state before a launch's first step, so that a later resume finds this run."""

import enum
from pathlib import Path

from .. import g, ownership
from ..errors import Refusal
from ..files import write_text
from ..ownership import RECORD, RUN_MARK, START
from . import checkpoint, console, provenance, record
from .metrics import Metrics
from .options import progress
from .origin import Origin


class Kind(enum.StrEnum):
    """What g.state is, compared with the run that the folder holds."""

    NEW = "a new run"
    RESTART = "the folder's run, from its start again"
    RESUME = "the folder's run, from one of its checkpoints"
    UNSAVED = "the folder's run, from a script's state that is not saved there"


class Launch:
    """Where a call of main_loop() begins. A resume changes nothing in the folder until it calls record()."""

    def __init__(self, logdir: Path, origin: Origin, by_script: bool) -> None:
        """All workers call this."""
        state = g.state
        self._logdir, self._origin, self._by_script = logdir, origin, by_script
        self.step, self._evaluated = state.step, state.evaluated
        self.resumes = g.workers.on_main(lambda: _resumes(logdir, origin))
        self.kind = kind = Kind(g.workers.on_main(lambda: _make_room(logdir, origin, self.resumes).value))
        if kind is Kind.NEW:
            state.health.checkpoint = None  # that checkpoint is in the parent's folder
        if kind is Kind.RESTART and by_script and origin.saved:
            g.workers.on_main(lambda: _check_start_is_unchanged(origin))
        has_start = kind is Kind.NEW and (bool(origin.saved) or by_script or state.step > 0)
        self._start_state = state.state_dict() if has_start else None

    def record(self, metrics: Metrics, is_exact: bool) -> None:
        """For the first worker."""
        logdir, origin, state = self._logdir, self._origin, g.state
        was_copied_here = not (ownership.is_marked(logdir) or (logdir / RECORD).exists())
        if was_copied_here and self.kind is not Kind.NEW:
            ownership.set_aside(logdir, copy=ownership.descriptions(logdir))
        for damaged in origin.damaged if self.resumes else ():
            ownership.set_aside_damaged(damaged)
        prepare(logdir)
        parent = None
        if self._start_state:
            checkpoint.write(checkpoint.snapshot(self._start_state), logdir / START)
            parent, self._start_state = provenance.parent_of(origin, self._by_script), None
        if "curve" in state.about.tuned:
            write_text(logdir / "lr_range_test.json", state.about.tuned["curve"])
        done, total = progress()
        is_at_end = state.step == self.step and (done >= total or state.plateau.stops(g.options))
        if not (is_at_end and record.read_summary(logdir).get("step") == state.step):
            ownership.remove(logdir, "summary.json")
        metrics.rewind(self.step, self._evaluated)  # first, or a kill would leave old steps under the new options
        began = {"step": self.step, "evaluated": self._evaluated, "parent": parent, "exact": is_exact}
        provenance.write_launch(logdir, began, fresh=self.kind in (Kind.NEW, Kind.RESTART))


def prepare(logdir: Path) -> None:
    """Mark the folder as a run's, start train.log, and clear away what a killed launch was writing."""
    (logdir / RUN_MARK).touch()
    console.log_to(ownership.place_for(logdir / "train.log"))
    ownership.remove_leftovers(logdir)


def _check_start_is_unchanged(origin: Origin) -> None:
    """A script that edits the weights `if g.state.step == 0` would now have done so twice."""
    if checkpoint.digest(g.state.model.state_dict()) != checkpoint.digest(origin.saved["model"]):
        raise Refusal(
            f"the script has changed the weights of {origin.path}, which has its changes from the first launch. "
            "Make them only `if not (g.origin and g.origin.continues)`, or give another --logdir."
        )


def _make_room(logdir: Path, origin: Origin, resumes: bool) -> Kind:
    if not record.has_begun(logdir):
        return Kind.NEW
    if not resumes:
        from .aside import set_aside

        is_other_run = set_aside(logdir, origin)
        if is_other_run:
            return Kind.NEW

    if origin.is_in(logdir) and origin.path.name != START:
        return Kind.RESUME
    is_from_start = origin.is_in(logdir) or not origin.saved
    return Kind.RESTART if is_from_start and g.state.step == origin.saved.get("step", 0) else Kind.UNSAVED


def _resumes(logdir: Path, origin: Origin) -> bool:
    """A script may name another folder after setup(), and another launch may have used this one since."""
    if not g.options.resume:
        return False
    checkpoints = checkpoint.in_folder(logdir)
    if not origin.saved:
        looked_here = Path(g.options.logdir).resolve() == logdir.resolve()
        return looked_here and not checkpoints and g.state.step == 0
    later = {path for step, path in checkpoints.items() if step > g.state.step}
    return origin.is_in(logdir) and later <= origin.damaged.keys()

"""Bringing the folder into line with g.state before a launch's first step, so that a later resume finds this run."""

import enum
from pathlib import Path

from .. import g, ownership
from ..errors import Refusal
from ..ownership import RUN_MARK, START
from . import checkpoint, console, record
from .origin import Origin


class Kind(enum.StrEnum):
    """What g.state is, compared with the run that the folder holds."""

    NEW = "a new run"
    RESTART = "the folder's run, from its start again"
    RESUME = "the folder's run, from one of its checkpoints"
    UNSAVED = "the folder's run, from a script's state that is not saved there"


def prepare(logdir: Path) -> None:
    """Mark the folder as a run's, start train.log, and clear away what a killed launch was writing."""
    (logdir / RUN_MARK).touch()
    console.log_to(ownership.place_for(logdir / "train.log"))
    ownership.remove_leftovers(logdir)


def check_start_is_unchanged(origin: Origin) -> None:
    """A script that edits the weights `if g.state.step == 0` would now have done so twice."""
    if checkpoint.digest(g.state.model.state_dict()) != checkpoint.digest(origin.saved["model"]):
        raise Refusal(
            f"the script has changed the weights of {origin.path}, which has its changes from the first launch. "
            "Make them only `if not (g.origin and g.origin.continues)`, or give another --logdir."
        )


def make_room(logdir: Path, origin: Origin, is_resume: bool) -> Kind:
    """It changes nothing for a resume."""
    if not record.has_begun(logdir):
        return Kind.NEW
    if not is_resume:
        from .aside import set_aside

        is_other_run = set_aside(logdir, origin)
        if is_other_run:
            return Kind.NEW

    if origin.is_in(logdir) and origin.path.name != START:
        return Kind.RESUME
    is_from_start = origin.is_in(logdir) or not origin.saved
    return Kind.RESTART if is_from_start and g.state.step == origin.saved.get("step", 0) else Kind.UNSAVED


def resumes(logdir: Path, origin: Origin) -> bool:
    """A script may name another folder after setup(), and another launch may have used this one since."""
    if not g.options.resume:
        return False
    checkpoints = checkpoint.in_folder(logdir)
    if not origin.saved:
        looked_here = Path(g.options.logdir).resolve() == logdir.resolve()
        return looked_here and not checkpoints and g.state.step == 0
    later = {path for step, path in checkpoints.items() if step > g.state.step}
    return origin.is_in(logdir) and later <= origin.damaged.keys()

"""--branch_from: start a new run from another run's state after any of its steps."""

import logging
from argparse import Namespace
from pathlib import Path

from .. import g
from ..errors import Refusal
from ..run import folder, origin, record
from ..run.commands import Loop
from ..run.origin import Origin, Revisit
from . import recompute
from .history import History, step_of

log = logging.getLogger("samebits")


def branch(loop: Loop) -> None:
    args = g.args
    _check_logdir(args)
    if origin.is_resumed(args, origin.find(args)):  # the branch has a state of its own by now
        loop.train()
        return

    history = History(args.branch_from)
    recompute.check_options(history)
    args.at_step = _step_to_fork_at(args, history)  # recorded, since the parent may still be training
    history.check_has_state(args.at_step, "--branch_from")
    if lost := [step for step in history.lost_launches if step > args.at_step]:
        log.warning(
            f"{history.folder} has no record of the options that its resume at step {min(lost)} changed, "
            "so the branch may differ from it after that step"
        )
    with folder.claimed(must_be_unused=True):
        source = _state_after(args.at_step, history, loop)
        log.info(f"branching from {history.folder} after step {args.at_step}")
        g.args = Namespace(**vars(args), revisit=Revisit(history.folder, source))
        loop.train()


def _check_logdir(args: Namespace) -> None:
    """Refuse a --logdir that holds any run but this same branch, which --resume may continue."""
    logdir = Path(args.logdir).expanduser() if args.logdir else None
    if logdir is None or not record.has_begun(logdir):
        return
    wanted_parent = Path(args.branch_from).resolve()
    if logdir.resolve() == wanted_parent:
        raise Refusal(f"a branch is a new run, and {logdir} is its parent's folder. Give another --logdir.")
    first = record.first_with_parent(record.read(logdir))
    parent = first["parent"] if first else {}
    has_same_parent = parent.get("path") and Path(parent["path"]).resolve() == wanted_parent
    is_same_branch = has_same_parent and args.at_step in (None, parent["step"])
    if not is_same_branch:
        raise Refusal(
            f"{logdir} already holds a run, and --branch_from starts another. Give another --logdir, or go on with "
            "that run by --resume alone."
        )


def _step_to_fork_at(args: Namespace, history: History) -> int:
    """--at_step. Without it, the parent's last step, or the step before the first one that is newly skipped."""
    parents_skips = history.launches[-1].saved["options"]["skip_steps"] or ()
    new_skips = sorted(set(args.skip_steps or ()) - set(parents_skips))
    if args.at_step is None:
        last = recompute.last_step(history)
        return min(last, new_skips[0] - 1) if new_skips else last
    if new_skips and new_skips[0] <= args.at_step:
        raise Refusal(
            f"--skip_steps names step {new_skips[0]}, and the branch begins after step {args.at_step}. "
            f"Give --at_step={new_skips[0] - 1}."
        )
    return args.at_step


def _state_after(step: int, history: History, loop: Loop) -> Origin:
    source = history.nearest_to(step)
    if source and source.continues and step_of(source) == step:  # it was saved, so nothing is recomputed
        return source._replace(path=history.folder)
    run = recompute.Recomputation(history, loop, source)
    run.announce(step)
    run.go_to(step)
    state = run.copy_state()
    recompute.free_state()
    return state

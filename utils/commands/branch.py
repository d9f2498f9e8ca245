"""--branch_from: a new run that goes on from another's state after any step."""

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
    if origin.is_resumed(args, origin.find(args)):  # it has its own state, and needs its parent no more
        loop.train()
        return

    history = History(args.branch_from)
    recompute.check_options(history)
    args.at_step = _step_to_fork_at(args, history)  # for config.yaml, since a live parent goes on
    history.check_has_state(args.at_step, "--branch_from")
    if lost := [step for step in history.lost_launches if step > args.at_step]:
        log.warning(f"{history.folder} has not kept what its resume at step {min(lost)} changed, so a branch may part")
    with folder.claimed(must_be_unused=True):
        source = _state_after(args.at_step, history, loop)
        log.info(f"branching from {history.folder} after step {args.at_step}")
        g.args = Namespace(**vars(args), revisit=Revisit(history.folder, source))
        loop.train()


def _check_logdir(args: Namespace) -> None:
    """--resume may go on with this very branch, and with no other run."""
    logdir = Path(args.logdir).expanduser() if args.logdir else None
    if logdir is None or not record.has_begun(logdir):
        return
    if logdir.resolve() == Path(args.branch_from).resolve():
        raise Refusal(f"a branch is a new run, and {logdir} is its parent's folder. Give another --logdir.")
    first = record.first_with_parent(record.read(logdir))
    parent = first["parent"] if first else {}
    has_this_parent = Path(parent.get("path") or logdir).resolve() == Path(args.branch_from).resolve()
    if not (has_this_parent and args.at_step in (None, parent["step"])):
        raise Refusal(
            f"{logdir} already holds a run, and --branch_from starts another. Give another --logdir, or go on with "
            "that run by --resume alone."
        )


def _step_to_fork_at(args: Namespace, history: History) -> int:
    added = set(args.skip_steps or ()) - set(history.launches[-1].saved["options"]["skip_steps"] or ())
    if args.at_step is None:
        last = recompute.last_step(history)
        return min(last, min(added) - 1) if added else last
    if added and min(added) <= args.at_step:
        raise Refusal(
            f"--skip_steps names step {min(added)}, and the branch begins after step {args.at_step}. "
            f"Give --at_step={min(added) - 1}."
        )
    return args.at_step


def _state_after(step: int, history: History, loop: Loop) -> Origin:
    source = history.nearest_to(step)
    if source and source.continues and step_of(source) == step:
        return source._replace(path=history.folder)
    run = recompute.Recomputation(history, loop, source)
    run.announce(step)
    run.go_to(step)
    state = run.as_origin()
    run.leave_state()
    return state

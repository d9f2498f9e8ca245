"""--branch_from: start a new run from another run's state after any of its steps."""

import os
from argparse import Namespace
from pathlib import Path
from types import ModuleType

from .. import g, run
from ..config import stretches
from ..config.options import Args, recorded
from ..errors import Refusal
from ..run import record
from ..run.console import log
from ..run.origin import Origin, copy_of_state, find_in_logdir
from .history import OF_THE_STEPS, History
from .recompute import Recomputation, open_run


def branch(train: ModuleType) -> None:
    _check_logdir(g.args)
    if find_in_logdir(g.args):  # --resume, and the branch has a state of its own by now
        train.train()
        return

    history, _ = open_run(train, g.args.branch_from)
    args = g.args
    step = args.at_step = _step_to_fork_at(args, history)  # recorded, since the parent may still be training
    history.check_has_state(step, "--branch_from")
    if lost := [launch["step"] for launch in history.launches if launch.get("guessed") and launch["step"] > step]:
        log.warning(
            f"{history.folder} has no record of the options that its resume at step {min(lost)} changed, "
            "so the branch may differ from it after that step"
        )
    with run.claimed(must_be_unused=True):
        origin = _state_after(step, history, train)
        log.info(f"branching from {history.folder} after step {step}")
        g.args = args
        train.train(origin)


def _state_after(step: int, history: History, train: ModuleType) -> Origin:
    nearest = history.nearest_to(step)
    if nearest.continues and nearest.step == step:  # it was saved, so nothing is recomputed
        return nearest._replace(path=history.folder, run=nearest.saved)
    parents = stretches.with_paths_of(recorded(g.args), history.options(vars(g.args)))
    g.args = Args(**vars(g.args) | {name: parents[name] for name in (*OF_THE_STEPS, "earlier_options")})
    recomputation = Recomputation(train, history, nearest, overrides={})
    recomputation.announce(step)
    recomputation.go_to(step)
    origin = copy_of_state(history.folder)
    del g.state, g.reducer
    return origin


def _check_logdir(args: Namespace) -> None:
    """Refuse a --logdir that holds any run but this same branch, which --resume may continue."""
    logdir = Path(os.path.expanduser(args.logdir)) if args.logdir else None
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
    parents_skips = history.latest["options"]["skip_steps"] or ()
    new_skips = sorted(set(args.skip_steps or ()) - set(parents_skips))
    if args.at_step is None:
        last = history.last_step
        return min(last, new_skips[0] - 1) if new_skips else last
    if new_skips and new_skips[0] <= args.at_step:
        raise Refusal(
            f"--skip_steps names step {new_skips[0]}, and the branch begins after step {args.at_step}. "
            f"Give --at_step={new_skips[0] - 1}."
        )
    return args.at_step

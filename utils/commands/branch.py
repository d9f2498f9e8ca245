"""--branch_from: start a new run from another run's state after any of its steps."""

import os
from argparse import Namespace
from pathlib import Path
from types import ModuleType

from .. import g, run
from ..config import stretches
from ..config.flags import STRETCHED
from ..config.options import Args, recorded
from ..errors import Refusal, log
from ..run import record
from ..run.origin import Origin, copy_of_state, find_in_logdir
from .history import History
from .recompute import Recomputation


def branch(train: ModuleType) -> None:
    _check_logdir(g.args)
    if find_in_logdir(g.args):  # --resume, and the branch has a state of its own by now
        return train.train()

    history = History(train, g.args.branch_from)
    args = g.args
    skips = set(args.skip_steps or ()) - set(history.latest["options"]["skip_steps"] or ())
    if args.at_step is None:  # it is recorded, since the parent may still be training
        args.at_step = min([history.last_step, *(skip - 1 for skip in skips)])
    step = args.at_step
    if skips and min(skips) <= step:
        raise Refusal(f"--skip_steps names a step before the branch begins. Give --at_step={min(skips) - 1}.")
    history.check_has_state(step)
    if lost := [launch["step"] for launch in history.launches if launch.get("guessed") and launch["step"] > step]:
        log.warning(f"{history.folder} has no record of its options after step {min(lost)}, so the branch may differ")
    with run.claimed(must_be_unused=True):
        origin = _state_after(step, history, train)
        log.info(f"branching from {history.folder} after step {step}")
        g.args = args
        train.train(origin)


def _state_after(step: int, history: History, train: ModuleType) -> Origin:
    nearest = history.nearest_to(step)
    if nearest.continues and nearest.step == step:  # it was saved, so nothing is recomputed
        return nearest._replace(path=history.folder, run=nearest.saved)
    parents = stretches.with_paths_of(recorded(g.args), history.options)
    of_the_steps = *STRETCHED, "gradient_accumulation_steps", "earlier_options"  # and not the data's path, say
    g.args = Args(**vars(g.args) | {name: parents[name] for name in of_the_steps})
    Recomputation(train, history, nearest, step).go_to(step)
    origin = copy_of_state(history.folder)
    del g.state, g.reducer
    return origin


def _check_logdir(args: Namespace) -> None:
    """Refuse a --logdir that holds any run but this same branch, which --resume may continue."""
    if args.logdir and record.has_begun(logdir := Path(os.path.expanduser(args.logdir))):
        parent = (record.first_with_parent(record.read(logdir)) or {}).get("parent", {})
        has_same_parent = parent.get("path") and Path(parent["path"]).resolve() == Path(args.branch_from).resolve()
        if not (has_same_parent and args.at_step in (None, parent["step"])):
            raise Refusal(
                f"{logdir} already holds a run, and --branch_from starts another. Give another --logdir, or go on with "
                "that run by --resume alone."
            )

"""--replay: compute a run again with the present code, and find the first step that differs."""

import logging

from .. import g
from ..errors import Refusal
from ..run import checkpoint, evaluation
from ..run.commands import Loop
from ..run.state import save_state
from . import recompute
from .checking import Differs
from .history import History
from .recompute import Recomputation

log = logging.getLogger("samebits")


def replay(loop: Loop) -> None:
    args, history = g.args, History(g.args.replay)
    recompute.check_options(history)
    end = recompute.last_step(history) if args.at_step is None else args.at_step
    history.check_has_state(end, "--replay")
    if not any(history.first_step < step <= end for step, _ in history.logged):
        raise Refusal(f"{history.folder} has logged no step up to {end} that can be computed again. Name a later step.")
    if args.logdir:
        log.info("--replay writes nothing, so --logdir has no effect")

    overrides, source = recompute.given_overrides(history), history.beginning
    while True:
        g.args = args
        run = Recomputation(history, loop, source, overrides)
        try:
            _compute(run, end)
            break
        except Differs as error:
            # A run of the first release is checked as far as its checkpoints tell its options.
            source = next(history.checkpoints(error.step, end - 1), None)
            if history.is_recorded(error.step) or source is None:
                raise
            log.warning(f"{error} So only the steps after {source.path.parent} are checked")

    state = g.state.state_dict()
    if args.save_state_fn:
        save_state(g.state, args.save_state_fn)
    splits = [split for _, split in run.checker.logs.agreeing]
    log.info(
        f"the replay is exact: {splits.count('train'):,} step(s), {len(splits) - splits.count('train'):,} "
        f"evaluation(s) and {run.checker.agreeing_states} saved state(s) are equal, up to step {end}"
    )
    log.info(f"fingerprint {checkpoint.fingerprint(state)}")


def _compute(run: Recomputation, end: int) -> None:
    run.announce(end)
    try:
        run.go_to(end)
        _repeat_final_evaluation(run)
    finally:
        for line in run.differences.report():
            log.info(line)


def _repeat_final_evaluation(run: Recomputation) -> None:
    logs = run.checker.logs
    for split in ("valid", "test"):
        place = g.state.step, split
        if place in run.history.logged and place not in logs.agreeing:
            run.follow_options()
            try:
                logs.write(evaluation.evaluate(split) or {})
            except Differs as error:
                raise run.explained(error) from None

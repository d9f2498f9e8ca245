"""--replay: compute a run again with the present code, and find the first step that differs."""

import logging

from .. import g
from ..errors import Refusal
from ..run import checkpoint, evaluation
from ..run.commands import Loop
from ..run.state import save_state
from . import recompute
from .checker import Differs
from .history import History
from .recompute import Recomputation

log = logging.getLogger("samebits")


def replay(loop: Loop) -> None:
    args = g.args
    history = History(args.replay)
    recompute.check_options(history)
    end = recompute.last_step(history) if args.at_step is None else args.at_step
    history.check_has_state(end, "--replay")
    if not any(history.first_step < step <= end for step, _ in history.logged):
        raise Refusal(
            f"{history.folder} has logged no step up to {end} that can be computed again. Name a later step, or "
            "restore its metrics.jsonl, which has a line of JSON in UTF-8 for each."
        )
    if args.logdir:
        log.info("--replay writes nothing, so --logdir has no effect")

    overrides = recompute.given_overrides(history)
    run = Recomputation(history, loop, history.beginning, overrides)
    run.announce(end)
    try:
        run.go_to(end)
        _repeat_final_evaluation(run)
        if overrides.keys().isdisjoint({"eval_interval", "evals_per_epoch"}):
            _check_no_evaluation_is_missing(run)
    finally:
        for line in run.differences.report():
            log.info(line)

    state = g.state.state_dict()
    if args.save_state_fn:
        save_state(g.state, args.save_state_fn)
    splits = [split for _, split in run.checker.logs.agreeing]
    n_steps = splits.count("train")
    log.info(
        f"the replay is exact: {n_steps:,} step(s), {len(splits) - n_steps:,} evaluation(s) "
        f"and {run.checker.agreeing_states} saved state(s) are equal, up to step {end}"
    )
    log.info(f"fingerprint {checkpoint.fingerprint(state)}")


def _check_no_evaluation_is_missing(run: Recomputation) -> None:
    for step, split in run.history.logged:
        is_replayed = run.history.first_step < step <= g.state.step
        if split == "valid" and is_replayed and (step, split) not in run.checker.logs.agreeing:
            raise run.explained(Differs(step, "the run evaluated after it, and now does not"))


def _repeat_final_evaluation(run: Recomputation) -> None:
    """train() does this one after main_loop(), so the recomputed steps do not include it."""
    logs = run.checker.logs
    for split in ("valid", "test"):
        place = g.state.step, split
        if place in run.history.logged and place not in logs.agreeing:
            run.follow_options()
            try:
                logs.write(evaluation.evaluate(split) or {})
            except Differs as error:
                raise run.explained(error) from None

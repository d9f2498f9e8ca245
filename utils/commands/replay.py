"""--replay: compute a run again with the present code, and find the first step that differs."""

from types import ModuleType

from .. import g
from ..errors import Refusal
from ..run import checkpoint, evaluation
from ..run.console import log
from ..run.logged import read_lines
from .recompute import Recomputation, open_run


def replay(train: ModuleType) -> None:
    args = g.args
    history, overrides = open_run(train, args.replay)
    end = history.last_step if args.at_step is None else args.at_step
    history.check_has_state(end, "--replay")
    if not any(history.beginning.step < line["step"] <= end for line in read_lines(history.folder)):
        raise Refusal(
            f"{history.folder} has logged no step up to {end} that can be computed again. Name a later step, or "
            "restore its metrics.jsonl, which has a line of JSON in UTF-8 for each."
        )
    if args.logdir:
        log.info("--replay writes nothing, so --logdir has no effect")

    run = Recomputation(train, history, history.beginning, overrides)
    run.expects_evaluations = overrides.keys().isdisjoint({"eval_interval", "evals_per_epoch"})
    run.announce(end)
    try:
        run.go_to(end)
        for split in ("valid", "test"):  # train() does the last evaluation after main_loop()
            if split in run.logged.of_step:
                run.follow_options()
                run.log(evaluation.evaluate(split) or {})
    finally:
        for line in run.differences.report():
            log.info(line)

    if args.save_state_fn:
        train.save_state(g.state, args.save_state_fn)
    equal = run.logged.n_equal
    log.info(
        f"the replay is exact: {equal['steps']:,} step(s), {equal['evaluations']:,} evaluation(s) "
        f"and {run.n_equal_states} saved state(s) are equal, up to step {end}"
    )
    log.info(f"fingerprint {checkpoint.fingerprint(g.state.state_dict())}")

"""--replay: compute a run again with the present code, and find the first step that differs."""

from types import ModuleType

from .. import g
from ..errors import Refusal, log
from ..run import checkpoint, evaluation
from ..run.logged import read_lines
from .history import History
from .recompute import Recomputation


def replay(train: ModuleType) -> None:
    args = g.args
    history = History(train, args.replay)
    end = history.last_step if args.at_step is None else args.at_step
    history.check_has_state(end)
    if not any(history.beginning.step < line["step"] <= end for line in read_lines(history.folder)):
        raise Refusal(f"{history.folder} has logged no step up to {end} that can be computed again. Name a later one.")
    if args.logdir:
        log.info("--replay writes nothing, so --logdir has no effect")

    run = Recomputation(train, history, history.beginning, end)
    run.expects_evaluations = history.changed.isdisjoint({"eval_interval", "evals_per_epoch"})
    try:
        run.go_to(end)
        for split in ("valid", "test"):  # train() does the last evaluation after main_loop()
            if split in run.logged.of_step:
                run.follow_options()
                run.log(evaluation.evaluate(split) or {})
    finally:
        for kind, finding in run.findings().items():
            log.info(f"{kind}: differs from the run's in {finding}" if finding else f"{kind}: the same")

    if args.save_state_fn:
        train.save_state(g.state, args.save_state_fn)
    equal = run.logged.n_equal
    log.info(
        f"the replay is exact: {equal['steps']:,} step(s), {equal['evaluations']:,} evaluation(s) "
        f"and {run.n_equal_states} saved state(s) are equal, up to step {end}"
    )
    log.info(f"fingerprint {checkpoint.fingerprint(g.state.state_dict())}")

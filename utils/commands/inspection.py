"""--inspect: what one step of a run read, and what it did to each parameter."""

import math
import statistics
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from .. import g, ownership
from ..config import stretches
from ..config.code import is_code
from ..config.flags import DATA
from ..config.options import Options, recorded
from ..errors import Refusal
from ..optim import guard
from ..run import advice, outputs
from ..run.console import log, show, show_table
from ..run.logged import read_lines
from ..run.metrics import Record, to_json
from ..run.record import read_summary
from .history import History
from .probe import Probe
from .recompute import Differs, Recomputation, open_run

_SHOWN_ROWS = 16
_PATH_FLAGS = *DATA, "valid_data", "base_model", "cache_dir"


def inspect(train: ModuleType) -> None:
    history, overrides = open_run(train, g.args.inspect)
    args = g.args
    step = _choose_step(args, history)
    path = ownership.place_for(Path(args.logdir) / "inspect.json") if args.logdir else None
    if path:
        g.workers.on_main(lambda: outputs.check(path, f"--inspect: {path}"))

    run, before = _reach_step_before(step, history, train, overrides)
    probe = Probe(scores_tokens=True)
    report = _watch(run, step, probe)
    report |= {"rows": probe.gather_rows(), "before": before}
    if not g.workers.is_main:
        return

    _show_rows(report)
    _show_parameters(report)
    _show_totals(report)
    if step not in (g.options.skip_steps or ()):
        show(f"To go on without this step: {_command_to_skip(step, args, history)}")
    if path:
        outputs.write_report(path, to_json({"comment": ownership.SIGNATURE} | report, indent=1))


def _reach_step_before(
    step: int, history: History, train: ModuleType, overrides: Options
) -> tuple[Recomputation, Record | None]:
    """Bring g.state to `step - 1`. Also returns the report of that step, or None if it cannot be recomputed."""
    run = Recomputation(train, history, history.nearest_to(step - 2), overrides)
    run.announce(step)
    if g.state.step == step - 1:
        return run, None
    try:
        run.go_to(step - 2)
        return run, _watch(run, step - 1, Probe(scores_tokens=False))
    except Differs as error:
        kept = history.checkpoint_at(step - 1)
        if kept is None:
            raise
        log.warning(f"{error} So step {step} is computed from {kept.path.parent}, and shown without the one before")
        return Recomputation(train, history, kept, overrides), None


def _choose_step(args: Namespace, history: History) -> int:
    # With --spike_action=stop, the run ends before the spike's update, so that step is not in its log.
    has_stopped = read_summary(history.folder).get("status") == "spike"
    stops_before_spike = stretches.in_force(history.latest["options"], history.last_step)["spike_action"] == "stop"
    untaken = history.last_step + 1 if has_stopped and stops_before_spike else None
    step = args.at_step
    if step is None:
        step = untaken or g.workers.on_main(lambda: _sharpest_rise(history))
        cause = "the guard stopped the run" if untaken else "the gradient norm rose the most"
        log.info(f"no --at_step, so this is step {step}, at which {cause}")
    if step == 0:
        raise Refusal("--inspect: steps count from 1. Give --at_step=1 or a later one.")
    if step != untaken:
        history.check_has_state(step, "--inspect")
    history.check_has_state(step - 1, "--inspect")
    return step


def _sharpest_rise(history: History) -> int:
    """The step whose gradient norm is the highest multiple of the median before it, as the guard measures."""
    recent: deque[float] = deque(maxlen=guard.WINDOW)
    sharpest, sharpest_rise = 0, 0.0
    for line in read_lines(history.folder):
        if line["split"] != "train" or "grad_norm" not in line:
            continue
        norm = math.inf if line["grad_norm"] is None else line["grad_norm"]  # the log has null for inf and nan
        if math.isinf(norm) and line["loss"] is not None and _had_fp16(history, line["step"]):
            continue  # an overflow of the loss scale is no spike
        median = statistics.median(recent) if len(recent) >= guard.ENOUGH else 0
        if median and norm / median > sharpest_rise:
            sharpest, sharpest_rise = line["step"], norm / median
        if math.isfinite(norm):
            recent.append(norm)
    if not sharpest:
        raise Refusal(f"--inspect: {history.folder} has too few steps to choose a spike from. Give --at_step.")
    return sharpest


def _had_fp16(history: History, step: int) -> bool:
    then = stretches.in_force(history.latest["options"], step - 1)
    by_device = then["bf16"] is not False and history.launch_after(step - 1)["derived"].get("fp16")
    return then["fp16"] or by_device


def _watch(run: Recomputation, step: int, probe: Probe) -> Record:
    """Take the step. Returns its line of the log, with each parameter's norms."""

    @contextmanager
    def watched() -> Iterator[None]:
        if step > run.history.last_step:  # the guard stopped the run here, and would do so again
            g.options.spike_action = "skip"
        with probe.watching():
            yield

    run.go_to(step, watched)
    return run.last_record | {"parameters": probe.parameters}


def _show_rows(report: Record) -> None:
    rows = report["rows"]
    show(f"\nThe rows of step {report['step']}, worst first:")
    for row in rows[:_SHOWN_ROWS]:
        sources = "; ".join(row["sources"]) or "an unknown file"
        show(f"\nrow {row['row']}: loss {row['loss']:.4f}, from {sources}")
        show(f"  {row['excerpt']!r}")
        show("  worst tokens: " + ", ".join(map(_token_with_loss, row["worst_tokens"])))
    if len(rows) > _SHOWN_ROWS:
        show(f"\n{len(rows) - _SHOWN_ROWS:,} more rows are in inspect.json, which --logdir=DIR writes")


def _token_with_loss(token: Record) -> str:
    is_part_of_character = "\ufffd" in token["text"]
    name = f"id {token['id']}" if is_part_of_character else repr(token["text"])
    return f"{name} {token['loss']:.1f}"


def _show_parameters(report: Record) -> None:
    table = [["parameter", "gradient norm", "before", "update norm", "before", "weight norm"]]
    for name, now in report["parameters"].items():
        then = report["before"]["parameters"][name] if report["before"] else {}
        norms = now["grad_norm"], then.get("grad_norm"), now["update_norm"], then.get("update_norm"), now["weight_norm"]
        cells = ["-" if norm is None else f"{norm:.3g}" for norm in norms]
        table.append([name, *cells])
    show("")
    show_table(table)


def _show_totals(report: Record) -> None:
    show("")
    for record in (report["before"], report):
        if record:
            line = f"step {record['step']}: loss {record['loss']:.4f}, gradient norm {record['grad_norm']:.4g}"
            show(f"{line}, skipped" if record["skipped"] else line)
    rows = report["rows"]
    if rows and rows[0]["sources"]:
        show(f"The worst row, with a loss of {rows[0]['loss']:.4f}, is from {rows[0]['sources'][0]}")


def _command_to_skip(step: int, args: Namespace, history: History) -> str:
    """It keeps the run's own later skips, and the new paths of data that has moved."""
    later_skips = [later for later in args.skip_steps or () if later > step]
    skips = ",".join(map(str, [step, *later_skips]))
    flags = [f"--branch_from={args.inspect}", f"--at_step={step - 1}", f"--skip_steps={skips}"]
    latest = history.latest["options"]
    for name, value in recorded(args).items():
        if name in _PATH_FLAGS and value != latest[name] and not is_code(value):
            flags.append(f"--{name}={advice.as_typed(value)}")
    return advice.command(*flags)

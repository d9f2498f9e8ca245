"""--inspect: what one step of a run read, and what it did to each parameter."""

import logging
import math
import statistics
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import g, ownership
from ..errors import Refusal
from ..optim import guard
from ..run import advice, origin, outputs
from ..run.commands import Loop
from ..run.console import show, show_table
from ..run.metrics import Record, to_json
from ..text.batches import IGNORE
from ..text.places import Place, places_of_targets
from . import recompute
from .history import History
from .probe import Probe, Scored

log = logging.getLogger("samebits")

_SHOWN_ROWS = 16
_SHOWN_TOKENS = 200  # of a row, around its worst
_WORST_TOKENS = 5


def inspect(loop: Loop) -> None:
    args, history = g.args, History(g.args.inspect)
    recompute.check_options(history)
    step = _checked_step(args, history)
    path = ownership.place_for(Path(args.logdir) / "inspect.json") if args.logdir else None
    if path:
        g.workers.on_main(lambda: outputs.check_report(path, "--inspect"))

    run = recompute.Recomputation(history, loop, history.nearest_to(step - 2), recompute.given_overrides(history))
    run.announce(step)
    run.go_to(step - 2)
    before = _watch(run, step - 1, Probe(scores_tokens=False)) if g.state.step == step - 2 else None
    probe = Probe(scores_tokens=True)
    report = _watch(run, step, probe)
    by_worker = g.workers.gather([micro._asdict() for micro in probe.scored])
    if not g.workers.is_main:
        return

    report |= {"rows": _rows([Scored(**micro) for micros in by_worker for micro in micros]), "before": before}
    _show(report, history.folder)
    if path:
        outputs.write_report(path, to_json({"comment": ownership.SIGNATURE} | report, indent=1))


def _checked_step(args: Namespace, history: History) -> int:
    step = _sharpest_rise(history) if args.at_step is None else args.at_step
    if step == 0:
        raise Refusal("--inspect: steps count from 1. Give --at_step=1 or a later one.")
    options = history.launches[-1].saved["resolved"]
    has_stopped = origin.read_summary(history.folder).get("status") == "spike" and options["spike_action"] == "stop"
    if not (has_stopped and step == history.last_step + 1):  # the step that the guard did not let the run take
        history.check_has_state(step, "--inspect")
    history.check_has_state(step - 1, "--inspect")
    return step


def _sharpest_rise(history: History) -> int:
    """The step whose gradient norm is the highest multiple of the median before it, as the guard measures."""
    recent: deque[float] = deque(maxlen=guard.WINDOW)
    rises = {}
    for (step, split), line in history.logged.items():
        if split == "train":
            norm = math.inf if line["grad_norm"] is None else line["grad_norm"]
            if len(recent) >= guard.ENOUGH and (usual := statistics.median(recent)):
                rises[step] = norm / usual
            if math.isfinite(norm):
                recent.append(norm)
    if not rises:
        raise Refusal(f"--inspect: {history.folder} has too few steps to choose a spike from. Give --at_step.")
    step = g.workers.on_main(lambda: max(rises, key=rises.__getitem__))
    log.info(f"no --at_step, so this is step {step}, at which the gradient norm rose the most")
    return step


def _watch(run: recompute.Recomputation, step: int, probe: Probe) -> Record:
    @contextmanager
    def watched() -> Iterator[None]:
        if step > run.history.last_step:
            g.options.spike_action = "skip"
        with probe.watching():
            yield

    run.go_to(step, watched)
    return run.checker.last_record | {"parameters": probe.parameters}


def _rows(scored: list[Scored]) -> list[Record]:
    """Worst first, without those that are only padding."""
    numbers = sorted({micro.number for micro in scored})
    indices, places = places_of_targets(g.corpus, g.options, numbers)
    rows = []
    for micro in scored:
        of_batch = indices[numbers.index(micro.number)]
        for i, targets in enumerate(micro.targets):
            if (targets != IGNORE).any():
                row: Record = {"batch": micro.number, "row": micro.first_row + i}
                row |= _describe(micro.inputs[i], targets, micro.losses[i])
                own = of_batch[row["row"]].tolist() if row["row"] < len(of_batch) else []
                rows.append(row | _located(own, len(targets), row["worst_tokens"][0]["position"], places))
    return sorted(rows, key=lambda row: -math.inf if math.isnan(row["loss"]) else -row["loss"])


def _describe(inputs: Tensor, targets: Tensor, losses: Tensor) -> Record:
    trained = (targets != IGNORE).nonzero()[:, 0]
    last = int(trained[-1])
    ids = [*inputs[: last + 1].tolist(), int(targets[last])]
    worst = trained[losses[trained].argsort(descending=True, stable=True)[:_WORST_TOKENS]].tolist()
    begin = max(0, min(worst[0] - _SHOWN_TOKENS // 2, len(ids) - _SHOWN_TOKENS))
    return {
        "loss": float(losses[trained].double().mean()),
        "targets": len(trained),
        "text": g.state.tokenizer.decode(ids),
        "excerpt": g.state.tokenizer.decode(ids[begin : begin + _SHOWN_TOKENS]),
        "worst_tokens": [{"position": at, **_token(int(targets[at])), "loss": float(losses[at])} for at in worst],
    }


def _token(token: int) -> Record:
    return {"id": token, "text": g.state.tokenizer.decode([token])}


def _located(indices: list[int], width: int, worst: int, places: list[Place]) -> Record:
    """A row may span files, or pack chats. Its `file` is that of its worst token."""
    at_worst = indices[worst - width :][:1]  # from the end, since Batch.shortened() keeps that
    found = [places[index] for index in dict.fromkeys([*at_worst, *indices]) if 0 <= index < len(places)]
    return {"file": found[0].file if found else None, "sources": list(map(str, found))}


def _show(report: Record, folder: Path) -> None:
    before, rows, step = report["before"], report["rows"], report["step"]
    show(f"\nThe rows of step {step}, worst first:")
    for row in rows[:_SHOWN_ROWS]:
        show(f"\nrow {row['row']}: loss {row['loss']:.4f}, from {'; '.join(row['sources']) or 'an unknown file'}")
        show(f"  {row['excerpt']!r}")
        show("  worst tokens: " + ", ".join(f"{_spelt(token)} {token['loss']:.1f}" for token in row["worst_tokens"]))
    if len(rows) > _SHOWN_ROWS:
        show(f"\n{len(rows) - _SHOWN_ROWS:,} more rows are in inspect.json, which --logdir=DIR writes")

    show("")
    table = [["parameter", "gradient norm", "before", "update norm", "before", "weight norm"]]
    for name, now in report["parameters"].items():
        then: dict[str, Any] = before["parameters"][name] if before else {}
        norms = now["grad_norm"], then.get("grad_norm"), now["update_norm"], then.get("update_norm"), now["weight_norm"]
        table.append([name, *("-" if norm is None else f"{norm:.3g}" for norm in norms)])
    show_table(table)

    show("")
    for record in filter(None, (before, report)):
        line = f"step {record['step']}: loss {record['loss']:.4f}, gradient norm {record['grad_norm']:.4g}"
        show(f"{line}, skipped" if record["skipped"] else line)
    if rows and rows[0]["sources"]:
        show(f"The worst row, with a loss of {rows[0]['loss']:.4f}, is from {rows[0]['sources'][0]}")
    branch = advice.command(f"--branch_from={folder}", f"--at_step={step - 1}", f"--skip_steps={step}")
    show(f"To go on without this step: {branch}")


def _spelt(token: Record) -> str:
    """A token that is only a part of a character has no text."""
    return f"id {token['id']}" if "\ufffd" in token["text"] else repr(token["text"])

"""--inspect: what one step of a run read, and what it did to each parameter."""

import logging
import math
import statistics
from argparse import Namespace
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from .. import g, ownership
from ..config.flags import DATA
from ..config.parse import recorded
from ..errors import Refusal
from ..optim import guard
from ..run import advice, origin, outputs
from ..run.commands import Loop
from ..run.console import show
from ..run.metrics import Record, to_json
from ..text.batches import IGNORE
from ..text.places import Place, places_of_targets
from . import findings, recompute
from .checking import Differs
from .history import History
from .probe import Probe, Scored
from .recompute import Recomputation

log = logging.getLogger("samebits")

_SHOWN_TOKENS = 200  # of a row, around its worst
_WORST_TOKENS = 5
_PLACES = *DATA, "valid_data", "base_model", "cache_dir"


def inspect(loop: Loop) -> None:
    args, history = g.args, History(g.args.inspect)
    recompute.check_options(history)
    step = _checked_step(args, history)
    path = ownership.place_for(Path(args.logdir) / "inspect.json") if args.logdir else None
    if path:
        g.workers.on_main(lambda: outputs.check_report(path, "--inspect"))

    run, before = _reach_step_before(step, history, loop)
    probe = Probe(scores_tokens=True)
    report = _watch(run, step, probe)
    by_worker = g.workers.gather([micro._asdict() for micro in probe.scored])
    if not g.workers.is_main:
        return

    report |= {"rows": _rows([Scored(**micro) for micros in by_worker for micro in micros]), "before": before}
    findings.show_report(report)
    if step not in (g.options.skip_steps or ()):
        show(f"To go on without this step: {_command_to_skip(step, args, history)}")
    if path:
        outputs.write_report(path, to_json({"comment": ownership.SIGNATURE} | report, indent=1))


def _reach_step_before(step: int, history: History, loop: Loop) -> tuple[Recomputation, Record | None]:
    """Also returns what that step did, unless the run began with it, or only its checkpoint can be had."""
    args, overrides = g.args, recompute.given_overrides(history)
    run = Recomputation(history, loop, history.nearest_to(step - 2), overrides)
    run.announce(step)
    if g.state.step == step - 1:
        return run, None
    try:
        run.go_to(step - 2)
        return run, _watch(run, step - 1, Probe(scores_tokens=False))
    except Differs as error:
        if not (kept := next(history.checkpoints(step - 1, step - 1), None)):
            raise
        log.warning(f"{error} So step {step} is computed from {kept.path.parent}, and shown without the one before")
        g.args = args
        return Recomputation(history, loop, kept, overrides), None


def _checked_step(args: Namespace, history: History) -> int:
    has_stopped = origin.read_summary(history.folder).get("status") == "spike"
    stops_before_spike = history.launches[-1].saved["resolved"]["spike_action"] == "stop"
    untaken = history.last_step + 1 if has_stopped and stops_before_spike else None
    step = args.at_step
    if step is None:
        step = untaken or _sharpest_rise(history)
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
    rises = {}
    for (step, split), line in history.logged.items():
        if split != "train":
            continue
        norm = math.inf if line["grad_norm"] is None else line["grad_norm"]
        if math.isinf(norm) and line["loss"] is not None and history.launch_after(step - 1).saved["resolved"]["fp16"]:
            continue  # the loss scale overflowed
        if len(recent) >= guard.ENOUGH and (usual := statistics.median(recent)):
            rises[step] = norm / usual
        if math.isfinite(norm):
            recent.append(norm)
    if not rises:
        raise Refusal(f"--inspect: {history.folder} has too few steps to choose a spike from. Give --at_step.")
    return g.workers.on_main(lambda: max(rises, key=rises.__getitem__))


def _watch(run: Recomputation, step: int, probe: Probe) -> Record:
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
    indices = indices[-width:]  # Batch.shortened() keeps a row's end
    worst_first = dict.fromkeys(indices[worst : worst + 1] + indices)
    found = [places[index] for index in worst_first if 0 <= index < len(places)]
    return {"file": found[0].file if found else None, "sources": list(map(str, found))}


def _command_to_skip(step: int, args: Namespace, history: History) -> str:
    """It keeps the run's own later skips, and the places of data that has moved."""
    skipped = [step, *(later for later in args.skip_steps or () if later > step)]
    flags = [f"--branch_from={args.inspect}", f"--at_step={step - 1}", f"--skip_steps={','.join(map(str, skipped))}"]
    latest = history.launches[-1].saved["options"]
    moved = {name: value for name, value in recorded(args).items() if name in _PLACES and value != latest[name]}
    return advice.command(*flags, *(f"--{name}={advice.as_typed(value)}" for name, value in moved.items()))

"""--inspect: what one step of a run read, and what it did to each parameter."""

import functools
import math
import statistics
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import g, ownership, randomness
from ..config import stretches
from ..config.code import is_code
from ..config.flags import DATA
from ..config.options import recorded
from ..errors import Refusal, log
from ..model.interface import Mems, autocast
from ..optim import guard
from ..run import advice, evaluation, outputs
from ..run.console import show, show_table
from ..run.gradients import Micro
from ..run.logged import read_lines
from ..run.metrics import Record, to_json
from ..run.record import read_summary
from ..text.batches import IGNORE
from ..text.places import places_of_targets
from .history import History
from .recompute import Differs, Recomputation

_SHOWN_ROWS, _WORST_TOKENS = 16, 5
_EXCERPT_TOKENS = 200  # of a row, around its worst token


def inspect(train: ModuleType) -> None:
    history = History(train, g.args.inspect)
    args = g.args
    step = _choose_step(args.at_step, history)
    path = ownership.place_for(Path(args.logdir) / "inspect.json") if args.logdir else None
    if path:
        g.workers.on_main(lambda: outputs.check(path, f"--inspect: {path}"))

    run, before = Recomputation(train, history, history.nearest_to(step - 2), step), None
    try:
        if g.state.step < step - 1:
            run.go_to(step - 2)
            before = Probe(scores_tokens=False).take_step(run)
    except Differs as error:
        if not (kept := history.checkpoint_at(step - 1)):
            raise
        log.warning(f"{error} So step {step} is computed from {kept.path.parent}, and shown without the one before")
        run = Recomputation(train, history, kept, step)
    probe = Probe(scores_tokens=True)
    report = probe.take_step(run) | {"rows": probe.gather_rows(), "before": before}
    if not g.workers.is_main:
        return
    _show_rows(report)
    _show_totals(report)
    if step not in (g.options.skip_steps or ()):
        show(f"To go on without this step: {_command_to_skip(step, args, history)}")
    if path:
        outputs.write_report(path, to_json({"comment": ownership.SIGNATURE} | report, indent=1))


def _choose_step(step: int | None, history: History) -> int:
    # With --spike_action=stop, the run ends before the spike's update, so that step is not in its log.
    has_stopped = read_summary(history.folder).get("status") == "spike"
    stops_before_spike = stretches.in_force(history.latest["options"], history.last_step)["spike_action"] == "stop"
    untaken = history.last_step + 1 if has_stopped and stops_before_spike else None
    if step is None:
        step = untaken or g.workers.on_main(lambda: _sharpest_rise(history))
        cause = "the guard stopped the run" if untaken else "the gradient norm rose the most"
        log.info(f"no --at_step, so this is step {step}, at which {cause}")
    if step == 0:
        raise Refusal("--inspect: steps count from 1. Give --at_step=1 or a later one.")
    if step != untaken:
        history.check_has_state(step)
    history.check_has_state(step - 1)
    return step


def _sharpest_rise(history: History) -> int:
    """The step whose gradient norm is the highest multiple of the median before it, as the guard measures."""
    recent: deque[float] = deque(maxlen=guard.WINDOW)
    sharpest, sharpest_rise = 0, 0.0
    for line in read_lines(history.folder):
        if line["split"] != "train" or "grad_norm" not in line:
            continue
        norm = math.inf if line["grad_norm"] is None else line["grad_norm"]  # the log has null for inf and nan
        if math.isinf(norm) and line["loss"] is not None:  # an overflow of float16's loss scale is no spike
            then = stretches.in_force(history.latest["options"], line["step"] - 1)
            by_device = then["bf16"] is not False and history.launch_after(line["step"] - 1)["derived"].get("fp16")
            if then["fp16"] or by_device:
                continue
        median = statistics.median(recent) if len(recent) >= guard.ENOUGH else 0
        if median and norm / median > sharpest_rise:
            sharpest, sharpest_rise = line["step"], norm / median
        if math.isfinite(norm):
            recent.append(norm)
    if not sharpest:
        raise Refusal(f"--inspect: {history.folder} has too few steps to choose a spike from. Give --at_step.")
    return sharpest


class Probe:
    """Hooks into the reducer and the optimizer, so that it also works with an edited train_step()."""

    def __init__(self, scores_tokens: bool) -> None:
        self._parameters: dict[str, dict[str, float]] = {}
        self._rows: list[Record] = []  # this worker's, without those that are only padding
        self._scores_tokens = scores_tokens
        self._passes: list[tuple[Any, ...]] = []  # what each forward pass began with

    def take_step(self, run: Recomputation) -> Record:
        """Returns its line of the log, with each parameter's norms."""

        @contextmanager
        def watched() -> Iterator[None]:
            """Inside, each of these methods is called through its hook, which gets the method first."""
            if g.state.step == run.history.last_step:  # the guard stopped the run here, and would do so again
                g.options.spike_action = "skip"
            with ExitStack() as undo:
                for owner, name, hook in (
                    (g.reducer, "losses", self._note_pass),
                    (g.reducer, "finish", self._note_gradients),
                    (g.state.optimizer, "step", self._note_update),
                ):
                    undo.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, functools.partial(hook, getattr(owner, name)))
                yield

        run.go_to(g.state.step + 1, watched)
        return run.last_record | {"parameters": self._parameters}

    def _note_pass(self, losses: Callable[..., Any], micro: Micro, mems: Mems) -> Any:
        if self._scores_tokens:
            self._passes.append((micro, mems, randomness.get_state(g.device), g.state.model.snapshot()))
        return losses(micro, mems)

    def _note_gradients(self, finish: Callable[[int], Any], n_targets: int) -> Any:
        """After finish(), the gradients are summed and unscaled, and not yet clipped."""
        result = finish(n_targets)
        for name, p in _trained().items():
            grad_norm = 0.0 if p.grad is None else _norm(p.grad)
            self._parameters[name] = {"grad_norm": grad_norm, "update_norm": 0.0, "weight_norm": _norm(p)}
        self._score_tokens()
        return result

    def _score_tokens(self) -> None:
        """Training gives only the summed loss, so repeat each forward pass with its memory, buffers and dropout."""
        o = g.options
        per_batch = math.ceil(o.batch_size / o.micro_batch_size)
        with ExitStack() as stack, torch.no_grad(), randomness.keyed(g.device, "probing"), autocast(o, g.device):
            if o.compile:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for micro, mems, generators, snapshot in self._passes:
                randomness.set_state(g.device, generators)
                with snapshot.visited():
                    scores, *_ = evaluation.score(micro.batch, mems, top5=False, as_in_training=True)
                batch = g.state.cursor + micro.number // per_batch
                for i, targets in enumerate(micro.batch.targets):
                    if (targets != IGNORE).any():
                        row = {"batch": batch, "row": micro.place * o.micro_batch_size + i, "length": len(targets)}
                        self._rows.append(row | _describe(micro.batch.inputs[i], targets, scores[0][i]))
        self._passes.clear()

    def _note_update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = {name: p.detach().to("cpu", copy=True) for name, p in _trained().items()}
        result = step(*args, **kwargs)
        for name, p in _trained().items():
            self._parameters[name]["update_norm"] = _norm(p.detach().cpu() - before[name])
        return result

    def gather_rows(self) -> list[Record]:
        """The step's rows, worst first. All workers call this, and the first one gets the rows."""
        rows = [row for of_worker in g.workers.gather(self._rows) for row in of_worker]
        if not g.workers.is_main:
            return []
        numbers = sorted({row["batch"] for row in rows})
        indices, places = places_of_targets(g.corpus, g.options, numbers)
        for row in rows:
            of_batch = indices[numbers.index(row["batch"])]  # [rows, T] indices into `places`
            of_row = of_batch[row["row"]].tolist() if row["row"] < len(of_batch) else []
            of_row = of_row[-row.pop("length") :]  # Batch.shortened() keeps a row's end
            worst = row["worst_tokens"][0]["position"]  # a row may span several files, and this token's comes first
            found = [places[i] for i in dict.fromkeys(of_row[worst : worst + 1] + of_row) if 0 <= i < len(places)]
            row |= {"file": found[0].file if found else None, "sources": list(map(str, found))}
        return sorted(rows, key=lambda row: math.inf if math.isnan(row["loss"]) else row["loss"], reverse=True)


def _describe(inputs: Tensor, targets: Tensor, losses: Tensor) -> Record:
    """One row's mean loss, its text, and its tokens with the highest losses."""
    decode = g.state.about.tokenizer.decode
    trained = (targets != IGNORE).nonzero()[:, 0]
    last = int(trained[-1])
    ids = [*inputs[: last + 1].tolist(), int(targets[last])]

    worst_first = trained[losses[trained].argsort(descending=True, stable=True)].tolist()
    worst_tokens = []
    for position in worst_first[:_WORST_TOKENS]:
        token, loss = int(targets[position]), float(losses[position])
        worst_tokens.append({"position": position, "id": token, "text": decode([token]), "loss": loss})
    begin = max(0, min(worst_first[0] - _EXCERPT_TOKENS // 2, len(ids) - _EXCERPT_TOKENS))
    return {
        "loss": float(losses[trained].double().mean()),
        "targets": len(trained),
        "text": decode(ids),
        "excerpt": decode(ids[begin : begin + _EXCERPT_TOKENS]),
        "worst_tokens": worst_tokens,
    }


def _trained() -> dict[str, Tensor]:
    return {name: p for name, p in g.state.model.network.named_parameters() if p.requires_grad}


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach().float()))


def _show_rows(report: Record) -> None:
    rows = report["rows"]
    show(f"\nThe rows of step {report['step']}, worst first:")
    for row in rows[:_SHOWN_ROWS]:
        show(f"\nrow {row['row']}: loss {row['loss']:.4f}, from {'; '.join(row['sources']) or 'an unknown file'}")
        show(f"  {row['excerpt']!r}")
        tokens = []
        for token in row["worst_tokens"]:
            name = f"id {token['id']}" if "\ufffd" in token["text"] else repr(token["text"])  # a part of a character
            tokens.append(f"{name} {token['loss']:.1f}")
        show(f"  worst tokens: {', '.join(tokens)}")
    if len(rows) > _SHOWN_ROWS:
        show(f"\n{len(rows) - _SHOWN_ROWS:,} more rows are in inspect.json, which --logdir=DIR writes")


def _show_totals(report: Record) -> None:
    table = [["parameter", "gradient norm", "before", "update norm", "before", "weight norm"]]
    for name, now in report["parameters"].items():
        then = report["before"]["parameters"][name] if report["before"] else {}
        norms = now["grad_norm"], then.get("grad_norm"), now["update_norm"], then.get("update_norm"), now["weight_norm"]
        table.append([name, *("-" if norm is None else f"{norm:.3g}" for norm in norms)])
    show("")
    show_table(table)
    show("")
    for record in filter(None, [report["before"], report]):
        line = f"step {record['step']}: loss {record['loss']:.4f}, gradient norm {record['grad_norm']:.4g}"
        show(f"{line}, skipped" if record["skipped"] else line)
    rows = report["rows"]
    if rows and rows[0]["sources"]:
        show(f"The worst row, with a loss of {rows[0]['loss']:.4f}, is from {rows[0]['sources'][0]}")


def _command_to_skip(step: int, args: Namespace, history: History) -> str:
    """It keeps the run's own later skips, and the new paths of data that has moved."""
    skips = [step, *(later for later in args.skip_steps or () if later > step)]
    flags = [f"--branch_from={args.inspect}", f"--at_step={step - 1}", f"--skip_steps={','.join(map(str, skips))}"]
    for name in (*DATA, "valid_data", "base_model", "cache_dir"):
        value = recorded(args)[name]
        if value != history.latest["options"][name] and not is_code(value):
            flags.append(f"--{name}={advice.as_typed(value)}")
    return advice.command(*flags)

"""What a sweep's forks do with one cell: check it, or train it.

Under wsd, runs that differ only in length are the same until the shorter one's decay. So each keeps a checkpoint from
just before its own, and a longer one branches from that.
"""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .. import g, imports, lock, run
from ..config.flags import BUDGETS
from ..config.options import Args, recorded
from ..errors import Refusal
from ..files import read_json, write_text
from ..optim.guard import SpikeError
from ..optim.schedules import warmup_length
from ..run import changes, checkpoint, code, record
from ..run.console import quietly
from ..run.logged import changed_fields
from ..run.origin import Origin
from ..text.sources import listed
from .grid import Cell, other_lengths
from .runs import read_runs

ELSEWHERE = "live in another process"
_FINAL = "finished", "early_stopped", "diverged", "spike", "loss_too_high"
_BRANCH_POINT = "branch-point.json"  # in a checkpoint's folder. As any file that a run does not write, it keeps that.
_INPUTS = ".inputs.json"  # in a cell's folder: _inputs() as it began
_OVERLAP = 2  # steps


class Plan(NamedTuple):
    cost: int = 0
    warmup: int = 0  # its steps, which another length must share
    branch_point: int = 0  # the step, or 0 if no longer run can go on from this one
    inputs: dict[str, Any] = {}  # as from _inputs()


def final_status(folder: Path) -> str | None:
    """None unless the same options would take the run no further."""
    status = record.read_summary(folder).get("status")
    return status if status in _FINAL else None


def _free_state() -> None:
    for name in ("state", "reducer"):
        vars(g).pop(name, None)


def _start(train: ModuleType, cell: Cell, **options: Any) -> None:
    _free_state()
    g.args = Args(**vars(cell.args) | options)
    g.args.adopted = cell.args.adopted
    train.logging_setup()


def _inputs() -> dict[str, Any]:
    """Hashes of what a new run would read. It needs data_setup()."""
    weights = checkpoint.digest(g.origin.saved.get("model"))
    return {"the data": g.corpus.identity()["splits"], "the weights of --init_from": weights}


def _changed_since(folder: Path, inputs: dict[str, Any]) -> list[str]:
    """What this run has been trained with, and is no longer so."""
    changed = {name for launch in record.read(folder) if launch["step"] for name in launch["code"]}
    environment = read_json(folder / "environment.json")
    for files in (environment, environment.get("imported_later", {})):
        changed.update(changes.edited_files({"code": {}} | files, {"code": {}}))
    changed.update(name for name, then in read_json(folder / _INPUTS).items() if then != inputs[name])
    return sorted(changed)


def check(train: ModuleType, cell: Cell) -> tuple[Plan, dict[str, str]]:
    """Set it up as a new run, which also fills the token cache. Returns the source of the user's files too."""
    _start(train, cell)
    if record.has_begun(cell.folder) and not cell.args.allow_other_bits:
        train.data_setup()
        if changed := _changed_since(cell.folder, _inputs()):
            raise Refusal(
                f"{listed(changed)} changed after it began, so its results do not compare with new ones. Give "
                "another --logdir, or add --allow_other_bits to keep them all the same."
            )
    if final_status(cell.folder):
        return Plan(), {}
    train.setup()
    o, about = g.options, g.state.about
    _, total = run.progress()
    warmup = branch_point = 0
    if o.scheduler == "wsd" and not o.increase_batch_on_plateau:  # with which the schedule does not count steps
        at_peak = math.floor(total - max(1, o.decay_fraction * total)) + 1
        branch_point = max(0, at_peak - _OVERLAP)
        warmup = warmup_length(o, total)
    sources = imports.sources(set(code.named_files().values()) - set(code.own_files()))
    plan = Plan(total * (about.flops_per_batch or 1), warmup, branch_point, _inputs())
    return plan, {str(path): source.decode("latin-1") for path, source in sources.items()}


def train_cell(train: ModuleType, cell: Cell, plan: Plan, deadline: float | None) -> str:
    """Returns its status."""
    if deadline and time.monotonic() > deadline:
        return "not started"
    folder, stop, point = cell.folder, cell.args.stop_at_step, plan.branch_point
    place = {"logdir": str(folder), "resume": True, "seed": cell.args.seed}  # a seed tells --resume that it may start

    def launch(origin: Origin | None, stop_at_step: int | None) -> str:
        minutes = deadline and max(0.0, deadline - time.monotonic()) / 60
        _start(train, cell, **place, stop_at_step=stop_at_step, stop_after_minutes=minutes)
        train.train(origin)
        return g.folder.status

    _start(train, cell)
    with quietly():
        train.data_setup()
    if changed := [name for name, now in _inputs().items() if now != plan.inputs[name]]:
        raise Refusal(f"{listed(changed)} changed after the sweep began. Undo that, or give another --logdir.")
    _start(train, cell, **place)
    try:
        with run.claimed():
            if status := final_status(folder):  # on another machine, meanwhile
                return status
            if not record.has_begun(folder):
                write_text(folder / _INPUTS, json.dumps(plan.inputs))
            if point and other_lengths(cell) and max(checkpoint.in_folder(folder), default=0) <= point:
                origin = None if record.has_begun(folder) else _try_to_branch(train, cell, plan)
                status = launch(origin, point if stop is None else min(stop, point))
                if status != "paused" or g.state.step != point:
                    return status
                write_text(folder / f"checkpoint-{point}" / _BRANCH_POINT, json.dumps({"warmup": plan.warmup}))
            return launch(None, stop)
    except lock.Busy:
        return ELSEWHERE


def _try_to_branch(train: ModuleType, cell: Cell, plan: Plan) -> Origin | None:
    """The latest state of another cell that this one would reach too, as its first steps and two from there show."""
    last = plan.branch_point if cell.args.stop_at_step is None else min(plan.branch_point, cell.args.stop_at_step)
    mark = {"warmup": plan.warmup}
    points = {
        step: path
        for folder in other_lengths(cell)
        for step, path in checkpoint.in_folder(folder).items()
        if step < last and read_json(path / _BRANCH_POINT) == mark and not _changed_since(folder, plan.inputs)
    }
    if not points:
        return None
    step, path = max(points.items())
    logged = read_runs([path.parent])[0].steps

    with suppress(checkpoint.Damaged, SpikeError), quietly():
        saved = checkpoint.read(path / "state.pt")
        length = {name: recorded(cell.args)[name] for name in BUDGETS}
        as_if_own = {key: saved[key] | length for key in ("options", "resolved")}
        origin = Origin(path.parent, saved, continues=True, run=saved | as_if_own)
        # An edit may make a step depend on the run's length, and another machine may compute other bits.
        if _repeat_steps(train, None, logged) and _repeat_steps(train, origin, logged):
            return origin
    return None


def _repeat_steps(train: ModuleType, origin: Origin | None, logged: dict[int, run.Record]) -> bool:
    """Set the cell up, and take a few steps. Returns whether they gave the lines of the log."""
    _free_state()
    train.setup(origin)
    lines = [logged.get(g.state.step + 1 + i) for i in range(_OVERLAP)]
    return all(line and not changed_fields(line, train.train_step()) for line in lines)

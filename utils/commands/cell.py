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
from ..run import checkpoint, code, proof, record
from ..run.console import quietly
from ..run.logged import changed_fields
from ..run.origin import Origin
from .grid import Cell, all_but_length, recorded_cells
from .runs import read_run

ELSEWHERE = "live in another process"
_BRANCH_POINT = "branch-point.json"  # in a checkpoint's folder. As any file that a run does not write, it keeps that.
_INPUTS = ".inputs.json"  # in a cell's folder: _inputs() as it began
_OVERLAP = 2  # steps that a branch repeats, to see that they are its own


class Plan(NamedTuple):
    cost: int
    warmup: int  # its steps, which another length must share
    branch_point: int  # the step, or 0 if no longer run can go on from this one
    inputs: dict[str, Any]  # as from _inputs()
    sources: dict[Path, bytes]  # of the user's files


def final_status(folder: Path) -> str | None:
    """None unless the same options would take the run no further."""
    status = record.read_summary(folder).get("status")
    return status if status in ("finished", "early_stopped", "diverged", "spike", "loss_too_high") else None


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
        changed.update(proof.edited_files({"code": {}} | files, {"code": {}}))
    changed.update(name for name, then in read_json(folder / _INPUTS).items() if then != inputs[name])
    return sorted(changed)


def check(train: ModuleType, cell: Cell) -> Plan | str:
    """Set it up as a new run, which also fills the token cache. If it has ended, return its status."""
    _start(train, cell)
    if record.has_begun(cell.folder) and not cell.args.allow_other_bits:
        train.data_setup()
        if changed := _changed_since(cell.folder, _inputs()):
            raise Refusal(
                f"{', '.join(changed)} changed after it began, so its results do not compare with new ones. Give "
                "another --logdir, or add --allow_other_bits to keep them all the same."
            )
    if status := final_status(cell.folder):
        return status
    train.setup()
    o, (_, total) = g.options, run.progress()
    warmup = branch_point = 0
    if o.scheduler == "wsd" and not o.increase_batch_on_plateau:  # with which the schedule does not count steps
        at_peak = math.floor(total - max(1, o.decay_fraction * total)) + 1
        warmup, branch_point = warmup_length(o, total), max(0, at_peak - _OVERLAP)
    sources = imports.sources(set(code.named_files().values()) - set(code.own_files()))
    return Plan(total * (g.state.about.flops_per_batch or 1), warmup, branch_point, _inputs(), sources)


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
        raise Refusal(f"{', '.join(changed)} changed after the sweep began. Undo that, or give another --logdir.")
    cells, own = recorded_cells(folder.parent), all_but_length(cell.identity)
    others = [folder.parent / name for name in cells if name != folder.name and all_but_length(cells[name]) == own]
    _start(train, cell, **place)
    with suppress(lock.Busy), run.claimed():
        if status := final_status(folder):  # on another machine, meanwhile
            return status
        is_new = not record.has_begun(folder)
        if is_new:
            write_text(folder / _INPUTS, json.dumps(plan.inputs))
        if point and others and max(checkpoint.in_folder(folder), default=0) <= point:
            pause = point if stop is None else min(stop, point)
            status = launch(_try_to_branch(train, cell, plan, others, pause) if is_new else None, pause)
            if status != "paused" or g.state.step != point:
                return status
            write_text(folder / f"checkpoint-{point}" / _BRANCH_POINT, json.dumps({"warmup": plan.warmup}))
        return launch(None, stop)
    return ELSEWHERE


def _try_to_branch(train: ModuleType, cell: Cell, plan: Plan, others: list[Path], before: int) -> Origin | None:
    """The latest state of another cell that this one would reach too, as its first steps and two from there show."""
    points = {}
    for folder in others:
        for step, path in checkpoint.in_folder(folder).items():
            is_marked = read_json(path / _BRANCH_POINT) == {"warmup": plan.warmup}
            if is_marked and step < before and not _changed_since(folder, plan.inputs):
                points[step] = path
    if not points:
        return None
    path = points[max(points)]
    logged = read_run(path.parent).steps

    def repeats_steps(origin: Origin | None) -> bool:
        _free_state()
        train.setup(origin)
        lines = [logged.get(g.state.step + 1 + i) for i in range(_OVERLAP)]
        return all(line and not changed_fields(line, train.train_step()) for line in lines)

    with suppress(checkpoint.Damaged, SpikeError), quietly():
        saved = checkpoint.read(path / "state.pt")
        length = {name: recorded(cell.args)[name] for name in BUDGETS}
        as_if_own = {key: saved[key] | length for key in ("options", "resolved")}
        origin = Origin(path.parent, saved, continues=True, run=saved | as_if_own)
        # An edit may make a step depend on the run's length, and another machine may compute other bits.
        if repeats_steps(None) and repeats_steps(origin):
            return origin
    return None

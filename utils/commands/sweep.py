"""--sweep: check every cell of a grid, train those that have not ended, and compare them."""

import functools
import importlib
import json
import os
import time
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from .. import g, hub, imports, lock, ownership
from ..config.checks import family
from ..config.flags import BUDGETS, LAMBS
from ..config.options import Options, refuse
from ..errors import Failure, Refusal, log
from ..files import read_json
from ..run import changes, code, record
from ..text.sources import listed
from . import compare, grid, plot, table
from .cell import ENDED, Plan, check, train_cell
from .forks import Ended, Slot, side_by_side
from .grid import Cell
from .runs import read_runs


def sweep(train: ModuleType) -> None:
    args = g.args
    logdir = Path(args.logdir) if args.logdir else None
    deadline = None if args.stop_after_minutes is None else time.monotonic() + 60 * args.stop_after_minutes
    if logdir and (ownership.is_run(logdir) or ownership.part_of_run(logdir)):
        raise Refusal(f"{logdir} belongs to a run, and a sweep needs a folder for its own. Give another --logdir.")
    flags, axes = grid.given_to(args, logdir)
    cells = grid.placed(grid.cells_of(flags, axes, args), logdir)
    plots = bool(args.plot_x or args.plot_y or args.plot_file)
    for cell in cells:
        table.check(args, cell.args)
        if plots:
            plot.check(args, cell.args)
        if logdir and not cell.args.allow_other_bits:
            _check_code_is_unchanged(logdir / cell.name)

    to_do = [cell for cell in cells if not logdir or _status(logdir / cell.name) not in ENDED]
    slots = _slots(cells)
    log.info(f"{len(cells)} cells, of which {len(to_do)} are to be trained, {len(slots)} at a time")
    _import_libraries(to_do)
    sources = {path: path.read_bytes() for path in code.own_files()}
    plans = _check_all(train, to_do, slots, sources)
    logdir = _record(logdir, flags, axes, cells)
    log.info(f"the sweep's folder is {logdir}. The same command, or --resume, goes on with it")

    def work(cell: Cell) -> str:
        imports.pinned.update(sources)  # so that an edit during the sweep reaches no cell
        kin = _kin(cell, logdir) if axes.keys() & set(BUDGETS) else []
        if deadline and time.monotonic() > deadline:
            return "not started"
        return train_cell(train, cell, logdir / cell.name, plans[cell.name], kin, deadline)

    queue, longer = _order(to_do, plans)
    failed = []
    for number, (cell, ended) in enumerate(side_by_side(queue, work, slots), 1):
        status = ended.result or _status(logdir / cell.name)
        if ended.code > 128:
            status = "interrupted"
        elif ended.code and status not in ENDED:
            status = "failed"
            failed.append(cell.name)
        log.info(f"{number} of {len(to_do)}: {cell.name} {status}" + _reason(ended) * (status == "failed"))
        if cell.name in longer and status in (*ENDED, "failed"):  # or whoever ends this cell goes on with that one
            queue.appendleft(longer[cell.name])

    folders = [str(logdir / cell.name) for cell in cells if (logdir / cell.name / "metrics.jsonl").exists()]
    if runs := [run._replace(has_failed=run.folder.name in failed) for run in read_runs(folders)]:
        compare.report(runs, args.table)
        if plots:
            plot.draw(runs, args, logdir)
    if failed:
        raise Failure(f"{len(failed)} cell(s) failed: {listed(failed)}. The same command tries them again.")


def _status(folder: Path) -> str | None:
    return record.read_summary(folder).get("status")


def _reason(ended: Ended) -> str:
    """The end of what it has written to stderr."""
    lines = ended.stderr.splitlines()[-20:] + [f"killed by signal {-ended.code}"] * (ended.code < 0)
    return "".join(f"\n  {line}" for line in lines)


def _check_code_is_unchanged(folder: Path) -> None:
    was = read_json(folder / "environment.json")
    if was and (edited := changes.edited_files(was, {"code": {}})):
        raise Refusal(
            f"{listed(edited)} changed after {folder} began, so its results may not be this code's. Give another "
            "--logdir, or add --allow_other_bits to keep them beside the new ones."
        )


def _slots(cells: list[Cell]) -> list[Slot]:
    """One for each GPU, or for each cell's share of the cores."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # a fork cannot use CUDA once its parent has
    if torch.cuda.is_initialized():
        raise Refusal("this process has used CUDA, so its forks cannot. Start the sweep from the command line.")
    devices = {cell.args.device or ("cuda" if torch.cuda.is_available() else "cpu") for cell in cells}
    if devices == {"cpu"}:
        return [{}] * max(1, torch.get_num_threads() // max(cell.args.threads for cell in cells))
    if devices != {"cuda"} or not (count := torch.cuda.device_count()):
        return [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(count)))
    return [{"CUDA_VISIBLE_DEVICES": name} for name in names[:count]]


def _import_libraries(cells: list[Cell]) -> None:
    """Those that take seconds, so that not every fork has to."""
    for o in (cell.args for cell in cells):
        if family(o) in ("transformers", "pretrained"):
            hub.import_transformers(f"--model={o.model}" if o.base_model is None else "--base_model")
            importlib.import_module("transformers.modeling_utils")
        if o.optim not in (None, "muon", *LAMBS) or o.compile or o.portable or o.gradient_checkpointing:
            importlib.import_module("torch._dynamo")


def _check_all(train: ModuleType, cells: list[Cell], slots: list[Slot], sources: dict[Path, bytes]) -> dict[str, Plan]:
    """Refuses the sweep if any cell is refused. Adds the user's files to `sources`."""
    plans, refused, warnings = {}, defaultdict(list), dict[str, None]()
    for cell, ended in side_by_side(deque(cells), functools.partial(check, train), slots):
        plan, files = ended.result or ((0, 0, 0), {})  # one that has crashed will do so again, and be reported then
        plans[cell.name] = Plan(*plan)
        for path, text in files.items():
            sources.setdefault(Path(path), text.encode("latin-1"))
        said, _, error = f"\n{ended.stderr}".partition("\nerror: ")
        warnings |= dict.fromkeys(said.split("\nwarning: ")[1:])
        if ended.code == 2:
            refused[error].append(cell.name)
    refuse([f"{listed(sorted(names), most=2)}: {error}" for error, names in refused.items()])
    for warning in warnings:
        log.warning(warning)
    return plans


def _record(logdir: Path | None, flags: Options, axes: Options, cells: list[Cell]) -> Path:
    """Make the folder, and note the cells there. Other machines may be doing the same."""
    try:
        logdir = logdir or ownership.new_folder(Path("out"), time.strftime("%Y%m%d-%H%M%S"))
        logdir.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(lock.Busy), lock.held(logdir / ".lock"):
                grid.write_record(logdir, flags, axes, grid.placed(cells, logdir))
                return logdir
            time.sleep(0.1)
    except OSError as error:
        raise Refusal(f"the sweep's folder cannot be written: {error}. Give another --logdir.") from None


def _all_but_length(identity: Options) -> str:
    return json.dumps({name: value for name, value in identity.items() if name not in BUDGETS}, sort_keys=True)


def _kin(cell: Cell, logdir: Path) -> list[Path]:
    own = _all_but_length(cell.identity)
    return [logdir / name for name, other in grid.recorded_cells(logdir).items() if _all_but_length(other) == own]


def _order(cells: list[Cell], plans: dict[str, Plan]) -> tuple[deque[Cell], dict[str, Cell]]:
    """The cells that can start, and for a cell's name, the longer one that waits for it.

    The most work comes first, so that no core is left with it at the end.
    """
    chains = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: plans[cell.name].branch_point):
        plan = plans[cell.name]
        chains[(_all_but_length(cell.identity), plan.warmup) if plan.branch_point else cell.name].append(cell)
    by_cost = sorted(chains.values(), key=lambda chain: -plans[chain[-1].name].cost)
    longer = {cell.name: after for chain in by_cost for cell, after in zip(chain, chain[1:], strict=False)}
    return deque(chain[0] for chain in by_cost), longer

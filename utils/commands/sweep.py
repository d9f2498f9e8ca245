"""--sweep: check every cell of a grid, train those that have not ended, and compare them."""

import functools
import importlib
import os
import time
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch

from .. import g, hub, imports, ownership
from ..config.checks import family
from ..config.flags import LAMBS
from ..config.options import refuse
from ..errors import Failure, Refusal, log
from ..run import code, signals
from ..run.claim import LOCK
from ..text.sources import listed
from .cell import ELSEWHERE, Plan, check, final_status, train_cell
from .forks import Fork, Slot, side_by_side
from .grid import Cell, Grid, all_but_length, recorded_cells
from .plot import check_plot, draw
from .ranking import check_table, tabulate
from .runs import begun, grouped, read_runs


def sweep(train: ModuleType) -> None:
    args = g.args
    logdir = Path(args.logdir or time.strftime(f"out/%Y%m%d-%H%M%S-{os.getpid()}"))
    deadline = None if args.stop_after_minutes is None else time.monotonic() + 60 * args.stop_after_minutes
    if ownership.is_run(logdir) or ownership.part_of_run(logdir):
        raise Refusal(f"{logdir} belongs to a run, and a sweep needs a folder for its own. Give another --logdir.")
    grid = Grid(args, logdir)
    has_plot = args.plot_x or args.plot_y or args.plot_file
    for cell in grid.cells:
        check_table(args, cell.args)
        if has_plot:
            check_plot(args, cell.args)
    slots, sources = _slots(grid.cells), {path: path.read_bytes() for path in code.own_files()}

    made = [path for path in (logdir / ownership.SWEEP, logdir / LOCK, logdir, *logdir.parents) if not path.exists()]
    if logdir / ownership.SWEEP in made:
        grid.write_record([])  # at once, so that --resume knows the sweep however early it dies
    log.info(f"checking {len(grid.cells)} cells for {logdir}")
    try:
        plans, failed = _check_all(train, grid.cells, slots)
    except Refusal:
        if not recorded_cells(logdir):
            ownership.take_back(made)
        raise
    grid.write_record(grid.cells)
    for plan in plans.values():
        sources = plan.sources | sources
    for path in {path for folder in {path.parent for path in sources} for path in folder.glob("*.py")}:
        with suppress(OSError):  # a cell may import its files' neighbours while it trains
            sources.setdefault(path.resolve(), path.read_bytes())

    def work(chain: list[Cell]) -> str:
        imports.pinned.update(sources)  # so that an edit during the sweep reaches no cell
        return train_cell(train, chain[0], plans[chain[0]], deadline)

    threads = listed(sorted({f"--threads={cell.args.threads}" for cell in grid.cells}))
    log.info(f"training {len(plans)}, {len(slots)} at a time, with {threads}")
    log.info(f"if it is stopped, the same command with --logdir={logdir} goes on")
    queue = _chains([cell for cell in grid.cells if cell in plans], plans)
    for number, fork in enumerate(side_by_side(queue, work, slots), 1):
        cell, *longer = fork.job
        status = fork.result or final_status(cell.folder) or ("interrupted" if signals.pending() else "failed")
        log.info(f"{number} of {len(plans)}: {cell.folder.name} {status}")
        if status == "failed":
            failed.append(_reported(cell, fork))
        if longer and status != ELSEWHERE:  # that process will go on with the longer ones
            queue.appendleft(longer)

    folders = begun(cell.folder for cell in grid.cells)
    if runs := read_runs(folders):
        for run in runs:
            if run.folder.name in failed and not final_status(run.folder):
                run.status = "failed"
        tabulate(runs, args.table)
    if missing := [cell.folder.name for cell in grid.cells if cell.folder not in folders]:
        log.info(f"the results lack {len(missing)} cell(s) that have not begun: {listed(missing)}")
    if runs and has_plot:
        draw(runs, args, logdir)
    if failed:
        raise Failure(f"{len(failed)} cell(s) failed: {listed(failed)}. The same command tries them again.")


def _slots(cells: list[Cell]) -> list[Slot]:
    """One for each GPU, or for each cell's share of the cores."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # a fork cannot use CUDA once its parent has
    if torch.cuda.is_initialized():
        raise Refusal("this process has used CUDA, so its forks cannot. Start the sweep from the command line.")
    devices = {cell.args.device or ("cuda" if torch.cuda.device_count() else "cpu") for cell in cells}
    if devices == {"cpu"}:
        return [{}] * max(1, torch.get_num_threads() // max(cell.args.threads for cell in cells))
    if devices != {"cuda"} or not (count := torch.cuda.device_count()):
        return [{}]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else list(map(str, range(count)))
    return [{"CUDA_VISIBLE_DEVICES": name} for name in names[:count]]


def _reported(cell: Cell, fork: Fork) -> str:
    """Show the end of its error, and return its name."""
    lines = [f"{cell.folder.name} ended with exit code {fork.process.exitcode}", *fork.stderr.splitlines()[-20:]]
    log.info("\n  ".join(lines))
    return cell.folder.name


def _check_all(train: ModuleType, cells: list[Cell], slots: list[Slot]) -> tuple[dict[Cell, Plan], list[str]]:
    """A plan for each cell that is to be trained, and the names of those whose check has crashed."""
    for o in (cell.args for cell in cells):  # these imports take seconds, so not every fork should have to
        if family(o) in ("transformers", "pretrained"):
            hub.import_transformers(f"--model={o.model}" if o.base_model is None else "--base_model")
            importlib.import_module("transformers.modeling_utils")
        if o.optim not in (None, "muon", *LAMBS) or o.compile or o.portable or o.gradient_checkpointing:
            importlib.import_module("torch._dynamo")

    plans, failed, refused, warnings = {}, [], defaultdict(list), []
    for fork in side_by_side(deque(cells), functools.partial(check, train), slots):
        said, _, error = f"\n{fork.stderr}".partition("\nerror: ")
        warnings += said.split("\nwarning: ")[1:]
        if fork.process.exitcode == 2:
            refused[error].append(fork.job.folder.name)
        elif isinstance(fork.result, Plan):
            plans[fork.job] = fork.result
        elif not (fork.result or signals.pending()):
            failed.append(_reported(fork.job, fork))
    refuse([f"{listed(sorted(names), most=2)}: {error}" for error, names in refused.items()])
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    return plans, failed


def _chains(cells: list[Cell], plans: dict[Cell, Plan]) -> deque[list[Cell]]:
    """In a chain, each cell waits to branch from the one before. The most work is first, so that none is left over."""

    def shared(cell: Cell) -> object:
        return (all_but_length(cell.identity), plans[cell].warmup) if plans[cell].branch_point else cell.folder

    chains = grouped(sorted(cells, key=lambda cell: plans[cell].branch_point), shared)
    return deque(sorted(chains, key=lambda chain: -plans[chain[-1]].cost))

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
from ..text.sources import listed
from . import compare, grid, plot, table
from .cell import ELSEWHERE, Plan, check, final_status, train_cell
from .forks import Ended, Slot, side_by_side
from .grid import Cell
from .runs import has_results, read_runs


def sweep(train: ModuleType) -> None:
    args = g.args
    logdir = Path(args.logdir or time.strftime(f"out/%Y%m%d-%H%M%S-{os.getpid()}"))
    deadline = None if args.stop_after_minutes is None else time.monotonic() + 60 * args.stop_after_minutes
    if ownership.is_run(logdir) or ownership.part_of_run(logdir):
        raise Refusal(f"{logdir} belongs to a run, and a sweep needs a folder for its own. Give another --logdir.")
    flags, axes = grid.given_to(args, logdir)
    cells = grid.placed(grid.cells_of(flags, axes, args, logdir), logdir)
    has_plot = args.plot_x or args.plot_y or args.plot_file
    slots = _slots(cells)
    sources = {path: path.read_bytes() for path in code.own_files()}

    with grid.noted(logdir, flags, axes):
        for cell in cells:
            table.check(args, cell.args)
            if has_plot:
                plot.check(args, cell.args)
        log.info(f"checking {len(cells)} cells for {logdir}")
        _import_libraries(cells)
        plans, failed = _check_all(train, cells, slots, sources)
    grid.write_record(logdir, flags, axes, cells)
    for folder in {path.parent for path in sources}:  # a cell may import their neighbours while it trains
        for path in folder.glob("*.py"):
            with suppress(OSError):
                sources.setdefault(path.resolve(), path.read_bytes())

    def work(cell: Cell) -> str:
        imports.pinned.update(sources)  # so that an edit during the sweep reaches no cell
        return train_cell(train, cell, plans[cell.name], deadline)

    threads = listed(sorted({f"--threads={cell.args.threads}" for cell in cells}))
    log.info(f"{len(plans)} of them are to be trained, {len(slots)} at a time, with {threads}")
    log.info(f"if the sweep stops, --logdir={logdir} --resume goes on with it")
    queue, longer = _order([cell for cell in cells if cell.name in plans], plans)
    for number, (cell, ended) in enumerate(side_by_side(queue, work, slots), 1):
        status = ended.result or final_status(cell.folder) or ("interrupted" if signals.pending() else "failed")
        log.info(f"{number} of {len(plans)}: {cell.name} {status}")
        if status == "failed":
            failed.append(cell.name)
            _show_error(ended)
        if cell.name in longer and status != ELSEWHERE:  # that process will go on with the longer one
            queue.appendleft(longer[cell.name])

    begun = [cell for cell in cells if has_results(cell.folder)]
    runs = read_runs([cell.folder for cell in begun])
    runs = [run._replace(has_failed=run.folder.name in failed and not final_status(run.folder)) for run in runs]
    if runs:
        compare.report(runs, args.table)
    if missing := [cell.name for cell in cells if cell not in begun]:
        log.info(f"the results lack {len(missing)} cell(s) that have not begun: {listed(missing)}")
    if runs and has_plot:
        plot.draw(runs, args, logdir)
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


def _import_libraries(cells: list[Cell]) -> None:
    """Those that take seconds, so that not every fork has to."""
    for o in (cell.args for cell in cells):
        if family(o) in ("transformers", "pretrained"):
            hub.import_transformers(f"--model={o.model}" if o.base_model is None else "--base_model")
            importlib.import_module("transformers.modeling_utils")
        if o.optim not in (None, "muon", *LAMBS) or o.compile or o.portable or o.gradient_checkpointing:
            importlib.import_module("torch._dynamo")


def _show_error(ended: Ended) -> None:
    log.info("\n".join(f"  {line}" for line in [*ended.stderr.splitlines()[-20:], f"exit code {ended.code}"]))


def _check_all(
    train: ModuleType, cells: list[Cell], slots: list[Slot], sources: dict[Path, bytes]
) -> tuple[dict[str, Plan], list[str]]:
    """A plan for each cell that is to be trained, and the cells whose check has crashed.

    Refuses the sweep if any is refused. Adds the user's files to `sources`.
    """
    plans, failed, refused, warnings = {}, [], defaultdict(list), dict[str, None]()
    for cell, ended in side_by_side(deque(cells), functools.partial(check, train), slots):
        said, _, error = f"\n{ended.stderr}".partition("\nerror: ")
        warnings |= dict.fromkeys(said.split("\nwarning: ")[1:])
        if ended.code == 2:
            refused[error].append(cell.name)
        elif ended.result:
            plan, files = ended.result
            if not final_status(cell.folder):
                plans[cell.name] = Plan(*plan)
            for path, text in files.items():
                sources.setdefault(Path(path), text.encode("latin-1"))
        elif not signals.pending():
            failed.append(cell.name)
            log.info(f"{cell.name} failed in its check")
            _show_error(ended)
    refuse([f"{listed(sorted(names), most=2)}: {error}" for error, names in refused.items()])
    for warning in warnings:
        log.warning(warning)
    return plans, failed


def _order(cells: list[Cell], plans: dict[str, Plan]) -> tuple[deque[Cell], dict[str, Cell]]:
    """The cells that can start, and for a cell's name, the longer one that waits for it.

    The most work comes first, so that no core is left with it at the end.
    """
    chains = defaultdict(list)
    for cell in sorted(cells, key=lambda cell: plans[cell.name].branch_point):
        plan = plans[cell.name]
        chain = (grid.all_but_length(cell.identity), plan.warmup) if plan.branch_point else cell.name
        chains[chain].append(cell)
    by_cost = sorted(chains.values(), key=lambda chain: -plans[chain[-1].name].cost)
    longer = {cell.name: after for chain in by_cost for cell, after in zip(chain, chain[1:], strict=False)}
    return deque(chain[0] for chain in by_cost), longer

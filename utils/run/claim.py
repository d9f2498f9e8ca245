"""Claiming a run's folder: making and locking it, and refusing one that is in use. ownership.py says what may go."""

import os
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from .. import g, lock, ownership
from ..config.code import is_code
from ..config.flags import DATA, LAYOUT, SHAPE
from ..config.options import OF_PARENT, data_paths, only_uses_model
from ..errors import Refusal
from ..files import write_text
from ..ownership import RECORD, RUN_MARK
from ..text import sources
from . import checkpoint, record

LOCK = ".lock"
held: set[Path] = set()  # the folders that this process has locked


def _check_harms_nothing(folder: Path, o: Namespace) -> None:
    """Refuse an existing folder in which a run would harm another run, a file of the user's, or its own data."""
    if part := ownership.part_of_run(folder):
        raise Refusal(f"{folder} would lie in {part}, which belongs to the run there. Give another --logdir.")
    taken = [path.name for path in ownership.reserved_in(folder)]
    if taken and not ownership.is_run(folder):
        raise Refusal(f"a run would overwrite {', '.join(taken[:5])} in {folder}. Give another --logdir.")
    scratch = folder / ownership.SCRATCH
    if os.path.lexists(scratch) and ownership.has_users_files(scratch):
        raise Refusal(f"{scratch} is where a run keeps unfinished files, and it holds others. Move it away.")
    if ownership.is_marked(folder) or all(path.name.startswith(".") for path in folder.iterdir()):
        return
    for flag, path in data_paths(o):
        if sources.mark_would_hide(path, folder):  # --data leaves out the run folders inside it
            raise Refusal(f"{folder} holds a part of {flag}, which a run there would hide. Give another --logdir.")


def _has_files_of_run(folder: Path) -> bool:
    """The options alone do not count: a launch that is killed during its set-up leaves those."""
    return any(path.name not in (RECORD, "config.yaml") for path in ownership.reserved_in(folder))


def _check_unused(folder: Path, resume: bool) -> None:
    mark = folder / RUN_MARK
    if not resume and _has_files_of_run(folder):
        raise Refusal(f"{folder} already holds a run. Add --resume to go on with it, or give another --logdir.")
    had_checkpoint = mark.exists() and mark.stat().st_size > 0  # the first save writes into the mark
    if had_checkpoint and not checkpoint.in_folder(folder):
        raise Refusal(f"the checkpoints of {folder} are gone. Restore one, or start in another --logdir.")


def _check_says_what_to_start(folder: Path, args: Namespace) -> None:
    """--resume starts a run where there is none. A mistyped --logdir must not start one with the defaults."""
    # What a resume alone has no need of. A user's code is named again at every launch.
    of_a_start = {"config", "init_from", "base_model", *OF_PARENT, *DATA, *SHAPE, *LAYOUT} - {"model"}
    given = [name for name, value in vars(args).items() if value is not None and not is_code(value)]
    if not ownership.reserved_in(folder) and of_a_start.isdisjoint(given):
        raise Refusal(f"{folder} holds no run to resume. Check --logdir. To start one, give its --data or --config.")


def _check_suits_options(folder: Path) -> None:
    """Refuse a used folder where "add --resume" would be bad advice, or would ignore the named checkpoint."""
    args = g.args
    is_evaluation = record.read_summary(folder).get("status") == "evaluated" and not checkpoint.in_folder(folder)
    if only_uses_model(args):
        replaces_evaluation = is_evaluation and args.resume
        if ownership.is_run(folder) and not replaces_evaluation:
            raise Refusal(f"{folder} already holds a run or an evaluation. Give another --logdir.")
        return
    if is_evaluation:
        raise Refusal(f"{folder} holds an evaluation. Give another --logdir to train in.")

    flag = "load_state_fn" if args.load_state_fn else "init_from"
    if named := getattr(args, flag):
        if _is_older_checkpoint(Path(os.path.expanduser(named)), folder):
            raise Refusal(
                f"starting from {named} in {folder} would write over the run's later steps. "
                f"Give another --logdir, and --config={folder / 'config.yaml'} for the run's options."
            )
        if _has_files_of_run(folder) and not args.resume:
            raise Refusal(f"{folder} already holds a run, and --{flag} starts another. Give another --logdir.")


def _is_older_checkpoint(path: Path, folder: Path) -> bool:
    """Whether it is, or was, one of the folder's checkpoints but the newest. --resume would pass over it."""
    entry = ownership.part_of_run(path)
    checkpoints = list(checkpoint.in_folder(folder).values())
    if not (entry and checkpoints):
        return False
    if not entry.name.startswith("checkpoint-") or entry.parent != folder.resolve():
        return False
    launches = record.read(folder)
    began_with_it = bool(launches) and launches[0]["options"].get("init_from") == os.path.abspath(path)
    return entry.name != checkpoints[-1].name and not began_with_it


@contextmanager
def claimed(must_be_unused: bool = False) -> Iterator[Path]:
    """Set g.logdir, and lock it. The lock dies with its process. A run that is refused leaves nothing."""
    with ExitStack() as stack:
        g.logdir = Path(g.workers.on_main(lambda: str(stack.enter_context(_claim(must_be_unused)))))
        yield g.logdir


@contextmanager
def _claim(must_be_unused: bool) -> Iterator[Path]:
    named = Path(os.path.expanduser(g.args.logdir)) if g.args.logdir else g.logdir
    if named and named.resolve() in held:
        yield named
        return
    with _locked(named) as folder:
        _check_harms_nothing(folder, g.args)  # for --eval, these have the data that it inherits
        trains = not only_uses_model(g.args)
        if must_be_unused or (g.args.resume and trains):
            _check_suits_options(folder)
            _check_unused(folder, g.args.resume)
        if g.args.resume and trains:
            _check_says_what_to_start(folder, g.args)
        is_new_run = trains and not _has_files_of_run(folder)
        with _options_noted(folder) if is_new_run else nullcontext():
            yield folder


@contextmanager
def _locked(folder: Path | None) -> Iterator[Path]:
    """Make and lock the folder, or a new one in out/. If no run has marked it by the end, remove what was made."""
    with ExitStack() as stack:
        try:
            needed = [lock.lease_of(folder / LOCK), folder / LOCK, folder, *folder.parents] if folder else [Path("out")]
            made = [path for path in needed if not path.exists()]  # innermost first
            if folder is None:
                folder = ownership.new_folder(Path("out"), time.strftime("%Y%m%d-%H%M%S"))
                made = [lock.lease_of(folder / LOCK), folder / LOCK, folder, *made]
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.held(folder / LOCK))
        except lock.Busy:
            raise lock.Busy(f"another run is live in {folder}. Stop it first, or give another --logdir.") from None
        except OSError as error:
            raise Refusal(f"the run's folder cannot be made: {error}. Give another --logdir.") from None
        held.add(folder.resolve())
        stack.callback(held.discard, folder.resolve())
        try:
            yield folder
        finally:
            if not ownership.is_marked(folder):
                ownership.take_back(made)


@contextmanager
def _options_noted(folder: Path) -> Iterator[None]:
    """Write the options at once, so that --resume knows the run however early it dies. A refusal undoes that."""
    new = [path for path in (folder / RECORD, folder / RUN_MARK) if not path.exists()]
    replaced = None if folder / RECORD in new else (folder / RECORD).read_text(encoding="utf-8")
    try:
        try:
            (folder / RUN_MARK).touch()
            record.write_pending(folder, g.args)
        except OSError as error:
            raise Refusal(f"{folder} cannot be written: {error.strerror}. Give another --logdir.") from None
        yield
    except Refusal:
        if not _has_files_of_run(folder):
            ownership.take_back(new)
            if replaced is not None:
                write_text(folder / RECORD, replaced)
        raise

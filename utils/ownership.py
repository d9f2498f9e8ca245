"""What samebits may replace or remove. Whatever else it finds is the user's, and stays as it is.

A run starts only in a folder that has no entry with a RESERVED name or a checkpoint's, and marks that folder. From
then on, entries with those names are the run's.
Code elsewhere removes nothing but the temporary files that it has made itself.
"""

import itertools
import os
import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .files import sync

RUN_MARK = ".samebits"  # this file marks a folder as a run, an export or a cache. --data leaves those out.
SCRATCH = ".saving"  # a folder's name while it is being written, or deleted
START = "start-state.pt"  # the state before a run's first step, if its options alone cannot rebuild that
RECORD = "launches.jsonl"
SWEEP = ".sweep.json"  # the record of a sweep, whose runs are the folders beside it
NEXT_STEP = "next-step.json"  # in a checkpoint's folder
DESCRIPTIONS = "config.yaml", RECORD, "metrics.jsonl", "summary.json", "environment.json"
RESERVED = *DESCRIPTIONS, "evaluations.jsonl", "lr_range_test.json", "code", "code-edits", "runs", START, SCRATCH

CHECKPOINT = re.compile(r"checkpoint-[0-9]+")
_DAMAGED = re.compile(r"(damaged|earlier)-checkpoint-[0-9]+-[0-9]+")
_PARTIAL = re.compile(r"\.(?P<name>.+)\.[0-9]+\.partial")
_IN_CHECKPOINT = "state.pt", "adapter", "relora", NEXT_STEP

# A user may well have a train.log or a plot.png, so these names are not reserved. A file of ours is recognised by
# its content instead. File name -> a pattern in the first 64 kB.
SIGNATURE = "written by samebits"
_SIGNED = {
    re.compile(r"train(-[0-9]+)?\.log"): rb"(?m)^\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (derived|tokenizer): |\A\Z",
    re.compile(r"(trace|inspect)(-[0-9]+)?\.json|plot(-[0-9]+)?\.png"): SIGNATURE.encode(),
    re.compile(r"tasks(-[0-9]+)?\.json"): rb'\A\{\n "[^\n]*": \{\n  "sample_len": ',
}


def is_marked(folder: Path) -> bool:
    """Whether it is a run's, an export's or a cache's."""
    return (folder / RUN_MARK).exists()


def is_run(folder: Path) -> bool:
    """A checkpoint is enough, because a copy of a run may have lost its hidden files."""
    if any(folder.glob("checkpoint-[0-9]*/state.pt")):
        return True
    return is_marked(folder) and ((folder / RECORD).exists() or is_our_config(folder / "config.yaml"))


def is_our_config(path: Path) -> bool:
    return path.is_file() and b"\n# Derived:\n" in path.read_bytes()


def has_reserved_name(path: Path) -> bool:
    return path.name in RESERVED or bool(CHECKPOINT.fullmatch(path.name))


def descriptions(folder: Path) -> list[Path]:
    return [folder / name for name in DESCRIPTIONS]


def reserved_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if has_reserved_name(path))


def _is_signed(path: Path) -> bool:
    for name, signature in _SIGNED.items():
        if name.fullmatch(path.name) and path.is_file() and not path.is_symlink():
            with suppress(OSError), open(path, "rb") as file:
                return bool(re.search(signature, file.read(2**16)))
    return False


def written_by_run(path: Path) -> bool:
    """Whether this entry of a folder is one that a run there has made."""
    has_our_name = has_reserved_name(path) or _DAMAGED.fullmatch(path.name) or _is_signed(path)
    return bool(has_our_name) and is_run(path.parent)


def part_of_run(path: Path) -> Path | None:
    """The entry of a run's folder that `path` is, or lies in."""
    path = Path(os.path.realpath(path))
    return next(filter(written_by_run, (path, *path.parents)), None)


def _numbered(path: Path) -> Iterable[Path]:
    """train.log, train-2.log, train-3.log and so on."""
    yield path
    for n in itertools.count(2):
        yield path.with_name(f"{path.stem}-{n}{path.suffix}")


def place_for(path: Path) -> Path:
    """Where train.log, plot.png or the like goes: `path`, or train-2.log and so on if the user has such a file."""
    return next(place for place in _numbered(path) if not os.path.lexists(place) or _is_signed(place))


def new_folder(parent: Path, name: str) -> Path:
    """Make `name`, or else `name-2` and so on. mkdir is atomic, so simultaneous calls get different folders."""
    parent.mkdir(exist_ok=True)
    for folder in _numbered(parent / name):
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def _is_partial_of(path: Path, names: Iterable[str]) -> bool:
    match = _PARTIAL.fullmatch(path.name)
    return bool(match and match["name"] in names)


def has_users_files(folder: Path) -> bool:
    """Whether a checkpoint's folder, or the scratch folder, holds anything that the run has not written."""
    if folder.is_symlink() or not folder.is_dir():
        return True
    ours = (*_IN_CHECKPOINT, "code") if folder.name == SCRATCH else _IN_CHECKPOINT
    return not all(path.name in ours or _is_partial_of(path, ours) for path in folder.iterdir())


def clear_scratch(folder: Path) -> None:
    scratch = folder / SCRATCH
    if scratch.exists() and not has_users_files(scratch):
        shutil.rmtree(scratch, ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    """Remove what a killed launch was writing."""
    clear_scratch(folder)
    for path in folder.glob(".*.partial"):
        if path.is_file() and _is_partial_of(path, (*RESERVED, RUN_MARK, "trace.json")):
            path.unlink()


def remove_unfinished_exports(target: Path) -> None:
    for path in target.parent.glob(".*.partial"):
        if _is_partial_of(path, [target.name]) and is_marked(path):
            shutil.rmtree(path, ignore_errors=True)


def remove(folder: Path, name: str) -> None:
    """Remove one of the files that describe a run."""
    assert name in DESCRIPTIONS and is_marked(folder)
    (folder / name).unlink(missing_ok=True)


def remove_next_step(folder: Path, step: int) -> None:
    (folder / f"checkpoint-{step}" / NEXT_STEP).unlink(missing_ok=True)


def take_back(made: list[Path]) -> None:
    """Remove the files and folders that a refused launch has just made. A folder stays unless it is empty."""
    for path in made:
        with suppress(OSError):
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()


def install_checkpoint(checkpoint: Path) -> None:
    """Give the scratch folder this name. It exists already if the step was saved before it was evaluated."""
    scratch = checkpoint.with_name(SCRATCH)
    if checkpoint.exists():
        for part in scratch.iterdir():
            shutil.rmtree(checkpoint / part.name, ignore_errors=True)  # for a folder. A file is replaced atomically.
            part.replace(checkpoint / part.name)
        sync(checkpoint)
    else:
        scratch.rename(checkpoint)
    sync(checkpoint.parent)


def install_code(folder: Path) -> None:
    """Move code/ out of the scratch folder, into its place."""
    if (folder / "code").exists():
        set_aside(folder, move=[folder / "code"])
    (folder / SCRATCH / "code").rename(folder / "code")
    clear_scratch(folder)


def remove_checkpoint(checkpoint: Path) -> bool:
    """Remove it, unless the user has put something into it. Returns whether it is gone."""
    saved_at = (checkpoint / "state.pt").stat().st_mtime_ns  # adapter/ and relora/ are written before it
    was_added_to = any(path.lstat().st_mtime_ns > saved_at for path in checkpoint.glob("*/*"))
    if was_added_to or has_users_files(checkpoint):
        return False
    clear_scratch(checkpoint.parent)
    checkpoint.rename(checkpoint.with_name(SCRATCH))  # first, so that a kill leaves no half of a checkpoint
    clear_scratch(checkpoint.parent)
    return True


def set_aside_damaged(checkpoint: Path) -> None:
    checkpoint.rename(checkpoint.with_name(f"damaged-{checkpoint.name}-{time.time_ns()}"))


def set_aside(folder: Path, move: Iterable[Path] = (), copy: Iterable[Path] = ()) -> Path:
    """Keep entries of a run's folder in a new subfolder, where no resume looks for them."""
    aside = new_folder(folder, time.strftime("earlier-%Y%m%d-%H%M%S"))
    (aside / RUN_MARK).touch()
    for path in copy:
        if path.is_file():
            shutil.copyfile(path, aside / path.name)
            sync(aside / path.name)
    for path in move:
        path.rename(aside / path.name)
    sync(aside)
    return aside

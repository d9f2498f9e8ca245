"""The files that a path or a glob covers, in their order."""

import glob
import itertools
import os
import re
import sysconfig
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal, log
from ..ownership import is_marked, written_by_run

# Where a --dataset keeps its files inside --data.
LAYOUTS = {
    "wiki": {"train": "*/wiki_*"},
    "git": {"train": "git_*.txt"},
    "lm1b": {
        "train": "training-monolingual.tokenized.shuffled/news.en-*",
        "valid": "heldout-monolingual.tokenized.shuffled/news.en.heldout-00001-*",
        "test": "heldout-monolingual.tokenized.shuffled/news.en.heldout-00000-*",
    },
}
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))  # the text of a run without --data
ORDER: tuple[str, ...] = "train", "valid", "test"
RAW_DATASETS = "enwik8", "text8"  # their bytes are never decoded
BROKEN = "broken link(s) or special file(s)"  # a reason to skip a file


class Source(NamedTuple):
    path: Path
    name: str  # relative to --data, so that it survives a move
    chosen: bool  # the user has named this very file, so it is never skipped


class Skipped(defaultdict[str, list[Path]]):
    """reason -> the files and folders that are not read for that reason."""

    def __init__(self) -> None:
        super().__init__(list)

    def report(self) -> None:
        for reason, paths in self.items():
            if paths:
                log.info(f"skipped {len(paths):,} {reason}: {listed([str(path) for path in paths])}")


def listed(names: list[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def natural(path: Path) -> list[tuple[list[int | str], str]]:
    """A sort key that puts 2 before 10."""
    key = []
    for name in path.parts:
        texts_and_numbers = re.split(r"([0-9]+)", name)
        key.append(([int(piece) if i % 2 else piece.lower() for i, piece in enumerate(texts_and_numbers)], name))
    return key


def _usable(entries: Iterable[Path], skipped: Skipped) -> list[Path]:
    kept = []
    for entry in sorted(entries, key=natural):
        if entry.name.startswith("."):
            skipped["hidden file(s) or folder(s)"].append(entry)
        elif _is_ours(entry):
            skipped["file(s) or folder(s) of a run or cache"].append(entry)
        elif entry.is_dir() or entry.is_file():
            kept.append(entry)
        else:
            skipped[BROKEN].append(entry)
    return kept


def _is_ours(entry: Path) -> bool:
    return (entry.is_dir() and is_marked(entry)) or (written_by_run(entry) and is_marked(entry.parent))


def _walk(entries: list[Path], skipped: Skipped, seen: set[Path]) -> list[Path]:
    """The files in and below the entries. A folder that links reach twice is read once."""
    files = []
    for entry in entries:
        if not entry.is_dir():
            files.append(entry)
        elif entry.resolve() not in seen:
            seen.add(entry.resolve())
            files += _walk(_usable(entry.iterdir(), skipped), skipped, seen)
    return files


def _top(data: str) -> Path:
    """The folder that the user has named, or the part of a glob before its first wildcard."""
    if os.path.exists(data):
        return Path(data)
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(data).parts))


def _folders_between(top: Path, path: Path) -> list[Path]:
    return [folder for folder in path.parents if top in folder.parents]


def locate(data: str, flag: str, skipped: Skipped) -> tuple[Path, list[Path]]:
    """A path or a glob -> the folder that names are relative to, and the top-level entries."""
    path = Path(data)
    if not path.exists() and os.path.isfile(f"{data}.idx") and os.path.isfile(f"{data}.bin"):  # as Megatron names it
        path = Path(f"{data}.bin")
    if path.is_file():
        return path.parent, [path]
    if path.is_dir():
        return path, _usable(path.iterdir(), skipped)
    if path.exists():
        raise Refusal(f"{flag}={data} is not a regular file, and must be read more than once. Save it to a file.")
    matches = {Path(match) for match in glob.glob(data, recursive=True)}
    if not matches:
        raise Refusal(f"{flag}={data} does not exist, and matches nothing as a glob. Check the path.")
    top = _top(data)  # a wildcard must not lead into a run's folder, but the user may name one
    matches = {match for match in matches if not any(map(_is_ours, _folders_between(top, match)))}
    matches = {match for match in matches if matches.isdisjoint(match.parents)}  # a folder brings its files
    root = Path(os.path.commonpath([match.parent for match in matches])) if matches else Path()
    return root, _usable(matches, skipped)


def sources_in(root: Path, entries: list[Path], chosen: bool, skipped: Skipped) -> list[Source]:
    """The files in and below the entries. One is `chosen` only if it is the sole entry itself."""
    files = _walk(entries, skipped, {root.resolve()})
    return [Source(path, path.relative_to(root).as_posix(), chosen and entries == [path]) for path in files]


def covered(data: str | None, flag: str, skipped: Skipped) -> list[Source]:
    """The files of a path or a glob, whatever they hold."""
    if data:
        return sources_in(*locate(data, flag, skipped), os.path.isfile(data), skipped)
    log.info(f"no --data: using the source of Python's standard library, {STANDARD_LIBRARY}{os.sep}*.py")
    return [Source(path, path.name, False) for path in sorted(STANDARD_LIBRARY.glob("*.py"), key=natural)]


def _entries(data: str) -> list[Path]:
    try:
        return locate(data, "--data", Skipped())[1]
    except (Refusal, OSError):  # loading the data says what is wrong with it
        return []


def all_files(data: str) -> list[Path]:
    return _walk(_entries(data), Skipped(), set())


def mark_would_hide(data: str, folder: Path) -> bool:
    """Whether making this folder a run's would hide some of the data. Reading skips the folders of runs."""
    top, entries = _top(data), _entries(data)
    on_the_way = {above for file in all_files(data) for above in _folders_between(top, file)}
    if top in entries and top.is_dir():  # as texts/** matches texts
        on_the_way.add(top)
    return any(above.samefile(folder) for above in on_the_way)

"""Which files --data means, in which order, and which split each belongs to."""

import glob
import itertools
import logging
import os
import re
import sysconfig
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal
from ..ownership import RUN_MARK, is_marked, written_by_run

log = logging.getLogger("samebits")

SPLITS = {"train": "train", "training": "train", "test": "test"} | dict.fromkeys(
    ("valid", "validation", "val", "dev"), "valid"
)
SPLIT_NAME = re.compile(
    rf"(?P<prefix>.*[._-])?(?P<split>{'|'.join(SPLITS)})(?:[._-]?\d+(?:-of-\d+.*?)?)?"
    r"(?P<suffix>(?:\.(?:txt|text|tokens|raw|jsonl|ndjson|json|parquet|npy))*)(?:\.(?:gz|bz2|xz))?",
    re.IGNORECASE,
)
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
ORDER: tuple[str, ...] = "train", "valid", "test"
RAW_DATASETS = "enwik8", "text8"
BROKEN = "broken link(s) or special file(s)"
REPLACED = "validation file(s) that --valid_data replaces"
PASSED_OVER = "file(s) or folder(s) passed over, beside files named as splits"


class Source(NamedTuple):
    path: Path
    name: str  # relative to --data, so that it survives a move
    chosen: bool  # named by the user or by its split, and so never skipped as binary


class Skipped(Counter[str]):
    """How many entries are not read, and which, by the reason."""

    def __init__(self) -> None:
        super().__init__()
        self.paths: dict[str, list[Path]] = {}

    def add(self, reason: str, path: Path) -> None:
        self[reason] += 1
        self.paths.setdefault(reason, []).append(path)

    def report(self) -> None:
        for reason, paths in self.paths.items():
            if paths:
                log.info(f"skipped {len(paths):,} {reason}: {listed([str(path) for path in paths])}")


def listed(names: list[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def natural(path: Path) -> list[tuple[list[int | str], str]]:
    """A sort key that puts 2 before 10."""

    def pieces(name: str) -> list[int | str]:
        texts_and_numbers = re.split(r"([0-9]+)", name)
        return [int(piece) if i % 2 else piece.lower() for i, piece in enumerate(texts_and_numbers)]

    return [(pieces(name), name) for name in path.parts]


def _why_unusable(entry: Path) -> str | None:
    if entry.name.startswith("."):
        return "hidden file(s) or folder(s)"
    if entry.is_dir() and (entry / RUN_MARK).exists():
        return "run or cache folder(s)"
    if written_by_run(entry) and is_marked(entry.parent):
        return "file(s) or folder(s) of a run"
    return None if entry.is_dir() or entry.is_file() else BROKEN


def usable(entries: list[Path], skipped: Counter[str]) -> list[Path]:
    kept = []
    for entry in sorted(entries, key=natural):
        reason = _why_unusable(entry)
        if reason is None:
            kept.append(entry)
        elif isinstance(skipped, Skipped):
            skipped.add(reason, entry)
        else:
            skipped[reason] += 1
    return kept


def walk(entries: list[Path], skipped: Counter[str], seen: set[Path]) -> list[Path]:
    """The files in and below the entries. A folder that links reach twice is read once."""
    files = []
    for entry in entries:
        if not entry.is_dir():
            files.append(entry)
        elif entry.resolve() not in seen:
            seen.add(entry.resolve())
            files += walk(usable(list(entry.iterdir()), skipped), skipped, seen)
    return files


def by_name(entries: list[Path], raw: bool) -> dict[str, list[Path]]:
    """The entries that are named as splits, or nothing if they do not look like a set of splits."""
    families: dict[tuple[str, str], dict[str, list[Path]]] = {}  # ("wiki.", ".tokens") -> split -> entries
    for entry in entries:
        if match := SPLIT_NAME.fullmatch(entry.name):
            kind = match["suffix"].lower() if match["suffix"].lower() in (".npy", ".txt.raw") else ""
            family = families.setdefault(((match["prefix"] or "").lower(), kind), {})
            family.setdefault(SPLITS[match["split"].lower()], []).append(entry)

    def convincing(prefix: str, family: dict[str, list[Path]]) -> bool:
        # On its own, night_train.txt is a story, and test/ is a part of a source tree.
        is_set = "train" in family and len(family) > 1
        are_files = all(entry.is_file() for split in family.values() for entry in split)
        return is_set or (are_files and prefix[-1:] in ("", "."))

    def rank(key: tuple[str, str]) -> tuple[bool, bool, bool, int]:  # ids first; ptb.train before ptb.char.train
        return "train" not in families[key], key[1] != ".npy", (key[1] == ".txt.raw") != raw, len(key[0])

    keys = [key for key in families if convincing(key[0], families[key])]
    return families[min(keys, key=rank)] if keys else {}


def _top(data: str) -> Path:
    """The folder that the user has named, or the part of a glob before its first wildcard. It may be a run's."""
    if os.path.exists(data):
        return Path(data)
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(data).parts))


def _folders_between(top: Path, path: Path) -> list[Path]:
    return [folder for folder in path.parents if top in folder.parents]


def _is_ours(folder: Path) -> bool:
    return is_marked(folder) or (is_marked(folder.parent) and written_by_run(folder))


def locate(data: str, flag: str, skipped: Counter[str]) -> tuple[Path, list[Path]]:
    """A path or a glob -> the folder that names are relative to, and the top-level entries."""
    path = Path(data)
    if path.is_file():
        return path.parent, [path]
    if not path.exists() and os.path.isfile(f"{data}.idx") and os.path.isfile(f"{data}.bin"):  # as Megatron names it
        return path.parent, [Path(f"{data}.bin")]
    if path.is_dir():
        return path, usable(list(path.iterdir()), skipped)
    if path.exists():
        raise Refusal(f"{flag}={data} is not a regular file, and must be read more than once. Save it to a file.")
    matches = {Path(match) for match in glob.glob(data, recursive=True)}
    if not matches:
        raise Refusal(f"{flag}={data} does not exist, and matches nothing as a glob. Check the path.")
    top = _top(data)
    matches = {match for match in matches if not any(map(_is_ours, _folders_between(top, match)))}
    matches = {match for match in matches if matches.isdisjoint(match.parents)}  # a folder brings its files
    return Path(os.path.commonpath([match.parent for match in matches] or [Path()])), usable(list(matches), skipped)


def _entries(data: str) -> list[Path]:
    try:
        return locate(data, "--data", Counter())[1]
    except (Refusal, OSError):  # loading the data says what is wrong with it
        return []


def all_files(data: str) -> list[Path]:
    """All that a path or a glob covers, read or not."""
    return walk(_entries(data), Counter(), set())


def mark_would_hide(data: str, folder: Path) -> bool:
    """Whether some of the files would be left out if this folder were a run's."""
    top, entries = _top(data), _entries(data)
    on_the_way = {above for file in walk(entries, Counter(), set()) for above in _folders_between(top, file)}
    if top in entries and top.is_dir():  # as texts/** matches texts
        on_the_way.add(top)
    return any(above.samefile(folder) for above in on_the_way)


def find_sources(
    data: str | None, valid_data: str | None, dataset: str | None, skipped: Skipped | None = None
) -> dict[str, list[Source]]:
    """split -> files, by the names at the top. A corpus without splits has "train" only.

    What is left out goes to `skipped`, or to the log. Both versions of the reader begin here.
    """
    if skipped is None:
        skipped = Skipped()
        found = find_sources(data, valid_data, dataset, skipped)
        skipped.report()
        return found
    if data is None:
        root = Path(sysconfig.get_path("stdlib"))
        log.info(f"no --data: using the source of Python's standard library, {root}{os.sep}*.py")
        return {"train": [Source(path, path.name, False) for path in sorted(root.glob("*.py"), key=natural)]}

    root, entries = locate(data, "--data", skipped)
    layout = {
        split: sorted(root.glob(pattern), key=natural) for split, pattern in LAYOUTS.get(dataset or "", {}).items()
    }
    if Path(data).is_dir() and layout.get("train"):
        splits = {split: paths for split, paths in layout.items() if paths}
    elif Path(data).is_dir() and dataset == "git":
        raise Refusal(f"--dataset=git reads git_*.txt, and {data} has none. Leave out --dataset to read every file.")
    elif dataset in RAW_DATASETS and root / dataset in entries:
        splits = {"train": [root / dataset]}
    else:
        splits = {} if Path(data).is_file() else by_name(entries, raw=dataset in RAW_DATASETS)
        named = {entry for paths in splits.values() for entry in paths}
        others = [entry for entry in entries if entry not in named]
        if "train" in splits:
            for entry in others:
                skipped.add(PASSED_OVER, entry)
        else:
            splits["train"] = others

    def sources(root: Path, entries: list[Path], chosen: bool) -> list[Source]:
        files = walk(entries, skipped, {root.resolve()})
        return [Source(path, path.relative_to(root).as_posix(), chosen and [path] == entries) for path in files]

    chosen = len(splits) > 1 or Path(data).is_file() or dataset in RAW_DATASETS
    found = {split: sources(root, splits[split], chosen) for split in ORDER if split in splits}
    if valid_data:
        own = found.get("valid", [])
        found["valid"] = sources(*locate(valid_data, "--valid_data", skipped), Path(valid_data).is_file())
        held = {source.path.resolve() for source in found["valid"]}
        found["train"] = [source for source in found["train"] if source.path.resolve() not in held]
        for source in own:
            if source.path.resolve() not in held:
                skipped.add(REPLACED, source.path)
    return found

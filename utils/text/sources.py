"""Which files --data means, in which order, and which split each belongs to."""

import glob
import itertools
import os
import re
import sysconfig
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal, log
from ..ownership import RUN_MARK, is_marked, written_by_run

SPLITS = {  # a word in a file's name -> its split
    "train": "train",
    "training": "train",
    "test": "test",
    "valid": "valid",
    "validation": "valid",
    "val": "valid",
    "dev": "valid",
}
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
STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))  # the text of a run without --data
ORDER: tuple[str, ...] = "train", "valid", "test"
RAW_DATASETS = "enwik8", "text8"  # their bytes are never decoded

# Reasons to skip a file, as the log gives them.
BROKEN = "broken link(s) or special file(s)"
REPLACED = "validation file(s) that --valid_data replaces"
PASSED_OVER = "file(s) or folder(s) passed over, beside files named as splits"


class Source(NamedTuple):
    path: Path
    name: str  # relative to --data, so that it survives a move
    chosen: bool  # the user has named it, or it is all of a split. If it cannot be read, it is refused and not skipped.

    @property
    def root(self) -> Path:
        """The folder that the name is relative to."""
        return self.path.parents[self.name.count("/")]


class Skipped(defaultdict[str, list[Path]]):
    """reason -> the files and folders that are not read for that reason."""

    def __init__(self) -> None:
        super().__init__(list)

    def report(self) -> None:
        for reason, paths in self.items():
            if paths:
                log.info(f"skipped {len(paths):,} {reason}: {listed([str(path) for path in paths])}")


def flattened(splits: dict[str, list[Source]]) -> list[Source]:
    return [source for files in splits.values() for source in files]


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


def usable(entries: list[Path], skipped: Skipped) -> list[Path]:
    kept = []
    for entry in sorted(entries, key=natural):
        if reason := _why_unusable(entry):
            skipped[reason].append(entry)
        else:
            kept.append(entry)
    return kept


def walk(entries: list[Path], skipped: Skipped, seen: set[Path]) -> list[Path]:
    """The files in and below the entries. A folder that links reach twice is read once."""
    files = []
    for entry in entries:
        if not entry.is_dir():
            files.append(entry)
        elif entry.resolve() not in seen:
            seen.add(entry.resolve())
            files += walk(usable(list(entry.iterdir()), skipped), skipped, seen)
    return files


def files_in(entries: list[Path]) -> list[Path]:
    """As walk(), for callers that do not report what is skipped."""
    return walk(entries, Skipped(), set())


def by_name(entries: list[Path], raw: bool) -> dict[str, list[Path]]:
    """The entries that are named as splits, or nothing if they do not look like a set of splits."""
    families: dict[tuple[str, str], dict[str, list[Path]]] = {}  # (prefix, kind) -> split -> entries
    for entry in entries:
        if match := SPLIT_NAME.fullmatch(entry.name):
            prefix, ending = (match["prefix"] or "").lower(), match["suffix"].lower()
            kind = ending if ending in (".npy", ".txt.raw") else ""  # these two are other encodings of the same text
            family = families.setdefault((prefix, kind), {})
            family.setdefault(SPLITS[match["split"].lower()], []).append(entry)

    def convincing(prefix: str, family: dict[str, list[Path]]) -> bool:
        # On its own, night_train.txt is a story, and test/ is a part of a source tree.
        is_set = "train" in family and len(family) > 1
        are_files = all(entry.is_file() for split in family.values() for entry in split)
        return is_set or (are_files and prefix[-1:] in ("", "."))

    def rank(key: tuple[str, str]) -> tuple[bool, bool, bool, int]:
        """The lowest is read: token ids before text, and ptb.train before ptb.char.train."""
        prefix, kind = key
        lacks_train = "train" not in families[key]
        is_text = kind != ".npy"
        suits_dataset = (kind == ".txt.raw") == raw
        return lacks_train, is_text, not suits_dataset, len(prefix)

    keys = [key for key in families if convincing(key[0], families[key])]
    return families[min(keys, key=rank)] if keys else {}


def _top(data: str) -> Path:
    """The folder that the user has named, or the part of a glob before its first wildcard."""
    if os.path.exists(data):
        return Path(data)
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(data).parts))


def _folders_between(top: Path, path: Path) -> list[Path]:
    return [folder for folder in path.parents if top in folder.parents]


def _is_of_a_run(folder: Path) -> bool:
    return is_marked(folder) or (is_marked(folder.parent) and written_by_run(folder))


def locate(data: str, flag: str, skipped: Skipped) -> tuple[Path, list[Path]]:
    """A path or a glob -> the folder that names are relative to, and the top-level entries."""
    path = Path(data)
    if path.is_file():
        return path.parent, [path]
    is_megatron_prefix = os.path.isfile(f"{data}.idx") and os.path.isfile(f"{data}.bin")
    if is_megatron_prefix and not path.exists():
        return path.parent, [Path(f"{data}.bin")]
    if path.is_dir():
        return path, usable(list(path.iterdir()), skipped)
    if path.exists():
        raise Refusal(f"{flag}={data} is not a regular file, and must be read more than once. Save it to a file.")
    matches = {Path(match) for match in glob.glob(data, recursive=True)}
    if not matches:
        raise Refusal(f"{flag}={data} does not exist, and matches nothing as a glob. Check the path.")
    top = _top(data)  # a wildcard must not lead into a run's folder, but the user may name one
    matches = {match for match in matches if not any(map(_is_of_a_run, _folders_between(top, match)))}
    matches = {match for match in matches if matches.isdisjoint(match.parents)}  # a folder brings its files
    root = Path(os.path.commonpath([match.parent for match in matches])) if matches else Path()
    return root, usable(list(matches), skipped)


def _entries(data: str) -> list[Path]:
    try:
        return locate(data, "--data", Skipped())[1]
    except (Refusal, OSError):  # loading the data says what is wrong with it
        return []


def all_files(data: str) -> list[Path]:
    """All that a path or a glob covers, read or not."""
    return files_in(_entries(data))


def mark_would_hide(data: str, folder: Path) -> bool:
    """Whether making this folder a run's would hide some of the data. Reading skips the folders of runs."""
    top, entries = _top(data), _entries(data)
    on_the_way = {above for file in files_in(entries) for above in _folders_between(top, file)}
    if top in entries and top.is_dir():  # as texts/** matches texts
        on_the_way.add(top)
    return any(above.samefile(folder) for above in on_the_way)


def find_sources(
    data: str | None, valid_data: str | None, dataset: str | None, skipped: Skipped
) -> dict[str, list[Source]]:
    """split -> files, by the names directly in --data. A corpus without splits has "train" only.

    What is left out is added to `skipped`. stored/reader1.py relies on this function too, so new names of splits
    belong in held_out.py.
    """
    if data is None:
        root = STANDARD_LIBRARY
        log.info(f"no --data: using the source of Python's standard library, {root}{os.sep}*.py")
        return {"train": [Source(path, path.name, False) for path in sorted(root.glob("*.py"), key=natural)]}

    root, entries = locate(data, "--data", skipped)
    splits = _entries_by_split(data, dataset, root, entries, skipped)
    chosen = len(splits) > 1 or Path(data).is_file() or dataset in RAW_DATASETS
    found = {split: _sources(root, splits[split], chosen, skipped) for split in ORDER if split in splits}
    if valid_data:
        own_valid = found.get("valid", [])
        root, entries = locate(valid_data, "--valid_data", skipped)
        found["valid"] = _sources(root, entries, Path(valid_data).is_file(), skipped)
        held = {source.path.resolve() for source in found["valid"]}
        found["train"] = [source for source in found["train"] if source.path.resolve() not in held]
        for source in own_valid:
            if source.path.resolve() not in held:
                skipped[REPLACED].append(source.path)
    return found


def _entries_by_split(
    data: str, dataset: str | None, root: Path, entries: list[Path], skipped: Skipped
) -> dict[str, list[Path]]:
    if Path(data).is_dir() and dataset in LAYOUTS:
        layout = {split: sorted(root.glob(pattern), key=natural) for split, pattern in LAYOUTS[dataset].items()}
        if layout["train"]:
            return {split: paths for split, paths in layout.items() if paths}
        if dataset == "git":
            raise Refusal(
                f"--dataset=git reads git_*.txt, and {data} has none. Leave out --dataset to read every file."
            )
    if dataset in RAW_DATASETS and root / dataset in entries:
        return {"train": [root / dataset]}
    if Path(data).is_file():
        return {"train": entries}

    splits = by_name(entries, raw=dataset in RAW_DATASETS)
    named = {entry for paths in splits.values() for entry in paths}
    others = [entry for entry in entries if entry not in named]
    if "train" not in splits:
        return splits | {"train": others}
    if others:
        skipped[PASSED_OVER] += others
    return splits


def _sources(root: Path, entries: list[Path], chosen: bool, skipped: Skipped) -> list[Source]:
    """The files in and below the entries. One is `chosen` only if it is the sole entry itself."""
    files = walk(entries, skipped, {root.resolve()})
    return [Source(path, path.relative_to(root).as_posix(), chosen and entries == [path]) for path in files]

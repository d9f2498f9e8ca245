"""A run's data, as its checkpoint knows it: reading the same files again, and refusing other data.

A Data's identity() has a hash of each split's tokens, and of each file under a key such as "train: a/1.txt".
A mix has "train/books" and "books, train: a/1.txt".
"""

import os
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Refusal, log
from .cache import cache_folder
from .decoding import RECORDS, SHARDS, suffix
from .file_types import types_of
from .interface import Data
from .selection import Selection, with_hashes
from .sources import ORDER, STANDARD_LIBRARY, Skipped, Source, all_files, listed, locate
from .survey import hashed

_Read = Callable[[dict[str, str] | None, bool], Data]  # takes the `listed` of files_to_read(), and to_score


def to_resume(read: _Read, trained: dict[str, Any]) -> Data:
    """Read the files of the identity `trained`. check_same_data() comes later, as an edit may alter the data."""
    # Else choose again: a listed file may have been compressed, and an older list has one name for several.
    return _as_trained(read, trained) or read({}, False)


def _as_trained(read: _Read, trained: dict[str, Any]) -> Data | None:
    with suppress(Refusal):
        data = read(trained.get("files", {}), False)
        if data.identity()["splits"] == trained["splits"]:
            return data
    return None


def to_evaluate(read: _Read, trained: dict[str, Any], to_score: bool) -> Data:
    """The files are chosen again, so that a new split is scored. But the run's own files keep the run's splits."""
    try:
        data = read(None, to_score)
    except Refusal:
        if own := _as_trained(read, trained):
            return own
        raise
    scored, known = data.identity(), trained.get("files", {})
    is_same_files = set(scored["files"].values()) == set(known.values())
    is_split_otherwise = scored["splits"] != trained["splits"]  # they have moved, or an earlier rule has split them
    had_validation = any(split.startswith("valid") for split in trained["splits"])
    if is_same_files and is_split_otherwise and had_validation and (own := _as_trained(read, trained)):
        return own
    trained_on = {sha256 for file, sha256 in known.items() if "train: " in file}
    for file, sha256 in scored["files"].items():
        source, is_train, name = file.partition("train: ")
        split = f"train/{source.removesuffix(', ')}" if source else "train"
        if sha256 in trained_on and not (is_train and split in scored["splits"]):
            log.info(f"the model was trained on {source}{name}, and all of that is scored")
            break
    return data


def listed_files(o: Namespace, known: dict[str, str]) -> Selection:
    sources = listed_sources(o, known)
    first = next(source for of_split in sources.values() for source in of_split)
    are_ids = suffix(first.path) in (*SHARDS, *RECORDS) and types_of([first], o)[first].kind == "ids"
    return with_hashes(Selection(sources, are_ids), o)


def listed_sources(o: Namespace, known: dict[str, str]) -> dict[str, list[Source]]:
    """split -> the files that the run has read, in their order, where --data and --valid_data have them now."""
    sources = {}
    for split in ORDER:
        flag, data = ("--valid_data", o.valid_data) if split == "valid" and o.valid_data else ("--data", o.data)
        hashes = {key.partition(": ")[2]: sha256 for key, sha256 in known.items() if key.startswith(f"{split}: ")}
        if hashes or flag == "--valid_data":
            sources[split] = _found(hashes, flag, data, cache_folder(o.cache_dir))
    if sum(map(len, sources.values())) != len(known):
        raise Refusal("a file that the checkpoint lists is gone")
    log.info(f"{o.data or 'the data'}: reading the {len(known):,} file(s) that the checkpoint lists, and no others")
    return sources


def _found(hashes: dict[str, str], flag: str, data: str | None, cache: Path) -> list[Source]:
    """Those of the named files that are there. One that is not under its name is looked for by its hash."""
    root = locate(data, flag, Skipped())[0] if data else STANDARD_LIBRARY
    paths = {name: root / name for name in hashes if (root / name).is_file()}
    is_folder = not data or os.path.isdir(data)
    if data and not (is_folder and paths.keys() == hashes.keys()):
        covered = dict.fromkeys(all_files(data))
        paths = {name: path for name, path in paths.items() if path in covered}
        if paths.keys() != hashes.keys():  # it was renamed, or a new match has moved the root of a glob
            by_hash = {file.sha256: path for path, file in hashed(list(covered), cache).items()}
            paths |= {name: by_hash[sha256] for name, sha256 in hashes.items() if sha256 in by_hash}
    return [Source(paths[name], name, chosen=True) for name in hashes if name in paths]


def check_same_data(old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuse a resume unless the two identities have the same tokens."""
    splits = [split for split in old["splits"] | new["splits"] if old["splits"].get(split) != new["splits"].get(split)]
    if not splits:
        return
    old_sources, new_sources = ({split.partition("/")[2] for split in data["splits"]} for data in (old, new))
    if old_sources != new_sources:
        raise Refusal(
            f"the run's sources have changed since the checkpoint, in {', '.join(splits)}. A resume may give --mix "
            "other weights, and other paths that end in the same names. Start a new run on these with --init_from."
        )
    before, now = old.get("files", {}), new["files"]
    changes = [f"{name} was edited" for name in before if name in now and now[name] != before[name]]
    changes += [f"{name} was removed" for name in before if name not in now]
    changes += [f"{name} was added" for name in now if name not in before]
    cause = listed(changes, most=5) or "the files are read differently"
    if "files" not in old:  # launches.jsonl does not list them
        cause = "its files are not those of the first launch"
    raise Refusal(
        f"the data has changed since the checkpoint, in {', '.join(splits)} ({cause}). "
        "Restore it, or start a new run on it with --init_from."
    )

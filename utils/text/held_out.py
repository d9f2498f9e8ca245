"""Held-out files that lie among the training files, at any depth, and are known by their names."""

import re
from pathlib import Path
from typing import NamedTuple

from .decoding import suffix, unpacked
from .forms import SHARDS
from .readers import RECORDS
from .sources import SPLITS, Source

_WORDS = SPLITS | dict.fromkeys(("eval", "heldout", "holdout"), "valid")
_STRUCTURED = *RECORDS, *SHARDS
_DATA = "", ".txt", ".text", ".tokens", ".raw", *_STRUCTURED  # and so not code, where test and dev mean other things


class _Name(NamedTuple):
    """A path's deepest word that names a split."""

    split: str
    rest: tuple[str, ...]  # the path's other words, without numbers: train-01.txt and test-00.txt have the same
    is_whole: bool  # the word is all of a file's or a folder's name
    is_at_edge: bool  # it begins or ends a file's name


def _words(source: Source) -> list[list[str]]:
    """Of each folder's name, and of the file's without its endings."""
    path = unpacked(Path(source.name))
    return [
        re.findall(r"[^\W\d_]+", re.sub(r"\d-of-\d.*", "", part.lower())) for part in (*path.parent.parts, path.stem)
    ]


def _name(source: Source) -> _Name | None:
    parts = _words(source)
    places = [(i, j) for i, words in enumerate(parts) for j, word in enumerate(words) if word in _WORDS]
    if not places or suffix(source.path) not in _DATA:
        return None
    i, j = places[-1]
    is_whole, is_at_edge = len(parts[i]) == 1, i == len(parts) - 1 and j in (0, len(parts[i]) - 1)
    split = _WORDS[parts[i].pop(j)]
    return _Name(split, tuple(word for words in parts for word in words), is_whole, is_at_edge)


def split_named(source: Source) -> str | None:
    """The split that a data file's path suggests, if any."""
    name = _name(source)
    return name.split if name else None


def find_held_out(files: list[Source]) -> dict[Source, str]:
    """file -> "valid" or "test". A word alone is weak evidence: blood_test.txt may be a story."""
    names = {source: name for source in files if (name := _name(source))}
    if all(name.split == "train" for name in names.values()):
        return {}
    twins = {name.rest for name in names.values() if name.split == "train"}  # a_train.txt for a_test.txt
    for source in files:
        if source not in names and suffix(source.path) in _DATA:  # and a.txt
            twins.add(tuple(word for words in _words(source) for word in words))
    is_source_tree = 2 * sum(suffix(source.path) in _DATA for source in files) < len(files)

    def is_convincing(source: Source, name: _Name) -> bool:
        is_structured = suffix(source.path) in _STRUCTURED
        if is_source_tree and not is_structured:
            return False
        return name.rest in twins or name.is_whole or (is_structured and name.is_at_edge)

    held = {s: name.split for s, name in names.items() if name.split != "train" and is_convincing(s, name)}
    return held if len(held) < len(files) else {}  # if there is nothing else, the user has asked for these

"""Held-out files that lie among the training files, at any depth, and are known by their names."""

import re
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal
from .decoding import suffix, unpacked
from .forms import CODE, PLAIN, STRUCTURED
from .sources import SPLITS, Source

_WORDS = SPLITS | dict.fromkeys(("eval", "heldout", "holdout"), "valid")


class _Name(NamedTuple):
    """The word in a path that names a split."""

    word: str
    rest: tuple[str, ...]  # the path's other words, without numbers: train-01.txt and test-00.txt have the same
    is_whole: bool  # it is all of a file's or a folder's name
    is_at_edge: bool  # it begins or ends that name

    @property
    def split(self) -> str:
        return _WORDS[self.word]


def _words(source: Source) -> list[list[str]]:
    """Of each folder's name, and of the file's without its endings. valData is two words, and testset is test."""
    path = unpacked(Path(source.name))
    names = []
    for name in (*path.parent.parts, path.stem):
        name = re.sub(r"\d-of-\d.*", "", name)  # the hub may add a hash
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
        names.append(re.findall(r"[^\W\d_]+", re.sub(r"(train|val|dev|test)set", r"\1", name)))
    return names


def _name(source: Source) -> _Name | None:
    names = _words(source)
    places = [(i, j) for i, words in enumerate(names) for j, word in enumerate(words) if word in _WORDS]
    if not places or suffix(source.path) in CODE:  # where test and dev mean other things
        return None
    # A whole name outranks a word in one: train/unit_test.jsonl is for training. Otherwise the deepest word counts.
    whole = [(i, j) for i, j in places if len(names[i]) == 1]
    i, j = (whole or places)[-1]
    rest = tuple(word for words in names for word in words if word not in _WORDS)
    return _Name(names[i][j], rest, is_whole=bool(whole), is_at_edge=j in (0, len(names[i]) - 1))


def split_named(source: Source) -> str | None:
    """The split that a file's path suggests, if any."""
    name = _name(source)
    return name.split if name else None


def find_held_out(files: list[Source]) -> dict[Source, str]:
    """file -> "valid" or "test". A word alone is weak evidence: blood_test.txt may be a story."""
    names = {source: name for source in files if (name := _name(source))}
    suspects = {source: name for source, name in names.items() if name.split != "train"}
    if not suspects:
        return {}
    of_train = {name.rest for name in names.values() if name.split == "train"}
    of_others = {tuple(word for words in _words(s) for word in words) for s in files if s not in names}
    has_train = any(name.word == "train" for name in names.values())  # "training" is too common in titles
    is_source_tree = 2 * sum(suffix(source.path) in CODE for source in files) > len(files)

    def is_convincing(source: Source, name: _Name) -> bool:
        ending = suffix(source.path)
        if name.rest in of_train:  # a_test.en beside a_train.en
            return True
        if is_source_tree:
            return False
        if name.is_whole and has_train:
            return True
        if name.word == "dev" or ending not in (*PLAIN, *STRUCTURED):
            return False
        return name.is_whole or name.rest in of_others or (ending in STRUCTURED and name.is_at_edge)

    held = {source: name.split for source, name in suspects.items() if is_convincing(source, name)}
    # If there is nothing else, the user has asked for these. Not so if a data set has arrived without its train split.
    is_data_set = all(name.is_whole and suffix(s.path) in STRUCTURED and not s.chosen for s, name in suspects.items())
    return held if len(held) < len(files) or is_data_set else {}


def only_held_out(data: str) -> Refusal:
    return Refusal(
        f"{data} has held-out splits, but no training text. Is the download complete? To train on such a file, name it."
    )


def beside_splits(train: list[Source], held: list[Source]) -> set[Source]:
    """The third files in each folder that has a pair such as train.csv and test.csv. They may well hold both."""
    held_names = {(source.path.parent, name.rest) for source in held if (name := _name(source))}
    names = {source: name for source in train if (name := _name(source)) and name.split == "train"}
    with_pair = {source.path.parent for source, name in names.items() if (source.path.parent, name.rest) in held_names}
    return {source for source in train if source.path.parent in with_pair and source not in names}

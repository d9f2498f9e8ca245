"""Find validation and test files by their names, wherever they lie among the training files."""

import re
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal
from .decoding import suffix, unpacked
from .file_types import CODE, PLAIN, STRUCTURED
from .sources import SPLITS, Source

_SPLIT_OF_WORD = SPLITS | {"eval": "valid", "heldout": "valid", "holdout": "valid"}


class _SplitWord(NamedTuple):
    """The word in a path that names a split, as `test` does in data/web_test-00.txt."""

    word: str
    other_words: tuple[str, ...]  # ("data", "web") here, and in data/web_train-01.txt too
    is_whole_name: bool  # of the file or of a folder
    is_first_or_last: bool  # in that name

    @property
    def split(self) -> str:
        return _SPLIT_OF_WORD[self.word]


def _words(source: Source) -> list[list[str]]:
    """The words of each folder's name, and of the file's name without its ending. Numbers are left out."""
    path = unpacked(Path(source.name))
    names = []
    for name in (*path.parent.parts, path.stem):
        name = re.sub(r"\d-of-\d.*", "", name)  # the hub may add a hash after 00000-of-00001
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()  # valData -> val data
        name = re.sub(r"(train|val|dev|test)set", r"\1", name)  # testset -> test
        names.append(re.findall(r"[^\W\d_]+", name))
    return names


def _all_words(source: Source) -> tuple[str, ...]:
    return tuple(word for words in _words(source) for word in words)


def _split_word(source: Source) -> _SplitWord | None:
    if suffix(source.path) in CODE:  # there, test and dev mean other things
        return None
    names = _words(source)
    other_words = tuple(word for words in names for word in words if word not in _SPLIT_OF_WORD)
    found = []
    for words in names:
        for i, word in enumerate(words):
            if word in _SPLIT_OF_WORD:
                is_first_or_last = i in (0, len(words) - 1)
                found.append(_SplitWord(word, other_words, len(words) == 1, is_first_or_last))
    if not found:
        return None
    # A whole name outranks a word in a name: train/unit_test.jsonl is for training. Otherwise the last word counts.
    whole_names = [candidate for candidate in found if candidate.is_whole_name]
    return (whole_names or found)[-1]


def _split_words(files: list[Source]) -> dict[Source, _SplitWord]:
    """For the files that have one."""
    words = {source: _split_word(source) for source in files}
    return {source: word for source, word in words.items() if word}


def split_named(source: Source) -> str | None:
    """The split that a file's path suggests, if any."""
    found = _split_word(source)
    return found.split if found else None


def find_held_out(files: list[Source]) -> dict[Source, str]:
    """file -> "valid" or "test". A word alone is weak evidence: blood_test.txt may be a story."""
    named = _split_words(files)
    suspects = {source: name for source, name in named.items() if name.split != "train"}
    if not suspects:
        return {}
    words_of_train = {name.other_words for name in named.values() if name.split == "train"}
    words_of_unnamed = {_all_words(source) for source in files if source not in named}
    has_train = any(name.word == "train" for name in named.values())  # "training" is too common in titles
    is_source_tree = 2 * sum(suffix(source.path) in CODE for source in files) > len(files)

    def is_convincing(source: Source, name: _SplitWord) -> bool:
        ending = suffix(source.path)
        if name.other_words in words_of_train:  # a_test.en beside a_train.en
            return True
        if is_source_tree:
            return False
        if name.is_whole_name and has_train:  # dev/a.en beside b_train.en
            return True
        if name.word == "dev" or ending not in (*PLAIN, *STRUCTURED):
            return False
        if name.is_whole_name or name.other_words in words_of_unnamed:  # test.txt, or story_test.txt beside story.txt
            return True
        return ending in STRUCTURED and name.is_first_or_last  # test_sft.jsonl

    held = {source: name.split for source, name in suspects.items() if is_convincing(source, name)}
    if len(held) < len(files):
        return held
    # Nothing else is there, so the user means to train on these, unless they are a data set that lacks its train split.
    is_data_set = all(
        name.is_whole_name and suffix(source.path) in STRUCTURED and not source.chosen
        for source, name in suspects.items()
    )
    return held if is_data_set else {}


def only_held_out(data: str) -> Refusal:
    return Refusal(
        f"{data} has held-out splits, but no training text. Is the download complete? To train on such a file, name it."
    )


def beside_splits(train: list[Source], held: list[Source]) -> list[Source]:
    """Files such as all.csv in a folder that has a pair such as train.csv and test.csv. They may well hold both."""
    held_names = {(source.path.parent, name.other_words) for source, name in _split_words(held).items()}
    named_train = {source: name for source, name in _split_words(train).items() if name.split == "train"}
    train_names = {(source.path.parent, name.other_words) for source, name in named_train.items()}
    folders_with_a_pair = {folder for folder, _ in train_names & held_names}
    return [source for source in train if source.path.parent in folders_with_a_pair and source not in named_train]

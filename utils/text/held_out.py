"""Which split each file belongs to, by its path alone."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal
from .decoding import suffix, unpacked
from .file_types import CODE, DATA, is_metadata, is_source_tree
from .sources import LAYOUTS, ORDER, RAW_DATASETS, Source

SPLIT_OF_WORD = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_OF_WORD |= dict.fromkeys(("valid", "validation", "val", "dev"), "valid")
SPLIT_OF_WORD |= dict.fromkeys(("eval", "evaluation", "heldout", "holdout"), "valid")
UNNAMED = "unnamed"  # in place of a split: all.txt beside train.txt may be more text, or hold the validation text too
_FOLDERS_OF_CODE = "train", "valid", "validation", "val", "dev", "test"


class _Name(NamedTuple):
    """A file's or a folder's name that has the word of a split, as data/web_test-00.en has."""

    split: str
    folder: Path  # data
    other_words: tuple[str, ...]  # ("web",)
    ending: str  # ".en". The endings of data are left out.

    @property
    def family(self) -> tuple:
        """The same for data/web_train-01.en."""
        return self[1:]


def splits_of(files: list[Source], data: str | None, dataset: str | None) -> dict[Source, str]:
    """file -> its split, or UNNAMED. Files that are left out of it are to be skipped."""
    if not data or os.path.isfile(data):
        return dict.fromkeys(files, "train")
    layouts = [LAYOUTS[dataset]] if dataset in LAYOUTS else []
    if dataset in RAW_DATASETS:  # as it is published, or as Transformer-XL's script leaves it
        layouts = [{"train": dataset}, {split: f"{split}.txt.raw" for split in ORDER}]
    elif Path(data, "ptb.char.train.txt").exists():  # the same text again
        layouts = [{split: f"ptb.{split}.txt" for split in ORDER}]
    for layout in layouts:
        splits = {path: split for split, pattern in layout.items() for path in Path(data).glob(pattern)}
        if "train" in splits.values():
            return {source: splits[source.path] for source in files if source.path in splits}
    if dataset == "git" and os.path.isdir(data):
        raise Refusal(f"--dataset=git reads git_*.txt, and {data} has none. Leave out --dataset to read every file.")
    return _by_name(files)


def _names_in(source: Source) -> Iterator[_Name]:
    path, ending = unpacked(Path(source.name)), suffix(source.path)
    names = [(folder.parent, folder.name, "") for folder in reversed(path.parents[:-1])]
    if ending in CODE:  # test_x.py and src/eval/ mean other things
        names = [name for name in names[:1] if name[1].lower() in _FOLDERS_OF_CODE]
    elif ending[1:] in SPLIT_OF_WORD:
        names.append((path.parent, path.name, ""))
    else:
        names.append((path.parent, path.stem, "" if ending in DATA else ending))

    for folder, name, ending in names:
        name = re.sub(r"\d-of-\d.*", "", name)  # the hub may add a hash after 00000-of-00001
        name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()  # valData -> val data
        name = re.sub(r"(train|val|dev|test)set|news(dev|test)", r"\1\2", name)  # testset, newstest -> test
        name = re.sub(r"(held|hold)[-_ ]out", r"\1out", name)
        words = re.findall(r"[^\W\d_]+", name)
        if splits := [SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD]:
            yield _Name(splits[-1], folder, tuple(word for word in words if word not in SPLIT_OF_WORD), ending)


def _by_name(files: list[Source]) -> dict[Source, str]:
    names = {source: list(_names_in(source)) for source in files}
    every = [name for found in names.values() for name in found]
    pairs = {name.family for name in every if name.split == "train"}
    pairs &= {name.family for name in every if name.split != "train"}
    is_tree = is_source_tree(files)
    named = {}
    for source, found in names.items():
        is_top_data = "/" not in source.name and suffix(source.path) in DATA
        if is_tree or suffix(source.path) in CODE:  # tests/fixtures/ and requirements-dev.txt are no splits
            found = [name for name in found if name.family in pairs or (is_top_data and not name.other_words)]
        whole = [name for name in found if not name.other_words]  # train/unit_test.jsonl is for training
        if found:
            named[source] = (whole or found)[-1]

    # night_train.txt may be a story. But train.txt, or either of a pair, shows that its folder is laid out in splits.
    sure = {s for s, name in named.items() if name.family in pairs or not (name.other_words or name.ending)}
    train = sorted((s for s in sure if named[s].split == "train"), key=lambda source: source.name.count("/"))
    laid_out = {named[source].folder for source in train}
    deepest = {suffix(source.path): source.name.count("/") for source in train}  # by ending
    has_held_out = any(name.split != "train" for name in named.values())
    splits = {}
    for source in files:
        ending = suffix(source.path)
        is_beside_splits = source not in sure and not laid_out.isdisjoint(Path(source.name).parents)
        is_like_train = ending in deepest and not is_metadata(source)
        if source in named and (is_like_train or ending in DATA or not is_beside_splits):
            splits[source] = named[source].split
        elif not is_beside_splits or (is_like_train and ending in CODE):
            splits[source] = "train"
        elif is_like_train and (source.name.count("/") <= deepest[ending] or not has_held_out):
            splits[source] = UNNAMED
        elif not has_held_out:
            splits[source] = "train"
    return splits


def only_held_out(data: str) -> Refusal:
    return Refusal(
        f"{data} has held-out splits, but no training text. Is the download complete? To train on such a file, name it."
    )

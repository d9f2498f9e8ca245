"""Files that are read, but may not be what the user meant."""

import logging
import os
import re
from argparse import Namespace
from collections import defaultdict

from ..errors import Refusal
from .decoding import suffix
from .forms import Form
from .held_out import split_named
from .sources import Source, listed

log = logging.getLogger("samebits")


def check(o: Namespace, splits: dict[str, list[Source]], forms: dict[Source, Form]) -> None:
    files = [source for split in splits.values() for source in split]
    train = splits["train"]
    if not o.eval and not os.path.isfile(o.data or ""):
        _warn_of_held_out(splits, forms)
    if o.eval and len(splits) > 1 and not o.valid_data and "train" not in map(split_named, train) and train:
        log.warning(f"only files that are named as held out are scored, and not {listed([s.name for s in train])}")

    if raw := [source.name for source in files if forms[source].is_raw_json]:
        log.warning(
            f"JSON that is read as plain text, markup and all: {listed(raw)}. "
            "Records are read from .json and .jsonl files that have the --text_field"
        )
    if o.text_field and not any(forms[source].is_records for source in files):
        log.warning(f"--text_field={o.text_field} has no effect: no file of {o.data} holds records")
    if any(forms[source].is_records or forms[source].content == "ids" for source in train):
        usual = suffix(max(train, key=lambda source: forms[source].size).path)
        if others := [source.name for source in train if suffix(source.path) != usual]:
            log.info(f"trained on, beside the {usual or 'plain'} file(s): {listed(others)}")
    if o.dataset != "lm1b":  # which scores two of its 50 held-out files
        _check_numbering(files)


def _warn_of_held_out(splits: dict[str, list[Source]], forms: dict[Source, Form]) -> None:
    if suspects := [source.name for source in splits["train"] if split_named(source) in ("valid", "test")]:
        log.warning(f"trained on, though named as if held out: {listed(suspects)}. --valid_data holds files out")
    sizes = {split: sum(forms[source].size for source in files) for split, files in splits.items()}
    for split in sizes:
        if sizes[split] > 2 * sizes["train"] > 0:
            names = listed([source.name for source in splits[split]])
            log.warning(f"the {split} split is far larger than train. If it is none, rename {names}")


def _check_numbering(files: list[Source]) -> None:
    """Of shards, or folders of them, that are named as data-00001-of-00004."""
    numbers: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))  # name -> total -> those found
    for source in files:
        root = source.path.as_posix().removesuffix(source.name)  # the user has chosen it, whatever its number
        for match in re.finditer(r"(\d+)-of-(\d{1,9})\b", source.name):
            numbers[root + source.name[: match.start()]][int(match[2])].add(match[1])
    for name, by_total in numbers.items():
        if len(by_total) > 1:
            raise Refusal(
                f"the files {name}* are numbered out of {' and of '.join(map(str, sorted(by_total)))}, so some are "
                "left from an earlier version. Remove those, or name the others with a glob."
            )
        ((total, found),) = by_total.items()
        if len(found) < total:
            log.warning(f"only {len(found)} of the {total} files {name}* are read")

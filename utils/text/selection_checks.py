"""Refusals and warnings for when the files that are read may not be the data that the user meant."""

import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..errors import Refusal, log
from .candidates import Candidates, Missed
from .decoding import suffix
from .file_types import CODE, METADATA, SHARDS, STRAY, STRUCTURED
from .held_out import split_named
from .sources import BROKEN, PASSED_OVER, SPLITS, Source, files_in, listed

_LEFT_BY_HUB = ".cache", ".gitattributes"  # in a download from the Hugging Face hub, and in a clone


def refuse_if_most_is_skipped(data: Candidates, content: str) -> None:
    o = data.o
    missed = [*data.missed.values(), *_passed_over(data, content), *_annex_links(data)]
    n_read = data.size(data.files)
    if sum(file.size for file in missed) <= n_read:
        return
    # --save_state_fn may write among the data. To recognise its files we must open them, so that comes second.
    missed = [file for file in missed if not _is_state_file(file.path)]
    if sum(file.size for file in missed) <= n_read:
        return

    largest = max(missed)
    message = (
        f"{o.data}: the files that are skipped outweigh the {n_read:,} bytes that are read. "
        f"The largest, of {largest.size:,} bytes or more: {largest.problem}"
    )
    if largest.path in data.missed and data.splits["train"] and os.path.isdir(o.data):
        ending = data.largest(data.splits["train"]).path.suffix
        message += f" Or name the files that you mean with a glob in quotes, such as '{o.data}/**/*{ending}'."
    raise Refusal(message)


def _is_state_file(path: Path) -> bool:
    """Whether torch has written it, with a checksum among its keys. Nothing in it is loaded."""
    try:
        with zipfile.ZipFile(path) as archive:
            return any(b"checksum" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
    except Exception:  # any other file can fail in any way
        return False


def _passed_over(data: Candidates, content: str) -> Iterator[Missed]:
    """The files beside train.txt, valid.txt and so on. They are often the same text again, so they count half."""
    for path in files_in(data.skipped.get(PASSED_OVER, [])):
        is_text_beside_ids = content == "ids" and suffix(path) not in SHARDS
        is_no_data = METADATA.fullmatch(path.name) or STRAY.fullmatch(path.as_posix()) or suffix(path) in CODE
        if is_text_beside_ids or is_no_data or _is_other_version_of_a_split(path, data.splits["train"]):
            continue
        size = path.stat().st_size
        if len(data.splits) > 1:
            size //= 2
        problem = (
            f"{path} lies beside files that are named as splits, and then only one set of those is read. "
            "Move it out of the folder, or rename those."
        )
        yield Missed(size, path, problem)


def _is_other_version_of_a_split(path: Path, train: list[Source]) -> bool:
    """As train.csv is beside train.jsonl, and ptb.char.train.txt beside ptb.train.txt."""
    if not train or not split_named(Source(path, path.name, chosen=False)):
        return False
    read = train[0].path
    if path.parent != read.parent:
        return False
    first_word = path.name.partition(".")[0]
    if first_word.lower() in SPLITS:
        return suffix(path) != suffix(read)
    return read.stem.startswith(f"{first_word}.")


def _annex_links(data: Candidates) -> Iterator[Missed]:
    """git-annex writes a missing file's size into its link. Other broken links have no size that could count."""
    for path in filter(Path.is_symlink, data.skipped.get(BROKEN, ())):
        if size := re.search(r"annex/objects/.*-s(\d+)--", os.readlink(path)):
            problem = f"{path} is a placeholder of git-annex. Fetch it with `git annex get`."
            yield Missed(int(size[1]), path, problem)


def refuse_if_only_metadata_is_left(data: Candidates) -> None:
    """A lone README is text to train on, unless something shows that it came with a data set."""
    o, train = data.o, data.splits["train"]
    if not train or not all(METADATA.fullmatch(source.path.name) for source in train):
        return
    is_from_hub = any(path.name in _LEFT_BY_HUB for paths in data.skipped.values() for path in paths)
    lacks_files = data.missed or data.skipped[BROKEN] or is_from_hub or data.has_own_splits
    if lacks_files and not os.path.isfile(o.data):
        raise Refusal(
            f"{o.data} has nothing to read but {listed([source.name for source in train])}. Is the download "
            "complete? To train on such a file, name it."
        )


def refuse_if_a_split_is_lost(data: Candidates) -> None:
    """If all the validation or test files were skipped, the run would be scored on other text than was meant."""
    training_endings = {suffix(source.path) for source in data.splits["train"]}
    for split, files in data.splits.items():
        if files or split == "train":
            continue
        is_valid_data = split == "valid" and data.o.valid_data
        for source in data.found[split]:
            missed = data.missed.get(source.path)
            if missed is None:
                continue
            should_hold_data = missed.size > 0 or suffix(source.path) in STRUCTURED
            is_of_this_data_set = is_valid_data or suffix(source.path) in training_endings
            if should_hold_data and is_of_this_data_set:
                raise Refusal(missed.problem)
        if is_valid_data and data.size(data.found[split]):
            raise Refusal(f"--valid_data={data.o.valid_data} has no file of data. Name the file that you mean.")


def warn_of_splits(data: Candidates) -> None:
    o, train = data.o, data.splits["train"]
    if o.eval:
        if data.has_own_splits and train and "train" not in map(split_named, train):
            names = listed([source.name for source in train])
            log.warning(f"only files that are named as held out are scored, and not {names}")
        return
    if os.path.isfile(o.data or ""):
        return

    if suspects := [source.name for source in train if split_named(source) in ("valid", "test")]:
        log.warning(f"trained on, though named as if held out: {listed(suspects)}. --valid_data holds files out")
    for split, files in data.splits.items():
        if data.size(files) > 2 * data.size(train) > 0:
            names = listed([source.name for source in files])
            log.warning(f"the {split} split is far larger than train. If it is not a split, rename {names}")


def warn_of_formats(data: Candidates) -> None:
    o, train = data.o, data.splits["train"]
    if raw := [source.name for source in data.files if data.types[source].is_raw_json]:
        log.warning(
            f"JSON that is read as plain text, markup and all: {listed(raw)}. "
            "Records are read from .json and .jsonl files that have the --text_field"
        )
    if o.text_field and not any(data.types[source].is_records for source in data.files):
        log.warning(f"--text_field={o.text_field} has no effect: no file of {o.data} holds records")
    if any(data.types[source].is_structured for source in train):
        usual = suffix(data.largest(train).path)
        if others := [source.name for source in train if suffix(source.path) != usual]:
            log.info(f"trained on, beside the {usual or 'plain'} file(s): {listed(others)}")


def check_numbering(files: list[Source]) -> None:
    """Of shards that are named like data-00001-of-00004: refuse two different totals, and warn of missing shards."""
    numbers: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))  # name -> total -> those found
    for source in files:
        root = source.path.as_posix().removesuffix(source.name)  # a number in --data itself is the user's choice
        for match in re.finditer(r"(\d+)-of-(\d{1,9})\b", source.name):
            name, number, total = root + source.name[: match.start()], match[1], int(match[2])
            numbers[name][total].add(number)
    for name, by_total in numbers.items():
        if len(by_total) > 1:
            totals = " and of ".join(map(str, sorted(by_total)))
            raise Refusal(
                f"the files {name}* are numbered out of {totals}, so some are left from an earlier version. "
                "Remove those, or name the others with a glob."
            )
        ((total, found),) = by_total.items()
        if len(found) < total:
            log.warning(f"only {len(found)} of the {total} files {name}* are read")

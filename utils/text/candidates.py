"""All the files that --data and --valid_data cover, and the steps that narrow them down to the ones to read."""

import os
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Refusal, log
from .cache import cache_folder
from .code_key import code_key
from .decoding import suffix
from .file_types import METADATA, NO_DATA, STRAY, FileType, ReadOptions, type_of
from .held_out import beside_splits, find_held_out, split_named
from .sources import ORDER, PASSED_OVER, REPLACED, Skipped, Source, files_in, find_sources, flattened, listed, walk
from .survey import remembered, stamps

_DATASET_INFO = "dataset_info.json", "dataset_infos.json"  # which `datasets` writes
_CONTENTS = {"text": "text", "ids": "token ids", "chats": "chats"}


class Missed(NamedTuple):
    """A skipped file that may be the data that the user meant."""

    size: int
    path: Path
    problem: str  # with its remedy


class Candidates:
    """`splits` has the files that are still to be read. The other attributes say what became of the rest."""

    def __init__(self, o: Namespace, held_elsewhere: Iterable[Path]) -> None:
        self.o = o
        self.cache = cache_folder(o.cache_dir)
        self._code = code_key(__name__)
        self.skipped = Skipped()
        self.missed: dict[Path, Missed] = {}
        self.splits = find_sources(o.data, o.valid_data, o.dataset, self.skipped)
        self.held_out = [*held_elsewhere, *self.skipped.get(REPLACED, ())]  # never to be trained on
        self._add_splits_that_were_passed_over()
        self.found = dict(self.splits)  # keeps the files that are skipped later

        files = self.files
        self.stamps = stamps(files)
        types = self._remembered(files, type_of)
        self.types = {source: FileType(*fields) for source, fields in zip(files, types, strict=True)}

    @property
    def files(self) -> list[Source]:
        return flattened(self.splits)

    @property
    def has_own_splits(self) -> bool:
        return len(self.splits) > 1 and not self.o.valid_data

    def size(self, files: Iterable[Source]) -> int:
        return sum(self.types[source].size for source in files)

    def largest(self, files: list[Source]) -> Source:
        return max(files, key=lambda source: self.types[source].size)

    def skip_metadata(self) -> None:
        """A data set's README, settings and loading script are not its data. Among plain text, they are text."""
        stray = [source for source in self.files if not source.chosen and STRAY.fullmatch(source.name)]
        self.skip("stray file(s) of tools", stray)

        metadata = [source for source in self.files if self._may_be_metadata(source)]
        data = [source for source in self.files if not self._may_be_metadata(source)]
        structured = [source for source in data if self.types[source].is_structured]
        infos = [source.name for source in self.files if source.path.name in _DATASET_INFO]
        is_data_set = bool(infos) or 2 * self.size(structured) > self.size(data)
        if not is_data_set:
            return
        self.skip("file(s) of metadata", metadata)

        scripts = [source for source in data if not source.chosen and suffix(source.path) in (".py", ".sh")]
        has_info_at_top = any(name in _DATASET_INFO for name in infos)
        if has_info_at_top or len(scripts) <= 2:  # more would be code to train on
            self.skip("file(s) of metadata", scripts)

    def hold_out_by_name(self) -> None:
        """Move files such as data/test-00000.parquet from the training files to their splits."""
        held = find_held_out(self.splits["train"])
        train = [source for source in self.splits["train"] if source not in held]
        splits = self.splits | {"train": train}
        for split in ("valid", "test"):
            files = [source for source in held if held[source] == split]
            if not files:
                continue
            log.info(f"held out by name ({split}): {listed([source.name for source in files])}")
            self.found[split] = self.found.get(split, []) + files
            is_replaced = split == "valid" and self.o.valid_data
            if not is_replaced:
                splits[split] = splits.get(split, []) + files
        self.splits = {split: splits[split] for split in ORDER if split in splits}
        self.held_out += [source.path for source in (*held, *splits.get("valid", ()), *splits.get("test", ()))]
        self.skip(PASSED_OVER, beside_splits(train, list(held)))

    def skip_unusable(self) -> None:
        """Binary files, archives, failed downloads and the like."""
        reasons = {found.skipped_as for found in self.types.values() if found.skipped_as}
        for reason in sorted(reasons):
            unusable = [source for source in self.files if self.types[source].skipped_as == reason]
            self.skip_or_refuse(reason, {source: self.types[source].problem for source in unusable})

    def keep_one_content(self) -> str:
        """A corpus is all text, all token ids or all chats. Returns which, and skips the files of the other two."""
        sizes: Counter[str] = Counter()
        for source in self.splits["train"] or self.files:
            sizes[self.types[source].content] += self.types[source].size or 1  # an empty file counts too
        content = "ids" if sizes["ids"] > sizes["text"] else "text"
        if self.o.dataset == "chat":
            content = "chats"

        for other, name in _CONTENTS.items():
            if other == content:
                continue
            if other == "chats":
                remedy = "To fine-tune on them, add --dataset=chat and --base_model"
            elif content == "chats":
                remedy = "Chats come as JSON, Parquet or Arrow; for anything else, leave out --dataset=chat"
            else:
                remedy = "Give the splits in one form, or name the files with a glob"
            problem = f"holds {name}, not {_CONTENTS[content]}. {remedy}."
            files = [source for source in self.files if self.types[source].content == other]
            self.skip_or_refuse(f"file(s) of {name}", {source: f"{source.path} {problem}" for source in files})
        return content

    def drop_empty_splits(self) -> None:
        needed = ("train", "valid") if self.o.valid_data else ("train",)
        self.splits = {split: files for split, files in self.splits.items() if files or split in needed}

    def _add_splits_that_were_passed_over(self) -> None:
        """find_sources() knows few names of splits: beside train.jsonl, it passes over eval.jsonl. Take those back."""
        valid = {source.path for source in self.splits.get("valid", ())}  # --valid_data may have been passed over too
        entries = [entry for entry in self.skipped.get(PASSED_OVER, []) if entry not in valid]
        held = self._held_out_among(entries)
        self.held_out += [source.path for source in held]

        wanted = [source for source in held if held[source] not in self.splits]
        taken = set()
        for source, may_be_data in zip(wanted, self._remembered(wanted, _may_be_data), strict=True):
            if may_be_data:
                name = os.path.relpath(source.path, self.splits["train"][0].root)  # as a checkpoint must list it
                self.splits.setdefault(held[source], []).append(source._replace(name=name))
                taken.add(source.path)

        # Where a folder is now read in part, the log must name its other files, and not the folder.
        opened = {folder for path in taken for folder in path.parents}
        left = [entry for entry in entries if entry not in opened]
        left += walk([entry for entry in entries if entry in opened], self.skipped, set())
        self.skipped[PASSED_OVER] = [path for path in left if path not in taken]

    def _held_out_among(self, entries: list[Path]) -> dict[Source, str]:
        """file -> split, for the held-out files in and below the entries that have a training file's ending."""
        train = self.splits["train"]
        endings = {suffix(source.path) for source in train}
        others = []
        for entry in entries:
            if split_named(Source(entry, entry.name, chosen=False)) in ("valid", "test"):
                paths = [path for path in files_in([entry]) if suffix(path) in endings]
                others += [Source(path, path.relative_to(entry.parent).as_posix(), chosen=False) for path in paths]
        held = find_held_out([*train, *others]) if others else {}
        return {source: held[source] for source in others if source in held}

    def _may_be_metadata(self, source: Source) -> bool:
        is_settings = self.types[source].is_raw_json and suffix(source.path) == ".json"
        return not source.chosen and (is_settings or bool(METADATA.fullmatch(source.path.name)))

    def _remembered(self, files: list[Source], look: Callable[[Source, ReadOptions], Any]) -> list[Any]:
        how = ReadOptions(self.o.encoding, self.o.text_field, self.o.dataset)
        key = how, look.__name__, self._code
        return remembered(files, self.cache, key, lambda source: look(source, how))

    def skip(self, reason: str, files: Iterable[Source]) -> None:
        unwanted = dict.fromkeys(files)  # a set that keeps their order
        for source in unwanted:
            self.skipped[reason].append(source.path)
        self.splits = {split: [s for s in found if s not in unwanted] for split, found in self.splits.items()}

    def skip_or_refuse(self, reason: str, problems: dict[Source, str]) -> None:
        """A file that the user has named is refused. Any other is skipped, and noted as missed."""
        for source, problem in problems.items():
            if source.chosen:
                raise Refusal(problem)
            if not METADATA.fullmatch(source.path.name):
                self.missed[source.path] = Missed(self.types[source].size, source.path, problem)
        self.skip(reason, problems)


def _may_be_data(source: Source, how: ReadOptions) -> bool:
    """True for a Git LFS pointer, which stands for data. False for records without text, as in eval_results.jsonl."""
    try:
        return type_of(source, how).skipped_as != NO_DATA
    except Refusal:
        return False

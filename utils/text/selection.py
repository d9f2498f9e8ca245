"""Which of the files are read. The model never trains on other text than the user meant, without a word."""

import logging
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal
from .cache import cache_folder
from .code_key import code_key
from .decoding import suffix, unpacked
from .forms import SHARDS, Form, Reading, form_of
from .held_out import find_held_out, split_named
from .sources import ORDER, PASSED_OVER, SPLIT_NAME, Skipped, Source, find_sources, listed, walk
from .survey import remembered, sha256_of, stamps

log = logging.getLogger("samebits")

# What comes with a data set and is no part of it. Among plain text, a README is text like any other.
_METADATA = re.compile(
    r"(readme|licen[cs]e|citation)\b.*|(dataset_infos?|dataset_dict|state)\.json|meta\.pkl|cache-\w+\.arrow"
    r"|.*\.(idx|dvc|md5|sha\d+)|(md5|sha\d+)sums(\.txt)?",
    re.IGNORECASE,
)
_LITTER = re.compile(r"(.*/)?(__pycache__/.*|desktop\.ini|thumbs\.db|.*:zone\.identifier)", re.IGNORECASE)
_RECORDS_ARE = "Records are read from .json and .jsonl files that have the --text_field"
_CALLED = {"text": "text", "ids": "token ids", "chats": "chats"}


class Selection(NamedTuple):
    sources: dict[str, list[Source]]  # split -> the files to read
    hashes: dict[Source, str]  # of text. Token files are hashed when their ids are checked.
    stamps: dict[Source, tuple[int, ...]]  # from before they were looked at
    are_ids: bool = False

    @property
    def files(self) -> list[Source]:
        return [source for files in self.sources.values() for source in files]


def select(o: Namespace, held_elsewhere: Iterable[Path] = ()) -> Selection:
    """The files of o.data and o.valid_data. It says which it skips, and refuses if those outweigh the rest."""
    files = _Files(o)
    files.skip_unusable()
    files.skip_metadata()
    files.hold_out_by_name(keep_valid=not o.valid_data)
    content = files.keep_one_content(("chats",) if o.dataset == "chat" else ("text", "ids"))
    files.skip_copies(content, held_elsewhere)
    files.skipped.report()
    files.check_weight(o, content)
    files.warn(o)
    return Selection(files.splits, files.hashes, files.stamps, are_ids=content == "ids")


def holds_chats(o: Namespace) -> bool:
    """Whether that is what most of o.data is."""
    return _Files(Namespace(**vars(o) | {"dataset": None})).heaviest(("text", "ids", "chats")) == "chats"


def _split_of(path: Path) -> str | None:
    return split_named(Source(path, path.name, False))


class _Files:
    """All that the options cover. Each method takes some files out of `splits`."""

    def __init__(self, o: Namespace) -> None:
        self.skipped = Skipped()
        self.splits = find_sources(o.data, o.valid_data, o.dataset, self.skipped)
        self.cache = cache_folder(o.cache_dir)
        files = self.all()
        self.stamps = dict(zip(files, stamps(files), strict=True))
        how = Reading(o.encoding, o.text_field, o.dataset)
        forms = remembered(files, self.cache, (how, code_key(__package__, "forms")), lambda s: form_of(s, how))
        self.forms = {source: Form(*form) for source, form in zip(files, forms, strict=True)}
        self.hashes: dict[Source, str] = {}
        self.missed: list[tuple[int, str]] = []  # skipped files that the user may have meant: their size and problem

    def all(self) -> list[Source]:
        return [source for files in self.splits.values() for source in files]

    def size(self, files: Iterable[Source]) -> int:
        return sum(self.forms[source].size for source in files)

    def skip(self, reason: str, is_skipped: Callable[[Source], object], splits: Iterable[str] = ORDER) -> None:
        for split in [split for split in splits if split in self.splits]:
            for source in filter(is_skipped, self.splits[split]):
                self.skipped.add(reason, source.path)
            self.splits[split] = [source for source in self.splits[split] if not is_skipped(source)]

    def skip_unusable(self) -> None:
        self.skip("file(s) left by Python or Windows", lambda s: not s.chosen and _LITTER.fullmatch(s.name))
        for reason in sorted({form.content for form in self.forms.values() if form.problem}):
            self._miss(reason, {s: self.forms[s].problem for s in self.all() if self.forms[s].content == reason})

    def _miss(self, reason: str, problems: dict[Source, str]) -> None:
        for source, problem in problems.items():
            if source.chosen:
                raise Refusal(problem)
            if not _METADATA.fullmatch(source.path.name):
                self.missed.append((self.forms[source].size, problem))
        self.skip(reason, problems.get)

    def skip_metadata(self) -> None:
        def is_metadata(source: Source) -> bool:
            is_settings = self.forms[source].is_raw_json and suffix(source.path) == ".json"
            return not source.chosen and bool(is_settings or _METADATA.fullmatch(source.path.name))

        data = [source for source in self.all() if not is_metadata(source)]
        structured = [s for s in data if self.forms[s].is_records or self.forms[s].content == "ids"]
        is_saved_data_set = any(source.path.name.startswith("dataset_info") for source in self.all())
        if 2 * self.size(structured) > self.size(data) or is_saved_data_set:
            self.skip("file(s) of metadata", is_metadata)

    def hold_out_by_name(self, keep_valid: bool) -> None:
        held = find_held_out(self.splits["train"])
        if not held:
            return
        self.splits["train"] = [source for source in self.splits["train"] if source not in held]
        for split in ("valid", "test"):
            found = [source for source in held if held[source] == split]
            if found:
                log.info(f"held out by name ({split}): {listed([source.name for source in found])}")
            if found and (split == "test" or keep_valid):
                self.splits[split] = self.splits.get(split, []) + found
        self.splits = {split: self.splits[split] for split in ORDER if split in self.splits}
        # A third file beside train.csv and test.csv may well hold both.
        with_train = {source.path.parent for source in self.splits["train"] if split_named(source) == "train"}
        with_splits = with_train & {source.path.parent for source in held}
        self.skip(PASSED_OVER, lambda s: s.path.parent in with_splits and split_named(s) != "train", ["train"])

    def heaviest(self, contents: tuple[str, ...]) -> str:
        sizes: Counter[str] = Counter()
        for source in self.splits["train"] or self.all():
            sizes[self.forms[source].content] += 1 + self.forms[source].size
        return max(contents, key=sizes.__getitem__)

    def keep_one_content(self, contents: tuple[str, ...]) -> str:
        """A corpus is all text, all token ids or all chats."""
        content = self.heaviest(contents)
        for other in [other for other in _CALLED if other != content]:
            remedy = "Give the splits in one form, or name the files with a glob"
            if other == "chats":
                remedy = "To fine-tune on them, add --dataset=chat and --base_model"
            elif content == "chats":
                remedy = "Chats come as JSON, Parquet or Arrow; for anything else, leave out --dataset=chat"
            problem = f"holds {_CALLED[other]}, not {_CALLED[content]}. {remedy}."
            found = [source for source in self.all() if self.forms[source].content == other]
            self._miss(f"file(s) of {_CALLED[other]}", {source: f"{source.path} {problem}" for source in found})
        return content

    def skip_copies(self, content: str, held_elsewhere: Iterable[Path]) -> None:
        """They would be trained on twice, or though they are held out."""
        plain = {source.path for source in self.all() if source.path == unpacked(source.path)}
        self.skip(
            "compressed file(s) beside their content", lambda s: s.path not in plain and unpacked(s.path) in plain
        )
        files = self.all()
        if content != "ids":
            hashes = remembered(files, self.cache, "sha256", lambda source: sha256_of(source.path))
            self.hashes = dict(zip(files, hashes, strict=True))

        def identity(source: Source) -> object:
            return self.hashes.get(source) or source.path.resolve()

        held = {identity(source) for split in ("valid", "test") for source in self.splits.get(split, ())}
        held.update(map(sha256_of, held_elsewhere))
        if any(identity(source) not in held for source in self.splits["train"]):
            self.skip("copies of held-out files", lambda source: identity(source) in held, ["train"])
        elif self.size(self.splits["train"]):
            log.warning("the training files are copies of held-out ones, so those measure only what was memorised")

    def check_weight(self, o: Namespace, content: str) -> None:
        missed = list(self.missed)
        for path in self._passed_over_in_doubt(content):
            problem = f"{path} lies beside files that are named as splits, and then only one set of those is read."
            missed.append((path.stat().st_size, problem))
        weight, read = sum(size for size, _ in missed), self.size(self.all())
        if weight > read:
            glob = f" To train on the rest, name it with a glob in quotes, such as '{o.data}/**/*.txt'."
            raise Refusal(
                f"--data={o.data}: the files that are skipped ({weight:,} bytes) outweigh those that are read "
                f"({read:,}). The largest: {max(missed)[1]}{glob if read and Path(o.data).is_dir() else ''}"
            )

    def _passed_over_in_doubt(self, content: str) -> list[Path]:
        """A set of splits says what the data is, unless there is a second set. A lone train.txt says less."""
        entries = self.skipped.paths.get(PASSED_OVER, [])
        if len(self.splits) > 1:
            entries = [entry for entry in entries if entry.is_file() and _split_of(entry) == "train"]

        def may_be_meant(path: Path) -> bool:
            is_source_of_ids = content == "ids" and suffix(path) not in SHARDS
            is_no_data = _METADATA.fullmatch(path.name) or _LITTER.fullmatch(path.as_posix())
            return not (is_source_of_ids or is_no_data or self._is_other_form_of_a_split(path))

        return list(filter(may_be_meant, walk(entries, Counter(), set())))

    def _is_other_form_of_a_split(self, path: Path) -> bool:
        """As train.csv is beside train.jsonl, and ptb.char.train.txt beside ptb.train.txt."""
        if not self.splits["train"] or not _split_of(path):
            return False
        read = self.splits["train"][0].path
        name = SPLIT_NAME.fullmatch(read.name)
        extends_prefix = name and name["prefix"] and path.name.startswith(name["prefix"])
        return suffix(path) != suffix(read) or bool(extends_prefix)

    def warn(self, o: Namespace) -> None:
        """Of what is read, but may not be what the user meant."""
        train = self.splits["train"]
        suspects = [source.name for source in train if split_named(source) in ("valid", "test")]
        if suspects and not o.eval and not Path(o.data or "").is_file():
            log.warning(f"trained on, though named as if held out: {listed(suspects)}. --valid_data holds files out")
        if as_text := [source.name for source in self.all() if self.forms[source].is_raw_json]:
            log.warning(f"JSON that is read as plain text, markup and all: {listed(as_text)}. {_RECORDS_ARE}")
        if o.text_field and not any(self.forms[source].is_records for source in self.all()):
            log.warning(f"--text_field={o.text_field} has no effect: no file of {o.data} holds records")

        parts = defaultdict(set)
        for source in self.all():
            if match := re.fullmatch(r"(.*?)(\d+)-of-(\d{1,9})\b.*", source.name):
                parts[match[1], match[3]].add(match[2])
        for (stem, total), numbers in parts.items():
            if len(numbers) < int(total):
                log.warning(f"only {len(numbers)} of the {int(total)} files {stem}*-of-{total} are read")

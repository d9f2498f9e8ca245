"""Which of the files are read. The model never trains on other text than the user meant, without a word."""

import hashlib
import logging
import os
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Refusal
from ..run.checkpoint import is_state_file
from . import doubts
from .cache import cache_folder
from .code_key import code_key
from .decoding import read_bytes, suffix, unpacked
from .forms import CODE, NO_DATA, SHARDS, STRUCTURED, Form, Reading, form_of
from .held_out import beside_splits, find_held_out, split_named
from .sources import BROKEN, ORDER, PASSED_OVER, REPLACED, SPLITS, Skipped, Source, find_sources, listed, walk
from .survey import hashes_of, remembered, stamps

log = logging.getLogger("samebits")

# What comes with a data set and is no part of it. Among plain text, a README is text like any other.
_METADATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.(md|txt|rst|cff|bib))?|package-lock\.json"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"  # of `datasets`
    r"|meta\.pkl|.*\.idx|.*(_indexmap_.*|_idx|_index)\.npy"  # of nanoGPT and Megatron
    r"|.*\.(dvc|md5|sha\d+)|(md5|sha\d+)sums(\.txt)?",
    re.IGNORECASE,
)
_LITTER = re.compile(r"(.*/)?(__pycache__/.*|desktop\.ini|thumbs\.db|.*:zone\.identifier|wget-log.*)", re.IGNORECASE)
_CARDS = "dataset_info.json", "dataset_infos.json"
_LEFT_BY_HUB = ".cache", ".gitattributes"  # in a download, and in a clone
_CONTENTS = {"text": "text", "ids": "token ids", "chats": "chats"}


class Selection(NamedTuple):
    sources: dict[str, list[Source]]  # split -> the files to read
    hashes: dict[Source, str]  # of text. Token files are hashed when their ids are checked.
    stamps: dict[Source, tuple[int, ...]]  # from before they were looked at
    are_ids: bool = False
    held_out: tuple[Path, ...] = ()  # files of which no copy may be trained on

    @property
    def files(self) -> list[Source]:
        return [source for files in self.sources.values() for source in files]


def select(o: Namespace, held_elsewhere: Iterable[Path] = ()) -> Selection:
    """The files of o.data and o.valid_data. It says which it skips, and refuses if those outweigh the rest."""
    files = _Files(o, held_elsewhere)
    files.skip_metadata()
    files.hold_out_by_name()
    files.skip_unusable()
    content = files.keep_one_content()
    files.skip_compressed_twins()
    files.skipped.report()
    try:
        files.check_weight(content)
        files.check_splits()
    except Refusal as refusal:
        is_resume = is_data_of_run(o) and not o.eval
        if not is_resume:
            raise
        log.warning(refusal)  # a resume compares the hashes of what is read, so skipped files need not stop it
    files.drop_empty_splits()
    doubts.check(o, files.splits, files.forms)

    selection = Selection(files.splits, {}, files.stamps, content == "ids", tuple(files.held_out))
    if selection.are_ids:
        return selection
    hashes = dict(zip(selection.files, hashes_of(selection.files, files.cache), strict=True))
    return without_copies(selection._replace(hashes=hashes), files.cache)


def is_data_of_run(o: Namespace) -> bool:
    """Whether the run that is resumed or evaluated was trained on o.data. run/start.py sets o.trained_on."""
    return bool(o.data) and os.path.abspath(o.data) in getattr(o, "trained_on", ())


def without_copies(files: Selection, cache: Path) -> Selection:
    """Without the training files that are held out too, under another name. They must have their hashes."""
    known = {source.path: sha256 for source, sha256 in files.hashes.items()}
    unknown = [Source(path, path.name, False) for path in files.held_out if path not in known]
    held = {*hashes_of(unknown, cache), *(known[path] for path in files.held_out if path in known)}
    train = files.sources["train"]
    copies = [source for source in train if files.hashes[source] in held]
    if not copies:
        return files
    if copies == train:  # as in a test of overfitting
        names = listed([str(source.path) for source in copies])
        log.warning(f"the training files ({names}) are held out too, so the loss on them shows only what was memorised")
        return files._replace(held_out=())
    log.info(f"skipped {len(copies):,} copies of held-out files: {listed([str(source.path) for source in copies])}")
    return files._replace(sources=files.sources | {"train": [s for s in train if files.hashes[s] not in held]})


def _has_metadata_name(path: Path) -> bool:
    return bool(_METADATA.fullmatch(path.name))


def _split_of(path: Path) -> str | None:
    return split_named(Source(path, path.name, False))


def _may_be_data(source: Source, how: Reading) -> bool:
    """A download's placeholder may be. Records without text, such as eval_results.jsonl, are not."""
    try:
        return form_of(source, how).skipped_as != NO_DATA
    except Refusal:
        return False


def _unpacked_hash(source: Source, how: Reading) -> str | None:
    """None for a file that is cut off or damaged."""
    digest = hashlib.sha256()
    try:
        for block in read_bytes(source.path):
            digest.update(block)
    except Refusal:
        return None
    return digest.hexdigest()


class _Missed(NamedTuple):
    """A skipped file that the user may have meant."""

    size: int
    path: Path
    problem: str


class _Files:
    """All that the options cover. select() narrows `splits` down, step by step."""

    def __init__(self, o: Namespace, held_elsewhere: Iterable[Path]) -> None:
        self.o, self.cache = o, cache_folder(o.cache_dir)
        self.code = code_key(__package__, "selection")
        self.skipped = Skipped()
        self.splits = find_sources(o.data, o.valid_data, o.dataset, self.skipped)
        self.held_out = [*held_elsewhere, *self.skipped.paths.get(REPLACED, ())]
        self.missed: dict[Path, _Missed] = {}
        self._take_back_held_out()
        self.found = dict(self.splits)  # with the files that turn out to be unusable

        files = self.all()
        self.stamps = dict(zip(files, stamps(files), strict=True))
        forms = self._look_at(files, form_of)
        self.forms = {source: Form(*form) for source, form in zip(files, forms, strict=True)}

    def _take_back_held_out(self) -> None:
        """find_sources() knows fewer names of splits than held_out.py: it passes over eval.jsonl beside train.jsonl."""
        valid = {source.path for source in self.splits.get("valid", ())}  # --valid_data may have been passed over too
        entries = [entry for entry in self.skipped.paths.get(PASSED_OVER, []) if entry not in valid]
        held = self._held_out_among(entries)
        self.held_out += [source.path for source in held]

        wanted = [source for source in held if held[source] not in self.splits]
        taken = set()
        for source, may_be_data in zip(wanted, self._look_at(wanted, _may_be_data), strict=True):
            if may_be_data:
                self.splits.setdefault(held[source], []).append(source)
                taken.add(source.path)

        # Of a folder that is read in part, the other files are still passed over.
        opened = {folder for path in taken for folder in path.parents}
        left = [entry for entry in entries if entry not in opened]
        left += walk([entry for entry in entries if entry in opened], self.skipped, set())
        self.skipped.paths[PASSED_OVER] = [path for path in left if path not in taken]

    def _held_out_among(self, entries: list[Path]) -> dict[Source, str]:
        """file -> split, for the files in and below the entries that have a training file's ending."""
        train = self.splits["train"]
        endings = {suffix(source.path) for source in train}
        others = [
            Source(path, path.relative_to(entry.parent).as_posix(), False)
            for entry in entries
            if _split_of(entry) in ("valid", "test")
            for path in walk([entry], Counter(), set())
            if suffix(path) in endings
        ]
        held = find_held_out([*train, *others]) if others else {}
        return {source: held[source] for source in others if source in held}

    def _look_at(self, files: list[Source], look: Callable[[Source, Reading], Any]) -> list[Any]:
        how = Reading(self.o.encoding, self.o.text_field, self.o.dataset)
        key = how, look.__name__, self.code
        return remembered(files, self.cache, key, lambda source: look(source, how)) if files else []

    def all(self) -> list[Source]:
        return [source for files in self.splits.values() for source in files]

    def size(self, files: Iterable[Source]) -> int:
        return sum(self.forms[source].size for source in files)

    def skip(self, reason: str, files: Iterable[Source]) -> None:
        unwanted = dict.fromkeys(files)
        for source in unwanted:
            self.skipped.add(reason, source.path)
        self.splits = {split: [s for s in found if s not in unwanted] for split, found in self.splits.items()}

    def skip_or_refuse(self, reason: str, problems: dict[Source, str]) -> None:
        for source, problem in problems.items():
            if source.chosen:
                raise Refusal(problem)
            if not _has_metadata_name(source.path):
                self.missed[source.path] = _Missed(self.forms[source].size, source.path, problem)
        self.skip(reason, problems)

    def skip_metadata(self) -> None:
        self.skip("stray file(s) of tools", [s for s in self.all() if not s.chosen and _LITTER.fullmatch(s.name)])

        def may_be_metadata(source: Source) -> bool:
            is_settings = self.forms[source].is_raw_json and suffix(source.path) == ".json"
            return not source.chosen and (is_settings or _has_metadata_name(source.path))

        data = [source for source in self.all() if not may_be_metadata(source)]
        structured = [s for s in data if self.forms[s].is_records or self.forms[s].content == "ids"]
        has_card = any(source.path.name in _CARDS for source in self.all())
        if has_card or 2 * self.size(structured) > self.size(data):
            scripts = [source for source in data if not source.chosen and suffix(source.path) in (".py", ".sh")]
            has_card_at_top = any(source.name in _CARDS for source in self.all())
            are_loading_scripts = has_card_at_top or len(scripts) <= 2  # rather than code to train on
            self.skip("file(s) of metadata", filter(may_be_metadata, self.all()))
            if are_loading_scripts:
                self.skip("file(s) of metadata", scripts)

    def hold_out_by_name(self) -> None:
        held = find_held_out(self.splits["train"])
        train = [source for source in self.splits["train"] if source not in held]
        splits = self.splits | {"train": train}
        for split in ("valid", "test"):
            found = [source for source in held if held[source] == split]
            if found:
                log.info(f"held out by name ({split}): {listed([source.name for source in found])}")
            if found and not (split == "valid" and self.o.valid_data):
                splits[split] = splits.get(split, []) + found
        for source, split in held.items():
            self.found[split] = [*self.found.get(split, ()), source]
        self.splits = {split: splits[split] for split in ORDER if split in splits}
        self.held_out += [source.path for source in (*held, *splits.get("valid", ()), *splits.get("test", ()))]
        beside = beside_splits(train, list(held))
        self.skip(PASSED_OVER, [source for source in train if source in beside])

    def skip_unusable(self) -> None:
        for reason in sorted({form.skipped_as for form in self.forms.values() if form.skipped_as}):
            unusable = [source for source in self.all() if self.forms[source].skipped_as == reason]
            self.skip_or_refuse(reason, {source: self.forms[source].problem for source in unusable})

    def keep_one_content(self) -> str:
        """A corpus is all text, all token ids or all chats."""
        sizes: Counter[str] = Counter()
        for source in self.splits["train"] or self.all():
            sizes[self.forms[source].content] += self.forms[source].size or 1  # an empty file has a say too
        content = "chats" if self.o.dataset == "chat" else max(("text", "ids"), key=sizes.__getitem__)
        for other in [other for other in _CONTENTS if other != content]:
            remedy = "Give the splits in one form, or name the files with a glob"
            if other == "chats":
                remedy = "To fine-tune on them, add --dataset=chat and --base_model"
            elif content == "chats":
                remedy = "Chats come as JSON, Parquet or Arrow; for anything else, leave out --dataset=chat"
            problem = f"holds {_CONTENTS[other]}, not {_CONTENTS[content]}. {remedy}."
            found = [source for source in self.all() if self.forms[source].content == other]
            self.skip_or_refuse(f"file(s) of {_CONTENTS[other]}", {s: f"{s.path} {problem}" for s in found})
        return content

    def skip_compressed_twins(self) -> None:
        """Of a.txt and a.txt.gz, the held-out one is read, or else the first. If they differ, both are."""
        twins = []
        for split, files in self.splits.items():
            plain = {source.path: source for source in files if source.path == unpacked(source.path)}
            packed = [source for source in files if source.path not in plain and unpacked(source.path) in plain]
            expected = hashes_of([plain[unpacked(source.path)] for source in packed], self.cache)
            for source, found, sha256 in zip(packed, self._look_at(packed, _unpacked_hash), expected, strict=True):
                if found is None:
                    problem = f"{source.path} is cut off or damaged. Write it again, or remove it."
                    self.skip_or_refuse("damaged compressed file(s)", {source: problem})
                elif found == sha256:
                    twins.append(source)
                else:
                    log.warning(f"{source.path} and {unpacked(source.path).name} differ, so both are read")
            if split == "train":
                held = {os.path.abspath(path) for path in self.held_out}
                names = {unpacked(Path(path)) for path in held}
                others = [source for source in files if os.path.abspath(source.path) not in held]
                twins += [source for source in others if unpacked(Path(os.path.abspath(source.path))) in names]
        self.skip("file(s) that are also there in another compression", twins)

    def check_weight(self, content: str) -> None:
        missed = [*self.missed.values(), *self._passed_over(content), *self._broken_links()]
        read = self.size(self.all())
        if sum(file.size for file in missed) > read:  # only then, as this opens them: --save_state_fn may write here
            missed = [file for file in missed if not is_state_file(file.path)]
        if sum(file.size for file in missed) <= read:
            return
        message = (
            f"{self.o.data}: the files that are skipped outweigh the {read:,} bytes that are read. "
            f"The largest, of {max(missed).size:,} bytes or more: {max(missed).problem}"
        )
        if max(missed).path in self.missed and self.splits["train"] and os.path.isdir(self.o.data):
            ending = max(self.splits["train"], key=lambda source: self.forms[source].size).path.suffix
            message += f" Or name the files that you mean with a glob in quotes, such as '{self.o.data}/**/*{ending}'."
        raise Refusal(message)

    def _passed_over(self, content: str) -> Iterable[_Missed]:
        """Beside a set of splits, other files may be the same text again, so they count half."""
        for path in walk(self.skipped.paths.get(PASSED_OVER, []), Counter(), set()):
            is_text_of_ids = content == "ids" and suffix(path) not in SHARDS
            is_no_data = _has_metadata_name(path) or _LITTER.fullmatch(path.as_posix()) or suffix(path) in CODE
            if not (is_text_of_ids or is_no_data or self._is_other_form_of_a_split(path)):
                problem = f"{path} lies beside files that are named as splits, and then only one set of those is read."
                problem += " Move it out of the folder, or rename those."
                yield _Missed(path.stat().st_size // (2 if len(self.splits) > 1 else 1), path, problem)

    def _is_other_form_of_a_split(self, path: Path) -> bool:
        """As train.csv is beside train.jsonl, and ptb.char.train.txt beside ptb.train.txt."""
        read = self.splits["train"][0].path if self.splits["train"] else None
        if not (read and path.parent == read.parent and _split_of(path)):
            return False
        first_word = path.name.partition(".")[0]
        if first_word.lower() in SPLITS:
            return suffix(path) != suffix(read)
        return read.stem.startswith(f"{first_word}.")

    def _broken_links(self) -> Iterable[_Missed]:
        """git-annex has the size in the link. Of others it is unknown."""
        for path in filter(Path.is_symlink, self.skipped.paths.get(BROKEN, ())):
            if size := re.search(r"annex/objects/.*-s(\d+)--", os.readlink(path)):
                yield _Missed(
                    int(size[1]), path, f"{path} is a placeholder of git-annex. Fetch it with `git annex get`."
                )

    def check_splits(self) -> None:
        """That no split has lost all its data."""
        train = self.splits["train"]
        is_from_hub = any(path.name in _LEFT_BY_HUB for paths in self.skipped.paths.values() for path in paths)
        has_own_splits = len(self.splits) > 1 and not self.o.valid_data
        lacks_files = self.missed or self.skipped[BROKEN] or is_from_hub or has_own_splits
        is_card_alone = train and all(_has_metadata_name(source.path) for source in train)
        if is_card_alone and lacks_files and not os.path.isfile(self.o.data):
            raise Refusal(
                f"{self.o.data} has nothing to read but {listed([source.name for source in train])}. Is the download "
                "complete? To train on such a file, name it."
            )
        endings = {suffix(source.path) for source in train}
        for split in [split for split in self.splits if split != "train" and not self.splits[split]]:
            is_named = split == "valid" and self.o.valid_data
            for path in (source.path for source in self.found[split]):
                is_lost = path in self.missed and (self.missed[path].size or suffix(path) in STRUCTURED)
                if is_lost and (is_named or suffix(path) in endings):
                    raise Refusal(self.missed[path].problem)
            if is_named and self.size(self.found[split]):
                raise Refusal(f"--valid_data={self.o.valid_data} has no file of data. Name the file that you mean.")

    def drop_empty_splits(self) -> None:
        needed = ("train", "valid") if self.o.valid_data else ("train",)
        self.splits = {split: files for split, files in self.splits.items() if files or split in needed}

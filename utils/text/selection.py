"""Choose the files to read, by the rule in docs/data.md."""

import hashlib
import os
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal, log
from .cache import cache_folder
from .decoding import read_bytes, suffix, unpacked
from .file_types import CODE, DATA, UNFINISHED, FileType, is_metadata, is_source_tree, types_of
from .held_out import UNNAMED, splits_of
from .sources import BROKEN, ORDER, Skipped, Source, covered, listed
from .staging import Reader, read_documents
from .survey import Hashed, hashed, remembered

_OR_GLOB = "Or name the files that you mean, with a glob in quotes."

_Splits = dict[Source, str]  # file -> its split
_Types = dict[Source, FileType]


class Selection(NamedTuple):
    sources: dict[str, list[Source]]  # split -> the files to read
    are_ids: bool
    hashed: dict[Path, Hashed] = {}  # see with_hashes()
    held_out: tuple[Path, ...] = ()  # files of which no copy may be trained on
    read: Reader = read_documents
    is_resume: bool = False

    @property
    def paths(self) -> list[Path]:
        return [source.path for sources in self.sources.values() for source in sources]


def select(o: Namespace, held_elsewhere: Iterable[Path] = (), is_resume: bool = False) -> Selection:
    """The files of o.data and o.valid_data. `held_elsewhere` are more files whose copies must not be trained on.

    A resume is refused nothing here, since it compares the hashes of what is read.
    """
    skipped = Skipped()
    found, held_out = _by_split(o, list(held_elsewhere), skipped)
    is_tree = is_source_tree(found) and o.dataset != "chat"
    types = types_of(list(found), o, is_tree)
    files = _of_one_kind(types, is_tree, o, skipped)

    problems = [*_unread(found, types, files, is_tree), *_gaps(found, files, o), *_not_as_asked(found, types, files, o)]
    if not is_tree:
        broken = [path for path in skipped[BROKEN] if suffix(path) in DATA]
        problems += [f"{path} is a broken link or a special file. Fetch the data again. {_OR_GLOB}" for path in broken]
    for versions in _versions(files, held_out, is_tree):
        paths = [source.path for source in versions]
        if len({sha256 for _, sha256 in remembered(paths, cache_folder(o.cache_dir), "unpacked", _unpacked_hash)}) > 1:
            problems.append(f"{paths[0]} and {paths[1]} differ, but may overlap. Remove one. {_OR_GLOB}")
        else:
            skipped["copies in another compression"] += paths[1:]
            files = [source for source in files if source not in versions[1:]]
    skipped.report()
    if problems and not is_resume:
        raise Refusal(problems[0])

    splits = {split: [source for source in files if found[source] == split] for split in ORDER}
    splits = {split: sources for split, sources in splits.items() if sources or split == "train"}
    are_ids = any(types[source].kind == "ids" for source in files)
    return with_hashes(Selection(splits, are_ids, held_out=tuple(held_out), is_resume=is_resume), o)


def _by_split(o: Namespace, held_elsewhere: list[Path], skipped: Skipped) -> tuple[_Splits, list[Path]]:
    """The files that their names do not rule out, and all that are held out."""
    files = covered(o.data, "--data", skipped)
    named = splits_of(files, o.data, o.dataset)
    held = [source for source, split in named.items() if split in ("valid", "test")]
    if held:
        log.info(f"held out by name: {listed([f'{source.name} ({named[source]})' for source in held])}")

    valid = covered(o.valid_data, "--valid_data", skipped) if o.valid_data else []
    given = {source.path.resolve() for source in valid}
    splits = {}
    for source in files:
        split = named.get(source)
        if given and source.path.resolve() in given:
            continue
        if split is None or (split == UNNAMED and any(map(source.path.samefile, held_elsewhere))):
            skipped["file(s) beside the splits"].append(source.path)
        elif split == "valid" and o.valid_data:
            skipped["validation file(s) that --valid_data replaces"].append(source.path)
        else:
            splits[source] = split
    return splits | dict.fromkeys(valid, "valid"), held_elsewhere + [source.path for source in held + valid]


def _of_one_kind(types: _Types, is_tree: bool, o: Namespace, skipped: Skipped) -> list[Source]:
    """The files to read: all chats, all token ids or all text."""
    kinds = {found.kind for source, found in types.items() if not is_metadata(source)}
    wanted = {"text", "records"}
    if o.dataset == "chat":
        wanted = {"chats"}
    elif "ids" in kinds and not is_tree:  # the text beside them is what they were made from
        wanted = {"ids"}
    is_plain_text = is_tree or kinds & wanted <= {"text"}  # among which a README is text like any other

    files = []
    for source, found in types.items():
        is_script = suffix(source.path) in (".py", ".sh") and not source.chosen
        if (is_metadata(source) or is_script) and not is_plain_text:
            skipped["file(s) of metadata"].append(source.path)
        elif found.kind not in wanted:
            skipped[f"file(s) with {found.kind}"].append(source.path)
        else:
            files.append(source)
    return files


def _unread(found: _Splits, types: _Types, files: list[Source], is_tree: bool) -> Iterator[str]:
    """What is wrong with each file that is like the data, and cannot be read."""
    data = {source for source in files if not is_metadata(source)}
    endings = {suffix(source.path) for source in data}
    like_data = endings.intersection(CODE) if is_tree else endings.union(DATA)
    splits_read = {UNNAMED, *(found[source] for source in data)}
    for source, (kind, problem) in types.items():
        if is_metadata(source):
            continue
        finished = source.path.with_suffix("") if source.path.suffix.lower() in UNFINISHED else source.path
        is_needed = source.chosen or suffix(finished) in like_data
        is_report = kind == "settings" and bool(data)  # as eval_results.json is
        is_all_of_its_split = is_needed and found[source] not in splits_read and not is_report
        if problem and (source in data or (kind == "no data" and (is_needed or not data))):
            yield problem if source.chosen else f"{problem} {_OR_GLOB}"
        elif source not in data and (source.chosen or is_all_of_its_split):
            yield (
                f"{source.path} holds {kind}, so there is nothing to read for the {found[source]} split. A corpus is "
                "all text, all token ids, or all chats (not in CSV). --dataset=plain reads any file as text."
            )


def _not_as_asked(found: _Splits, types: _Types, files: list[Source], o: Namespace) -> Iterator[str]:
    data = [source for source in files if not is_metadata(source)]
    kinds, splits = {types[source].kind for source in data}, {found[source] for source in data}
    if files and not data:
        yield f"{o.data} has nothing to read but {files[0].name}. Is the download complete? To train on that, name it."
    if o.valid_data and "valid" not in splits:
        yield f"--valid_data={o.valid_data} has no file of data. Name the file that you mean."
    if o.text_field and data and kinds.isdisjoint({"records", "ids"}):
        yield f"--text_field={o.text_field}, but no file of {o.data} is read as records. Leave it out."
    texts = [s for s in found if types[s].kind in ("text", "records") and suffix(s.path) in DATA and not is_metadata(s)]
    if kinds == {"ids"} and splits == {"train"} and texts:
        yield f"{o.data} has both text ({texts[0].name}) and token ids ({data[0].name}). Remove either. {_OR_GLOB}"
    if unnamed := [source.name for source in data if found[source] == UNNAMED]:
        yield (
            f"{o.data} has files that are named as splits, and others like them that may hold the same text: "
            f"{listed(unnamed)}. Put a split's word in their names, or give one as --valid_data. {_OR_GLOB}"
        )


def _gaps(found: _Splits, files: list[Source], o: Namespace) -> Iterator[str]:
    """Shards that are named like data-00001-of-00004 must all be in their folder. A glob takes some on purpose."""
    numbers: dict[str, set[tuple[int, str]]] = defaultdict(set)  # the start of their paths -> (total, number)
    for source in files:
        data = o.valid_data if o.valid_data and found[source] == "valid" else o.data
        if data and os.path.isdir(data) and o.dataset != "lm1b":  # which uses two of its 50 held-out files
            for match in re.finditer(r"(\d+)-of-(\d{1,9})\b", source.name):
                numbers[os.path.join(data, source.name[: match.start()])].add((int(match[2]), match[1]))
    for start, shards in numbers.items():
        least, most = min(shards)[0], max(shards)[0]
        if least != most:
            yield f"{start}* count to {least} and to {most}, so some are left from an earlier version. Remove those."
        elif len(shards) < most:
            yield f"only {len(shards)} of the {most} files {start}* are there. Fetch the others. {_OR_GLOB}"


def _versions(files: list[Source], held_out: list[Path], is_tree: bool) -> list[list[Source]]:
    """Groups such as a.txt, a.txt.gz and a.jsonl. A file that is held out comes first."""
    groups = defaultdict(list)
    held = set(map(os.path.abspath, held_out))
    for source in sorted(files, key=lambda source: os.path.abspath(source.path) not in held):
        stem = unpacked(source.path)
        while stem.suffix.lower() in DATA and not is_tree:
            stem = stem.with_suffix("")
        groups[os.path.abspath(stem)].append(source)
    return [group for group in groups.values() if len(group) > 1]


def _unpacked_hash(path: Path) -> str:
    digest = hashlib.sha256()
    for block in read_bytes(path):
        digest.update(block)
    return digest.hexdigest()


def with_hashes(files: Selection, o: Namespace) -> Selection:
    """Hash the files, and leave out each training file that is a copy of a held-out one."""
    if files.are_ids and not files.hashed:  # token files are hashed later, as their ids are checked
        return files
    cache = cache_folder(o.cache_dir)
    files = files._replace(hashed=files.hashed or hashed(files.paths, cache))
    known = files.hashed | hashed([path for path in files.held_out if path not in files.hashed], cache)
    held_hashes = {known[path].sha256 for path in files.held_out}
    train = files.sources.get("train", [])
    copies = [str(source.path) for source in train if known[source.path].sha256 in held_hashes]
    others = [source for source in train if known[source.path].sha256 not in held_hashes]
    if not copies or (not others and (files.is_resume or o.eval)):
        return files
    if not others:
        raise Refusal(f"the training files ({listed(copies)}) are all held out too. Hold out other text, or none.")
    log.info(f"skipped {len(copies):,} copies of held-out files: {listed(copies)}")
    return files._replace(sources=files.sources | {"train": others})

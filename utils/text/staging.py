"""Staging: write the whole corpus to one temporary file of clean UTF-8.

Once its size is known, a part can be held out before any vocabulary is learnt, and workers can each
read a range. The byte 0xFF, which UTF-8 never uses, stands between documents.
"""

import functools
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm import tqdm

from . import readers
from .decoding import END, Documents, read_bytes, read_text
from .sources import RAW_DATASETS, Source

SEPARATOR = b"\xff"
CHUNK = 2**20
HELD_OUT, MAX_HELD_OUT = 0.05, 2**20  # without a validation split: this part of the corpus, this many bytes at most
UNSEPARATED = *RAW_DATASETS, "wt103", "wt2", "ptb", "lm1b"  # their files are joined with no separator


class Span(NamedTuple):
    """A range of the staged file."""

    path: Path
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(self.start)
            return file.read(self.size)

    def cut(self, at: int, window: int, lines: bool = False) -> int:
        """Where to cut the text, at most `window` bytes before `at`, and never inside a character.

        It prefers the end of a word to the end of a line, or with `lines` the other way round.
        """
        start = max(self.start + 1, at - window)
        text = Span(self.path, start, min(at + 1, self.stop)).read()
        after_word = rb".*\S(?= )"  # no token of our own tokenizers spans this point
        after_line = rb".*[\n\xff](?=.)"
        after_character = rb".*(?=[^\x80-\xbf])"
        preferred = (after_line, after_word) if lines else (after_word, after_line)
        for pattern in (*preferred, after_character):
            if match := re.match(pattern, text, re.DOTALL):
                return start + match.end()
        return at

    def chunks(self, size: int = CHUNK) -> Iterator["Span"]:
        start = self.start
        while start < self.stop:
            is_last = start + size >= self.stop
            stop = self.stop if is_last else self.cut(start + size, window=min(size // 2, 4096))
            yield Span(self.path, start, stop)
            start = stop


Reader = Callable[[Path, Namespace], Documents]


def read_documents(path: Path, o: Namespace) -> Documents:
    documents = None if o.dataset == "plain" else readers.documents_in(path, o.encoding, o.text_field or "text")
    return documents or read_text(path, o.encoding)


def write_split(out: BinaryIO, sources: Iterable[Source], read: Reader, o: Namespace, bar: tqdm) -> None:
    separator = b"" if o.dataset in UNSEPARATED else SEPARATOR
    start = out.tell()
    for source in sources:
        if o.dataset in RAW_DATASETS:
            out.writelines(read_bytes(source.path))
            continue
        is_new_document = True
        for text in read(source.path, o):
            if text is END:
                is_new_document = True
            elif text:
                if is_new_document and out.tell() > start:
                    out.write(separator)
                bar.update(out.write(text.encode()))
                is_new_document = False


def stage(path: Path, sources: dict[str, list[Source]], read: Reader, o: Namespace, hold_out: bool) -> dict[str, Span]:
    """Write the splits one after another. With hold_out, the end of "train" becomes the missing splits."""
    spans = {}
    with open(path, "wb") as out, progress_bar("reading", None) as bar:
        for split, files in sources.items():
            start = out.tell()
            write_split(out, files, read, o, bar)
            spans[split] = Span(path, start, out.tell())
    if hold_out:
        spans |= _cut_into_splits(spans["train"], as_published=o.dataset in RAW_DATASETS and "test" not in spans)
    return spans


def _cut_into_splits(text: Span, as_published: bool) -> dict[str, Span]:
    """`as_published` is the 90/5/5 split of enwik8 and text8. Otherwise only a validation split is cut off."""
    splits = {}
    if as_published:
        size = text.size // 20
        splits["test"] = text._replace(start=text.stop - size)
        text = text._replace(stop=text.stop - size)
        at = text.stop - size
    else:
        wanted = max(int(text.size * HELD_OUT), 16)
        size = min(wanted, text.size // 4, MAX_HELD_OUT)
        at = text.cut(text.stop - size, window=size // 4 + 4, lines=True) if size else text.stop
    return splits | {"train": text._replace(stop=at), "valid": text._replace(start=at)}


def progress_bar(title: str, total: int | None) -> tqdm:
    """On a terminal only, and only if the work takes a second."""
    return tqdm(desc=title, total=total, unit="B", unit_scale=True, disable=None, leave=False, delay=1)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_chunks(
    function: Callable[[bytes, bool], Any], text: Span, title: str, chunks: list[Span] | None = None
) -> Iterator[Any]:
    """function(a chunk's bytes, whether it is the last), in order. The chunks do not depend on the number of cores."""
    chunks = chunks or list(text.chunks())
    task = functools.partial(_apply, function, text.stop)
    results = (task(chunk) for chunk in chunks)
    if cores() > 1 and len(chunks) >= 4:  # fewer would not repay starting the workers
        from .parallel import map_in_pool

        results = map_in_pool(task, chunks, min(cores(), len(chunks)))
    with closing(results), progress_bar(title, text.size) as bar:
        for chunk, result in zip(chunks, results, strict=True):
            bar.update(chunk.size)
            yield result


def _apply(function: Callable[[bytes, bool], Any], end: int, chunk: Span) -> Any:
    return function(chunk.read(), chunk.stop == end)

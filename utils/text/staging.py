"""Staging: write the whole corpus to one temporary file of clean UTF-8.

Once its size is known, a part can be held out before any vocabulary is learnt, and workers can each
read a range. The byte 0xFF, which UTF-8 never uses, stands between documents.
"""

import functools
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tqdm import tqdm

from .decoding import END, Documents, has_format, read_bytes, read_text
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
    if o.dataset == "plain" or not has_format(path, o.encoding):
        return read_text(path, o.encoding)
    from .readers import documents_in

    return documents_in(path, o.encoding, o.text_field or "text")


def write_files(out: BinaryIO, sources: list[Source], read: Reader, o: Namespace) -> list[int]:
    """Append one split's text. Returns where each file's part begins."""
    separator = b"" if o.dataset in UNSEPARATED else SEPARATOR
    starts = []
    with progress_bar("reading", None) as bar:
        for source in sources:
            starts.append(out.tell())
            if o.dataset in RAW_DATASETS:
                out.writelines(read_bytes(source.path))
                continue
            is_new_document = True
            for text in read(source.path, o):
                if text is END:
                    is_new_document = True
                elif text:
                    if is_new_document and out.tell() > starts[0]:
                        out.write(separator)
                    bar.update(out.write(text.encode()))
                    is_new_document = False
    return starts


def stage(path: Path, sources: dict[str, list[Source]], read: Reader, o: Namespace, hold_out: bool) -> dict[str, Span]:
    """Write the splits one after another. With hold_out, the end of "train" becomes the missing splits."""
    spans = {}
    with open(path, "wb") as out:
        for split, files in sources.items():
            start = out.tell()
            write_files(out, files, read, o)
            spans[split] = Span(path, start, out.tell())
    if not hold_out:
        return spans
    text = spans["train"]
    if o.dataset in RAW_DATASETS and "test" not in spans:  # the published 90/5/5 split of enwik8 and text8
        size = text.size // 20
        spans["test"] = text._replace(start=text.stop - size)
        at, stop = text.stop - 2 * size, text.stop - size
    else:
        size = min(max(int(text.size * HELD_OUT), 16), text.size // 4, MAX_HELD_OUT)
        at = text.cut(text.stop - size, window=size // 4 + 4, lines=True) if size else text.stop
        stop = text.stop
    return spans | {"train": text._replace(stop=at), "valid": Span(path, at, stop)}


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

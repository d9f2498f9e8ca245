"""Tokenize once. An entry's name is a hash of the content and the code that made it, and cached() makes and opens it.

tokenizer-<key>          a learnt vocabulary; the key covers the text, the kind and the size (vocabularies.py)
tokens-<key>/            <split>.bin and splits.json; the key covers the text and the tokenizer
ids-<key>.bin            the token ids of a file of records (shards.py)
places-<key>.npy         the position of each source file's first token (places.py)
chats-<key>.safetensors  the tokens of chats (finetune/samples.py)
seal-<kind>-<key>        a hash of one of those entries. Without it, the entry is not used
files-<key>.json         the hashes and types of files, by their stamps. It holds its own seal (survey.py)
"""

import itertools
import json
import os
import secrets
import shutil
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import lock
from ..errors import Failure, Refusal, log
from ..files import atomic, write_text
from ..ownership import RUN_MARK
from .code_key import code_key
from .decoding import BLOCK
from .staging import Span, map_chunks
from .survey import Hashed, hashed, key_of, sha256_of, stamp_of, wait_for_clock_tick
from .tokenizers import Tokenizer


class Text(NamedTuple):
    """A corpus that is yet to be read."""

    key: str  # a hash of its files, and of how they are read
    stage: Callable[[Path], dict[str, Span]]  # writes the text to this file, and returns each split's range
    is_raw: bool  # its bytes are never decoded


class Split(NamedTuple):
    tokens: Any  # a slice of it is an array. It is a TokenFile, or the Shards that read as one
    digest: str  # of the tokens
    text_bytes: int | None = None  # the size of the text that they stand for
    unknown: int = 0  # how many are <unk>
    special_names: int = 0  # how often a special token's name, such as <|endoftext|>, was read as plain text
    lost_bytes: int = 0  # of the text, which the tokens do not decode back to. text_bytes leaves them out


class Layout(NamedTuple):
    """Where the ids lie in a file."""

    dtype: str
    length: int
    offset: int = 0  # of the first id, in bytes


class TokenFile:
    """The ids in a file, as they were hashed. The file stays open, so it may be removed or replaced."""

    def __init__(self, file: Hashed, layout: Layout) -> None:
        self._file, self._layout, self._dtype = file, layout, np.dtype(layout.dtype)
        try:
            self._descriptor = os.open(file.path, os.O_RDONLY)
        except OSError as error:
            raise self._failure(f"cannot be read: {error.strerror}") from None
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._layout.length

    def __getitem__(self, at: slice) -> np.ndarray:
        """A memory map would not do: SIGBUS ends a read past the end of a file that was cut off."""
        if at.step:
            return self[:][at]
        start, stop = (self._layout.offset + i * self._dtype.itemsize for i in at.indices(len(self))[:2])
        try:
            while True:
                data = b"".join(os.pread(self._descriptor, min(BLOCK, stop - i), i) for i in range(start, stop, BLOCK))
                stamp = stamp_of(self._descriptor)
                if stamp == self._file.stamp:
                    return np.frombuffer(data, self._dtype)
                wait_for_clock_tick(stamp)
                if sha256_of(self._descriptor) != self._file.sha256:
                    raise self._failure("has changed during the run")
                self._file.stamp = stamp  # it was only touched, linked, renamed or the like
        except OSError as error:
            raise self._failure(f"cannot be read: {error.strerror}") from None

    def _failure(self, problem: str) -> Failure:
        return Failure(f"{self._file.path} {problem}. Restore it, and resume. A resume rebuilds a file of the cache.")


def cache_folder(given: str | None) -> Path:
    folder = Path(given or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samebits"))
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RUN_MARK).touch()  # so that a --data around it does not read it
    return folder


def write_split(path: Path, text: Span, tokenizer: Tokenizer, raw: bool) -> dict[str, Any]:
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")
    count, unknown, lost_bytes = 0, 0, 0
    with atomic(path) as file:
        if raw and tokenizer.kind == "byte":
            chunks: Any = ((np.frombuffer(chunk.read(), np.uint8), 0) for chunk in text.chunks())
        else:
            chunks = map_chunks(tokenizer.encode_staged, text, f"tokenizing {path.stem}")
        if text.size and tokenizer.opening:
            chunks = itertools.chain([(np.array(tokenizer.opening), 0)], chunks)
        for ids, lost in chunks:
            file.write(ids.astype(dtype).tobytes())
            count += len(ids)
            lost_bytes += lost
            if tokenizer.unknown is not None:
                unknown += int((ids == tokenizer.unknown).sum())
    return {
        "dtype": dtype.str,
        "count": count,
        "text_bytes": text.size - lost_bytes,
        "lost_bytes": lost_bytes,
        "unknown": unknown,
        "special_names": tokenizer.count_special_names(chunk.read() for chunk in text.chunks()),
    }


@contextmanager
def _building(entry: Path) -> Iterator[Path]:
    """Wait until no other process works on this entry. Yields a scratch folder, and removes it later."""
    with ExitStack() as stack:
        for attempt in itertools.count():
            try:
                stack.enter_context(lock.held(entry.with_name(f"building-{entry.name}.lock")))
                break
            except lock.Busy:
                if attempt == 0:
                    log.info("another process is tokenizing this text; waiting for it")
                time.sleep(0.1)
        for leftover in entry.parent.glob(f"building-{entry.name}*/"):  # of killed builders
            shutil.rmtree(leftover, ignore_errors=True)
        # The name is random because, on a file system without flock, a stalled process can lose the lock.
        # When it goes on, it must not use our half-written files.
        work = entry.with_name(f"building-{entry.name}-{secrets.token_hex(4)}")
        work.mkdir()
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        yield work


def cached(entry: Path, write: Callable[[Path], None]) -> dict[Path, Hashed]:
    """The files of an entry. Unless it is whole, write(path) first makes it, as a file or as a folder."""
    seal = entry.with_name(f"seal-{entry.stem}")

    def surveyed() -> tuple[dict[Path, Hashed], str]:
        """The files, and one hash of them all. They are read only if a stamp has changed."""
        files = hashed(sorted(entry.glob("[!.]*")) if entry.is_dir() else [entry], entry.parent)
        return files, key_of(entry.name, {path.name: file.sha256 for path, file in files.items()})

    def whole() -> dict[Path, Hashed] | None:
        with suppress(OSError, Refusal):  # it is absent, or another process is replacing it
            files, digest = surveyed()
            return files if seal.read_bytes() == digest.encode() else None
        return None

    if files := whole():
        return files
    with _building(entry) as work:
        if files := whole():  # the process that we waited for has made it
            return files
        if os.path.lexists(entry):
            log.info(f"{entry} is damaged, so it is made again")
            entry.rename(work / "damaged")
        write(work / entry.name)
        (work / entry.name).rename(entry)
        files, digest = surveyed()
        write_text(seal, digest)
        return files


def tokenized(folder: Path, text: Text, tokenizer: Tokenizer) -> dict[str, Split]:
    """The text's tokens, from the cache or made now."""
    entry = folder / f"tokens-{key_of(code_key(__name__, type(tokenizer).__module__), text.key, tokenizer.digest)}"

    def write(made: Path) -> None:
        made.mkdir()
        spans = text.stage(made.with_name("text"))
        about = {name: write_split(made / f"{name}.bin", spans[name], tokenizer, text.is_raw) for name in spans}
        write_text(made / "splits.json", json.dumps(about))
        log.info(f"tokenized into {entry}")

    files = cached(entry, write)
    splits = {}
    for name, about in json.loads((entry / "splits.json").read_bytes()).items():
        file, layout = files[entry / f"{name}.bin"], Layout(about.pop("dtype"), about.pop("count"))
        splits[name] = Split(TokenFile(file, layout), file.sha256, **about)
    return splits

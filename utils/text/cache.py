"""Tokenize once. An entry's name is a hash of the content and the code that made it, and cached() makes and opens it.

tokenizer-<key>.json     a learnt vocabulary; the key covers the text, the kind and the size (vocabularies.py)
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
from .sources import Source
from .staging import Span, map_chunks
from .survey import Hashed, hashes_of, key_of, stamps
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


class TokenFile:
    """The ids in a file. That stays open, so it may be removed or replaced."""

    def __init__(self, file: Hashed, dtype: str, count: int, offset: int = 0) -> None:
        self._file, self._dtype, self._count, self._offset = file, np.dtype(dtype), count, offset
        self._descriptor = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: slice) -> np.ndarray:
        if at.step:
            return self[:][at]
        start, stop = (self._offset + i * self._dtype.itemsize for i in at.indices(self._count)[:2])
        try:
            return np.frombuffer(self._file.read(self._descriptor, start, stop), self._dtype)
        except OSError as error:
            raise Failure(f"{self._file.path} cannot be read: {error.strerror}. {self._file.remedy}.") from None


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


def _surveyed(entry: Path) -> tuple[dict[str, Hashed], str]:
    """The entry's files by name, and one hash of them all. They are read only if a stamp has changed."""
    paths = sorted(entry.glob("[!.]*")) if entry.is_dir() else [entry]
    sources = [Source(path, path.name, chosen=True) for path in paths]
    found = zip(paths, stamps(sources).values(), hashes_of(sources, entry.parent), strict=True)
    files = {path.name: Hashed(path, stamp, sha256, "Resume, which rebuilds it") for path, stamp, sha256 in found}
    return files, key_of(entry.name, {name: file.sha256 for name, file in files.items()})


def cached(entry: Path, write: Callable[[Path], None]) -> dict[str, Hashed]:
    """The files of an entry, by name. Unless it is whole, write(path) first makes it, as a file or as a folder."""
    seal = entry.with_name(f"seal-{entry.stem}")

    def whole() -> dict[str, Hashed] | None:
        with suppress(OSError, Refusal):  # it is absent, or another process is replacing it
            files, digest = _surveyed(entry)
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
        files, digest = _surveyed(entry)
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
        file = files[f"{name}.bin"]
        splits[name] = Split(TokenFile(file, about.pop("dtype"), about.pop("count")), file.sha256, **about)
    return splits

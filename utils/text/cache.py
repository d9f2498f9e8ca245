"""Tokenize once. An entry's name is a hash of the content and the code that made it, and it appears only when whole.

tokenizer-<key>.json     a learnt vocabulary; the key covers the text, the kind and the size (vocabularies.py)
tokens-<key>/            <split>.bin and splits.json; the key covers the text and the tokenizer
ids-<key>.bin            the token ids of a file of records (shards.py)
files-<key>.json         the hashes and types of source files (survey.py)
places-<key>.npy         the position of each source file's first token (places.py)
"""

import hashlib
import itertools
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from .. import lock
from ..errors import log
from ..files import atomic, write_text
from ..ownership import RUN_MARK
from .code_key import code_key
from .staging import Span, map_chunks
from .survey import key_of
from .tokenizers import Tokenizer


class Text(NamedTuple):
    """A corpus that is yet to be read."""

    key: str  # a hash of its files, and of how they are read
    stage: Callable[[Path], dict[str, Span]]  # writes the text to this file, and returns each split's range
    is_raw: bool  # its bytes are never decoded


class Split(NamedTuple):
    tokens: Any  # a memory-mapped array, or the Shards that read as one
    digest: str  # of the tokens
    text_bytes: int | None = None  # the size of the text that they stand for
    unknown: int = 0  # how many are <unk>
    special_names: int = 0  # how often a special token's name, such as <|endoftext|>, was read as plain text


def cache_folder(given: str | None) -> Path:
    folder = Path(given or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "samebits"))
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RUN_MARK).touch()  # so that a --data around it does not read it
    return folder


def read_splits(folder: Path) -> dict[str, Split] | None:
    try:
        splits = {}
        for name, about in json.loads((folder / "splits.json").read_bytes()).items():
            dtype, count = about.pop("dtype"), about.pop("count")
            tokens = np.memmap(folder / f"{name}.bin", dtype, "r", shape=count) if count else np.zeros(0, dtype)
            splits[name] = Split(tokens, **about)
        return splits
    except (OSError, ValueError):  # it is absent or damaged
        return None


def write_split(path: Path, text: Span, tokenizer: Tokenizer, raw: bool) -> dict[str, Any]:
    dtype = np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")
    digest, count, unknown = hashlib.sha256(), 0, 0
    with atomic(path) as file:
        if raw and tokenizer.kind == "byte":
            chunks: Any = (np.frombuffer(chunk.read(), np.uint8) for chunk in text.chunks())
        else:
            chunks = map_chunks(tokenizer.encode_staged, text, f"tokenizing {path.stem}")
        if text.size and tokenizer.opening:
            chunks = itertools.chain([np.array(tokenizer.opening)], chunks)
        for ids in chunks:
            data = ids.astype(dtype).tobytes()
            file.write(data)
            digest.update(data)
            count += len(ids)
            if tokenizer.unknown is not None:
                unknown += int((ids == tokenizer.unknown).sum())
    return {
        "dtype": dtype.str,
        "count": count,
        "digest": digest.hexdigest(),
        "text_bytes": text.size,
        "unknown": unknown,
        "special_names": tokenizer.count_special_names(chunk.read() for chunk in text.chunks()),
    }


@contextmanager
def building(folder: Path, text_key: str) -> Iterator[Path]:
    """Wait until no other process works on this text. Yields a scratch folder, and removes it later."""
    with ExitStack() as stack:
        for attempt in itertools.count():
            try:
                stack.enter_context(lock.held(folder / f"building-{text_key}.lock"))
                break
            except lock.Busy:
                if attempt == 0:
                    log.info("another process is tokenizing this text; waiting for it")
                time.sleep(0.1)
        for leftover in folder.glob(f"building-{text_key}*/"):  # of killed builders
            shutil.rmtree(leftover, ignore_errors=True)
        # The name is random because, on a file system without flock, a stalled process can lose the lock.
        # When it goes on, it must not use our half-written files.
        work = folder / f"building-{text_key}-{secrets.token_hex(4)}"
        work.mkdir()
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        yield work


def cached_file(folder: Path, key: str, name: str, write: Callable[[BinaryIO], None]) -> Path:
    """The path of the entry `name`, which write() makes if it is not there yet."""
    path = folder / name
    if not path.exists():
        with building(folder, key) as work:
            if not path.exists():
                with atomic(work / name) as file:
                    write(file)
                (work / name).rename(path)
    return path


def tokenized(folder: Path, text: Text, tokenizer: Tokenizer) -> dict[str, Split]:
    """The text's tokens, from the cache or made now."""
    code = code_key(__name__, type(tokenizer).__module__)
    entry = folder / f"tokens-{key_of(code, text.key, tokenizer.digest)}"
    if splits := read_splits(entry):
        return splits
    with building(folder, text.key) as work:
        if not read_splits(entry):  # the process that we waited for may have made it
            made = work / "tokens"
            made.mkdir()
            spans = text.stage(work / "text")
            about = {name: write_split(made / f"{name}.bin", spans[name], tokenizer, text.is_raw) for name in spans}
            write_text(made / "splits.json", json.dumps(about))
            shutil.rmtree(entry, ignore_errors=True)  # a damaged one
            made.rename(entry)
            log.info(f"tokenized into {entry}")
        return read_splits(entry) or {}

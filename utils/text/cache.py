"""Tokenize once. An entry's name is a hash of the content and the code that made it, and it appears only when whole.

tokenizer-<key>.json     a learnt vocabulary; the key covers the text, the kind and the size
tokens-<key>/            <split>.bin and splits.json; the key covers the text and the tokenizer
ids-<key>.bin            the token ids of a file of records (shards.py)
files-<key>.json         the hashes and types of source files (survey.py)
places-<key>.npy         the position of each source file's first token (places.py)
"""

import hashlib
import itertools
import json
import logging
import os
import secrets
import shutil
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from .. import lock
from ..files import atomic, write_text
from .code_key import code_key
from .learning import learn_bpe, learn_words
from .parallel import map_chunks
from .sources import RAW_DATASETS, RUN_MARK
from .staging import SEPARATOR, Span
from .survey import key_of
from .tokenizers import Tokenizer, from_state

if TYPE_CHECKING:
    from .shards import Shards

log = logging.getLogger("samebits")

VERSION = 1  # of the entries' layout
Stage = Callable[[Path], dict[str, Span]]  # writes a corpus's text to this file, and returns each split's range


class Split(NamedTuple):
    tokens: "np.ndarray | Shards"  # memory-mapped
    digest: str  # of the tokens
    text_bytes: int | None = None  # the size of the text that they stand for
    unknown: int = 0  # how many are <unk>
    special_names: int = 0  # how often a special token's name, such as <|endoftext|>, was read as plain text


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samebits"


def cache_folder(given: str | None) -> Path:
    folder = Path(given) if given else _default_folder()
    if not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / RUN_MARK).touch()  # so that a --data around it does not read it
    return folder


def read_tokenizer(path: Path) -> Tokenizer | None:
    try:
        return from_state(json.loads(path.read_bytes()))
    except (OSError, ValueError):
        return None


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
def _building(folder: Path, text_key: str) -> Iterator[Path]:
    """Wait until no other process works on this text. Yields a path for a scratch folder, and removes it later."""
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
        stack.callback(shutil.rmtree, work, ignore_errors=True)
        yield work


def cached_file(folder: Path, key: str, name: str, write: Callable[[BinaryIO], None]) -> Path:
    """The path of the entry `name`, which write() makes if it is not there yet."""
    path = folder / name
    if not path.exists():
        with _building(folder, key) as work:
            if not path.exists():
                work.mkdir()
                with atomic(work / name) as file:
                    write(file)
                (work / name).rename(path)
    return path


def _learn(text: Span, o: Namespace, path: Path) -> Tokenizer:
    learn = {"word": learn_words, "bpe": learn_bpe}[o.tokenizer]
    tokenizer = learn(text, o.vocab_size)
    write_text(path, json.dumps(tokenizer.state_dict()))
    return tokenizer


def learnt_from_all(folder: Path, texts: list[tuple[str, Stage]], o: Namespace) -> Tokenizer:
    """One vocabulary for several corpora, each given as its key and the function that stages it."""
    text_keys = [text_key for text_key, _ in texts]
    key = key_of(VERSION, code_key(__package__, "corpus"), text_keys, o.tokenizer, o.vocab_size)
    learnt = folder / f"tokenizer-{key}.json"
    if tokenizer := read_tokenizer(learnt):
        return tokenizer
    with _building(folder, key) as work:
        if tokenizer := read_tokenizer(learnt):  # by the process that we waited for
            return tokenizer
        work.mkdir()
        with open(work / "all", "wb") as joined:
            for _, stage in texts:
                if joined.tell() > 0:
                    joined.write(SEPARATOR)
                train = stage(work / "text")["train"]
                joined.writelines(chunk.read() for chunk in train.chunks())
            whole = Span(work / "all", 0, joined.tell())
        return _learn(whole, o, learnt)


def tokenized(
    folder: Path, text_key: str, stage: Stage, tokenizer: Tokenizer | None, o: Namespace
) -> tuple[Tokenizer, dict[str, Split]]:
    """The corpus's tokens, from the cache or made now. Without a tokenizer, one is learnt as o.tokenizer says."""
    code = code_key(__package__, "corpus")  # which imports all that reads and tokenizes
    learnt = folder / f"tokenizer-{key_of(VERSION, code, text_key, o.tokenizer, o.vocab_size)}.json"

    def entry(tokenizer: Tokenizer) -> Path:
        return folder / f"tokens-{key_of(VERSION, code, text_key, tokenizer.digest)}"

    def cached() -> tuple[Tokenizer, dict[str, Split]] | None:
        known = tokenizer or read_tokenizer(learnt)
        splits = read_splits(entry(known)) if known else None
        return (known, splits) if known and splits else None

    if found := cached():
        return found
    with _building(folder, text_key) as work:
        if found := cached():  # by the process that we waited for
            return found
        (work / "tokens").mkdir(parents=True)
        spans = stage(work / "text")
        tokenizer = tokenizer or read_tokenizer(learnt) or _learn(spans["train"], o, learnt)
        if not cached():  # another --vocab_size may have led to the very same tokenizer
            raw = o.dataset in RAW_DATASETS
            about = {name: write_split(work / "tokens" / f"{name}.bin", spans[name], tokenizer, raw) for name in spans}
            write_text(work / "tokens" / "splits.json", json.dumps(about))
            shutil.rmtree(entry(tokenizer), ignore_errors=True)  # a damaged one
            (work / "tokens").rename(entry(tokenizer))
            log.info(f"tokenized into {entry(tokenizer)}")
        return tokenizer, read_splits(entry(tokenizer)) or {}

"""Reader version 1, for the runs that began with it. What it reads must never change, or they could not resume.

New runs use selection.py, file_types.py and readers.py. Unlike those, this guesses which files are binary, takes CSV,
notebooks and most .json files for plain text, stops at the end of a JSON array, and knows only whole .npy files of ids.
"""

import logging
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Refusal
from . import readers
from .batches import Corpus
from .cache import Split, cache_folder
from .code_key import code_key
from .corpus import assembled, corpus_of, hold_out_ids, holds_out, tokenizer_of_ids
from .decoding import detect, read_bytes, read_text, suffix
from .selection import Selection
from .sources import Source, find_sources, flattened
from .survey import remembered, sha256_of, stamps
from .tokenizers import Tokenizer

log = logging.getLogger("samebits")


def load_text(o: Namespace, tokenizer: Tokenizer | None, to_score: bool) -> Corpus:
    sources = find_sources(o.data, o.valid_data, o.dataset)
    if is_ids(sources):
        sources = {split: [files[0]._replace(chosen=True)] for split, files in sources.items() if files}
    files = flattened(sources)
    before = dict(zip(files, stamps(files), strict=True))
    facts = dict(zip(files, survey(files, o.encoding, cache_folder(o.cache_dir)), strict=True))
    if binary := sum(fact["binary"] for fact in facts.values()):
        log.info(f"skipped {binary} binary file(s)")
    sources = {split: [s for s in found if not facts[s]["binary"]] for split, found in sources.items()}
    hashes = {source: facts[source]["sha256"] for source in flattened(sources)}
    selection = Selection(sources, hashes, before)
    if not is_ids(sources):
        return corpus_of(selection, o, tokenizer, to_score)
    tokenizer, splits = load_ids(sources, facts, tokenizer, o, holds_out(selection, o, to_score))
    return assembled(selection, o, tokenizer, splits, to_score)


def survey(sources: list[Source], encoding: str | None, cache: Path) -> list[dict[str, Any]]:
    """For each file: binary, sha256, and the range of its ids if it holds ids."""
    key = "survey", encoding, code_key(__package__, "reader1")
    return remembered(sources, cache, key, lambda source: examine(source, encoding))


def examine(source: Source, encoding: str | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"binary": False}
    if source.path.suffix.lower() == ".npy" and source.chosen:
        ids = open_ids(source.path)
        facts["range"] = [int(ids.min()), int(ids.max())] if len(ids) else [0, 0]
    elif not source.chosen and suffix(source.path) != ".parquet" and is_binary(source.path, encoding):
        return {"binary": True}
    return facts | {"sha256": sha256_of(source.path)}


def looks_like_bare_utf16(head: bytes) -> bool:
    """Mostly ASCII, with a zero beside each character."""
    low_bytes, high_bytes = sorted((head[0::2], head[1::2]), key=lambda half: half.count(0))
    is_ascii = 0 not in low_bytes and low_bytes.isascii()
    return len(head) > 3 and is_ascii and high_bytes.count(0) > len(head) / 4


def is_binary(path: Path, encoding: str | None) -> bool:
    if path.suffix.lower() in (".zst", ".zstd"):  # this version does not decompress them
        return True
    head = next(read_bytes(path, 8192), b"")
    has_words = bool(head.replace(b"\0", b"").decode("latin-1").split())
    if looks_like_bare_utf16(head) and has_words and b"\n" in head:
        return False
    text = head.decode(detect(head, encoding), "replace")
    controls = len(re.findall(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]", text))
    is_garbled = "\ufffd" in text and controls > len(text) / 50
    return "\0" in text or head.startswith(b"%PDF-") or is_garbled


def read_documents(path: Path, encoding: str | None, field: str) -> Iterator[str | None]:
    if suffix(path) != ".parquet":
        if readers.is_wiki(path, encoding):
            yield from readers.read_wiki(path, encoding)
            return
        may_be_records = suffix(path) == ".json" or path.name.startswith("wiki_")
        is_records = may_be_records and readers.begins_as_records(readers.head_of(path, encoding), field)
        if not is_records and suffix(path) not in (".jsonl", ".ndjson"):
            yield from read_text(path, encoding)
            return
    for where, record in _read_records(path, encoding, field):
        yield readers.text_of(record, field, where)
        yield readers.END


def _read_records(path: Path, encoding: str | None, field: str | None = None) -> readers.Records:
    if suffix(path) == ".parquet":
        return readers.read_parquet(path, field)
    if re.match(r"\s*\[\s*(\{|\]|$)", next(read_text(path, encoding))):
        return readers.read_array(path, encoding, only_first=True)
    return readers.read_json_lines(path, encoding)


def read_chats(data: str, encoding: str | None, formats: tuple[str, ...]) -> dict[str, list[tuple[str, Any]]]:
    """split -> records."""

    def is_read(source: Source) -> bool:
        is_zstd = source.path.suffix.lower() in (".zst", ".zstd")
        return source.chosen or (suffix(source.path) in formats and not is_zstd)

    return {
        split: [record for source in filter(is_read, files) for record in _read_records(source.path, encoding)]
        for split, files in find_sources(data, None, None).items()
    }


def is_ids(sources: dict[str, list[Source]]) -> bool:
    found = [files for files in sources.values() if files]
    return bool(found) and all(len(files) == 1 and files[0].path.suffix.lower() == ".npy" for files in found)


def open_ids(path: Path) -> np.ndarray:
    try:
        ids = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise Refusal(f"{path} is not an array of token ids ({error}). Write it with numpy.save.") from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise Refusal(f"{path} holds {ids.dtype} of shape {ids.shape}. Save the ids as one row of integers.")
    return ids


def load_ids(
    sources: dict[str, list[Source]],
    facts: dict[Source, Any],
    tokenizer: Tokenizer | None,
    o: Namespace,
    hold_out: bool,
) -> tuple[Tokenizer, dict[str, Split]]:
    tokenizer = tokenizer_of_ids(o, tokenizer)
    splits = {}
    for split, (source,) in sources.items():
        low, high = facts[source]["range"]
        if low < 0 or high >= tokenizer.size:
            wrong = low if low < 0 else high
            raise Refusal(f"{source.path} holds the id {wrong}, outside the vocabulary. Raise --vocab_size.")
        splits[split] = Split(open_ids(source.path), facts[source]["sha256"])
    return tokenizer, hold_out_ids(splits) if hold_out else splits

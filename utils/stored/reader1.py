"""Text and token ids as --reader_version=1 reads them. That must never change, or its runs could not be repeated.

Unlike text/selection.py and text/readers.py, this guesses which files are binary, takes CSV, notebooks and most .json
files for plain text, stops at the end of a JSON array, and knows only whole .npy files of ids.
"""

import re
from argparse import Namespace
from pathlib import Path

from ..text import readers
from ..text.batches import Corpus
from ..text.cache import Split, cache_folder
from ..text.corpus import assembled, corpus_of, holds_out, tokenizer_of_ids
from ..text.decoding import Documents, begins_as_records, decoder_for, head_of, read_bytes, read_text, suffix
from ..text.resuming import listed_sources
from ..text.selection import Selection
from ..text.shards import Shards, checked_shards, hold_out_ids
from ..text.sources import Skipped, Source, flattened
from ..text.survey import hashes_of, stamps
from ..text.tokenizers import Tokenizer
from .files1 import find_sources


def load_text(o: Namespace, tokenizer: Tokenizer | None, to_score: bool, listed: dict[str, str] | None) -> Corpus:
    sources = listed_sources(o, listed) if listed else _choose(o)
    found, cache = flattened(sources), cache_folder(o.cache_dir)
    before = stamps(found)
    files = Selection(sources, dict(zip(found, hashes_of(found, cache), strict=True)), before, read=_read_documents)
    if not _are_ids(sources):
        return corpus_of(files, o, tokenizer, to_score)

    tokenizer = tokenizer_of_ids(o, tokenizer)
    shards, hashes = checked_shards(files, tokenizer.size, o)
    splits = {split: Split(Shards([shards[found[0]]]), hashes[found[0]]) for split, found in sources.items()}
    return assembled(files, o, tokenizer, hold_out_ids(splits) if holds_out(files, o, to_score) else splits, to_score)


def _choose(o: Namespace) -> dict[str, list[Source]]:
    skipped = Skipped()
    sources = find_sources(o.data, o.valid_data, o.dataset, skipped)
    if _are_ids(sources):
        skipped.report()
        return {split: files for split, files in sources.items() if files}
    binary = {source for source in flattened(sources) if not source.chosen and _is_binary(source.path, o.encoding)}
    skipped["binary file(s)"] = sorted(source.path for source in binary)
    skipped.report()
    return {split: [source for source in files if source not in binary] for split, files in sources.items()}


def _is_binary(path: Path, encoding: str | None) -> bool:
    if suffix(path) == ".parquet":
        return False
    if is_zstd(path):
        return True
    head = next(read_bytes(path, 8192), b"")
    has_words = bool(head.replace(b"\0", b"").decode("latin-1").split())
    if _looks_like_bare_utf16(head) and has_words and b"\n" in head:
        return False
    text = decoder_for(encoding, errors="replace").decode(head, final=True)
    controls = len(re.findall(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]", text))
    is_garbled = "\ufffd" in text and controls > len(text) / 50
    return "\0" in text or head.startswith(b"%PDF-") or is_garbled


def is_zstd(path: Path) -> bool:
    """This version does not decompress such files."""
    return path.suffix.lower() in (".zst", ".zstd")


def _looks_like_bare_utf16(head: bytes) -> bool:
    """Mostly ASCII, with a zero beside each character."""
    low_bytes, high_bytes = sorted((head[0::2], head[1::2]), key=lambda half: half.count(0))
    is_ascii = 0 not in low_bytes and low_bytes.isascii()
    return len(head) > 3 and is_ascii and high_bytes.count(0) > len(head) / 4


def _read_documents(path: Path, o: Namespace) -> Documents:
    field = o.text_field or "text"
    if suffix(path) != ".parquet":
        if readers.is_wiki(path, o.encoding):
            return readers.read_wiki(path, o.encoding)
        may_be_records = suffix(path) == ".json" or path.name.startswith("wiki_")
        is_records = may_be_records and begins_as_records(head_of(path, o.encoding), field)
        if not is_records and suffix(path) not in (".jsonl", ".ndjson"):
            return read_text(path, o.encoding)
    return readers.texts_of(read_records(path, o.encoding, field), field)


def read_records(path: Path, encoding: str | None, field: str | None = None) -> readers.Records:
    if suffix(path) == ".parquet":
        return readers.read_parquet(path, field)
    return readers.read_json(path, encoding, only_first=True)


def _are_ids(sources: dict[str, list[Source]]) -> bool:
    found = [files for files in sources.values() if files]
    return bool(found) and all(len(files) == 1 and files[0].path.suffix.lower() == ".npy" for files in found)

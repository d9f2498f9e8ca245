"""Text and token ids as --reader_version=1 reads them. That must never change, or its runs could not be repeated.

Unlike text/selection.py and text/readers.py, this guesses which files are binary, takes CSV, notebooks and most .json
files for plain text, stops at the end of a JSON array, and knows only whole .npy files of ids.
"""

import re
from argparse import Namespace
from pathlib import Path

from ..text import readers
from ..text.decoding import Documents, decoder_for, head_of, read_bytes, read_text, suffix
from ..text.resuming import listed_sources
from ..text.selection import Selection, with_hashes
from ..text.sources import Skipped
from .files1 import find_sources


def files_to_read(o: Namespace, listed: dict[str, str] | None) -> Selection:
    skipped = Skipped()
    sources = listed_sources(o, listed) if listed else find_sources(o.data, o.valid_data, o.dataset, skipped)
    found = {split: files for split, files in sources.items() if files}
    endings = [[source.path.suffix.lower() for source in files] for files in found.values()]
    are_ids = bool(found) and all(of_split == [".npy"] for of_split in endings)

    if not are_ids:
        unchosen = [source.path for files in sources.values() for source in files if not source.chosen]
        binary = {path for path in unchosen if _is_binary(path, o.encoding)}
        found = {split: [s for s in files if s.chosen or s.path not in binary] for split, files in sources.items()}
        skipped["binary file(s)"] = sorted(binary)
    skipped.report()
    return with_hashes(Selection(found, are_ids, read=_read_documents), o)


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
        is_records = may_be_records and readers.begins_as_records(head_of(path, o.encoding), field)
        if not is_records and suffix(path) not in (".jsonl", ".ndjson"):
            return read_text(path, o.encoding)
    return readers.texts_of(read_records(path, o.encoding, field), field)


def read_records(path: Path, encoding: str | None, field: str | None = None) -> readers.Records:
    if suffix(path) == ".parquet":
        return readers.read_records(path, encoding, field)
    return readers.read_json(path, encoding, only_first=True)

"""One file's bytes -> clean text, a block at a time: decompressed, decoded, no BOM, newlines as \\n.

Nothing is guessed. The file's name gives the compression, and a BOM or --encoding the encoding.
"""

import bz2
import codecs
import gzip
import io
import lzma
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import webencodings

from ..errors import Refusal


def _open_zst(path: Path, mode: Literal["rb"]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large dumps are made with `zstd --long=31`, which the library refuses by default.
    return zstd.open(path, mode, options={zstd.DecompressionParameter.window_log_max: 31})


BLOCK = 2**20
END = None  # a document ends here
Documents = Iterator[str | None]  # text in parts of bounded size, with END between documents
TABLES = ".csv", ".tsv"
COLUMNAR = ".parquet", ".arrow", ".feather"
RECORDS = ".json", ".jsonl", ".ndjson", ".jsonlines", *TABLES, *COLUMNAR
SHARDS = ".bin", ".npy"
OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zst, ".zstd": _open_zst}


def unpacked(path: Path) -> Path:
    """a.jsonl for a.jsonl.gz."""
    return path.with_suffix("") if path.suffix.lower() in OPENERS else path


def suffix(path: Path) -> str:
    """The ending that tells the format: .jsonl for a.jsonl.gz."""
    return unpacked(path).suffix.lower()


def read_bytes(path: Path, size: int = BLOCK) -> Iterator[bytes]:
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            while block := file.read(size):
                yield block
    except EOFError:
        raise Refusal(f"{path} cannot be read: it is cut off. Download or write it again.") from None
    except Exception as error:  # each decompressor has its own
        raise Refusal(f"{path} cannot be read: {error}. Repair it, or take it out of the corpus.") from None


def decoder_for(encoding: str | None, errors: str = "strict") -> Any:
    """A BOM overrides the encoding. That is passed as Python's codec: the library takes the name latin-1 for cp1252."""
    codec = codecs.lookup(encoding or "utf-8")
    return webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), errors)


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(decoder_for(encoding), translate=True)
    offset = 0
    try:
        for block in read_bytes(path):
            offset += len(block)
            if text := decoder.decode(block):
                yield text
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        problem = str(error)
        if isinstance(error, UnicodeDecodeError):  # error.object ends with this block, and error.start is in it
            problem = f"{error.reason} at offset {offset + error.start - len(error.object)}, as {error.encoding}"
        raise Refusal(
            f"{path} does not decode: {problem}. Name its encoding, such as --encoding=cp1252 or --encoding=latin-1. "
            "If it is cut off, download or write it again."
        ) from None


def head_of(path: Path, encoding: str | None) -> str:
    return next(read_text(path, encoding))[:65536].lstrip()


def has_format(path: Path, encoding: str | None) -> bool:
    """Whether it may hold records, a notebook or wikiextractor's articles, which readers.py reads."""
    is_named_so = suffix(path) in (*RECORDS, ".ipynb") or path.name.startswith("wiki_")
    return is_named_so or head_of(path, encoding).startswith("<doc id=")

"""One file's bytes -> clean text, a block at a time: decompressed, decoded, no BOM, newlines as \\n."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import Refusal

BLOCK = 2**20
OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
BOMS = {  # UTF-32's begins with UTF-16's, so it comes first
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def suffix(path: Path) -> str:
    """The ending that tells the format: .jsonl for a.jsonl.gz."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


def read_bytes(path: Path, size: int = BLOCK) -> Iterator[bytes]:
    try:
        with OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            while block := file.read(size):
                yield block
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise Refusal(f"{path} cannot be read: {error}. Repair it, or take it out of the corpus.") from None


def detect(head: bytes, encoding: str | None) -> str:
    return next((name for bom, name in BOMS.items() if head.startswith(bom)), encoding or "utf-8")


def looks_like_bare_utf16(head: bytes) -> bool:
    """Mostly ASCII, with a zero beside each character. That is valid UTF-8, so decoding would not notice."""
    halves = sorted((head[0::2], head[1::2]), key=lambda half: half.count(0))
    return len(head) > 3 and 0 not in halves[0] and halves[1].count(0) > len(head) / 4 and halves[0].isascii()


def is_binary(path: Path, encoding: str | None) -> bool:
    head = next(read_bytes(path, 8192), b"")
    if looks_like_bare_utf16(head) and head.replace(b"\0", b"").decode("latin-1").split()[:1] and b"\n" in head:
        return False  # to be refused with a remedy, not skipped
    text = head.decode(detect(head, encoding), "replace")
    controls = len(re.findall(r"[\x01-\x08\x0e-\x1a\x1c-\x1f]", text))
    return "\0" in text or head.startswith(b"%PDF-") or "\ufffd" in text and controls > len(text) / 50


def read_text(path: Path, encoding: str | None) -> Iterator[str]:
    head = next(read_bytes(path, 8192), b"")
    name = detect(head, encoding)
    if encoding is None and name == "utf-8" and looks_like_bare_utf16(head):
        order = "be" if head[0] == 0 else "le"
        raise Refusal(f"{path} looks like UTF-16 without a BOM (offset 0). Give --encoding=utf-16-{order}.")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    offset = 0
    try:
        for block in read_bytes(path):
            offset += len(block)
            text = decoder.decode(block)
            yield text.removeprefix("\ufeff") if offset == len(block) else text
        yield decoder.decode(b"", final=True)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # its object is the block, after any bytes left from the last
            offset += error.start - len(error.object)
        raise Refusal(
            f"{path} is not {name.upper()} text: bad byte at offset {offset}. "
            "Name its encoding, for example --encoding=cp1252 or --encoding=latin-1."
        ) from None


def read_lines(path: Path, encoding: str | None, limit: int) -> Iterator[str]:
    """Lines with their newlines. One longer than `limit` characters comes in parts, each longer than that."""
    rest = ""
    for text in read_text(path, encoding):
        *lines, last = text.split("\n")
        for line in lines:
            yield rest + line + "\n"
            rest = ""
        rest += last
        if len(rest) > limit:
            yield rest
            rest = ""
    if rest:
        yield rest

"""One file -> its documents, for each format: plain text, wikiextractor output, JSON, JSONL and Parquet."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import Refusal, require
from .decoding import BLOCK, read_lines, read_text, suffix

MAX_RECORD = 64 * 2**20  # characters in one JSON record
END = None  # in a stream of text: a document ends here


def read_documents(path: Path, encoding: str | None, field: str) -> Iterator[str | None]:
    """The text in parts of bounded size, with END between documents."""
    if suffix(path) == ".parquet":
        records = read_parquet(path, field)
    else:
        head = next(read_text(path, encoding))[:65536].lstrip()
        if head.startswith("<doc ") and (path.name.startswith("wiki_") or head.startswith("<doc id=")):
            yield from read_wiki(path, encoding)
            return
        # A .json file is more often a program's settings than a corpus: it counts only if it has the field.
        has_field = re.match(r"(\[\s*)?\{", head) and re.search(re.escape(json.dumps(field)) + r"\s*:", head)
        is_records = has_field and (suffix(path) == ".json" or path.name.startswith("wiki_"))
        if suffix(path) in (".jsonl", ".ndjson") or is_records and (head[0] == "[" or starts_with_record(head)):
            records = read_json(path, encoding)
        else:
            yield from read_text(path, encoding)
            return
    for where, record in records:
        yield text_of(record, field, where)
        yield END


def starts_with_record(head: str) -> bool:
    first, newline, _ = head.partition("\n")
    return not newline or first.rstrip().endswith("}")


def read_wiki(path: Path, encoding: str | None) -> Iterator[str | None]:
    for line in read_lines(path, encoding, BLOCK):
        is_tag = line.startswith("<doc ") and line.rstrip().endswith(">") or line.strip() == "</doc>"
        yield END if is_tag else line


def read_json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """The records of a JSONL file, or of a file that holds one JSON array, each with where it is."""
    is_array = re.match(r"\s*\[\s*(\{|\]|$)", next(read_text(path, encoding)))
    if is_array:
        yield from read_array(path, encoding)
        return
    for number, line in enumerate(read_lines(path, encoding, MAX_RECORD), 1):
        where = f"{path}, line {number}"
        if len(line) > MAX_RECORD:
            raise Refusal(f"{where}: a JSON record may have {MAX_RECORD:,} characters. Split it, or use plain text.")
        if not line.isspace():
            try:
                yield where, json.loads(line.removeprefix("\ufeff"), strict=False)
            except (ValueError, RecursionError) as error:
                problem = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                raise Refusal(f"{where} is not JSON ({problem}). Mend or remove it: one object per line.") from None


def read_array(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Stream a JSON array's items, so that the file may be of any size."""
    blocks, decoder, gap = read_text(path, encoding), json.JSONDecoder(strict=False), re.compile(r"\s*,?\s*")
    text = next(blocks)
    at = text.index("[") + 1
    line = 1 + text.count("\n", 0, at)
    while True:
        start = gap.match(text, at).end()  # type: ignore[union-attr]
        if text[start : start + 1] == "]":
            return
        line += text.count("\n", at, start)
        try:
            record, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):  # cut off by the block's end, or malformed
            more = "".join(next(blocks, "") for _ in range(1 + (len(text) - start) // BLOCK))
            if not more or len(text) - start > MAX_RECORD:
                raise Refusal(
                    f"{path}, line {line}: the record is not JSON, or exceeds {MAX_RECORD:,} characters. Mend it."
                ) from None
            text, at = text[start:] + more, 0
            continue
        yield f"{path}, line {line}", record
        line += text.count("\n", start, at)


def read_parquet(path: Path, field: str | None = None) -> Iterator[tuple[str, Any]]:
    parquet = require("pyarrow.parquet", "parquet", f"Reading {path}")
    try:
        with parquet.ParquetFile(path, buffer_size=BLOCK) as file:
            columns = [field] if field in file.schema_arrow.names else None
            records = (record for batch in file.iter_batches(256, columns=columns) for record in batch.to_pylist())
            for number, record in enumerate(records, 1):
                yield f"{path}, row {number}", record
    except (OSError, ValueError) as error:
        raise Refusal(f"{path} cannot be read as Parquet: {error}. Repair it, or take it out of the corpus.") from None


def text_of(record: Any, field: str, where: str) -> str:
    if not isinstance(record, dict):
        raise Refusal(f'{where} is not an object. Write each record as {{"{field}": "..."}}.')
    if field not in record:
        fields = ", ".join(map(str, list(record)[:10])) or "none"
        is_chat = "messages" in record or "conversations" in record
        remedy = "For chats, add --dataset=chat" if is_chat else "Name the text's with --text_field"
        raise Refusal(f"{where} has no field {field!r} (it has: {fields}). {remedy}.")
    text = record[field]
    if not isinstance(text, str):
        raise Refusal(f"{where}: field {field!r} holds {str(text)[:40]}, not text. Mend or remove the record.")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Refusal(f"{where}: field {field!r} holds half of a surrogate pair. Mend or remove the record.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")

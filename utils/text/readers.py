"""One file -> its records or its documents, for each format but plain text."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..errors import Refusal, require
from .decoding import BLOCK, COLUMNAR, END, RECORDS, TABLES, Documents, head_of, read_text, suffix

MAX_RECORD = 64 * 2**20  # characters in one record
_MAX_TITLE = 30  # a table's header is among this many first lines
_ROWS_AT_ONCE = 256  # of Parquet and Arrow, which bounds the memory

Records = Iterator[tuple[str, Any]]  # (where it is, such as "a.jsonl, line 3"; the record)


def documents_in(path: Path, encoding: str | None, field: str) -> Documents:
    if suffix(path) == ".ipynb":
        return iter([_read_notebook(path, encoding)])
    if _holds_records(path, encoding, field):
        return texts_of(read_records(path, encoding, field), field)
    return read_wiki(path, encoding) if is_wiki(path, encoding) else read_text(path, encoding)


def content_of(path: Path, encoding: str | None, text_field: str | None, wants_chats: bool) -> str:
    """What the file holds, as a kind of file_types.py. It is refused if its first record is not what is wanted."""
    field = text_field or "text"
    if suffix(path) == ".ipynb":
        _read_notebook(path, encoding)  # refuses what is no notebook
        return "text"
    if not _holds_records(path, encoding, field):
        return "settings" if suffix(path) == ".json" else "text"
    if wants_chats:  # its records are checked when the chats are read
        return "chats"
    for where, record in itertools.islice(read_records(path, encoding, field), 1):
        if ids_field(record, text_field):
            return "ids"
        list(texts_of([(where, record)], field))  # refuses a record that has no text
    return "records"


def texts_of(records: Iterable[tuple[str, Any]], field: str) -> Documents:
    for where, record in records:
        is_null = record is None or (isinstance(record, dict) and record.get(field, "") is None)
        if not is_null:  # which is how tables export an empty text
            yield text_of({field: record} if isinstance(record, str) else record, field, where)
            yield END


def _holds_records(path: Path, encoding: str | None, field: str) -> bool:
    if suffix(path) == ".json":
        return not _is_settings(head_of(path, encoding), field)
    if suffix(path) in RECORDS:
        return True
    return path.name.startswith("wiki_") and begins_as_records(head_of(path, encoding), field)  # wikiextractor --json


def begins_as_records(head: str, field: str) -> bool:
    """Whether the text begins like a JSON array or JSON lines, of objects that have the field."""
    opens_object = re.match(r"(\[\s*)?\{", head)
    names_field = re.search(re.escape(json.dumps(field)) + r"\s*:", head)
    first_line, newline, _ = head.partition("\n")
    may_be_json_lines = not newline or first_line.rstrip().endswith("}")
    return bool(opens_object and names_field) and (head[0] == "[" or may_be_json_lines)


def _is_settings(head: str, field: str) -> bool:
    """Whether this is one small object without text or records, such as package.json."""
    try:
        settings = json.loads(head)
    except (ValueError, RecursionError):
        return False
    telltale_keys = "messages", "conversations", "input_ids", "error"  # the last is left by a failed download
    if not isinstance(settings, dict) or any(key in settings for key in telltale_keys):
        return False
    has_text = json.dumps(field) in head or "\\n" in head
    has_records = any(isinstance(value, list) and value and isinstance(value[0], dict) for value in settings.values())
    return not (has_text or has_records)


def read_records(path: Path, encoding: str | None, field: str | None = None) -> Records:
    """With a `field`, a record's other fields may be left out. A file with an unknown ending is read as JSON."""
    if suffix(path) in COLUMNAR:
        return _read_columnar(path, field)
    if suffix(path) in TABLES:
        return _read_table(path, encoding, field or "text")
    return read_json(path, encoding)


def text_of(record: Any, field: str, where: str) -> str:
    """The record's text, cleaned as a file's is. A record that has none is refused."""
    if not isinstance(record, dict):
        raise Refusal(f'{where} is not an object. Write each record as {{"{field}": "..."}}.')
    if field not in record:
        fields = ", ".join(map(str, list(record)[:10])) or "none"
        remedy = "Name the text's with --text_field. To fine-tune on chats or answers, add --dataset=chat"
        raise Refusal(f"{where} has no field {field!r} (it has: {fields[:300]}). {remedy}.")
    text = record[field]
    if not isinstance(text, str):
        remedy = "Mend or remove the record. With pandas, save it with orient='records'"
        raise Refusal(f"{where}: field {field!r} holds {str(text)[:40]}, not text. {remedy}.")
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise Refusal(f"{where}: field {field!r} holds half of a surrogate pair. Mend or remove the record.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def ids_field(record: Any, text_field: str | None) -> str | None:
    """The field with the record's token ids, or None. A record that has both `text` and `input_ids` is text."""
    if not isinstance(record, dict):
        return None
    field = text_field or ("text" if "text" in record else "input_ids")
    value = record.get(field)
    return field if isinstance(value, list) and (not value or isinstance(value[0], int)) else None


def _read_lines(path: Path, encoding: str | None) -> Iterator[str]:
    """With their newlines."""
    rest = ""
    for text in read_text(path, encoding):
        *lines, last = text.split("\n")
        for line in lines:
            yield rest + line + "\n"
            rest = ""
        rest += last
        if len(rest) > MAX_RECORD:
            raise Refusal(f"{path}: a line may have {MAX_RECORD:,} characters. Split it, or give --dataset=plain.")
    if rest:
        yield rest


def is_wiki(path: Path, encoding: str | None) -> bool:
    first_tag = "<doc " if path.name.startswith("wiki_") else "<doc id="
    return head_of(path, encoding).startswith(first_tag)


def read_wiki(path: Path, encoding: str | None) -> Documents:
    """wikiextractor's articles, without their tags."""
    for line in _read_lines(path, encoding):
        opens = line.startswith("<doc ") and line.rstrip().endswith(">")
        closes = line.strip() == "</doc>"
        yield END if opens or closes else line


def read_json(path: Path, encoding: str | None, only_first: bool = False) -> Records:
    """The items of each array in the file, and any values outside of an array, as in JSON lines.

    json.load() would hold the whole file in memory, and the standard library has no parser that streams. So this
    steps over the outer brackets and commas itself, and has json parse one item at a time.
    """
    blocks = read_text(path, encoding)
    decoder = json.JSONDecoder(strict=False)
    between_items = re.compile("[\\s\ufeff]*,?\\s*")
    text, at = "", 0  # a part of the file, and how much of it has been parsed
    line, in_array = 1, False
    while True:
        start = between_items.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        bracket = "]" if in_array else "["
        if text.startswith(bracket, start):
            if in_array and only_first:
                return
            at, in_array = start + 1, not in_array
            continue
        try:
            record, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):  # the item goes on in the next block, or is malformed
            text, at = text[start:], 0
            # Each try parses the item from its start. Doubling the text keeps the total time linear.
            if len(text) <= MAX_RECORD and (more := list(itertools.islice(blocks, 1 + len(text) // BLOCK))):
                text += "".join(more)
                continue
            if text or in_array:
                problem = f"the record is not JSON, is cut off, or exceeds {MAX_RECORD:,} characters"
                raise Refusal(f"{path}, line {line}: {problem}. Mend it, or download it again.") from None
            return
        yield f"{path}, line {line}", record
        line += text.count("\n", start, at)


def _read_notebook(path: Path, encoding: str | None) -> str:
    """The cells' source, with an empty line between cells."""
    cells = []
    for where, notebook in read_json(path, encoding):
        try:
            for cell in notebook["cells"]:
                source = "".join(cell["source"])  # a list of lines, or one string
                cells.append(text_of({"source": source}, "source", where))
        except (KeyError, TypeError):
            raise Refusal(f"{path} is not a notebook of format 4. Save it again with Jupyter.") from None
    return "\n".join(cell.removesuffix("\n") + "\n" for cell in cells if cell)


def _read_table(path: Path, encoding: str | None, field: str) -> Records:
    """CSV or TSV, with the columns' names in the first row, or under a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    quote_it = 'Put each text in "quotes", and double the quotes inside it, as spreadsheets and pandas do'
    lines = _read_lines(path, encoding)
    header_line, dialect, names = _header(path, lines, field)
    rows = csv.reader(lines, **dialect, strict=True)
    try:
        for row in rows:
            where = f"{path}, line {header_line + rows.line_num}"
            # Many TSV files do not quote. If a text there begins with ", csv takes the rows up to the next " for one
            # field, which then holds one row's worth of tabs for each newline.
            text = "".join(row)
            has_swallowed_rows = "\t" in text and text.count("\t") == text.count("\n") * (len(row) - 1)
            if dialect["delimiter"] == "\t" and has_swallowed_rows:
                raise Refusal(f"{where}: a quote seems to have joined several rows into one. {quote_it}.")
            if len(row) == len(names):
                yield where, dict(zip(names, row, strict=True))
            elif text.strip():
                remedy = quote_it if len(row) > len(names) else "Complete it. If it is the last, the file is cut off"
                raise Refusal(f"{where} has {len(row)} field(s), and the header has {len(names)}. {remedy}.")
    except csv.Error as error:
        where = f"{path}, line {header_line + rows.line_num}"
        raise Refusal(f"{where} is cut off or wrongly quoted ({error}). {quote_it}.") from None


def _header(path: Path, lines: Iterator[str], field: str) -> tuple[int, dict[str, Any], list[str]]:
    """Read down to the line that has the field as a column. Returns its number, the CSV dialect and the columns."""
    delimiters = "\t,;" if suffix(path) == ".tsv" else ",;\t"  # many locales write CSV with semicolons
    above: list[str] = []
    for number, line in enumerate(itertools.islice(lines, _MAX_TITLE), 1):
        for delimiter in delimiters:
            *rows, names = (next(csv.reader([text], delimiter=delimiter)) for text in (*above[-1:], line))
            if field not in names:
                names = [field if name.strip().lower() == field.lower() else name for name in names]
            # Right below a full row, this line is data, in which a cell happens to hold the field's name.
            is_data = any(len(row) == len(names) > 1 and all(row[1:]) for row in rows)
            if field not in names or is_data:
                continue
            if names.count(field) > 1:
                raise Refusal(f"{path} has several columns named {field!r}. Rename all but one.")
            return number, {"delimiter": delimiter, "skipinitialspace": f"{delimiter} " in line}, names
        above.append(line)
    first = "".join(above).strip(",; \t\n").partition("\n")[0]
    if first or len(above) == _MAX_TITLE:
        raise Refusal(f"{path} has no column {field!r} (it begins: {first[:200]}). Name the text's with --text_field.")
    return 0, {}, []  # it is empty


def _read_columnar(path: Path, field: str | None) -> Records:
    parquet = require("pyarrow.parquet", "parquet", f"Reading {path}")
    arrow = require("pyarrow", "parquet", f"Reading {path}")
    try:
        with arrow.OSFile(str(path)) as file:
            if suffix(path) == ".parquet":
                reader = parquet.ParquetFile(file, buffer_size=BLOCK)
                columns = [field] if field in reader.schema_arrow.names else None
                batches = reader.iter_batches(_ROWS_AT_ONCE, columns=columns)
            else:
                batches = _arrow_batches(arrow.ipc, file, field)
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", record
    except (OSError, ValueError, NotImplementedError) as error:
        raise Refusal(f"{path} is cut off or damaged ({error}). Download or write it again.") from None


def _arrow_batches(ipc: Any, file: Any, field: str | None) -> Iterator[Any]:
    """Of Arrow's file format, or its stream format, which `datasets` saves."""
    head, tail = file.read_at(6, 0), file.read_at(8, max(0, file.size() - 8))
    file.seek(0)
    if head == b"ARROW1":
        reader = ipc.open_file(file)
        stored = map(reader.get_batch, range(reader.num_record_batches))
    elif tail == b"\xff\xff\xff\xff\0\0\0\0":
        stored = ipc.open_stream(file)
    else:  # pyarrow would take a stream that is cut off between two batches for whole
        raise ValueError("it lacks the mark that ends a stream")
    for batch in stored:
        batch = batch.select([field]) if field in batch.schema.names else batch
        yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))

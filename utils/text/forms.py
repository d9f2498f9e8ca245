"""What one file holds, by its name and its first bytes: text, token ids or chats, or why it is none of them."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Refusal
from . import readers
from .decoding import detect, read_bytes, suffix, unpacked
from .sources import RAW_DATASETS, Source

SHARDS = ".bin", ".npy"
STRUCTURED = *readers.RECORDS, *SHARDS
PLAIN = "", ".txt", ".text", ".tokens", ".raw"  # the usual endings of a plain-text corpus
CODE = (
    *(".py", ".pyi", ".ipynb", ".sh", ".js", ".jsx", ".ts", ".tsx", ".c", ".h", ".cc", ".cpp", ".cu", ".java", ".go"),
    *(
        ".rs",
        ".rb",
        ".php",
        ".lua",
        ".swift",
        ".kt",
        ".scala",
        ".css",
        ".html",
        ".yaml",
        ".yml",
        ".toml",
        ".ini",
        ".cfg",
    ),
)
NO_DATA = "JSON or CSV file(s) in which no data was found"
_HEAD = 8192  # bytes
_UNFINISHED = ".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2", ".tmp"
_UNPACK = "Unpack it, or export its text"
_SIGNATURES = {  # how a container begins -> what it is, and the remedy
    rb"(?s).{257}ustar[\0 ]": ("a tar archive", _UNPACK),
    rb"PK\x03\x04": ("a zip archive, as .docx, .xlsx, .epub, .npz and .pt files are too", _UNPACK),
    rb"7z\xbc\xaf|Rar!\x1a": ("an archive", _UNPACK),
    rb"WARC/\d\.\d\r?\n": ("a web archive", _UNPACK),
    rb"%PDF-|\{\\rtf1": ("a formatted document", "Export its text"),
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x04\x22\x4d\x18": (
        "compressed in a way that its name does not tell",
        "Decompress it",
    ),
}
_POINTER = rb"version https://git-lfs\.github\.com/spec/|[./]*(\.git/)?annex/objects/"
_ERROR_PAGE = (
    rb"(?i)\s*(<!doctype html|<html[\s>]|(<\?xml[^>]*>\s*)?<Error><Code>"
    rb"|((40\d:? )?(entry |repository )?not found|invalid username or password\."
    rb"|access to \S+ \S+ is restricted.*)\s*$)"
)


class Form(NamedTuple):
    content: str  # "text", "ids" or "chats"; or "", if it cannot be used
    skipped_as: str = ""  # what the log then calls such files
    problem: str = ""  # and what is wrong with this one, with the remedy
    size: int = 0  # of the data that it stands for, in bytes
    is_records: bool = False
    is_raw_json: bool = False  # it is read as plain text, with its markup


class Reading(NamedTuple):
    """The options that decide a file's form."""

    encoding: str | None
    text_field: str | None
    dataset: str | None


def form_of(source: Source, how: Reading) -> Form:
    path = source.path
    size = path.stat().st_size
    if path.suffix.lower() in _UNFINISHED or os.path.exists(f"{path}.aria2"):  # which aria2 keeps beside its file
        return Form("", "unfinished download(s)", f"{path} is an unfinished download. Let it finish.", size)
    with open(path, "rb") as file:
        stored = file.read(_HEAD)
    if form := _placeholder(source, stored, how):  # which is not compressed, whatever its name says
        return form._replace(size=form.size or size)
    return _content(source, next(read_bytes(path, _HEAD), b""), how)._replace(size=size)


def _placeholder(source: Source, head: bytes, how: Reading) -> Form | None:
    """What a download or a clone has left in place of the data."""
    path = source.path
    if re.match(_POINTER, head) or path.suffix == ".dvc":
        declared = re.search(rb"\nsize (\d{1,18})\b|-s(\d{1,18})--", head)
        problem = f"{path} is a placeholder of Git LFS, git-annex or DVC. Fetch the data, as with `git lfs pull`."
        return Form("", "placeholder(s)", problem, int(declared[1] or declared[2]) if declared else 0)
    # In a folder, a page with no ending may be one of a site that the user has mirrored.
    promises_data = suffix(path) in (*PLAIN, *STRUCTURED) and (source.chosen or suffix(path) != "")
    if promises_data and how.dataset != "plain" and re.match(_ERROR_PAGE, head):
        return Form(
            "",
            "web page(s) in place of data",
            f"{path} is a web page or an error message, as a failed download leaves. Download it again, or give "
            "--dataset=plain to train on it as it is.",
        )
    return None


def _content(source: Source, head: bytes, how: Reading) -> Form:
    path = source.path
    for signature, (what, remedy) in _SIGNATURES.items():
        if re.match(signature, head):
            return Form("", "archive(s) or document(s)", f"{path} is {what}. {remedy}.")
    if suffix(path) in (".pkl", ".pickle"):
        return Form("", "pickle(s)", f"{path} is a pickle, and opening one can run any code. Export its text.")
    if not head and not source.chosen:
        return Form("", "empty file(s)", f"{path} is empty. Write it again, or remove it.")
    if how.dataset in RAW_DATASETS and source.chosen:
        return Form("text")

    goes_by_name = how.dataset not in ("plain", *RAW_DATASETS)
    if goes_by_name and suffix(path) in (*SHARDS, *readers.COLUMNAR):
        if path != unpacked(path):
            return Form("", "compressed binary file(s)", f"{path} is read in place, so decompress it first.")
        return Form("ids") if suffix(path) in SHARDS else _records(source, how)

    # As for git, a NUL makes a file binary. One that the user has named may have a few.
    text = head.decode(detect(head, how.encoding), "replace")
    if text.count("\0") > (len(text) / 10 if source.chosen else 0):
        return Form(
            "",
            "binary file(s)",
            f"{path} holds NUL bytes, so it is binary, or UTF-16 without a BOM. For that, give --encoding=utf-16-le "
            "or --encoding=utf-16-be. A file of token ids must end in .bin or .npy.",
        )
    if how.dataset == "chat" and source.chosen and suffix(path) not in readers.TABLES:
        return Form("chats", is_records=True)
    if goes_by_name and suffix(path) in (*readers.RECORDS, ".ipynb"):
        return _records(source, how)
    if not goes_by_name or not readers.begins_as_records(text.lstrip("\ufeff \n"), how.text_field or "text"):
        return Form("text")
    is_wiki = path.name.startswith("wiki_")
    return Form("text", is_records=is_wiki, is_raw_json=not is_wiki)


def _records(source: Source, how: Reading) -> Form:
    path = source.path
    if suffix(path) not in (".json", ".ipynb", *readers.TABLES):
        return _by_first_record(path, how)
    # These are as often settings or a project's other files as they are data, so one that has no text is skipped.
    readers.head_of(path, how.encoding)  # but one that is damaged, or in another encoding, is refused
    try:
        return _by_first_record(path, how)
    except Refusal as refusal:
        as_it_is = "" if how.dataset == "chat" else " To train on the file as it is, give --dataset=plain."
        return Form("", NO_DATA, f"{refusal}{as_it_is}")


def _by_first_record(path: Path, how: Reading) -> Form:
    field = how.text_field or "text"
    if suffix(path) == ".ipynb":
        next(readers.read_documents(path, how.encoding, field))
        return Form("text")
    if how.dataset == "chat" and suffix(path) in readers.TABLES:
        raise Refusal(f"{path} is a table, and chats come as JSON, Parquet or Arrow. Convert it.")
    if not readers.holds_records(path, how.encoding, field):
        return Form("text", is_raw_json=True)
    if how.dataset == "chat":  # conversations.py says what a record lacks
        return Form("chats", is_records=True)

    where, record = next(readers.read_records(path, how.encoding, field), ("", ""))
    if ids_field(record, how.text_field):
        return Form("ids", is_records=True)
    if isinstance(record, dict) and isinstance(record.get(field, 0), str | None):
        return Form("text", is_records=True)
    if readers.is_chat(record):
        return Form("chats", is_records=True)
    if not isinstance(record, str):
        readers.text_of(record, field, where)  # which says what is wrong
    return Form("text", is_records=True)


def has_field(path: Path, field: str, encoding: str | None) -> bool:
    """Whether the file holds records, and the first one has this field."""
    if suffix(path) not in readers.RECORDS:
        return False
    try:
        _, record = next(readers.read_records(path, encoding, field), ("", None))
    except Refusal:  # reading it in earnest says why
        return False
    return isinstance(record, dict) and field in record


def ids_field(record: Any, text_field: str | None) -> str | None:
    """The field with the record's token ids, if it is to be read for those."""
    if not isinstance(record, dict):
        return None
    field = text_field or ("text" if "text" in record else "input_ids")
    value = record.get(field)
    return field if isinstance(value, list) and all(isinstance(item, int) for item in value[:1]) else None

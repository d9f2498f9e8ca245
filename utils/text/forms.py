"""What one file holds, by its name and its first bytes: text, token ids or chats, or why it is none of them."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Refusal
from . import readers
from .decoding import detect, read_bytes, suffix, unpacked
from .sources import RAW_DATASETS, Source

SHARDS = ".bin", ".npy"
_HEAD = 8192  # bytes
_UNFINISHED = ".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2"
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
    content: str  # "text", "ids" or "chats". For a file that cannot be used, what such files are called.
    problem: str = ""  # why it cannot, with the remedy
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
    if path.suffix.lower() in _UNFINISHED:
        return Form("unfinished download(s)", f"{path} is an unfinished download. Let it finish.", size)
    with open(path, "rb") as file:
        stored = file.read(_HEAD)
    if form := _placeholder(path, stored, how):  # which is not compressed, whatever its name says
        return form._replace(size=form.size or size)
    return _content(source, next(read_bytes(path, _HEAD), b""), how)._replace(size=size)


def _placeholder(path: Path, head: bytes, how: Reading) -> Form | None:
    """What a download or a clone has left in place of the data."""
    if re.match(_POINTER, head) or path.suffix == ".dvc":
        declared = re.search(rb"\nsize (\d{1,18})\b|-s(\d{1,18})--", head)
        problem = f"{path} is a placeholder of Git LFS, git-annex or DVC. Fetch the data, as with `git lfs pull`."
        return Form("placeholder(s)", problem, int(declared[1] or declared[2]) if declared else 0)
    promises_data = suffix(path) in (".txt", *readers.RECORDS, *SHARDS) or path != unpacked(path)
    if promises_data and how.dataset != "plain" and re.match(_ERROR_PAGE, head):
        return Form(
            "web page(s) in place of data",
            f"{path} is a web page or an error message, as a failed download leaves. Download it again, or give "
            "--dataset=plain to train on it as it is.",
        )
    return None


def _content(source: Source, head: bytes, how: Reading) -> Form:
    path = source.path
    for signature, (what, remedy) in _SIGNATURES.items():
        if re.match(signature, head):
            return Form("archive(s) or document(s)", f"{path} is {what}. {remedy}.")
    if not head and not source.chosen:
        return Form("empty file(s)", f"{path} is empty.")
    if how.dataset in RAW_DATASETS and source.chosen:
        return Form("text")

    goes_by_name = how.dataset not in ("plain", *RAW_DATASETS)
    if goes_by_name and suffix(path) in (*SHARDS, *readers.COLUMNAR):
        if path != unpacked(path):
            return Form("compressed binary file(s)", f"{path} is read in place, so decompress it first.")
        return Form("ids") if suffix(path) in SHARDS else _records(source, how)

    # As for git, a NUL makes a file binary. One that the user has named may have a few.
    text = head.decode(detect(head, how.encoding), "replace")
    if text.count("\0") > (len(text) / 10 if source.chosen else 0):
        return Form(
            "binary file(s)",
            f"{path} holds NUL bytes, so it is binary, or UTF-16 without a BOM. For that, give --encoding=utf-16-le "
            "or --encoding=utf-16-be. A file of token ids must end in .bin or .npy.",
        )
    if goes_by_name and suffix(path) in readers.RECORDS:
        return _records(source, how)
    if how.dataset == "chat" and source.chosen:
        return Form("chats", is_records=True)
    if not goes_by_name or not readers.begins_as_records(text.lstrip("\ufeff \n"), how.text_field or "text"):
        return Form("text")
    is_wiki = path.name.startswith("wiki_")
    return Form("text", is_records=is_wiki, is_raw_json=not is_wiki and suffix(path) != ".ipynb")


def _records(source: Source, how: Reading) -> Form:
    """By the first one."""
    path = source.path
    if how.dataset == "chat" and suffix(path) in readers.TABLES:
        return Form("table(s)", f"{path} is a table, and chats come as JSON, Parquet or Arrow. Convert it.")
    if how.dataset == "chat":
        return Form("chats", is_records=True)
    field = how.text_field or "text"
    try:
        if not readers.holds_records(path, how.encoding, field):
            return Form("text", is_raw_json=True)
        where, record = next(readers.read_records(path, how.encoding, field), ("", {field: ""}))
        if ids_field(record, how.text_field):
            return Form("ids", is_records=True)
        if readers.is_chat(record) and not isinstance(record.get(field), str):
            return Form("chats", is_records=True)
        if not isinstance(record, str):
            readers.text_of(record, field, where)
        return Form("text", is_records=True)
    except Refusal as refusal:
        if suffix(path) not in (".json", *readers.TABLES):  # those are as often settings or metadata as they are data
            raise
        problem = f"{refusal} To train on the file as it is, give --dataset=plain."
        return Form(f"JSON or CSV file(s) without a field {field!r} of text", problem)


def ids_field(record: Any, text_field: str | None) -> str | None:
    """The field with the record's token ids, if it is to be read for those."""
    if not isinstance(record, dict):
        return None
    field = text_field or ("text" if "text" in record else "input_ids")
    value = record.get(field)
    return field if isinstance(value, list) and all(isinstance(item, int) for item in value[:1]) else None

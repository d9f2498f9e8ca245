"""What one file holds, judged by its name and its first bytes: text, token ids or chats, or why it is none of them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal
from .decoding import COLUMNAR, RECORDS, TABLES, begins_as_records, detect, head_of, read_bytes, suffix, unpacked
from .sources import RAW_DATASETS, Source

SHARDS = ".bin", ".npy"
STRUCTURED = *RECORDS, *SHARDS
PLAIN = "", ".txt", ".text", ".tokens", ".raw"  # the usual endings of a plain-text corpus
CODE = (
    ".py", ".pyi", ".ipynb", ".sh", ".js", ".jsx", ".ts", ".tsx", ".c", ".h", ".cc", ".cpp", ".cu", ".java", ".go",
    ".rs", ".rb", ".php", ".lua", ".swift", ".kt", ".scala", ".css", ".html", ".yaml", ".yml", ".toml", ".ini", ".cfg",
)  # fmt: skip
NO_DATA = "JSON or CSV file(s) in which no data was found"

# Names of files that come with a data set and are no part of it.
METADATA = re.compile(
    r"(readme|licen[cs]e|citation|changelog)(\.(md|txt|rst|cff|bib))?|package-lock\.json"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"  # of `datasets`
    r"|meta\.pkl|.*\.idx|.*(_indexmap_.*|_idx|_index)\.npy"  # of nanoGPT and Megatron
    r"|.*\.(dvc|md5|sha\d+)|(md5|sha\d+)sums(\.txt)?",
    re.IGNORECASE,
)
# Paths of files that Python, Windows and wget leave behind.
STRAY = re.compile(r"(.*/)?(__pycache__/.*|desktop\.ini|thumbs\.db|.*:zone\.identifier|wget-log.*)", re.IGNORECASE)

_HEAD = 8192  # bytes
_UNFINISHED = ".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2", ".tmp"
_UNPACK = "Unpack it, or export its text"
_SIGNATURES = {  # a file's first bytes -> what it is, and the remedy
    rb"(?s).{257}ustar[\0 ]": ("a tar archive", _UNPACK),
    rb"PK\x03\x04": ("a zip archive, as .docx, .xlsx, .epub, .npz and .pt files are too", _UNPACK),
    rb"7z\xbc\xaf|Rar!\x1a": ("an archive", _UNPACK),
    rb"WARC/\d\.\d\r?\n": ("a web archive", _UNPACK),
    rb"%PDF-|\{\\rtf1": ("a formatted document", "Export its text"),
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x04\x22\x4d\x18": (  # gzip, zstd, xz, bzip2, lz4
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


class FileType(NamedTuple):
    content: str  # "text", "ids" or "chats"; or "", if the file cannot be used
    skipped_as: str = ""  # what the log calls such unusable files
    problem: str = ""  # what is wrong with this one, with the remedy
    size: int = 0  # in bytes. For a Git LFS pointer, the size of the file that it points to.
    is_records: bool = False
    is_raw_json: bool = False  # it is read as plain text, with its markup

    @property
    def is_structured(self) -> bool:
        return self.is_records or self.content == "ids"


class ReadOptions(NamedTuple):
    """The options that a file's type depends on."""

    encoding: str | None
    text_field: str | None
    dataset: str | None


def _unusable(skipped_as: str, problem: str, size: int = 0) -> FileType:
    return FileType("", skipped_as, problem, size)


def type_of(source: Source, how: ReadOptions) -> FileType:
    found = _failed_download(source, how) or _by_content(source, how)
    return found._replace(size=found.size or source.path.stat().st_size)


def _failed_download(source: Source, how: ReadOptions) -> FileType | None:
    """What a download or a clone has left in place of the data, if the file is such a thing."""
    path = source.path
    if path.suffix.lower() in _UNFINISHED or os.path.exists(f"{path}.aria2"):  # aria2 keeps that until it is done
        return _unusable("unfinished download(s)", f"{path} is an unfinished download. Let it finish.")

    with open(path, "rb") as file:  # a pointer or an error page is not compressed, whatever its name says
        head = file.read(_HEAD)
    if re.match(_POINTER, head) or path.suffix == ".dvc":
        declared = re.search(rb"\nsize (\d{1,18})\b|-s(\d{1,18})--", head)
        size = int(declared[1] or declared[2]) if declared else 0
        problem = f"{path} is a placeholder of Git LFS, git-annex or DVC. Fetch the data, as with `git lfs pull`."
        return _unusable("placeholder(s)", problem, size)

    may_be_mirrored_page = suffix(path) == "" and not source.chosen  # the user may train on a whole web site
    is_named_as_data = suffix(path) in (*PLAIN, *STRUCTURED) and not may_be_mirrored_page
    if is_named_as_data and how.dataset != "plain" and re.match(_ERROR_PAGE, head):
        return _unusable(
            "web page(s) in place of data",
            f"{path} is a web page or an error message, as a failed download leaves. Download it again, or give "
            "--dataset=plain to train on it as it is.",
        )
    return None


def _by_content(source: Source, how: ReadOptions) -> FileType:
    path, ending = source.path, suffix(source.path)
    head = next(read_bytes(path, _HEAD), b"")
    for signature, (what, remedy) in _SIGNATURES.items():
        if re.match(signature, head):
            return _unusable("archive(s) or document(s)", f"{path} is {what}. {remedy}.")
    if ending in (".pkl", ".pickle"):
        return _unusable("pickle(s)", f"{path} is a pickle, and opening one can run any code. Export its text.")
    if not head and not source.chosen:
        return _unusable("empty file(s)", f"{path} is empty. Write it again, or remove it.")
    if how.dataset in RAW_DATASETS and source.chosen:
        return FileType("text")

    ending_gives_format = how.dataset not in ("plain", *RAW_DATASETS)
    if ending_gives_format and ending in (*SHARDS, *COLUMNAR):
        if path != unpacked(path):
            return _unusable("compressed binary file(s)", f"{path} is read in place, so decompress it first.")
        return FileType("ids") if ending in SHARDS else _by_first_record(path, how)

    # As in git, a NUL makes a file binary. One that the user has named may have a few.
    text = head.decode(detect(head, how.encoding), "replace")
    allowed_nuls = len(text) / 10 if source.chosen else 0
    if text.count("\0") > allowed_nuls:
        return _unusable(
            "binary file(s)",
            f"{path} holds NUL bytes, so it is binary, or UTF-16 without a BOM. For that, give --encoding=utf-16-le "
            "or --encoding=utf-16-be. A file of token ids must end in .bin or .npy.",
        )
    if not ending_gives_format:
        return FileType("text")
    if how.dataset == "chat" and source.chosen and ending not in TABLES:
        return FileType("chats", is_records=True)
    if ending in (".json", ".ipynb", *TABLES):
        return _by_first_record_or_unusable(path, how)
    if ending in RECORDS:
        return _by_first_record(path, how)
    if begins_as_records(text.lstrip("\ufeff \n"), how.text_field or "text"):
        is_wiki = path.name.startswith("wiki_")  # wikiextractor --json gives its files no ending
        return FileType("text", is_records=is_wiki, is_raw_json=not is_wiki)
    return FileType("text")


def _by_first_record_or_unusable(path: Path, how: ReadOptions) -> FileType:
    """A .json or .csv file is as often a project's settings as it is data, so one without text may be skipped."""
    head_of(path, how.encoding)  # refuses a file that is damaged or in another encoding, which is not skipped
    try:
        return _by_first_record(path, how)
    except Refusal as refusal:
        remedy = "" if how.dataset == "chat" else " To train on the file as it is, give --dataset=plain."
        return _unusable(NO_DATA, f"{refusal}{remedy}")


def _by_first_record(path: Path, how: ReadOptions) -> FileType:
    from . import readers

    if content := readers.content_of_records(path, how.encoding, how.text_field, wants_chats=how.dataset == "chat"):
        return FileType(content, is_records=True)
    return FileType("text", is_raw_json=suffix(path) == ".json")

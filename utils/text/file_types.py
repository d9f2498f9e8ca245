"""What one file holds, or why it cannot be read."""

import re
from argparse import Namespace
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal
from .cache import cache_folder
from .code_key import code_key
from .decoding import COLUMNAR, RECORDS, SHARDS, TABLES, has_format, head_of, read_bytes, read_text, suffix, unpacked
from .sources import RAW_DATASETS, Source
from .survey import remembered

DATA = ".txt", ".text", ".tokens", ".raw", *RECORDS, *SHARDS
CODE = (
    ".py", ".pyi", ".ipynb", ".sh", ".js", ".jsx", ".mjs", ".ts", ".tsx", ".vue", ".c", ".h", ".cc", ".cpp", ".hpp",
    ".cu", ".cs", ".java", ".go", ".rs", ".rb", ".php", ".lua", ".swift", ".kt", ".scala", ".dart", ".zig", ".r", ".jl",
    ".hs", ".ex", ".exs", ".erl", ".clj", ".lean", ".sql", ".css", ".html", ".yaml", ".yml", ".toml", ".ini", ".cfg",
)  # fmt: skip
UNFINISHED = ".part", ".partial", ".crdownload", ".download", ".incomplete", ".aria2", ".tmp"

_METADATA = re.compile(  # names of files that come with a data set and are no part of it
    r"(readme|licen[cs]e|citation|changelog)(\.(md|txt|rst|cff|bib))?|package-lock\.json|metadata\.(csv|json)"
    r"|(requirements|vocab)\.txt|manifest\.json|sample_submission\.csv"
    r"|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"  # of `datasets`
    r"|meta\.pkl|.*\.idx|.*(_indexmap_.*|_idx|_index)\.npy"  # of nanoGPT and Megatron
    r"|.*\.(dvc|md5|sha\d+)|(md5|sha\d+)sums(\.txt)?",
    re.IGNORECASE,
)
_STRAY = re.compile(r"desktop\.ini|.*:zone\.identifier|wget-log.*", re.IGNORECASE)  # text that tools leave behind
_HEAD = 8192  # bytes
_PACKED = (
    rb"(?s).{257}ustar[\0 ]|PK\x03\x04|7z\xbc\xaf|Rar!\x1a|WARC/\d\.\d\r?\n|%PDF-|\{\\rtf1"
    rb"|\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY|\x04\x22\x4d\x18"  # gzip, zstd, xz, bzip2, lz4
)
_POINTER = rb"version https://git-lfs\.github\.com/spec/|[./]*(\.git/)?annex/objects/"
_ERROR_PAGE = (
    rb"(?i)\s*(<!doctype html|<html[\s>]|(<\?xml[^>]*>\s*)?<Error><Code>"
    rb"|((40\d:? )?(entry |repository )?not found|invalid username or password\."
    rb"|access to \S+ \S+ is restricted.*)\s*$)"
)
_JSON = r'(\[\s*)?\{\s*"[^"\n]*"\s*:'
_AS_IT_IS = "To train on the file as it is, name it and give --dataset=plain."


class FileType(NamedTuple):
    kind: str  # "text", "records" (of text), "ids", "chats", "settings" (in JSON) or "no data"
    problem: str = ""  # with its remedy


def is_metadata(source: Source) -> bool:
    return not source.chosen and bool(_METADATA.fullmatch(source.path.name))


def is_source_tree(files: Collection[Source]) -> bool:
    """One or two scripts come with many a data set."""
    endings = [suffix(source.path) for source in files]
    return sum(ending in CODE for ending in endings) > max(2, sum(ending in DATA for ending in endings))


def types_of(files: list[Source], o: Namespace, is_tree: bool = False) -> dict[Source, FileType]:
    chosen = [str(source.path) for source in files if source.chosen]
    key = o.encoding, o.text_field, o.dataset, chosen, is_tree, code_key(__name__)
    paths, cache = [source.path for source in files], cache_folder(o.cache_dir)
    types = remembered(paths, cache, key, lambda path: _type_of(path, str(path) in chosen, is_tree, o))
    return {source: FileType(*fields) for source, (_, fields) in zip(files, types, strict=True)}


def _type_of(path: Path, is_chosen: bool, is_tree: bool, o: Namespace) -> FileType:
    ending = suffix(path)
    if problem := _why_unreadable(path, is_chosen, o.dataset):
        return FileType("no data", f"{path} {problem}")
    head = next(read_bytes(path, _HEAD), b"")
    is_nothing = _STRAY.fullmatch(path.name) or not (head or ending in (*COLUMNAR, ".npy"))
    if is_nothing and not is_chosen:
        return FileType("no data")
    if o.dataset in RAW_DATASETS and (is_chosen or ending in ("", ".txt", ".raw")):
        return FileType("text")
    if o.dataset == "chat" and (is_chosen or ending in TABLES):
        return FileType("records" if ending in TABLES else "chats")
    if o.dataset != "plain" and ending in SHARDS:
        return FileType("ids")

    is_plain = o.dataset in ("plain", *RAW_DATASETS)
    if is_plain or ending in TABLES or ending not in (*RECORDS, ".ipynb"):  # the others' parsers notice damage
        is_binary = b"\0" in head and not is_chosen  # as git tells
        if problem := _why_no_clean_text(path, o.encoding, allows_nul=o.dataset == "plain" and not is_binary):
            return FileType("no data" if is_binary else "text", problem)
    return FileType("text") if is_plain else _by_format(path, is_tree, o)


def _why_unreadable(path: Path, is_chosen: bool, dataset: str | None) -> str | None:
    if path.suffix.lower() in UNFINISHED or path.with_name(f"{path.name}.aria2").exists():
        return "is an unfinished download. Let it finish."
    with open(path, "rb") as file:  # a pointer or an error page is not compressed, whatever its name says
        head = file.read(_HEAD)
    if re.match(_POINTER, head) or path.suffix == ".dvc":
        return "is a placeholder of Git LFS, git-annex or DVC. Fetch the data, as with `git lfs pull`."
    is_named_as_data = suffix(path) in DATA or (is_chosen and not suffix(path))
    if is_named_as_data and dataset != "plain" and re.match(_ERROR_PAGE, head):
        return f"is a web page or an error message, as a failed download leaves. Download it again. {_AS_IT_IS}"
    if suffix(path) in (*SHARDS, *COLUMNAR) and path != unpacked(path):
        return "is read in place, so decompress it first."
    if suffix(path) in (".pkl", ".pickle") or re.match(_PACKED, next(read_bytes(path, _HEAD), b"")):
        return "is an archive, a pickle or a formatted document, or its name hides its compression. Export its text."
    return None


def _why_no_clean_text(path: Path, encoding: str | None, allows_nul: bool) -> str | None:
    try:
        if not any("\0" in text and not allows_nul for text in read_text(path, encoding)):
            return None
    except Refusal as refusal:
        return str(refusal)
    return (
        f"{path} holds NUL characters, so it is damaged, binary, UTF-32, or UTF-16 without a BOM. Save it as UTF-8, or "
        f"give --encoding=utf-16-le. Token ids must end in .bin or .npy. {_AS_IT_IS}"
    )


def _by_format(path: Path, is_tree: bool, o: Namespace) -> FileType:
    kind = "text"
    try:
        if has_format(path, o.encoding):
            from .readers import content_of

            kind = content_of(path, o.encoding, o.text_field, wants_chats=o.dataset == "chat")
    except Refusal as refusal:
        if suffix(path) in COLUMNAR:  # pyarrow may be missing, which must not be remembered
            raise
        return FileType("no data", str(refusal) if o.dataset == "chat" else f"{refusal} {_AS_IT_IS}")
    if is_tree:  # where JSON is text like any other
        return FileType("text" if kind == "settings" else kind)
    if kind == "text" and suffix(path) != ".ipynb" and re.match(_JSON, head_of(path, o.encoding)):
        return FileType(kind, f"{path} holds JSON. To read its records, rename it to .jsonl. {_AS_IT_IS}")
    return FileType(kind)

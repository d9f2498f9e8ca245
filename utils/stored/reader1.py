"""Text and token ids as --reader_version=1 reads them. That must never change, or its runs could not be repeated.

Unlike text/selection.py and text/readers.py, this guesses which files are binary, takes CSV, notebooks and most .json
files for plain text, stops at the end of a JSON array, and knows only whole .npy files of ids.
"""

import re
from argparse import Namespace
from pathlib import Path

from ..text import readers
from ..text.decoding import Documents, decoder_for, head_of, read_bytes, read_text, suffix
from ..text.held_out import SPLIT_OF_WORD
from ..text.resuming import listed_sources
from ..text.selection import Selection, with_hashes
from ..text.sources import LAYOUTS, ORDER, RAW_DATASETS, Skipped, Source, covered, locate, natural, sources_in

SPLITS = {word: SPLIT_OF_WORD[word] for word in ("train", "training", "test", "valid", "validation", "val", "dev")}
SPLIT_NAME = re.compile(
    rf"(?P<prefix>.*[._-])?(?P<split>{'|'.join(SPLITS)})(?:[._-]?\d+(?:-of-\d+.*?)?)?"
    r"(?P<suffix>(?:\.(?:txt|text|tokens|raw|jsonl|ndjson|json|parquet|npy))*)(?:\.(?:gz|bz2|xz))?",
    re.IGNORECASE,
)


def find_sources(
    data: str | None, valid_data: str | None, dataset: str | None, skipped: Skipped
) -> dict[str, list[Source]]:
    """split -> files, by the names directly in --data. What is left out is added to `skipped`."""
    if data is None:
        return {"train": covered(None, "--data", skipped)}

    root, entries = locate(data, "--data", skipped)
    splits = _entries_by_split(data, dataset, root, entries, skipped)
    chosen = len(splits) > 1 or Path(data).is_file() or dataset in RAW_DATASETS
    found = {split: sources_in(root, splits[split], chosen, skipped) for split in ORDER if split in splits}
    if valid_data:
        found["valid"] = covered(valid_data, "--valid_data", skipped)
        held = {source.path.resolve() for source in found["valid"]}
        found["train"] = [source for source in found["train"] if source.path.resolve() not in held]
    return found


def _entries_by_split(
    data: str, dataset: str | None, root: Path, entries: list[Path], skipped: Skipped
) -> dict[str, list[Path]]:
    if Path(data).is_dir() and dataset in LAYOUTS:
        layout = {split: sorted(root.glob(pattern), key=natural) for split, pattern in LAYOUTS[dataset].items()}
        if layout["train"]:
            return {split: paths for split, paths in layout.items() if paths}
    if dataset in RAW_DATASETS and root / dataset in entries:
        return {"train": [root / dataset]}
    if Path(data).is_file():
        return {"train": entries}

    splits = _by_name(entries, raw=dataset in RAW_DATASETS)
    named = {entry for paths in splits.values() for entry in paths}
    others = [entry for entry in entries if entry not in named]
    if "train" not in splits:
        return splits | {"train": others}
    skipped["file(s) or folder(s) beside the splits"] += others
    return splits


def _by_name(entries: list[Path], raw: bool) -> dict[str, list[Path]]:
    """The entries that are named as splits, or nothing if they do not look like a set of splits."""
    families: dict[tuple[str, str], dict[str, list[Path]]] = {}  # (prefix, kind) -> split -> entries
    for entry in entries:
        if match := SPLIT_NAME.fullmatch(entry.name):
            prefix, ending = (match["prefix"] or "").lower(), match["suffix"].lower()
            kind = ending if ending in (".npy", ".txt.raw") else ""  # these two are other encodings of the same text
            family = families.setdefault((prefix, kind), {})
            family.setdefault(SPLITS[match["split"].lower()], []).append(entry)

    def convincing(prefix: str, family: dict[str, list[Path]]) -> bool:
        # On its own, night_train.txt is a story, and test/ is a part of a source tree.
        is_set = "train" in family and len(family) > 1
        are_files = all(entry.is_file() for split in family.values() for entry in split)
        return is_set or (are_files and prefix[-1:] in ("", "."))

    def rank(key: tuple[str, str]) -> tuple[bool, bool, bool, int]:
        """The lowest is read: token ids before text, and ptb.train before ptb.char.train."""
        prefix, kind = key
        lacks_train = "train" not in families[key]
        is_text = kind != ".npy"
        suits_dataset = (kind == ".txt.raw") == raw
        return lacks_train, is_text, not suits_dataset, len(prefix)

    keys = [key for key in families if convincing(key[0], families[key])]
    return families[min(keys, key=rank)] if keys else {}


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

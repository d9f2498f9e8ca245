"""The files and splits of --reader_version=1. That must never change, or its runs could not be repeated."""

import re
from pathlib import Path

from ..text.held_out import SPLIT_OF_WORD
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

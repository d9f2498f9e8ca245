"""One entry of `datasets` -> its records, from files or the hub."""

import glob
import re
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Refusal, log, require
from ..hub import refusing
from ..text.decoding import COLUMNAR, RECORDS, suffix
from ..text.readers import read_records
from ..text.selection import select
from ..text.sources import all_files

Records = list[tuple[str, Any]]  # each after its file and line, for messages
ReadFiles = Callable[[dict[str, Any], Namespace], dict[str, Records]]  # a local entry -> each split's records

HUB_KEYS = "name", "revision", "data_files"


def read_entry(entry: dict[str, Any], o: Namespace, read: ReadFiles) -> dict[str, Records]:
    """split -> records. Only a folder with splits of its own, and no `split` asked for, gives several."""
    path = entry["path"]
    for_hub = {key: entry[key] for key in HUB_KEYS if key in entry}
    if not _is_local(path):
        datasets = require("datasets", "hf", f"{path} is no file. A data set from the hub")
        with refusing(f"{path} is no file, and the hub says", "Check the path"):
            rows = datasets.load_dataset(path, split=entry.get("split", "train"), **for_hub)
        if not _names_commit(entry):
            log.info(f"the hub gave no commit for {path}, so a resume will know its records by their hash alone")
        return {"train": [(f"{path}, row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1)]}

    if for_hub:
        raise Refusal(f"datasets: {min(for_hub)} is for the hub. For {path}, let `path` name the files.")
    splits = read(entry, o)
    if "split" not in entry:
        return splits
    if "valid" in splits:
        splits["validation"] = splits["valid"]  # the hub's name for it
    with refusing(f"datasets: split {entry['split']!r}", "Write it as train[:50%] or train[10:20]"):
        wanted = require("datasets", "hf", "A `split`").ReadInstruction.from_spec(entry["split"])
        parts = wanted.to_absolute({name: len(records) for name, records in splits.items()})
    return {"train": [record for part in parts for record in splits[part.splitname][part.from_ : part.to]]}


def _is_local(path: str) -> bool:
    return Path(path).exists() or suffix(Path(path)) in RECORDS or glob.has_magic(path) or path[0] in "./"


def _names_commit(entry: dict[str, Any]) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", entry.get("revision") or ""))


def at_commit(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry, with its revision pinned to today's commit if it is on the hub and the hub answers."""
    if not (_is_local(entry["path"]) or _names_commit(entry)):
        with suppress(Exception):  # read_entry() then reads the cache, or says what is wrong
            hub = require("huggingface_hub", "hf", "A data set from the hub").HfApi()
            return entry | {"revision": hub.dataset_info(entry["path"], revision=entry.get("revision"), timeout=10).sha}
    return entry


def read_files(entry: dict[str, Any], o: Namespace, is_resume: bool) -> dict[str, Records]:
    def read(path: Path) -> Records:
        is_columnar = suffix(path) in COLUMNAR
        return [(where, _without_nulls(row) if is_columnar else row) for where, row in read_records(path, o.encoding)]

    own = {"data": entry["path"], "dataset": "chat", "valid_data": None, "text_field": None}
    held_elsewhere = all_files(o.valid_data) if o.valid_data and "held" not in entry else ()
    sources = select(Namespace(**vars(o) | own), held_elsewhere, is_resume).sources
    return {split: [record for file in files for record in read(file.path)] for split, files in sources.items()}


def _without_nulls(value: Any) -> Any:
    """Arrow gives each row the keys of all rows, so that a tool call would have the arguments of every tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value

"""One entry of `datasets` -> its records, from files or the hub."""

import glob
import re
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Refusal, log, require
from ..hub import first_line
from ..text.decoding import COLUMNAR, RECORDS, suffix
from ..text.readers import read_records
from ..text.selection import select
from ..text.sources import all_files

Records = list[tuple[str, Any]]  # each after its file and line, for messages
ReadFiles = Callable[[dict[str, Any], Namespace], dict[str, Records]]  # a local entry -> each split's records

_HUB_KEYS = "name", "revision", "data_files"


def read_entry(entry: dict[str, Any], o: Namespace, read: ReadFiles) -> dict[str, Records]:
    """split -> records. Only a folder with splits of its own, and no `split` asked for, gives several."""
    if _is_local(entry["path"]):
        return from_files(entry, o, read)
    return {"train": from_hub(entry)}


def _is_local(path: str) -> bool:
    return Path(path).exists() or suffix(Path(path)) in RECORDS or glob.has_magic(path) or path[0] in "./"


def _names_commit(entry: dict[str, Any]) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", entry.get("revision") or ""))


def at_commit(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry, with its revision pinned to today's commit if it is on the hub and the hub answers."""
    if _is_local(entry["path"]) or _names_commit(entry):
        return entry
    with suppress(Exception):  # from_hub() then reads the cache, or says what is wrong
        hub = require("huggingface_hub", "hf", "A data set from the hub").HfApi()
        info = hub.dataset_info(entry["path"], revision=entry.get("revision"), timeout=10)
        return entry | {"revision": info.sha}
    return entry


def read_files(entry: dict[str, Any], o: Namespace, is_resume: bool) -> dict[str, Records]:
    is_valid_data = "held" in entry
    own = {"data": entry["path"], "dataset": "chat", "valid_data": None, "text_field": None}
    reading = Namespace(**vars(o) | own)
    held_elsewhere = all_files(o.valid_data) if o.valid_data and not is_valid_data else ()
    return {
        split: [record for source in files for record in _read(source.path, o.encoding)]
        for split, files in select(reading, held_elsewhere, is_resume).sources.items()
    }


def _read(path: Path, encoding: str | None) -> Iterable[tuple[str, Any]]:
    records = read_records(path, encoding)
    if suffix(path) in COLUMNAR:
        return ((where, _without_nulls(row)) for where, row in records)
    return records


def _without_nulls(value: Any) -> Any:
    """Arrow gives each row the keys of all rows, so that a tool call would have the arguments of every tool."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def from_files(entry: dict[str, Any], o: Namespace, read: ReadFiles) -> dict[str, Records]:
    for key in _HUB_KEYS:
        if key in entry:
            raise Refusal(f"datasets: {key} is for the hub. For {entry['path']}, let `path` name the files.")
    splits = read(entry, o)
    if "split" not in entry:
        return splits
    if "valid" in splits:
        splits["validation"] = splits["valid"]  # the hub's name for it
    sizes = {name: len(records) for name, records in splits.items()}
    slices = require("datasets", "hf", "A `split`").ReadInstruction
    try:
        parts = slices.from_spec(entry["split"]).to_absolute(sizes)
    except ValueError as error:
        raise Refusal(f"datasets: split {entry['split']!r}: {error} Write it as train[:50%] or train[10:20].") from None
    return {"train": [record for part in parts for record in splits[part.splitname][part.from_ : part.to]]}


def from_hub(entry: dict[str, Any]) -> Records:
    datasets = require("datasets", "hf", f"{entry['path']} is no file. A data set from the hub")
    settings = {key: entry[key] for key in _HUB_KEYS if key in entry}
    try:
        rows = datasets.load_dataset(entry["path"], split=entry.get("split", "train"), **settings)
    except Exception as error:  # the hub, the network and Arrow each raise their own kinds
        raise Refusal(f"{entry['path']} is no file, and the hub says: {first_line(error)} Check the path.") from None
    if not _names_commit(entry):
        log.info(f"the hub gave no commit for {entry['path']}, so a resume will know its records by their hash alone")
    return [(f"{entry['path']}, row {number}", _without_nulls(row)) for number, row in enumerate(rows, 1)]


def field_of(record: Any, given: str | None, usual: tuple[str, ...], where: str, key: str) -> str:
    """The field to read: `given`, or else the first usual one that the record has. `key` is how to give one."""
    if not isinstance(record, dict):
        raise Refusal(f"{where} is not an object. Mend or remove it.")
    names = (given,) if given else usual
    for name in names:
        if record.get(name) is not None:
            return name
    has = ", ".join(map(str, list(record)[:10])) or "none"
    raise Refusal(f"{where} has no {' or '.join(names)} (it has: {has}). Mend it, or set {key} under `datasets`.")

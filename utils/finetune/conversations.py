"""One entry of `datasets` -> its conversations, in ShareGPT's form or OpenAI's, from files or the hub."""

import glob
import logging
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Refusal, require
from ..hub import first_line
from ..text.decoding import suffix
from ..text.readers import RECORDS, read_records, text_of
from ..text.selection import select
from ..text.sources import all_files
from .template import Messages, message

log = logging.getLogger("samebits")

FORMATS = ".json", ".jsonl", ".ndjson", ".parquet"  # those of reader version 1
ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in ("user", "assistant", "system", "tool")}
Records = list[tuple[str, Any]]  # each with where it is


def read_conversations(
    entry: dict[str, Any], encoding: str | None, o: Namespace | None = None
) -> dict[str, list[tuple[str, Messages]]]:
    """split -> conversations. Only a folder with splits of its own, and no `split` asked for, gives several."""
    splits = from_files(entry, encoding, o) if _is_local(entry["path"]) else {"train": from_hub(entry)}
    return {
        split: [(where, messages_of(record, entry, where)) for where, record in records]
        for split, records in splits.items()
    }


def _is_local(path: str) -> bool:
    return Path(path).exists() or suffix(Path(path)) in RECORDS or glob.has_magic(path) or path[0] in "./"


def _names_commit(entry: dict[str, Any]) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", entry.get("revision") or ""))


def at_commit(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry, with the commit that it now stands for as its revision, if it is on the hub and the hub answers."""
    if _is_local(entry["path"]) or _names_commit(entry):
        return entry
    with suppress(Exception):  # from_hub() then reads the cache, or says what is wrong
        hub = require("huggingface_hub", "hf", "A data set from the hub").HfApi()
        return entry | {"revision": hub.dataset_info(entry["path"], revision=entry.get("revision"), timeout=10).sha}
    return entry


def _records_by_split(entry: dict[str, Any], encoding: str | None, o: Namespace | None) -> dict[str, Records]:
    if getattr(o, "reader_version", None) == 1:
        from ..text.reader1 import read_chats

        return read_chats(entry["path"], encoding, FORMATS)
    is_held = "held" in entry
    reading = Namespace(data=entry["path"], dataset="chat", encoding=encoding, valid_data=None, text_field=None)
    reading.cache_dir = getattr(o, "cache_dir", None)
    reading.trained_on = getattr(o, "trained_on", ())
    reading.eval = is_held or getattr(o, "eval", False)
    valid_data = None if is_held else getattr(o, "valid_data", None)  # which is an entry of its own
    sources = select(reading, held_elsewhere=all_files(valid_data) if valid_data else ()).sources
    return {
        split: [record for source in files for record in read_records(source.path, encoding)]
        for split, files in sources.items()
    }


def from_files(entry: dict[str, Any], encoding: str | None, o: Namespace | None = None) -> dict[str, Records]:
    if for_the_hub := [key for key in ("name", "revision", "data_files") if key in entry]:
        raise Refusal(f"datasets: {for_the_hub[0]} is for the hub. For {entry['path']}, let `path` name the files.")
    splits = _records_by_split(entry, encoding, o)
    if "split" not in entry:
        return splits
    splits |= {"validation": splits["valid"]} if "valid" in splits else {}
    slices = require("datasets", "hf", "A `split`").ReadInstruction
    try:
        parts = slices.from_spec(entry["split"]).to_absolute({name: len(found) for name, found in splits.items()})
    except ValueError as error:
        raise Refusal(f"datasets: split {entry['split']!r}: {error} Write it as train[:50%] or train[10:20].") from None
    return {"train": [record for part in parts for record in splits[part.splitname][part.from_ : part.to]]}


def from_hub(entry: dict[str, Any]) -> Records:
    datasets = require("datasets", "hf", f"{entry['path']} is no file. A data set from the hub")
    settings = {key: entry[key] for key in ("name", "revision", "data_files") if key in entry}
    try:
        rows = datasets.load_dataset(entry["path"], split=entry.get("split", "train"), **settings)
    except Exception as error:  # the hub, the network and Arrow each have their own
        raise Refusal(f"{entry['path']} is no file, and the hub says: {first_line(error)} Check the path.") from None
    if not _names_commit(entry):
        log.warning(f"the hub gave no commit for {entry['path']}, so an edit there would keep this run from resuming")
    return [(f"{entry['path']}, row {number}", row) for number, row in enumerate(rows, 1)]


def field_of(record: Any, given: str | None, usual: tuple[str, ...], where: str, key: str) -> str:
    """Which of the usual fields a record has, unless the entry names one."""
    if not isinstance(record, dict):
        raise Refusal(f"{where} is not an object. Mend or remove it.")
    names = (given,) if given else usual
    if found := [name for name in names if record.get(name) is not None]:
        return found[0]
    has = ", ".join(map(str, list(record)[:10])) or "none"
    raise Refusal(f"{where} has no {' or '.join(names)} (it has: {has}). Mend it, or set {key} under `datasets`.")


def messages_of(record: Any, entry: dict[str, Any], where: str) -> Messages:
    def field(record: Any, key: str, where: str, *usual: str) -> str:
        return field_of(record, entry.get(key), usual, where, key)

    turns = record[field(record, "field_messages", where, "conversations", "messages")]
    if not isinstance(turns, list):
        raise Refusal(f"{where}: its messages are not a list. Mend or remove the record.")
    messages = [message("system", text_of(record, "system", where))] if record.get("system") else []
    for number, turn in enumerate(turns, 1):
        here = f"{where}, message {number}"
        role = str(turn[field(turn, "message_field_role", here, "from", "role")]).strip()
        if role.lower() not in ROLES:
            raise Refusal(f"{here} has the role {role!r}. Change it to one of: {', '.join(ROLES)}.")
        name = field(turn, "message_field_content", here, "value", "content")
        parts = turn[name]
        if isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts):  # OpenAI's
            content = "".join(text_of(part, "text", here) for part in parts)
        else:
            content = text_of(turn, name, here)
        messages.append(message(ROLES[role.lower()], content))
    return messages

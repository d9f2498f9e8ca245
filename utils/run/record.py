"""A run's record: launches.jsonl has each launch's step and options, and summary.json how the last one ended.

Until a new run is set up, which may take hours, launches.jsonl has only a pending line with the given options.
"""

import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from .. import g
from ..config.flags import FLAGS, ONE_LAUNCH
from ..config.inheritance import with_present_flags
from ..config.options import OF_PARENT, Options, recorded
from ..errors import Refusal, log
from ..files import read_json, write_text
from ..ownership import RECORD, is_run
from . import checkpoint
from .metrics import to_json

Entry = dict[str, Any]
_FIELDS = {"step": int, "options": dict, "derived": dict, "data": dict, "code_folder": str | None}


def read(logdir: Path) -> list[Entry]:
    """The launches that were set up, oldest first."""
    return [entry for entry in _entries(logdir) if "pending" not in entry]


def _entries(logdir: Path) -> list[Entry]:
    if not is_run(logdir):
        return []
    path = logdir / RECORD
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    entries = [_parse(line, f"{path}, line {number},") for number, line in enumerate(lines, 1) if line.strip()]

    history: list[Options] = []
    for entry in entries:  # write() leaves out the stretches that a line shares with the one before
        if shared := history[: entry.pop("shared_stretches", 0)]:
            entry["options"]["earlier_options"] = shared + (entry["options"]["earlier_options"] or [])
        history = entry["options"].get("earlier_options") or []
    for entry in entries:
        version = entry.get("format", 2)  # formats 1 and 2 did not say
        if version < checkpoint.FORMAT and "pending" not in entry:
            from ..stored.migrate import with_old_defaults

            entry["options"] = with_old_defaults(entry["options"], version)
    if entries and (entries[0]["step"] == 0 or first_with_parent(entries)):
        return entries
    from ..stored.launches import completed

    return completed(entries, checkpoint.all_good(logdir), logdir / "config.yaml")


def _parse(line: bytes, where: str) -> Entry:
    try:
        entry = json.loads(line)
        has_fields = all(isinstance(entry[name], kind) for name, kind in _FIELDS.items())
        if has_fields and isinstance(entry.get("format", 2), int):
            return entry
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise Refusal(
        f"{where} is not a launch as samebits writes it, in UTF-8. Restore the file, or move it away, and a resume "
        "takes the options of the newest checkpoint."
    )


def write(logdir: Path, entries: list[Entry]) -> None:
    """The file is replaced whole, so that a kill leaves no half of a line."""
    lines = []
    history: list[Options] = []
    for entry in entries:
        stretches = entry["options"].get("earlier_options") or []
        shared = 0
        while shared < min(len(history), len(stretches)) and history[shared] == stretches[shared]:
            shared += 1
        if shared:
            options = entry["options"] | {"earlier_options": stretches[shared:] or None}
            entry = entry | {"options": options, "shared_stretches": shared}
        lines.append(json.dumps(entry | {"format": checkpoint.FORMAT}) + "\n")
        history = stretches
    write_text(logdir / RECORD, "".join(lines))


def write_pending(logdir: Path, args: Namespace) -> None:
    options = {name: value for name, value in recorded(args).items() if name in vars(args)}
    parent = {name: getattr(args, name) for name in OF_PARENT if getattr(args, name) is not None}
    parent |= {name: os.path.abspath(parent[name]) for name in parent.keys() - {"at_step"}}
    write(logdir, [{"step": 0, "pending": parent, "options": options, "derived": {}, "data": {}, "code_folder": None}])


def options_before_steps(logdir: Path) -> Options:
    """The last launch's options, if it was killed before the run had anything that ties it to them."""
    entries = [] if checkpoint.in_folder(logdir) else _entries(logdir)
    if not entries:
        return {}
    last, first = entries[-1], first_with_parent(entries)
    if "pending" in last:
        return _of_the_run(last["options"]) | {name: last["pending"].get(name) for name in OF_PARENT}
    has_state = has_steps(logdir) or (first and not first["parent"]["weights_only"])
    return {} if has_state else as_saved(last)["options"]


def as_saved(entry: Entry) -> checkpoint.Saved:
    """A launch's step, options and data, under the keys that a checkpoint has for them."""
    options = _of_the_run(entry["options"])
    resolved = options | _of_the_run(entry["derived"])
    saved = {"step": entry["step"], "options": options, "resolved": resolved, "data": {"splits": entry["data"]}}
    return with_present_flags(saved)


def _of_the_run(options: Options) -> Options:
    """Without the options that hold for one launch. A file must never turn on --trust_remote_code, for one."""
    return {name: value for name, value in options.items() if name in FLAGS and name not in ONE_LAUNCH}


def first_with_parent(launches: list[Entry]) -> Entry | None:
    """The launch that wrote start-state.pt. Any before it died without taking a step."""
    return next((launch for launch in launches if launch.get("parent")), None)


def run_id(launches: list[Entry]) -> str | None:
    return next((launch["id"] for launch in launches if launch.get("id")), None)


def has_steps(logdir: Path) -> bool:
    metrics = logdir / "metrics.jsonl"
    return bool(checkpoint.in_folder(logdir)) or (metrics.exists() and metrics.stat().st_size > 0)


def has_begun(logdir: Path) -> bool:
    """Whether the folder has steps, or a state to start from. Until then, any launch may begin the run its own way."""
    return has_steps(logdir) or first_with_parent(read(logdir)) is not None


def read_summary(logdir: Path) -> dict[str, Any]:
    return read_json(logdir / "summary.json") if is_run(logdir) else {}


def flattened(summary: dict[str, Any]) -> dict[str, Any]:
    """Turn the records "valid" and "test" into valid_loss and so on. One from an earlier step is dropped."""
    summary = dict(summary)
    for split in ("valid", "test"):
        scores = summary.pop(split, None)
        if scores and scores["step"] == summary["step"]:
            summary |= {f"{split}_{name}": value for name, value in scores.items() if name not in ("step", "split")}
    return summary


def write_summary(logdir: Path, summary: dict[str, Any]) -> None:
    if g.workers.is_main:
        write_text(logdir / "summary.json", to_json(flattened(summary), indent=1) + "\n")
    log.info(f"fingerprint {summary['fingerprint']}")

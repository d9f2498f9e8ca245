"""launches.jsonl: one line for each launch, with its step and options, written before it trains."""

import json
from pathlib import Path
from typing import Any

from ..config.flags import FLAGS, ONE_LAUNCH
from ..config.inheritance import upgrade
from ..config.options import Options, convert, refuse
from ..errors import Refusal
from ..files import append_line
from ..ownership import RECORD, is_run
from . import checkpoint

Entry = dict[str, Any]
OF_PARENT = "load_state_fn", "branch_from", "at_step"  # config.yaml has these until the run has a state of its own
_FIELDS = {"step": int, "options": dict, "derived": dict, "data": dict, "code_folder": str | None}


def read(logdir: Path) -> list[Entry]:
    """The launches, oldest first. A run from before launches.jsonl existed has none until it is resumed."""
    path = logdir / RECORD
    if not (path.exists() and is_run(logdir)):
        return []
    try:
        lines = path.read_bytes().splitlines()
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
    return [_parse(line, f"{path}, line {number},") for number, line in enumerate(lines, 1) if line.strip()]


def _parse(line: bytes, where: str) -> Entry:
    try:
        entry = json.loads(line)
        if all(isinstance(entry[name], kind) for name, kind in _FIELDS.items()):
            return entry
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    raise Refusal(
        f"{where} is not a launch as samebits writes it, in UTF-8. Restore the file, or move it away, and a resume "
        "takes the options of the newest checkpoint."
    )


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


def append(logdir: Path, entry: Entry) -> None:
    append_line(logdir / RECORD, json.dumps(entry))


def as_saved(entry: Entry) -> dict[str, Any]:
    """A launch's step, options and data, under the keys that a checkpoint has for them."""
    options = _of_the_run(entry["options"])
    resolved = options | _of_the_run(entry["derived"])
    return upgrade({"step": entry["step"], "options": options, "resolved": resolved, "data": {"splits": entry["data"]}})


def _of_the_run(options: Options) -> Options:
    """Without the options that hold for one launch. A file must never turn on --trust_remote_code, for one."""
    return {name: value for name, value in options.items() if name in FLAGS and name not in ONE_LAUNCH}


def last_options(logdir: Path) -> Options:
    """The last launch's options. A run that was killed during its first set-up has them only in config.yaml."""
    launches = read(logdir)
    return as_saved(launches[-1])["options"] if launches else options_in_config(logdir)


def options_in_config(logdir: Path) -> Options:
    path = logdir / "config.yaml"
    if not (path.exists() and is_run(logdir)):
        return {}
    from ..config.yamlreader import read_config

    keys = read_config(str(path))
    problems: list[str] = []
    options = convert(_of_the_run(keys) | {name: keys.get(name) for name in OF_PARENT}, problems)
    refuse([f"{path}: {problem}" for problem in problems])
    return options

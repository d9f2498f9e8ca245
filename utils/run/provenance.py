"""The files that say how a run came about: its line in launches.jsonl, config.yaml, environment.json and its code."""

import json
import logging
import os
import secrets
import sys
import time
from pathlib import Path
from typing import Any

from .. import g, ownership
from ..config import stretches, yamlfile
from ..config.flags import FLAGS
from ..config.options import Options, recorded
from ..errors import Refusal
from ..files import write_text
from ..ownership import SCRATCH, START
from . import checkpoint, code, environment, origin, record
from .origin import Origin

log = logging.getLogger("samebits")

_HEADER = "# --config on this file repeats the run, given the same code, machine and workers: see launches.jsonl.\n"
_UNRECORDED = "# The record begins at step {}. This repeats the run only if it had no parent and no change before.\n"


def write_given_options(folder: Path) -> None:
    """A first config.yaml, as soon as the folder is claimed: tokenizing and tuning may take hours."""
    parent: Options = {name: getattr(g.args, name, None) for name in record.OF_PARENT}
    parent |= {name: os.path.abspath(parent[name]) for name in ("load_state_fn", "branch_from") if parent[name]}
    write_text(folder / "config.yaml", _config_text(recorded(g.args) | parent, {}))


def write_without_record(folder: Path, fresh: bool) -> None:
    """For a folder in which nothing is trained."""
    write_text(folder / "config.yaml", _config_text(g.state.about["options"], _derived()))
    _write_environment(folder, fresh)
    _keep_code(folder, [], fresh)


def write_launch(folder: Path, source: Origin | None, fresh: bool, has_start: bool, by_script: bool) -> None:
    """`fresh`: it goes on from no step of an earlier launch. `has_start`: it has written start-state.pt."""
    state, launches = g.state, record.read(folder)
    options = state.about["options"]
    previous = None  # the last launch's options
    if launches:
        previous = launches[-1]["options"]
    elif source and not fresh:
        previous = source.saved.get("options")
    edited, code_folder = _keep_code(folder, launches, fresh)
    entry = {
        "step": state.step,
        "evaluated": state.evaluated,
        "id": record.run_id(launches) or secrets.token_hex(8),
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "changed": _changed(previous, options),
        "workers": g.workers.size,
        "parent": _parent(source, by_script) if has_start else None,
        "code": edited,
        "code_folder": code_folder,
        "command": sys.argv,
        "environment": code.without(state.about["environment"]),
        "data": state.about["data"]["splits"],
        "options": options,
        "derived": {name: value for name, value in recorded(g.options).items() if value != options[name]},
    }
    config = _config_of_run(folder, [*launches, entry])
    # The old config.yaml's hash is recorded too, because a kill may come before that file is replaced.
    entry["config"] = [*_keep_edited_config(folder, launches, previous), code.short_hash(config.encode())]
    record.append(folder, entry)
    write_text(folder / "config.yaml", config)
    _write_environment(folder, fresh)


def _changed(previous: Options | None, options: Options) -> Options:
    was = options | (previous or {})
    changed = {name: value for name, value in options.items() if value != was[name]}
    changed.pop("earlier_options", None)
    return changed


def _parent(source: Origin | None, by_script: bool) -> dict[str, Any]:
    """What start-state.pt came from. Without a path, that is a state which a script made."""
    if source is None:
        return {"path": None, "step": g.state.step, "fingerprint": None, "weights_only": False}
    is_checkpoint = "optimizer" in source.saved
    return {
        "path": os.path.abspath(source.path) if source.path.exists() else None,
        "step": source.saved.get("step"),
        "fingerprint": checkpoint.fingerprint(source.saved) if is_checkpoint else None,
        "weights_only": not (source.continues or by_script) and g.state.step == 0,
    }


def _derived() -> Options:
    """For config.yaml's comments. A value that differs only because of --earlier_options is not a derived one."""
    options = g.state.about["options"]
    earlier = {name for stretch in stretches.ahead(options, g.state.step) for name in stretch}
    derived = {name: value for name, value in recorded(g.options).items() if value not in (options[name], [])}
    return {name: value for name, value in derived.items() if name not in earlier}


def _config_of_run(folder: Path, launches: list[record.Entry]) -> str:
    """The text of a config.yaml that repeats the run from its first step."""
    first = record.first_with_parent(launches) or launches[0]
    options, derived = dict(g.state.about["options"]), _derived()
    parent = first["parent"]
    first_step = first["step"] if parent else 0
    options["earlier_options"] = stretches.ahead(options, first_step) or None
    if parent:  # its checkpoint may be deleted, so the config names this run's copy
        flag = "init_from" if parent["weights_only"] else "load_state_fn"
        derived[flag] = first["options"].get(flag) or parent["path"]
        options |= {"init_from": None, flag: os.path.abspath(folder / START)}
    workers_have_changed = len({launch.get("workers") for launch in launches}) > 1
    if workers_have_changed and options["micro_batch_size"] is None:  # these were derived for the first workers
        options |= {name: getattr(g.options, name) for name in ("batch_size", "micro_batch_size")}
    if options["gradient_accumulation_steps"] != "auto" and "gradient_accumulation_steps" in derived:
        options["gradient_accumulation_steps"] = None  # a resume has derived it anew, and the old value would clash
    has_unrecorded_steps = first["step"] > 0 and not parent
    header = _UNRECORDED.format(first["step"]) if has_unrecorded_steps else _HEADER
    return header + _config_text(options, derived)


def _config_text(options: Options, derived: Options) -> str:
    given = {}
    for name, value in options.items():
        is_off_by_default = value is False and not FLAGS[name].default
        if value is not None and not is_off_by_default:
            given[name] = value
    return yamlfile.dump(given, derived)


def _keep_edited_config(folder: Path, launches: list[record.Entry], previous: Options | None) -> list[str]:
    """If the user has edited config.yaml, keep a copy before it is replaced. Returns its hash, if it exists."""
    path = folder / "config.yaml"
    if not path.is_file():
        return []
    found = code.short_hash(path.read_bytes())
    is_as_written = (found in launches[-1].get("config", ())) if launches else _config_agrees(folder, previous)
    if not is_as_written:
        kept = ownership.set_aside(folder, copy=[path]) / path.name
        is_applied = g.options.config and os.path.exists(g.options.config) and path.samefile(g.options.config)
        if not is_applied:
            log.warning(f"{path} was edited, to no effect. To apply your version, give --config={kept}")
    return [found]


def _config_agrees(folder: Path, saved: Options | None) -> bool:
    """For a run without launches.jsonl: whether config.yaml has the options of its checkpoint, if there is one."""
    if saved is None:
        return True
    try:
        return all(value == saved.get(name) for name, value in record.options_in_config(folder).items())
    except Refusal:
        return False


def _write_environment(folder: Path, fresh: bool) -> None:
    if fresh or not (folder / "environment.json").exists():
        described = g.state.about["environment"] | environment.provenance()
        write_text(folder / "environment.json", json.dumps(described, indent=1) + "\n")


def code_copies(folder: Path, launches: list[record.Entry]) -> list[Path]:
    """The folders that together hold the code of the last of these launches. A later copy overrides an earlier one."""
    copies = [folder / "code"]
    for entry in launches:
        if entry["code_folder"] == "code":
            del copies[1:]
        elif entry["code_folder"]:
            copies.append(folder / entry["code_folder"])
    return copies


def _keep_code(folder: Path, launches: list[record.Entry], fresh: bool) -> tuple[list[str], str | None]:
    """code/ has the files of the run's first step, and code-edits/N those that launch N found changed.

    Returns the names of the files that have changed since the last launch, and where this one has put its copies.
    """
    copies = code_copies(folder, launches)
    has_code = copies[0].exists()
    edited = code.unlike_copies(copies, _users_code(folder)) if has_code else {}
    if has_code and not edited:
        return [], None

    is_running_it = copies[0].resolve() == environment.ROOT  # as in `python RUN/code/train.py`
    if has_code and (not fresh or is_running_it):
        (folder / "code-edits").mkdir(exist_ok=True)
        target = ownership.new_folder(folder / "code-edits", str(len(launches) + 1))
        code.copy(target, edited)
        return sorted(edited), target.relative_to(folder).as_posix()
    code.copy(folder / SCRATCH / "code")
    ownership.install_code(folder)
    return sorted(edited), "code"


def _users_code(folder: Path) -> dict[str, Path]:
    """The files that earlier launches imported, which this one may import only later."""
    saved = origin.saved_state(g.origin) or {}
    paths = (saved.get("environment") or {}).get("code_paths", {})
    copied = {path.relative_to(folder / "code").as_posix() for path in folder.glob("code/**/*.py")}
    return {name: Path(path) for name, path in paths.items() if name in copied and path.endswith(".py")}

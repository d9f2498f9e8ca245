"""The files that say how a run came about: its line in launches.jsonl, config.yaml, environment.json and its code."""

import json
import os
import secrets
import time
from pathlib import Path
from typing import Any

from .. import g, ownership
from ..config import stretches, yamlfile
from ..config.flags import FLAGS
from ..config.options import Options, recorded
from ..errors import log
from ..files import read_json, write_text
from ..ownership import SCRATCH, START
from . import checkpoint, code, environment, record
from .origin import Origin

_HEADER = "# --config on this file repeats the run, given the same code, machine and workers: see launches.jsonl.\n"
_UNRECORDED = "# The record begins at step {}. This repeats the run only if it had no parent and no change before.\n"


def write_without_record(folder: Path) -> None:
    """For a folder in which nothing is trained."""
    write_text(folder / "config.yaml", _config_text(g.state.about.given, _derived(), _given()))
    _write_environment(folder)
    _keep_code(folder, [], fresh=True)


def write_launch(folder: Path, began: record.Entry, fresh: bool) -> None:
    """`began` has the first keys of its line. `fresh`: it goes on from no step of an earlier launch."""
    state, launches = g.state, record.read(folder)
    options = state.about.given
    was = options | (launches[-1]["options"] if launches else {}) | {"earlier_options": options["earlier_options"]}
    edited, code_folder = _keep_code(folder, launches, fresh)
    entry = {
        **began,
        "id": record.run_id(launches) or secrets.token_hex(8),
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "changed": {name: value for name, value in options.items() if value != was[name]},
        "workers": g.workers.size,
        "code": edited,
        "code_folder": code_folder,
        "command": environment.command(),
        "environment": code.without(state.about.environment),
        "data": state.about.data["splits"],
        "given": _given(),
        "options": options,
        "derived": {name: value for name, value in recorded(g.options).items() if value != options[name]},
    }
    entry["config"] = launches[-1].get("config", []) if launches else None
    write_config(folder, [*launches, entry])
    if fresh or not (folder / "environment.json").exists():
        _write_environment(folder)


def write_config(folder: Path, launches: list[record.Entry]) -> None:
    """Write launches.jsonl, and then config.yaml. If the user has edited that, a copy is kept."""
    path, text = folder / "config.yaml", _config_of_run(folder, launches)
    found = [code.short_hash(path.read_bytes())] if path.is_file() else []
    written = launches[-1]["config"]  # the hashes that the last launch knew, if there was one
    if found and not (ownership.is_our_config(path) if written is None else found[0] in written):
        kept = ownership.set_aside(folder, copy=[path]) / path.name
        is_applied = g.options.config and os.path.exists(g.options.config) and path.samefile(g.options.config)
        if not is_applied:
            log.warning(f"{path} was edited, to no effect. To apply your version, give --config={kept}")
    launches[-1]["config"] = [*found, code.short_hash(text.encode())]  # both, as a kill may come between the writes
    record.write(folder, launches)
    write_text(path, text)


def parent_of(origin: Origin, by_script: bool) -> dict[str, Any]:
    """What start-state.pt came from. Without a path, that is a state which a script made."""
    return {
        "path": os.path.abspath(origin.path) if origin.saved and origin.path.exists() else None,
        "step": origin.saved.get("step") if origin.saved else g.state.step,
        "fingerprint": checkpoint.fingerprint(origin.saved) if "optimizer" in origin.saved else None,
        "weights_only": not (origin.continues or by_script) and g.state.step == 0,
    }


def _given() -> list[str]:
    """The options that the user gave this launch: not those of a preset, or of a run that is repeated."""
    given = {name: value for name, value in vars(g.args).items() if name in g.state.about.given}
    return [name for name, value in given.items() if value != g.args.adopted.get(name)]


def _derived() -> Options:
    """For config.yaml's comments. A value that differs only because of --earlier_options is not a derived one."""
    options = g.state.about.given
    earlier = {name for stretch in stretches.ahead(options, g.state.step) for name in stretch}
    derived = {name: value for name, value in recorded(g.options).items() if value not in (options[name], [])}
    return {name: value for name, value in derived.items() if name not in earlier}


def _config_of_run(folder: Path, launches: list[record.Entry]) -> str:
    """The text of a config.yaml that repeats the run from its first step."""
    first = record.first_with_parent(launches) or launches[0]
    options, derived = dict(g.state.about.given), _derived()
    parent = first.get("parent")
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
    first_recorded = next(launch for launch in launches if not launch.get("inferred"))
    header = _UNRECORDED.format(first_recorded["step"]) if first.get("inferred") else _HEADER
    return header + _config_text(options, derived, [name for launch in launches for name in launch.get("given", ())])


def _config_text(options: Options, derived: Options, given: list[str]) -> str:
    """First the `given` options, then the others that are no defaults, and last the defaults."""
    written = {}
    for name in sorted(options, key=lambda name: options[name] == FLAGS[name].default):
        is_off_by_default = options[name] is False and FLAGS[name].default is False
        if options[name] is not None and not is_off_by_default:
            written[name] = options[name]
    return yamlfile.dump(written, derived, checkpoint.FORMAT, given)


def _write_environment(folder: Path) -> None:
    described = g.state.about.environment | environment.provenance()
    write_text(folder / "environment.json", json.dumps(described, indent=1) + "\n")


def add_imports(folder: Path, names: list[str]) -> None:
    """Record files that were first imported during training. They stand apart, as a run that died early lacks them."""
    code.copy(folder / "code")
    now, described = g.state.about.environment, read_json(folder / "environment.json")
    later = described.setdefault("imported_later", {})
    for key in ("code", "code_paths"):
        later[key] = {name: now[key][name] for name in names if name in now[key]} | later.get(key, {})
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
    paths = g.origin.saved.get("environment", {}).get("code_paths", {}) if g.origin.continues else {}
    copied = {path.relative_to(folder / "code").as_posix() for path in folder.glob("code/**/*.py")}
    return {name: Path(path) for name, path in paths.items() if name in copied and path.endswith(".py")}

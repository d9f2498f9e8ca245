"""Checks of what a launch will write against what it reads, made before any work."""

import os
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from .. import ownership
from ..config.kinds import is_model_file
from ..errors import Failure, Refusal
from ..files import write_text
from ..text import sources
from . import checkpoint, code, console

FILE_FLAGS = "save_state_fn", "token_losses"


def check_named(o: Namespace) -> None:
    """Refuse a file that FILE_FLAGS name, if writing it would fail or do harm."""
    for name in FILE_FLAGS:
        if getattr(o, name):
            path, what = Path(getattr(o, name)), f"--{name}={getattr(o, name)}"
            _check_apart_from_logdir(path, what, o.logdir)
            ownership.check_outside_runs(path, what)
            check_spares_inputs(path, what, o)
            ownership.check_writable(path, what)


def check_report(path: Path, flag: str) -> None:
    """For a file that a command writes to --logdir under a name of its own."""
    ownership.check_outside_runs(path.parent, flag)
    ownership.check_writable(path, f"{flag}: {path}")


def write_report(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, text + "\n")
    except OSError as error:
        raise Failure(f"{path} cannot be written: {error.strerror}. Name another folder with --logdir.") from None
    console.log.info(f"wrote {path}")


def check_spares_inputs(path: Path, what: str, o: Namespace) -> None:
    inputs: Iterable[tuple[str, Path]] = _inputs(o)
    if os.path.isfile(path) and checkpoint.is_state_file(path):
        # A saved state is not data, even in the data's folder. And it may be --load_state_fn's file, because a run
        # keeps its own copy of the state that it starts from.
        inputs = [("--init_from", Path(o.init_from))] if o.init_from else []
    ownership.check_replaceable(path, what, inputs)


def _check_apart_from_logdir(path: Path, what: str, logdir: str | None) -> None:
    """Goes by the names alone, because the run's folder may not exist yet."""
    if not logdir:
        return
    path, folder = path.resolve(), Path(logdir).resolve()
    entry = next((place for place in (path, *path.parents) if place.parent == folder), None)
    has_reserved_name = entry is not None and ownership.has_reserved_name(entry)
    if has_reserved_name or folder.is_relative_to(path):
        raise Refusal(f"{what} is a name that the run in {logdir} needs. Name another file.")


def _data_paths(o: Namespace) -> Iterator[tuple[str, str]]:
    paths = [("--data", o.data), ("--valid_data", o.valid_data)]
    paths += [("--mix", path) for path in o.mix or ()]
    paths += [("--datasets", entry["path"]) for entry in o.datasets or ()]
    return ((flag, path) for flag, path in paths if path)


def _inputs(o: Namespace) -> Iterator[tuple[str, Path]]:
    """Each file that the launch reads, after the flag that names it."""
    named = [(f"--{name}", getattr(o, name)) for name in ("config", "tokenizer", "init_from", "base_model")]
    if is_model_file(o.model):
        named.append(("--model", o.model.rpartition(":")[0]))
    for flag, path in named:
        if path:
            files = Path(path).iterdir() if Path(path).is_dir() else [Path(path)]
            yield from ((flag, file) for file in files)
    for flag, path in _data_paths(o):
        yield from ((flag, file) for file in sources.all_files(path))
    yield from (("the code", file) for file in code.named_files().values())


def is_among_data(path: Path, o: Namespace) -> bool:
    return any(path.samefile(file) for _, data in _data_paths(o) for file in sources.all_files(data))


def check_hides_no_data(folder: Path, o: Namespace) -> None:
    """--data leaves out the run folders inside it, so a run must not turn a part of the data into one."""
    if ownership.is_marked(folder) or all(path.name.startswith(".") for path in folder.iterdir()):
        return
    for flag, path in _data_paths(o):
        if sources.mark_would_hide(path, folder):
            raise Refusal(f"{folder} holds a part of {flag}, which a run there would hide. Give another --logdir.")

"""Checks of what a launch will write against what it reads, made before any work."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .. import ownership
from ..config.code import CODE, is_code
from ..config.options import data_paths
from ..errors import Failure, Refusal
from ..files import atomic, partial_name
from ..text import sources
from . import checkpoint, code, console


def check(path: Path, what: str, o: Namespace | None = None) -> None:
    """Refuse an output, which messages call `what`, if writing it would fail or do harm.

    Give the options if the user has named the file, since it may then replace another. Without them, `path` is an
    empty or new folder, or comes from ownership.place_for().
    """
    is_earlier_report = o is None and os.path.isfile(path)
    if part := ownership.part_of_run(path.parent if is_earlier_report else path):
        raise Refusal(f"{what} would change {part}, which belongs to the run there. Name another place.")
    if o and o.logdir and _is_needed_by_run(path.resolve(), Path(o.logdir).resolve()):
        raise Refusal(f"{what} is a name that the run in {o.logdir} needs. Name another file.")
    if o and os.path.exists(path):
        if not path.is_file():
            raise Refusal(f"{what} is a folder or a special file. Name a regular file.")
        for flag, file in _inputs(o, _is_state_file(path)):
            if os.path.exists(file) and path.samefile(file):
                raise Refusal(f"{what} would overwrite a file of {flag}. Name another file.")

    # Try a write in the nearest folder that exists. Permissions would not show a read-only mount or a quota.
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    probe = folder / partial_name(path.absolute())
    try:
        with suppress(FileExistsError):  # left by a killed process with our id, which is common in containers
            probe.touch(exist_ok=False)
            probe.unlink()
    except OSError as error:
        raise Refusal(f"{what} cannot be written ({folder}: {error.strerror}). Name another place.") from None


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            yield file
    except OSError as error:
        raise Failure(f"{path} cannot be written: {error.strerror}. Name another place.") from None
    console.log.info(f"wrote {path}")


def write_report(path: Path, text: str) -> None:
    with writing(path) as file:
        file.write(f"{text}\n".encode(errors="backslashreplace"))


def _is_state_file(path: Path) -> bool:
    try:
        return "checksum" in checkpoint.load(path)
    except Exception:  # any other file can fail in any way
        return False


def _is_needed_by_run(path: Path, logdir: Path) -> bool:
    """Goes by the names alone, because the run's folder may not exist yet."""
    entries = [place for place in (path, *path.parents) if place.parent == logdir]
    return logdir.is_relative_to(path) or any(map(ownership.has_reserved_name, entries))


def _inputs(o: Namespace, is_state: bool) -> Iterator[tuple[str, Path]]:
    """Each file that the launch reads, and that a file or a saved state must not replace, after its flag."""
    if is_state:
        # A saved state is not data, even in the data's folder. And it may be --load_state_fn's file, because a run
        # keeps its own copy of the state that it starts from.
        yield from [("--init_from", Path(o.init_from))] if o.init_from else []
        return
    named = [(f"--{name}", getattr(o, name)) for name in ("config", "tokenizer", "init_from", "base_model")]
    named += [(f"--{name}", getattr(o, name).rpartition(":")[0]) for name in CODE if is_code(getattr(o, name))]
    for flag, path in named:
        if path:
            files = Path(path).iterdir() if Path(path).is_dir() else [Path(path)]
            yield from ((flag, file) for file in files)
    for flag, path in data_paths(o):
        yield from ((flag, file) for file in sources.all_files(path))
    yield from (("the code", file) for file in code.named_files().values())

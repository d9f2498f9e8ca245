"""Writing files so that a crash leaves the old version or the new one, never a part."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO


def partial_name(path: Path) -> str:
    """What a file or folder is called until it is whole."""
    return f".{path.name}.{os.getpid()}.partial"


@contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the name `path` only once it is whole and on the disk."""
    partial = path.with_name(partial_name(path))
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
        sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return found if isinstance(found, dict) else {}


def append_line(path: Path, line: str) -> None:
    """For a small file. It is replaced whole, so that a kill leaves no half of a line."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    with atomic(path) as file:
        file.write(b"\n".join([*lines, line.encode(), b""]))


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def settle(folder: Path) -> None:
    """Finish a folder that libraries wrote: sync it, and reset its files' modes, which safetensors makes private."""
    for path in (*folder.rglob("*"), folder):
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666)
        sync(path)

"""Remember facts about files, such as their hashes, so that later starts need not read them."""

import hashlib
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..files import write_text


@dataclass(eq=False)
class Hashed:
    path: Path
    stamp: tuple[int, ...]  # with which it had this hash
    sha256: str


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def sha256_of(path_or_descriptor: Path | int) -> str:
    with open(path_or_descriptor, "rb", closefd=isinstance(path_or_descriptor, Path)) as file:
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(path_or_descriptor: Path | int) -> tuple[int, ...]:
    """Numbers that change if the file does. Any write changes ctime, which unlike mtime cannot be set back."""
    stat = os.stat(path_or_descriptor)
    return stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size, stat.st_ino


def check_unchanged(path: Path, stamp: tuple[int, ...]) -> None:
    if stamp_of(path) != stamp:
        raise Refusal(f"{path} changed while it was being read. Let its writer finish, and run again.")


def wait_for_clock_tick(stamp: tuple[int, ...]) -> None:
    """A second write within one tick of the file system's clock would not change a stamp, so let that tick end."""
    ctime = stamp[0]
    tick = 0.02 if ctime % 10**9 else 2.0  # some file systems count whole seconds
    remaining = ctime / 1e9 + tick - time.time()
    if remaining > 0:
        time.sleep(min(tick, remaining))  # a file server's clock may be far ahead of ours


def remembered(paths: list[Path], cache: Path, key: Any, look: Callable[[Path], Any]) -> list[tuple[tuple, Any]]:
    """Each file's stamp, and look(path) as JSON. That is computed again only if a file or the key has changed."""
    if not paths:
        return []
    stamps = [stamp_of(path) for path in paths]
    note = cache / f"files-{key_of([str(path.absolute()) for path in paths], stamps, key)}.json"
    with suppress(OSError, ValueError, TypeError):  # it is absent or damaged
        seal, facts = json.loads(note.read_bytes())
        if seal == key_of(note.name, facts):
            return list(zip(stamps, facts, strict=True))
    wait_for_clock_tick(max(stamps))
    facts = [look(path) for path in paths]
    for path, stamp in zip(paths, stamps, strict=True):
        check_unchanged(path, stamp)
    with suppress(OSError):  # the cache may be read-only
        write_text(note, json.dumps([key_of(note.name, facts), facts]))
    return list(zip(stamps, facts, strict=True))


def hashed(paths: list[Path], cache: Path) -> dict[Path, Hashed]:
    found = zip(paths, remembered(paths, cache, "sha256", sha256_of), strict=True)
    return {path: Hashed(path.absolute(), stamp, sha256) for path, (stamp, sha256) in found}

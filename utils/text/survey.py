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

from ..errors import Failure, Refusal
from ..files import write_text
from .decoding import BLOCK
from .sources import Source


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


def stamps(sources: list[Source]) -> dict[Source, tuple[int, ...]]:
    return {source: stamp_of(source.path) for source in sources}


@dataclass(eq=False)
class Hashed:
    path: Path
    stamp: tuple[int, ...]  # with which it had this hash
    sha256: str
    remedy: str = "Restore it, and resume"

    def read(self, descriptor: int, start: int, stop: int) -> bytes:
        """These bytes of the open file, as they were hashed. A map would not do: SIGBUS ends a read past its end."""
        while True:
            data = b"".join(os.pread(descriptor, min(BLOCK, stop - at), at) for at in range(start, stop, BLOCK))
            stamp = stamp_of(descriptor)
            if stamp == self.stamp:
                return data
            _wait_for_clock_tick(newest_ctime=stamp[0])
            if sha256_of(descriptor) != self.sha256:
                raise Failure(f"{self.path} has changed during the run. {self.remedy}.")
            self.stamp = stamp  # it was only touched, linked, renamed or the like


def remembered(sources: list[Source], cache: Path, key: Any, look: Callable[[Source], Any]) -> list[Any]:
    """[look(source), ...], stored as JSON in the cache. It is computed again only if a file or the key has changed."""
    if not sources:
        return []
    before = stamps(sources)
    files = [(str(source.path.absolute()), source.chosen, before[source]) for source in sources]
    note = cache / f"files-{key_of(files, key)}.json"
    with suppress(OSError, ValueError, TypeError):  # it is absent or damaged
        seal, facts = json.loads(note.read_bytes())
        if seal == key_of(note.name, facts):
            return facts
    _wait_for_clock_tick(newest_ctime=max(stamp[0] for stamp in before.values()))
    facts = json.loads(json.dumps([look(source) for source in sources]))  # as a later start will get them
    check_unchanged(sources, before)
    with suppress(OSError):  # the cache may be read-only
        write_text(note, json.dumps([key_of(note.name, facts), facts]))
    return facts


def _wait_for_clock_tick(newest_ctime: int) -> None:
    """A second write within one tick of the file system's clock would not change a stamp, so let that tick end."""
    counts_whole_seconds = newest_ctime % 10**9 == 0
    tick = 2.0 if counts_whole_seconds else 0.02
    remaining = newest_ctime / 1e9 + tick - time.time()
    if remaining > 0:
        time.sleep(min(tick, remaining))  # a file server's clock may be far ahead of ours


def hashes_of(sources: list[Source], cache: Path) -> list[str]:
    return remembered(sources, cache, "sha256", lambda source: sha256_of(source.path))


def check_unchanged(sources: list[Source], before: dict[Source, tuple[int, ...]]) -> None:
    for source in sources:
        if stamp_of(source.path) != before[source]:
            raise Refusal(f"{source.path} changed while it was being read. Let its writer finish, and run again.")

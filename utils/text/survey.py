"""Remember facts about the source files, such as their hashes, so that later starts need not read them."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..files import write_text
from .sources import Source


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamps(sources: list[Source]) -> list[tuple[int, ...]]:
    """For each file, numbers that change if it does. Any write changes ctime, which unlike mtime cannot be set back."""
    stats = [source.path.stat() for source in sources]
    return [(stat.st_ctime_ns, stat.st_mtime_ns, stat.st_size, stat.st_ino) for stat in stats]


def remembered(sources: list[Source], cache: Path, key: Any, look: Callable[[Source], Any]) -> list[Any]:
    """[look(source), ...], stored as JSON in the cache. It is computed again only if a file or the key has changed."""
    before = stamps(sources)
    files = [(str(source.path.absolute()), source.chosen) for source in sources]
    note = cache / f"files-{key_of(files, before, key)}.json"
    try:
        return json.loads(note.read_bytes())
    except (OSError, ValueError):
        pass
    _wait_for_clock_tick(newest_ctime=max((stamp[0] for stamp in before), default=0))
    facts = json.dumps([look(source) for source in sources])
    check_unchanged(sources, before)
    write_text(note, facts)
    return json.loads(facts)


def _wait_for_clock_tick(newest_ctime: int) -> None:
    """A second write within one tick of the file system's clock would not change a stamp, so let that tick end."""
    counts_whole_seconds = newest_ctime % 10**9 == 0
    tick = 2.0 if counts_whole_seconds else 0.02
    remaining = newest_ctime / 1e9 + tick - time.time()
    if remaining > 0:
        time.sleep(min(tick, remaining))  # a file server's clock may be far ahead of ours


def hashes_of(sources: list[Source], cache: Path) -> list[str]:
    return remembered(sources, cache, "sha256", lambda source: sha256_of(source.path)) if sources else []


def check_unchanged(sources: list[Source], before: list[tuple[int, ...]]) -> None:
    for source, old, new in zip(sources, before, stamps(sources), strict=True):
        if old != new:
            raise Refusal(f"{source.path} changed while it was being read. Let its writer finish, and run again.")

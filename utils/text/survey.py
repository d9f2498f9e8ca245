"""What is in each source file, remembered so that a warm start reads none of them."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..files import write_text
from ..moved import kept_in_reader1
from .sources import Source

__getattr__ = kept_in_reader1("survey", "examine", "open_ids")


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def sha256_of(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamps(sources: list[Source]) -> list[tuple[int, ...]]:
    """Any write changes a file's ctime, and unlike mtime it cannot be set back."""
    return [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in (source.path.stat() for source in sources)]


def remembered(sources: list[Source], cache: Path, key: Any, look: Callable[[Source], Any]) -> list[Any]:
    """look(source) for each one, as JSON. It is computed again only if a file or the key has changed."""
    before = stamps(sources)
    files = [(str(source.path.absolute()), source.chosen) for source in sources]
    note = cache / f"files-{key_of(files, before, key)}.json"
    try:
        return json.loads(note.read_bytes())
    except (OSError, ValueError):
        pass
    # A write within the same tick of the file system's clock would leave the stamp as it is. Let the tick pass.
    newest = max((stamp[0] for stamp in before), default=0)
    tick = 2.0 if newest % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))
    facts = json.dumps([look(source) for source in sources])
    check_unchanged(sources, before)
    write_text(note, facts)
    return json.loads(facts)


def hashes_of(sources: list[Source], cache: Path) -> list[str]:
    return remembered(sources, cache, "sha256", lambda source: sha256_of(source.path)) if sources else []


def check_unchanged(sources: list[Source], before: list[tuple[int, ...]]) -> None:
    for source, old, new in zip(sources, before, stamps(sources), strict=True):
        if old != new:
            raise Refusal(f"{source.path} changed while it was being read. Let its writer finish, and run again.")

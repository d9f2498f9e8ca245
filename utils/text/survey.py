"""What is in each source file, remembered so that a warm start reads none of them."""

import hashlib
import json
import time
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Refusal
from ..files import write_text
from .code_key import code_key
from .decoding import is_binary, suffix
from .sources import Source


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def stamps(sources: list[Source]) -> list[tuple[int, ...]]:
    """Any write changes a file's ctime, and unlike mtime it cannot be set back."""
    return [(s.st_ctime_ns, s.st_mtime_ns, s.st_size, s.st_ino) for s in (source.path.stat() for source in sources)]


def open_ids(path: Path) -> np.ndarray:
    try:
        ids = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise Refusal(f"{path} is not an array of token ids ({error}). Write it with numpy.save.") from None
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise Refusal(f"{path} holds {ids.dtype} of shape {ids.shape}. Save the ids as one row of integers.")
    return ids


def examine(source: Source, encoding: str | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"binary": False}
    if source.path.suffix.lower() == ".npy" and source.chosen:
        ids = open_ids(source.path)
        facts["range"] = [int(ids.min()), int(ids.max())] if len(ids) else [0, 0]
    elif not source.chosen and suffix(source.path) != ".parquet" and is_binary(source.path, encoding):
        return {"binary": True}
    with open(source.path, "rb") as file:
        return facts | {"sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def survey(sources: list[Source], encoding: str | None, cache: Path) -> list[dict[str, Any]]:
    """For each file: binary, sha256, and the range of its ids if it holds ids."""
    before = stamps(sources)
    files = [(str(source.path.absolute()), source.chosen) for source in sources]
    note = cache / f"files-{key_of(files, before, encoding, code_key(__package__, 'decoding'))}.json"
    try:
        return json.loads(note.read_bytes())
    except (OSError, ValueError):
        pass
    # A write within the same tick of the file system's clock would leave the stamp as it is. Let the tick pass.
    newest = max((stamp[0] for stamp in before), default=0)
    tick = 2.0 if newest % 10**9 == 0 else 0.02
    time.sleep(min(tick, max(0.0, newest / 1e9 + tick - time.time())))
    facts = [examine(source, encoding) for source in sources]
    check_unchanged(sources, before)
    write_text(note, json.dumps(facts))
    return facts


def check_unchanged(sources: list[Source], before: list[tuple[int, ...]]) -> None:
    for source, old, new in zip(sources, before, stamps(sources), strict=True):
        if old != new:
            raise Refusal(f"{source.path} changed while it was being read. Let its writer finish, and run again.")

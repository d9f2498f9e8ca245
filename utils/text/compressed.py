"""Files that lie among the data both plain and compressed, or in two compressions."""

import hashlib
import os
from pathlib import Path

from ..errors import Refusal, log
from .candidates import Candidates
from .code_key import code_key
from .decoding import read_bytes, unpacked
from .sources import Source
from .survey import hashes_of, remembered


def skip_copies(data: Candidates) -> None:
    """If a.txt.gz holds the text of a.txt, read only a.txt. If either is held out, train on neither."""
    copies = []
    for split, files in data.splits.items():
        copies += _copies_of_plain_files(data, files)
        if split == "train":
            copies += _held_out_in_another_compression(data, files)
    data.skip("file(s) that are also there in another compression", copies)


def _copies_of_plain_files(data: Candidates, files: list[Source]) -> list[Source]:
    """The compressed files that hold the same as the plain file beside them. Damaged ones are skipped here."""
    plain = {source.path: source for source in files if source.path == unpacked(source.path)}
    packed = [source for source in files if source.path not in plain and unpacked(source.path) in plain]
    plain_hashes = hashes_of([plain[unpacked(source.path)] for source in packed], data.cache)
    unpacked_hashes = remembered(packed, data.cache, code_key(__name__), _unpacked_hash)
    copies = []
    for source, plain_hash, unpacked_hash in zip(packed, plain_hashes, unpacked_hashes, strict=True):
        if unpacked_hash is None:
            problem = f"{source.path} is cut off or damaged. Write it again, or remove it."
            data.skip_or_refuse("damaged compressed file(s)", {source: problem})
        elif unpacked_hash == plain_hash:
            copies.append(source)
        else:
            log.warning(f"{source.path} and {unpacked(source.path).name} differ, so both are read")
    return copies


def _held_out_in_another_compression(data: Candidates, train: list[Source]) -> list[Source]:
    held = {Path(os.path.abspath(path)) for path in data.held_out}
    held_unpacked = {unpacked(path) for path in held}
    paths = {source: Path(os.path.abspath(source.path)) for source in train}
    return [source for source, path in paths.items() if path not in held and unpacked(path) in held_unpacked]


def _unpacked_hash(source: Source) -> str | None:
    """None for a file that is cut off or damaged."""
    digest = hashlib.sha256()
    try:
        for block in read_bytes(source.path):
            digest.update(block)
    except Refusal:
        return None
    return digest.hexdigest()

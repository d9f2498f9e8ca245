"""Token files as one long row of ids. They are checked once, and then read where they lie."""

import bisect
import hashlib
import itertools
from argparse import Namespace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from ..errors import Failure, Refusal
from ..files import atomic
from .cache import Split, TokenFile, cache_folder, cached
from .code_key import code_key
from .decoding import BLOCK, suffix
from .file_types import SHARDS
from .readers import ids_field, read_records
from .selection import Selection, without_copies
from .sources import Source
from .staging import HELD_OUT, MAX_HELD_OUT, progress_bar
from .survey import Hashed, check_unchanged, hashes_of, key_of, remembered, stamp_of
from .token_files import Layout, layout_of

_MAX_OPEN = 128  # macOS lets a process have 256 files open


class Shard(NamedTuple):
    file: Hashed
    layout: Layout


@lru_cache(_MAX_OPEN)
def _opened(shard: Shard) -> TokenFile:
    try:
        return TokenFile(shard.file, shard.layout.dtype, shard.layout.count, shard.layout.offset)
    except OSError as error:
        raise Failure(f"{shard.file.path} cannot be read: {error.strerror}. {shard.file.remedy}.") from None


class Shards:
    """Its slices are those of the array that joining the files would give."""

    def __init__(self, shards: list[Shard], window: range | None = None) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.layout.count for shard in shards)]
        self._window = range(self._starts[-1]) if window is None else window
        for shard in shards[:_MAX_OPEN]:  # an open file outlives its name
            _opened(shard)

    def __len__(self) -> int:
        return len(self._window)

    def __getitem__(self, at: slice) -> np.ndarray:
        if at.step:
            return self[:][at]
        wanted = self._window[at]
        numbers = range(bisect.bisect(self._starts, wanted.start) - 1, bisect.bisect_left(self._starts, wanted.stop))
        parts = []
        for number in numbers:
            first = self._starts[number]
            parts.append(_opened(self._shards[number])[max(wanted.start - first, 0) : wanted.stop - first])
        return np.concatenate(parts, dtype=np.int64) if parts else np.zeros(0, np.int64)

    def cut(self, at: int) -> tuple["Shards", "Shards"]:
        """The ids before this position, and the rest. Nothing is read."""
        return Shards(self._shards, self._window[:at]), Shards(self._shards, self._window[at:])


def load_shards(files: Selection, vocab_size: int, o: Namespace) -> tuple[Selection, dict[str, Split]]:
    """Returns `files` with their hashes and without copies of held-out ones, and each split's ids."""
    shards, hashes = checked_shards(files, vocab_size, o)
    files = without_copies(files._replace(hashes=hashes), o)
    return files, {split: _joined([shards[source] for source in found]) for split, found in files.sources.items()}


def hold_out_ids(splits: dict[str, Split]) -> dict[str, Split]:
    """Make the end of the training ids the validation split, as staging.py does for text."""
    if "train" not in splits:
        return splits
    ids, digest = splits["train"].tokens, splits["train"].digest
    at = len(ids) - min(int(len(ids) * HELD_OUT), MAX_HELD_OUT)
    before, after = ids.cut(at)
    train = Split(before, key_of(digest, at))
    valid = Split(after, key_of(at, digest))  # in the other order, so that the two digests differ
    return splits | {"train": train, "valid": valid}


def count_ids(files: Selection, vocab_size: int, o: Namespace) -> list[int]:
    """How many ids each training file holds."""
    shards, _ = checked_shards(files, vocab_size, o)
    return [shards[source].layout.count for source in files.sources["train"]]


def checked_shards(files: Selection, vocab_size: int, o: Namespace) -> tuple[dict[Source, Shard], dict[Source, str]]:
    """Each file's ids, and its hash."""
    cache, code = cache_folder(o.cache_dir), code_key(__name__)
    shards, hashes = {}, {}
    with progress_bar("checking ids", sum(source.path.stat().st_size for source in files.files)) as bar:
        for source in files.files:
            if suffix(source.path) in SHARDS:
                layout, hashes[source] = _checked(source, source.path, o.token_dtype, vocab_size, cache, code, bar)
                file = Hashed(source.path.absolute(), files.stamps[source], hashes[source])
            else:
                (hashes[source],) = hashes_of([source], cache)
                copy = cache.absolute() / f"ids-{key_of(hashes[source], code, o.encoding, o.text_field)}.bin"
                (file,) = cached(copy, partial(_write_ids, source, files, o)).values()
                layout, _ = _checked(source, copy, "uint32", vocab_size, cache, code, bar)
            shards[source] = Shard(file, layout)
    return shards, hashes


def _joined(shards: list[Shard]) -> Split:
    shards = [shard for shard in shards if shard.layout.count]
    return Split(Shards(shards), key_of([(shard.file.sha256, shard.layout.dtype) for shard in shards]))


def _checked(
    source: Source, path: Path, dtype: str | None, vocab_size: int, cache: Path, code: str, bar: tqdm
) -> tuple[Layout, str]:
    """The layout and the hash of `path`: the source, or the copy of its ids. `dtype` is for ids without a header."""
    undeclared = dtype or ("uint16" if vocab_size <= 2**16 else "uint32")
    index = path.with_suffix(".idx")
    key = code, undeclared, stamp_of(index) if index.exists() else None
    # Each file is remembered apart, so that a kill or a new shard does not make us read the others again.
    (facts,) = remembered([Source(path, "", True)], cache, key, lambda _: _scan(path, undeclared, bar))
    layout = Layout(*facts["layout"])

    is_assumed = not (layout.is_declared or dtype)
    give_type = f" It has no header, and was read as {undeclared}. Give the type of its ids with --token_dtype."
    low, high = facts["range"]
    if low < 0 or high >= vocab_size:
        wrong = low if low < 0 else high
        problem = (
            f"{source.path} holds the id {wrong}, outside the vocabulary of {vocab_size}. "
            "Give the --vocab_size or --tokenizer that it was made with."
        )
        raise Refusal(problem + give_type if is_assumed else problem)
    nonzero_even, nonzero_odd = facts["nonzero"]
    if is_assumed and nonzero_even >= 16 and nonzero_odd == 0:  # as when uint32 is read as uint16
        raise Refusal(f"every second id of {source.path} is 0.{give_type}")
    return layout, facts["sha256"]


def _scan(path: Path, undeclared: str, bar: tqdm) -> dict[str, Any]:
    """Hash and check the file in one pass."""
    layout = layout_of(path, undeclared)
    low, high = 0, 0
    nonzero = None  # how many of the first block's ids are not 0, at even and at odd indices
    with open(path, "rb") as file:
        digest = hashlib.sha256(file.read(layout.offset))
        while block := file.read(BLOCK):
            digest.update(block)
            ids = np.frombuffer(block, layout.dtype, len(block) // np.dtype(layout.dtype).itemsize)
            low, high = int(ids.min(initial=low)), int(ids.max(initial=high))
            if nonzero is None:
                nonzero = [int(np.count_nonzero(ids[0::2])), int(np.count_nonzero(ids[1::2]))]
            bar.update(len(block))
    return {"layout": layout, "sha256": digest.hexdigest(), "range": [low, high], "nonzero": nonzero or [0, 0]}


def _write_ids(source: Source, files: Selection, o: Namespace, path: Path) -> None:
    """Records cannot be read by position, so their ids are copied to the cache, as uint32."""
    field = None
    with atomic(path) as file:
        for where, record in read_records(source.path, o.encoding):
            field = field or ids_field(record, o.text_field)
            file.write(_ids_of(record, str(field), where).astype("<u4").tobytes())
    check_unchanged([source], files.stamps)


def _ids_of(record: Any, field: str, where: str) -> np.ndarray:
    """The record's ids, without the padding that its attention_mask marks."""
    values = record.get(field) if isinstance(record, dict) else None
    if not isinstance(values, list) or set(map(type, values)) - {int}:
        raise Refusal(f"{where} has no list of token ids in {field!r}, as the first record has. Mend or remove it.")
    if values and not 0 <= min(values) <= max(values) < 2**32:
        wrong = min(values) if min(values) < 0 else max(values)
        raise Refusal(f"{where} holds the id {wrong}, outside any vocabulary. Mend or remove it.")
    ids = np.array(values, np.int64)
    mask, labels = record.get("attention_mask"), record.get("labels")
    is_real = np.ones(len(ids), bool)
    if isinstance(mask, list) and len(mask) == len(ids):
        is_real = np.array(mask, object).astype(bool)
    elif mask is not None:
        raise Refusal(f"{where}: its attention_mask does not have one number for each id. Mend or remove it.")
    has_label_per_token = isinstance(labels, list) and len(labels) == len(ids)  # and not one class for the record
    if has_label_per_token and (np.array(labels, object) != ids)[is_real].any():
        raise Refusal(
            f"{where} has labels that differ from its ids, and here every token is a target. Remove the field, or "
            "give the conversations with --dataset=chat."
        )
    return ids[is_real]

"""Token files as one long row of ids. They are checked once, and then memory-mapped without a copy."""

import bisect
import hashlib
import itertools
import mmap
import os
from argparse import Namespace
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from ..errors import Failure, Refusal
from .cache import Split, cache_folder, cached_file
from .code_key import code_key
from .decoding import BLOCK, suffix
from .file_types import SHARDS
from .readers import ids_field, read_records
from .selection import Selection, without_copies
from .sources import Source
from .staging import HELD_OUT, MAX_HELD_OUT, progress_bar
from .survey import hashes_of, key_of, remembered, stamps
from .token_files import Layout, layout_of

_MAX_OPEN = 128  # each map holds a file open, and macOS lets a process have 256


class _Shard(NamedTuple):
    path: str
    layout: Layout
    sha256: str
    mtime: int  # when it had that hash


@lru_cache(_MAX_OPEN)
def _mapped(shard: _Shard) -> np.ndarray:
    try:
        with open(shard.path, "rb") as file:
            if os.fstat(file.fileno()).st_mtime_ns != shard.mtime:
                raise Failure(f"{shard.path} has changed during the run. Restore it, and resume.")
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise Failure(f"{shard.path} cannot be read any more: {error.strerror}. Restore it, and resume.") from None
    return np.frombuffer(memory, shard.layout.dtype, shard.layout.count, shard.layout.offset)


class Shards:
    """Reads as the array that joining the files would give. A slice is a view, and other indices give int64 ids."""

    def __init__(self, shards: list[_Shard], window: range | None = None) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.layout.count for shard in shards)]
        self._window = range(self._starts[-1]) if window is None else window

    def __len__(self) -> int:
        return len(self._window)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return self._view(self._window[at])
        indices = np.ravel(at)
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"the indices of {len(self)} tokens run from 0 to {len(self) - 1}")
        indices = self._window.start + self._window.step * indices
        numbers = np.searchsorted(self._starts, indices, "right") - 1  # of each index's shard
        ids = np.empty(len(indices), np.int64)
        changes = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for begin, end in itertools.pairwise([*changes, len(indices)]):  # each run of indices within one shard
            number = numbers[begin]
            ids[begin:end] = _mapped(self._shards[number])[indices[begin:end] - self._starts[number]]
        return ids.reshape(np.shape(at))[()]  # [()] makes a scalar of an array without dimensions

    def _view(self, window: range) -> "np.ndarray | Shards":
        """Nearly every row of a batch lies in one shard, whose own array is far quicker to read."""
        number = bisect.bisect(self._starts, window.start) - 1
        is_in_one_shard = len(window) > 0 and window.step == 1 and window.stop <= self._starts[number + 1]
        if is_in_one_shard:
            first = self._starts[number]
            return _mapped(self._shards[number])[window.start - first : window.stop - first]
        return Shards(self._shards, window)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[np.arange(len(self))], dtype)

    def tolist(self) -> list[int]:
        return np.asarray(self).tolist()


def load_shards(files: Selection, vocab_size: int, o: Namespace) -> tuple[Selection, dict[str, Split]]:
    """Returns `files` with their hashes and without copies of held-out ones, and each split's ids."""
    shards, hashes = _all_checked(files, vocab_size, o)
    files = without_copies(files._replace(hashes=hashes), cache_folder(o.cache_dir))
    return files, {split: _joined([shards[source] for source in found]) for split, found in files.sources.items()}


def hold_out_ids(splits: dict[str, Split]) -> dict[str, Split]:
    """Make the end of the training ids the validation split, as staging.py does for text."""
    if "train" not in splits:
        return splits
    ids, digest = splits["train"].tokens, splits["train"].digest
    at = len(ids) - min(int(len(ids) * HELD_OUT), MAX_HELD_OUT)
    train = Split(ids[:at], key_of(digest, at))
    valid = Split(ids[at:], key_of(at, digest))  # in the other order, so that the two digests differ
    return splits | {"train": train, "valid": valid}


def count_ids(files: Selection, vocab_size: int, o: Namespace) -> list[int]:
    """How many ids each training file holds."""
    shards, _ = _all_checked(files, vocab_size, o)
    return [shards[source].layout.count for source in files.sources["train"]]


def _all_checked(files: Selection, vocab_size: int, o: Namespace) -> tuple[dict[Source, _Shard], dict[Source, str]]:
    """Each file's ids, and its hash."""
    cache, code = cache_folder(o.cache_dir), code_key(__name__)
    shards, hashes = {}, {}
    with progress_bar("checking ids", sum(source.path.stat().st_size for source in files.files)) as bar:
        for source in files.files:
            if suffix(source.path) in SHARDS:
                shards[source] = _checked(source, source.path, o.token_dtype, vocab_size, cache, code, bar)
                hashes[source] = shards[source].sha256
            else:
                (hashes[source],) = hashes_of([source], cache)
                key = key_of(hashes[source], code, o.encoding, o.text_field)
                copy = _extracted(source, key, cache, o)
                shards[source] = _checked(source, copy, "uint32", vocab_size, cache, code, bar)
    return shards, hashes


def _joined(shards: list[_Shard]) -> Split:
    shards = [shard for shard in shards if shard.layout.count]
    digest = key_of([(shard.sha256, shard.layout.dtype) for shard in shards])
    if len(shards) != 1:
        return Split(Shards(shards), digest)
    path, layout = shards[0].path, shards[0].layout
    return Split(np.memmap(path, layout.dtype, "r", layout.offset, layout.count), digest)


def _checked(
    source: Source, path: Path, dtype: str | None, vocab_size: int, cache: Path, code: str, bar: tqdm
) -> _Shard:
    """`path` is the source itself, or the copy of its ids. `dtype` is their type, if no header gives it."""
    undeclared = dtype or ("uint16" if vocab_size <= 2**16 else "uint32")
    index = path.with_suffix(".idx")
    index_stamp = stamps([source._replace(path=index)]) if index.exists() else None
    key = code, undeclared, index_stamp
    mtime = path.stat().st_mtime_ns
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
    return _Shard(str(path.absolute()), layout, facts["sha256"], mtime)


def _scan(path: Path, undeclared: str, bar: tqdm) -> dict[str, Any]:
    """Hash and check the file in one pass. It uses read(), since a map would add the whole file to our memory use."""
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


def _extracted(source: Source, key: str, cache: Path, o: Namespace) -> Path:
    """Records cannot be mapped, so their ids are copied to the cache, as uint32."""

    def write(file: BinaryIO) -> None:
        field = None
        for where, record in read_records(source.path, o.encoding):
            field = field or ids_field(record, o.text_field)
            file.write(_ids_of(record, str(field), where).astype("<u4").tobytes())

    return cached_file(cache, key, f"ids-{key}.bin", write)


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

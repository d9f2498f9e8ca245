"""Token files (.npy, and the .bin of nanoGPT, llm.c and Megatron): checked once, and then read where they lie."""

import bisect
import hashlib
import itertools
import math
import struct
from argparse import Namespace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ..errors import Refusal
from ..files import atomic
from .cache import Layout, Split, TokenFile, cache_folder, cached
from .code_key import code_key
from .decoding import BLOCK, SHARDS, suffix
from .readers import ids_field, read_records
from .selection import Selection, with_hashes
from .staging import HELD_OUT, MAX_HELD_OUT, progress_bar
from .survey import Hashed, check_unchanged, hashed, key_of, remembered, stamp_of

_LLMC_HEADER = 1024  # bytes: a magic number, a version and the count of ids, as int32, and then zeros
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number: for GPT-2, and for Llama 3
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, the code of the type, sequences, documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_MAX_OPEN = 128  # macOS lets a process have 256 files open
_opened = lru_cache(_MAX_OPEN)(TokenFile)


class Shards:
    """Its slices are those of the array that joining the files would give, or of a window of that."""

    def __init__(self, shards: list[tuple[Hashed, Layout]], window: slice = slice(None)) -> None:
        self.shards = shards
        self.starts = [0, *itertools.accumulate(layout.length for _, layout in shards)]
        self._window = range(self.starts[-1])[window]
        for shard in shards[:_MAX_OPEN]:  # an open file outlives its name
            _opened(*shard)

    def __len__(self) -> int:
        return len(self._window)

    def __getitem__(self, at: slice) -> np.ndarray:
        if at.step:
            return self[:][at]
        wanted = self._window[at]
        parts = []
        for i in range(bisect.bisect(self.starts, wanted.start) - 1, bisect.bisect_left(self.starts, wanted.stop)):
            first = self.starts[i]
            parts.append(_opened(*self.shards[i])[max(wanted.start - first, 0) : wanted.stop - first])
        return np.concatenate(parts, dtype=np.int64) if parts else np.zeros(0, np.int64)


def load_shards(files: Selection, vocab_size: int, o: Namespace, hold_out: bool) -> tuple[Selection, dict[str, Split]]:
    """Returns `files` with their hashes and without copies of held-out ones, and each split's ids."""
    cache, code = cache_folder(o.cache_dir), code_key(__name__)
    shards, hashes = {}, {}
    with progress_bar("checking ids", sum(path.stat().st_size for path in files.paths)) as bar:
        for path in files.paths:
            if suffix(path) in SHARDS:
                shards[path] = _checked(path, path, o.token_dtype, vocab_size, cache, code, bar)
                hashes[path], _ = shards[path]
            else:
                hashes |= hashed([path], cache)
                copy = cache / f"ids-{key_of(hashes[path].sha256, code, o.encoding, o.text_field)}.bin"
                cached(copy, partial(_write_ids, hashes[path], o))
                shards[path] = _checked(path, copy, "uint32", vocab_size, cache, code, bar)

    files = with_hashes(files._replace(hashed=hashes), o)
    splits = {}
    for split, sources in files.sources.items():
        own = [shards[source.path] for source in sources]
        digest = key_of([(file.sha256, layout.dtype) for file, layout in own if layout.length])
        if o.reader_version == 1:  # which has one file for each split
            digest = hashes[sources[0].path].sha256
        splits[split] = Split(Shards(own), digest)
    if hold_out and "train" in splits:  # as staging.py does for text
        ids, digest = splits["train"].tokens, splits["train"].digest
        at = len(ids) - min(int(len(ids) * HELD_OUT), MAX_HELD_OUT)
        splits["train"] = Split(Shards(ids.shards, slice(at)), key_of(digest, at))
        splits["valid"] = Split(Shards(ids.shards, slice(at, None)), key_of(at, digest))  # so that the digests differ
    return files, splits


def _checked(
    named: Path, path: Path, dtype: str | None, vocab_size: int, cache: Path, code: str, bar: tqdm
) -> tuple[Hashed, Layout]:
    """`path` is the user's file `named`, or the copy of its ids. `dtype` is the type of ids without a header."""
    usual = "uint16" if vocab_size <= 2**16 else "uint32"

    def scan(path: Path) -> tuple[Layout, str, int, int]:
        """Hash the file and find its lowest and highest id, in one pass."""
        layout = layout_of(path, dtype, usual)
        low, high = 0, 0
        with open(path, "rb") as file:
            digest = hashlib.sha256(file.read(layout.offset))
            while block := file.read(BLOCK):
                digest.update(block)
                ids = np.frombuffer(block, layout.dtype, len(block) // np.dtype(layout.dtype).itemsize)
                low, high = int(ids.min(initial=low)), int(ids.max(initial=high))
                bar.update(len(block))
        return layout, digest.hexdigest(), low, high

    index = path.with_suffix(".idx")
    key = code, dtype, usual, stamp_of(index) if index.exists() else None
    # Each file is remembered apart, so that a kill or a new shard does not make us read the others again.
    stamp, facts = remembered([path], cache, key, scan)[0]
    layout, sha256, low, high = facts
    if low < 0 or high >= vocab_size:
        raise Refusal(
            f"{named} holds the id {low if low < 0 else high}, outside the vocabulary of {vocab_size}. Give the "
            "--vocab_size or --tokenizer that it was made with, or the --token_dtype of a .bin without a header."
        )
    return Hashed(path.absolute(), stamp, sha256), Layout(*layout)


def layout_of(path: Path, given: str | None, usual: str) -> Layout:
    """Ids without a header have the `given` type, or else the `usual` one."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        head = file.read(2**16)
    magic, version, length = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    is_of_llmc = magic // 10_000 == 2024 and head[512:_LLMC_HEADER] == bytes(512)  # its magic numbers are dates
    if path.suffix.lower() == ".npy" or head.startswith(b"\x93NUMPY"):
        layout = _numpy(path)
    elif path.with_suffix(".idx").exists():
        layout = _megatron(path.with_suffix(".idx"))
    elif magic in _LLMC_TYPES and version < 256:
        layout = Layout(_LLMC_TYPES[magic], length, _LLMC_HEADER)
    elif is_of_llmc or head.startswith(b"LITPKDS"):
        raise Refusal(f"{path} is LitGPT's, or llm.c's but not of training tokens. Convert it, or leave it out.")
    else:  # bare ids, as nanoGPT writes them
        dtype = np.dtype(given or usual).newbyteorder("<")
        ids = np.frombuffer(head, dtype, len(head) // dtype.itemsize)
        if not given and np.count_nonzero(ids[0::2]) >= 16 and not ids[1::2].any():  # as in uint32 read as uint16
            raise Refusal(f"every second id of {path} is 0, if it holds {usual}. Give its type with --token_dtype.")
        layout = Layout(dtype.str, math.ceil(size / dtype.itemsize))  # so half an id is refused as cut off

    expected = layout.offset + layout.length * np.dtype(layout.dtype).itemsize
    if size != expected:
        problem = "is cut off" if size < expected else "is too long, as when files are joined"
        raise Refusal(f"{path} {problem}: it has {size:,} bytes, and not {expected:,}. Download or write it again.")
    return layout


def _numpy(path: Path) -> Layout:
    with open(path, "rb") as file:
        try:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
            if len(shape) != 1 or dtype.kind not in "iu":
                raise ValueError(f"it holds {dtype} of shape {shape}")
        except Exception as error:  # a damaged header may fail anywhere in its parser
            raise Refusal(
                f"{path} is cut off, or not an array of token ids ({error}). Write one row of integers with "
                "numpy.save. If it holds bare ids, rename it to .bin."
            ) from None
        return Layout(dtype.str, shape[0], file.tell())


def _megatron(index: Path) -> Layout:
    """After its header, the index has each sequence's length (int32), offset (int64), and then the documents."""
    with open(index, "rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
    is_whole = index.stat().st_size >= len(header) + 12 * sequences + 8 * documents
    if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES or not is_whole:
        raise Refusal(f"{index} is cut off, or not a Megatron index of token ids. Download or write it again.")
    lengths = np.memmap(index, "<i4", "r", offset=len(header), shape=sequences)
    return Layout(_MEGATRON_TYPES[code], int(lengths.sum(dtype=np.int64)))


def _write_ids(records: Hashed, o: Namespace, path: Path) -> None:
    """Records cannot be read by position, so their ids are copied to the cache, as uint32."""
    field = None
    with atomic(path) as file:
        for where, record in read_records(records.path, o.encoding):
            field = field or ids_field(record, o.text_field)
            file.write(_ids_of(record, str(field), where).astype("<u4").tobytes())
    check_unchanged(records.path, records.stamp)


def _ids_of(record: Any, field: str, where: str) -> np.ndarray:
    """The record's ids, without the padding that its attention_mask marks."""
    ids = record.get(field) if isinstance(record, dict) else None
    if not isinstance(ids, list) or set(map(type, ids)) - {int}:
        raise Refusal(f"{where} has no list of token ids in {field!r}, as the first record has. Mend or remove it.")
    low, high = min(ids, default=0), max(ids, default=0)
    if low < 0 or high >= 2**32:
        raise Refusal(f"{where} holds the id {low if low < 0 else high}, outside any vocabulary. Mend or remove it.")
    mask, labels = record.get("attention_mask"), record.get("labels")
    if mask is not None and not (isinstance(mask, list) and len(mask) == len(ids)):
        raise Refusal(f"{where}: its attention_mask does not have one number for each id. Mend or remove it.")
    is_real = np.array(mask, object).astype(bool) if mask else np.ones(len(ids), bool)
    real_ids = np.array(ids, np.int64)[is_real]
    has_label_per_token = isinstance(labels, list) and len(labels) == len(ids)  # and not one class for the record
    if has_label_per_token and (np.array(labels, object)[is_real] != real_ids).any():
        raise Refusal(
            f"{where} has labels that differ from its ids, and here every token is a target. Remove the field, or "
            "give the conversations with --dataset=chat."
        )
    return real_ids

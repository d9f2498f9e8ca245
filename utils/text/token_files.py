"""Where the ids lie in a token file: NumPy's .npy, and the .bin of nanoGPT, llm.c and Megatron."""

import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import Refusal

_LLMC_HEADER = 1024  # bytes: a magic number, a version and the count of ids, as int32, and then zeros
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}  # by magic number: for GPT-2, and for Llama 3
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, the code of the type, sequences, documents
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Layout(NamedTuple):
    dtype: str
    offset: int  # of the first id, in bytes
    count: int  # type: ignore[assignment]
    is_declared: bool = True  # whether the file itself gives the type


def layout_of(path: Path, undeclared: str) -> Layout:
    """`undeclared` is the type of the ids in a file that has no header."""
    size = path.stat().st_size
    with open(path, "rb") as file:
        head = file.read(_LLMC_HEADER)
    if path.suffix.lower() == ".npy" or head.startswith(b"\x93NUMPY"):
        layout = _numpy(path)
    elif path.with_suffix(".idx").exists():
        layout = _megatron(path.with_suffix(".idx"))
    else:
        layout = _llmc(path, head) or _bare(path, head, size, np.dtype(undeclared))

    expected = layout.offset + layout.count * np.dtype(layout.dtype).itemsize
    if size < expected:
        raise Refusal(f"{path} is cut off: it has {size:,} bytes of {expected:,}. Download or write it again.")
    if size > expected:
        raise Refusal(
            f"{path} has {size - expected:,} bytes after the {layout.count:,} ids that it declares, as when files "
            "are joined. Keep each part in a file of its own."
        )
    return layout


def _numpy(path: Path) -> Layout:
    with open(path, "rb") as file:
        try:
            is_first_version = np.lib.format.read_magic(file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(file)
        except Exception as error:  # a damaged header may fail anywhere in its parser
            raise Refusal(
                f"{path} is cut off, or not an array of token ids ({error}). Write it with numpy.save. "
                "If it holds bare ids, rename it to .bin."
            ) from None
        if len(shape) != 1 or dtype.kind not in "iu":
            raise Refusal(
                f"{path} is not an array of token ids: it holds {dtype} of shape {shape}. "
                "Save the ids as one row of integers."
            )
        return Layout(dtype.str, file.tell(), shape[0])


def _megatron(index: Path) -> Layout:
    """After its header, the index has each sequence's length (int32), offset (int64), and then the documents."""
    with open(index, "rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
        magic, version, code, sequences, documents = _MEGATRON_HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES:
            raise Refusal(f"{index} is not a Megatron index of token ids. Download or write it again.")
        if index.stat().st_size < len(header) + 12 * sequences + 8 * documents:
            raise Refusal(f"{index} is cut off. Download or write it again.")
        count = 0
        for start in range(0, sequences, 2**20):
            count += int(np.fromfile(file, "<i4", min(2**20, sequences - start)).sum(dtype=np.int64))
    return Layout(_MEGATRON_TYPES[code], 0, count)


def _llmc(path: Path, head: bytes) -> Layout | None:
    magic, version, count = struct.unpack("<3I", head[:12].ljust(12, b"\0"))
    if magic in _LLMC_TYPES and version < 256:
        return Layout(_LLMC_TYPES[magic], _LLMC_HEADER, count)
    is_date = magic // 10_000 == 2024  # as all of llm.c's magic numbers are
    ends_in_zeros = len(head) == _LLMC_HEADER and not any(head[-512:])
    if is_date and ends_in_zeros:
        raise Refusal(f"{path} is one of llm.c's files, but not of training tokens. Name the shards with a glob.")
    return None


def _bare(path: Path, head: bytes, size: int, dtype: np.dtype) -> Layout:
    """Ids without a header, as nanoGPT writes them."""
    if head.startswith(b"LITPKDS"):
        raise Refusal(f"{path} is in LitGPT's packed format, which is not read. Save its ids with numpy.save.")
    count = (size + dtype.itemsize - 1) // dtype.itemsize  # rounded up, so that half an id is refused as cut off
    return Layout(dtype.newbyteorder("<").str, 0, count, is_declared=False)

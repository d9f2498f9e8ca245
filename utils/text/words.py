"""--tokenizer=word. NumPy counts and looks up the words: a dict is slower, as it waits for memory for each.

Most words have at most 8 bytes. These are handled as 64-bit numbers, padded with 0xFF, which UTF-8 never uses.
The few longer ones go through a dict. Words are what str.split() would give.
"""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np

from .staging import SEPARATOR, Span, map_chunks
from .tokenizers import Tokenizer

UNK, EOS = "<unk>", "<eos>"
IS_SPACE = bytes(byte < 128 and chr(byte).isspace() for byte in range(256))
OTHER_SPACES = "[\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
FILLING = np.array([2**64 - 256**length for length in range(9)], "<u8")  # a word's length -> its padding


class Split(NamedTuple):
    is_short: np.ndarray  # for each word
    short: np.ndarray  # those words, as numbers
    long: str  # the others, between spaces


def split(text: bytes) -> Split:
    text = text.replace(b"\n", f" {EOS} ".encode())
    if not text.isascii():
        text = re.sub(OTHER_SPACES, " ", text.decode(errors="replace")).encode()
    text = b" " + text + b" " * 8
    space = np.frombuffer(text.translate(IS_SPACE), bool)
    edges = np.flatnonzero(space[1:] != space[:-1]) + 1  # a word's start, its stop, the next one's start, ...
    starts, lengths = edges[0::2], edges[1::2] - edges[0::2]
    is_short = lengths <= 8

    eight_bytes_at = np.ndarray(len(text) - 7, "<u8", text, strides=(1,))  # overlapping: one number for each byte
    short = eight_bytes_at[starts[is_short]] | FILLING[lengths[is_short]]

    # Gather the bytes of the long words, each with the space after it.
    sizes = lengths[~is_short] + 1
    starts_in_result = sizes.cumsum() - sizes
    at = np.arange(sizes.sum()) + np.repeat(starts[~is_short] - starts_in_result, sizes)
    return Split(is_short, short, np.frombuffer(text, np.uint8)[at].tobytes().decode())


def _in_lines(staged: bytes, last: bool) -> bytes:
    """A newline separates documents, and ends an unfinished last line."""
    text = staged.replace(SEPARATOR, b"\n")
    return text + b"\n" if last and not text.endswith(b"\n") else text


def count(text: bytes, last: bool) -> tuple[np.ndarray, np.ndarray, str]:
    """The distinct short words in sorted order, how often each occurs, and all the long words."""
    words = split(_in_lines(text, last))
    distinct, counts = np.unique(words.short, return_counts=True)
    return distinct, counts, words.long


def add_up(chunks: Iterable[tuple[np.ndarray, np.ndarray, str]]) -> Counter[str]:
    """Sum what count() gave for each chunk."""

    def merged(parts: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        words, counts = map(np.concatenate, zip(*parts, strict=True))
        order = words.argsort(kind="stable")  # quick, as each part is sorted
        words = words[order]
        starts = np.flatnonzero(np.diff(words, prepend=~words[:1]))  # of each run of equal words
        return words[starts], np.add.reduceat(counts[order], starts)

    total: Counter[str] = Counter()
    parts = [(np.zeros(0, "<u8"), np.zeros(0, np.int64))]
    for words, counts, long in chunks:
        total.update(long.split())
        parts.append((words, counts))
        if sum(len(words) for words, _ in parts) > 3 * len(parts[0][0]):  # merging seldom keeps the time near linear
            parts = [merged(parts)]
    words, counts = merged(parts)
    spelt = (word.rstrip(b"\xff").decode() for word in words.view("V8").tolist())
    return Counter(dict(zip(spelt, counts.tolist(), strict=True)) | total)


class Words(Tokenizer):
    """Words between white space, and <eos> for each newline. The data is the vocabulary, one word on each line."""

    kind = "word"
    unknown: int

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.words = data.decode().split("\n")
        self.size = len(self.words)
        self.separator = self.words.index(EOS)
        self.unknown = self.words.index(UNK)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, dict[str, int]]:
        """The short words in sorted order, their ids, and the ids of the long words."""
        known = split(" ".join(self.words).encode())
        order = known.short.argsort()
        long_ids = dict(zip(known.long.split(), np.flatnonzero(~known.is_short).tolist(), strict=True))
        return known.short[order], np.flatnonzero(known.is_short)[order], long_ids

    def encode(self, text: str) -> np.ndarray:
        words = split(text.encode(errors="replace"))
        short, short_ids, long_ids = self._index
        distinct, inverse = np.unique(words.short, return_inverse=True)  # sorted, they are found sooner
        at = short.searchsorted(distinct).clip(max=len(short) - 1)
        ids = np.empty(len(words.is_short), np.int32)
        ids[words.is_short] = np.where(short[at] == distinct, short_ids[at], self.unknown)[inverse]
        ids[~words.is_short] = list(map(long_ids.get, words.long.split(), repeat(self.unknown)))
        return ids

    def decode(self, ids: list[int]) -> str:
        text = "".join("\n" if i == self.separator else " " + self.words[i] for i in ids)
        return text.replace("\n ", "\n").lstrip(" ")

    def encode_staged(self, text: bytes, last: bool) -> tuple[np.ndarray, int]:
        """What words lose is reported as the share of <unk>."""
        return np.asarray(self.encode(_in_lines(text, last).decode(errors="replace"))), 0


def learn_words(text: Span, size: int | None) -> Words:
    """Most frequent first, as the adaptive softmax needs."""
    counts = add_up(map_chunks(count, text, "counting words"))
    counts.update({EOS: 0, UNK: 0})
    if size is not None:
        ranked = [word for word, _ in counts.most_common() if word not in (EOS, UNK)]
        for word in ranked[size - 2 :]:  # <unk> gets the counts of the words that are dropped, and is ranked by them
            counts[UNK] += counts.pop(word)
    return Words("\n".join(word for word, _ in counts.most_common()).encode())

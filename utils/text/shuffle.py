"""--shuffle: a seeded order that is computed one place at a time, so that no corpus is too large for it."""

import hashlib
import math
import struct
from functools import lru_cache

import numpy as np

_64_BITS = 2**64 - 1


@lru_cache(256)
def random_words(*key: int | str) -> tuple[int, ...]:
    """Eight numbers of 64 bits, which are the same for the same key on any machine and with any NumPy."""
    return struct.unpack("<8Q", hashlib.sha512(ascii(key).encode()).digest())


def permuted(place: int, n: int, *key: int | str) -> int:
    """Where the key's permutation of range(n) takes this place.

    It is a Feistel network on a square that holds n (Black and Rogaway 2002). Each round can be undone, so the
    whole is a permutation of the square, and repeating it until the result is below n gives one of range(n).
    """
    side = math.isqrt(n - 1) + 1
    round_keys = random_words(*key)[:6]
    while True:
        left, right = divmod(place, side)
        for round_key in round_keys:
            mixed = (right + round_key) * 0x9E3779B97F4A7C15 & _64_BITS
            mixed = (mixed ^ mixed >> 29) * 0xBF58476D1CE4E5B9 & _64_BITS
            left, right = right, (left + (mixed >> 32)) % side
        place = left * side + right
        if place < n:
            return place


def shuffled_segments(rows: int, per_row: int, block_size: int, index: int, *key: int) -> np.ndarray:
    """The segment that each row reads in an epoch's batch `index`. Unshuffled, row r reads r * per_row + index.

    Each row's segments are cut into blocks, and the blocks of all rows change places. A round is the batches in which
    each row reads one block. The segments that fill no block come last, in their own rows.
    """
    rounds = per_row // block_size
    round_, within = divmod(index, block_size)
    if round_ == rounds:
        return np.arange(rows) * per_row + index
    blocks = [permuted(round_ * rows + row, rounds * rows, *key) for row in range(rows)]
    home_row, block_in_row = np.divmod(blocks, rounds)
    return home_row * per_row + block_in_row * block_size + within

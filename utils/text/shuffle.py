"""--shuffle: a seeded permutation that is computed one index at a time, so that it takes no memory."""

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


def permuted(index: int, n: int, *key: int | str) -> int:
    """Element `index` of the permutation of range(n) that the key selects.

    It is a Feistel network with cycle walking (Black and Rogaway 2002). Each round can be undone, so the network
    permutes range(side * side), which contains range(n). Repeating it until the result is below n permutes range(n).
    """
    side = math.isqrt(n - 1) + 1
    round_keys = random_words(*key)[:6]
    while True:
        left, right = divmod(index, side)
        for round_key in round_keys:
            mixed = ((right + round_key) * 0x9E3779B97F4A7C15) & _64_BITS  # the constants are SplitMix64's
            mixed = ((mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9) & _64_BITS
            left, right = right, (left + (mixed >> 32)) % side
        index = left * side + right
        if index < n:
            return index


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

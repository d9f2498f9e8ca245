"""Samples -> rows, and back. A sample is never split."""

from collections import Counter
from itertools import pairwise

from torch import Tensor

from ..text.batches import IGNORE

Rows = list[list[int]]  # each row's samples


def best_fill(waiting: dict[int, list[int]], width: int) -> list[int]:
    """The lengths of one row's samples: the longest that is waiting, and those that best fill the rest of the row.

    `waiting` is length -> samples, longest first. This is subset sum, with each set of sums kept as an int's bits.
    """
    longest = next(iter(waiting))
    room = width - longest
    sums_that_fit = (2 << room) - 1  # bits 0 to room
    tried = []
    sums = [1]  # bit n of sums[i] is set if some of tried[:i] add up to n
    for length, samples in waiting.items():
        available = len(samples) - 1 if length == longest else len(samples)
        for _ in range(min(available, room // length)):
            tried.append(length)
            sums.append((sums[-1] | (sums[-1] << length)) & sums_that_fit)
        if sums[-1] >> room:  # the row can be filled exactly
            break

    # Go back from the largest sum. A length is part of it if the lengths before cannot make that sum.
    row = [longest]
    rest = sums[-1].bit_length() - 1
    for length, sums_before in zip(reversed(tried), reversed(sums[:-1]), strict=True):
        if not (sums_before >> rest) & 1:
            row.append(length)
            rest -= length
    return row


def pack_tightly(lengths: list[int], width: int) -> Rows:
    waiting: dict[int, list[int]] = {length: [] for length in sorted(set(lengths), reverse=True)}
    for sample, length in enumerate(lengths):
        waiting[length].append(sample)
    rows = []
    while waiting:
        pattern = best_fill(waiting, width)
        repeats = min(len(waiting[length]) // n for length, n in Counter(pattern).items())
        for _ in range(repeats):
            rows.append([waiting[length].pop() for length in pattern])
        waiting = {length: samples for length, samples in waiting.items() if samples}
    return rows


def pack_in_order(lengths: list[int], width: int) -> Rows:
    rows: Rows = []
    free = 0
    for sample, length in enumerate(lengths):
        if length > free:
            rows.append([])
            free = width
        rows[-1].append(sample)
        free -= length
    return rows


def samples_in(targets: Tensor, positions: Tensor) -> list[tuple[slice, slice]]:
    """Where a batch has its samples, each as an index that gives [1, T]. A sample ends with its last target."""
    samples = []
    for row in range(len(targets)):
        restarts = (positions[row, 1:] == 0).nonzero()[:, 0] + 1
        for start, stop in pairwise([0, *restarts.tolist(), targets.size(1)]):
            trained = (targets[row, start:stop] != IGNORE).nonzero()
            if len(trained):
                samples.append((slice(row, row + 1), slice(start, start + int(trained[-1]) + 1)))
    return samples

"""Samples -> rows, and back. A sample is never split."""

from collections import Counter
from itertools import pairwise

from torch import Tensor

from ..text.batches import IGNORE

Rows = list[list[int]]  # each row's samples


def best_fill(waiting: dict[int, list[int]], width: int) -> list[int]:
    """The lengths for one row: the longest that waits, and those that leave the least room beside it."""
    longest = next(iter(waiting))
    room = width - longest
    tried, sums = [], [1]  # bit n of sums[i] is set if some of tried[:i] add up to n
    for length, samples in waiting.items():
        for _ in range(min(len(samples) - (length == longest), room // length)):
            tried.append(length)
            sums.append((sums[-1] | sums[-1] << length) & (2 << room) - 1)
        if sums[-1] >> room:
            break
    row, rest = [longest], sums[-1].bit_length() - 1
    for length, without in zip(reversed(tried), reversed(sums[:-1]), strict=True):
        if not without >> rest & 1:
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
        for _ in range(min(len(waiting[length]) // n for length, n in Counter(pattern).items())):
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

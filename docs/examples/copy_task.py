"""Repeat a random string: python train.py --data=docs/examples/copy_task.py:copy --vocab_size=11 --tgt_len=16"""

import numpy as np


def copy(rng, rows, length, split, number, symbols=10):
    """A row is a string of the ids 1 to `symbols`, a 0, and the string again. Only the copy is trained and scored."""
    n = (length + 1) // 2
    string = rng.integers(1, symbols + 1, size=(rows, n))
    row = np.concatenate([string, np.zeros((rows, 1), int), string], axis=1)
    inputs, targets = row[:, :length], row[:, 1 : length + 1].copy()
    targets[:, :n] = -100
    return inputs, targets

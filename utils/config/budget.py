"""How far a run has come through --max_steps, --max_tokens, --tokens_per_parameter or --epochs."""

import math
from argparse import Namespace

from .code import is_code


def progress(
    o: Namespace, step: int, batches: int, batches_per_epoch: int, tokens: int | None = None, parameters: int = 0
) -> tuple[int, int]:
    """(done, total) for the budget that is nearest its end.

    max_steps counts steps. The others count full batches, of which a step has one until a plateau enlarges it.
    `tokens` is the number of targets so far, which is lower than the batches suggest if an edit shortens them.
    """
    budgets = []
    if o.max_steps is not None:
        budgets.append((step, o.max_steps))
    by_size = o.tokens_per_parameter and max(1, round(o.tokens_per_parameter * parameters))
    if max_tokens := min(filter(None, (o.max_tokens, by_size)), default=None):
        full = o.batch_size * o.tgt_len
        if tokens is None or o.datasets or is_code(o.data):  # a row of chats, or of a task, counts as full
            tokens = batches * full
        total = math.ceil(max_tokens / full)
        done = tokens // full
        if tokens >= max_tokens:  # shortened batches can reach it before `done` reaches `total`
            done = max(done, total)
        budgets.append((done, total))
    if o.epochs is not None:
        budgets.append((batches, max(1, math.ceil(round(o.epochs * batches_per_epoch, 6)))))
    return max(budgets, key=lambda budget: (budget[0] / budget[1], -budget[1]))  # at the start, the shortest

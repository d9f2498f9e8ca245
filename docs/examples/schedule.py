"""A 1 - sqrt cool-down (Hägele et al. 2024): python train.py --scheduler=docs/examples/schedule.py:sqrt_cooldown"""

import math


def sqrt_cooldown(done, total):
    """The factor on --lr for the step that follows `done` others."""
    warmup, cooldown = 0.05 * total, 0.2 * total
    if done < warmup:
        return min(1, (done + 1) / warmup)
    cooled = max(0, done - (total - cooldown)) / cooldown
    return 1 - math.sqrt(cooled)

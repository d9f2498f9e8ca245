"""The learning rate, as a pure function of the run's progress."""

import math
from argparse import Namespace

from .. import arithmetic
from ..config.code import is_code

# These schedules do not depend on the run's length, so that a run can be extended. Nor may their warm-up.
_ENDLESS_WARMUPS = {"constant": 10, "inv_sqrt": 50}


def warmup_length(o: Namespace, total: int) -> int:
    if is_code(o.scheduler):
        return 0
    if o.warmup_tokens is not None:
        return math.ceil(o.warmup_tokens / (o.batch_size * o.tgt_len))
    if o.warmup_ratio is not None:
        return math.ceil(round(o.warmup_ratio * total, 6))
    if o.warmup_steps is not None:
        return o.warmup_steps
    if o.scheduler == "one_cycle":
        return round(0.3 * total)
    if o.scheduler in _ENDLESS_WARMUPS:
        return _ENDLESS_WARMUPS[o.scheduler]
    before_decay = math.floor((1 - (o.decay_fraction or 0)) * total)
    return min(50, math.ceil(total / 10), before_decay)


def final_rate(o: Namespace) -> float:
    return o.eta_min if o.min_lr_ratio is None else o.min_lr_ratio * o.lr


def learning_rate(o: Namespace, done: int, total: int) -> float:
    """The rate of the step that follows `done` others."""
    if is_code(o.scheduler):
        from .own import factor

        return o.lr * factor(o, min(done, total - 1), total)  # a spare step follows the last
    warmup, final = warmup_length(o, total), final_rate(o)
    if done < warmup and o.scheduler == "one_cycle":  # Smith and Topin 2018: half a cosine up from lr / 25
        return o.lr * (1 - 24 / 25 * half_cosine(done / warmup))
    if done < warmup:
        return o.lr * (done + 1) / warmup
    t = (done - warmup) / max(1, total - warmup)
    match o.scheduler:
        case "constant":
            return o.lr
        case "inv_sqrt":
            return max(final, o.lr * math.sqrt(max(1, warmup) / (done + 1)))
        case "cosine" | "one_cycle":
            height = half_cosine(t)
        case "linear":
            height = 1 - t
        case "wsd":
            height = min(1.0, (total - done) / max(1, o.decay_fraction * total))
    return final + (o.lr - final) * height


def relora_factor(o: Namespace, step: int) -> float:
    """ReLoRA's multiplier for the step that follows `step` others: down before each restart, and up after it."""
    R, warmup, anneal = o.relora_steps, o.relora_warmup_steps, o.relora_anneal_steps
    if not R or step < R - anneal:
        return 1.0
    p = step % R  # steps since the last restart
    if p < warmup:
        t = p / warmup
    elif p > R - anneal:
        t = (R - p) / anneal
    else:
        t = 1.0
    return 0.001 + 0.999 * t


def half_cosine(t: float) -> float:
    """From 1 at t = 0 to 0 at t = 1."""
    return (1 + arithmetic.cos(math.pi * t)) / 2

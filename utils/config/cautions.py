"""Warnings of options that are allowed, but probably not what the user meant."""

import math
import re
from argparse import Namespace
from collections.abc import Iterator

from .flags import FLAGS, names


def cautions(o: Namespace, total_steps: int, warmup_steps: int, workers: int) -> list[str]:
    found = [*_without_effect(o), *_doubtful(o, total_steps, warmup_steps, workers)]
    if o.base_model:
        from . import features

        found += features.fine_tuning_cautions(o)
    return found


def _without_effect(o: Namespace) -> Iterator[str]:
    adam = [f"--{name}" for name in ("adam_beta1", "adam_beta2", "adam_epsilon") if getattr(o, name) is not None]
    if adam and o.optim in ("sgd", "adagrad"):
        yield f"{', '.join(adam)}: no effect, {o.optim} has no Adam moments"
    if o.mom and o.optim in ("lamb", "fused_lamb", "adam", "adamw", "adamw_8bit"):
        yield f"--mom has no effect on {o.optim}; its momentum is --adam_beta1"
    if o.mom and o.optim == "adagrad":
        yield "--mom has no effect on adagrad, which has no momentum"
    if o.decay_fraction is not None and o.scheduler != "wsd":
        yield "--decay_fraction has no effect without --scheduler=wsd"
    if o.loss_watchdog_patience != FLAGS["loss_watchdog_patience"].default and not o.loss_watchdog_threshold:
        yield "--loss_watchdog_patience has no effect without --loss_watchdog_threshold"
    wandb = [f"--{name}" for name in names("Weights & Biases") if getattr(o, name)]
    if wandb and not o.wandb_project:
        yield f"{', '.join(wandb)}: no effect without --wandb_project"
    if o.portable_version and not o.portable:
        yield "--portable_version has no effect without --portable"
    if o.parse_special_tokens and not o.base_model and re.fullmatch(r"byte|word|bpe|.*\.model", o.tokenizer):
        yield "--parse_special_tokens has no effect except with a tokenizer.json"


def _doubtful(o: Namespace, total_steps: int, warmup_steps: int, workers: int) -> Iterator[str]:
    if warmup_steps > total_steps:
        yield f"the warm-up ({warmup_steps} steps) outlasts the run ({total_steps}); --warmup_steps shortens it"
    if o.skip_steps and max(o.skip_steps) > total_steps:
        yield f"--skip_steps names step {max(o.skip_steps)}, and the run has {total_steps}"
    if o.zero_init and "lamb" in o.optim:
        yield "LAMB barely moves a matrix that starts at zero; try --optim=muon"

    if o.shuffle and o.mem_len and (o.shuffle - 1) * o.tgt_len < o.mem_len:
        yield (
            f"with --shuffle={o.shuffle}, memory empties before it is full, so only evaluation sees a full memory; "
            "raise --shuffle, or lower --mem_len"
        )
    segments_in_1000_steps = 1000 * o.batch_size
    if o.mix and 2 * o.shuffle > 0.01 * segments_in_1000_steps:  # a source may be 2 * shuffle segments off its share
        yield (
            f"with --shuffle={o.shuffle} and {o.batch_size} row(s), 1,000 steps may miss the weights of --mix by over "
            "1%; lower --shuffle"
        )

    idle = workers - math.ceil(o.batch_size / o.micro_batch_size)
    if idle > 0:
        yield f"{idle} of {workers} workers get no micro-batch; lower --micro_batch_size to give them one"
    if not o.deterministic:
        yield "--no_deterministic: on CUDA, runs and resumes will not repeat bit for bit"

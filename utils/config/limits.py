"""Values that are too large to work with. A flag's own limit is a part of its kind: see kinds.Limited."""

from argparse import Namespace
from typing import Any

from .flags import FLAGS
from .kinds import Limited, multiplier, short_number

MAX_SAMPLE = 100_000  # tokens in a sample that training prints. --generate streams its text, and has no limit.
MAX_BPE_SIZE = 10**7
MAX_UPDATE = 1e38  # float32 ends at 3.4e38
MAX_TUNED_MEMORY = 100_000  # positions. To measure an `auto` batch size, the memory is filled one segment at a time.
MAX_CUDA_INDEX = 127  # torch keeps it in one signed byte, and would read cuda:256 as cuda:0


def beyond_limits(o: Namespace, stored: dict[str, Any]) -> dict[str, str]:
    """Option -> its problem. A value that the `stored` run has already is exempt, so that every run still opens."""
    problems = {}
    for name, flag in FLAGS.items():
        value = getattr(o, name)
        if isinstance(flag.kind, Limited) and not flag.kind.allows(value):
            problems[name] = f"--{name}={short_number(value)}: expected {flag.kind.described}"
    if o.generate is None and (o.max_new_tokens or 0) > MAX_SAMPLE:
        problems["max_new_tokens"] = (
            f"--max_new_tokens={short_number(o.max_new_tokens)}: a run's samples have at most {MAX_SAMPLE:,} tokens. "
            "Lower it; --generate writes longer texts"
        )
    if o.tokenizer == "bpe" and (o.vocab_size or 0) > MAX_BPE_SIZE:
        problems["vocab_size"] = (
            f"--vocab_size={short_number(o.vocab_size)}: BPE learns at most {MAX_BPE_SIZE:,} tokens. Lower it"
        )

    changed = {name for name in FLAGS if getattr(o, name) != stored.get(name)}
    problems = {name: problem for name, problem in problems.items() if name in changed}
    changes_update = changed & {"lr", "wd", "adam_beta1", "param_groups"}
    if changes_update and not problems and _update_overflows(o):
        problems["lr"] = (
            "an update would overflow float32: lower --lr, --wd or --adam_beta1, or lr_scale or wd in --param_groups"
        )
    return problems


def _update_overflows(o: Namespace) -> bool:
    """Optimizers multiply these settings, and torch refuses a product that float32 cannot hold."""
    peak = 1.0 if o.lr in (None, "auto") else o.lr
    bias_correction = 1 / (1 - (o.adam_beta1 or 0))
    groups: list[dict[str, Any]] = [*(o.param_groups or ()), {}]  # {} is for the parameters that match no group
    for group in groups:
        rate = peak * group.get("lr_scale", 1)
        decay = group.get("wd", o.wd)
        if max(rate, decay) > multiplier.most or rate * max(decay, bias_correction) > MAX_UPDATE:
            return True
    return False

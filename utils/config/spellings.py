"""Other trainers' spellings of our options, and what they offer that we do not. None of it shows in --help."""

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from . import axolotl
from .axolotl import TORCHRUN, is_off
from .flags import FLAGS
from .yamlfile import shown

RENAMED = {
    # the original Transformer-XL
    "work_dir": "logdir",
    "max_step": "max_steps",
    "warmup_step": "warmup_steps",
    "batch_chunk": "gradient_accumulation_steps",
    "restart": "resume",
    "restart_dir": "logdir",
    "decay_rate": "lr_factor",
    "lr_min": "eta_min",
    **axolotl.RENAMED,
}

# (option, value) -> the options that it stands for. Values are looked up in lower case, with each - as _: -1 is "_1".
MEANS: dict[tuple[str, str], dict[str, Any]] = {
    ("scheduler", "dev_perf"): {"scheduler": "constant", "reduce_lr_on_plateau": 1000},
    ("attn_type", "rotary"): {"attn_type": 4},
    ("max_eval_steps", "_1"): {"max_eval_steps": 0},
    ("d_embed", "_1"): {"d_embed": None},
    ("relora_steps", "0"): {"relora_steps": None},
    ("spike_threshold", "off"): {"spike_threshold": None},
    **axolotl.MEANS,
}

# option -> why it has no effect
NOTICES = {
    "cuda": "a GPU is used whenever there is one; --device chooses",
    "multi_gpu": TORCHRUN,
    "gpu0_bsz": TORCHRUN,
}
# option -> why it cannot be turned off
ALWAYS = {
    "save_safetensors": "models are always written as safetensors",
    "use_tensorboard": "TensorBoard's files are always written",
}

# option -> what to do instead. Each is accepted only with a value that turns it off.
NOT_OFFERED = {
    "ext_len": "extended context is not offered; use --mem_len",
    "sample_softmax": "sampled softmax is not offered; use --adaptive",
    "varlen": "segments of varying length are not offered; leave it out",
    **{key: reason for reason, keys in axolotl.REFUSED.items() for key in keys},
}
REFUSED_VALUES = {
    ("attn_type", "1"): "learnt relative positions are not offered; use 0, 2 or 4",
    ("attn_type", "3"): "learnt absolute positions are not offered; use 0, 2 or 4",
    **axolotl.REFUSED_VALUES,
}

_WITHOUT_EFFECT = [key for keys in axolotl.WITHOUT_EFFECT.values() for key in keys]
_ALL_KEYS = *RENAMED, *NOTICES, *ALWAYS, *NOT_OFFERED, *_WITHOUT_EFFECT, *axolotl.REWRITTEN
# These are accepted as flags too. What only a key with * matches is accepted in a config only.
KNOWN = tuple(key for key in _ALL_KEYS if "*" not in key)


def _key_for(name: str, keys: Iterable[str]) -> str | None:
    """The first key that matches a name, unless the name is a flag of ours."""
    if name in FLAGS:
        return None
    return next((key for key in keys if fnmatchcase(name, key)), None)


def translate(given: dict[str, Any], problems: list[str], notices: list[str]) -> dict[str, Any]:
    """The same options under our names. A given option wins over one that a value only implies."""
    ours: dict[str, Any] = {}
    implied: dict[str, Any] = {}
    idle: list[str] = []  # accepted, without effect
    refused: dict[str, list[str]] = {}  # reason -> flags
    for typed, value in axolotl.rewrite(given, problems, notices, idle).items():
        name = RENAMED.get(typed, typed)
        pair = name, str(value).lower().replace("-", "_")
        if name in NOTICES:
            if pair != (name, "false"):
                notices.append(f"--{name} has no effect: {NOTICES[name]}")
        elif name in ALWAYS:
            if is_off(value):
                problems.append(f"--{name} cannot be turned off: {ALWAYS[name]}; leave it out")
        elif key := _key_for(name, NOT_OFFERED):
            if not is_off(value):
                refused.setdefault(NOT_OFFERED[key], []).append(f"--{shown(name)}")
        elif _key_for(name, _WITHOUT_EFFECT):
            idle.append(shown(name))
        elif pair in REFUSED_VALUES:
            problems.append(f"--{typed}={value}: {REFUSED_VALUES[pair]}")
        elif pair in MEANS:
            implied |= MEANS[pair]
        elif name in axolotl.REWRITTEN:  # only save_strategy and eval_strategy are left
            problems.append(f"--{name}={shown(value)}: expected steps, epoch or no")
        elif name not in ours:
            ours[name] = value
        elif ours[name] != value:
            problems.append(f"--{typed} is given twice, under two of its names (ours is --{name}); give it once")
    problems += [f"{', '.join(flags)}: {reason}" for reason, flags in refused.items()]
    if idle:
        notices.append(_notice_of(idle))
    return implied | ours


def unknown(name: str, where: str) -> str:
    """The problem with a name that is neither ours nor another trainer's."""
    nearest = difflib.get_close_matches(shown(name), [*FLAGS, *RENAMED], n=1)
    where = shown(where.replace(name, shown(name)), 400)
    hint = f"did you mean --{nearest[0]}?" if nearest else "--help lists the options"
    return f"unknown {where}: {hint}"


def _notice_of(idle: list[str]) -> str:
    notice = f"no effect here, since they only choose kernels, classes, or where things are stored: {', '.join(idle)}"
    if any("attention" in name or "attn" in name for name in idle):
        notice += ". The model falls back to torch's fused attention, which has flash kernels where the GPU allows"
    return notice

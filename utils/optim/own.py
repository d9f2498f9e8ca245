"""A user's own optimizer and schedule. run/optimizer_trial.py checks the optimizer before step 1."""

import math
from argparse import Namespace
from contextlib import suppress
from typing import Any

import torch

from .. import user_code
from ..errors import Refusal
from ..randomness import keyed
from .base import Group, has_modes
from .groups import peak_rate

_CHECKED_STEPS = 1000  # of a schedule, spread over the run


def optimizer(groups: list[Group], o: Namespace) -> Any:
    """NAME(groups, lr=LR, **optim_args), in training mode if it has modes."""
    # YAML has only lists, and torch.optim's settings are tuples.
    arguments = {key: tuple(x) if isinstance(x, list) else x for key, x in (o.optim_args or {}).items()}
    if "lr" in arguments:
        raise Refusal("--optim_args: the rate comes from --lr and the schedule. Give it as --lr.")
    made = user_code.call(o, "optim", "Check it and --optim_args", groups, lr=peak_rate(o), **arguments)
    if not all(hasattr(made, name) for name in ("step", "param_groups", "state_dict", "load_state_dict")):
        raise Refusal(f"--optim: {o.optim} gives a {type(made).__name__}. Subclass torch.optim.Optimizer.")
    for group in made.param_groups:
        group.setdefault("lr", peak_rate(o))  # some find their rate by themselves
    if has_modes(made) and o.relora_steps:
        raise Refusal(f"ReLoRA cannot restart {o.optim}, which keeps weights of its own. Give another --optim.")
    if has_modes(made):
        made.train()
    return made


def factor(o: Namespace, done: int, total: int) -> float:
    """NAME(done, total), the factor on --lr."""
    value = user_code.call(o, "scheduler", "Let it take the steps done, from 0, and their total", done, total)
    with suppress(TypeError, ValueError, RuntimeError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise Refusal(f"--scheduler gives {value!r} for done={done}, total={total}. Return a number, 0 or more.")


def check_schedule(o: Namespace, total: int) -> None:
    steps = [*range(0, total, math.ceil(total / _CHECKED_STEPS)), total - 1]
    with keyed(torch.device("cpu"), "trial"):
        forwards = {done: factor(o, done, total) for done in steps}
        backwards = {done: factor(o, done, total) for done in reversed(steps)}
    if forwards != backwards:
        raise Refusal("--scheduler gives other factors when it is called again. Use `done` and `total` alone.")

"""Does a user's optimizer resume exactly, and obey the schedule? A few steps on copies of the weights tell."""

import math
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Refusal, located
from ..optim import groups, load_optimizer, own
from ..randomness import keyed
from . import checkpoint

_STEPS = 8  # RAdam takes its first real step as the sixth


def check(network: nn.Module, o: Namespace) -> None:
    o = Namespace(**vars(o) | {"lr": groups.peak_rate(o) or 1e-3})  # --lr=auto is not tuned yet
    straight = _outcome(network, o)
    if _outcome(network, o, resumes=True) != straight:
        raise Refusal(
            f"--optim: {o.optim} takes other steps after a resume, so its state_dict() is not all of its state. Keep "
            "that in self.state or in the groups, and draw from torch's global generator."
        )
    has_schedule = o.scheduler != "constant" or o.warmup_steps != 0
    if has_schedule and _is_ignored("lr", straight, network, o):
        raise Refusal(
            f'--optim: {o.optim} never reads group["lr"], so the schedule would have no effect. Read it in step(), '
            "or give --scheduler=constant --warmup_steps=0."
        )
    has_decay = o.wd or any(entry.get("wd") for entry in o.param_groups or ())
    if has_decay and _is_ignored("weight_decay", straight, network, o):
        raise Refusal(f'--optim: {o.optim} never reads group["weight_decay"]. Read it in step(), or give --wd=0.')


def _is_ignored(setting: str, usual: str, network: nn.Module, o: Namespace) -> bool:
    try:
        return _outcome(network, o, spoilt=setting) == usual
    except Refusal:
        return False


def _outcome(network: nn.Module, o: Namespace, resumes: bool = False, spoilt: str = "") -> str:
    """A hash of the weights and the state after some steps with random gradients. A `spoilt` setting is nan."""
    copies = {p: _copy(p) for p in network.parameters() if p.requires_grad}
    params = list(copies.values())

    def build() -> Any:
        split = [group | {"params": [copies[p] for p in group["params"]]} for group in groups.split(network, o)]
        with keyed(params[0].device, "trial"):
            made = own.optimizer(split, o)
        groups.note_settings(made, o)
        return made

    optimizer = build()
    try:
        for step in range(_STEPS):
            if resumes and step == _STEPS - 2:
                saved, weights = _state(optimizer), checkpoint.snapshot(params)
                optimizer = build()
                for p, weight in zip(params, weights, strict=True):
                    p.data.copy_(weight)
                load_optimizer(optimizer, saved)
            for group in optimizer.param_groups if spoilt else ():
                group[spoilt] = math.nan
            with keyed(params[0].device, "trial", step):
                for p in params:
                    p.grad = torch.randn_like(p) / 100
                optimizer.step()
        return checkpoint.digest([params, _state(optimizer)["state"]])
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"--optim: {o.optim} fails in a trial of step(), which gets no closure, and of a resume: {located(error)}. "
            "Mend it, or check --optim_args. --no_check_model skips the trial."
        ) from error


def _copy(p: Tensor) -> Tensor:
    copy = nn.Parameter(p.detach().clone())
    vars(copy).update(vars(p))  # a model may mark its parameters for its optimizer
    return copy


def _state(optimizer: Any) -> dict[str, Any]:
    saved = checkpoint.snapshot(optimizer.state_dict(), "--optim: its state_dict()")
    if not {"state", "param_groups"} <= saved.keys():
        raise Refusal("--optim: its state_dict() lacks `state` or `param_groups`. Lay it out as torch.optim does.")
    return saved

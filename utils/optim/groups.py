"""Parameter groups: making them, scheduling each one's own rate, and telling their settings from their state.

Beside an optimizer's own keys, a group has:

    lr_scale    its rate as a multiple of the schedule's
    built_with  its settings when the optimizer was made. What differs from these later is state.
    names       of its parameters
    match       its glob, if it comes from --param_groups
"""

import re
from argparse import Namespace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ..config.code import is_code
from ..errors import Refusal, log
from .base import Group, Optimizer

AnyOptimizer = Optimizer | torch.optim.Optimizer

_SET_BY_FLAGS = "lr", "lr_scale", "weight_decay", "betas", "eps", "momentum"


def peak_rate(o: Namespace) -> float:
    """Until --lr=auto is tuned, no step is taken."""
    return 0.0 if o.lr == "auto" else o.lr


def split(network: nn.Module, o: Namespace) -> list[Group]:
    """Groups for each entry of --param_groups, and for the rest. A tied parameter answers to all its names."""
    left = {name: p for name, p in network.named_parameters(remove_duplicate=False) if p.requires_grad}
    names = {p: name for name, p in network.named_parameters()}
    groups = []
    # A group's own decay overrides an optimizer's argument. So `weight_decay` in --optim_args acts as --wd.
    usual_wd = (o.optim_args or {}).get("weight_decay", o.wd) if is_code(o.optim) else o.wd
    if o.wd and usual_wd != o.wd:
        raise Refusal(f"--wd={o.wd} and --optim_args both set the weight decay. Give --wd alone.")

    entries: list[Group] = [*(o.param_groups or ()), {}]  # {} is for the parameters that match no glob
    for entry in entries:
        glob, scale = entry.get("match", "*"), entry.get("lr_scale", 1.0)
        params = dict.fromkeys(p for name, p in left.items() if fnmatchcase(name, glob))
        if entry and not params:
            patterns = list(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in left))
            raise Refusal(
                f"--param_groups: {glob!r} matches no trained parameter that earlier globs have left. The first "
                f"match holds, and these are left: {', '.join(patterns[:40]) or 'none'}."
            )
        left = {name: p for name, p in left.items() if p not in params}
        settings = {"match": glob, "lr": scale * peak_rate(o), "lr_scale": scale} if entry else {}

        # They are apart even without --wd, so that a resume can turn that on.
        decayed = [p for p in params if o.decay_all or not _is_gain_or_bias(names[p], p)]
        spared = [p for p in params if not o.decay_all and _is_gain_or_bias(names[p], p)]
        for part, wd in ((decayed, usual_wd), (spared, 0.0)):
            if part:
                group = {"params": part, "names": [names[p] for p in part], "weight_decay": entry.get("wd", wd)}
                groups.append(group | settings)
    return groups


def _is_gain_or_bias(name: str, p: torch.Tensor) -> bool:
    return p.squeeze().dim() < 2 or name.endswith("bias")


def set_rate(optimizer: AnyOptimizer, lr: float, o: Namespace) -> None:
    """`lr` is the schedule's rate. A group that was given a rate of its own keeps its ratio to --lr."""
    last_rates = getattr(optimizer, "_last_rates", [])
    is_edited = any(group["lr"] != rate for group, rate in zip(optimizer.param_groups, last_rates, strict=False))
    if is_edited and not hasattr(optimizer, "_has_warned"):
        log.warning('an edit has changed a group\'s "lr", which each step sets anew. A change of "lr_scale" would last')
        vars(optimizer)["_has_warned"] = True
    for group in optimizer.param_groups:
        group["lr_scale"] = _scale(group, o)
        group["lr"] = lr * group["lr_scale"]
    vars(optimizer)["_last_rates"] = [group["lr"] for group in optimizer.param_groups]


def _scale(group: Group, o: Namespace) -> float:
    if "lr_scale" in group:
        return group["lr_scale"]
    return float(group["lr"]) / peak_rate(o) if peak_rate(o) else 1.0


def note_settings(optimizer: AnyOptimizer, o: Namespace) -> None:
    for group in optimizer.param_groups:
        group["lr_scale"] = _scale(group, o)  # now, because a script may change o.lr before the first step
        group.setdefault("built_with", _settings(group))


def _settings(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.items() if _is_plain(value)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def changed_settings(groups: list[Group], saved_groups: list[Group]) -> list[dict[str, Any]]:
    """For each group, what must not be taken from the saved one: the settings that options or code have changed."""
    if _layout(groups) != _layout(saved_groups):
        raise Refusal(
            f"the optimizer's groups have changed, from {_layout(saved_groups)} to {_layout(groups)}. A resume may "
            "change only their settings: restore --param_groups and the code, or start a new run with --init_from."
        )
    changed = []
    for group, saved in zip(groups, saved_groups, strict=True):
        settings = group.get("built_with") or _settings(group)
        if "built_with" in saved:
            own = {key: value for key, value in settings.items() if value != saved["built_with"].get(key)}
        else:  # an older checkpoint does not say which of its settings are state
            own = {key: value for key, value in settings.items() if key in _SET_BY_FLAGS or key not in saved}
        changed.append(own | {"built_with": settings})
    return changed


def _layout(groups: list[Group]) -> str:
    return " + ".join(f"{len(group['params'])} tensors ({group.get('match', 'no glob')})" for group in groups)

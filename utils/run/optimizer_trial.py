"""Does a user's optimizer resume exactly, and obey the flags? A few steps on copies of the weights tell."""

import inspect
import math
from argparse import Namespace
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Refusal, located
from ..optim import groups, has_modes, load_optimizer, own
from ..randomness import keyed
from . import checkpoint

_STEPS = 8  # RAdam takes its first real step as the sixth


def check(network: nn.Module, optimizer: Any, o: Namespace) -> None:
    if problem := _unused_setting(network, optimizer, o) or _failed_trial(network, o):
        raise Refusal(f"--optim: {o.optim} {problem}.")


def _unused_setting(network: nn.Module, optimizer: Any, o: Namespace) -> str | None:
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if left_out := [name for name, p in network.named_parameters() if p.requires_grad and p not in held]:
        return f"has no group with {left_out[0]}, which would never train. Add it, or freeze it in the model"
    decay = getattr(optimizer, "defaults", {}).get("weight_decay")
    parameter = inspect.signature(type(optimizer)).parameters.get("weight_decay")
    is_chosen = decay and parameter and decay != parameter.default
    if is_chosen and all(group["weight_decay"] != decay for group in optimizer.param_groups):
        return f"is made with weight_decay={decay}, which that of the groups overrides. Give it as --wd"
    return None


def _failed_trial(network: nn.Module, o: Namespace) -> str | None:
    o = Namespace(**vars(o) | {"lr": groups.peak_rate(o) or 1e-3})  # --lr=auto is not tuned yet
    straight, resumed = _outcome(network, o), _outcome(network, o, resumes=True)
    if lost := [name for name in straight if straight[name] != resumed.get(name)]:
        return (
            f"differs after a resume, in {lost[0]}. Keep all state in self.state or in the groups, and draw from "
            "torch's global generator. A wrapper must list its optimizers' param_groups anew after loading"
        )
    has_schedule = o.scheduler != "constant" or o.warmup_steps != 0
    if has_schedule and _is_ignored("lr", straight, network, o):
        return (
            'never reads group["lr"], so the schedule would have no effect. Change that in step() or by --optim_args, '
            "or give --scheduler=constant --warmup_steps=0"
        )
    if has_schedule and _rates(network, o) == _rates(network, Namespace(**vars(o) | {"lr": 2 * o.lr})):
        return "takes no notice of its argument `lr`, so --lr would have no effect. Pass that on"
    has_decay = o.wd or any(entry.get("wd") for entry in o.param_groups or ())
    if has_decay and _is_ignored("weight_decay", straight, network, o):
        return 'never reads the "weight_decay" of the groups that it is given. Use that, or give --wd=0'
    return None


def _rates(network: nn.Module, o: Namespace) -> list[float]:
    return [float(group["lr"]) for group in _build(network, _copies(network), o).param_groups]


def _is_ignored(setting: str, usual: dict[str, str], network: nn.Module, o: Namespace) -> bool:
    try:
        return _outcome(network, o, spoilt=setting) == usual
    except Refusal:
        return False


def _copies(network: nn.Module) -> dict[Tensor, Tensor]:
    copies: dict[Tensor, Tensor] = {
        p: nn.Parameter(p.detach().clone()) for p in network.parameters() if p.requires_grad
    }
    for p, copy in copies.items():
        vars(copy).update(vars(p) | vars(copy))  # a model may mark its parameters for its optimizer
    return copies


def _build(network: nn.Module, copies: dict[Tensor, Tensor], o: Namespace, **settings: float) -> Any:
    split = [group | {"params": [copies[p] for p in group["params"]], **settings} for group in groups.split(network, o)]
    with keyed(next(iter(copies)).device, "trial"):
        optimizer = own.optimizer(split, o)
    groups.note_settings(optimizer, o)
    return optimizer


def _outcome(network: nn.Module, o: Namespace, resumes: bool = False, spoilt: str = "") -> dict[str, str]:
    """Hashes of what some steps with random gradients leave. A `spoilt` setting is nan."""
    copies = _copies(network)
    params = list(copies.values())
    optimizer = _build(network, copies, o, **{spoilt: math.nan} if spoilt == "weight_decay" else {})
    try:
        for step in range(_STEPS):
            if resumes and step == _STEPS - 2:
                saved, weights = _state(optimizer), checkpoint.snapshot(params)
                optimizer = _build(network, copies, o)
                for p, weight in zip(params, weights, strict=True):
                    p.data.copy_(weight)
                load_optimizer(optimizer, saved)
            for group in optimizer.param_groups:
                group["lr"] = math.nan if spoilt == "lr" else o.lr / (1 + step)
            with keyed(params[0].device, "trial", step):
                for p in params:
                    p.grad = torch.randn_like(p) / 100
                optimizer.step()
        if has_modes(optimizer):
            optimizer.eval()
        parts = _attributes(optimizer) | {"its state": _state(optimizer)["state"], "the weights": params}
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"--optim: {o.optim} fails in a trial of steps, which get no closure, and of a resume: {located(error)}. "
            "Mend it, or check --optim_args. --no_check_model skips the trial."
        ) from error
    return {name: checkpoint.digest(part) for name, part in parts.items()}


def _attributes(optimizer: Any) -> dict[str, Any]:
    """A counter that a resume loses may change a step only long after the trial."""
    found = {}
    for name, value in vars(optimizer).items():
        if isinstance(value, int | float | Tensor | list) and name != "param_groups":
            with suppress(Refusal):
                found[f"self.{name}"] = checkpoint.snapshot(value)
    return found


def _state(optimizer: Any) -> dict[str, Any]:
    saved = checkpoint.snapshot(optimizer.state_dict(), "--optim: its state_dict()")
    if not {"state", "param_groups"} <= saved.keys():
        raise Refusal("--optim: its state_dict() lacks `state` or `param_groups`. Lay it out as torch.optim does.")
    return saved

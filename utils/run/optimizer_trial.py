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
    if problem := _problem(network, optimizer, o):
        raise Refusal(f"--optim: {o.optim} {problem}.")


def _problem(network: nn.Module, optimizer: Any, o: Namespace) -> str | None:
    held = {p for group in optimizer.param_groups for p in group["params"]}
    if left_out := [name for name, p in network.named_parameters() if p.requires_grad and p not in held]:
        return f"has no group with {left_out[0]}, which would never train. Add it, or freeze it in the model"
    decay = getattr(optimizer, "defaults", {}).get("weight_decay")
    parameter = inspect.signature(type(optimizer)).parameters.get("weight_decay")
    is_chosen = decay and parameter and decay != parameter.default
    if is_chosen and all(group["weight_decay"] != decay for group in optimizer.param_groups):
        return f"is made with weight_decay={decay}, which that of the groups overrides. Give it as --wd"

    o = Namespace(**vars(o) | {"lr": groups.peak_rate(o) or 1e-3})  # --lr=auto is not tuned yet
    straight, resumed = _outcome(network, o), _outcome(network, o, resumes=True)
    if lost := [name for name in straight if straight[name] != resumed.get(name)]:
        return (
            f"differs after a resume, in {lost[0]}. Keep all state in self.state or in the groups, and draw from "
            "torch's global generator. A wrapper must list its optimizers' param_groups anew after loading"
        )

    def ignores(setting: str) -> bool:
        with suppress(Refusal):
            return _outcome(network, o, spoilt=setting) == straight
        return False

    def first_rates(lr: float) -> list[float]:
        built, _ = _on_copies(network, Namespace(**vars(o) | {"lr": lr}))
        return [float(group["lr"]) for group in built.param_groups]

    has_schedule = o.scheduler != "constant" or o.warmup_steps != 0
    if has_schedule and ignores("lr"):
        return 'never reads group["lr"], which the schedule sets. Use it, or give --scheduler=constant --warmup_steps=0'
    if has_schedule and first_rates(o.lr) == first_rates(2 * o.lr):
        return "takes no notice of its argument `lr`, so --lr would have no effect. Pass that on"
    has_decay = o.wd or any(entry.get("wd") for entry in o.param_groups or ())
    if has_decay and ignores("weight_decay"):
        return 'never reads the "weight_decay" of the groups that it is given. Use that, or give --wd=0'
    return None


def _on_copies(network: nn.Module, o: Namespace, **settings: float) -> tuple[Any, list[Tensor]]:
    """A new optimizer, and its copies of the weights."""
    split, copies = [], list[Tensor]()
    for group in groups.split(network, o):
        params = [nn.Parameter(p.detach().clone()) for p in group["params"]]
        for copy, p in zip(params, group["params"], strict=True):
            vars(copy).update(vars(p) | vars(copy))  # a model may mark its parameters for its optimizer
        split.append(group | settings | {"params": params})
        copies += params
    with keyed(copies[0].device, "trial"):
        optimizer = own.optimizer(split, o)
    groups.note_settings(optimizer, o)
    return optimizer, copies


def _outcome(network: nn.Module, o: Namespace, resumes: bool = False, spoilt: str = "") -> dict[str, str]:
    """Hashes of what some steps with random gradients leave. A `spoilt` setting is nan."""
    optimizer, params = _on_copies(network, o, **{spoilt: math.nan} if spoilt == "weight_decay" else {})
    try:
        for step in range(_STEPS):
            if resumes and step == _STEPS - 2:
                saved, weights = checkpoint.snapshot((optimizer.state_dict(), params), "--optim: its state_dict()")
                del optimizer, params  # to free their memory
                optimizer, params = _on_copies(network, o)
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
        state = checkpoint.snapshot(optimizer.state_dict(), "--optim: its state_dict()")["state"]
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"--optim: {o.optim} fails in a trial of steps without a closure, and of a resume from a state_dict() like "
            f"torch.optim's: {located(error)}. Mend it, or check --optim_args. --no_check_model skips the trial."
        ) from error
    parts = {}
    for name, value in vars(optimizer).items():  # a counter that a resume loses may change a step only much later
        if isinstance(value, int | float | Tensor | list) and name != "param_groups":
            with suppress(Refusal):
                parts[f"self.{name}"] = checkpoint.snapshot(value)
    parts |= {"its state": state, "the weights": params}
    return {name: checkpoint.digest(part) for name, part in parts.items()}

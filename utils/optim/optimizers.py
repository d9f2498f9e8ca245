"""From --optim to an optimizer. One of your own needs no edit here: give --optim=FILE.py:NAME."""

from argparse import Namespace
from typing import Any

import torch

from ..config.code import is_code
from ..config.options import only_uses_model
from ..model.interface import LanguageModel
from . import groups
from .base import Optimizer
from .groups import AnyOptimizer
from .lamb import Lamb


def build_optimizer(model: LanguageModel, o: Namespace) -> AnyOptimizer:
    """Anything with step(), param_groups, state_dict() and load_state_dict() will do."""
    params = groups.split(model.network, o)  # matrices, and gains and biases
    if is_code(o.optim):
        from . import own

        # --eval, --generate and --export take no step, and so need not run the user's code.
        return Optimizer(params, (), False, lr=0.0) if only_uses_model(o) else own.optimizer(params, o)
    common: dict[str, Any] = {"lr": groups.peak_rate(o), "weight_decay": o.wd}
    adam = {**common, "betas": (o.adam_beta1, o.adam_beta2), "eps": o.adam_epsilon}
    match o.optim:
        case "lamb" | "fused_lamb":
            return Lamb(params, **adam, apex=o.optim == "fused_lamb", floor=o.lamb_floor, updates_all=o.decay_all)
        case "adam":
            return torch.optim.Adam(params, **adam, fused=True)
        case "adamw":
            return torch.optim.AdamW(params, **adam, fused=True)
        case "adamw_8bit":
            from ..hub import import_bitsandbytes

            return import_bitsandbytes("optim", "--optim=adamw_8bit").AdamW8bit(params, **adam)
        case "sgd":
            return torch.optim.SGD(params, **common, momentum=o.mom, foreach=True)
        case "adagrad":
            return torch.optim.Adagrad(params, **common, foreach=True)
        case "muon":
            from .muon import Muon, adam_rates

            return Muon(params, **adam, momentum=o.mom, for_adam=adam_rates(model, o), updates_all=o.decay_all)
    raise NotImplementedError(f"--optim={o.optim} has no case in build_optimizer")


def load_optimizer(optimizer: AnyOptimizer, saved: dict[str, Any]) -> None:
    """Take all that the optimizer has learnt or counted, but keep a setting that was changed, such as --wd."""
    changed = groups.changed_settings(optimizer.param_groups, saved["param_groups"])
    devices = [{k: v.device for k, v in group.items() if torch.is_tensor(v)} for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    params = [p for group in optimizer.param_groups for p in group["params"]]
    _typed_as({p: saved["state"].get(i) for i, p in enumerate(params)}, getattr(optimizer, "state", None))
    for group, settings, group_devices in zip(optimizer.param_groups, changed, devices, strict=True):
        group.update(settings)
        for key, device in group_devices.items():  # torch moves a parameter's state to its device, but not a group's
            group[key] = group[key].to(device)


def _typed_as(saved: Any, loaded: Any) -> Any:
    """torch loads all state in its parameter's type, also a mask, a count or a moment in 16 bits."""
    if torch.is_tensor(saved) and torch.is_tensor(loaded) and saved.dtype != loaded.dtype:
        return saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        loaded.update({key: _typed_as(saved[key], loaded[key]) for key in saved if key in loaded})
    if type(saved) in (list, tuple) and type(loaded) is type(saved):
        return type(saved)(map(_typed_as, saved, loaded))
    return loaded

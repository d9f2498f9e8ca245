"""From --optim to an optimizer. To add one, add a case here and its name in config/flags.py."""

from argparse import Namespace
from typing import Any

import torch
from torch import nn

from ..errors import require
from .lamb import Lamb
from .muon import Muon


def build_optimizer(model: nn.Module, o: Namespace) -> Any:
    """Anything with step(), param_groups, state_dict() and load_state_dict() will do."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    params = list(named.values())
    common = {"lr": o.lr, "weight_decay": o.wd}
    adam = {**common, "betas": (o.adam_beta1, o.adam_beta2), "eps": o.adam_epsilon}
    match o.optim:
        case "lamb" | "fused_lamb":
            return Lamb(params, **adam, apex=o.optim == "fused_lamb")
        case "adam":
            return torch.optim.Adam(params, **adam, fused=True)
        case "adamw":
            return torch.optim.AdamW(params, **adam, fused=True)
        case "adamw_8bit":
            return require("bitsandbytes.optim", "hf", "--optim=adamw_8bit").AdamW8bit(params, **adam)
        case "sgd":
            return torch.optim.SGD(params, **common, momentum=o.mom, foreach=True)
        case "adagrad":
            return torch.optim.Adagrad(params, **common, foreach=True)
        case "muon":
            return Muon(named, **adam, momentum=o.mom)
    raise NotImplementedError(f"--optim={o.optim} has no case in build_optimizer")


def load_optimizer(optimizer: Any, saved: dict[str, Any]) -> None:
    """Take the saved moments and step counts, but keep today's settings, such as a changed --wd."""
    settings = [{k: v for k, v in group.items() if k not in ("params", "step")} for group in optimizer.param_groups]
    optimizer.load_state_dict(saved)
    for group, own in zip(optimizer.param_groups, settings, strict=True):
        group.update(own)

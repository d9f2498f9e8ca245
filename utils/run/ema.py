"""--ema: an exponential moving average of the trained weights, which evaluation, sampling and exports use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..config.options import only_uses_model
from ..errors import Refusal, log

if TYPE_CHECKING:
    from train import State

_NAME = "ema.weights"  # in the state's `extra`. The dot keeps it apart from any attribute that an edit adds.


@torch.no_grad()
def update_average(state: "State") -> None:
    """With Adam's bias correction, so that the initial weights have no part in it."""
    decay = state.about.options.ema
    average = vars(state).setdefault(_NAME, {"means": {}, "total_weight": 0.0})
    if not average["means"]:
        average["means"] = {name: p.clone() for name, p in state.model.network.named_parameters() if p.requires_grad}
    average["total_weight"] = decay * average["total_weight"] + (1 - decay)  # 1 - decay ** steps
    means = _means(state)
    torch._foreach_lerp_(list(means.values()), list(means), (1 - decay) / average["total_weight"])


def _means(state: "State") -> dict[Tensor, Tensor]:
    """Parameter -> its average. Those that a checkpoint has left on the CPU move to the device."""
    if _NAME not in vars(state):
        return {}
    params, means = dict(state.model.network.named_parameters()), vars(state)[_NAME]["means"]
    means.update({name: mean.to(params[name].device) for name, mean in means.items()})
    return {params[name]: mean for name, mean in means.items()}


@contextmanager
def applied(state: "State") -> Iterator[None]:
    """Inside, the model has the averaged weights. Nothing is copied, and the trained ones come back untouched."""
    trained = {}
    try:
        for p, mean in _means(state).items():
            trained[p], p.data = p.data, mean
        yield
    finally:
        for p, data in trained.items():
            p.data = data


def drop_average(state: "State") -> None:
    vars(state).pop(_NAME, None)


def choose_weights(state: "State", saved: Mapping[str, Any], path: Path) -> None:
    """After taking only the weights of `saved`: a command that uses the model gets their average, unless --ema=none."""
    o, saved_decay = state.about.options, saved.get("resolved", {}).get("ema")
    if not o.ema:
        drop_average(state)
    elif only_uses_model(o) and o.ema != saved_decay:
        raise Refusal(f"--ema={o.ema}: {path} was trained with --ema={saved_decay}. Leave it out.")
    if only_uses_model(o) and o.ema:
        log.info("using the moving average of the weights; --ema=none takes the trained ones")
    elif saved_decay and not only_uses_model(o):
        log.info("a new run starts from the trained weights. To start from their average, --export it first")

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


class _Average:
    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self.params = params
        self.means: dict[str, Tensor] = {}  # none before the first update
        self.total_weight = 0.0  # of the steps so far: 1 - decay ** steps

    @torch.no_grad()
    def update(self, decay: float) -> None:
        """With Adam's bias correction, so that the initial weights have no part in it."""
        self.total_weight = decay * self.total_weight + (1 - decay)
        if not self.means:
            self.means = {name: p.detach().clone() for name, p in self.params.items()}
        params = [self.params[name] for name in self.means]
        torch._foreach_lerp_(list(self.means.values()), params, (1 - decay) / self.total_weight)

    def state_dict(self) -> dict[str, Any]:
        return {"means": self.means, "total_weight": self.total_weight}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.means = {name: mean.to(self.params[name].device) for name, mean in saved["means"].items()}
        self.total_weight = saved["total_weight"]


def _average(state: "State") -> _Average:
    params = {name: p for name, p in state.model.network.named_parameters() if p.requires_grad}
    return state.keep(_NAME, _Average(params))


def drop_average(state: "State") -> None:
    vars(state).pop(_NAME, None)


def choose_weights(state: "State", saved: Mapping[str, Any], path: Path) -> None:
    """After taking only the weights of `saved`: say whether those are the average."""
    o = state.about.options
    saved_decay = saved.get("resolved", {}).get("ema")
    if not only_uses_model(o):
        if saved_decay:
            log.info("a new run starts from the trained weights. To start from their average, --export it first")
    elif not o.ema:
        drop_average(state)
    elif o.ema == saved_decay:
        log.info("using the moving average of the weights; --ema=none takes the trained ones")
    else:
        raise Refusal(f"--ema={o.ema}: {path} was trained with --ema={saved_decay}. Leave it out.")


def update_average(state: "State") -> None:
    _average(state).update(state.about.options.ema)


@contextmanager
def applied(state: "State") -> Iterator[None]:
    """Inside, the model has the averaged weights. Nothing is copied, and the trained ones come back untouched."""
    trained = {}
    try:
        if _NAME in vars(state):
            average = _average(state)
            for name, mean in average.means.items():
                p = average.params[name]
                trained[p], p.data = p.data, mean
        yield
    finally:
        for p, data in trained.items():
            p.data = data

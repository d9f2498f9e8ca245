"""The entries of the dict that a user's model returns. Each function checks one, and gives it as the loop needs it."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..errors import Refusal
from .interface import OF_A_STEP

_OF_AN_EVALUATION = "targets", "perplexity", "bits_per_byte", "cross_entropy", "top1", "top5", "parts"


def logits(value: Any, shape: list[int]) -> Tensor:
    if not (isinstance(value, Tensor) and list(value.shape) == shape and value.is_floating_point()):
        raise Refusal(
            f"for tokens {shape[:2]}, the model's logits are {_described(value)}. Let forward return "
            f"[rows, tokens, vocab_size] = {shape}, or a dict with that as `logits`, and any `loss`."
        )
    return value


def loss(value: Any, name: str = "loss") -> Tensor:
    if not (isinstance(value, Tensor) and value.numel() == 1):
        raise Refusal(f"the model's {name} is {_described(value)}. Return the mean, as a tensor with one number.")
    return value.float().reshape(())


def losses(value: Any) -> dict[str, Tensor]:
    return {name: loss(mean, f"loss {name!r}") for name, mean in _by_name(value, "losses").items()}


def metrics(value: Any, extra_losses: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    means = {}
    for name, mean in _by_name(value, "metrics").items():
        if name in (*OF_A_STEP, *_OF_AN_EVALUATION, *extra_losses):
            raise Refusal(f"a metric cannot be called {name!r}, because the log uses that name. Choose another.")
        means[name] = loss(torch.tensor(mean) if isinstance(mean, Real) else mean, f"metric {name!r}").to(device)
    return means


def carried(mem: Any, rows: int) -> Tensor:
    """A copy laid out as a checkpoint will return it, because rounding can depend on the layout."""
    if not (isinstance(mem, Tensor) and mem.dim() > 1 and mem.size(1) == rows):
        raise Refusal(
            f"for {rows} row(s), one of the model's mems is {_described(mem)}. Return tensors with the rows on "
            "dimension 1, as an LSTM does: mem[None] makes one of [rows, ...]."
        )
    return mem.detach().clone(memory_format=torch.contiguous_format)


def _by_name(value: Any, key: str) -> Mapping[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise Refusal(f"the model's {key} are {_described(value)}. Return them as a dict of name -> mean.")
    return value or {}


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{list(value.shape)} of {value.dtype}"
    return "missing" if value is None else f"a {type(value).__name__}"

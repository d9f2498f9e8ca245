"""From options to a model, and from saved weights into one."""

import logging
from argparse import Namespace
from typing import Any

import torch
from torch import Tensor

from ..errors import Refusal
from ..text.tokenizers import BaseTokenizer, Tokenizer
from .config import XLConfig
from .pretrained import Pretrained
from .xl import TransformerXL

log = logging.getLogger("samebits")


def build_model(o: Namespace, device: torch.device, tokenizer: Tokenizer) -> Any:
    """Initialised on the CPU, so that a seed gives the same weights on every device."""
    if isinstance(tokenizer, BaseTokenizer):
        return Pretrained(o, device, has_new_tokens=bool(tokenizer.about["added"]))
    model = TransformerXL(XLConfig.from_options(o)).to(device)
    if o.compile:
        for layer in model.layers:  # alike, so they share one compilation
            layer.compile(dynamic=False, options={"deterministic": o.deterministic})  # no kernel is chosen by timing
    return model


def load_weights(model: Any, weights: dict[str, Tensor], complete: bool) -> None:
    """Unless `complete`, parameters that the weights lack stay as they were initialised, and are listed."""
    own = model.state_dict()
    missing = [name for name in own if name not in weights]
    problems = [f"the model has no {name}" for name in weights if name not in own]
    problems += [
        f"{name} is {list(weights[name].shape)} there and {list(own[name].shape)} here"
        for name in own
        if name in weights and weights[name].shape != own[name].shape
    ]
    if problems:
        more = f" (and {len(problems) - 3} more)" * (len(problems) > 3)
        remedy = ", or --export the run and give that as --base_model" * isinstance(model, Pretrained)
        raise Refusal(f"the saved weights do not fit: {'; '.join(problems[:3])}{more}. Match flags and code{remedy}.")
    if missing and complete:
        raise Refusal(f"the saved weights lack {', '.join(missing[:5])}. --init_from starts a new run from the rest.")
    if missing:
        log.info(f"not in the saved weights, so left as initialised: {', '.join(missing)}")
    model.load_state_dict(weights, strict=False)

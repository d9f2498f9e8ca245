"""From options to a model, and from saved weights into one. Only this file chooses among the kinds of model."""

import logging
from argparse import Namespace
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor, nn

from ..config.checks import family
from ..errors import Refusal
from ..interfaces import LanguageModel
from ..text.tokenizers import BaseTokenizer, Tokenizer
from .config import XLConfig
from .xl import TransformerXL

log = logging.getLogger("samebits")


def build_model(o: Namespace, device: torch.device, tokenizer: Tokenizer) -> LanguageModel:
    """Initialised on the CPU, so that a seed gives the same weights on every device."""
    model: LanguageModel
    if isinstance(tokenizer, BaseTokenizer):
        from ..finetune.pretrained import Pretrained

        return Pretrained(o, device, has_new_tokens=bool(tokenizer.about["added"]))
    if family(o) == "file":
        from .user import UserModel
        from .user_file import from_file

        model = UserModel(from_file(o), o)
    elif family(o) == "transformers":
        from ..finetune.untrained import Untrained

        model = Untrained(o)
    else:
        model = TransformerXL(XLConfig.from_options(o))
    model.to(device)
    if o.compile:
        for block in model.blocks():  # those that are alike share one compilation
            block.compile(dynamic=False, options={"deterministic": o.deterministic})  # no kernel is chosen by timing
    return model


def complete_interface(model: nn.Module) -> None:
    """Give a script's own model class, which does not derive from LanguageModel, the defaults that it lacks."""
    if isinstance(model, LanguageModel):
        return
    own = type(model)

    def pickled_as_own_class(self: nn.Module, protocol: int) -> tuple[object, ...]:
        return object.__new__, (own,), self.__getstate__()

    model.__class__ = type(own.__name__, (own, LanguageModel), {"__reduce_ex__": pickled_as_own_class})


def read_export(folder: Path, o: Namespace) -> dict[str, Tensor]:
    """The weights that a model's export() wrote."""
    if family(o) == "transformers":
        from ..finetune.untrained import read_weights

        return read_weights(folder)
    return load((folder / "model.safetensors").read_bytes())  # load_file takes only names in UTF-8


def load_weights(model: LanguageModel, weights: dict[str, Tensor], complete: bool) -> None:
    """Unless `complete`, parameters that the weights lack stay as they were initialised, and are listed."""
    own = model.state_dict()
    missing = [name for name in own if name not in weights]
    problems = [f"the model has no {name}" for name in weights if name not in own]
    problems += [
        f"{name} is {list(weights[name].shape)} there and {list(own[name].shape)} here"
        for name in own
        if isinstance(weights.get(name), Tensor) and weights[name].shape != own[name].shape
    ]
    if problems:
        listed = "; ".join(problems[:3])
        if len(problems) > 3:
            listed += f" (and {len(problems) - 3} more)"
        remedy = "Match flags and code"
        if getattr(model, "base_digest", None):
            remedy += ", or --export the run and give that as --base_model"
        raise Refusal(f"the saved weights do not fit: {listed}. {remedy}.")
    if missing and complete:
        raise Refusal(f"the saved weights lack {', '.join(missing[:5])}. --init_from starts a new run from the rest.")
    if missing:
        log.info(f"not in the saved weights, so left as initialised: {', '.join(missing)}")
    model.load_state_dict(weights, strict=False)


def load_state_dict_file(model: LanguageModel, weights: dict[str, Tensor], source: object, complete: bool) -> None:
    """Weights that came without options: a model's own state dict, or the original Transformer-XL's."""
    if model.base_digest:
        raise Refusal(f"--init_from={source} is no samebits checkpoint. Name its folder as --base_model instead.")
    if isinstance(model, TransformerXL):
        from .original import from_original

        weights = from_original(weights, model.config)
        last_layer = f"layers.{model.config.n_layer - 1}."
        complete = complete or not any(name.startswith(last_layer) for name in weights)  # --n_layer is wrong
    load_weights(model, weights, complete)

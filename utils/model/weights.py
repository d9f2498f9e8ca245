"""Loading saved weights into a model."""

from torch import Tensor

from ..errors import Refusal, log
from ..text.sources import listed
from .interface import LanguageModel
from .xl import TransformerXL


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
        remedy = "Match flags and code"
        if model.base_digest:
            remedy += ", or --export the run and give that as --base_model"
        raise Refusal(f"the saved weights do not fit: {listed(problems, most=3)}. {remedy}.")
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

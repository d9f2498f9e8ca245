"""From the options to the data and the model. Only this file chooses among their kinds."""

import json
from argparse import Namespace
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor

from .config.checks import family
from .errors import Refusal
from .model.config import XLConfig
from .model.interface import LanguageModel
from .model.xl import TransformerXL
from .text.corpus import _parsing_if_asked, load_text
from .text.interface import Data
from .text.tokenizers import BaseTokenizer, Tokenizer


def build_model(o: Namespace, device: torch.device, tokenizer: Tokenizer) -> LanguageModel:
    """Initialised on the CPU, so that a seed gives the same weights on every device."""
    model: LanguageModel
    if isinstance(tokenizer, BaseTokenizer):
        from .finetune.pretrained import Pretrained

        return Pretrained(o, device, has_new_tokens=bool(tokenizer.about["added"]))
    if family(o) == "file":
        from .model.user import UserModel
        from .model.user_file import from_file

        model = UserModel(from_file(o), o)
    elif family(o) == "transformers":
        from .finetune.untrained import Untrained

        model = Untrained(o)
    else:
        model = TransformerXL(XLConfig.from_options(o))
    model.to(device)
    if o.compile:
        for block in model.blocks():  # those that are alike share one compilation
            block.compile(dynamic=False, options={"deterministic": o.deterministic})  # no kernel is chosen by timing
    return model


def read_export(folder: Path, o: Namespace) -> dict[str, Tensor]:
    """The weights that a model's export() wrote."""
    if family(o) == "transformers":
        from .finetune.untrained import read_weights

        return read_weights(folder)
    return load((folder / "model.safetensors").read_bytes())  # load_file takes only names in UTF-8


def load_corpus(o: Namespace, tokenizer: Tokenizer | None = None, to_score: bool = False) -> Data:
    """`tokenizer` overrides the options' one. With to_score, a corpus without splits is all validation text."""
    newer_flags = {"mix": None, "reader_version": None, "token_dtype": None}  # a script's own Namespace may lack them
    o = Namespace(**newer_flags | vars(o))
    try:
        if o.base_model:
            tokenizer = base_tokenizer(o, tokenizer)
        elif tokenizer:
            tokenizer = _parsing_if_asked(tokenizer, o)
        if o.mix:
            from .text.mix_sources import load_mix

            return load_mix(o, tokenizer, to_score)
        if o.datasets and isinstance(tokenizer, BaseTokenizer):
            from .finetune.chats import load_chats

            return load_chats(o, tokenizer, to_score)
        return load_text(o, tokenizer, to_score)
    except OSError as error:
        raise Refusal(
            f"cannot prepare the data: {error}. Check permissions, or give a --cache_dir with room."
        ) from None


def base_tokenizer(o: Namespace, saved: Tokenizer | None) -> BaseTokenizer:
    """The tokenizer and the chat template of --base_model."""
    from .finetune import template

    about = template.describe(o, saved.about if isinstance(saved, BaseTokenizer) else None)
    return BaseTokenizer(json.dumps(about, sort_keys=True).encode())

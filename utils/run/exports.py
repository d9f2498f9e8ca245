"""A model without its run: model.safetensors, options.json and the tokenizer's own file."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from ..config.parse import defaults, recorded
from ..errors import Refusal
from ..model.build import build_model, load_weights
from ..text.tokenizers import KINDS, Tokenizer, from_state
from .checkpoint import FORMAT, Saved
from .state import State

TOKENIZER_FILES = {
    "word": "vocab.txt",
    "sentencepiece": "tokenizer.model",
    "huggingface": "tokenizer.json",
    "ids": "vocab_size.txt",
}


def is_export(path: Path) -> bool:
    return (path / "options.json").exists()


def write(state: State, folder: Path) -> None:
    if state.options.base_model:
        state.model.write_merged(folder, state.tokenizer)
        if state.model.lora and not state.model.merges:  # after a merge, the adapter no longer fits the base
            state.model.write_adapter(folder / "adapter")
        return
    weights = {name: tensor.cpu().contiguous() for name, tensor in state.model.state_dict().items()}
    save_file(weights, folder / "model.safetensors")
    kind = state.tokenizer.kind
    if kind in TOKENIZER_FILES:
        (folder / TOKENIZER_FILES[kind]).write_bytes(state.tokenizer.data)
    about = {
        "format": FORMAT,
        "tokenizer": kind,
        "options": state.about["options"],
        "resolved": recorded(state.options),
    }
    (folder / "options.json").write_text(json.dumps(about, indent=1) + "\n")


def read(folder: Path) -> Saved:
    """The parts of a checkpoint that --init_from takes."""
    try:
        about = json.loads((folder / "options.json").read_bytes())
        if about["format"] > FORMAT:
            raise Refusal(f"{folder} has format {about['format']}; this samebits reads up to {FORMAT}. Upgrade it.")
        kind = about["tokenizer"]
        tokenizer = KINDS[kind]((folder / TOKENIZER_FILES[kind]).read_bytes() if kind in TOKENIZER_FILES else b"")
        return about | {"tokenizer": tokenizer.state_dict(), "model": load_file(folder / "model.safetensors")}
    except (OSError, KeyError, json.JSONDecodeError, SafetensorError) as error:
        raise Refusal(f"{folder} is not a whole export ({error}). Export the run again.") from None


def load_export(folder: str | Path, device: str = "cpu") -> tuple[Any, Tokenizer]:
    """The model, ready to evaluate, and its tokenizer."""
    saved = read(Path(folder))
    tokenizer = from_state(saved["tokenizer"])
    model = build_model(Namespace(**{**defaults(), **saved["resolved"]}), torch.device(device), tokenizer)
    load_weights(model, saved["model"], complete=True)
    return model.eval(), tokenizer

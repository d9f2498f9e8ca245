"""A model without its run: model.safetensors, options.json and the tokenizer's own file."""

import json
import os
from argparse import Namespace
from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError

from ..build import build_model, read_export, tokenizer_from_state
from ..config.flags import ONE_LAUNCH, Rule, names, ruled_by
from ..config.inheritance import saved_options
from ..config.options import Options, recorded
from ..errors import Refusal
from ..model.interface import LanguageModel
from ..model.weights import load_weights
from ..text.tokenizers import Tokenizer
from . import ema
from .checkpoint import FORMAT, Saved, in_present_format, load, snapshot

if TYPE_CHECKING:
    from train import State

TOKENIZER_FILES = {
    "word": "vocab.txt",
    "sentencepiece": "tokenizer.model",
    "huggingface": "tokenizer.json",
    "ids": "vocab_size.txt",
}
EXTRA_STATE = "extra_state.pt"  # what get_extra_state() gives, if that is no tensor and so not for safetensors

# An export has the options that build the model, score with it and sample from it, and none of the data or the run.
_OF_MODEL = {*ruled_by(Rule.MODEL | Rule.SHAPE), *names("Model", "Initialisation")} - {*names("Fine-tuning", "Chats")}
_OF_USE = {*names("Sampling and scoring"), "eval_tgt_len", "eval_mem_len", "eval_rows", "portable", "portable_version"}
_EXPORTED = sorted((_OF_MODEL | _OF_USE) - {*ONE_LAUNCH})


def is_export(path: Path) -> bool:
    return (path / "options.json").exists()


def write(state: "State", folder: Path, data: Options | None = None) -> None:
    with ema.applied(state):
        state.model.export(folder, state.about.tokenizer)
    if state.model.base_digest:  # a fine-tuned model is exported in transformers' format, which is complete
        return
    if extra := {name: value for name, value in state.model.state_dict().items() if not torch.is_tensor(value)}:
        with open(folder / EXTRA_STATE, "wb") as file:
            torch.save(snapshot(extra), file)
    kind = state.about.tokenizer.kind
    if kind in TOKENIZER_FILES and not (folder / TOKENIZER_FILES[kind]).exists():
        (folder / TOKENIZER_FILES[kind]).write_bytes(state.about.tokenizer.data)
    given, resolved = _exported(state.about.given), _exported(recorded(state.about.options))
    if os.path.isabs(resolved["tokenizer"]):
        given["tokenizer"], resolved["tokenizer"] = None, TOKENIZER_FILES.get(kind, kind)
    about = {"format": FORMAT, "tokenizer": kind, "options": given, "resolved": resolved}
    if data and not state.about.options.mix:  # whose splits are named after its sources
        # Only hashes. With them, --eval knows the run's own text, and scores the part of it that was held out.
        files = enumerate(data["files"].items())
        about["data"] = data | {"files": {f"{name.partition(':')[0]}: {i}": sha256 for i, (name, sha256) in files}}
    (folder / "options.json").write_text(json.dumps(about, indent=1) + "\n")


def _exported(options: Options) -> Options:
    without_folder = os.path.basename(options["model"])  # a model's file is named again anyway
    return {name: options[name] for name in _EXPORTED} | {"model": without_folder}


def read_weights(folder: Path, o: Namespace) -> Saved:
    return read_export(folder, o) | (load(folder / EXTRA_STATE) if (folder / EXTRA_STATE).exists() else {})


def read(folder: Path) -> Saved:
    """The parts of a checkpoint that --init_from takes."""
    try:
        about = json.loads((folder / "options.json").read_bytes())
        if about["format"] > FORMAT:
            raise Refusal(f"{folder} has format {about['format']}; this samebits reads up to {FORMAT}. Upgrade it.")
        about = in_present_format(about) | {"names_no_data": "data" not in about["options"]}
        kind = about["tokenizer"]
        data = (folder / TOKENIZER_FILES[kind]).read_bytes() if kind in TOKENIZER_FILES else b""
        tokenizer = tokenizer_from_state({"kind": kind, "data": data.decode("latin-1")})
        weights = read_weights(folder, Namespace(**about["resolved"]))
        return about | {"tokenizer": tokenizer.state_dict(), "model": weights}
    except (OSError, KeyError, json.JSONDecodeError, SafetensorError, RuntimeError, UnpicklingError) as error:
        raise Refusal(f"{folder} is not a whole export ({error}). Export the run again.") from None


def load_export(folder: str | Path, device: str = "cpu", model: Any = None) -> tuple[LanguageModel, Tokenizer]:
    """The model, ready to evaluate, and its tokenizer. A model of the user's own must be named again."""
    saved = read(Path(folder))
    tokenizer = tokenizer_from_state(saved["tokenizer"])
    built = build_model(saved_options(saved, folder, model=model), torch.device(device), tokenizer)
    load_weights(built, saved["model"], complete=True)
    return built.eval(), tokenizer

"""--init_from=ADAPTER: reading a folder with a LoRA adapter that peft or --export has saved."""

import json
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from torch import Tensor, nn

from .. import hub, ownership
from ..config.flags import FLAGS
from ..config.options import defaults, recorded
from ..errors import Refusal
from . import template
from .adapters import MERGE_IT, aliases
from .template import BaseTokenizer

# Settings under which the update is not (alpha / r) B A on the base as it is stored.
_VARIANTS = "use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config"
_LAYOUTS = "rank_pattern", "alpha_pattern", "layer_replication", "target_parameters", "trainable_token_indices"
# Settings with the values that plain LoRA may have. PiSSA and other initialisations change the base's weights.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": (None, "none"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
# Options that say how the model is used, and that peft has no place for. Our exports keep them beside its files.
_SETTINGS_FILE = "samebits.json"
_SETTINGS = "model_config", "chat_template", "eot_tokens", "parse_special_tokens"


def read(folder: Path) -> dict[str, Any]:
    """The adapter in the form of a checkpoint: options, weights and, if it has one of its own, the tokenizer."""
    if (folder.parent / "state.pt").exists():
        raise Refusal(f"{folder} fits only the base as ReLoRA had merged it by then. Give --init_from={folder.parent}.")
    with hub.refusing(f"{folder} is not a whole adapter", "Save or download it again"):
        config = json.loads((folder / "adapter_config.json").read_bytes())
        _check_is_plain(config, folder)
        weights = _read_weights(folder)
        given = _options(config, list(weights))
        if (folder / _SETTINGS_FILE).exists():
            settings = json.loads((folder / _SETTINGS_FILE).read_bytes())
            given |= {name: FLAGS[name].kind(settings[name]) for name in _SETTINGS if name in settings}
        options = recorded(Namespace(**defaults() | given))
    saved = {"options": options, "resolved": options, "model": weights, "tokenizer": _read_tokenizer(folder)}
    return saved | {"is_adapter": True, "names_no_data": True}


def _check_is_plain(config: dict[str, Any], folder: Path) -> None:
    unusual = [name for name in (*_VARIANTS, *_LAYOUTS) if config.get(name)]
    unusual += [name for name, values in _PLAIN.items() if config.get(name) not in values]
    if unusual:
        raise Refusal(f"{folder} is no plain LoRA adapter: it has {unusual[0]}={config.get(unusual[0])}. {MERGE_IT}.")


def _read_weights(folder: Path) -> dict[str, Tensor]:
    safe, pickled = folder / "adapter_model.safetensors", folder / "adapter_model.bin"
    is_pickled = pickled.exists() and not safe.exists()
    with open(pickled if is_pickled else safe, "rb") as file:  # the libraries take only names in UTF-8
        stored = torch.load(file, map_location="cpu", weights_only=True) if is_pickled else load(file.read())
    # Leave out the layers whose B is still zero, such as those of a vision tower after training on text.
    has_learnt = {_layer_of(name): bool(B.any()) for name, B in stored.items() if ".lora_B." in name}
    if any(has_learnt.values()):
        stored = {name: x for name, x in stored.items() if has_learnt.get(_layer_of(name), True)}
    return {name.removeprefix("base_model.model."): x for name, x in stored.items()}


def _layer_of(name: str) -> str:
    return name.partition(".lora_")[0]


def write_settings(folder: Path, o: Namespace, tokenizer: BaseTokenizer) -> None:
    settings = {name: getattr(o, name) for name in _SETTINGS}
    settings["chat_template"] = "tokenizer_default" if tokenizer.about["chats"] else None  # as exported
    given = {name: value for name, value in settings.items() if value}
    (folder / _SETTINGS_FILE).write_text(json.dumps(given) + "\n")


def _options(config: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """adapter_config.json as our options. The layers come from the weights' names: peft has many ways to pick them."""
    adapted = {_layer_of(name) for name in names if ".lora_" in name}
    whole = {name.rpartition(".")[0] for name in names if ".lora_" not in name}
    short = {name.rpartition(".")[2] for name in adapted}
    asked = config["target_modules"]
    is_in_every_layer = config.get("layers_to_transform") is None and not config.get("exclude_modules")
    is_by_short_names = isinstance(asked, list) and short <= set(asked) and is_in_every_layer
    # rsLoRA scales the update by alpha / sqrt(r), which is plain LoRA with a larger alpha.
    alpha_factor = math.sqrt(config["r"]) if config.get("use_rslora") else 1.0
    return {
        "base_model": config.get("base_model_name_or_path") or hub.UNNAMED,
        "model_revision": config.get("revision"),
        "adapter": "lora",
        "lora_r": int(config["r"]),
        "lora_alpha": config["lora_alpha"] * alpha_factor,
        "lora_target_modules": sorted(short if is_by_short_names else adapted),
        "lora_modules_to_save": sorted(whole) or None,
    }


def _read_tokenizer(folder: Path) -> dict[str, Any] | None:
    """The tokenizer in the adapter's folder or, for one of our exports, in the folder above."""
    places = [folder, folder.parent] if ownership.is_marked(folder.parent) else [folder]
    for place in places:
        if (place / "tokenizer_config.json").exists():
            own = template.load(Namespace(base_model=place, trust_remote_code=False), place)
            about = template.summarise(own) | {"chats": False, "added": [], "stops": template.stops_of(place)}
            return BaseTokenizer(json.dumps(about).encode()).state_dict()
    return None


def renamed_for(weights: dict[str, Tensor], net: nn.Module, trained: list[str]) -> dict[str, Tensor]:
    """An adapter's weights, under the names of the model's trained tensors."""
    ours = {alias: name for name in trained for alias in aliases(name)}
    weights = {ours.get(name, name): tensor for name, tensor in weights.items()}

    # peft saves a tied tensor under each of its names, and may have trained them apart. Keep the first name.
    first_names: dict[Tensor, str] = {}
    for name, p in net.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(p, name)
        is_in_adapter = first in weights or name in weights
        if first == name or not is_in_adapter:
            continue
        both = [weights.pop(key, p.detach()).float().cpu() for key in (first, name)]
        if not torch.equal(*both):
            raise Refusal(f"the adapter has trained {first} and {name} apart, which the base ties. {MERGE_IT}.")
        weights[first] = both[0]

    if unknown := weights.keys() - trained:
        raise Refusal(f"the adapter has {min(unknown)}, which cannot be trained on this base. {MERGE_IT}.")
    return weights

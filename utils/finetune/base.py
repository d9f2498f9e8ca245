"""The pretrained model on the disk: loading it with --model_config, and knowing that it is still the same one."""

import hashlib
import json
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from .. import hub
from ..errors import Refusal
from ..text.cache import cache_folder
from ..text.survey import hashed

_ROPE_FIELDS = "rope_parameters", "rope_theta", "rope_scaling"


def digest(folder: Path, o: Namespace) -> str:
    files = hashed([folder / "config.json", *hub.weight_files(folder)], cache_folder(o.cache_dir))
    return hashlib.sha256("".join(file.sha256 for file in files.values()).encode()).hexdigest()


def load(folder: Path, o: Namespace) -> Any:
    """On the CPU, in the dtype that it is stored in. New tokens get the mean of the other embeddings."""
    net = load_as(folder, o, "auto", o.model_config)
    # Loading in 16 bits rounds a buffer that is computed and not stored, such as Gemma's embedding scale.
    stored = set(net.state_dict())
    computed = {buffer.dtype for name, buffer in net.named_buffers() if name not in stored}
    if computed & {torch.float16, torch.bfloat16} and not (o.fp16 or o.bf16):
        del net
        net = load_as(folder, o, torch.float32, o.model_config)
    known = len(net.get_input_embeddings().weight)
    if o.vocab_size > known:
        net.resize_token_embeddings(o.vocab_size, mean_resizing=False)
        for table in (net.get_input_embeddings().weight.data, net.get_output_embeddings().weight.data):
            table[known:] = table[:known].mean(0)
    return net


def load_as(folder: Path, o: Namespace, dtype: str | torch.dtype, fields: dict[str, Any] | None = None) -> Any:
    transformers = hub.import_transformers()
    stored = hub.load("AutoConfig", folder, o)
    if getattr(stored, "quantization_config", None):
        raise Refusal(f"{o.base_model} is stored quantised. Name the original, and add --load_in_4bit.")
    is_causal = type(stored) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    sees_images = type(stored) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not stored.is_encoder_decoder
    loader = "AutoModelForImageTextToText" if sees_images and not is_causal else "AutoModelForCausalLM"
    config = _changed_config(stored, folder, fields) if fields else None
    net, report = hub.load(loader, folder, o, dtype=dtype, config=config, output_loading_info=True)
    if report["missing_keys"] or net.get_output_embeddings() is None:
        missing = min(report["missing_keys"], default="an output layer")
        raise Refusal(f"{o.base_model} has no weights for {missing}. Name a whole causal language model.")
    return net


def _changed_config(stored: Any, folder: Path, fields: dict[str, Any]) -> Any:
    known = {*stored.to_dict(), *stored.get_text_config().to_dict()}
    if "rope_parameters" in known:
        known.update(_ROPE_FIELDS)
    if unknown := fields.keys() - known:
        raise Refusal(f"--model_config: the base has no {min(unknown)}. Choose from: {', '.join(sorted(known))}.")
    with hub.refusing("--model_config does not fit the base", "Change it"):
        return type(stored).from_dict(change(json.loads((folder / "config.json").read_bytes()), fields))


def change(config: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Set fields of a config.json, in place. A multimodal model has those of its language model in text_config."""
    text = config.get("text_config") or config
    for name, value in fields.items():
        if name in _ROPE_FIELDS and text.get("rope_parameters"):
            text["rope_parameters"] = _changed_rope(text["rope_parameters"], name, value)
            continue
        parts_with_it = [part for part in (config, text) if name in part]
        for part in parts_with_it or [text]:
            part[name] = value
    return config


def _changed_rope(rope: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """Newer configs keep the frequencies and their scaling in one field. Changing one must not reset the other."""
    if any(isinstance(part, dict) for part in rope.values()):
        if name != "rope_parameters":
            raise Refusal("--model_config: the base has a RoPE for each kind of layer, so give rope_parameters.")
        return rope | value
    if name == "rope_theta":
        return rope | {name: value}
    frequencies = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return frequencies | (value or {"rope_type": "default"})


def context_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def fit_context(o: Namespace, eval_too: bool) -> None:
    """Lower the default sequence length to the model's context, if that is shorter."""
    context = (o.model_config or {}).get("max_position_embeddings")
    with suppress(Refusal):  # loading the model says what is wrong, and --prepare needs none
        context = context or context_of(hub.load("AutoConfig", hub.download(o)[0], o))
    if isinstance(context, int) and 0 < context < o.tgt_len:
        o.tgt_len = context
        if eval_too:
            o.eval_tgt_len = context

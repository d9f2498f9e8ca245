"""The pretrained model on the disk: loading it, and knowing that it is still the same one."""

import hashlib
import json
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import hub
from ..errors import Refusal
from ..text.cache import cache_folder
from ..text.sources import Source
from ..text.survey import hashes_of
from . import merged

Tensors = dict[str, Tensor]

_ROPE_FIELDS = "rope_parameters", "rope_theta", "rope_scaling"


class Base:
    def __init__(self, o: Namespace) -> None:
        self.options = o
        self.folder, _ = hub.download(o)
        paths = [self.folder / "config.json", *hub.weight_files(self.folder)]
        files = [Source(path, path.name, True) for path in paths]
        hashes = hashes_of(files, cache_folder(o.cache_dir))
        self.digest = hashlib.sha256("".join(hashes).encode()).hexdigest()

    def check(self, digest: str | None) -> None:
        if digest != self.digest:
            raise Refusal(
                f"{self.options.base_model} is not the base that the checkpoint was trained on: its weights or "
                "config.json differ. Give the original as --base_model."
            )

    def load(self) -> Any:
        """On the CPU, in the dtype that it is stored in. New tokens get the mean of the other embeddings."""
        o = self.options
        net = load_folder(self.folder, o, "auto", self._config_with_changes())
        if not (o.fp16 or o.bf16) and _has_rounded_constants(net):
            del net
            net = load_folder(self.folder, o, torch.float32, self._config_with_changes())
        known = len(net.get_input_embeddings().weight)
        if o.vocab_size > known:
            net.resize_token_embeddings(o.vocab_size, mean_resizing=False)
            for table in (net.get_input_embeddings().weight.data, net.get_output_embeddings().weight.data):
                table[known:] = table[:known].mean(0)
        return net

    def _config_with_changes(self) -> Any:
        """The base's config with --model_config applied, or None without that flag."""
        o = self.options
        if not o.model_config:
            return None
        config = hub.read_config(self.folder, o)
        known = {*config.to_dict(), *config.get_text_config().to_dict()}
        if "rope_parameters" in known:
            known.update(_ROPE_FIELDS)
        if unknown := o.model_config.keys() - known:
            raise Refusal(f"--model_config: the base has no {min(unknown)}. Choose from: {', '.join(sorted(known))}.")
        try:
            stored = json.loads((self.folder / "config.json").read_bytes())
            return type(config).from_dict(_change(stored, o.model_config))
        except Exception as error:  # each config class raises its own kinds
            raise Refusal(f"--model_config does not fit the base: {hub.first_line(error)} Change it.") from None

    def write_with(self, changed: Tensors, added: Tensors, folder: Path, stops: tuple[int, ...]) -> None:
        """Write the base for transformers, with `changed` in place of its tensors, and `added` added to them."""
        net = self.load()
        for name, tensor in changed.items():
            net.get_parameter(name).data = tensor.detach().cpu().contiguous()
        for name, tensor in added.items():
            net.get_parameter(name).data = net.get_parameter(name).data + tensor
        merged.copy_files(self.folder, folder, self.options)
        merged.write_weights(net, self.folder, folder)
        merged.add_stops(net, folder, stops)

        fields = dict(self.options.model_config or {})
        size = net.config.get_text_config().vocab_size
        if size != hub.read_config(self.folder, self.options).get_text_config().vocab_size:
            fields["vocab_size"] = size
        config_file = folder / "config.json"
        merged.edit_json(config_file, lambda config: merged.set_dtype(_change(config, fields), torch.float32))


def context_of(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def fit_context(o: Namespace, eval_too: bool) -> None:
    """Lower the default sequence length to the model's context, if that is shorter."""
    with suppress(Refusal):  # loading the model says what is wrong
        context = (o.model_config or {}).get("max_position_embeddings")
        context = context or context_of(hub.read_config(hub.download(o)[0], o))
        if isinstance(context, int) and 0 < context < o.tgt_len:
            o.tgt_len = context
            if eval_too:
                o.eval_tgt_len = context


def _change(config: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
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
            raise ValueError(f"it has a RoPE for each kind of layer, so give rope_parameters, now {json.dumps(rope)}.")
        return rope | value
    if name == "rope_theta":
        return rope | {name: value}
    frequencies = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return frequencies | (value or {"rope_type": "default"})


def _has_rounded_constants(net: Any) -> bool:
    """Whether loading in 16 bits has rounded a buffer that is computed and not stored, as Gemma's embedding scale."""
    stored = net.state_dict()
    halves = torch.float16, torch.bfloat16
    return any(buffer.dtype in halves for name, buffer in net.named_buffers() if name not in stored)


def load_folder(folder: Path, o: Namespace, dtype: str | torch.dtype, config: Any = None) -> Any:
    transformers = hub.import_transformers()
    stored = hub.read_config(folder, o)
    if getattr(stored, "quantization_config", None):
        raise Refusal(f"{o.base_model} is stored quantised. Name the original, and add --load_in_4bit.")
    is_causal = type(stored) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    sees_images = type(stored) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    loader = transformers.AutoModelForCausalLM
    if sees_images and not (is_causal or stored.is_encoder_decoder):
        loader = transformers.AutoModelForImageTextToText
    settings = {"dtype": dtype, "trust_remote_code": o.trust_remote_code}
    if config:
        settings["config"] = config
    try:
        net, report = loader.from_pretrained(folder, output_loading_info=True, **settings)
    except Exception as error:  # transformers, safetensors and the model's own code each raise their own kinds
        raise hub.unreadable(o, error) from None
    if missing := sorted(report["missing_keys"]):
        raise Refusal(f"{o.base_model} has no weights for {missing[0]}. Name a whole causal language model.")
    return net

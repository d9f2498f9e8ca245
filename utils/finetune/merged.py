"""Exporting a fine-tuned model for transformers: the files that it loads of the base, with our changes."""

import json
import os
import re
import shutil
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from .. import hub
from ..errors import Refusal
from ..files import read_json
from . import base, template
from .template import BaseTokenizer

# What transformers reads under a fixed name. Any other file is exported only if the tokenizer or an auto_map names it.
_CONFIGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
_TOKENS = "tokenizer.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"
_VOCABULARIES = "tokenizer.model", "tokenizer.model.v[0-9]", "tiktoken.model", "tekken.json"
_LICENCES = "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"  # which must go with a model that is passed on
_MORE_TEMPLATES = "additional_chat_templates"


def write(net: Any, tokenizer: BaseTokenizer, source: Path, folder: Path, o: Namespace) -> None:
    """`net` is the base in `source`, with our changes. That folder may hold anything else too, which stays there."""
    folder.mkdir(parents=True, exist_ok=True)
    theirs = template.load(o, source)
    names = *_CONFIGS, *_TOKENS, *_VOCABULARIES, *_LICENCES, *theirs.vocab_files_names.values(), *_remote_code(source)
    files = [file for file in source.iterdir() if file.is_file() and any(map(file.match, names))]
    for file in (*files, *source.glob(f"{_MORE_TEMPLATES}/*.jinja")):
        copy = folder / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(file, copy)
    for name in _CONFIGS:
        edit_json(folder / name, _drop_loading_arguments)
    _write_weights(net, source, folder)
    _update_tokenizer(tokenizer.about, template.summarise(theirs), folder)

    stops = [*tokenizer.stops, *tokenizer.about.get("stops", ())]
    if "eos_token" in (o.special_tokens or {}):  # a new EOS has ended each document in training
        stops.append(tokenizer.separator)
    own = template.stops_of(folder)
    if new := [token for token in dict.fromkeys(stops) if token not in own]:
        path = folder / "generation_config.json"  # edited as JSON, since transformers will not save all that it loads
        if not path.exists():
            path.write_text(net.generation_config.to_json_string())
        edit_json(path, lambda config: config.update(eos_token_id=own + new))

    fields = dict(o.model_config or {})
    size = net.config.get_text_config().vocab_size
    if size != hub.load("AutoConfig", source, o).get_text_config().vocab_size:
        fields["vocab_size"] = size
    edit_json(folder / "config.json", lambda config: set_dtype(base.change(config, fields), torch.float32))


def edit_json(path: Path, change: Callable[[dict[str, Any]], object]) -> None:
    """Apply `change` to a JSON file, if it exists. The file is rewritten only if its content changes."""
    if path.exists():
        content = json.loads(path.read_bytes())
        change(content)
        if content != json.loads(path.read_bytes()):
            _write_json(path, content)


def _write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", "utf-8")


def _remote_code(source: Path) -> list[str]:
    """The names of the modules in each auto_map, and of those that they import from beside them."""
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = str([read_json(source / name).get("auto_map") for name in _CONFIGS])  # "module.Class", or lists of those
    modules = [f"{module}.py" for module in re.findall(r"'([\w-]+)\.\w+'", classes)]
    for module in tuple(modules):
        with suppress(FileNotFoundError):  # the model has loaded without it
            modules += [Path(file).name for file in get_relative_import_files(source / module)]
    return modules


def _drop_loading_arguments(config: dict[str, Any]) -> None:
    """Some versions of transformers have saved where they loaded a model from, and with which access token."""
    for name, value in list(config.items()):
        if isinstance(value, dict) and name.endswith("_config"):
            _drop_loading_arguments(value)
        elif isinstance(value, str):
            is_place = name.endswith(("name_or_path", "_file", "cache_dir")) and os.path.isabs(value)
            if is_place or name in ("token", "use_auth_token"):
                del config[name]


def _write_weights(net: Any, source: Path, folder: Path) -> None:
    """The base's shards, under the same names. A tensor that was not loaded, or has not changed, keeps its bytes."""
    from transformers.core_model_loading import revert_weight_conversion

    ours = revert_weight_conversion(net, net.state_dict())  # loading has renamed or fused some tensors
    unwritten = {tensor.data_ptr(): name for name, tensor in ours.items()}  # tied tensors count as one
    prefix = f"{net.base_model_prefix}."  # which transformers adds or drops as it needs
    weight_map: dict[str, str] = {}
    size = 0
    for shard in _shards(source):
        if shard.suffix == ".safetensors":
            tensors = load_file(shard)
        else:  # copies, because safetensors refuses tied weights
            pickled = torch.load(shard, map_location="cpu", weights_only=True)
            tensors = {key: x.clone(memory_format=torch.contiguous_format) for key, x in pickled.items()}
        for key, stored in tensors.items():
            name = next((name for name in (key, prefix + key, key.removeprefix(prefix)) if name in ours), None)
            if name is None:
                continue
            unwritten.pop(ours[name].data_ptr(), None)
            if not torch.equal(ours[name], stored.to(ours[name].dtype)):
                tensors[key] = ours[name].clone(memory_format=torch.contiguous_format)
        file = Path(shard.name.removeprefix("pytorch_")).with_suffix(".safetensors").name
        save_file(tensors, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if unwritten:
        remedy = "Load the base and save it again with transformers, and give that as --base_model"
        raise Refusal(f"the files of {source} have no place for {min(unwritten.values())}. {remedy}.")
    if not (folder / "model.safetensors").exists():
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        _write_json(folder / "model.safetensors.index.json", index)


def _shards(source: Path) -> list[Path]:
    """The weight files that transformers reads. A folder may hold others too."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (source / name).exists():
            return [source / name]
        if index := read_json(source / f"{name}.index.json"):
            return [source / file for file in sorted(set(index["weight_map"].values()))]
    return hub.weight_files(source)


def set_dtype(config: dict[str, Any], dtype: torch.dtype) -> None:
    """Set the dtype that transformers loads the model in. Each part of a multimodal model may name its own."""
    name = str(dtype).removeprefix("torch.")
    config.setdefault("torch_dtype" if "torch_dtype" in config else "dtype", name)
    sub_configs = [value for value in config.values() if isinstance(value, dict)]
    for part in (config, *sub_configs):
        part.update({key: name for key in ("dtype", "torch_dtype") if key in part})


def _update_tokenizer(ours: dict[str, Any], theirs: dict[str, Any], folder: Path) -> None:
    """In the copies of the base's tokenizer files, change only what the run has changed."""
    settings = folder / "tokenizer_config.json"
    if not settings.exists():
        _write_json(settings, {})

    if any(ours["tokenizer"][key] != theirs["tokenizer"][key] for key in ("added_tokens", "model")):
        _write_json(folder / "tokenizer.json", ours["tokenizer"])
        added = ours["tokenizer"]["added_tokens"]
        by_id = {str(token["id"]): {key: value for key, value in token.items() if key != "id"} for token in added}
        by_name = {token["content"]: token["id"] for token in added}
        edit_json(settings, lambda config: config.get("added_tokens_decoder", {}).update(by_id))
        edit_json(folder / "added_tokens.json", lambda ids: ids.update(by_name))

    roles = {role: token for role, token in ours["special"].items() if theirs["special"].get(role) != token}
    for file in (settings, folder / "special_tokens_map.json"):
        edit_json(file, lambda config: config.update(roles))

    if ours["template"] and ours["template"] != theirs["template"]:
        (folder / "chat_template.jinja").write_text(ours["template"], "utf-8")
        shutil.rmtree(folder / _MORE_TEMPLATES, ignore_errors=True)
        (folder / "chat_template.json").unlink(missing_ok=True)  # a processor's, which the Jinja file replaces
        edit_json(settings, lambda config: config.pop("chat_template", None))

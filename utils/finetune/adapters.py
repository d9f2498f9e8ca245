"""LoRA (Hu et al. 2021), by peft: a frozen weight W acts as W + (alpha / r) B A."""

import math
import os
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from .. import hub
from ..config.kinds import is_regex
from ..errors import Refusal, log, require
from ..memory import capacity
from ..text.sources import listed
from .architecture import towers

MERGE_IT = "Merge it with peft's merge_and_unload(), save that, and give it as --base_model"

_MAMBAS = "mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"
_ALIKE = 0.05  # two rows of an output layer count as equal within this fraction of the rows' mean norm
_BLOCK = 256  # 8-bit AdamW has a scale for each block of this many codes


def inject(net: Any, o: Namespace, adapted: dict[str, Any], targets: list[str], has_new_tokens: bool) -> Any:
    """Add the adapter to the layers that choose_layers() gave, and freeze the rest. Returns its LoraConfig."""
    with suppress(Refusal):  # or peft would import it, and that may download a kernel
        hub.import_bitsandbytes("functional", "--adapter")
    peft = require("peft", "hf", "--adapter")
    n_parameters = o.lora_r * sum(sum(layer.weight.shape) for layer in adapted.values())
    if 4 * n_parameters > capacity(torch.device("cpu")):  # they are initialised on the CPU
        raise Refusal(f"the adapter has {n_parameters:,} parameters, and cannot fit in memory. Lower --lora_r.")

    others = {name: m for name, m in net.named_modules() if hasattr(m, "weight") and name not in adapted}
    whole = list(matching(others, o.lora_modules_to_save or [], "lora_modules_to_save").values())
    if has_new_tokens:
        log.info("the tokenizer has new tokens, so the embedding and the output layer are trained whole")
        whole += [net.get_input_embeddings(), net.get_output_embeddings()]
    weights = {id(module.weight) for module in whole}
    saved_whole = [name for name, module in others.items() if id(module.weight) in weights]  # with those tied to them

    config = peft.LoraConfig(
        r=o.lora_r,
        lora_alpha=o.lora_alpha,
        lora_dropout=o.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=is_transposed(next(iter(adapted.values()))),
        task_type="CAUSAL_LM",
    )
    with hub.refusing("the adapter does not fit", "Change --lora_target_modules"):
        peft.inject_adapter_in_model(config, net)
    for layer in layers(net).values():
        layer.lora_A.float()
        layer.lora_B.float()
        redraw(layer)
    for name in saved_whole:
        others[name].requires_grad_()

    # These only go into adapter_config.json. Given modules_to_save earlier, peft would train copies of those modules.
    config.modules_to_save = saved_whole or None
    config.target_modules = targets
    if not os.path.isdir(o.base_model):  # an adapter is passed on, and a folder's path is the user's own
        config.base_model_name_or_path = o.base_model
        config.revision = o.model_revision
    return config


def layers(net: Any) -> dict[str, Any]:
    return {name: module for name, module in net.named_modules() if hasattr(module, "lora_A")}


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A [r, in] and B [out, r]."""
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


@torch.no_grad()
def redraw(layer: Any) -> None:
    """peft's initialisation, but drawn on the CPU, so that a seed gives the same adapter on every device."""
    A, B = factors(layer)
    A.copy_(nn.init.kaiming_uniform_(torch.empty(A.shape), a=math.sqrt(5)))
    B.zero_()


@torch.no_grad()
def update(layer: Any) -> Tensor:
    """(alpha / r) B A, laid out as the weight is. peft's own would be on the device, where --tf32 rounds it."""
    A, B = factors(layer)
    product = layer.scaling["default"] * (B.cpu() @ A.cpu())
    return product.T if layer.fan_in_fan_out else product


def prune_moments(state: dict[str, Any], shape: torch.Size, ratio: float) -> None:
    """ReLoRA: zero the smallest of one parameter's moments, so that a new adapter does not just follow the old one."""
    n = int(round(ratio * shape.numel(), 6))  # rounded first, since 0.29 * 100 is 28.999...
    for name, moment in state.items():
        if not (isinstance(moment, Tensor) and moment.shape == shape):
            continue
        values, zero = moment.view(-1), 0
        if moment.dtype == torch.uint8:  # 8-bit AdamW's state1 and state2 index a table, where index 0 is not zero
            table, scales = state[f"qmap{name[-1]}"], state[f"absmax{name[-1]}"]
            values = table[values.long()] * scales.repeat_interleave(_BLOCK)[: len(values)]
            zero = int(table.abs().argmin())
        moment.view(-1)[values.abs().argsort(stable=True)[:n]] = zero


def plain_name(name: str) -> str:
    """A parameter's name without the .base_layer and .default that peft adds.

    Fused experts have one adapter inside another. The inner one keeps .base_layer, or both would have one name.
    """
    return re.sub(r"\.base_layer(?!\.lora_)", "", name).replace(".default.", ".")


def write(net: Any, config: Any, folder: Path) -> None:
    """Save the adapter for PeftModel.from_pretrained."""
    config.save_pretrained(folder)
    tensors = {
        f"base_model.model.{plain_name(name)}": p.detach().to("cpu", copy=True)
        for name, p in net.named_parameters(remove_duplicate=False)
        if p.requires_grad
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})


# Which layers get an adapter


def is_transposed(module: Any) -> bool:
    """GPT-2's linear layers keep their weights as [in, out]."""
    return type(module).__name__ == "Conv1D"


def is_linear(module: Any) -> bool:
    """Not so for a router that derives from nn.Linear, and also returns the experts that it chose."""
    is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_plain or is_transposed(module)


def aliases(name: str) -> tuple[str, ...]:
    """A layer's name, and those that it may have in a vision-language model of which only the text part is loaded."""
    return name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)


def matching(modules: dict[str, Any], names: list[str], flag: str, remedy: str = "") -> dict[str, Any]:
    """The modules that a flag asks for. Each of its names must match at least one."""
    found: dict[str, Any] = {}
    for wanted in names:
        matches = {name: module for name, module in modules.items() if _is_match(name, wanted)}
        if not matches:
            known = ", ".join(short_names(modules))
            raise Refusal(f"--{flag}: the model has no such layer as {wanted}. Choose from: {known}.{remedy}")
        found |= matches
    return found


def _is_match(name: str, wanted: str) -> bool:
    if is_regex(wanted):
        return any(re.fullmatch(wanted, alias) for alias in aliases(name))
    return f".{name}".endswith(f".{wanted}") or wanted in aliases(name)


def short_names(modules: dict[str, Any]) -> list[str]:
    """Such as q_proj, each once."""
    return list(dict.fromkeys(name.rpartition(".")[2] for name in modules))


def choose_layers(net: Any, o: Namespace) -> tuple[dict[str, Any], list[str]]:
    """The linear layers to adapt, by name, and the target_modules that make peft adapt just those."""
    left_out = {net.get_output_embeddings(), *towers(net)}
    linear = {name: m for name, m in net.named_modules() if is_linear(m) and m not in left_out}
    # Mamba's blocks read the weights of these layers without calling them, and so would bypass an adapter.
    bypassed = {"dt_proj", "out_proj"} if net.config.model_type in _MAMBAS else {"dt_proj"}
    targets = o.lora_target_modules or sorted(set(short_names(linear)) - bypassed)
    remedy = f" If it is an adapter that names this layer: {MERGE_IT}." if o.init_from else ""
    chosen = matching(linear, targets, "lora_target_modules", remedy)

    # Given short names, peft also adapts vision towers and fused experts. Full names prevent that.
    endings = tuple(f".{target}" for target in targets)
    matched_by_peft = {name for name, _ in net.named_modules() if f".{name}".endswith(endings)}
    has_fused_experts = any(p.dim() > 2 for p in net.parameters())
    needs_full_names = has_fused_experts or matched_by_peft != chosen.keys()
    return chosen, sorted(chosen) if needs_full_names else targets


def train_end_if_unlearnt(net: Any, end: str, end_id: int, o: Namespace) -> None:
    """Fill in --lora_modules_to_save, unless it is given, so that the model can learn to stop."""
    # Tokens that a base never saw have nearly equal output rows, so no adapter can favour one over the others.
    weight = net.get_output_embeddings().weight
    rows = weight.detach().float()
    norms = rows.norm(dim=1)
    squared_distances = norms**2 - 2 * (rows @ rows[end_id]) + norms[end_id] ** 2
    if (squared_distances <= (_ALIKE * norms.mean()) ** 2).sum() <= 1:  # one is the token itself
        return
    names = [name for name, module in net.named_modules() if getattr(module, "weight", None) is weight]
    if o.lora_modules_to_save is None:
        o.lora_modules_to_save = sorted(names)
    if any(_is_match(name, wanted) for name in names for wanted in o.lora_modules_to_save):
        log.info(f"the base has never learnt {end}, so its output layer is trained whole")
    else:
        log.warning(f"the base has never learnt {end}, and --lora_modules_to_save leaves out {names[-1]}")


def report_untouched(net: Any, tables: set[nn.Parameter], o: Namespace) -> None:
    """Only linear layers are quantised or adapted. Name the other frozen matrices, such as fused experts."""
    is_quantised = o.load_in_4bit or o.load_in_8bit  # and so linear layers have no parameters
    fewest_dims = 3 if o.lora_target_modules and not is_quantised else 2  # that flag leaves layers out on purpose
    names = []
    for name, p in net.named_parameters():
        if p.dim() >= fewest_dims and not (p.requires_grad or p in tables or ".base_layer." in name):
            names.append(re.sub(r".*?\.\d+\.", "", name).removesuffix(".weight"))  # without the layer's number
    if names:
        what = "not quantised and not adapted, and so float32 and" if is_quantised else "not adapted, and so"
        log.info(f"{what} not trained: {listed(list(dict.fromkeys(names)))}")

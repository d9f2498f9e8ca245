"""Which layers of a pretrained model get an adapter."""

import re
from argparse import Namespace
from typing import Any

from torch import nn

from ..config.kinds import is_regex
from ..errors import Refusal

MERGE_IT = "Merge it with peft's merge_and_unload(), save that, and give it as --base_model"

_MAMBAS = "mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h"


def is_transposed(module: Any) -> bool:
    """GPT-2's linear layers keep their weights as [in, out]."""
    return type(module).__name__ == "Conv1D"


def is_linear(module: Any) -> bool:
    """Not a router that derives from nn.Linear, and returns its choices too."""
    is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_plain or is_transposed(module)


def towers(net: Any) -> set[nn.Module]:
    """The modules of a composite model that text never passes through, such as its vision encoder."""
    if net.config.get_text_config() is net.config:
        return set()
    text = {*net.get_decoder().modules(), net.get_output_embeddings()}
    return {module for module in net.modules() if text.isdisjoint(module.modules())}


def spellings(name: str) -> tuple[str, ...]:
    """A job or an adapter may name a layer as the whole of a composite model has it, of which we load only a part."""
    return name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)


def _is_match(name: str, wanted: str) -> bool:
    if is_regex(wanted):
        return any(re.fullmatch(wanted, spelling) for spelling in spellings(name))
    return f".{name}".endswith(f".{wanted}") or wanted in spellings(name)


def matching(modules: dict[str, Any], names: list[str], flag: str, remedy: str = "") -> list[str]:
    found = []
    for wanted in names:
        if not (matches := [name for name in modules if _is_match(name, wanted)]):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in modules))
            raise Refusal(f"--{flag}: the model has no such layer as {wanted}. Choose from: {known}.{remedy}")
        found += matches
    return found


def choose(net: Any, o: Namespace) -> tuple[dict[str, Any], list[str]]:
    """The linear layers to adapt, by name, and the target_modules that make peft adapt them."""
    if getattr(o, "legacy_layers", False):
        return _choose_as_released(net, o)
    left_out = {net.get_output_embeddings(), *towers(net)}
    linear = {name: module for name, module in net.named_modules() if is_linear(module) and module not in left_out}
    # Mamba's blocks read the weights of these layers without calling them, and so would bypass an adapter.
    bypassed = {"dt_proj", "out_proj"} if net.config.model_type in _MAMBAS else {"dt_proj"}
    targets = o.lora_target_modules or sorted(_last_parts(linear) - bypassed)
    remedy = f" If it is an adapter that names this layer: {MERGE_IT}." if getattr(o, "init_from", None) else ""
    chosen = {name: linear[name] for name in matching(linear, targets, "lora_target_modules", remedy)}

    # peft matches names in the whole model, and adds fused experts of its own accord. Whole names keep it to ours.
    matched_by_peft = {name for name, _ in net.named_modules() if f".{name}".endswith(tuple(f".{t}" for t in targets))}
    has_fused_experts = any(p.dim() > 2 for p in net.parameters())
    needs_whole_names = has_fused_experts or matched_by_peft != chosen.keys()
    return chosen, sorted(chosen) if needs_whole_names else targets


def _choose_as_released(net: Any, o: Namespace) -> tuple[dict[str, Any], list[str]]:
    """--legacy_layers: peft gets the names as they are, and takes whatever they match."""
    head = net.get_output_embeddings()
    linear = {name: m for name, m in net.named_modules() if isinstance(m, nn.Linear) or is_transposed(m)}
    linear = {name: module for name, module in linear.items() if module is not head}
    targets = o.lora_target_modules or sorted(_last_parts(linear))
    chosen = {name: linear[name] for name in matching(linear, targets, "lora_target_modules")}
    return chosen, sorted(chosen) if any(map(is_regex, targets)) else targets


def _last_parts(modules: dict[str, Any]) -> set[str]:
    return {name.rpartition(".")[2] for name in modules}

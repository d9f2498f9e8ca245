"""LoRA (Hu et al. 2021), by peft: a frozen weight W acts as W + (alpha / r) B A."""

import logging
import math
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..errors import Refusal, require
from ..hub import first_line, import_bitsandbytes
from ..run import memory
from .layer_choice import choose, is_linear, is_transposed, matching  # noqa: F401 (is_linear is public here)

log = logging.getLogger("samebits")


def inject(net: Any, o: Namespace, has_new_tokens: bool) -> Any:
    """Add the adapter and freeze the rest. Returns peft's description of it."""
    with suppress(Refusal):  # before peft, which imports it if it is installed
        import_bitsandbytes("functional", "--adapter")
    peft, head = require("peft", "hf", "--adapter"), net.get_output_embeddings()
    adapted, targets = choose(net, o)
    n_parameters = o.lora_r * sum(sum(layer.weight.shape) for layer in adapted.values())
    if 4 * n_parameters > memory.capacity(torch.device("cpu")):  # where they are drawn
        raise Refusal(f"the adapter has {n_parameters:,} parameters, and cannot fit in memory. Lower --lora_r.")
    others = {name: m for name, m in net.named_modules() if hasattr(m, "weight") and name not in adapted}
    whole = {id(others[name].weight) for name in matching(others, o.lora_modules_to_save or [], "lora_modules_to_save")}
    if has_new_tokens:
        log.info("the tokenizer has new tokens, so the embedding and the output layer are trained whole")
        whole |= {id(net.get_input_embeddings().weight), id(head.weight)}

    config = peft.LoraConfig(
        r=o.lora_r,
        lora_alpha=o.lora_alpha,
        lora_dropout=o.lora_dropout,
        target_modules=targets,
        fan_in_fan_out=is_transposed(next(iter(adapted.values()))),
        task_type="CAUSAL_LM",
    )
    try:
        peft.inject_adapter_in_model(config, net)
    except ValueError as error:
        raise Refusal(f"the adapter does not fit: {first_line(error)} Change --lora_target_modules.") from None
    for layer in layers(net).values():
        layer.lora_A.float(), layer.lora_B.float()
        redraw(layer)
    config.modules_to_save = [name for name, module in others.items() if id(module.weight) in whole] or None
    for name in config.modules_to_save or ():
        others[name].requires_grad_()
    config.target_modules, config.base_model_name_or_path, config.revision = targets, o.base_model, o.model_revision
    return config


def layers(net: Any) -> dict[str, Any]:
    return {name: module for name, module in net.named_modules() if hasattr(module, "lora_A")}


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A [r, in] and B [out, r]."""
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


@torch.no_grad()
def redraw(layer: Any) -> None:
    """As peft starts them, but drawn on the CPU, so that a seed gives the same adapter on every device."""
    A, B = factors(layer)
    A.copy_(torch.nn.init.kaiming_uniform_(torch.empty(A.shape), a=math.sqrt(5)))
    B.zero_()


@torch.no_grad()
def update(layer: Any) -> Tensor:
    """(alpha / r) B A, laid out as the layer's weight is. On the CPU, where TF32 cannot round it."""
    A, B = factors(layer)
    product = layer.scaling["default"] * (B.cpu() @ A.cpu())
    return product.T if layer.fan_in_fan_out else product


def updates(net: Any) -> dict[str, Tensor]:
    """By the names of the base's parameters."""
    found = {}
    for name, layer in layers(net).items():
        if hasattr(layer, "parameter_name"):  # fused experts, with --legacy_layers
            found[plain_name(f"{name}.{layer.parameter_name}")] = layer.get_delta_weight("default").detach().cpu()
        else:
            found[f"{name}.weight"] = update(layer)
    return found


def plain_name(name: str) -> str:
    """Without the levels that peft adds. Fused experts have one adapter inside another, which must stay apart."""
    return re.sub(r"\.base_layer(?!\.lora_)", "", name).replace(".default.", ".")


def write(net: Any, config: Any, folder: Path) -> None:
    """As PeftModel.from_pretrained reads it."""
    config.save_pretrained(folder)
    trained = ((name, p) for name, p in net.named_parameters(remove_duplicate=False) if p.requires_grad)
    tensors = {f"base_model.model.{plain_name(name)}": p.detach().to("cpu", copy=True) for name, p in trained}
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

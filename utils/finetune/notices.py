"""What a user should know of a pretrained model before it trains."""

import re
from argparse import Namespace
from typing import Any

from torch import Tensor, nn

from ..errors import log
from ..text.sources import listed
from .adapters import plain_name
from .architecture import Architecture


def report(net: Any, found: Architecture, o: Namespace) -> None:
    _report_forward(net, found, o)
    if o.adapter:
        _report_untouched(net, o)


def _report_forward(net: Any, found: Architecture, o: Namespace) -> None:
    if found.extra_loss:
        log.info(f"the model adds a term to its loss, which is optimised, and logged apart as {found.extra_loss}")
    elif not getattr(net.config.get_text_config(), "output_router_logits", True):
        log.info("as in transformers, the routers' loss is off; --model_config='{output_router_logits: true}' adds it")
    if o.sample_packing and (not found.takes_packed_rows or o.tgt_len > found.rescales_above):
        log.info("the model cannot keep packed samples apart, so it reads them one at a time")


def _summary(parameters: dict[str, Tensor]) -> str:
    """Their names without the layer numbers, each once, and their total size."""
    names = [re.sub(r".*?\.\d+\.", "", plain_name(name)).removesuffix(".weight") for name in parameters]
    size = sum(p.numel() for p in parameters.values())
    return f"{listed(list(dict.fromkeys(names)))} ({size:,} parameters)"


def _report_untouched(net: Any, o: Namespace) -> None:
    """Only linear layers are quantised or adapted. Name the other frozen matrices, such as fused experts."""
    tables = [module for module in net.modules() if isinstance(module, nn.Embedding)]
    tables.append(net.get_output_embeddings())
    of_tables = {p for module in tables if module is not None for p in module.parameters()}
    frozen = {name: p for name, p in net.named_parameters() if p.dim() > 1 and not p.requires_grad}
    frozen = {name: p for name, p in frozen.items() if p not in of_tables}
    if (o.load_in_4bit or o.load_in_8bit) and frozen:  # a quantised layer has no parameters
        log.info(f"not quantised, and so kept in float32: {_summary(frozen)}")
    unadapted = {name: p for name, p in frozen.items() if ".base_layer." not in name}
    if o.lora_target_modules:  # which leaves other linear layers out on purpose
        unadapted = {name: p for name, p in unadapted.items() if p.dim() > 2}
    if unadapted:
        log.info(f"not adapted, and so not trained: {_summary(unadapted)}")

"""What a user should know of a pretrained model before it trains."""

import re
import shlex
from argparse import Namespace
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import log
from ..text.sources import listed
from .adapters import plain_name
from .architecture import Architecture
from .template import BaseTokenizer

# Two rows of an output layer count as equal if their distance is below this fraction of the rows' mean norm.
_ALIKE = 0.05


def report(net: Any, found: Architecture, tokenizer: BaseTokenizer, o: Namespace) -> None:
    _report_forward(net, found, o)
    if o.adapter:
        _report_untouched(net, o)
    if o.wd:
        _warn_of_decayed_gains(net, o)
    if tokenizer.about["chats"] and o.datasets:
        _warn_of_untrained_end(net, tokenizer)


def _report_forward(net: Any, found: Architecture, o: Namespace) -> None:
    if not found.has_plain_head:
        log.info("the model changes the logits of its output layer, as by a cap, so its own forward computes them")
    if found.extra_loss:
        log.info(f"the model adds a term to its loss, which is optimised, and logged apart as {found.extra_loss}")
    elif not getattr(net.config.get_text_config(), "output_router_logits", True):
        log.info("as in transformers, the routers' loss is off; --model_config='{output_router_logits: true}' adds it")
    if o.sample_packing and not found.takes_packed_rows:
        log.info("the model cannot keep packed samples apart, so it reads them one at a time")
    elif o.datasets and o.tgt_len > found.rescales_above:
        log.info(
            f"the model rescales all positions of an input with over {found.rescales_above} tokens, "
            "so the chats in a row of that length are read one at a time"
        )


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
        log.warning(f"not quantised, and so kept in float32: {_summary(frozen)}")
    unadapted = {name: p for name, p in frozen.items() if ".base_layer." not in name}
    if o.lora_target_modules:  # which leaves other linear layers out on purpose
        unadapted = {name: p for name, p in unadapted.items() if p.dim() > 2}
    if unadapted:
        log.info(f"not adapted, and so not trained: {_summary(unadapted)}")


def _warn_of_decayed_gains(net: Any, o: Namespace) -> None:
    """Give the --param_groups that would spare the norm gains and biases which no group matches yet."""

    def unmatched(names: list[str], glob: str) -> list[str]:
        return [name for name in names if not fnmatchcase(name, glob)]

    decayed = [name for name, p in net.named_parameters() if p.requires_grad and p.dim() == 1]
    for group in o.param_groups or ():
        decayed = unmatched(decayed, group["match"])
    groups = []
    for glob in ("*norm*", "*.ln_*", "*.bias"):
        rest = unmatched(decayed, glob)
        if rest != decayed:
            groups.append(f'{{match: "{glob}", wd: 0}}')
            decayed = rest
    if groups:
        flag = "add to --param_groups " if o.param_groups else "give --param_groups="
        spare = flag + shlex.quote(f"[{', '.join(groups)}]")
        log.warning(f"--wd also decays norm gains and biases, unlike transformers' Trainer. To spare them, {spare}")


@torch.no_grad()
def _warn_of_untrained_end(net: Any, tokenizer: BaseTokenizer) -> None:
    """Tokens that a base never saw have nearly equal output rows, so no adapter can favour one over the others."""
    head = net.get_output_embeddings()
    if head is None or head.weight.requires_grad:
        return
    norms = head.weight.norm(dim=1)
    end = head.weight[tokenizer.template.end_id]
    squared_distances = norms**2 - 2 * (head.weight @ end) + end @ end
    is_alike = squared_distances <= (_ALIKE * norms.mean()) ** 2
    alike = int(is_alike.sum()) - 1  # without the token itself
    if alike:
        tables = head, net.get_input_embeddings()
        names = ",".join(name.rpartition(".")[2] for name, module in net.named_modules() if module in tables)
        log.warning(
            f"the base has never learnt {tokenizer.template.end}: its row in the output layer equals {alike:,} "
            f"other(s), so the tuned model would not stop. To train the rows too, add --lora_modules_to_save={names}"
        )

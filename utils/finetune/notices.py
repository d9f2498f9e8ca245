"""What a user should know of a pretrained model before it trains."""

import logging
import re
import shlex
from argparse import Namespace
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from ..text.sources import listed
from ..text.tokenizers import BaseTokenizer, Tokenizer
from .adapters import plain_name
from .pretrained import Pretrained

log = logging.getLogger("samebits")

_ALIKE = 0.05  # two rows of an output layer are the same if their distance is below this part of a usual row's length


def report(model: nn.Module, tokenizer: Tokenizer, o: Namespace) -> None:
    if not (isinstance(model, Pretrained) and isinstance(tokenizer, BaseTokenizer)):  # a script has wrapped them
        return
    _report_forward(model, o)
    if o.adapter:
        _report_untouched(model, o)
    _warn_of_decayed_gains(model.net, o)
    if tokenizer.about["chats"] and o.datasets:
        _warn_of_untrained_end(model.net, tokenizer)


def _report_forward(model: Pretrained, o: Namespace) -> None:
    found = model.architecture
    if not found.has_plain_head:
        log.info("the model changes the logits of its output layer, as by a cap, so its own forward computes them")
    if found.extra_loss:
        log.info(f"the model adds a term to its loss, which is optimised, and logged apart as {found.extra_loss}")
    elif not getattr(model.net.config.get_text_config(), "output_router_logits", True):
        log.info("as in transformers, the routers' loss is off; --model_config='{output_router_logits: true}' adds it")
    if o.sample_packing and not found.takes_packed_rows:
        log.info("the model cannot keep packed samples apart, so it reads them one at a time")
    elif o.datasets and o.tgt_len > found.short_length:
        log.info(
            f"the model rescales all positions of an input with over {found.short_length} tokens, "
            "so the chats in a row of that length are read one at a time"
        )


def _kinds(parameters: Iterable[tuple[str, Tensor]]) -> str:
    """Their names, without the layers' numbers, and their size."""
    parameters = list(parameters)
    names = dict.fromkeys(re.sub(r".*?\.\d+\.", "", plain_name(name)).removesuffix(".weight") for name, _ in parameters)
    return f"{listed(list(names))} ({sum(p.numel() for _, p in parameters):,} parameters)"


def _report_untouched(model: Pretrained, o: Namespace) -> None:
    """Matrices that are no linear layers, such as fused experts, are out of reach of both."""
    net = model.net
    tables = [module for module in net.modules() if isinstance(module, nn.Embedding)] + [net.get_output_embeddings()]
    of_tables = {p for module in tables if module is not None for p in module.parameters()}
    frozen = {name: p for name, p in net.named_parameters() if p.dim() > 1 and not p.requires_grad}
    frozen = {name: p for name, p in frozen.items() if p not in of_tables}
    if (o.load_in_4bit or o.load_in_8bit) and frozen:  # a quantised layer has no parameters
        log.warning(f"not quantised, and so kept in float32: {_kinds(frozen.items())}")
    unadapted = {name: p for name, p in frozen.items() if ".base_layer." not in name}
    if o.lora_target_modules:  # which leaves other linear layers out on purpose
        unadapted = {name: p for name, p in unadapted.items() if p.dim() > 2}
    if unadapted:
        log.info(f"not adapted, and so not trained: {_kinds(unadapted.items())}")


def _warn_of_decayed_gains(net: Any, o: Namespace) -> None:
    def unmatched(names: list[str], glob: str) -> list[str]:
        return [name for name in names if not fnmatchcase(name, glob)]

    decayed = [name for name, p in net.named_parameters() if p.requires_grad and p.dim() == 1 and o.wd]
    for group in o.param_groups or ():
        decayed = unmatched(decayed, group["match"])
    groups = []
    for glob in ("*norm*", "*.ln_*", "*.bias"):
        if (rest := unmatched(decayed, glob)) != decayed:
            groups.append(f'{{match: "{glob}", wd: 0}}')
            decayed = rest
    if groups:
        flag = "add to --param_groups " if o.param_groups else "give --param_groups="
        spare = flag + shlex.quote(f"[{', '.join(groups)}]")
        log.warning(f"--wd also decays norm gains and biases, unlike transformers' Trainer. To spare them, {spare}")


@torch.no_grad()
def _warn_of_untrained_end(net: Any, tokenizer: BaseTokenizer) -> None:
    """Tokens that a base has never seen keep equal rows, so no adapter can make one of them likelier than the rest."""
    head = net.get_output_embeddings()
    if head is None or head.weight.requires_grad:
        return
    lengths = head.weight.norm(dim=1)
    end = head.weight[tokenizer.template.end_id]
    squared_distances = lengths**2 - 2 * (head.weight @ end) + end @ end
    if alike := int((squared_distances <= (_ALIKE * lengths.mean()) ** 2).sum()) - 1:
        ends = head, net.get_input_embeddings()
        names = ",".join(name.rpartition(".")[2] for name, module in net.named_modules() if module in ends)
        log.warning(
            f"the base has never learnt {tokenizer.template.end}: its row in the output layer equals {alike:,} "
            f"other(s), so the tuned model would not stop. To train the rows too, add --lora_modules_to_save={names}"
        )

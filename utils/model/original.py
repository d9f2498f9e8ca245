"""The original Transformer-XL's state dict (kimiyoung/transformer-xl), under our names."""

import re

import torch
from torch import Tensor

from ..errors import Refusal
from .config import XLConfig

NAMES = {
    r"word_emb\.emb_layers\.(\d+)\.weight": r"vocabulary.tables.\1",
    r"word_emb\.emb_projs\.(\d+)": r"vocabulary.projections.\1",
    r"crit\.out_layers\.(\d+)\.weight": r"vocabulary.out_tables.\1",
    r"crit\.out_layers\.(\d+)\.bias": r"vocabulary.out_biases.\1",
    r"crit\.out_projs\.0": "vocabulary.head_projection",
    r"crit\.cluster_": "vocabulary.cluster_",
    r"dec_attn\.qkv_net": "attention.qkv",
    r"dec_attn\.r_net": "attention.position",
    r"dec_attn\.o_net": "attention.out",
    r"dec_attn\.layer_norm": "attention_norm",
    r"pos_ff\.CoreNet\.0": "ff.up",
    r"pos_ff\.CoreNet\.3": "ff.down",
    r"pos_ff\.layer_norm": "ff_norm",
}


def from_original(weights: dict[str, Tensor], config: XLConfig) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in weights.items():
        name = name.removeprefix("module.")
        for theirs, replacement in NAMES.items():
            name = re.sub(theirs, replacement, name)
        ours[name] = tensor
    ours.pop("pos_emb.inv_freq", None)

    def drop_tied(name: str, twin: str, remedy: str) -> None:  # the original lists a tied tensor under each name
        if twin in ours and not torch.equal(ours.pop(name), ours[twin]):
            raise Refusal(f"in these weights, {name} is not tied to {twin}: {remedy}")

    for name in list(ours):
        index = name.rpartition(".")[2]
        if name.endswith("dec_attn.q_net.weight"):  # the absolute baseline keeps Q apart from K and V
            parts = ours.pop(name), ours.pop(name.replace("q_net", "kv_net"))
            ours[name.replace("dec_attn.q_net", "attention.qkv")] = torch.cat(parts)
        elif "out_tables" in name and not config.not_tied:
            drop_tied(name, f"vocabulary.tables.{index}", "add --not_tied")
        elif name.startswith("crit.out_projs."):
            twin = f"vocabulary.projections.{index if config.div_val > 1 else 0}"
            drop_tied(name, twin, "tail clusters with projections of their own are not offered")
    return ours

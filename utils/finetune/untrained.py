"""--model=llama, gpt2 or another type of transformers, from random weights, in the size that our flags give."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import hub
from ..config.flags import FLAGS
from ..config.kinds import Limited
from ..config.resolve import TRANSFORMERS_INIT_STD
from ..errors import Refusal, log
from ..memory import capacity
from ..model.interface import Mems
from ..model.user import UserModel
from ..text.tokenizers import Tokenizer

# Our flag -> the names that configs have for it.
_FIELDS = {
    "n_layer": ("num_hidden_layers",),
    "d_model": ("hidden_size", "word_embed_proj_dim"),
    "n_head": ("num_attention_heads", "num_key_value_heads"),
    "d_head": ("head_dim", "query_pre_attn_scalar", "rotary_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
    "d_inner": ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size", "moe_intermediate_size"),
    "dropout": ("dropout", "hidden_dropout", "resid_pdrop", "embd_pdrop", "resid_dropout", "embed_dropout"),
    "dropatt": ("attention_dropout", "attn_pdrop"),
    "init_std": ("initializer_range", "init_std"),
    "max_positions": ("max_position_embeddings", "max_seq_len"),
}
# Every config knows these by their first name above, through its attribute_map.
_MAIN = "n_layer", "d_model", "n_head"


class Untrained(UserModel):
    """The model's own forward computes the logits, so whatever it does to them is trained."""

    net: Any

    def __init__(self, o: Namespace) -> None:
        super().__init__(_build(o), o)

    def run(self, tokens: Tensor, targets: Tensor | None, mems: Mems) -> dict[str, Any]:
        tokens = self.on_device(tokens)
        router_weight = getattr(self.net.config, "router_aux_loss_coef", None)  # a mixture of experts balances its load
        if not (router_weight and self.training):
            return {"logits": self.net(tokens, use_cache=False).logits}
        output = self.net(tokens, use_cache=False, output_router_logits=True)
        has_loss = isinstance(output.get("aux_loss"), Tensor)
        return {"logits": output.logits, "losses": {"router_loss": router_weight * output.aux_loss} if has_loss else {}}

    def checkpoint_blocks(self) -> None:
        if not self.net.supports_gradient_checkpointing:
            raise Refusal(f"--gradient_checkpointing: {self.net.config.model_type} does not offer it. Leave it out.")
        self.net.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})

    def export(self, folder: Path, tokenizer: Tokenizer) -> None:
        """In transformers' own layout."""
        from . import tokenizer_export  # it needs the hf extra, of which _build() has made sure

        self.net.generation_config.eos_token_id = tokenizer.end
        self.net.save_pretrained(folder)
        tokenizer_export.write(tokenizer, folder)


def read_weights(folder: Path) -> dict[str, Tensor]:
    """The weights of an export. transformers undoes its own renaming of them, and restores the tied ones."""
    loader = hub.import_transformers("This export").AutoModelForCausalLM
    return loader.from_pretrained(folder, trust_remote_code=False, use_safetensors=True).state_dict()


def _build(o: Namespace) -> nn.Module:
    transformers = hub.import_transformers(f"--model={o.model}")
    configs = transformers.CONFIG_MAPPING
    if o.model not in configs or configs[o.model] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        remedy = "Give a type such as llama, gpt2 or qwen3, or FILE.py:NAME for your own"
        raise Refusal(f"--model={o.model} is no causal language model of the installed transformers. {remedy}.")

    def make(fields: dict[str, Any]) -> nn.Module:
        config = configs[o.model](**fields)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)

    with hub.refusing(f"--model={o.model} cannot be built", "Change --model_args or the flags"):
        fields = _config_fields(o, configs[o.model]())
        with torch.device("meta"):
            size = sum(p.numel() for p in make(fields).parameters())
        if 4 * size > capacity(torch.device("cpu")):
            raise Refusal(f"--model={o.model} has {size:,} parameters, and cannot fit in memory. Lower its sizes.")
        net = make(fields)
    shown = ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    log.info(f"{o.model}: {shown}")
    return net


def _config_fields(o: Namespace, default: Any) -> dict[str, Any]:
    """Our shape flags under the config's own names, and --model_args over them."""

    def own(name: str) -> str:
        return default.attribute_map.get(name, name)

    known = {name for name in default.to_dict() if not name.startswith("_")}
    if "rope_parameters" in known:
        known.add("rope_theta")
    if own("hidden_size") not in known:
        raise Refusal(f"--model={o.model} is made of several models. Name its text model, such as gemma3_text.")
    given = {own(name): value for name, value in (o.model_args or {}).items()}
    if "vocab_size" in given:
        raise Refusal("--model_args: vocab_size comes from the tokenizer. Leave it out.")
    if unknown := given.keys() - known:
        raise Refusal(f"--model_args: {o.model} has no {min(unknown)}. Its config has: {', '.join(sorted(known))}.")

    values = {flag: getattr(o, flag) for flag in _FIELDS}
    for flag in _MAIN:
        field = own(_FIELDS[flag][0])
        value = values[flag] = given.get(field, values[flag])
        # The model is built once to count its parameters, which would never end with a billion layers.
        kind = FLAGS[flag].kind
        if isinstance(kind, Limited) and isinstance(value, int) and not kind.allows(value):
            raise Refusal(f"--model_args: {field} is {kind.described}, as --{flag} is. Lower it.")
    values["d_head"] = given.get("head_dim") or o.d_head or max(1, values["d_model"] // values["n_head"])
    values["d_inner"] = o.d_inner or 4 * values["d_model"]

    # The defaults of these are ids in another vocabulary.
    fields = {name: None for name in ("bos_token_id", "eos_token_id", "pad_token_id") if name in known}
    for flag, names in _FIELDS.items():
        found = [own(name) for name in names if own(name) in known]
        unset = TRANSFORMERS_INIT_STD if flag == "init_std" else FLAGS[flag].default
        is_given = flag != "max_positions" and getattr(o, flag) != unset  # that is filled in if not
        if is_given and not found:
            raise Refusal(f"--{flag}: {o.model} has no such setting. Leave it out, or set a field in --model_args.")
        fields |= dict.fromkeys(found, values[flag])
    return fields | {"vocab_size": o.vocab_size, "tie_word_embeddings": not o.not_tied} | given

"""The options that define a Transformer-XL. Each field is the flag of the same name."""

from argparse import Namespace
from dataclasses import dataclass, fields

RELATIVE, ABSOLUTE, ROTARY = 0, 2, 4  # values of attn_type; 0 and 2 are the original's numbers


@dataclass(frozen=True)
class XLConfig:
    vocab_size: int
    n_layer: int
    n_head: int
    d_head: int
    d_model: int
    d_embed: int
    d_inner: int
    mem_len: int
    dropout: float = 0.0
    dropatt: float = 0.0
    pre_lnorm: bool = False
    not_tied: bool = False
    attn_type: int = RELATIVE
    same_length: bool = False
    clamp_len: int = -1
    cutoffs: tuple[int, ...] = ()
    div_val: int = 1
    activation: str = "relu"
    qk_norm: bool = False
    token_shift: int = 0
    init: str = "normal"
    init_std: float = 0.02
    init_range: float = 0.1
    proj_init_std: float = 0.01
    zero_init: bool = False
    init_by_name: bool = True
    autograd: bool = False
    fp16_chunk: int = 2**14
    compile: bool = False
    gradient_checkpointing: bool = False
    fused_attention: bool = True
    layer_embeddings: bool = False
    bigram_rows: int = 0
    copy_len: int = 0

    @classmethod
    def from_options(cls, options: Namespace) -> "XLConfig":
        return cls(**{f.name: getattr(options, f.name) for f in fields(cls)})

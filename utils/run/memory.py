"""Refusing a run that cannot fit in memory. On a CPU it would get no error: it would swap, or be killed."""

from argparse import Namespace

import torch

from ..config.options import only_uses_model
from ..errors import Refusal
from ..memory import capacity, explain
from ..model.config import RELATIVE, XLConfig
from ..model.xl import TransformerXL

_MOMENTS = {"adagrad": 1, "muon": 1} | dict.fromkeys(("lamb", "fused_lamb", "adam", "adamw", "adamw_8bit"), 2)


def check_fits(o: Namespace, device: torch.device) -> None:
    """Refuse by lower bounds, so that nothing that could run is refused."""

    def require(needed: float, what: str, remedy: str, on: torch.device = device) -> None:
        if needed > capacity(on):
            sizes = f"it needs over {needed / 1e9:,.1f} GB, and {on} has {capacity(on) / 1e9:.1f} GB"
            raise Refusal(f"{what} cannot fit in memory: {sizes}. {remedy}.")

    trains = not only_uses_model(o)
    rows = 1 if "auto" in (o.batch_size, o.micro_batch_size) else o.micro_batch_size
    length = o.tgt_len if trains and not o.datasets else 1  # chats, and a text to score, may be shorter
    parameters, per_token = 0, o.vocab_size  # the numbers that a step keeps for a token: at least a model's logits
    if o.base_model:
        require(_bytes_of_base(o, trains), o.base_model, "Try --adapter=qlora --load_in_4bit, or a smaller model")
    elif o.model == "xl":
        parameters, per_token = _count_xl(o, rows)
    elif o.model == "gpt":  # its embedding, its output layer and its feed-forward layers
        parameters = o.d_model * (2 * o.vocab_size + 3 * o.n_layer * (o.d_inner or 4 * o.d_model))
    elif o.check_model:  # which tries one row of each length
        require(2 * per_token * max(o.tgt_len, o.eval_tgt_len), "one row", "Lower --tgt_len and --eval_tgt_len")

    copies = 2 + _MOMENTS.get(o.optim, 0) if trains else 1  # with the gradients
    remedy = "Lower --n_layer, --vocab_size, or a width such as --d_model"
    remedy += ", or --bigram_rows" if o.bigram_rows else ""
    require(4 * parameters * copies, f"a model of {parameters:,} parameters", remedy)
    if trains and not o.base_model:
        kept = rows * length * per_token * (2 if o.fp16 or o.bf16 else 4)
        remedy = "Lower --micro_batch_size, --tgt_len, --mem_len, --copy_len or the model's size"
        require(4 * parameters + kept, "a training step", remedy)
    in_batch = o.batch_size * length if (trains or o.eval) and o.batch_size != "auto" else 0
    ids = 2 * max(in_batch, o.eval_rows or 0)  # inputs and targets
    require(8 * ids, "a batch", "Lower --batch_size, --tgt_len or --eval_rows", on=torch.device("cpu"))


def _count_xl(o: Namespace, rows: int) -> tuple[int, int]:
    """Transformer-XL's parameters, and the numbers that its backward pass needs for each token."""
    try:
        with torch.device("meta"):
            model = TransformerXL(XLConfig.from_options(o))
    except Exception as error:  # an edited model may need real tensors, and is then not counted
        return (2**63 if explain(error) else 0), 0
    inputs = sum(part.in_features for part in model.layers[0].modules() if isinstance(part, torch.nn.Linear))
    scores = o.n_head * (o.mem_len + o.tgt_len // 2) if o.attn_type == RELATIVE else 0
    layers_kept = 1 if o.gradient_checkpointing else o.n_layer
    mask = o.tgt_len // rows  # which the rows share
    per_token = max(layers_kept * (inputs + scores) + mask, o.copy_len)  # the look-up's matches are freed first
    return sum(p.numel() for p in model.parameters()), per_token


def _bytes_of_base(o: Namespace, trains: bool) -> float:
    from .. import hub

    stored = sum(file.stat().st_size for file in hub.weight_files(hub.download(o)[0]))  # in float32 at most
    if trains and not o.adapter:
        return 2 * stored  # weights and gradients
    if o.load_in_4bit or o.load_in_8bit:
        return stored / (8 if o.load_in_4bit else 4)
    return stored / (2 if o.fp16 or o.bf16 else 1)

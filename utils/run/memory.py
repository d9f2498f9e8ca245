"""Refusing a run that cannot fit in memory. On a CPU it would get no error: it would swap, or be killed."""

from argparse import Namespace

import torch

from ..config.code import is_code
from ..config.options import only_uses_model
from ..errors import Refusal
from ..memory import capacity, explain
from ..model.config import RELATIVE, XLConfig
from ..model.xl import TransformerXL


def check_fits(o: Namespace, device: torch.device) -> None:
    """Refuse by lower bounds, so that nothing that could run is refused."""
    trains = not only_uses_model(o)
    weights, per_token = 0.0, o.vocab_size  # the numbers that a step keeps for a token: at least a model's logits
    moments = 0 if is_code(o.optim) else {"sgd": 0, "adagrad": 1, "muon": 1}.get(o.optim, 2)
    copies = 2 + moments if trains else 1  # with the gradients
    if o.base_model:
        from .. import hub

        stored = sum(file.stat().st_size for file in hub.weight_files(hub.download(o)[0]))
        weights = stored * _share_of_stored(o, trains)
        _require(weights, device, o.base_model, "Try --adapter=qlora --load_in_4bit, or a smaller model")
    elif o.model in ("xl", "gpt"):
        parameters, per_token = _count_xl(o) if o.model == "xl" else (_count_gpt(o), per_token)
        weights = 4 * parameters
        remedy = "Lower --n_layer, --vocab_size or the widths (--d_model, --d_inner, --d_embed, --n_head x --d_head)"
        remedy += ", or --bigram_rows" if o.bigram_rows else ""
        _require(weights * copies, device, f"a model of {parameters:,} parameters", remedy)
    elif o.check_model:  # which tries one row of each length
        _require(
            2 * per_token * max(o.tgt_len, o.eval_tgt_len), device, "one row", "Lower --tgt_len and --eval_tgt_len"
        )

    length = o.tgt_len if trains and not o.datasets else 1  # chats, and a text to score, may be shorter
    if trains and not o.base_model:
        kept = _training_rows(o) * length * per_token * (2 if o.fp16 or o.bf16 else 4)
        remedy = "Lower --micro_batch_size, --tgt_len, --mem_len or the model's size"
        remedy += ", or --copy_len" if o.copy_len else ""
        _require(weights + kept, device, "a training step", remedy)
    if (trains or o.eval) and o.batch_size != "auto":  # inputs and targets, as int64
        _require(2 * 8 * o.batch_size * length, torch.device("cpu"), "a batch", "Lower --batch_size or --tgt_len")
    _require(2 * 8 * (o.eval_rows or 0), torch.device("cpu"), "an evaluation's batch", "Lower --eval_rows")


def _require(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed > capacity(device):
        raise Refusal(
            f"{what} cannot fit in memory: it needs over {needed / 1e9:,.1f} GB, and {device} has "
            f"{capacity(device) / 1e9:.1f} GB. {remedy}."
        )


def _count_xl(o: Namespace) -> tuple[int, int]:
    """Transformer-XL's parameters, and the numbers that its backward pass needs for each token."""
    try:
        with torch.device("meta"):
            model = TransformerXL(XLConfig.from_options(o))
    except Exception as error:  # an edited model may need real tensors, and is then not counted
        return (2**63 if explain(error) else 0), 0
    inputs = sum(part.in_features for part in model.layers[0].modules() if isinstance(part, torch.nn.Linear))
    scores = o.n_head * (o.mem_len + o.tgt_len // 2) if o.attn_type == RELATIVE else 0
    layers_kept = 1 if o.gradient_checkpointing else o.n_layer
    mask = o.tgt_len // _training_rows(o)  # which the rows share
    per_token = max(layers_kept * (inputs + scores) + mask, o.copy_len)  # the look-up's matches are freed first
    return sum(p.numel() for p in model.parameters()), per_token


def _count_gpt(o: Namespace) -> int:
    """A lower bound: the embedding, the output layer and the feed-forward layers."""
    return o.d_model * (2 * o.vocab_size + 3 * o.n_layer * (o.d_inner or 4 * o.d_model))


def _training_rows(o: Namespace) -> int:
    return 1 if "auto" in (o.batch_size, o.micro_batch_size) else o.micro_batch_size


def _share_of_stored(o: Namespace, trains: bool) -> float:
    """A base model's bytes in memory for each byte of its files, if those are float32."""
    if trains and not o.adapter:
        return 2  # weights and gradients
    if o.load_in_4bit or o.load_in_8bit:
        return 1 / 8 if o.load_in_4bit else 1 / 4
    return 1 / 2 if o.fp16 or o.bf16 else 1

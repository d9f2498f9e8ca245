"""How much memory there is, how much is in use, and whether a run can fit at all."""

import json
import math
import resource
import sys
from argparse import Namespace
from contextlib import suppress
from itertools import pairwise

import torch

from .. import g, hub
from ..config.checks import family
from ..errors import Refusal
from ..memory import capacity
from ..model.attention import BLOCK
from ..optim import schedules
from .origin import only_uses_model


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """A GPU's peak starts again from what is in use now. The CPU's cannot."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def check_fits(o: Namespace, device: torch.device) -> None:
    """Refuse by a lower bound, so that nothing that could run is refused."""
    trains = not only_uses_model(o)
    if o.base_model:
        check_base_fits(o, device)
    elif family(o) == "xl":  # the options do not tell the size of other models
        _check_xl_fits(o, device, trains)
    else:
        _check_logits_fit(o, device, trains)
    if (trains or o.eval) and o.batch_size != "auto" and hasattr(g, "corpus"):
        _check_batches_fit(o, device, trains)


def _require(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed > capacity(device):
        raise Refusal(
            f"{what} cannot fit in memory: it needs over {needed / 1e9:,.1f} GB, and {device} has "
            f"{capacity(device) / 1e9:.1f} GB. {remedy}."
        )


def _float_size(o: Namespace) -> int:
    return 2 if o.fp16 or o.bf16 else 4


def _training_rows(o: Namespace) -> int:
    return 1 if "auto" in (o.batch_size, o.micro_batch_size) else o.micro_batch_size


def _xl_parameters(o: Namespace) -> int:
    clusters = pairwise([0, *(o.cutoffs or ()), o.vocab_size])
    tables = sum((stop - start) * (o.d_embed // o.div_val**i) for i, (start, stop) in enumerate(clusters))
    projections = 2 * o.d_model * o.d_embed if o.d_embed != o.d_model else 0
    layer = o.d_model * (4 * o.n_head * o.d_head + 2 * o.d_inner + o.token_shift)
    if o.layer_embeddings:
        layer += o.vocab_size * o.d_inner
    return o.n_layer * layer + tables + projections


def _check_xl_fits(o: Namespace, device: torch.device, trains: bool) -> None:
    parameters = _xl_parameters(o)
    moments = {"sgd": 0, "adagrad": 1, "muon": 1}.get(o.optim, 2)
    copies = 2 + moments if trains else 1  # weights, gradients and moments
    remedy = "Lower --n_layer, --vocab_size or the widths (--d_model, --d_inner, --d_embed, --n_head x --d_head)"
    _require(4 * parameters * copies, device, f"a model of {parameters:,} parameters", remedy)
    if not trains:
        return

    scores = o.n_head * (o.mem_len + o.tgt_len // 2) if o.attn_type == 0 else 0
    per_token = 2 * o.d_model + 2 * max(o.d_model, o.n_head * o.d_head) + o.d_inner + scores
    layers_kept = 1 if o.gradient_checkpointing else o.n_layer
    activations = _training_rows(o) * o.tgt_len * (layers_kept * per_token + o.d_embed)
    keys = o.tgt_len + o.mem_len if o.compile else o.tgt_len  # compiled layers have a full memory from step 1
    mask = o.tgt_len * keys
    needed = 4 * (parameters + mask) + _float_size(o) * activations
    _require(needed, device, "a training step", "Lower --micro_batch_size, --tgt_len, --mem_len or the model's size")


def _check_logits_fit(o: Namespace, device: torch.device, trains: bool) -> None:
    per_token = o.vocab_size * _float_size(o)
    if trains:
        remedy = "Lower --micro_batch_size, --tgt_len or --vocab_size"
        _require(_training_rows(o) * o.tgt_len * per_token, device, "a training step", remedy)
    if o.check_model:  # which tries one row of each length
        _require(max(o.tgt_len, o.eval_tgt_len) * per_token, device, "one row", "Lower --tgt_len and --eval_tgt_len")


def _check_batches_fit(o: Namespace, device: torch.device, trains: bool) -> None:
    """The bounds that depend on the data. An option such as --mem_len costs no more than the text can fill."""
    width = _least_width(o, trains)
    ids = 2 * o.batch_size * width  # inputs and targets. Rows are padded, however little data there is.
    _require(8 * ids, torch.device("cpu"), "a batch", "Lower --batch_size or --tgt_len")
    if o.base_model:
        rows = _training_rows(o) if trains else _evaluation_rows(o)
        remedy = "Lower --micro_batch_size or --tgt_len" if trains else "Lower --eval_batch_size"
        _require(rows * width * _base_bytes_per_token(o), device, "a forward pass", remedy)
    elif family(o) == "xl":
        if trains:
            _check_xl_memory_fits(o, device)
        for split in filter(g.corpus.can_score, ("valid", "test")):
            _check_xl_evaluation_fits(o, device, split)


def _least_width(o: Namespace, trains: bool) -> int:
    """A lower bound on the length of the rows in the widest batch."""
    if o.datasets and o.pad_to_sequence_len:
        return o.tgt_len
    if o.datasets and trains:
        one_row = Namespace(**vars(o) | {"batch_size": 1})
        return g.corpus.train_batch(one_row, 0).inputs.size(1)
    return o.tgt_len if trains else 1


def _check_xl_memory_fits(o: Namespace, device: torch.device) -> None:
    """The mems grow by a segment in each step, until they reach --mem_len or the epoch or the run ends."""
    per_epoch = g.corpus.batches_per_epoch(o)
    _, total = schedules.progress(o, 0, 0, per_epoch)
    segments = min(per_epoch, total)
    remembered = o.mem_len if o.compile else min(o.mem_len, segments * o.tgt_len)
    needed = 4 * o.n_layer * _training_rows(o) * remembered * o.d_model
    _require(needed, device, "what the layers remember", "Lower --mem_len or --batch_size")


def _evaluation_rows(o: Namespace) -> int:
    return 1 if o.eval_batch_size in (None, "auto") else min(o.eval_batch_size, o.batch_size)


def _check_xl_evaluation_fits(o: Namespace, device: torch.device, split: str) -> None:
    def needed(row_length: int) -> int:
        """For the last whole segment of rows this long: T queries, M remembered positions, K keys."""
        T = min(row_length, o.eval_tgt_len)
        M = min(o.eval_mem_len, (row_length // T - 1) * T)
        K = T + M
        queries = min(T, BLOCK) if device.type == "cpu" else T
        scores = 2 * o.n_head * queries * K if o.attn_type == 0 else 0
        attention = 2 * K * o.n_head * o.d_head + scores
        per_row = 4 * o.n_layer * K * o.d_model + _float_size(o) * max(attention, T * o.d_inner)
        mask = 4 * T * K
        return max(2 * mask, mask + _evaluation_rows(o) * per_row)  # the mask is cut from another of its size

    remedy = "Lower --eval_tgt_len, --eval_mem_len or --eval_batch_size"
    segments = min(math.ceil(o.eval_mem_len / o.eval_tgt_len) + 1, o.max_eval_steps or math.inf)
    longest = int(segments * o.eval_tgt_len)  # beyond this, longer rows need no more
    available = capacity(device)
    if needed(longest) <= available:
        return

    # Rows that long would not fit, but the data's may be shorter. Read on until they end, or plainly do not fit.
    row_length = 1
    for batch in g.corpus.eval_batches(Namespace(**vars(o) | {"eval_tgt_len": 1024}), split):
        if row_length >= longest or needed(row_length) >= 2 * available:
            break
        row_length += batch.inputs.size(1)
    _require(needed(min(row_length, longest)), device, "an evaluation", remedy)


def _base_bytes_per_token(o: Namespace) -> int:
    """One layer's input, queries, attention output and feed-forward layer."""
    folder, _ = hub.download(o)
    with suppress(OSError, ValueError, KeyError, TypeError):  # loading the model says what is wrong with its config
        config = json.loads((folder / "config.json").read_bytes())
        return 4 * config["hidden_size"] * _float_size(o)
    return 0


def check_base_fits(o: Namespace, device: torch.device) -> None:
    folder, _ = hub.download(o)
    parameters = sum(file.stat().st_size for file in hub.weight_files(folder)) / 4  # if they are float32
    bytes_each: float = _float_size(o)
    if not (o.adapter or only_uses_model(o)):
        bytes_each = 8  # a float32 weight and its gradient
    elif o.load_in_4bit:
        bytes_each = 0.5
    elif o.load_in_8bit:
        bytes_each = 1
    _require(parameters * bytes_each, device, o.base_model, "Try --adapter=qlora --load_in_4bit, or a smaller model")

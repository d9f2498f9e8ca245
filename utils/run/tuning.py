"""Replacing each `auto` in g.options by a value, found on a state that is then thrown away."""

import math
import time
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch

from .. import g, memory
from ..config.flags import TUNABLE
from ..config.resolve import divide_batch
from ..errors import Refusal
from ..model.interface import Mems, autocast, map_mems
from ..text.batches import Batch, eval_rows
from . import evaluation, range_test
from .checkpoint import leaves
from .console import log
from .metrics import Record

WORTHWHILE = 1.05  # a doubled batch must be this much faster per row
MEMORY_SHARE = 0.5  # of the CPU's memory that a machine's workers may fill


def tune(build: Callable[[], None], train_step: Callable[[], Record]) -> dict[str, Any]:
    """`build` sets g.state to the run's starting point. Returns what was tuned, and the range test's curve."""
    o = g.options
    tuned: dict[str, Any] = {name: None for name in TUNABLE if getattr(o, name) == "auto"}
    if tuned.keys() - {"lr"}:
        build()
        if g.device.type == "cuda":
            _allocate_optimizer_state()
        tune_batch()
        tune_evaluation()
    if o.lr == "auto":
        o.lr, tuned["curve"] = range_test.find_rate(build, train_step)
    if tuned:
        del g.state  # before the real one is built
        vars(g).pop("reducer", None)
        memory.reset_peak(g.device)
    return tuned | {name: getattr(o, name) for name in tuned if name != "curve"}


def _trained() -> list[torch.Tensor]:
    return [p for p in g.state.model.parameters() if p.requires_grad]


def _allocate_optimizer_state() -> None:
    """Most optimizers make their moments in their first step. From then on they take memory, as the gradients do."""
    try:
        for p in _trained():
            p.grad = torch.zeros_like(p)
        g.state.optimizer.step()
    except torch.OutOfMemoryError:
        raise Refusal("the optimizer does not fit in memory. Lower the model's size, or change --optim.") from None


def _bytes_beside_probe(rows: int, training: bool) -> int:
    """What a training run holds and probe() does not: the reducer's sums, --ema's average, and other rows' mems."""
    o, workers = g.options, g.workers.size
    if o.eval:
        return 0
    micro_batch = rows if training else o.micro_batch_size
    batch = micro_batch * workers if o.batch_size == "auto" else o.batch_size
    per_parameter = 4 if o.ema else 0
    if o.exact_reduce or math.ceil(batch / micro_batch) < workers:  # as make_reducer() chooses
        per_parameter += 8  # int64 sums
    elif workers > 1:
        per_parameter += 4  # DDP's buckets

    mems = _full_memory(_longest_row(training=True), o.mem_len)
    per_row = sum(mem.nbytes for _, mem in leaves(mems) if isinstance(mem, torch.Tensor))
    probed_rows = rows if training else 0  # an evaluation has mems of its own, beside all of training's
    other_rows = max(0, math.ceil(batch / workers) - probed_rows)
    copies = 2 if training else 1  # a step keeps the old mems until it has all the new ones
    return per_parameter * sum(p.numel() for p in _trained()) + copies * other_rows * per_row


def _longest_row(training: bool) -> Batch:
    one_row = {"batch_size": 1, "eval_rows": 1, "pad_to_sequence_len": True}  # padded, for a row of chats
    o = Namespace(**vars(g.options) | one_row)
    return g.corpus.train_batch(o, 0) if training else next(g.corpus.eval_batches(o, "valid"))


def probe(rows: int, training: bool) -> tuple[float, int]:
    """Seconds for one pass over this many rows with full memory, and the bytes kept for its backward pass."""
    model, o = g.state.model, g.options
    batch = _longest_row(training)
    mems = _full_memory(batch, o.mem_len if training else o.eval_mem_len)
    batch = batch.rows([0] * rows)
    mems = map_mems(lambda mem: mem.repeat_interleave(rows, dim=1), mems)
    kept: dict[int, int] = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    times = []
    for _ in range(4):  # the first is a warm-up
        kept.clear()
        began = time.perf_counter()
        if training:
            with autocast(o, g.device), torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
                loss, _, extra = model.losses(batch, mems)
            sum(extra.values(), loss).backward()
            torch.get_device_module(g.device).synchronize()
        else:
            with evaluation.observing():
                evaluation.score(batch, mems, top5=False)
        times.append(time.perf_counter() - began)
    return min(times[1:]), sum(kept.values())


def _full_memory(row: Batch, mem_len: int | None) -> Mems:
    mems = None
    segments = 1 if mem_len is None else math.ceil(mem_len / row.inputs.size(1))
    with evaluation.observing():
        for _ in range(segments):
            _, mems = g.state.model.states(row.inputs, mems, mem_len, *row.layout)
    return mems


def _try_rows(rows: int, training: bool, cpu_budget: float) -> tuple[float, bool]:
    """The slowest worker's seconds, inf if memory ran out, and whether any worker's memory is too full."""
    on_cuda = g.device.type == "cuda"
    memory.reset_peak(g.device)
    before = memory.peak(g.device)
    try:
        beside = _bytes_beside_probe(rows, training) if on_cuda else 0
        seconds, kept = probe(rows, training)
    except torch.OutOfMemoryError:
        seconds, kept, beside = math.inf, 0, 0
    used = memory.peak(g.device)
    if on_cuda:
        full = used + beside > 0.9 * memory.capacity(g.device)
    else:
        # On the CPU, running out of memory means being killed, so it is the next size that is judged:
        # twice this one's activations, and as much again for what is not counted.
        full = used + 4 * max(kept, used - before) > cpu_budget
    seconds, any_full = g.workers.max([seconds, full])
    return seconds, bool(any_full)


def grow(name: str, limit: int, training: bool) -> int:
    """Double the rows until speed stops improving, or memory or the limit would be passed."""
    workers_on_machine = int(g.workers.max([g.workers.local_rank])[0]) + 1
    cpu_budget = MEMORY_SHARE * memory.capacity(g.device) / workers_on_machine
    best, best_speed = 0, 0.0
    rows, reason = 1, "that is the most that it may be"
    while best < limit:
        seconds, too_full = _try_rows(rows, training, cpu_budget)
        leaves_no_room = too_full and g.device.type == "cuda" and best > 0  # one row is taken if it runs at all
        if seconds == math.inf or leaves_no_room:
            reason = f"{rows} rows do not fit in memory"
            break
        doublings = math.log2(rows / max(best, 1))  # the step to the limit may be less than one
        if rows / seconds < WORTHWHILE**doublings * best_speed:
            reason = f"{rows} rows are no faster"
            break
        best, best_speed = rows, rows / seconds
        if too_full:
            reason = "more would pass the memory budget"
            break
        rows = min(2 * rows, limit)
    if not best:
        raise Refusal(
            "not even one row fits in memory. Lower --tgt_len or the model's size, or add --gradient_checkpointing."
        )
    log.info(f"tuned: --{name}={best} ({reason})")
    return best


def tune_batch() -> None:
    o, workers = g.options, g.workers.size
    if o.batch_size == "auto":
        one_row = Namespace(**vars(o) | {"batch_size": 1})
        limit = max(1, g.corpus.batches_per_epoch(one_row) // 5)  # so that an epoch has five steps
        if o.micro_batch_size in (None, "auto"):
            o.micro_batch_size = grow("micro_batch_size", max(1, limit // workers), training=True)
        o.batch_size = min(o.micro_batch_size * workers, limit)
        o.micro_batch_size = min(o.micro_batch_size, o.batch_size)
        log.info(
            f"tuned: --batch_size={o.batch_size} (a micro-batch for each worker, within a fifth of the data's segments)"
        )
    elif o.micro_batch_size == "auto":
        g.corpus.batches_per_epoch(o)  # refuses too little text
        o.micro_batch_size = grow("micro_batch_size", math.ceil(o.batch_size / workers), training=True)
    else:
        return
    o.gradient_accumulation_steps = None
    divide_batch(o, workers)


def tune_evaluation() -> None:
    o = g.options
    if "auto" in (o.batch_size, o.micro_batch_size):
        raise Refusal("an auto batch is tuned for training. With --eval, give --eval_batch_size=auto.")
    if o.eval_batch_size == "auto":
        limit = math.ceil(eval_rows(o) / g.workers.size)
        has_text = g.corpus.can_score("valid")
        o.eval_batch_size = grow("eval_batch_size", limit, training=False) if has_text else 1

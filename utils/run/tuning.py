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
from ..errors import Refusal, log
from ..model.interface import Mems, autocast, map_mems
from ..text.batches import Batch, eval_rows
from . import evaluation, range_test
from .checkpoint import leaves
from .metrics import Record

WORTHWHILE = 1.05  # a doubled batch must be this much faster per row
CPU_SHARE, GPU_SHARE = 0.5, 0.9  # of the memory that may be filled


def tune(build: Callable[[], None], train_step: Callable[[], Record]) -> dict[str, Any]:
    """`build` sets g.state to the run's starting point. Returns what was tuned, and the range test's curve."""
    o, curve = g.options, {}
    names = {name for name in TUNABLE if getattr(o, name) == "auto"}
    if names - {"lr"}:
        build()
        if g.device.type == "cuda":  # gradients take memory too, and most optimizers make their moments in a step
            for p in _trained():
                p.grad = torch.zeros_like(p)
            g.state.optimizer.step()
        if names & {"batch_size", "micro_batch_size"}:
            _tune_batch()
        tune_evaluation()
    if "lr" in names:
        o.lr, curve["curve"] = range_test.find_rate(build, train_step)
    for part in ("state", "reducer"):  # before the real ones are built
        vars(g).pop(part, None)
    memory.reset_peak(g.device)
    return {name: getattr(o, name) for name in TUNABLE if name in names} | curve


def _tune_batch() -> None:
    o, workers = g.options, g.workers.size
    if o.batch_size == "auto":
        one_row = Namespace(**vars(o) | {"batch_size": 1})
        limit = max(1, g.corpus.batches_per_epoch(one_row) // 5)
        if o.micro_batch_size in (None, "auto"):
            o.micro_batch_size = _grow("micro_batch_size", max(1, limit // workers), training=True)
        o.batch_size = min(o.micro_batch_size * workers, limit)
        o.micro_batch_size = min(o.micro_batch_size, o.batch_size)
        log.info(f"tuned: --batch_size={o.batch_size} (a micro-batch for each worker, but five steps to an epoch)")
    else:
        o.micro_batch_size = _grow("micro_batch_size", math.ceil(o.batch_size / workers), training=True)
    o.gradient_accumulation_steps = None
    divide_batch(o, workers)


def tune_evaluation() -> None:
    o = g.options
    if "auto" in (o.batch_size, o.micro_batch_size):
        raise Refusal("an auto batch is tuned for training. With --eval, give --eval_batch_size=auto.")
    if o.eval_batch_size == "auto":
        limit = math.ceil(eval_rows(o) / g.workers.size)
        o.eval_batch_size = _grow("eval_batch_size", limit, training=False) if g.corpus.can_score("valid") else 1


def _grow(name: str, limit: int, training: bool) -> int:
    """Double the rows until speed stops improving, or memory or the limit would be passed."""
    workers_on_machine = g.workers.max([g.workers.local_rank])[0] + 1
    at_start = memory.peak(g.device)  # which a CPU cannot reset
    best, best_speed = 0, 0.0
    reason = "that is the most that it may be"
    while best < limit:
        rows = min(max(1, 2 * best), limit)
        seconds, is_last = g.workers.max(_try(rows, training, workers_on_machine, at_start))
        if seconds == math.inf:
            reason = f"{rows} rows do not fit in memory"
            break
        doublings = math.log2(rows / max(best, 1))  # the step to the limit may be less than one
        if rows / seconds < WORTHWHILE**doublings * best_speed:
            reason = f"{rows} rows are no faster"
            break
        best, best_speed = rows, rows / seconds
        if is_last:
            reason = "more would pass the memory budget"
            break
    if not best:
        raise Refusal("not one row fits in memory. Lower --tgt_len or the model, or add --gradient_checkpointing.")
    log.info(f"tuned: --{name}={best} ({reason})")
    return best


def _try(rows: int, training: bool, workers_on_machine: float, at_start: int) -> list[float]:
    """The seconds of a pass, or inf if it does not fit, and whether a larger one must not be tried."""
    capacity = memory.capacity(g.device)
    memory.reset_peak(g.device)
    try:
        beside = _bytes_beside_probe(rows, training) if g.device.type == "cuda" and not g.options.eval else 0
        seconds = probe(rows, training)
    except torch.OutOfMemoryError:
        return [math.inf, True]
    used = memory.peak(g.device) + beside
    if g.device.type == "cuda":
        is_full = used > GPU_SHARE * capacity
        return [math.inf if is_full and rows > 1 else seconds, is_full]  # one row is taken if it runs at all
    # On a CPU, running out of memory means being killed. Twice the rows double what the search has added.
    doubled = used + (used - at_start)
    return [seconds, doubled > CPU_SHARE * capacity / workers_on_machine]


def probe(rows: int, training: bool) -> float:
    """The seconds of one pass over this many rows."""
    row, mems = _longest_row(training)
    batch = row.rows([0] * rows)
    mems = map_mems(lambda mem: mem.repeat_interleave(rows, dim=1), mems)
    times = []
    for _ in range(4):  # the first is a warm-up
        began = time.perf_counter()
        if training:
            with autocast(g.options, g.device):
                loss, _, extra = g.state.model.losses(batch, mems)
            sum(extra.values(), loss).backward()
            torch.get_device_module(g.device).synchronize()
        else:
            with evaluation.observing():
                evaluation.score(batch, mems, top5=False)
        times.append(time.perf_counter() - began)
    return min(times[1:])


def _longest_row(training: bool) -> tuple[Batch, Mems]:
    """One row, which is padded if it holds chats, and a full memory for it."""
    o = Namespace(**vars(g.options) | {"batch_size": 1, "eval_rows": 1, "pad_to_sequence_len": True})
    row = g.corpus.train_batch(o, 0) if training else next(g.corpus.eval_batches(o, "valid"))
    mems, mem_len = None, o.mem_len if training else o.eval_mem_len
    with evaluation.observing():
        for _ in range(1 if mem_len is None else math.ceil(mem_len / row.inputs.size(1))):
            _, mems = g.state.model.states(row.inputs, mems, mem_len, *row.layout)
    return row, mems


def _bytes_beside_probe(rows: int, training: bool) -> int:
    """What a training run holds and probe() does not: the reducer's sums, --ema's average, and other rows' mems."""
    o, workers = g.options, g.workers.size
    micro_batch = rows if training else o.micro_batch_size
    batch = micro_batch * workers if o.batch_size == "auto" else o.batch_size
    per_parameter = 4 if o.ema else 0
    if o.exact_reduce or math.ceil(batch / micro_batch) < workers:  # as make_reducer() chooses
        per_parameter += 8  # int64 sums
    elif workers > 1:
        per_parameter += 4  # DDP's buckets

    _, mems = _longest_row(training=True)
    per_row = sum(mem.nbytes for _, mem in leaves(mems) if isinstance(mem, torch.Tensor))
    held = math.ceil(batch / workers)  # an evaluation has mems of its own, beside all of training's
    if training:
        held = 2 * max(0, held - rows)  # a step keeps the old mems until it has all the new ones
    return per_parameter * sum(p.numel() for p in _trained()) + held * per_row


def _trained() -> list[torch.Tensor]:
    return [p for p in g.state.model.parameters() if p.requires_grad]

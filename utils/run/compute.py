"""A model's size, and the floating-point operations that its training takes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from .. import g
from ..errors import located, log
from ..model import contract
from ..model.interface import autocast
from ..text.batches import Batch
from .undo import remember

_aten = torch.ops.aten
# Operations that torch's counter passes over -> one with the same arguments and work, for which it has a formula.
_ALIKE = {
    _aten._scaled_dot_product_flash_attention_for_cpu: _aten._scaled_dot_product_flash_attention,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward: _aten._scaled_dot_product_flash_attention_backward,
    _aten.addmm_: _aten.addmm,
    _aten.baddbmm_: _aten.baddbmm,
}
_MOST_SEGMENTS = 64  # with which a memory is filled
_FEW_TOKENS = 256  # a micro-batch of so many is counted sooner whole than from one row and two


class Size(NamedTuple):
    """The parameters that are trained."""

    parameters: int
    non_embedding_parameters: int


def size() -> Size:
    about, model = g.state.about, g.state.model
    if not about.size:
        trained = {p for p in model.parameters() if p.requires_grad}
        with _trial():
            inner = trained - model.embeddings()
        about.size = Size(sum(p.numel() for p in trained), sum(p.numel() for p in inner))
    return about.size


@contextmanager
def _trial() -> Iterator[None]:
    """Around trial passes. They undo what they do to the model, but an edit of that may also write to g.state."""
    state, mkldnn = g.state, torch.backends.mkldnn
    with ExitStack() as undo:
        remember(vars(state), undo, seen=set(map(id, [state.about, state.model, state.optimizer, state.mems])))
        undo.callback(setattr, mkldnn, "enabled", mkldnn.enabled)
        mkldnn.enabled = False  # type: ignore[assignment]  # it runs a whole LSTM as one operation, without a formula
        yield


class _Counter(TorchDispatchMode):
    """The formulas of torch's FlopCounterMode, without its import of the compiler, which takes seconds."""

    flops = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        formula = flop_registry.get(_ALIKE.get(op.overloadpacket, op.overloadpacket))
        is_recomputed = torch.is_grad_enabled() and torch._C._current_graph_task_id() >= 0  # within a backward pass
        if formula and not is_recomputed:
            self.flops += formula(*args, **kwargs or {}, out_val=result)
        return result


def flops_per_batch(n_steps: int) -> int | None:
    """Of its forward and backward passes, with a full memory. Counted on the first batch, and it leaves no trace."""
    o = g.options
    rows, passes = o.micro_batch_size, math.ceil(o.batch_size / o.micro_batch_size)
    is_small = rows == 1 or rows * o.tgt_len <= _FEW_TOKENS
    are_all_alike = passes * rows == o.batch_size
    segments = min(math.ceil((o.mem_len or 0) / o.tgt_len), n_steps, _MOST_SEGMENTS)
    try:
        with _trial(), contract.on_trial(g.state.model):
            batch = g.corpus.train_batch(o, 0)
            if is_small and are_all_alike:
                return passes * _count(batch.rows(slice(rows)), segments)
            # Some work, such as on relative positions, is done once for all rows of a micro-batch.
            one, two = _count(batch.rows(slice(1)), segments), _count(batch.rows(slice(2)), segments)
            return passes * one + (o.batch_size - passes) * (two - one)
    except Exception as error:  # a measure is no reason to stop a run
        log.info(f"FLOPs are not counted, since a trial pass fails: {located(error)}")
        return None


def _count(batch: Batch, segments: int) -> int:
    model, o, mems = g.state.model, g.options, None
    model.train()
    with torch.no_grad(), autocast(o, g.device):
        for _ in range(segments):
            mems = model.losses(batch, mems).mems
    with _Counter() as counter, torch.enable_grad():
        with autocast(o, g.device):
            loss, _, extra = model.losses(batch, mems)
        trained = [p for p in model.parameters() if p.requires_grad]
        torch.autograd.grad(sum(extra.values(), loss), trained, allow_unused=True)  # which leaves each .grad alone
    return counter.flops

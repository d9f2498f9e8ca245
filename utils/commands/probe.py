"""Watching one training step from inside: each token's loss, and each parameter's gradient and update."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import g
from ..interfaces import Mems
from ..optim.precision import autocast
from ..run import evaluation, randomness
from ..text.batches import Batch


class Scored(NamedTuple):
    """A micro-batch."""

    number: int  # of its batch
    first_row: int
    inputs: Tensor  # [rows, T], like the next two
    targets: Tensor
    losses: Tensor


@contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Inside, owner.name(...) is wrapper(the method, ...)."""
    method = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, method)


class Probe:
    """It hooks into the reducer and the optimizer, and so sees the step as an edited train_step takes it."""

    def __init__(self, scores_tokens: bool) -> None:
        self.parameters: dict[str, dict[str, float]] = {}
        self.scored: list[Scored] = []  # this worker's
        self._scores_tokens = scores_tokens
        self._passes: list[tuple[Batch, Mems, dict[str, Any]]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            _wrapped(g.reducer, "losses", self._note_pass),
            _wrapped(g.reducer, "finish", self._note_gradients),
            _wrapped(g.state.optimizer, "step", self._note_update),
        ):
            yield

    def _note_pass(self, losses: Callable[..., Any], batch: Batch, mems: Mems) -> Any:
        if self._scores_tokens:
            self._passes.append((batch, mems, randomness.get_state(g.device)))
        return losses(batch, mems)

    def _note_gradients(self, finish: Callable[[], Tensor]) -> Tensor:
        """They are now summed and unscaled, and not yet clipped."""
        norm = finish()
        for name, p in _trained().items():
            grad_norm = 0.0 if p.grad is None else _norm(p.grad)
            self.parameters[name] = {"grad_norm": grad_norm, "update_norm": 0.0, "weight_norm": _norm(p)}
        self._score_tokens()
        return norm

    def _score_tokens(self) -> None:
        """Training gives only the sum. So each pass is done once more, with the same memory and the same dropout."""
        o, model = g.options, g.state.model
        shares = g.workers.share(o.batch_size, o.micro_batch_size).values()
        places = ((number, rows.start) for number in itertools.count(g.state.cursor) for rows in shares)
        buffers = {buffer: buffer.clone() for buffer in model.buffers()}  # which a pass in training mode may change
        with ExitStack() as stack, torch.no_grad(), randomness.keyed(g.device, "probing"), autocast(o, g.device):
            if o.compile:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for (batch, mems, generators), place in zip(self._passes, places, strict=False):
                randomness.set_state(g.device, generators)
                scores, _ = evaluation.score(batch, mems, accuracy=False, as_in_training=True)
                self.scored.append(Scored(*place, batch.inputs, batch.targets, scores[0]))
            for buffer, value in buffers.items():
                buffer.copy_(value)
        self._passes.clear()

    def _note_update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = {name: p.detach().to("cpu", copy=True) for name, p in _trained().items()}
        result = step(*args, **kwargs)
        for name, p in _trained().items():
            self.parameters[name]["update_norm"] = _norm(p.detach().cpu() - before[name])
        return result


def _trained() -> dict[str, Tensor]:
    return {name: p for name, p in g.state.model.network.named_parameters() if p.requires_grad}


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach().float()))

"""Watching one training step from inside: each token's loss, and each parameter's gradient and update."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from .. import g, randomness
from ..model.interface import Mems, autocast
from ..model.snapshot import Snapshot
from ..run import evaluation
from ..run.gradients import Micro
from ..run.metrics import Record
from ..text.batches import IGNORE
from ..text.places import Place, places_of_targets

_EXCERPT_TOKENS = 200  # of a row, around its worst token
_WORST_TOKENS = 5


class Probe:
    """Hooks into the reducer and the optimizer, so that it also works with an edited train_step()."""

    def __init__(self, scores_tokens: bool) -> None:
        self.parameters: dict[str, dict[str, float]] = {}
        self._rows: list[Record] = []  # this worker's, without those that are only padding
        self._scores_tokens = scores_tokens
        self._passes: list[tuple[Micro, Mems, dict[str, Any], Snapshot]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Inside, each of these methods is called through its hook, which gets the method as its first argument."""
        with ExitStack() as undo:
            for owner, name, hook in (
                (g.reducer, "losses", self._note_pass),
                (g.reducer, "finish", self._note_gradients),
                (g.state.optimizer, "step", self._note_update),
            ):
                method = getattr(owner, name)
                setattr(owner, name, functools.partial(hook, method))
                undo.callback(setattr, owner, name, method)
            yield

    def _note_pass(self, losses: Callable[..., Any], micro: Micro, mems: Mems) -> Any:
        if self._scores_tokens:
            self._passes.append((micro, mems, randomness.get_state(g.device), g.state.model.snapshot()))
        return losses(micro, mems)

    def _note_gradients(self, finish: Callable[[int], Any], n_targets: int) -> Any:
        """After finish(), the gradients are summed and unscaled, and not yet clipped."""
        result = finish(n_targets)
        for name, p in _trained().items():
            grad_norm = 0.0 if p.grad is None else _norm(p.grad)
            self.parameters[name] = {"grad_norm": grad_norm, "update_norm": 0.0, "weight_norm": _norm(p)}
        self._score_tokens()
        return result

    def _score_tokens(self) -> None:
        """Training gives only the summed loss, so repeat each forward pass with its memory, buffers and dropout."""
        o = g.options
        per_batch = math.ceil(o.batch_size / o.micro_batch_size)
        with ExitStack() as stack, torch.no_grad(), randomness.keyed(g.device, "probing"), autocast(o, g.device):
            if o.compile:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for micro, mems, generators, snapshot in self._passes:
                randomness.set_state(g.device, generators)
                with snapshot.visited():
                    scores, *_ = evaluation.score(micro.batch, mems, top5=False, as_in_training=True)
                batch = g.state.cursor + micro.number // per_batch
                for i, targets in enumerate(micro.batch.targets):
                    if (targets != IGNORE).any():
                        row = {"batch": batch, "row": micro.place * o.micro_batch_size + i, "length": len(targets)}
                        self._rows.append(row | _describe(micro.batch.inputs[i], targets, scores[0][i]))
        self._passes.clear()

    def _note_update(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before = {name: p.detach().to("cpu", copy=True) for name, p in _trained().items()}
        result = step(*args, **kwargs)
        for name, p in _trained().items():
            self.parameters[name]["update_norm"] = _norm(p.detach().cpu() - before[name])
        return result

    def gather_rows(self) -> list[Record]:
        """The step's rows, worst first. All workers call this, and the first one gets the rows."""
        rows = [row for of_worker in g.workers.gather(self._rows) for row in of_worker]
        if not g.workers.is_main:
            return []
        numbers = sorted({row["batch"] for row in rows})
        indices, places = places_of_targets(g.corpus, g.options, numbers)
        for row in rows:
            of_batch = indices[numbers.index(row["batch"])]  # [rows, T] indices into `places`
            of_row = of_batch[row["row"]].tolist() if row["row"] < len(of_batch) else []
            of_row = of_row[-row.pop("length") :]  # Batch.shortened() keeps a row's end
            row |= _sources(of_row, row["worst_tokens"][0]["position"], places)
        return sorted(rows, key=lambda row: math.inf if math.isnan(row["loss"]) else row["loss"], reverse=True)


def _describe(inputs: Tensor, targets: Tensor, losses: Tensor) -> Record:
    """One row's mean loss, its text, and its tokens with the highest losses."""
    decode = g.state.about.tokenizer.decode
    trained = (targets != IGNORE).nonzero()[:, 0]
    last = int(trained[-1])
    ids = [*inputs[: last + 1].tolist(), int(targets[last])]

    worst_first = trained[losses[trained].argsort(descending=True, stable=True)].tolist()
    worst_tokens = []
    for position in worst_first[:_WORST_TOKENS]:
        token, loss = int(targets[position]), float(losses[position])
        worst_tokens.append({"position": position, "id": token, "text": decode([token]), "loss": loss})

    begin = max(0, min(worst_first[0] - _EXCERPT_TOKENS // 2, len(ids) - _EXCERPT_TOKENS))
    return {
        "loss": float(losses[trained].double().mean()),
        "targets": len(trained),
        "text": decode(ids),
        "excerpt": decode(ids[begin : begin + _EXCERPT_TOKENS]),
        "worst_tokens": worst_tokens,
    }


def _sources(indices: list[int], worst: int, places: list[Place]) -> Record:
    """A row may span several files or chats. Its `file` is that of the token at position `worst`."""
    worst_first = dict.fromkeys(indices[worst : worst + 1] + indices)
    found = [places[index] for index in worst_first if 0 <= index < len(places)]
    return {"file": found[0].file if found else None, "sources": list(map(str, found))}


def _trained() -> dict[str, Tensor]:
    return {name: p for name, p in g.state.model.network.named_parameters() if p.requires_grad}


def _norm(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach().float()))

"""Dividing a step into micro-batches, and summing their gradients and losses over all workers."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .. import arithmetic, gpu
from ..model.interface import Mems, Output
from ..text.batches import Batch

if TYPE_CHECKING:
    from train import State


def checksum(tensors: list[Tensor]) -> Tensor:
    """The sum of all their elements' bits, as 32-bit integers: exact in any order, and far quicker than a hash.

    It lacks the sum's top bit, so that 0.0 and -0.0 give the same.
    """
    integers = {1: torch.uint8, 2: torch.int16}
    flat = [x.detach().reshape(-1).view(integers.get(x.itemsize, torch.int32)) for x in tensors]
    if len(flat) > 4 and gpu.is_used(flat[0]):  # few launches, and a copy of only a part at a time
        sums = [torch.cat(flat[i::4]).sum(dtype=torch.int32) for i in range(4)]
    else:
        sums = [x.sum(dtype=torch.int32) for x in flat]
    return torch.stack(sums).sum(dtype=torch.int32) & 0x7FFFFFFF


def _float32(x: float) -> float:
    return float(torch.tensor(x, dtype=torch.float32))


class Micro(NamedTuple):
    batch: Batch
    number: int  # among the step's micro-batches, on all workers
    place: int  # among those of one batch. Its rows, and so its mems, are the same in every step.
    is_last: bool  # of this worker


class Reducer:
    """For one worker, whose gradients add up in .grad. reducers.py has those for several."""

    def __init__(self, state: "State") -> None:
        self.state, self.workers, self.device = state, state.about.workers, state.about.device
        self.built_for = state.model
        self.params = [p for p in state.model.parameters() if p.requires_grad]
        self.extra_losses: dict[str, float] = {}  # the means from the last pass, beside its gradients
        self.checksum: str | None = None  # of those gradients, if they are finite
        saved = state.model.state_dict()
        self.buffer_names = [name for name, _ in state.model.network.named_buffers() if name in saved]

    def start(self, batches: list[Batch]) -> list[Micro]:
        """Begin a step. Returns this worker's micro-batches."""
        o = self.state.about.options
        per_batch = math.ceil(o.batch_size / o.micro_batch_size)
        my_rows = self.workers.share(o.batch_size, o.micro_batch_size)
        self._losses = torch.zeros(len(batches) * per_batch, device=self.device)
        self._extra: dict[tuple[int, str, int], Tensor] = {}  # by micro-batch, name, and a metric's targets
        for p in self.params:
            p.grad = None

        micros = []
        for segment, batch in enumerate(batches):
            for place, rows in my_rows.items():
                is_last = segment == len(batches) - 1 and place == max(my_rows)
                micros.append(Micro(batch.rows(rows), segment * per_batch + place, place, is_last))
        return micros

    def summing(self, micro: Micro) -> AbstractContextManager[None]:
        """Around a micro-batch's forward and backward pass."""
        return nullcontext()

    def losses(self, micro: Micro, mems: Mems) -> Output:
        """The model's losses(), with the extra ones summed over the targets too."""
        loss, mems, extra = self.forward(micro.batch, mems)
        return Output(loss, mems, {name: mean * micro.batch.n_targets for name, mean in extra.items()})

    def forward(self, batch: Batch, mems: Mems) -> Output:
        return self.state.model.losses(batch, mems)

    def tally(self, micro: Micro, loss: Tensor, extra: dict[str, Tensor]) -> None:
        self._losses[micro.number] = loss.detach()
        for name, value in extra.items():
            self._extra[micro.number, name, 0 if value.requires_grad else micro.batch.n_targets] = value.detach()[None]

    def finish(self, n_targets: int) -> tuple[float, float]:
        """Leave the unscaled sum in each .grad. Returns the mean loss and the gradient's norm, equal on all workers.

        The losses are added in the order of the micro-batches, whichever worker had them. A GPU is waited for here.
        """
        workers, n = self.workers, len(self._losses)
        total_norm = self.reduce()[None]
        halves = checksum(self.grads() or [total_norm])[None].view(torch.int16).float()  # which float32 holds exactly
        numbers = torch.cat([self._losses, total_norm, halves, *self._extra.values()]).tolist()
        losses, (norm, low, high), my_extra = numbers[:n], numbers[n : n + 3], numbers[n + 3 :]
        self.checksum = f"{int(high):04x}{int(low) & 0xFFFF:04x}" if math.isfinite(norm) else None
        *losses, norm, any_extra = workers.sum([*losses, norm if workers.is_main else 0.0, len(my_extra)])

        # A worker may lack a name that another has. A metric is a mean over the micro-batches that have it.
        mine = [(number, name, value, n) for (number, name, n), value in zip(self._extra, my_extra, strict=True)]
        extra = workers.pool(mine) if any_extra else {}
        self.extra_losses = {name: _float32(total / (n or n_targets)) for name, (total, n) in extra.items()}
        loss = _float32(arithmetic.total(losses) / n_targets)
        return loss, norm if math.isfinite(loss) else math.nan  # so that the guard skips the step

    def reduce(self) -> Tensor:
        """Returns the norm."""
        self.multiply(self.workers.size / self.state.loss_scale.value)  # DDP took the mean
        return self.norm()

    def grads(self) -> list[Tensor]:
        return [p.grad for p in self.params if p.grad is not None]

    def norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm(self.grads())

    def multiply(self, factor: float) -> None:
        if factor != 1:
            torch._foreach_mul_(self.grads(), factor)

"""Dividing a step into micro-batches, and summing their gradients and losses over all workers."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from .. import arithmetic
from ..model.interface import LanguageModel, Mems, Output
from ..text.batches import Batch

if TYPE_CHECKING:
    from train import State

FRACTION_BITS = 40  # of the 63 in a fixed-point gradient: steps of 9e-13, up to 8e6


class Micro(NamedTuple):
    batch: Batch
    number: int  # among the step's micro-batches, on all workers
    place: int  # among those of one batch. Its rows, and so its mems, are the same in every step.
    is_last: bool  # of this worker


class WithSpareParameter(torch.nn.Module):
    """If every parameter is used, DDP advises users to drop find_unused_parameters, which exact resume needs."""

    def __init__(self, model: LanguageModel, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.spare = torch.nn.Parameter(torch.zeros(1, device=device))

    def forward(self, batch: Batch, mems: Mems) -> Any:
        return self.model.losses(batch, mems)


class Reducer:
    """In floating point. With several workers that is DDP, which sums while the last backward pass runs."""

    def __init__(self, state: "State") -> None:
        self.state, self.workers, self.device = state, state.about.workers, state.about.device
        self.built_for = state.model
        self.model: torch.nn.Module = state.model  # or DDP around it, from the first step on
        self.params = [p for p in state.model.parameters() if p.requires_grad]
        self.extra_losses: dict[str, float] = {}  # the means from the last pass, beside its gradients
        saved = state.model.state_dict()
        self.buffer_names = [name for name, _ in state.model.network.named_buffers() if name in saved]

    def start(self, batches: list[Batch]) -> list[Micro]:
        """Begin a step. Returns this worker's micro-batches."""
        o = self.state.about.options
        per_batch = math.ceil(o.batch_size / o.micro_batch_size)
        my_rows = self.workers.share(o.batch_size, o.micro_batch_size)
        self._losses = torch.zeros(len(batches) * per_batch, device=self.device)
        self._extra: dict[tuple[int, str], Tensor] = {}
        for p in self.params:
            p.grad = None
        self.prepare()

        micros = []
        for segment, batch in enumerate(batches):
            for place, rows in my_rows.items():
                is_last = segment == len(batches) - 1 and place == max(my_rows)
                micros.append(Micro(batch.rows(rows), segment * per_batch + place, place, is_last))
        return micros

    def prepare(self) -> None:
        if self.workers.size > 1 and self.model is self.state.model:
            self.model = DistributedDataParallel(
                WithSpareParameter(self.state.model, self.device),
                process_group=self.workers.gradient_group(self.device),
                init_sync=False,  # the weights are equal already
                # Otherwise DDP re-sorts its buckets after a process's first step. That changes the order of
                # its sums, so the first step after a resume would differ from the unbroken run's.
                find_unused_parameters=True,
            )

    @contextmanager
    def summing(self, micro: Micro) -> Iterator[None]:
        if not isinstance(self.model, DistributedDataParallel):
            yield
            return
        try:
            with nullcontext() if micro.is_last else self.model.no_sync():
                yield
        except RuntimeError as error:
            if "gloo" in str(error):  # DDP talks inside the backward pass, among the model's own errors
                raise self.workers.lost_another(error) from None
            raise

    def losses(self, micro: Micro, mems: Mems) -> Output:
        """The model's losses(), through DDP if there is one, with the extra ones summed over the targets too."""
        forward = self.model if isinstance(self.model, DistributedDataParallel) else self.state.model.losses
        loss, mems, extra = forward(micro.batch, mems)
        return Output(loss, mems, {name: mean * micro.batch.n_targets for name, mean in extra.items()})

    def tally(self, micro: Micro, loss: Tensor, extra: dict[str, Tensor]) -> None:
        self._losses[micro.number] = loss.detach()
        self._extra |= {(micro.number, name): value.detach().reshape(1) for name, value in extra.items()}

    def finish(self, n_targets: int) -> tuple[float, float]:
        """Leave the unscaled sum in each .grad. Returns the mean loss and the gradient's norm, equal on all workers.

        The losses are added in the order of the micro-batches, whichever worker had them. A GPU is waited for here.
        """
        self.share_buffers()
        workers, n = self.workers, len(self._losses)
        numbers = torch.cat([self._losses, self.reduce()[None], *self._extra.values()]).tolist()
        losses, norm, my_extra = numbers[:n], numbers[n], numbers[n + 1 :]
        *losses, norm, any_extra = workers.sum([*losses, norm if workers.is_main else 0.0, len(my_extra)])

        extra = defaultdict(list)
        if any_extra:  # a worker may lack a name that another has, so the names travel too
            by_worker = workers.gather(list(zip(self._extra, my_extra, strict=True)), everywhere=True)
            for (_, name), value in sorted(entry for entries in by_worker for entry in entries):
                extra[name].append(value)

        def mean(sums: list[float]) -> float:
            return float(torch.tensor(arithmetic.total(sums) / n_targets, dtype=torch.float32))

        self.extra_losses = {name: mean(sums) for name, sums in extra.items()}
        loss = mean(losses)
        return loss, norm if math.isfinite(loss) else math.nan  # so that the guard skips the step

    def share_buffers(self) -> None:
        """A checkpoint has the first worker's buffers, so all must go on with those."""
        workers = self.workers
        for name in self.buffer_names if workers.size > 1 else ():
            group = workers.gradient_group(self.device)
            buffer = self.state.model.network.get_buffer(name)
            workers.talk(functools.partial(dist.broadcast, buffer, 0, group))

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


class ExactReducer(Reducer):
    """In 64-bit fixed point. Integer sums do not depend on their order, and so not on who added what."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        sizes = [p.numel() for p in self.params]
        self.total = torch.zeros(sum(sizes) + 1, dtype=torch.int64, device=state.about.device)
        *self.sums, self.out_of_range = self.total.split([*sizes, 1])

    def prepare(self) -> None:
        self.total.zero_()

    @contextmanager
    def summing(self, micro: Micro) -> Iterator[None]:
        yield
        n = len(self._losses)
        self.multiply(2.0**FRACTION_BITS / self.state.loss_scale.value)
        bounds: list[Tensor] = []
        for p, total in zip(self.params, self.sums, strict=True):
            if p.grad is not None:
                bounds += p.grad.aminmax()
                total += p.grad.round_().flatten().long()
                p.grad = None
        # n of these must not overflow when they are added. The test also fails for inf and nan.
        self.out_of_range += ~(torch.stack(bounds).abs().max() < 2.0**63 / (n + 1))

    def reduce(self) -> Tensor:
        workers = self.workers
        if workers.size > 1:
            workers.talk(lambda: dist.all_reduce(self.total, group=workers.gradient_group(self.device)))
        for p, total in zip(self.params, self.sums, strict=True):
            p.grad = total.view(p.shape).to(p.dtype)
        self.multiply(2.0**-FRACTION_BITS)
        return torch.where(self.out_of_range[0] > 0, torch.inf, self.norm())


def make_reducer(state: "State") -> Reducer:
    o = state.about.options
    n_micro = math.ceil(o.batch_size / o.micro_batch_size)
    has_idle_workers = n_micro < state.about.workers.size  # DDP would wait for them
    return ExactReducer(state) if o.exact_reduce or has_idle_workers else Reducer(state)

"""Summing the gradients of several workers: in floating point, or exactly."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..model.interface import LanguageModel, Mems, Output
from ..text.batches import Batch
from .gradients import Micro, Reducer

if TYPE_CHECKING:
    from train import State

FRACTION_BITS = 40  # of the 63 in a fixed-point gradient: steps of 9e-13, up to 8e6


class WithSpareParameter(torch.nn.Module):
    """If every parameter is used, DDP advises users to drop find_unused_parameters, which exact resume needs."""

    def __init__(self, model: LanguageModel, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.spare = torch.nn.Parameter(torch.zeros(1, device=device))

    def forward(self, batch: Batch, mems: Mems) -> Any:
        return self.model.losses(batch, mems)


class _AcrossWorkers(Reducer):
    workers: Any  # a Distributed, if there are several

    def finish(self, n_targets: int) -> tuple[float, float]:
        """A checkpoint has the first worker's buffers, so all must go on with those."""
        for name in self.buffer_names if self.workers.size > 1 else ():
            buffer = self.state.model.network.get_buffer(name)
            self.workers.talk(dist.broadcast, buffer, 0, self.workers.gradient_group(self.device))
        return super().finish(n_targets)


class DDPReducer(_AcrossWorkers):
    """DDP sums while the last backward pass runs."""

    @functools.cached_property  # made in the first step, after a script's changes
    def model(self) -> DistributedDataParallel:
        return DistributedDataParallel(
            WithSpareParameter(self.state.model, self.device),
            process_group=self.workers.gradient_group(self.device),
            init_sync=False,  # the weights are equal already
            # Otherwise DDP re-sorts its buckets after a process's first step. That changes the order of
            # its sums, so the first step after a resume would differ from the unbroken run's.
            find_unused_parameters=True,
        )

    @contextmanager
    def summing(self, micro: Micro) -> Iterator[None]:
        try:
            with nullcontext() if micro.is_last else self.model.no_sync():
                yield
        except RuntimeError as error:
            if "gloo" in str(error):  # DDP talks inside the backward pass, among the model's own errors
                raise self.workers.lost_another(error) from None
            raise

    def forward(self, batch: Batch, mems: Mems) -> Output:
        return self.model(batch, mems)


class ExactReducer(_AcrossWorkers):
    """In 64-bit fixed point. Integer sums do not depend on their order, and so not on who added what."""

    def __init__(self, state: "State") -> None:
        super().__init__(state)
        sizes = [p.numel() for p in self.params]
        self.total = torch.zeros(sum(sizes) + len(sizes) + 1, dtype=torch.int64, device=state.about.device)
        *self.sums, self.users, self.out_of_range = self.total.split([*sizes, len(sizes), 1])

    def start(self, batches: list[Batch]) -> list[Micro]:
        self.total.zero_()
        self.used: set[Tensor] = set()  # the parameters that have had a gradient on this worker
        return super().start(batches)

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
                self.used.add(p)
        # n of these must not overflow when they are added. The test also fails for inf and nan.
        self.out_of_range += ~(torch.stack(bounds).abs().max() < 2.0**63 / (n + 1))

    def reduce(self) -> Tensor:
        workers = self.workers
        is_used = [p in self.used or self.state.about.options.decay_all for p in self.params]
        self.users += 1 if all(is_used) else torch.tensor(is_used, device=self.device)
        if workers.size > 1:
            workers.talk(dist.all_reduce, self.total, group=workers.gradient_group(self.device))
        if not all(is_used):  # only then is a GPU waited for
            is_used = self.users.tolist()
        for p, total, has_gradient in zip(self.params, self.sums, is_used, strict=True):
            p.grad = total.view(p.shape).to(p.dtype) if has_gradient else None
        self.multiply(2.0**-FRACTION_BITS)
        return torch.where(self.out_of_range[0] > 0, torch.inf, self.norm())

"""Summing the micro-batches' gradients over all workers."""

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..model.interface import LanguageModel, Mems, Output
from ..text.batches import Batch
from .state import State

FRACTION_BITS = 40  # of the 63 in a fixed-point gradient: steps of 9e-13, up to 8e6


class WithSpareParameter(torch.nn.Module):
    """If every parameter is used, DDP advises users to drop find_unused_parameters, which exact resume needs."""

    def __init__(self, model: LanguageModel, device: torch.device) -> None:
        super().__init__()
        self.model = model
        self.spare = torch.nn.Parameter(torch.zeros(1, device=device))

    def forward(self, *inputs: Any, losses: bool = False) -> Any:
        return self.model.losses(*inputs) if losses else self.model(*inputs)


class Reducer:
    """In floating point. With several workers that is DDP, which sums while the last backward pass runs."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.built_for = state.model
        self.model: torch.nn.Module = state.model  # or DDP around it, from the first step on
        self.params = [p for p in state.model.parameters() if p.requires_grad]
        self.extra_losses: dict[str, float] = {}  # the means from the last pass, beside its gradients
        saved = state.model.state_dict()
        self.buffer_names = [name for name, _ in state.model.network.named_buffers() if name in saved]

    def start(self) -> None:
        for p in self.params:
            p.grad = None
        if self.state.workers.size > 1 and self.model is self.state.model:
            self.model = DistributedDataParallel(
                WithSpareParameter(self.state.model, self.state.device),
                process_group=self.state.workers.gradient_group(self.state.device),
                init_sync=False,  # the weights are equal already
                # Otherwise DDP re-sorts its buckets after a process's first step. That changes the order of
                # its sums, so the first step after a resume would differ from the unbroken run's.
                find_unused_parameters=True,
            )

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        if not isinstance(self.model, DistributedDataParallel):
            yield
            return
        try:
            with nullcontext() if last else self.model.no_sync():
                yield
        except RuntimeError as error:
            if "gloo" in str(error):  # DDP talks inside the backward pass, among the model's own errors
                raise self.state.workers.lost_another(error) from None
            raise

    def losses(self, batch: Batch, mems: Mems) -> Output:
        """The model's losses(), through DDP if there is one."""
        if isinstance(self.model, DistributedDataParallel):
            return self.model(batch, mems, losses=True)
        return self.state.model.losses(batch, mems)

    def share_buffers(self) -> None:
        """A checkpoint has the first worker's buffers, so all must go on with those."""
        workers = self.state.workers
        for name in self.buffer_names if workers.size > 1 else ():
            group = workers.gradient_group(self.state.device)
            buffer = self.state.model.network.get_buffer(name)
            workers.talk(functools.partial(dist.broadcast, buffer, 0, group))

    def finish(self) -> Tensor:
        """Leave the unscaled sum in each .grad, and return its norm."""
        self.share_buffers()
        self.multiply(self.state.workers.size / self.state.loss_scale.value)  # DDP took the mean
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

    def __init__(self, state: State) -> None:
        super().__init__(state)
        sizes = [p.numel() for p in self.params]
        self.total = torch.zeros(sum(sizes) + 1, dtype=torch.int64, device=state.device)
        *self.sums, self.out_of_range = self.total.split([*sizes, 1])

    def start(self) -> None:
        self.total.zero_()
        for p in self.params:
            p.grad = None

    @contextmanager
    def micro_batch(self, last: bool) -> Iterator[None]:
        yield
        o = self.state.options
        n = math.ceil(o.batch_size / o.micro_batch_size) * self.state.plateau.segments
        self.multiply(2.0**FRACTION_BITS / self.state.loss_scale.value)
        bounds: list[Tensor] = []
        for p, total in zip(self.params, self.sums, strict=True):
            if p.grad is not None:
                bounds += p.grad.aminmax()
                total += p.grad.round_().flatten().long()
                p.grad = None
        # n of these must not overflow when they are added. The test also fails for inf and nan.
        self.out_of_range += ~(torch.stack(bounds).abs().max() < 2.0**63 / (n + 1))

    def finish(self) -> Tensor:
        self.share_buffers()
        workers = self.state.workers
        if workers.size > 1:
            workers.talk(lambda: dist.all_reduce(self.total, group=workers.gradient_group(self.state.device)))
        for p, total in zip(self.params, self.sums, strict=True):
            p.grad = total.view(p.shape).to(p.dtype)
        self.multiply(2.0**-FRACTION_BITS)
        return torch.where(self.out_of_range[0] > 0, torch.inf, self.norm())


def make_reducer(state: State) -> Reducer:
    o = state.options
    has_idle_workers = math.ceil(o.batch_size / o.micro_batch_size) < state.workers.size  # DDP would wait for them
    return ExactReducer(state) if o.exact_reduce or has_idle_workers else Reducer(state)

"""A step's losses, from all micro-batches of all workers."""

from collections import defaultdict

import torch
from torch import Tensor

from .. import arithmetic
from .workers import Workers


class Tally:
    """The sums are taken in the order of the micro-batches, so that they do not depend on which worker had which."""

    def __init__(self, micro_batches: int, device: torch.device) -> None:
        self._losses = torch.zeros(micro_batches, device=device)
        self._extra: dict[tuple[int, str], Tensor] = {}

    def add(self, index: int, loss: Tensor, extra: dict[str, Tensor]) -> None:
        """A micro-batch's losses, each summed over its targets."""
        self._losses[index] = loss.detach()
        self._extra |= {(index, name): value.detach().reshape(1) for name, value in extra.items()}

    def collect(self, workers: Workers, n_targets: int, grad_norm: Tensor) -> tuple[float, dict[str, float], float]:
        """The mean loss, the mean extra losses and the gradient's norm, equal on all workers. The step waits here."""
        n = len(self._losses)
        numbers = torch.cat([self._losses, grad_norm[None], *self._extra.values()]).tolist()
        losses, norm, my_extra = numbers[:n], numbers[n], numbers[n + 1 :]
        *losses, norm, any_extra = workers.sum([*losses, norm if workers.is_main else 0.0, len(my_extra)])

        extra = defaultdict(list)
        if any_extra:  # a worker may lack a name that another has, so the names travel too
            by_worker = workers.gather(list(zip(self._extra, my_extra, strict=True)), everywhere=True)
            for (_, name), value in sorted(entry for entries in by_worker for entry in entries):
                extra[name].append(value)

        def mean(sums: list[float]) -> float:
            return float(torch.tensor(arithmetic.total(sums) / n_targets, dtype=torch.float32))

        return mean(losses), {name: mean(sums) for name, sums in extra.items()}, norm

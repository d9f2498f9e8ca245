"""The little of torch.optim.Optimizer that our own optimizers need.

Creating any torch.optim.Optimizer imports torch's compiler, which adds seconds to every start.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Optimizer:
    """One parameter group, with state made up front: a zero tensor per parameter and moment."""

    def __init__(self, params: Iterable[Tensor], moments: tuple[str, ...], **settings: Any) -> None:
        self.params = list(params)
        self.param_groups: list[dict[str, Any]] = [{"params": self.params, "step": 0, **settings}]
        self.state = {p: {name: torch.zeros_like(p) for name in moments} for p in self.params}

    def step(self) -> None:
        raise NotImplementedError

    def grads(self, params: list[Tensor]) -> list[Tensor]:
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in params]

    def moment(self, name: str, params: list[Tensor]) -> list[Tensor]:
        return [self.state[p][name] for p in params]

    def update_moments(self, params: list[Tensor], grads: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Adam's running means of the gradients and of their squares."""
        beta1, beta2 = self.param_groups[0]["betas"]
        m, v = self.moment("exp_avg", params), self.moment("exp_avg_sq", params)
        torch._foreach_lerp_(m, grads, 1 - beta1)
        torch._foreach_mul_(v, beta2)
        torch._foreach_addcmul_(v, grads, grads, 1 - beta2)
        return m, v

    def state_dict(self) -> dict[str, Any]:
        """In the layout of torch.optim."""
        group = {**self.param_groups[0], "params": list(range(len(self.params)))}
        return {"state": {i: self.state[p] for i, p in enumerate(self.params)}, "param_groups": [group]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.param_groups[0].update(saved["param_groups"][0], params=self.params)
        for i, p in enumerate(self.params):
            self.state[p] = {name: value.to(p.device, copy=True) for name, value in saved["state"][i].items()}

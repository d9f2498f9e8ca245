"""The little of torch.optim.Optimizer that our own optimizers need.

Creating any torch.optim.Optimizer imports torch's compiler, which adds seconds to every start.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

Group = dict[str, Any]  # "params", and settings such as "lr"


def has_modes(optimizer: Any) -> bool:
    """A schedule-free optimizer trains with one set of weights, and its eval() puts others in their place."""
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


class Optimizer:
    """Parameter groups as in torch.optim. The state is made up front: a zero tensor per parameter and moment."""

    def __init__(
        self, params: Iterable[Tensor] | Iterable[Group], moments: tuple[str, ...], updates_all: bool, **settings: Any
    ) -> None:
        self.updates_all = updates_all
        self.moment_names = moments
        self.defaults = {"step": 0, **settings}
        self.params: list[Tensor] = []  # of all groups
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        given: list[Any] = list(params)
        are_groups = given and isinstance(given[0], dict)
        for group in given if are_groups else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, group: Group) -> None:
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        if any(p in self.state for p in params):
            raise ValueError("a parameter is in two groups. Keep it in one.")
        self.param_groups.append(self.defaults | group | {"params": params})
        self.params += params
        for p in params:
            self.state[p] = {name: torch.zeros_like(p) for name in self.moment_names}

    def step(self) -> None:
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self.params:
            if set_to_none:
                p.grad = None
            elif p.grad is not None:
                p.grad.zero_()

    def to_update(self, group: Group) -> list[Tensor]:
        """A parameter without a gradient stays as it is, as in torch.optim, unless `updates_all`."""
        return [p for p in group["params"] if p.grad is not None or self.updates_all]

    def grads(self, params: list[Tensor]) -> list[Tensor]:
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in params]

    def moment(self, name: str, params: list[Tensor]) -> list[Tensor]:
        return [self.state[p][name] for p in params]

    def update_moments(
        self, params: list[Tensor], grads: list[Tensor], group: Group
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Adam's running means of the gradients and of their squares."""
        beta1, beta2 = group["betas"]
        m, v = self.moment("exp_avg", params), self.moment("exp_avg_sq", params)
        torch._foreach_lerp_(m, grads, 1 - beta1)
        torch._foreach_mul_(v, beta2)
        torch._foreach_addcmul_(v, grads, grads, 1 - beta2)
        return m, v

    def state_dict(self) -> dict[str, Any]:
        """In the layout of torch.optim."""
        index = {p: i for i, p in enumerate(self.params)}
        groups = [group | {"params": [index[p] for p in group["params"]]} for group in self.param_groups]
        return {"state": {i: self.state[p] for p, i in index.items()}, "param_groups": groups}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            group.update(saved_group, params=group["params"])
        for i, p in enumerate(self.params):
            self.state[p] = {name: value.to(p.device, copy=True) for name, value in saved["state"][i].items()}

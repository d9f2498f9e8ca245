"""LAMB (You et al. 2020): Adam's direction, scaled for each tensor by |weights| / |direction|."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .. import gpu
from ..arithmetic import power
from .base import Group, Optimizer


class Lamb(Optimizer):
    """Both forms in common use.

                            apex=False (Transformer-XL recipes)   apex=True (apex's FusedLAMB)
    bias correction         no                                    yes
    weight norm             capped at 10                          as it is
    global gradient norm    as it is                              clipped to 1
    trust ratio applies     always                                only with weight decay

    An update is proportional to the weight norm, so a tensor that starts at zero would stay near it. `floor` is
    the least that the norm counts as: the lower bound of the paper's φ.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        apex: bool = False,
        floor: float = 0.0,
        updates_all: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, ("exp_avg", "exp_avg_sq"), updates_all, **settings)
        self.apex, self.floor = apex, floor

    @torch.no_grad()
    def step(self) -> None:
        excess = norms(self.grads(self.params)).norm().clamp(min=1.0) if self.apex else None
        for group in self.param_groups:
            group["step"] += 1
            if params := self.to_update(group):
                self._update(params, group, excess)

    def _update(self, params: list[Tensor], group: Group, excess: Tensor | None) -> None:
        beta1, beta2 = group["betas"]
        decay = group["weight_decay"]
        grads = self.grads(params)
        if excess is not None:
            grads = list(torch._foreach_div(grads, excess))
        m, v = self.update_moments(params, grads, group)

        # direction = m / (sqrt(v) + eps) + decay * weights, built in one buffer
        direction = torch._foreach_sqrt(v)
        if self.apex:
            torch._foreach_div_(direction, power(1 - power(beta2, group["step"]), 0.5))
        torch._foreach_add_(direction, group["eps"])
        torch._foreach_reciprocal_(direction)
        torch._foreach_mul_(direction, m)
        if self.apex:
            torch._foreach_div_(direction, 1 - power(beta1, group["step"]))
        if decay:
            torch._foreach_add_(direction, params, alpha=decay)

        if decay or not self.apex:
            w = norms(params).clamp(min=self.floor, max=None if self.apex else 10.0)
            d = norms(direction)
            trust = torch.where((w > 0) & (d > 0), w / d, 1.0)
            if gpu.is_used(trust):
                from .. import gpu_forms

                gpu_forms.add_scaled(params, direction, trust, -group["lr"])
            else:
                torch._foreach_addcmul_(params, direction, trust.unbind(), -group["lr"])
        else:
            torch._foreach_add_(params, direction, alpha=-group["lr"])


def norms(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))

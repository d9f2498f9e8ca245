"""LAMB (You et al. 2020): Adam's direction, scaled for each tensor by |weights| / |direction|."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .base import Optimizer


class Lamb(Optimizer):
    """Both forms in common use.

                            apex=False (Transformer-XL recipes)   apex=True (apex's FusedLAMB)
    bias correction         no                                    yes
    weight norm             capped at 10                          as it is
    global gradient norm    as it is                              clipped to 1
    trust ratio applies     always                                only with weight decay
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        apex: bool = False,
    ) -> None:
        super().__init__(params, ("exp_avg", "exp_avg_sq"), lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        self.apex = apex

    @torch.no_grad()
    def step(self) -> None:
        group = self.param_groups[0]
        group["step"] += 1
        (beta1, beta2), decay = group["betas"], group["weight_decay"]
        params, grads = self.params, self.grads(self.params)
        if self.apex:
            grads = list(torch._foreach_div(grads, norms(grads).norm().clamp(min=1.0)))
        m, v = self.update_moments(params, grads)

        # direction = m / (sqrt(v) + eps) + decay * weights, built in one buffer
        direction = torch._foreach_sqrt(v)
        if self.apex:
            torch._foreach_div_(direction, (1 - beta2 ** group["step"]) ** 0.5)
        torch._foreach_add_(direction, group["eps"])
        torch._foreach_reciprocal_(direction)
        torch._foreach_mul_(direction, m)
        if self.apex:
            torch._foreach_div_(direction, 1 - beta1 ** group["step"])
        if decay:
            torch._foreach_add_(direction, params, alpha=decay)

        if decay or not self.apex:
            w, d = norms(params), norms(direction)
            trust = torch.where((w > 0) & (d > 0), (w if self.apex else w.clamp(max=10.0)) / d, 1.0)
            torch._foreach_addcmul_(params, direction, trust.unbind(), -group["lr"])
        else:
            torch._foreach_add_(params, direction, alpha=-group["lr"])


def norms(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors)))

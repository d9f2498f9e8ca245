"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the layers' matrices, and AdamW for the rest.

torch.optim.Muon takes matrices only and iterates in bfloat16, which most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from .base import Optimizer

SOFTMAX_RATE = 0.2  # the softmax's weights learn at this part of the rate


def orthogonalise(x: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in x [N, rows ≤ columns, columns] toward 1, by Newton-Schulz."""
    x = x.bfloat16() if x.is_cuda else x
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(Optimizer):
    def __init__(
        self,
        named: Mapping[str, Tensor],
        lr: float,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(named.values(), ("exp_avg",), **settings)
        self.by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)  # orthogonalised together
        self.others, self.rates = [], []
        tied = not any("out_tables" in name for name in named)
        for name, p in named.items():
            if p.dim() == 2 and (".layers." in f".{name}" or ".h." in name):
                self.by_shape[p.shape].append(p)
            else:
                self.others.append(p)
                only_embeds = "vocabulary.tables" in name and not tied
                self.rates.append(1.0 if p.dim() == 1 or only_embeds else SOFTMAX_RATE)
                self.state[p]["exp_avg_sq"] = torch.zeros_like(p)

    @torch.no_grad()
    def step(self) -> None:
        group = self.param_groups[0]
        group["step"] += 1
        for (rows, columns), params in self.by_shape.items():
            grads, m = self.grads(params), self.moment("exp_avg", params)
            torch._foreach_lerp_(m, grads, 1 - group["momentum"])
            x = torch.stack(torch._foreach_lerp(grads, m, group["momentum"]))  # Nesterov
            x = orthogonalise(x.mT).mT if rows > columns else orthogonalise(x)
            self.decay(params, [group["lr"]] * len(params))
            torch._foreach_add_(params, x.float().unbind(), alpha=-group["lr"] * max(1, rows / columns) ** 0.5)
        if self.others:
            (beta1, beta2), rates = group["betas"], [group["lr"] * rate for rate in self.rates]
            m, v = self.update_moments(self.others, self.grads(self.others))
            root = torch._foreach_sqrt(torch._foreach_div(v, 1 - beta2 ** group["step"]))
            torch._foreach_add_(root, group["eps"])
            self.decay(self.others, rates)
            torch._foreach_addcdiv_(self.others, m, root, [-lr / (1 - beta1 ** group["step"]) for lr in rates])

    def decay(self, params: list[Tensor], rates: list[float]) -> None:
        if decay := self.param_groups[0]["weight_decay"]:
            torch._foreach_mul_(params, [1 - lr * decay for lr in rates])

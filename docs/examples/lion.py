"""Lion (Chen et al. 2023): python train.py --optim=docs/examples/lion.py:Lion --lr=0.001"""

import torch


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr, betas=(0.9, 0.99), weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for p in group["params"]:
                if p.grad is None:
                    continue
                momentum = self.state[p].setdefault("momentum", torch.zeros_like(p))
                p.mul_(1 - lr * group["weight_decay"])
                p.sub_(momentum.lerp(p.grad, 1 - beta1).sign(), alpha=lr)
                momentum.lerp_(p.grad, 1 - beta2)

"""The fused kernels of torch.optim.Adam and AdamW, written out."""

import functools

import torch
from torch import Tensor

from .basic import addcdiv, addcmul, div, lerp
from .functions import power, sqrt
from .rules import refuse, replaces


@functools.lru_cache(16)
def _bias_correction(beta: float, step: float) -> float:
    return 1 - float(power(torch.tensor(beta, dtype=torch.float64), step))


def _step(
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    mean_squares: list[Tensor],
    greatest_mean_squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    is_decoupled: bool,
    **variants: bool | Tensor | None,
) -> None:
    for name, value in variants.items():
        if value is not None and value is not False:
            refuse(f"Adam with {name}")
    lr = float(lr)
    for p, grad, m, v, step in zip(params, grads, means, mean_squares, torch.stack(steps).tolist(), strict=True):
        if weight_decay and is_decoupled:
            p.mul_(1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + p * weight_decay
        lerp(m, grad, 1 - beta1, out=m)
        addcmul(v.mul_(beta2), grad, grad, value=1 - beta2, out=v)
        root = sqrt(div(v, _bias_correction(beta2, step))).add_(eps)
        addcdiv(p, m, root, value=-lr / _bias_correction(beta1, step), out=p)


replaces("_fused_adam_", any_type=True)(functools.partial(_step, is_decoupled=False))
replaces("_fused_adamw_", any_type=True)(functools.partial(_step, is_decoupled=True))

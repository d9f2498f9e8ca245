"""Muon (Jordan et al. 2024): momentum, orthogonalised, for the layers' matrices, and AdamW for the rest.

torch.optim.Muon takes matrices only and iterates in bfloat16, which most CPUs emulate slowly.
"""

import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..arithmetic import is_portable, power
from ..model import contract
from ..model.interface import LanguageModel
from .base import Group, Optimizer

SOFTMAX_RATE = 0.2  # the softmax's weights, and other matrices that AdamW takes, learn at this part of the rate
_LINEAR = nn.Linear | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase
_MATMUL = re.compile("(Mm|Addmm|Bmm|Baddbmm|Mv|Addmv|Linear)Backward")  # in autograd's graph


def orthogonalise(x: Tensor, steps: int = 5) -> Tensor:
    """Push the singular values of each matrix in x [N, rows ≤ columns, columns] toward 1, by Newton-Schulz."""
    if x.is_cuda and not is_portable() and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def adam_rates(model: LanguageModel, o: Namespace) -> dict[Tensor, float]:
    """The parameters that are no linear maps in the model's blocks, each with its part of the learning rate."""
    named = dict(model.network.named_parameters())
    hidden = {p for block in model.blocks() for p in block.parameters() if p.dim() == 2 and p.requires_grad}
    if o.muon_matrices == "linear":
        hidden -= _tables(hidden, model, o)
    tied = not any("out_tables" in name for name in named)  # as Vocabulary names them
    rates: dict[Tensor, float] = {}
    for name, p in named.items():
        is_look_up = "vocabulary.layer_tables" in name or name in ("ngrams.bigrams", "ngrams.copy_gates")
        only_embeds = is_look_up or ("vocabulary.tables" in name and not tied)
        if p not in hidden:
            rates[p] = 1.0 if p.dim() <= 1 or only_embeds else SOFTMAX_RATE
    return rates


def _tables(matrices: set[nn.Parameter], model: LanguageModel, o: Namespace) -> set[nn.Parameter]:
    """Those that are no linear maps, such as Mamba's decay rates: a forward pass uses them, and in no matmul."""
    matrices = matrices - {p for module in model.modules() if isinstance(module, _LINEAR) for p in module.parameters()}
    nodes = list(contract.graph(model, o)) if matrices else []
    used = {getattr(node, "variable", None) for node in nodes}
    operands = [operand for node in nodes if _MATMUL.match(node.name()) for operand in _inputs(node)]
    return (matrices & used) - set(map(_parameter_behind, operands))


def _parameter_behind(node: Any) -> Any:
    """The parameter from which alone an operand is computed, as by a transposition or a cast. Else None."""
    while len(inputs := _inputs(node)) == 1:
        (node,) = inputs
    return getattr(node, "variable", None)


def _inputs(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]


class Muon(Optimizer):
    """`for_adam` comes from adam_rates(). Every other matrix is orthogonalised."""

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group],
        lr: float,
        momentum: float = 0.9,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        for_adam: Mapping[Tensor, float] | None = None,
        updates_all: bool = False,
    ) -> None:
        self._for_adam = for_adam or {}
        self.by_shape: dict[torch.Size, list[Tensor]] = defaultdict(list)  # orthogonalised together
        self.others: dict[Tensor, float] = {}  # for AdamW, each with its part of the rate
        settings = {"lr": lr, "momentum": momentum, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, ("exp_avg",), updates_all, **settings)

    def add_param_group(self, group: Group) -> None:
        super().add_param_group(group)
        for p in self.param_groups[-1]["params"]:
            if p.dim() == 2 and p not in self._for_adam:
                self.by_shape[p.shape].append(p)
            else:
                self.others[p] = self._for_adam.get(p, 1.0)
                self.state[p]["exp_avg_sq"] = torch.zeros_like(p)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            group["step"] += 1
            members = set(self.to_update(group))
            for alike in self.by_shape.values():
                if params := [p for p in alike if p in members]:
                    self._muon(params, group)
            if rates := {p: rate for p, rate in self.others.items() if p in members}:
                self._adamw(list(rates), [group["lr"] * rate for rate in rates.values()], group)

    def _muon(self, params: list[Tensor], group: Group) -> None:
        rows, columns = params[0].shape
        grads, m = self.grads(params), self.moment("exp_avg", params)
        torch._foreach_lerp_(m, grads, 1 - group["momentum"])
        x = torch.stack(torch._foreach_lerp(grads, m, group["momentum"]))  # Nesterov
        x = orthogonalise(x.mT).mT if rows > columns else orthogonalise(x)
        self.decay(params, [group["lr"]] * len(params), group)
        torch._foreach_add_(params, x.float().unbind(), alpha=-group["lr"] * power(max(1, rows / columns), 0.5))

    def _adamw(self, params: list[Tensor], rates: list[float], group: Group) -> None:
        beta1, beta2 = group["betas"]
        m, v = self.update_moments(params, self.grads(params), group)
        root = torch._foreach_sqrt(torch._foreach_div(v, 1 - power(beta2, group["step"])))
        torch._foreach_add_(root, group["eps"])
        self.decay(params, rates, group)
        bias_correction = 1 - power(beta1, group["step"])
        torch._foreach_addcdiv_(params, m, root, [-lr / bias_correction for lr in rates])

    def decay(self, params: list[Tensor], rates: list[float], group: Group) -> None:
        if decay := group["weight_decay"]:
            torch._foreach_mul_(params, [1 - lr * decay for lr in rates])

    def describe(self) -> str:
        matrices = [p for alike in self.by_shape.values() for p in alike]
        return (
            f"Muon orthogonalises {len(matrices)} of {len(self.params)} tensors "
            f"({sum(p.numel() for p in matrices):,} parameters), and AdamW takes the other {len(self.others)} "
            f"({sum(p.numel() for p in self.others):,})"
        )

"""Transformer-XL's two linear layers with a shortcut. A hook sees what it would on nn.Linear, and changes no bit."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks) or bool(nn.modules.module._has_any_global_hook()) or "forward" in vars(module)


class QKV(nn.Linear):
    """Queries, keys and values, in that order. Attention calls parts(), and forward() only for a hook's sake."""

    def parts(self, x: Tensor, mem: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The queries of x, its keys and values, and those of the memory, which needs no queries."""
        width = self.out_features // 3
        w_q, w_kv = self.weight.split([width, 2 * width])
        return F.linear(x, w_q), F.linear(x, w_kv), None if mem is None else F.linear(mem, w_kv)

    def forward(self, input: Tensor) -> Tensor:
        q, kv, _ = self.parts(input, None)
        y = torch.cat([q, kv], dim=-1)
        return y if self.bias is None else y + self.bias


class ScaledLinear(nn.Linear):
    """linear(scale * input). The matmul applies dropout's factor for free, so a hook sees the input without it."""

    def forward(self, input: Tensor, scale: float = 1.0) -> Tensor:
        if input.dim() == 2 and self.bias is not None:
            return torch.addmm(self.bias, input, self.weight.T, alpha=scale)
        return super().forward(input * scale)

"""A linear layer that does not learn, kept in 16, 8 or 4 bits, and dequantised (expanded) for each matmul.

The formats are bitsandbytes': int8 with a scale for each row, and NF4 with quantised scales. Its own layers are
not used, because they compute differently in evaluation, and on some CPUs repack their weights when it begins.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..hub import import_bitsandbytes

NF4_BLOCK = 64  # how many consecutive weights share a scale, by bitsandbytes' default


class Expanded(torch.autograd.Function):
    """F.linear that keeps no expanded weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: "FrozenLinear") -> Tensor:
        ctx.layer = layer
        return F.linear(x, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy @ ctx.layer.weight.to(dy.dtype), None


class FrozenLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, form: str | torch.dtype, device: torch.device) -> None:
        """weight: [out, in]. form: "int8", "nf4", or the dtype that mixed precision would round it to anyway."""
        super().__init__()
        self.form, self.device, self.shape = form, device, weight.shape
        self.bias = None if bias is None else bias.detach().to(device, torch.float32)
        self.store(weight)

    def store(self, weight: Tensor) -> None:
        """Quantise a weight, in place of the one that the layer had."""
        weight = weight.detach().to(self.device, torch.float32, copy=True).contiguous()
        if self.form == "int8":
            self.codes, self.scales, _ = functional().int8_vectorwise_quant(weight.half())
        elif self.form == "nf4":
            # With AVX-512, bitsandbytes 0.50 dequantises with the wrong scales if a block spans two rows.
            if weight.size(1) % NF4_BLOCK:
                weight = weight.view(1, -1)
            self.codes, self.scales = functional().quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
        else:
            self.codes = weight.to(self.form)

    @property
    def weight(self) -> Tensor:
        """Expanded. Some models, such as Mamba, read it and do not call the layer."""
        if self.form == "int8":
            return self.codes.float().mul_(self.scales[:, None] / 127)
        if self.form == "nf4":
            return functional().dequantize_4bit(self.codes, self.scales).view(self.shape)
        return self.codes

    def forward(self, x: Tensor) -> Tensor:
        return Expanded.apply(x, self)


def functional() -> Any:
    return import_bitsandbytes("functional", "A quantised model")

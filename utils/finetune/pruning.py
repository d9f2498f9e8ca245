"""ReLoRA's pruning of an optimizer's moments, so that a new adapter does not just follow the old one."""

from typing import Any

import torch
from torch import Tensor

BLOCK = 256  # 8-bit AdamW has a scale for each block of this many codes


def smallest(values: Tensor, ratio: float) -> Tensor:
    """The indices of this fraction of the values, smallest in magnitude first."""
    n = int(round(ratio * values.numel(), 6))  # rounded first, since 0.29 * 100 is 28.999...
    return values.abs().flatten().argsort(stable=True)[:n]


def prune_moments(optimizer: Any, params: list[Tensor], ratio: float) -> None:
    for p in params:
        state = optimizer.state.get(p, {})
        for name, moment in state.items():
            if not (isinstance(moment, Tensor) and moment.shape == p.shape):
                continue
            flat = moment.view(-1)
            if moment.dtype == torch.uint8:  # 8-bit AdamW stores indices into a table, where index 0 is not zero
                number = name[-1]  # of state1 or state2
                table, scales = state[f"qmap{number}"], state[f"absmax{number}"]
                values = table[flat.long()] * scales.repeat_interleave(BLOCK)[: len(flat)]
                flat[smallest(values, ratio)] = int(table.abs().argmin())
            else:
                flat[smallest(flat, ratio)] = 0

"""Which form the parts of a step take: those here and in gpu_forms.py, or those that suit a CPU."""

import torch
from torch import Tensor

from . import arithmetic

ALIGNMENT = 8  # the tensor cores' fast kernels, and fused attention, need rows of a multiple of this many elements


def is_used(x: Tensor) -> bool:
    """Whether x takes the forms that suit a GPU. The tests replace this."""
    return x.is_cuda and not arithmetic.is_portable()


def is_like_cpu(x: Tensor) -> bool:
    """Whether x takes the forms that suit a CPU. They round differently, so with --portable all devices do."""
    return x.is_cpu or arithmetic.is_portable()


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


def is_autocast(x: Tensor) -> bool:
    return is_used(x) and torch.is_autocast_enabled(x.device.type)


def autocast_copy(x: Tensor) -> Tensor:
    """On CUDA, x as autocast would cast it for a matmul. Autocast would do so anew for each matmul that reads it."""
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_autocast(x) else x

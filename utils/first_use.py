"""Kernels whose first call in a process may give other bits than their later ones. Every resume is such a process.

MKL picks each function's kernel at its first call. If two threads make that call together, one of them may get a kernel
of low accuracy, with errors of 3e-4 (pytorch/pytorch#188792). Inputs this small are never split between threads.
"""

import torch

# All that torch passes to MKL's vector maths: see ATen/cpu/vml.h.
VECTOR_MATHS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


def call_each_kernel_once() -> None:
    for dtype in (torch.float32, torch.float64):
        for name in VECTOR_MATHS.split():
            getattr(torch, name)(torch.full([1], 0.5, dtype=dtype, device="cpu"))
        matrix = torch.ones(2, 2, dtype=dtype, device="cpu")
        torch.mm(matrix, matrix)  # fused attention calls MKL's matmul from several threads at once

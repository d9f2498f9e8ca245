"""--onednn: on AMD's CPUs with AVX-512, oneDNN multiplies twice as fast as MKL, which torch takes by default.

torch sends float32 to oneDNN only at the precision "medium", which lets it round to bfloat16. But oneDNN does that only
with AMX, so these CPUs keep all of float32.
"""

import functools
import warnings
from contextlib import ExitStack, suppress
from typing import Any

import torch

_FUSED_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"

_undo = ExitStack()
is_on = False


def is_faster() -> bool:
    cpu = torch.cpu.get_capabilities()
    return "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f")) and not cpu.get("amx_bf16")


def use(on: bool) -> None:
    """For all that this process computes from now on. Off, torch is as its caller has set it."""
    global is_on
    _undo.close()
    is_on = on and is_faster()
    if not is_on:
        return
    backends: tuple[Any, ...] = torch.backends.mkldnn, torch.backends.cuda  # "medium" sets both
    for backend in backends:
        _undo.callback(setattr, backend.matmul, "fp32_precision", backend.matmul.fp32_precision)
    precision = "highest"
    with suppress(RuntimeError):  # raised if the caller has set one of those two alone
        precision = torch.get_float32_matmul_precision()
    _undo.callback(torch.set_float32_matmul_precision, precision)
    torch.set_float32_matmul_precision("medium")

    # Fused attention multiplies small tiles, for which oneDNN takes up to twenty times as long.
    library = _undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
    for name in _FUSED_ATTENTION:
        kernel = torch.library.get_kernel(f"aten::{name}", "CPU")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
            library.impl(name, functools.partial(_on_mkl, kernel), "CPU", with_keyset=True)


def _on_mkl(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    was, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        return kernel.call_boxed(*args, **kwargs)
    finally:
        matmul.fp32_precision = was

"""Choose the device, and set it up to give the same bits each time."""

import ctypes
import os
import platform
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from .. import arithmetic, randomness
from ..errors import Refusal, log
from . import onednn

_undoing: list[ExitStack] = []  # one for each restored() that is under way


def choose(o: Namespace, local_rank: int, workers: int, was_on: str | None = None) -> torch.device:
    """`was_on` is the type of device that a resumed run was saved on."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when CUDA starts, which is after this
    has_mps = torch.backends.mps.is_available()
    if o.device:
        name = o.device
    elif torch.cuda.device_count():  # which also counts those that this torch cannot use
        name = "cuda"
    elif was_on == "mps" and has_mps and workers == 1:  # MPS was once the default, so the options may not name it
        name = "mps"
    else:
        name = "cpu"
    device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    if device.type == "cuda":
        _check_gpu(device)
    if device.type == "mps" and not (has_mps and workers == 1):
        raise Refusal("--device=mps needs an Apple GPU, and one worker. Give --device=cpu.")
    return device


def _check_gpu(device: torch.device) -> None:
    if device.index >= (found := torch.cuda.device_count()):
        raise Refusal(f"there is no {device}: torch sees {found} GPU(s). Start fewer workers, or give --device=cpu.")
    try:
        torch.ones(1, device=device)  # starts the driver, and launches a kernel
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        lines = [f"torch {torch.__version__} cannot use {device}: {cause}"]
        if (torch.version.cuda or "").startswith("13") and re.search("driver|kernel image", cause):
            wheel = f"torch=={torch.__version__.partition('+')[0]}+cu126"
            lines.append("This build needs driver 580, and a card that is newer than the V100. For older ones, run:")
            lines.append(f"pip install {wheel} --index-url https://download.pytorch.org/whl/cu126")
        raise Refusal("\n".join([*lines, "To do without the GPU, give --device=cpu."])) from None


def settings(o: Namespace, device: torch.device) -> dict[str, Any]:
    """The options whose values this device decides."""
    decided: dict[str, Any] = {"threads": o.threads or torch.get_num_threads()}
    if device.type == "cuda" and o.bf16:
        with torch.cuda.device(device):
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        if not (has_bf16 or o.bf16 == "auto"):
            raise Refusal("this GPU has no bfloat16 of its own, and emulates it slowly. Give --fp16.")
        decided |= {"bf16": has_bf16, "fp16": not has_bf16}
    elif o.bf16 == "auto":
        decided["bf16"] = False
    if device.type != "cuda":
        decided["tf32"] = False
    if device.type == "mps":  # for a stored run. A new one is refused these options.
        decided |= {"bf16": False, "fp16": o.fp16 or o.bf16 is True, "load_in_8bit": False}
    return decided


def report(given: Namespace, device: torch.device) -> None:
    if device.type != "cuda" and given.tf32:
        log.info(f"TF32 is off, since this is {device.type.upper()} and not CUDA")
    if device.type == "mps":
        log.warning("MPS is not deterministic, so equal runs may end with different bits. Those on --device=cpu do not")


@contextmanager
def restored() -> Iterator[None]:
    """Afterwards, the generators and torch's settings are as they were before configure() was called inside."""
    with ExitStack() as undo:
        _undoing.append(undo)
        undo.callback(_undoing.pop)
        yield


def _remember_settings(undo: ExitStack, device: torch.device) -> None:
    undo.callback(randomness.set_state, device, randomness.get_state(device))
    undo.callback(onednn.use, onednn.is_on)
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
    undo.callback(torch._C._jit_set_profiling_mode, torch._C._jit_set_profiling_mode(False))
    settings: list[tuple[Any, str]] = [(torch.utils.deterministic, "fill_uninitialized_memory")]
    if device.type == "cuda":
        undo.callback(torch.cuda.set_device, torch.cuda.current_device())
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        settings += [(cuda.matmul, "allow_tf32"), (cudnn, "allow_tf32"), (cudnn, "benchmark")]
    for owner, name in settings:
        undo.callback(setattr, owner, name, getattr(owner, name))


def configure(o: Namespace, device: torch.device) -> None:
    if _undoing:
        _remember_settings(_undoing[-1], device)
    torch.set_num_threads(o.threads or torch.get_num_threads())
    # This is use_deterministic_algorithms, without its import of the compiler.
    torch.set_deterministic_debug_mode("error" if o.deterministic and device.type != "mps" else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    # Or TorchScript would rewrite a function after its first call, and that call would have other gradients.
    torch._C._jit_set_profiling_mode(False)
    onednn.use(o.onednn and device.type == "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = o.tf32
        torch.backends.cudnn.benchmark = False
        torch.backends.cuda.enable_cudnn_sdp(False)  # with some masks it gives NaN: pytorch/pytorch#196678
        if o.deterministic and not o.nvls:  # NVLink's switches need not add the workers' gradients in a fixed order
            os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    elif device.type == "cpu":
        keep_freed_memory()
    arithmetic.use(portable=o.portable)


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel when they are freed, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)

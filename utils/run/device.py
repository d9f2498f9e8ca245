"""Choose the device, and set it up to give the same bits each time."""

import ctypes
import logging
import os
import platform
from argparse import Namespace

import torch
import torch.utils.deterministic

from ..errors import Refusal

log = logging.getLogger("samebits")


def choose(o: Namespace, local_rank: int, workers: int) -> torch.device:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # read when CUDA starts, which is after this
    has_mps = torch.backends.mps.is_available()
    name = o.device or ("cuda" if torch.cuda.is_available() else "mps" if has_mps and workers == 1 else "cpu")
    device = torch.device(f"cuda:{local_rank}" if name == "cuda" else name)
    if device.type == "cuda" and device.index >= (found := torch.cuda.device_count()):
        raise Refusal(f"there is no {device}: torch sees {found} GPU(s). Start fewer workers, or give --device=cpu.")
    if device.type == "mps" and not (has_mps and workers == 1):
        raise Refusal("--device=mps needs an Apple GPU, and one worker. Give --device=cpu.")
    return device


def adapt(o: Namespace, device: torch.device) -> None:
    """Change the options that this device cannot follow, and say so."""
    if device.type == "mps" and o.bf16:
        o.bf16, o.fp16 = False, True
        log.warning("on MPS, --bf16 becomes --fp16")
    if device.type == "mps" and o.load_in_8bit:
        o.load_in_8bit = False
        log.warning("on MPS, --load_in_8bit is turned off")
    if device.type == "cuda" and o.bf16 and not torch.cuda.is_bf16_supported():
        raise Refusal("this GPU has no bfloat16. Give --fp16.")
    if device.type != "cuda" and o.tf32:
        o.tf32 = False
        log.warning(f"TF32 is off: it exists on CUDA only, and this is {device.type.upper()}")
    if device.type == "cpu" and (o.fp16 or o.bf16):
        log.warning(f"--{'fp16' if o.fp16 else 'bf16'} works on the CPU, but on most it is much slower than float32")


def configure(o: Namespace, device: torch.device) -> None:
    o.threads = o.threads or torch.get_num_threads()
    torch.set_num_threads(o.threads)
    # This is use_deterministic_algorithms, without its import of the compiler.
    torch.set_deterministic_debug_mode("error" if o.deterministic and device.type != "mps" else "default")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = o.tf32
        torch.backends.cudnn.benchmark = False
    elif device.type == "cpu":
        keep_freed_memory()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel when they are freed, and each step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)

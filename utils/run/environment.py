"""What the bits depend on beside the options: code, libraries and hardware."""

import os
import platform
import re
import subprocess
import sys
from argparse import Namespace
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config import credentials
from ..config.code import CODE, is_code
from ..imports import ROOT, source_file
from . import code
from .checkpoint import leaves

HARMLESS_IF_PORTABLE = {"hardware", "threads", "workers", "versions.python", "variables"}  # keys of describe()

# Environment variables that choose kernels, or the order of sums.
_VARIABLES = {
    "cpu": "MKL_CBWR MKL_ENABLE_INSTRUCTIONS MKL_DEBUG_CPU_TYPE MKL_DYNAMIC OMP_DYNAMIC OMP_THREAD_LIMIT "
    "ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA DNNL_MAX_CPU_ISA ONEDNN_DEFAULT_FPMATH_MODE OPENBLAS_CORETYPE",
    "cuda": "CUBLAS_WORKSPACE_CONFIG NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE NCCL_ALGO NCCL_PROTO "
    "NCCL_NVLS_ENABLE NCCL_MIN_NCHANNELS NCCL_MAX_NCHANNELS",
}


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def describe(device: torch.device, workers: int) -> dict[str, Any]:
    described = machine(device, workers)
    code.note(described)
    return described


def machine(device: torch.device, workers: int) -> dict[str, Any]:
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "cuda": torch.version.cuda,
    }
    for name in ("transformers", "peft", "bitsandbytes"):
        if name in sys.modules:
            versions[name] = sys.modules[name].__version__
    variables = [f"{name}={os.environ[name]}" for name in _VARIABLES.get(device.type, "").split() if name in os.environ]
    return {
        "versions": versions,
        "device": device.type,
        "hardware": hardware(device),
        "threads": torch.get_num_threads(),
        "workers": workers,
        "variables": " ".join(variables) or "none",
        "script": _name_of(script()),
    }


def libraries_named_in(o: Namespace) -> dict[str, str]:
    """The version of each installed package that an option names as module:NAME."""
    versions = {}
    for value in (getattr(o, name) for name in CODE):
        if is_code(value) and ".py:" not in value:
            package = re.split("[.:]", value)[0]
            with suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
    return versions


def _name_of(script: Path | None) -> str:
    """As in the run's code/, so that it does not change if the script moves."""
    if script in (None, ROOT / "train.py"):
        return "train.py"
    return next((name for name, path in code.named_files().items() if path == script), "train.py")


def script() -> Path | None:
    """The file that Python was started with. None in a notebook, or if that is an installed program."""
    return source_file(vars(sys.modules["__main__"]).get("__file__") or "")


def _git(*words: str) -> str | None:
    """The command's output. None without git, or outside a checkout."""
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            output = subprocess.check_output(["git", *words], cwd=ROOT, stderr=subprocess.DEVNULL)
            return output.decode(errors="replace")
    return None


def command() -> list[str]:
    """The command line. A script may take a secret as a flag of its own, and then only its name is given."""
    has_secret = any(credentials.is_secret(*flag) for flag in credentials.in_flags(sys.argv[1:]))
    return sys.argv[:1] if has_secret else sys.argv


def provenance() -> dict[str, Any]:
    """The diff covers only the code that runs. Other files of the checkout, such as a config, may hold a secret."""
    commit = _git("rev-parse", "HEAD")
    files = [str(path) for path in code.named_files().values() if path.is_relative_to(ROOT)]
    return {
        "command": command(),
        "git_commit": commit and commit.strip(),
        "git_diff": _git("--literal-pathspecs", "diff", "--no-ext-diff", "HEAD", "--", *files),
    }


def changes(then: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The differences of two machines. A library that only one launch imported is none, nor a key that one lacks."""
    a, b = (dict(leaves(code.without(each))) for each in (then, now))
    return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """dotted name -> (old, new), for nested plain values."""
    a, b = dict(leaves(old)), dict(leaves(new))
    return {name: (a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)}

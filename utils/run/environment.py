"""What the bits depend on beside the options: code, libraries and hardware."""

import platform
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..imports import ROOT
from . import code
from .checkpoint import leaves

HARMLESS_IF_PORTABLE = {"hardware", "threads", "workers", "versions.python"}  # keys of describe()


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
    return {
        "versions": versions,
        "device": device.type,
        "hardware": hardware(device),
        "threads": torch.get_num_threads(),
        "workers": workers,
    }


def _git(*words: str) -> str | None:
    """The command's output. None without git, or outside a checkout."""
    if (ROOT / ".git").exists():
        with suppress(OSError, subprocess.SubprocessError):
            output = subprocess.check_output(["git", *words], cwd=ROOT, stderr=subprocess.DEVNULL)
            return output.decode(errors="replace")
    return None


def provenance() -> dict[str, Any]:
    commit = _git("rev-parse", "HEAD")
    return {
        "command": sys.argv,
        "git_commit": commit and commit.strip(),
        "git_diff": _git("diff", "--no-ext-diff", "HEAD"),
    }


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """dotted name -> (old, new), for nested plain values."""
    a, b = dict(leaves(old)), dict(leaves(new))
    return {name: (a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)}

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

HARMLESS_IF_PORTABLE = {"hardware", "threads", "workers", "versions.python"}  # of describe()


def source_files() -> list[Path]:
    return code.own_files()


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.machine()
    with suppress(OSError):
        name = next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def describe(device: torch.device, workers: int) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    libraries = [name for name in ("transformers", "peft", "bitsandbytes") if name in sys.modules]
    described = {
        "versions": versions | {"cuda": torch.version.cuda} | {n: sys.modules[n].__version__ for n in libraries},
        "device": device.type,
        "hardware": hardware(device),
        "threads": torch.get_num_threads(),
        "workers": workers,
    }
    code.note(described)
    return described


def provenance() -> dict[str, Any]:
    def git(*words: str) -> str | None:
        if (ROOT / ".git").exists():
            with suppress(OSError, subprocess.SubprocessError):
                return subprocess.check_output(["git", *words], cwd=ROOT, stderr=subprocess.DEVNULL).decode(
                    errors="replace"
                )
        return None

    commit = git("rev-parse", "HEAD")
    return {
        "command": sys.argv,
        "git_commit": commit and commit.strip(),
        "git_diff": git("diff", "--no-ext-diff", "HEAD"),
    }


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """dotted name -> (old, new), for nested plain values."""
    a, b = dict(leaves(old)), dict(leaves(new))
    return {name: (a.get(name), b.get(name)) for name in {**a, **b} if a.get(name) != b.get(name)}

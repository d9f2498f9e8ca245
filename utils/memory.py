"""How much memory a device has."""

import os
from contextlib import suppress
from pathlib import Path

import torch


def capacity(device: torch.device) -> int:
    """Bytes on the device; for the CPU, within a container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    files = [Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), Path("/sys/fs/cgroup/memory.max")]
    with suppress(OSError):  # a scheduler sets its limit on one of the groups above the process's own
        group = Path(Path("/proc/self/cgroup").read_text().strip().rpartition("::/")[2])
        files += [Path("/sys/fs/cgroup") / folder / "memory.max" for folder in (group, *group.parents)]
    for file in files:
        with suppress(OSError, ValueError):
            total = min(total, int(file.read_text()))
    return total

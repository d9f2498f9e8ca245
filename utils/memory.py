"""How much memory there is, how much is in use, and what to say when it runs out."""

import os
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch

# On a CPU or MPS, torch has no type of error for a tensor that is too large.
_TOO_LARGE = re.compile(r"can't allocate memory|out of memory|size calculation overflowed|Overflow when unpacking long")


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


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """A GPU's peak starts again from what is in use now. The CPU's cannot."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


def explain(error: BaseException) -> str | None:
    """A message with a remedy, if the error means that memory ran out."""
    if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or _TOO_LARGE.search(str(error))):
        return None
    cause = str(error).partition("\n")[0][:300] or type(error).__name__
    return (
        f"memory ran out ({cause}). For training, lower --micro_batch_size, --tgt_len, --mem_len or the model's size, "
        "or add --gradient_checkpointing. For evaluation, lower --eval_batch_size, --eval_tgt_len or --eval_mem_len."
    )

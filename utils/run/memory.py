"""How much memory there is, how much is in use, and whether a model can fit at all."""

import os
import resource
import sys
from argparse import Namespace
from contextlib import suppress
from pathlib import Path

import torch

from .. import hub
from ..config.checks import family
from ..errors import Refusal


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


def check_fits(o: Namespace, device: torch.device) -> None:
    """Refuse by a lower bound, so that nothing that could run is refused."""
    if o.base_model:
        check_base_fits(o, device)
    elif family(o) == "xl":  # the options do not tell the size of other models
        _check_xl_fits(o, device)


def _check_xl_fits(o: Namespace, device: torch.device) -> None:
    table = (o.cutoffs[0] if o.div_val > 1 else o.vocab_size) * o.d_embed
    parameters = o.n_layer * o.d_model * (4 * o.n_head * o.d_head + 2 * o.d_inner) + table
    scores = o.n_head * (o.mem_len + o.tgt_len // 2) if o.attn_type == 0 else 0
    rows = 1 if "auto" in (o.batch_size, o.micro_batch_size) else o.micro_batch_size
    layers_kept = 1 if o.gradient_checkpointing else o.n_layer
    activations = layers_kept * rows * o.tgt_len * (4 * o.d_model + o.d_inner + scores)
    moments = {"sgd": 0, "adagrad": 1, "muon": 1}.get(o.optim, 2)
    weights = 4 * parameters * (2 + moments)  # with their gradients
    needed = max(weights, 4 * parameters + activations * (2 if o.fp16 or o.bf16 else 4))
    if needed > capacity(device):
        smaller = "--n_layer or --d_model" if needed == weights else "--micro_batch_size, --tgt_len or --mem_len"
        raise Refusal(
            f"the model cannot fit in memory: {parameters:,} parameters with this batch need over "
            f"{needed / 1e9:,.1f} GB, and {device} has {capacity(device) / 1e9:.1f} GB. Lower {smaller}."
        )


def check_base_fits(o: Namespace, device: torch.device) -> None:
    folder, _ = hub.download(o)
    parameters = sum(file.stat().st_size for file in hub.weight_files(folder)) / 4  # if they are float32
    frozen: float = 2 if o.fp16 or o.bf16 else 4  # bytes for each
    if o.load_in_4bit or o.load_in_8bit:
        frozen = 0.5 if o.load_in_4bit else 1
    if (needed := parameters * (frozen if o.adapter else 8)) > capacity(device):
        raise Refusal(
            f"{o.base_model} cannot fit in memory: it needs over {needed / 1e9:,.1f} GB, and {device} has "
            f"{capacity(device) / 1e9:.1f} GB. Try --adapter=qlora --load_in_4bit, or a smaller model."
        )

"""--gradient_checkpointing for layers that may update their buffers, as a mixture of experts does to balance load."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .snapshot import Snapshot


def recomputed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """forward(*args, **kwargs), keeping no activations. The backward pass runs it again."""
    return _checkpoint(block, False, forward, *args, **kwargs)


def mend_transformers(net: nn.Module, is_pretrained: bool) -> None:
    """After gradient_checkpointing_enable(), which gives each layer the function that it checkpoints itself with."""
    for module in net.modules():
        if "_gradient_checkpointing_func" in vars(module):
            vars(module)["_gradient_checkpointing_func"] = functools.partial(_checkpoint, module, is_pretrained)


@torch._disable_dynamo  # as checkpoint() is. The compiler's own recomputation may read a buffer after its update.
def _checkpoint(
    block: nn.Module, is_pretrained: bool, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Each recomputation finds the block as this call did, and leaves no trace in it."""
    before: Snapshot | None = None
    versions: dict[Tensor, int] = {}  # torch counts the writes to each tensor

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal before
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if before is None:
            before = Snapshot(block, is_pretrained)
            versions.update({buffer: buffer._version for buffer in block.buffers() if not buffer.is_inference()})
            return forward(*args, **kwargs)
        with before.visited():
            # A visit uses the snapshot up. It must not outlive its use either: an attribute may hold an earlier
            # step's graph, which holds that step's snapshot, and so on.
            may_come_again = torch._C._autograd._get_current_graph_task_keep_graph()
            before = Snapshot(block, is_pretrained) if may_come_again else None
            _alias_overwritten(block, versions)
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


def _alias_overwritten(block: nn.Module, versions: dict[Tensor, int]) -> None:
    """Autograd reads what it has saved after the visit, when a buffer has its latest value again. An alias has not."""
    for module in block.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_inference() and buffer._version != versions.get(buffer):
                module._buffers[name] = buffer.data

"""All that a forward pass may change in a model by itself: attributes, buffers and frozen parameters."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from .. import arithmetic

_LARGE = 2**20  # bytes
_CONTAINERS = list, dict, set, Counter, OrderedDict, defaultdict


class Snapshot:
    def __init__(self, model: nn.Module, is_pretrained: bool) -> None:
        """A pretrained base is too large to copy, and does not change."""
        frozen = [] if is_pretrained else [p for p in model.parameters() if not p.requires_grad]
        self._values = {buffer: buffer.data.clone() for buffer in model.buffers()} | {p: _clone(p.data) for p in frozen}
        # Modules may share a list or a dict, so each keeps its identity. One of them is `_buffers`.
        held = [x for module in model.modules() for x in (vars(module), *vars(module).values())]
        self._contents = [(x, x.copy()) for x in held if type(x) in _CONTAINERS]

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Inside, the model is as it was in the snapshot. What it does to itself there does not last."""
        values = {tensor: tensor.data for tensor in self._values}
        contents = [(x, x.copy()) for x, _ in self._contents]
        try:
            _put(self._values, self._contents)
            yield
        finally:
            _put(values, contents)


def _put(values: dict[Tensor, Tensor], contents: list[tuple[Any, Any]]) -> None:
    for tensor, value in values.items():
        tensor.data = value
    for container, content in contents:
        container.clear()
        fill = container.extend if isinstance(container, list) else container.update
        fill(content)


def _clone(x: Tensor) -> Tensor:
    """A large frozen weight, such as a teacher's, is copied only when one of the two is written to."""
    with suppress(RuntimeError):  # it is sparse, or its memory is not torch's
        if type(x) is Tensor and x.nbytes >= _LARGE and not arithmetic.is_portable():
            return x._lazy_clone()
    return x.clone()

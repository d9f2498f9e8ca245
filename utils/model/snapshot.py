"""All that a forward pass may change in a model by itself: attributes, buffers and frozen parameters."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from .. import arithmetic

_LARGE = 2**20  # bytes


class Snapshot:
    def __init__(self, model: nn.Module, is_pretrained: bool) -> None:
        """A pretrained base is too large to copy, and does not change."""
        frozen = [] if is_pretrained else [p for p in model.parameters() if not p.requires_grad]
        self._values = {tensor: _clone(tensor.data) for tensor in (*model.buffers(), *frozen)}
        self._attributes = {module: _copied(vars(module)) for module in model.modules()}

    @contextmanager
    def visited(self) -> Iterator[None]:
        """Inside, the model is as it was in the snapshot. What it does to itself changes the snapshot, and not it."""
        values = {tensor: tensor.data for tensor in self._values}
        attributes = {module: dict(vars(module)) for module in self._attributes}
        try:
            _put(self._values, self._attributes)
            yield
        finally:
            _put(values, attributes)


def _put(values: dict[Tensor, Tensor], attributes: dict[nn.Module, dict[str, Any]]) -> None:
    for tensor, value in values.items():
        tensor.data = value
    for module, own in attributes.items():
        vars(module).clear()
        vars(module).update(own)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """One of the dicts is `_buffers`, which says which tensor each name is bound to."""
    return attributes | {k: copy.copy(v) for k, v in attributes.items() if isinstance(v, list | dict | set)}


def _clone(x: Tensor) -> Tensor:
    """A large tensor, such as a mask, is copied only when one of the two is written to."""
    with suppress(RuntimeError):  # it is sparse, or its memory is not torch's
        if type(x) is Tensor and x.nbytes >= _LARGE and not arithmetic.is_portable():
            return x._lazy_clone()
    return x.clone()

"""--max_epoch_batches: any Data, with each epoch cut short."""

from argparse import Namespace
from typing import Any

from .batches import Batch
from .interface import Data


class ShortEpochs:
    def __init__(self, data: Data) -> None:
        self._data = data

    def __getattr__(self, name: str) -> Any:
        return getattr(self._data, name)

    def batches_per_epoch(self, o: Namespace) -> int:
        return min(o.max_epoch_batches, self._data.batches_per_epoch(o))

    def train_batch(self, o: Namespace, number: int) -> Batch:
        epoch, index = divmod(number, self.batches_per_epoch(o))
        return self._data.train_batch(o, epoch * self._data.batches_per_epoch(o) + index)

    def describe_epoch(self, o: Namespace) -> str:
        return f"{self._data.describe_epoch(o)}; --max_epoch_batches ends it after {self.batches_per_epoch(o):,}"

"""All that the loop knows of data."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any, Protocol

from .batches import Batch
from .tokenizers import Tokenizer


class Data(Protocol):
    """Text is a Corpus (text/batches.py), conversations are Chats (finetune/chats.py), and text/mix.py mixes them.
    A user's function is a Task (text/task.py).

    A Data may also have parts(split): the splits to score in that one's place, each with its weight in the loss.
    """

    @property
    def tokenizer(self) -> Tokenizer: ...

    def train_batch(self, o: Namespace, number: int) -> Batch:
        """A pure function of the options and the number, so that a resume needs only the number."""

    def batches_per_epoch(self, o: Namespace) -> int: ...

    def can_score(self, split: str) -> bool: ...

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]: ...

    def bytes_per_token(self, split: str, n_scored: int, scored: Iterator[Batch]) -> float | None:
        """The mean size of the n_scored targets in these batches of the split. None if they stand for no text."""

    def prompt(self) -> list[int]:
        """A few tokens for a run's samples to continue."""

    def identity(self) -> dict[str, Any]:
        """Hashes of the `splits` and the `files`, by which a resume finds its data again: see resuming.py."""

    def preview(self) -> str: ...

    def describe(self) -> list[str]: ...

    def describe_epoch(self, o: Namespace) -> str: ...

"""--data=FILE.py:NAME: a task, whose batches a function of the user's generates."""

import hashlib
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import user_code
from ..errors import Refusal
from ..randomness import keyed
from .batches import EVAL_ROWS, IGNORE, Batch, eval_rows
from .tokenizers import Tokenizer

EVAL_BATCHES = 32
_SPLITS = "train", "valid"
_GIVEN = "rng", "rows", "length", "split", "number"


class Task:
    """The Data of a task. Its rows do not go on in the next batch, and it has no epochs."""

    def __init__(self, o: Namespace, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._options = tokenizer, o
        if taken := [name for name in _GIVEN if name in (o.data_args or {})]:
            raise Refusal(f"--data_args: the run gives the task its `{taken[0]}`. Leave it out.")
        self._digests = self._first_digests(stray=1)
        if self._first_digests(stray=2) != self._digests:
            raise Refusal(
                f"--data: {o.data} gives another batch for the same arguments, so a resume would differ. Draw from "
                "`rng` alone, and not from Python's, NumPy's or torch's global generators, and keep no counter."
            )
        inputs, targets, *_ = self._batch("valid", 0, EVAL_ROWS, o.eval_tgt_len)
        if (targets == IGNORE).all():
            raise Refusal(f"--data: the first valid batch of {o.data} has no target but {IGNORE}. Mend the task.")
        is_scored = targets[:, :-1] != IGNORE
        is_next_input = targets[:, :-1] == inputs[:, 1:]
        self.shows_targets = bool(is_scored.any() and is_next_input[is_scored].all())  # to a model that looks ahead

    def _first_digests(self, stray: int) -> dict[str, str]:
        """They depend on neither the seed nor the batch size, so that --compare knows two runs' task as one."""
        digests = {}
        for split in _SPLITS:
            batch = self._batch(split, 0, EVAL_ROWS, self._options.tgt_len, stray=stray)
            digests[split] = hashlib.sha256(torch.stack([batch.inputs, batch.targets]).numpy().data).hexdigest()
        return digests

    def _batch(self, split: str, number: int, rows: int, length: int, seed: int = 0, stray: int = 0) -> Batch:
        """`stray` varies the global generators, which the task must not depend on, and cannot change."""
        o, key = self._options, [_SPLITS.index(split), number, seed]
        given = dict(zip(_GIVEN, (np.random.default_rng(key), rows, length, split, number), strict=True))
        with keyed(torch.device("cpu"), *key, stray):
            pair = user_code.call(o, "data", "Check it and --data_args", **given, **o.data_args or {})
        where = f"--data: in {split} batch {number} of {o.data}"
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise Refusal(f"{where}, the result is a {type(pair).__name__}. Return (inputs, targets).")
        inputs = self._ids(pair[0], [rows, length], f"{where}, the inputs")
        targets = self._ids(pair[1], [rows, length], f"{where}, the targets", may_ignore=True)
        return Batch(inputs, targets, first=True)

    def _ids(self, value: Any, shape: list[int], what: str, may_ignore: bool = False) -> Tensor:
        """A copy, as the task may use its arrays again."""
        ids = value.numpy(force=True) if isinstance(value, Tensor) else value
        if not (isinstance(ids, np.ndarray) and ids.dtype.kind in "iu" and list(ids.shape) == shape):
            found = f"{list(ids.shape)} of {ids.dtype}" if isinstance(ids, np.ndarray) else f"a {type(ids).__name__}"
            raise Refusal(f"{what} are {found}. Return integers {shape} in an array or a tensor, or change --tgt_len.")
        ids = np.array(ids, np.int64, order="C")
        is_valid = ((ids >= 0) & (ids < self.tokenizer.size)) | (may_ignore & (ids == IGNORE))
        if not is_valid.all():
            raise Refusal(
                f"{what} hold {ids[~is_valid][0]}, and the vocabulary is 0 to {self.tokenizer.size - 1}. Mend "
                f"the task, or raise --vocab_size. A target that is left out is {IGNORE}."
            )
        return torch.from_numpy(ids)

    def train_batch(self, o: Namespace, number: int) -> Batch:
        return self._batch("train", number, o.batch_size, o.tgt_len, o.seed)

    def batches_per_epoch(self, o: Namespace) -> int:
        return 2**62

    def can_score(self, split: str) -> bool:
        return split == "valid"

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        for number in range(o.max_eval_steps or EVAL_BATCHES):
            yield self._batch(split, number, eval_rows(o), o.eval_tgt_len)

    def bytes_per_token(self, split: str, n_scored: int, scored: Iterator[Batch]) -> None:
        return None

    def prompt(self) -> list[int]:
        """A row, up to its first target."""
        batch = self._batch("valid", 0, EVAL_ROWS, self._options.tgt_len)
        first_target = int((batch.targets[0] != IGNORE).int().argmax())
        return batch.inputs[0, : first_target + 1].tolist()

    def preview(self) -> str:
        batch = self._batch("train", 0, EVAL_ROWS, self._options.tgt_len, self._options.seed)
        return f"inputs {batch.inputs[0].tolist()}\ntargets {batch.targets[0].tolist()}"

    def identity(self) -> dict[str, Any]:
        return {"splits": self._digests, "files": {"the task": "".join(self._digests.values())}}

    def describe(self) -> list[str]:
        o = self._options
        return [f"task: {o.data}, with arguments {o.data_args or {}} and a vocabulary of {self.tokenizer.size:,}"]

    def describe_epoch(self, o: Namespace) -> str:
        return f"each batch is generated anew, with {o.batch_size} x {o.tgt_len} tokens and no memory of the one before"

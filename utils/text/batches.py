"""Tokens -> batches. A batch is a function of its number, so resuming seeks and never replays."""

import math
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import Refusal
from .cache import Split
from .sources import ORDER
from .tokenizers import Tokenizer

IGNORE = -100  # a target that is neither trained nor scored
EVAL_ROWS = 16
SHORTEST_EVAL_ROW = 1024  # tokens. A row begins with no context, which must not weigh on the score.


class Batch(NamedTuple):
    """One segment of every row, on the CPU."""

    inputs: Tensor  # [rows, T]
    targets: Tensor  # [rows, T]
    first: bool  # whether the rows begin here, so that memory must be empty
    layout: tuple[Tensor, ...] = ()  # what else the model takes, by row: for packed chats, the positions

    def rows(self, rows: slice | list[int]) -> "Batch":
        layout = tuple(x[rows] for x in self.layout)
        return Batch(self.inputs[rows], self.targets[rows], self.first, layout)

    def shortened(self, length: int) -> "Batch":
        """The last `length` tokens of each row. If any are cut off, memory is emptied, as a gap would follow it."""
        if length < 1:
            raise ValueError(f"a batch cannot be shortened to {length} tokens. Keep one at least.")
        if length >= self.inputs.size(1):
            return self
        layout = tuple(x[:, -length:] for x in self.layout)
        return Batch(self.inputs[:, -length:], self.targets[:, -length:], True, layout)

    @property
    def n_targets(self) -> int:
        return int((self.targets != IGNORE).sum())


def eval_rows(o: Namespace, most: int = EVAL_ROWS) -> int:
    """The rows of an evaluation's batches. Without --eval_rows, there are no more than `most`."""
    if o.eval_rows is None:
        return max(1, min(EVAL_ROWS, most))
    return o.eval_rows or o.batch_size


@lru_cache(16)
def _epoch_offset(seed: int, epoch: int, spare: int) -> int:
    """How many of the `spare` tokens, which fill no batch, an epoch skips at its start. The others are at its end."""
    # Clipping a wider draw makes both 0 and `spare` likely, so that no token is always left out.
    draw = np.random.default_rng([seed, epoch]).integers(-spare, 2 * spare + 1)
    return int(np.clip(draw, 0, spare))


def _bytes_of(ids: list[int], tokenizer: Tokenizer) -> int:
    """The size of the text that consecutive tokens stand for. As in a whole split, a document's end is one byte."""
    before = [int(token) for token in tokenizer.encode("a")]  # at the start of a text, many tokenizers drop a space

    def size(tokens: list[int]) -> int:
        text = tokenizer.decode(before + tokens).removeprefix(tokenizer.decode(before))
        return len(text.replace("\ufffd", "?").encode())  # it stands for one byte of a character that is cut

    names = sum(ids.count(mark) * size([mark]) for mark in {tokenizer.separator, *tokenizer.opening})
    return size(ids) - names + ids.count(tokenizer.separator)


@dataclass
class Corpus:
    """The Data of a text: each split is one long row of tokens."""

    tokenizer: Tokenizer
    splits: dict[str, Split]
    files: dict[str, str]  # name -> sha256
    made_from: Any = None  # (Selection, options), with which places.py finds the file that a token came from

    def batches_per_epoch(self, o: Namespace) -> int:
        found = len(self.splits["train"].tokens) if "train" in self.splits else 0
        needed = o.batch_size * o.tgt_len + 1
        if found < needed:
            raise Refusal(
                f"too few tokens for one batch: found {found} for training, needed {needed} "
                f"(--batch_size={o.batch_size} x --tgt_len={o.tgt_len} + 1). Lower those, or add text."
            )
        return (found - 1) // (needed - 1)

    def left_out(self, o: Namespace) -> int:
        """How many targets are left over in each epoch, because they do not fill a batch."""
        return (len(self.splits["train"].tokens) - 1) % (o.batch_size * o.tgt_len)

    def train_batch(self, o: Namespace, number: int) -> Batch:
        """An epoch cuts the text into batch_size rows, and reads all of them from left to right."""
        per_epoch = self.batches_per_epoch(o)
        epoch, index = divmod(number, per_epoch)
        offset = _epoch_offset(o.seed, epoch, spare=self.left_out(o))
        if o.shuffle:  # after so many segments, all rows move to new places
            from .shuffle import shuffled_segments

            segments = shuffled_segments(o.batch_size, per_epoch, o.shuffle, index, o.seed, epoch)
            first = index % o.shuffle == 0
        else:
            segments = np.arange(o.batch_size) * per_epoch + index  # [rows]
            first = index == 0
        ids = self.read_rows((offset + segments * o.tgt_len).tolist(), o.tgt_len + 1)
        return Batch(ids[:, :-1], ids[:, 1:].clone(), first)  # a copy, so that masking a target leaves the inputs

    def can_score(self, split: str) -> bool:
        return split in self.splits and len(self.splits[split].tokens) > 1

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        """Every token but the first is a target exactly once. The last rows are padded."""
        tokens = self.splits[split].tokens
        n = len(tokens) - 1
        rows = eval_rows(o, most=n // SHORTEST_EVAL_ROW)
        length = math.ceil(n / rows)
        padding = int(tokens[n:][0])
        for start in range(0, length, o.eval_tgt_len):
            width = min(o.eval_tgt_len, length - start) + 1
            ids = np.full((rows, width), IGNORE, np.int64)
            for row in range(rows):
                found = tokens[row * length + start : row * length + start + width]
                ids[row, : len(found)] = found
            inputs = np.where(ids[:, :-1] == IGNORE, padding, ids[:, :-1])
            yield Batch(torch.from_numpy(inputs), torch.from_numpy(ids[:, 1:].copy()), first=start == 0)

    def read_rows(self, starts: list[int], length: int) -> Tensor:
        """[rows, length]: the training tokens from each start on."""
        tokens = self.splits["train"].tokens
        return torch.from_numpy(np.array([tokens[start : start + length] for start in starts], np.int64))

    def bytes_per_token(self, split: str, n_scored: int, scored: Iterator[Batch]) -> float | None:
        size, n = self.splits[split].text_bytes, len(self.splits[split].tokens)
        if not (size and n_scored):
            return None
        if n_scored == n - 1 or self.tokenizer.kind == "byte":
            return size / n
        rows: dict[int, list[int]] = defaultdict(list)
        for batch in scored:
            for row, targets in enumerate(batch.targets):
                rows[row] += targets[targets != IGNORE].tolist()
        return sum(_bytes_of(ids, self.tokenizer) for ids in rows.values()) / n_scored

    def prompt(self) -> list[int]:
        return self.splits["valid" if self.can_score("valid") else "train"].tokens[:16].tolist()

    def preview(self) -> str:
        return self.tokenizer.decode(self.splits["train"].tokens[:200].tolist())

    def identity(self) -> dict[str, Any]:
        return {"splits": {name: split.digest for name, split in self.splits.items()}, "files": self.files}

    def describe(self) -> list[str]:
        lines = [f"tokenizer: {self.tokenizer.kind}, vocabulary {self.tokenizer.size:,}"]
        for name, split in sorted(self.splits.items(), key=lambda item: ORDER.index(item[0])):
            n = len(split.tokens)
            line = f"{name}: {n:,} tokens"
            if files := sum(file.startswith(f"{name}: ") for file in self.files):
                line += f" from {files:,} file(s)"
            if n and split.text_bytes:
                line += f", {split.text_bytes:,} bytes ({split.text_bytes / n:.2f} per token)"
            if n and (split.unknown or self.tokenizer.kind == "word"):
                line += f", {split.unknown / n:.2%} <unk>"
            lines.append(line)
        return lines

    def describe_epoch(self, o: Namespace) -> str:
        line = (
            f"an epoch is {self.batches_per_epoch(o):,} batches of {o.batch_size} x {o.tgt_len} tokens, "
            f"and leaves out {self.left_out(o):,} tokens at the text's two ends"
        )
        if o.shuffle and 2 * o.shuffle > self.batches_per_epoch(o):  # the rows would only swap places within a batch
            return f"{line}. It is too short for --shuffle={o.shuffle} to reorder the batches"
        return f"{line}. The rows move to new places every {o.shuffle} batch(es)" if o.shuffle else line

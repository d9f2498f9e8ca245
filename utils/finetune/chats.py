"""Chats as training data: the splits, and their batches.

files (conversations.py) -> chats (records.py) -> samples (targets.py, samples.py) -> rows (packing.py) -> batches
"""

import functools
import hashlib
import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import Refusal
from ..text.batches import IGNORE, Batch, eval_rows
from ..text.held_out import only_held_out
from ..text.staging import HELD_OUT
from .conversations import HUB_KEYS, ReadFiles, Records, read_entry
from .packing import Rows, pack_in_order, pack_tightly
from .samples import Tokenized, keep_usable
from .template import BaseTokenizer

_Tokenize = Callable[[Records, dict[str, Any], BaseTokenizer, Namespace], tuple[str, Tokenized]]


def load_chats(o: Namespace, tokenizer: BaseTokenizer, to_score: bool, read: ReadFiles, tokenize: _Tokenize) -> "Chats":
    """`read` and `tokenize` are those of conversations.py and samples.py, or an older run's."""
    entries = o.datasets
    if o.valid_data:  # one more entry, which is read as the first is
        how = {key: value for key, value in entries[0].items() if key not in ("split", *HUB_KEYS)}
        entries = [*entries, how | {"path": o.valid_data, "held": True}]

    splits: dict[str, Tokenized] = {"train": []}
    files = {}  # a hash of each data set's records
    for entry in entries:
        found = {split: records for split, records in read_entry(entry, o, read).items() if records}
        if found and "train" not in found and not (to_score or "held" in entry):
            raise only_held_out(entry["path"])
        for split, records in (found or {"train": []}).items():  # keep_usable() refuses an empty one
            name = "valid" if "held" in entry else split
            files[f"{name}: {Path(entry['path']).name}"], chats = tokenize(records, entry, tokenizer, o)
            splits.setdefault(name, []).extend(keep_usable(chats, entry["path"], o))

    if "valid" in splits and o.val_set_size:
        raise Refusal(f"--val_set_size={o.val_set_size:g}, but the chats have a validation split. Leave it out.")
    if to_score and len(splits) == 1:
        splits = {"train": [], "valid": splits["train"]}
    elif not to_score and "valid" not in splits:
        splits |= _hold_out(splits["train"], o.val_set_size)
    return Chats(tokenizer, splits, files, o)


def _hold_out(chats: Tokenized, val_set_size: float | None) -> dict[str, Tokenized]:
    """The chats to train on, and any to validate on. They are the same for every --seed."""
    if val_set_size is None:
        n = int(HELD_OUT * len(chats))
    else:  # a fraction that the user has asked for holds at least one
        n = int(val_set_size) if val_set_size >= 1 else math.ceil(val_set_size * len(chats))
    if n >= len(chats):
        raise Refusal(f"--val_set_size={val_set_size:g} leaves none of {len(chats)} chats to train on. Lower it.")
    order = np.random.default_rng(0).permutation(len(chats))
    parts = {"train": order[n:], "valid": order[:n]}
    return {split: [chats[i] for i in sorted(part)] for split, part in parts.items() if len(part)}


class Chats:
    def __init__(self, tokenizer: BaseTokenizer, chats: dict[str, Tokenized], files: dict[str, str], o: Namespace):
        splits = {split: [sample for _, of_chat in found for sample in of_chat] for split, found in chats.items()}
        self.records = [where for where, of_chat in chats["train"] for _ in of_chat]  # each sample's file and line
        self.tokenizer, self.splits, self.files = tokenizer, splits, files
        self.lengths = np.array([sample.places for sample in splits["train"]], np.int64)
        # Rows are packed once. The plan numbers the samples from the longest down, and epoch() says which is which.
        longest_first = sorted(self.lengths.tolist(), reverse=True)
        self.plan = pack_tightly(longest_first, o.tgt_len) if o.sample_packing else _unpacked(longest_first)
        self.shuffled: tuple[tuple[int, int] | None, Rows] = None, []  # the last result of epoch(), by its arguments

    def batches_per_epoch(self, o: Namespace) -> int:
        return math.ceil(len(self.plan) / o.batch_size)

    def epoch(self, seed: int, epoch: int) -> Rows:
        """The plan's rows in a new order. Samples of equal length are shuffled too, so their neighbours vary."""
        if self.shuffled[0] != (seed, epoch):
            rng = np.random.default_rng([seed, epoch])
            longest_first = np.lexsort((rng.random(len(self.lengths)), -self.lengths))  # ties in random order
            rows = [longest_first[self.plan[i]].tolist() for i in rng.permutation(len(self.plan))]
            self.shuffled = (seed, epoch), rows
        return self.shuffled[1]

    def train_batch(self, o: Namespace, number: int) -> Batch:
        epoch, index = divmod(number, self.batches_per_epoch(o))
        rows = self.epoch(o.seed, epoch)[index * o.batch_size : (index + 1) * o.batch_size]
        return self._batch("train", rows, o.batch_size, o.tgt_len if o.pad_to_sequence_len else None)

    def can_score(self, split: str) -> bool:
        return bool(self.splits.get(split))

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        """As with text, reading the first row of every batch, then the second, and so on, gives the data's order."""
        lengths = [sample.places for sample in self.splits[split]]
        rows = pack_in_order(lengths, o.tgt_len) if o.sample_packing else _unpacked(lengths)
        size = eval_rows(o, most=len(rows))
        n = math.ceil(len(rows) / size)
        return (self._batch(split, rows[i::n], size, o.tgt_len if o.pad_to_sequence_len else None) for i in range(n))

    def _batch(self, split: str, rows: Rows, size: int, width: int | None) -> Batch:
        """Positions restart at each sample, and that is how the model knows where attention must stop."""
        chosen = [[self.splits[split][i] for i in row] for row in rows]
        width = width or max(sum(sample.places for sample in row) for row in chosen)
        inputs = np.full((size, width), self.tokenizer.separator)
        targets = np.full((size, width), IGNORE)
        positions = np.tile(np.arange(width), (size, 1))
        for row, samples in enumerate(chosen):
            at = 0
            for sample in samples:
                n = sample.places
                inputs[row, at : at + n] = sample.ids[:n]
                targets[row, at : at + n] = np.where(sample.trained, sample.ids, IGNORE)[1 : n + 1]
                positions[row, at:] = np.arange(width - at)  # padding counts on from the row's last sample
                at += n
        return Batch(torch.from_numpy(inputs), torch.from_numpy(targets), True, (torch.from_numpy(positions),))

    def bytes_per_token(self, split: str, n_scored: int, scored: Iterator[Batch]) -> None:
        return None

    def prompt(self) -> list[int]:
        """A chat up to its first answer."""
        sample = self.splits["valid" if self.can_score("valid") else "train"][0]
        return sample.ids[: sample.trained.argmax()].tolist()

    def preview(self) -> str:
        sample = self.splits["train"][0]
        runs = itertools.groupby(zip(sample.ids.tolist(), sample.trained, strict=True), key=lambda pair: pair[1])
        shown = ""
        for is_trained, run in runs:
            text = self.tokenizer.decode([token for token, _ in run])
            shown += f"[[{text}]]" if is_trained else text
        return shown + "\n([[...]] is trained on)"

    def identity(self) -> dict[str, Any]:
        hashes = {}
        for name, samples in self.splits.items():
            hashes[name] = hashlib.sha256(b"|".join(x.tobytes() for sample in samples for x in sample)).hexdigest()
        return {"splits": hashes, "files": self.files}

    def describe(self) -> list[str]:
        ending = f"; an answer ends with {self.tokenizer.template.end}" if self.tokenizer.about["chats"] else ""
        lines = [f"tokenizer: the base model's, vocabulary {self.tokenizer.size:,}{ending}"]
        for name, samples in self.splits.items():
            if tokens := sum(len(sample.ids) for sample in samples):
                targets = sum(int(sample.trained.sum()) for sample in samples)
                lines.append(f"{name}: {len(samples):,} samples, {tokens:,} tokens, of which {targets:,} are targets")
        return lines

    def describe_epoch(self, o: Namespace) -> str:
        full = self.lengths.sum() / (len(self.plan) * o.tgt_len)
        rows = f"{len(self.plan):,} rows of {o.tgt_len} tokens are {full:.1%} full"
        return f"an epoch is {self.batches_per_epoch(o):,} batches of {o.batch_size} rows; its {rows}"

    # As a source of --mix

    @functools.cached_property
    def targets(self) -> int:
        return sum(int(sample.trained[1:].sum()) for sample in self.splits["train"])

    def targets_per_row(self, o: Namespace) -> Fraction:
        return Fraction(self.targets, len(self.plan))

    def rows(self, o: Namespace, blocks: range, segment: int) -> Batch:
        """Rows of chats are shuffled already and need no memory, so a block is simply the next --shuffle rows."""
        rows = []
        for block in blocks:
            epoch, index = divmod(block * o.shuffle + segment, len(self.plan))
            rows.append(self.epoch(o.seed, epoch)[index])
        return self._batch("train", rows, len(rows), o.tgt_len)


def _unpacked(lengths: list[int]) -> Rows:
    return [[sample] for sample in range(len(lengths))]

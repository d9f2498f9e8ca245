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
from .conversations import ReadFiles, Records, read_entry
from .packing import Rows, pack_in_order, pack_tightly
from .samples import Tokenized, keep_usable
from .targets import Sample
from .template import BaseTokenizer

_Tokenize = Callable[[Records, dict[str, Any], BaseTokenizer, Namespace], tuple[str, Tokenized]]


def load_chats(o: Namespace, tokenizer: BaseTokenizer, to_score: bool, read: ReadFiles, tokenize: _Tokenize) -> "Chats":
    """`read` and `tokenize` are those of conversations.py and samples.py, or an older run's."""
    splits, files = _read_splits(o, tokenizer, to_score, read, tokenize)
    if "valid" in splits and o.val_set_size:
        raise Refusal(f"--val_set_size={o.val_set_size:g}, but the chats have a validation split. Leave it out.")
    if to_score:
        if len(splits) == 1:
            splits = {"train": [], "valid": splits["train"]}
    elif "valid" not in splits:
        splits["train"], held_out = _hold_out(splits["train"], o.val_set_size)
        if held_out:
            splits["valid"] = held_out
    return Chats(tokenizer, splits, files, o)


def _read_splits(
    o: Namespace, tokenizer: BaseTokenizer, to_score: bool, read: ReadFiles, tokenize: _Tokenize
) -> tuple[dict[str, Tokenized], dict[str, str]]:
    """The usable chats of each split, and a hash of each data set's records."""
    splits: dict[str, Tokenized] = {"train": []}
    files = {}
    for entry in _entries(o):
        is_valid_data = "held" in entry
        found = read_entry(entry, o, read)
        is_all_held_out = any(found.values()) and not found.get("train")
        if is_all_held_out and not (to_score or is_valid_data):
            raise only_held_out(entry["path"])
        for split, records in found.items():
            is_needed = split == "train" and not is_all_held_out  # keep_usable() refuses it if it is empty
            if not (records or is_needed):
                continue
            if is_valid_data:
                split = "valid"
            key, chats = tokenize(records, entry, tokenizer, o)
            files[f"{split}: {Path(entry['path']).name}"] = key
            splits.setdefault(split, []).extend(keep_usable(chats, entry["path"], o))
    return splits, files


def _hold_out(chats: Tokenized, val_set_size: float | None) -> tuple[Tokenized, Tokenized]:
    """The chats to train on, and those to validate on. They are the same for every --seed."""
    size = HELD_OUT if val_set_size is None else val_set_size
    if size >= 1:
        n = int(size)
    elif val_set_size:  # a fraction that the user has asked for holds at least one
        n = math.ceil(size * len(chats))
    else:
        n = int(size * len(chats))
    if n >= len(chats):
        raise Refusal(f"--val_set_size={size:g} leaves none of {len(chats)} chats to train on. Lower it.")
    held = set(np.random.default_rng(0).permutation(len(chats))[:n].tolist())
    return [chat for i, chat in enumerate(chats) if i not in held], [chats[i] for i in sorted(held)]


def _entries(o: Namespace) -> list[dict[str, Any]]:
    """--datasets, and then --valid_data as one more entry, which is read as the first is and has the key `held`."""
    if not o.valid_data:
        return o.datasets
    location_keys = "path", "split", "name", "revision", "data_files"
    how = {key: value for key, value in o.datasets[0].items() if key not in location_keys}
    return [*o.datasets, {"path": o.valid_data, "held": True, **how}]


class Chats:
    def __init__(self, tokenizer: BaseTokenizer, chats: dict[str, Tokenized], files: dict[str, str], o: Namespace):
        splits = {split: [sample for _, of_chat in found for sample in of_chat] for split, found in chats.items()}
        self.records = [where for where, of_chat in chats["train"] for _ in of_chat]  # each sample's file and line
        is_split = any(len(of_chat) > 1 for found in chats.values() for _, of_chat in found)
        self.unit = "samples" if is_split else "chats"
        self.tokenizer, self.splits, self.files = tokenizer, splits, files
        self.lengths = np.array([sample.places for sample in splits["train"]], np.int64)
        # Rows are packed once. The plan numbers the samples from the longest down, and epoch() says which is which.
        longest_first = sorted(self.lengths.tolist(), reverse=True)
        self.plan = pack_tightly(longest_first, o.tgt_len) if o.sample_packing else unpacked(len(longest_first))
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
        start = index * o.batch_size
        return self.batch(o, "train", self.epoch(o.seed, epoch)[start : start + o.batch_size])

    def can_score(self, split: str) -> bool:
        return bool(self.splits.get(split))

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        """As with text, reading the first row of every batch, then the second, and so on, gives the data's order."""
        lengths = [sample.places for sample in self.splits[split]]
        rows = pack_in_order(lengths, o.tgt_len) if o.sample_packing else unpacked(len(lengths))
        o = Namespace(**vars(o) | {"batch_size": eval_rows(o, most=len(rows))})
        n = math.ceil(len(rows) / o.batch_size)
        return (self.batch(o, split, rows[i::n]) for i in range(n))

    def batch(self, o: Namespace, split: str, rows: Rows) -> Batch:
        """Positions restart at each sample, and that is how the model knows where attention must stop."""
        chosen = [[self.splits[split][i] for i in row] for row in rows]
        width = o.tgt_len if o.pad_to_sequence_len else max(sum(sample.places for sample in row) for row in chosen)
        inputs = np.full((o.batch_size, width), self.tokenizer.separator)
        targets = np.full((o.batch_size, width), IGNORE)
        positions = np.tile(np.arange(width), (o.batch_size, 1))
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
        def digest(samples: list[Sample]) -> str:
            return hashlib.sha256(b"|".join(part.tobytes() for sample in samples for part in sample)).hexdigest()

        return {"splits": {name: digest(samples) for name, samples in self.splits.items()}, "files": self.files}

    def describe(self) -> list[str]:
        ending = f"; an answer ends with {self.tokenizer.template.end}" if self.tokenizer.about["chats"] else ""
        lines = [f"tokenizer: the base model's, vocabulary {self.tokenizer.size:,}{ending}"]
        for name, samples in self.splits.items():
            if not samples:
                continue
            tokens = sum(len(sample.ids) for sample in samples)
            targets = sum(int(sample.trained.sum()) for sample in samples)
            lines.append(f"{name}: {len(samples):,} {self.unit}, {tokens:,} tokens, of which {targets:,} are targets")
        return lines

    def describe_epoch(self, o: Namespace) -> str:
        full = self.lengths.sum() / (len(self.plan) * o.tgt_len)
        return (
            f"an epoch is {self.batches_per_epoch(o):,} batches of {o.batch_size} rows; its {len(self.plan):,} rows "
            f"of {o.tgt_len} tokens are {full:.1%} full"
        )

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
        return self.batch(Namespace(batch_size=len(rows), tgt_len=o.tgt_len, pad_to_sequence_len=True), "train", rows)


def unpacked(n: int) -> Rows:
    return [[sample] for sample in range(n)]

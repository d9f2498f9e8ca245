"""Conversations as Data."""

import hashlib
import itertools
import logging
import math
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import Refusal
from ..moved import kept_in_reader1
from ..text.batches import IGNORE, Batch
from ..text.held_out import only_held_out
from ..text.staging import HELD_OUT
from ..text.tokenizers import BaseTokenizer
from .conversations import read_entry
from .packing import Rows, pack_in_order, pack_tightly
from .samples import keep_usable, tokenized
from .targets import Pieces, Sample

log = logging.getLogger("samebits")

__getattr__ = kept_in_reader1("encode", "usable", folder="finetune")


def load_chats(o: Namespace, tokenizer: BaseTokenizer, to_score: bool) -> "Chats":
    splits: dict[str, list[Pieces]] = {"train": []}
    files = {}
    record_of: dict[int, str] = {}  # where each sample comes from, by its id()
    _warn_of_idle_eot_tokens(tokenizer)
    for entry in _entries(o):
        found = read_entry(entry, o.encoding, o)
        is_all_held_out = any(found.values()) and not found.get("train")
        if is_all_held_out and not (to_score or "held" in entry):
            raise only_held_out(entry["path"])
        for split, records in found.items():
            if records or (split == "train" and not is_all_held_out):
                split = "valid" if "held" in entry else split
                key, chats = tokenized(records, entry, tokenizer, o)
                files[f"{split}: {Path(entry['path']).name}"] = key
                for (where, _), pieces in zip(records, chats, strict=True):
                    record_of |= dict.fromkeys(map(id, pieces), where)
                splits.setdefault(split, []).extend(keep_usable(chats, entry["path"], o.tgt_len))

    train = splits["train"]
    if "valid" in splits and o.val_set_size:
        raise Refusal(f"--val_set_size={o.val_set_size:g}, but the chats have a validation split. Leave it out.")
    if to_score:
        splits = splits if len(splits) > 1 else {"train": [], "valid": train}
    elif "valid" not in splits:
        size = HELD_OUT if o.val_set_size is None else o.val_set_size
        if size >= 1:
            n = int(size)
        elif o.val_set_size:  # a part that was asked for is never empty
            n = math.ceil(size * len(train))
        else:
            n = int(size * len(train))
        if n >= len(train):
            raise Refusal(f"--val_set_size={size:g} leaves none of {len(train)} chats to train on. Lower it.")
        held = set(np.random.default_rng(0).permutation(len(train))[:n].tolist())  # the same ones for every --seed
        splits["train"] = [chat for i, chat in enumerate(train) if i not in held]
        splits |= {"valid": [train[i] for i in sorted(held)]} if held else {}
    samples = {split: [sample for chat in chats for sample in chat] for split, chats in splits.items()}
    is_split = any(len(chat) > 1 for chats in splits.values() for chat in chats)
    data = Chats(tokenizer, samples, files, o, unit="samples" if is_split else "chats")
    data.records = [record_of[id(sample)] for sample in samples["train"]]
    return data


def _warn_of_idle_eot_tokens(tokenizer: BaseTokenizer) -> None:
    named = tokenizer.about.get("eot_tokens") if tokenizer.about["chats"] else None
    if named and tokenizer.template.end not in named:
        log.warning(
            f"the template ends an answer with {tokenizer.template.end}, so that is trained, and --eot_tokens only "
            "stop generation. To train another end, give a template that writes it, by --chat_template_jinja"
        )


def _entries(o: Namespace) -> list[dict[str, Any]]:
    """--valid_data is read as the first data set is."""
    where = "path", "split", "name", "revision", "data_files"
    how = {key: value for key, value in o.datasets[0].items() if key not in where}
    return [*o.datasets, {"path": o.valid_data, "held": True, **how}] if o.valid_data else o.datasets


class Chats:
    def __init__(
        self,
        tokenizer: BaseTokenizer,
        splits: dict[str, list[Sample]],
        files: dict[str, str],
        o: Namespace,
        unit: str = "chats",
    ):
        self.unit = unit  # what to call the samples
        self.records: list[str] = []  # for each training sample, its file and line
        self.tokenizer, self.splits, self.files = tokenizer, splits, files
        self.lengths = np.array([sample.places for sample in splits["train"]], np.int64)
        longest_first = sorted(self.lengths.tolist(), reverse=True)
        self.plan = pack_tightly(longest_first, o.tgt_len) if o.sample_packing else unpacked(len(longest_first))
        self.shuffled: tuple[tuple[int, int] | None, Rows] = None, []

    def batches_per_epoch(self, o: Namespace) -> int:
        return math.ceil(len(self.plan) / o.batch_size)

    def epoch(self, seed: int, epoch: int) -> Rows:
        """The plan's rows in a new order. Samples of one length swap places too, so that a row's company varies."""
        if self.shuffled[0] != (seed, epoch):
            rng = np.random.default_rng([seed, epoch])
            sample_at = np.lexsort((rng.random(len(self.lengths)), -self.lengths))
            self.shuffled = (seed, epoch), [sample_at[self.plan[i]].tolist() for i in rng.permutation(len(self.plan))]
        return self.shuffled[1]

    def train_batch(self, o: Namespace, number: int) -> Batch:
        epoch, index = divmod(number, self.batches_per_epoch(o))
        return self.batch(o, "train", self.epoch(o.seed, epoch)[index * o.batch_size : (index + 1) * o.batch_size])

    def can_score(self, split: str) -> bool:
        return bool(self.splits.get(split))

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        """As with text, reading the first row of every batch, then the second, and so on, gives the data's order."""
        lengths = [sample.places for sample in self.splits[split]]
        rows = pack_in_order(lengths, o.tgt_len) if o.sample_packing else unpacked(len(lengths))
        n = math.ceil(len(rows) / o.batch_size)
        return (self.batch(o, split, rows[i::n]) for i in range(n))

    def batch(self, o: Namespace, split: str, rows: Rows) -> Batch:
        """Positions restart at each sample, and that is how the model knows where attention must stop."""
        chosen = [[self.splits[split][i] for i in row] for row in rows]
        width = o.tgt_len if o.pad_to_sequence_len else max(sum(sample.places for sample in row) for row in chosen)
        inputs, targets = (np.full((o.batch_size, width), value) for value in (self.tokenizer.separator, IGNORE))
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

    def bytes_per_token(self, split: str) -> None:
        return None

    def prompt(self) -> list[int]:
        """A chat up to its first answer."""
        sample = self.splits["valid" if self.can_score("valid") else "train"][0]
        return sample.ids[: sample.trained.argmax()].tolist()

    def preview(self) -> str:
        sample = self.splits["train"][0]
        runs = itertools.groupby(zip(sample.ids.tolist(), sample.trained, strict=True), key=lambda pair: pair[1])
        texts = ((self.tokenizer.decode([i for i, _ in run]), trained) for trained, run in runs)
        return "".join(f"[[{text}]]" if trained else text for text, trained in texts) + "\n([[...]] is trained on)"

    def identity(self) -> dict[str, Any]:
        def digest(samples: list[Sample]) -> str:
            return hashlib.sha256(b"|".join(part.tobytes() for sample in samples for part in sample)).hexdigest()

        return {"splits": {name: digest(samples) for name, samples in self.splits.items()}, "files": self.files}

    def describe(self) -> list[str]:
        ending = f"; an answer ends with {self.tokenizer.template.end}" if self.tokenizer.about["chats"] else ""
        return [f"tokenizer: the base model's, vocabulary {self.tokenizer.size:,}{ending}"] + [
            f"{name}: {len(samples):,} {self.unit}, {sum(len(s.ids) for s in samples):,} tokens, "
            f"of which {sum(int(s.trained.sum()) for s in samples):,} are targets"
            for name, samples in self.splits.items()
            if samples
        ]

    def describe_epoch(self, o: Namespace) -> str:
        full = self.lengths.sum() / (len(self.plan) * o.tgt_len)
        return (
            f"an epoch is {self.batches_per_epoch(o):,} batches of {o.batch_size} rows; its {len(self.plan):,} rows "
            f"of {o.tgt_len} tokens are {full:.1%} full"
            + ("" if o.sample_packing else " (--sample_packing fills them)")
        )


def unpacked(n: int) -> Rows:
    return [[sample] for sample in range(n)]

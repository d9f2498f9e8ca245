"""--mix: several sources as one Data.

Training goes in rounds of --shuffle batches. In a round, each row takes one *turn*: it reads a block of one source.
The turns are dealt out by arithmetic, not by chance, so the shares hold from the start, and any round is found at once.
"""

import copy
import math
from argparse import Namespace
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from ..config.weights import Weights, paths_by_name, shares
from ..errors import Refusal
from ..optim.schedules import progress
from .batches import Batch, Corpus
from .cache import cache_folder, learnt_from_all
from .corpus import corpus_of, given_tokenizer, staging_of
from .selection import Selection, holds_chats, select
from .shuffle import permuted, random_words
from .sources import all_files
from .tokenizers import BaseTokenizer, Tokenizer

if TYPE_CHECKING:
    from ..finetune.chats import Chats


class _Text:
    """A Corpus as a source. Each pass cuts it into blocks of --shuffle segments, and reads those in a new order."""

    def __init__(self, name: str, data: Corpus) -> None:
        self.name, self.data = name, data
        self.targets = len(data.splits["train"].tokens) - 1 if "train" in data.splits else 0

    def targets_per_row(self, o: Namespace) -> Fraction:
        return Fraction(o.tgt_len)

    def rows(self, o: Namespace, turns: range, segment: int) -> Batch:
        starts = np.array([self._start(o, turn) for turn in turns]) + segment * o.tgt_len
        at = starts[:, None] + np.arange(o.tgt_len + 1)
        if self.targets < o.shuffle * o.tgt_len:
            at %= self.targets + 1
        ids = self.data.read("train", at)
        positions = (torch.arange(o.tgt_len).expand(len(turns), -1),) if o.datasets else ()  # as chats have them
        return Batch(ids[:, :-1], ids[:, 1:], segment == 0, positions)

    def _start(self, o: Namespace, turn: int) -> int:
        length = o.shuffle * o.tgt_len
        blocks, spare = divmod(self.targets, length)
        if blocks == 0:  # so small a source is read round and round
            return turn * length % (self.targets + 1)
        epoch, place = divmod(turn, blocks)
        draw = random_words(o.seed, self.name, epoch, "offset")[0] % (3 * spare + 1) - spare
        offset = min(max(draw, 0), spare)  # as in Corpus.train_batch
        return offset + permuted(place, blocks, o.seed, self.name, epoch) * length


class _Conversations:
    """Chats as a source. Their rows are shuffled already, and need no memory."""

    def __init__(self, name: str, data: "Chats") -> None:
        self.name, self.data = name, data
        self.targets = sum(int(sample.trained[1:].sum()) for sample in data.splits["train"])

    def targets_per_row(self, o: Namespace) -> Fraction:
        return Fraction(self.targets, len(self.data.plan))

    def rows(self, o: Namespace, turns: range, segment: int) -> Batch:
        places = (divmod(turn * o.shuffle + segment, len(self.data.plan)) for turn in turns)
        rows = [self.data.epoch(o.seed, epoch)[place] for epoch, place in places]
        padded = Namespace(batch_size=len(rows), tgt_len=o.tgt_len, pad_to_sequence_len=True)
        return self.data.batch(padded, "train", rows)


class _Stretch(NamedTuple):
    """Rounds with the same weights."""

    rounds: float  # how many; infinity for the last
    quotas: dict[str, int]  # the turns go in this proportion. The smallest comes first.


def _deal(turns: int, quotas: dict[str, int]) -> dict[str, int]:
    """How many of so many turns each source gets: its rounded part of what those before it have left.

    No source's number falls as `turns` grows, so the difference between two deals is a deal too.
    """
    dealt, total = {}, sum(quotas.values())
    for name, quota in quotas.items():
        dealt[name] = (2 * turns * quota + total) // (2 * total)
        turns -= dealt[name]
        total -= quota
    return dealt


class Mix:
    def __init__(self, sources: list[_Text | _Conversations], mix: Weights) -> None:
        self._sources = {source.name: source for source in sources}
        self._shares = shares(mix)
        self._heaviest = self._sources[max(self._shares, key=self._shares.__getitem__)].data
        self._planned: tuple[Any, list[_Stretch]] = None, []
        self.tokenizer = self._heaviest.tokenizer

    def _stretches(self, o: Namespace) -> list[_Stretch]:
        """--earlier_options has the weights from before each change. They held until that round ended."""
        inputs = o.mix, o.earlier_options, o.shuffle, o.tgt_len
        if self._planned[0] == inputs:
            return self._planned[1]
        changes = [(s.get("until_batch", s["until_step"]), s["mix"]) for s in o.earlier_options or () if "mix" in s]
        ends = [(math.ceil(batch / o.shuffle), mix) for batch, mix in changes]
        stretches: list[_Stretch] = []
        begin: float = 0
        for end, mix in [*ends, (math.inf, o.mix)]:
            stretch = _Stretch(end - begin, self._quotas(o, mix))
            if stretches and stretches[-1].quotas == stretch.quotas:
                stretch = stretch._replace(rounds=stretches.pop().rounds + stretch.rounds)
            stretches.append(stretch)
            begin = end
        self._planned = copy.deepcopy(inputs), stretches
        return stretches

    def _quotas(self, o: Namespace, mix: Weights) -> dict[str, int]:
        """Weights are of tokens, so a source with fewer targets in a row needs more turns."""
        wanted = shares(mix)
        if wanted.keys() != self._sources.keys():
            raise Refusal(
                f"the run mixes {', '.join(self._sources)}, and cannot also be one of {', '.join(wanted)}. Only the "
                "weights may change: list every source from the start, with a weight of 0 until it is wanted."
            )
        rates = {name: share / self._sources[name].targets_per_row(o) for name, share in wanted.items() if share}
        whole = math.lcm(*(rate.denominator for rate in rates.values()))
        return {name: int(rates[name] * whole) for name in sorted(rates, key=rates.__getitem__)}

    def _turns_before(self, o: Namespace, round_: int) -> dict[str, int]:
        turns = dict.fromkeys(self._sources, 0)
        for stretch in self._stretches(o):
            rounds = int(min(round_, stretch.rounds))
            for name, dealt in _deal(rounds * o.batch_size, stretch.quotas).items():
                turns[name] += dealt
            round_ -= rounds
        return turns

    def train_batch(self, o: Namespace, number: int) -> Batch:
        round_, segment = divmod(number, o.shuffle)
        begin, end = self._turns_before(o, round_), self._turns_before(o, round_ + 1)
        turns = {name: range(begin[name], end[name]) for name in self._sources}
        parts = [source.rows(o, turns[name], segment) for name, source in self._sources.items() if turns[name]]
        inputs = torch.cat([part.inputs for part in parts])
        targets = torch.cat([part.targets for part in parts])
        layout = tuple(map(torch.cat, zip(*(part.layout for part in parts), strict=True)))
        return Batch(inputs, targets, segment == 0, layout)

    def batches_per_epoch(self, o: Namespace) -> int:
        """As many rows as the sources have together. The weights play no part, so changing them moves no schedule."""
        for name, source in self._sources.items():
            if source.targets < 1:
                raise Refusal(f"--mix: {name} has nothing to train on. Check its path, or leave it out.")
        rows = sum(source.targets / source.targets_per_row(o) for source in self._sources.values())
        return max(1, int(rows / o.batch_size))

    def parts(self, split: str) -> dict[str, float]:
        """The splits that are scored in place of this one, and their weights in its loss."""
        if "/" in split:
            return {}
        scored = {name: share for name, share in self._shares.items() if self._sources[name].data.can_score(split)}
        total = sum(scored.values())
        return {f"{split}/{name}": float(share / total) for name, share in scored.items()} if total else {}

    def can_score(self, split: str) -> bool:
        split, _, name = split.partition("/")
        return self._sources[name].data.can_score(split) if name else bool(self.parts(split))

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        """Of one part, such as valid/books. A whole split gives its parts in turn."""
        for part in [split] if "/" in split else self.parts(split):
            split, _, name = part.partition("/")
            yield from self._sources[name].data.eval_batches(o, split)

    def bytes_per_token(self, split: str) -> float | None:
        if "/" in split:
            split, _, name = split.partition("/")
            return self._sources[name].data.bytes_per_token(split)
        sizes = [(weight, self.bytes_per_token(part)) for part, weight in self.parts(split).items() if weight]
        return sum(weight * (size or 0) for weight, size in sizes) if all(size for _, size in sizes) else None

    def prompt(self) -> list[int]:
        return self._heaviest.prompt()

    def identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"splits": {}, "files": {}}
        for name, source in self._sources.items():
            own = source.data.identity()
            identity["splits"] |= {f"{split}/{name}": digest for split, digest in own["splits"].items()}
            identity["files"] |= {f"{name}, {file}": digest for file, digest in own["files"].items()}
        return identity

    def preview(self) -> str:
        return "\n\n".join(f"--- {name} ---\n{source.data.preview()}" for name, source in self._sources.items())

    def describe(self) -> list[str]:
        """Each source's first line is about the tokenizer."""
        lines = [f"{name}, {line}" for name, source in self._sources.items() for line in source.data.describe()[1:]]
        return [self._heaviest.describe()[0], *lines]

    def describe_epoch(self, o: Namespace) -> str:
        per_epoch = self.batches_per_epoch(o)
        _, total = progress(o, 0, 0, per_epoch)
        rounds, rest = divmod(total, o.shuffle)
        begin, end = self._turns_before(o, rounds), self._turns_before(o, rounds + 1)
        lines = [
            f"an epoch is {per_epoch:,} batches of {o.batch_size} x {o.tgt_len} tokens, as many as the sources have "
            f"together; every {o.shuffle} batch(es), the rows are dealt out anew"
        ]
        for name, source in self._sources.items():
            rows = begin[name] * o.shuffle + (end[name] - begin[name]) * rest
            drawn = round(rows * source.targets_per_row(o))
            lines.append(
                f"  {name}: {100 * float(self._shares[name]):.3g}% of the weight; the run's {total:,} steps draw "
                f"{drawn:,} tokens, and so read it {drawn / source.targets:,.2f} times"
            )
        return "\n".join(lines)


def load_mix(o: Namespace, tokenizer: Tokenizer | None, to_score: bool) -> Mix:
    """Each source is read as --data would read it, so the weights play no part in the cache."""
    paths = paths_by_name(o.mix)
    for path in paths.values():
        if not all_files(path):
            raise Refusal(f"--mix: {path} does not exist, is empty, or matches nothing as a glob. Check the path.")
    options = {name: Namespace(**vars(o) | {"data": path, "mix": None}) for name, path in paths.items()}
    sources: dict[str, _Text | _Conversations] = {}
    texts: dict[str, Selection] = {}
    for name, own in options.items():
        if o.datasets and isinstance(tokenizer, BaseTokenizer) and holds_chats(own):
            from ..finetune.chats import load_chats

            own.datasets = [{"path": own.data}]
            sources[name] = _Conversations(name, load_chats(own, tokenizer, to_score))
        else:
            own.dataset = None if o.dataset == "chat" else o.dataset
            texts[name] = select(own)
    _check_apart(paths, texts)

    tokenizer = tokenizer or _common_tokenizer(o, [(texts[name], options[name]) for name in texts], to_score)
    for name, files in texts.items():
        sources[name] = _Text(name, corpus_of(files, options[name], tokenizer, to_score))
    return Mix([sources[name] for name in paths], o.mix)


def _common_tokenizer(o: Namespace, texts: list[tuple[Selection, Namespace]], to_score: bool) -> Tokenizer | None:
    """None if all sources are token ids, for which the options say enough."""
    of_ids = [own.data for files, own in texts if files.are_ids]
    if len(of_ids) == len(texts):
        return None
    are_bytes = o.tokenizer == "byte" and o.vocab_size == 256
    if of_ids and o.tokenizer in ("byte", "word", "bpe") and not are_bytes:
        raise Refusal(
            f"--mix: {of_ids[0]} holds token ids, and the text beside it needs the same tokenizer. "
            "Name the one that made them, such as --tokenizer=gpt2."
        )
    if given := given_tokenizer(o):
        return given
    return learnt_from_all(cache_folder(o.cache_dir), [staging_of(files, own, to_score) for files, own in texts], o)


def _check_apart(paths: dict[str, str], texts: dict[str, Selection]) -> None:
    """Or one source could train on what another holds out."""
    owners: dict[Path, str] = {}
    for name, path in paths.items():
        for file in [source.path for source in texts[name].files] if name in texts else all_files(path):
            if (other := owners.setdefault(file.resolve(), name)) != name:
                raise Refusal(
                    f"--mix: {file} is a part of both {other} and {name}, so one could train on what the other "
                    "holds out. Give each file to one source, with globs if need be."
                )

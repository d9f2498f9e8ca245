"""--mix: the batches of several sources, as one Data. mix_sources.py loads the sources.

Training goes in *rounds* of --shuffle batches. In a round, each row reads one *block*: --shuffle consecutive segments
of one source. How many blocks each source gets is computed from the weights, and not sampled. So the shares hold from
the first step, and any round can be found without going through those before it.
"""

import itertools
import math
from argparse import Namespace
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from ..config.budget import progress
from ..config.weights import Weights, shares
from ..errors import Refusal
from .batches import Batch, Corpus
from .interface import Data
from .shuffle import permuted, random_words


class _TextSource:
    """Each pass over the text cuts it into blocks, and reads those in a new order. Chats have the same methods."""

    def __init__(self, name: str, data: Corpus) -> None:
        self.name, self.data = name, data
        self.targets = len(data.splits["train"].tokens) - 1 if "train" in data.splits else 0

    def targets_per_row(self, o: Namespace) -> Fraction:
        return Fraction(o.tgt_len)

    def rows(self, o: Namespace, blocks: range, segment: int) -> Batch:
        """That segment of each of these blocks. Blocks are numbered as they are read, from the run's start."""
        block_length = o.shuffle * o.tgt_len
        if self.targets < block_length:  # too short for one block, so rows wrap around at its end
            n_tokens = self.targets + 1
            starts = [block * block_length % n_tokens + segment * o.tgt_len for block in blocks]
            ids = self.data.read_rows([0], n_tokens)[0, np.add.outer(starts, np.arange(o.tgt_len + 1)) % n_tokens]
        else:
            starts = [self._start_of(block, block_length, o.seed) + segment * o.tgt_len for block in blocks]
            ids = self.data.read_rows(starts, o.tgt_len + 1)
        layout: tuple[torch.Tensor, ...] = ()
        if o.datasets:  # rows of chats carry their positions, so rows of text beside them must too
            layout = (torch.arange(o.tgt_len).expand(len(blocks), -1),)
        return Batch(ids[:, :-1], ids[:, 1:], segment == 0, layout)

    def _start_of(self, block: int, block_length: int, seed: int) -> int:
        per_pass, spare = divmod(self.targets, block_length)
        epoch, index = divmod(block, per_pass)
        # A pass starts up to `spare` tokens in. Clipping a wider draw makes both 0 and `spare` likely,
        # so that neither the first tokens nor the last are always left out.
        draw = random_words(seed, self.name, epoch, "offset")[0] % (3 * spare + 1) - spare
        offset = min(max(draw, 0), spare)
        return offset + permuted(index, per_pass, seed, self.name, epoch) * block_length


_Quotas = tuple[tuple[str, int], ...]  # sources and their weights in blocks, as whole numbers, the largest first


@lru_cache(4096)  # the batches of a round all ask for the same
def _apportion(n_blocks: int, quotas: _Quotas) -> tuple[tuple[str, int], ...]:
    """How many of the first n_blocks blocks each source gets. None is more than two off its exact share.

    The sources are split into two groups of about equal weight, each group gets its rounded share, and so on within
    each group. No source's count falls as n_blocks grows, so the difference of two results says who gets the blocks
    between them.
    """
    if len(quotas) == 1:
        name, _ = quotas[0]
        return ((name, n_blocks),)
    *sums, total = itertools.accumulate(quota for _, quota in quotas)
    last = min(range(len(sums)), key=lambda i: abs(2 * sums[i] - total))  # the last source of the first group
    of_first = (n_blocks * sums[last] + total // 2) // total
    return _apportion(of_first, quotas[: last + 1]) + _apportion(n_blocks - of_first, quotas[last + 1 :])


class Mix:
    def __init__(self, sources: dict[str, Any], mix: Weights) -> None:
        """`sources` are by name, and `mix` has the weights by path."""
        self._data: dict[str, Data] = sources
        self._sources: dict[str, Any] = {
            name: _TextSource(name, data) if isinstance(data, Corpus) else data for name, data in sources.items()
        }
        self._shares = shares(mix)
        self._heaviest = self._data[max(self._shares, key=self._shares.__getitem__)]
        self._phases: dict[str, list[tuple[int, _Quotas]]] = {}  # _plan(), by the options that it follows from
        self.sources = list(sources.values())
        self.tokenizer = self._heaviest.tokenizer

    def _plan(self, o: Namespace) -> list[tuple[int, _Quotas]]:
        """The rounds in which the weights change. --earlier_options has the old ones, which hold to a round's end."""
        changes = [entry for entry in o.earlier_options or () if "mix" in entry]
        ends = [entry.get("until_batch", entry["until_step"]) for entry in changes]
        first_rounds = [0] + [math.ceil(end / o.shuffle) for end in ends]
        mixes = [entry["mix"] for entry in changes] + [o.mix]
        phases: list[tuple[int, _Quotas]] = []
        for first_round, mix in zip(first_rounds, mixes, strict=True):
            quotas = self._quotas(o, mix)
            if not phases or quotas != phases[-1][1]:  # 6:2 after 3:1 is no change, and must move no row
                phases.append((first_round, quotas))
        return phases

    def _quotas(self, o: Namespace, mix: Weights) -> _Quotas:
        """The weights are shares of the targets, so a source with fewer targets in a row needs more blocks."""
        wanted = shares(mix)
        if wanted.keys() != self._sources.keys():
            raise Refusal(
                f"the run mixes {', '.join(self._sources)}, and cannot also be one of {', '.join(wanted)}. Only the "
                "weights may change: list every source from the start, with a weight of 0 until it is wanted."
            )
        rates = {name: share / self._sources[name].targets_per_row(o) for name, share in wanted.items() if share}
        denominator = math.lcm(*(rate.denominator for rate in rates.values()))
        largest_first = sorted(rates, key=lambda name: -rates[name])
        return tuple((name, int(rates[name] * denominator)) for name in largest_first)

    def _blocks_in(self, o: Namespace, round_: int) -> dict[str, range]:
        """The numbers of the blocks that the round reads of each source."""
        before, after = self._blocks_before(o, round_), self._blocks_before(o, round_ + 1)
        return {name: range(before[name], after[name]) for name in self._sources}

    def _blocks_before(self, o: Namespace, round_: int) -> dict[str, int]:
        key = repr((o.mix, o.earlier_options, o.shuffle, o.tgt_len))
        if key not in self._phases:
            self._phases[key] = self._plan(o)
        counts = dict.fromkeys(self._sources, 0)
        end = round_
        for first_round, quotas in reversed(self._phases[key]):
            if first_round < end:
                for name, count in _apportion((end - first_round) * o.batch_size, quotas):
                    counts[name] += count
                end = first_round
        return counts

    def train_batch(self, o: Namespace, number: int) -> Batch:
        round_, segment = divmod(number, o.shuffle)
        blocks = self._blocks_in(o, round_)
        parts = [source.rows(o, blocks[name], segment) for name, source in self._sources.items() if blocks[name]]
        inputs = torch.cat([part.inputs for part in parts])
        targets = torch.cat([part.targets for part in parts])
        layout = tuple(map(torch.cat, zip(*(part.layout for part in parts), strict=True)))
        return Batch(inputs, targets, segment == 0, layout)

    def batches_per_epoch(self, o: Namespace) -> int:
        """Enough for all the sources' tokens. The weights play no part, so they move no schedule."""
        for name, source in self._sources.items():
            if source.targets < 1:
                raise Refusal(f"--mix: {name} has nothing to train on. Check its path, or leave it out.")
        rows = sum(source.targets / source.targets_per_row(o) for source in self._sources.values())
        return max(1, int(rows / o.batch_size))

    def _part(self, part: str) -> tuple[Data, str]:
        """For valid/books, the source and its split."""
        split, _, name = part.partition("/")
        return self._data[name], split

    def parts(self, split: str) -> dict[str, float]:
        """{"valid/books": 0.75, ...}: the sources that have the split, each with its weight in the split's loss."""
        if "/" in split:
            return {}
        scored = {name: share for name, share in self._shares.items() if self._data[name].can_score(split)}
        total = sum(scored.values())
        if total == 0:
            return {f"{split}/{name}": 1 / len(scored) for name in scored}
        return {f"{split}/{name}": float(share / total) for name, share in scored.items()}

    def can_score(self, split: str) -> bool:
        whole, _, name = split.partition("/")
        return split in self.parts(whole) if name else bool(self.parts(whole))

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        """For valid/books, that source's batches. For valid, those of each source in turn."""
        for data, own_split in map(self._part, self.parts(split) or [split]):
            yield from data.eval_batches(o, own_split)

    def bytes_per_token(self, split: str, n_scored: int, scored: Iterator[Batch]) -> float | None:
        data, own_split = self._part(split)
        return data.bytes_per_token(own_split, n_scored, scored)

    def prompt(self) -> list[int]:
        return self._heaviest.prompt()

    def identity(self) -> dict[str, Any]:
        identity: dict[str, Any] = {"splits": {}, "files": {}}
        for name, data in self._data.items():
            own = data.identity()
            identity["splits"] |= {f"{split}/{name}": digest for split, digest in own["splits"].items()}
            identity["files"] |= {f"{name}, {file}": digest for file, digest in own["files"].items()}
        return identity

    def preview(self) -> str:
        return "\n\n".join(f"--- {name} ---\n{data.preview()}" for name, data in self._data.items())

    def describe(self) -> list[str]:
        lines = self._heaviest.describe()[:1]  # the line about the tokenizer, which all sources share
        for name, data in self._data.items():
            lines += [f"{name}, {line}" for line in data.describe()[1:]]
        for split in filter(self.parts, ("valid", "test")):
            if lacking := [name for name in self._sources if not self.can_score(f"{split}/{name}")]:
                lines.append(f"the {split} loss leaves out the source(s) without that split: {', '.join(lacking)}")
        return lines

    def describe_epoch(self, o: Namespace) -> str:
        per_epoch = self.batches_per_epoch(o)
        _, total = progress(o, 0, 0, per_epoch)
        whole_rounds, more_batches = divmod(total, o.shuffle)
        last_blocks = self._blocks_in(o, whole_rounds)
        lines = [
            f"an epoch is {per_epoch:,} batches of {o.batch_size} x {o.tgt_len} tokens, as many as the sources have "
            f"together; every {o.shuffle} batch(es), the rows are shared out among the sources again"
        ]
        for name, source in self._sources.items():
            rows = last_blocks[name].start * o.shuffle + len(last_blocks[name]) * more_batches
            drawn = round(rows * source.targets_per_row(o))
            lines.append(
                f"  {name}: {100 * float(self._shares[name]):.3g}% of the weight; the run's {total:,} steps draw "
                f"{drawn:,} tokens, and so read it {drawn / source.targets:,.2f} times"
            )
        return "\n".join(lines)

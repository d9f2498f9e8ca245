"""--mix: several sources as one Data.

Training goes in rounds of --shuffle batches. In a round, each row takes one *turn*: it reads a block of one source.
The turns are dealt out by arithmetic, not by chance, so the shares hold from the start, and any round is found at once.
"""

import itertools
import logging
import math
from argparse import Namespace
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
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
from .decoding import suffix
from .forms import has_field
from .readers import RECORDS
from .selection import Selection, is_data_of_run, select, without_copies
from .shuffle import permuted, random_words
from .sources import all_files
from .tokenizers import BaseTokenizer, Tokenizer

if TYPE_CHECKING:
    from ..finetune.chats import Chats

log = logging.getLogger("samebits")


class _Text:
    """A Corpus as a source. Each pass cuts it into blocks of --shuffle segments, and reads those in a new order."""

    def __init__(self, name: str, data: Corpus) -> None:
        self.name, self.data = name, data
        self.targets = len(data.splits["train"].tokens) - 1 if "train" in data.splits else 0

    def targets_per_row(self, o: Namespace) -> Fraction:
        return Fraction(o.tgt_len)

    def rows(self, o: Namespace, turns: range, segment: int) -> Batch:
        starts = [self._start(o, turn) + segment * o.tgt_len for turn in turns]
        if self._is_under_a_block(o):
            ids = self.data.read("train", np.add.outer(starts, np.arange(o.tgt_len + 1)) % (self.targets + 1))
        else:
            ids = self.data.read_rows("train", starts, o.tgt_len + 1)
        positions = (torch.arange(o.tgt_len).expand(len(turns), -1),) if o.datasets else ()  # as chats have them
        return Batch(ids[:, :-1], ids[:, 1:], segment == 0, positions)

    def _is_under_a_block(self, o: Namespace) -> bool:
        """Then a row reads it round and round."""
        return self.targets < o.shuffle * o.tgt_len

    def _start(self, o: Namespace, turn: int) -> int:
        length = o.shuffle * o.tgt_len
        if self._is_under_a_block(o):
            return turn * length % (self.targets + 1)
        blocks, spare = divmod(self.targets, length)
        epoch, place = divmod(turn, blocks)
        draw = random_words(o.seed, self.name, epoch, "offset")[0] % (3 * spare + 1) - spare
        offset = min(max(draw, 0), spare)  # clipped, so that the text's very ends get their turn too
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


_Quotas = tuple[tuple[str, int], ...]  # the turns go to these sources, in this proportion. The largest comes first.


class _Stretch(NamedTuple):
    """The rounds from `begin` to the next stretch, which have the same weights."""

    begin: int
    quotas: _Quotas


@lru_cache(4096)  # the batches of a round all ask for the same
def _deal(turns: int, quotas: _Quotas) -> tuple[tuple[str, int], ...]:
    """How many of so many turns each source gets. None is more than two off its share.

    The sources are halved by weight, again and again, and each half gets its rounded part. No source's number falls as
    `turns` grows, so the difference between two deals is a deal too.
    """
    if len(quotas) == 1:
        return ((quotas[0][0], turns),)
    *sums, total = itertools.accumulate(quota for _, quota in quotas)
    last = min(range(len(sums)), key=lambda i: abs(2 * sums[i] - total))  # of the first half
    rounded = (turns * sums[last] + total // 2) // total
    return _deal(rounded, quotas[: last + 1]) + _deal(turns - rounded, quotas[last + 1 :])


class Mix:
    def __init__(self, sources: list[_Text | _Conversations], mix: Weights) -> None:
        self._sources = {source.name: source for source in sources}
        self._shares = shares(mix)
        self._heaviest = self._sources[max(self._shares, key=self._shares.__getitem__)].data
        self._stretches: dict[str, list[_Stretch]] = {}  # by the options that they follow from
        self.tokenizer = self._heaviest.tokenizer

    @property
    def sources(self) -> "list[Corpus | Chats]":
        return [source.data for source in self._sources.values()]

    def _plan(self, o: Namespace) -> list[_Stretch]:
        """--earlier_options has the weights from before each change, which held until that round ended."""
        changes = [entry for entry in o.earlier_options or () if "mix" in entry]
        begins = [0, *(math.ceil(entry.get("until_batch", entry["until_step"]) / o.shuffle) for entry in changes)]
        mixes = [*(entry["mix"] for entry in changes), o.mix]
        stretches: list[_Stretch] = []
        for begin, mix in zip(begins, mixes, strict=True):
            quotas = self._quotas(o, mix)
            if not stretches or quotas != stretches[-1].quotas:  # 6:2 after 3:1 is no change, and must move no row
                stretches.append(_Stretch(begin, quotas))
        return stretches

    def _quotas(self, o: Namespace, mix: Weights) -> _Quotas:
        """Weights are of tokens, so a source with fewer targets in a row needs more turns."""
        wanted = shares(mix)
        if wanted.keys() != self._sources.keys():
            raise Refusal(
                f"the run mixes {', '.join(self._sources)}, and cannot also be one of {', '.join(wanted)}. Only the "
                "weights may change: list every source from the start, with a weight of 0 until it is wanted."
            )
        rates = {name: share / self._sources[name].targets_per_row(o) for name, share in wanted.items() if share}
        whole = math.lcm(*(rate.denominator for rate in rates.values()))
        return tuple((name, int(rates[name] * whole)) for name in sorted(rates, key=lambda name: -rates[name]))

    def _turns_before(self, o: Namespace, round_: int) -> dict[str, int]:
        key = repr((o.mix, o.earlier_options, o.shuffle, o.tgt_len))
        if key not in self._stretches:
            self._stretches[key] = self._plan(o)
        turns, end = dict.fromkeys(self._sources, 0), round_
        for begin, quotas in reversed(self._stretches[key]):
            if begin < end:
                for name, dealt in _deal((end - begin) * o.batch_size, quotas):
                    turns[name] += dealt
                end = begin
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

    def _part(self, part: str) -> tuple["Corpus | Chats", str]:
        """For valid/books, the source and its split."""
        split, _, name = part.partition("/")
        return self._sources[name].data, split

    def parts(self, split: str) -> dict[str, float]:
        """The sources that have the split, with their weights in its loss. If those are all 0, they count alike."""
        if "/" in split:
            return {}
        scored = {name: share for name, share in self._shares.items() if self._sources[name].data.can_score(split)}
        total = sum(scored.values())
        return {f"{split}/{name}": float(share / total) if total else 1 / len(scored) for name, share in scored.items()}

    def can_score(self, split: str) -> bool:
        return split in self.parts(split.partition("/")[0]) if "/" in split else bool(self.parts(split))

    def eval_batches(self, o: Namespace, split: str) -> Iterator[Batch]:
        """Of one part. A whole split gives its parts in turn."""
        for data, own_split in map(self._part, self.parts(split) or [split]):
            yield from data.eval_batches(o, own_split)

    def bytes_per_token(self, split: str) -> float | None:
        mean = 0.0
        for part, weight in (self.parts(split) or {split: 1.0}).items():
            data, own_split = self._part(part)
            size = data.bytes_per_token(own_split)
            if size is None:
                return None
            mean += weight * size
        return mean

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
        lines = self._heaviest.describe()[:1]
        for name, source in self._sources.items():
            _same_tokenizer, *splits = source.data.describe()
            lines += [f"{name}, {line}" for line in splits]
        for split in filter(self.parts, ("valid", "test")):
            if lacking := [name for name in self._sources if not self.can_score(f"{split}/{name}")]:
                lines.append(f"the {split} loss leaves out the source(s) without that split: {', '.join(lacking)}")
        return lines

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
    options = {name: _options_for(path, o) for name, path in paths_by_name(o.mix).items()}
    if o.text_field and not to_score and not any(own.text_field for own in options.values()):
        raise Refusal(f"--text_field={o.text_field}: no source of --mix has that field. Check its spelling.")
    scores_all = {name: to_score and not is_data_of_run(own) for name, own in options.items()}
    texts = {name: select(own) for name, own in options.items() if own.dataset != "chat"}
    _check_apart(options, texts)
    held_out = tuple(path for files in texts.values() for path in files.held_out)
    for name, files in texts.items():  # token files lose their copies later, once they have hashes
        files = files._replace(held_out=held_out)
        texts[name] = files if files.are_ids else without_copies(files, cache_folder(o.cache_dir))

    tokenizer = tokenizer or _common_tokenizer(o, [(texts[name], options[name], scores_all[name]) for name in texts])
    sources: list[_Text | _Conversations] = []
    for name, own in options.items():
        if name in texts:
            sources.append(_Text(name, corpus_of(texts[name], own, tokenizer, scores_all[name])))
        else:
            from ..finetune.chats import load_chats

            assert isinstance(tokenizer, BaseTokenizer)
            sources.append(_Conversations(name, load_chats(own, tokenizer, scores_all[name])))
    return Mix(sources, o.mix)


def _options_for(path: str, o: Namespace) -> Namespace:
    """--dataset=chat and --text_field hold for the sources whose records have such a field."""
    files = all_files(path)
    if not files:
        raise Refusal(f"--mix: {path} does not exist, is empty, or matches nothing as a glob. Check the path.")
    own = Namespace(**vars(o) | {"data": path, "mix": None, "datasets": None})
    records = sorted((file for file in files if suffix(file) in RECORDS), key=lambda file: file.stat().st_size)

    def has(field: str) -> bool:
        return any(has_field(file, field, o.encoding) for file in records[-3:])  # the largest may be metadata

    if o.dataset == "chat" and any(map(has, ("messages", "conversations", "instruction", "completion"))):
        own.datasets = [{"path": path}]
    elif o.dataset == "chat":
        own.dataset = None
        log.info(f"{path} holds no chats, so it is read as text")
    if o.text_field and not has(o.text_field):
        own.text_field = None
        log.info(f"{path} has no field {o.text_field!r}, so it is read as without --text_field")
    return own


def _common_tokenizer(o: Namespace, texts: list[tuple[Selection, Namespace, bool]]) -> Tokenizer | None:
    """None if all sources are token ids, for which the options say enough."""
    of_ids = [own.data for files, own, _ in texts if files.are_ids]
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
    return learnt_from_all(cache_folder(o.cache_dir), [staging_of(*text) for text in texts], o)


def _check_apart(options: dict[str, Namespace], texts: dict[str, Selection]) -> None:
    """Refuse a file that is in two sources."""
    owners: dict[Path, str] = {}
    for name, own in options.items():
        for file in [source.path for source in texts[name].files] if name in texts else all_files(own.data):
            if (other := owners.setdefault(file.resolve(), name)) != name:
                raise Refusal(
                    f"--mix: {file} is a part of both {other} and {name}, so one could train on what the other "
                    "holds out. Give each file to one source, with globs if need be."
                )

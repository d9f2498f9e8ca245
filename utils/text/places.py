"""For --inspect: which file, or which chat, each token of a training batch comes from.

The batch is made a second time, from a split in which each token is replaced by the number of its file or chat.
So this works for any order of the data, an edited one too.
"""

import functools
import itertools
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..files import atomic
from .batches import Corpus
from .cache import cache_folder, cached
from .staging import Span, map_chunks, write_files
from .survey import check_unchanged, key_of
from .tokenizers import Tokenizer


class Place(NamedTuple):
    file: str
    record: str = ""  # for a chat: its line or row

    def __str__(self) -> str:
        return f"{self.file}, {self.record}" if self.record else self.file


class _FileNumbers:
    """Stands in for a split's tokens. It gives the number of each token's file, where the first file has `first`."""

    def __init__(self, length: int, starts: list[int], first: int) -> None:
        self._length, self._starts, self._first = length, np.array(starts), first

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, at: slice) -> np.ndarray:
        return self._first + np.searchsorted(self._starts, np.arange(*at.indices(self._length)), "right") - 1


def places_of_targets(data: Any, o: Namespace, numbers: list[int]) -> tuple[list[Tensor], list[Place]]:
    """For each of these batches, [rows, T] indices into the places. A Data of the user's own has no places."""
    places: list[Place] = []
    originals = []
    try:
        for part in getattr(data, "sources", [data]):  # a mix has several
            if getattr(part, "made_from", None):
                numbered = _numbered_text(part, places)
            elif getattr(part, "records", None):
                numbered = _numbered_chats(part, places)
            else:
                continue
            originals.append((part.splits, part.splits["train"]))
            part.splits["train"] = numbered
        return [data.train_batch(o, number).targets for number in numbers], places
    finally:
        for splits, original in originals:
            splits["train"] = original


def _numbered_text(corpus: Corpus, places: list[Place]) -> Any:
    """The training split, with numbers of files for tokens. The files are appended to `places`."""
    selection, o = corpus.made_from
    split, sources = corpus.splits["train"], selection.sources["train"]
    if len(sources) == 1:
        starts = [0]
    elif selection.are_ids:
        starts = getattr(split.tokens, "starts", [0, 0])[:-1]  # an edit may have put an array in the files' place
    else:
        entry = cache_folder(o.cache_dir) / f"places-{key_of(split.digest, corpus.files)}.npy"
        cached(entry, functools.partial(_write_first_tokens, corpus))
        starts = np.load(entry).tolist()
    numbers: Any = _FileNumbers(len(split.tokens), starts, first=len(places))
    places += [Place(str(source.path)) for source in sources]
    return split._replace(tokens=numbers)


def _numbered_chats(chats: Any, places: list[Place]) -> list[Any]:
    numbered = []
    for sample, where in zip(chats.splits["train"], chats.records, strict=True):
        numbered.append(sample._replace(ids=np.broadcast_to(len(places), sample.ids.shape)))
        file, _, record = where.rpartition(", ")
        places.append(Place(file, record))
    return numbered


def _write_first_tokens(corpus: Corpus, out: Path) -> None:
    """Write the position of each file's first token. To find them, the text is read and tokenized once more."""
    (files, o), tokenizer, path = corpus.made_from, corpus.tokenizer, out.with_name("text")
    with open(path, "wb") as staged:
        first_bytes = write_files(staged, files.sources["train"], files.read, o)
        text = Span(path, 0, staged.tell())
    for source in files.hashed.values():
        check_unchanged(source.path, source.stamp)

    # Tokens can depend on where the text is cut, so cut it where the cache did, and also between the files.
    cache_cuts = [chunk.start for chunk in text.chunks()]
    cuts = sorted({*cache_cuts, *first_bytes, text.stop})
    pieces = [Span(path, start, stop) for start, stop in itertools.pairwise(cuts)]
    counts = map_chunks(functools.partial(_count_tokens, tokenizer), text, "finding the files' tokens", pieces)
    tokens_before = itertools.accumulate(counts, initial=len(tokenizer.opening))
    token_at = dict(zip(cuts, tokens_before, strict=True))
    with atomic(out) as file:
        np.save(file, [0] + [token_at[byte] for byte in first_bytes[1:]])


def _count_tokens(tokenizer: Tokenizer, text: bytes, last: bool) -> int:
    return len(tokenizer.encode_staged(text, last)[0])

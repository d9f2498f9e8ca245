"""Records -> samples: tokenizing them, caching the tokens, and dropping those that cannot be trained on."""

import json
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from ..errors import Refusal, log
from ..files import atomic
from ..text.cache import cache_folder, cached
from ..text.code_key import code_key
from ..text.sources import listed
from ..text.survey import key_of
from .conversations import Records
from .records import Chat, RecordReader
from .targets import LOSE, OTHER_PROMPT, Encoded, Sample, encode_chat, encode_document
from .template import BaseTokenizer

Tokenized = list[tuple[str, list[Sample]]]  # for each record, its file and line, and its samples
_OUTLIERS = 0.05  # the share of a data set's chats that may be dropped as too long. One always may.


def tokenize(records: Records, entry: dict[str, Any], tokenizer: BaseTokenizer, o: Namespace) -> tuple[str, Tokenized]:
    """A hash of what the records say, and their samples."""
    template = None if entry.get("type") == "completion" else tokenizer.template
    if entry.get("type", "").startswith("alpaca") and template and not template.is_alpaca:
        log.info(f"{entry['path']}: the chat template stands in for the prompt of type {entry['type']}")
    reader = RecordReader(entry, template, o.train_on_inputs)
    chats = [(where, reader.read(record, where)) for where, record in records]
    if reader.unused:
        fields = [f"{name} ({n:,})" for name, n in reader.unused.items()]
        log.info(f"{entry['path']}: fields that are not used, and how often: {listed(fields)}")

    def encode_one(chat: Chat | str) -> Encoded:
        if isinstance(chat, str):
            return encode_document(chat, tokenizer, o.tgt_len)
        return encode_chat(chat, tokenizer.template, o.tgt_len, o.train_on_inputs)

    key = key_of(ascii([chat for _, chat in chats]))  # not as JSON, since Arrow has more types
    tokenized, notes = encode_all(chats, encode_one, [key, tokenizer.digest, o.tgt_len, o.train_on_inputs], o)
    for note, n in notes.items():
        line = f"{entry['path']}: {n:,} {note}"
        if note.startswith(LOSE) and not o.allow_drops:
            raise Refusal(f"{line}. To train on the rest of them, add --allow_drops.")
        if note.startswith(OTHER_PROMPT):
            log.warning(line)
        else:
            log.info(line)
    return key, tokenized


def encode_all(
    chats: Records, encode_one: Callable[[Any], Encoded], inputs: list[Any], o: Namespace
) -> tuple[Tokenized, dict[str, int]]:
    """The samples, and how often each note applied. `inputs` and the code make the cache's key."""
    key = key_of(code_key(__name__, encode_one.__module__), inputs)
    entry = cache_folder(o.cache_dir) / f"chats-{key}.safetensors"
    cached(entry, lambda path: _write(path, chats, encode_one))
    by_chat, counts = _read(entry)
    return [(where, samples) for (where, _), samples in zip(chats, by_chat, strict=True)], counts


def _write(path: Path, chats: Records, encode_one: Callable[[Any], Encoded]) -> None:
    by_chat = []
    counts: Counter[str] = Counter()
    for where, chat in tqdm(chats, "tokenizing", unit="chat", disable=None, leave=False, delay=1):
        try:
            samples, notes = encode_one(chat)
        except (ValueError, TypeError, RecursionError) as error:  # tokenizers raises TypeError on broken Unicode
            raise Refusal(f"{where}: {error}. Mend or remove the record.") from None
        by_chat.append(samples)
        counts.update(notes)
    samples = [sample for of_chat in by_chat for sample in of_chat]
    arrays = {
        "ids": np.concatenate([sample.ids for sample in samples] or [np.zeros(0)]),
        "trained": np.concatenate([sample.trained for sample in samples] or [np.zeros(0)]),
        "ends": np.cumsum([len(sample.ids) for sample in samples]),
        "pieces": np.array([len(of_chat) for of_chat in by_chat]),  # how many samples each chat has
        "notes": np.frombuffer(json.dumps(counts).encode(), np.uint8),
    }
    with atomic(path) as file:
        file.write(safetensors.numpy.save(arrays))


def _read(path: Path) -> tuple[list[list[Sample]], Counter[str]]:
    arrays = safetensors.numpy.load_file(path)
    cuts = arrays["ends"][:-1]
    samples = map(Sample, np.split(arrays["ids"], cuts), np.split(arrays["trained"], cuts))
    by_chat = [list(islice(samples, n)) for n in arrays["pieces"]]
    return by_chat, Counter(json.loads(arrays["notes"].tobytes()))


def keep_usable(chats: Tokenized, name: str, o: Namespace) -> Tokenized:
    """Those chats whose samples all have a target, and fit in a row."""
    answered = [
        (where, samples) for where, samples in chats if samples and all(sample.trained[1:].any() for sample in samples)
    ]
    lengths = [max(len(sample.ids) for sample in samples) for _, samples in answered]
    kept = [chat for chat, length in zip(answered, lengths, strict=True) if length <= o.tgt_len]
    n_long = len(answered) - len(kept)
    too_long = f"{n_long:,} longer than --sequence_len={o.tgt_len}"
    are_outliers = n_long <= max(1, _OUTLIERS * len(answered))
    if n_long and not (kept and (are_outliers or o.allow_drops)):
        other_remedy = ", or train on the others with --allow_drops" if kept else ""
        raise Refusal(
            f"{name} has {len(answered):,} chats, with {too_long}. Keep them with --sequence_len={max(lengths)}, "
            f"if the base reads that many tokens. Or else shorten them{other_remedy}."
        )
    if not kept:
        raise Refusal(f"{name} has no chat with anything to train on. Check the data.")
    dropped = f"{too_long} and {len(chats) - len(answered):,} with nothing to train on"
    log.info(f"{name}: kept {len(kept):,} of {len(chats):,} chats; dropped {dropped}")
    return kept

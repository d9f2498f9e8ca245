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
    arrays = safetensors.numpy.load_file(entry)
    about = json.loads(arrays["about"].tobytes())
    cuts = np.cumsum(about["lengths"], dtype=int)
    samples = map(Sample, np.split(arrays["ids"], cuts), np.split(arrays["trained"], cuts))
    tokenized = [(where, list(islice(samples, n))) for (where, _), n in zip(chats, about["counts"], strict=True)]
    return tokenized, about["notes"]


def _write(path: Path, chats: Records, encode_one: Callable[[Any], Encoded]) -> None:
    samples: list[Sample] = []
    counts = []  # how many samples each chat has
    notes: Counter[str] = Counter()
    for where, chat in tqdm(chats, "tokenizing", unit="chat", disable=None, leave=False, delay=1):
        try:
            of_chat, its_notes = encode_one(chat)
        except (ValueError, TypeError, RecursionError) as error:  # tokenizers raises TypeError on broken Unicode
            raise Refusal(f"{where}: {error}. Mend or remove the record.") from None
        samples += of_chat
        counts.append(len(of_chat))
        notes.update(its_notes)
    about = {"lengths": [len(sample.ids) for sample in samples], "counts": counts, "notes": notes}
    arrays = {
        "ids": np.concatenate([sample.ids for sample in samples] or [np.zeros(0)]),
        "trained": np.concatenate([sample.trained for sample in samples] or [np.zeros(0)]),
        "about": np.frombuffer(json.dumps(about).encode(), np.uint8),
    }
    path.write_bytes(safetensors.numpy.save(arrays))


def keep_usable(chats: Tokenized, name: str, o: Namespace) -> Tokenized:
    """Those chats whose samples all have a target, and fit in a row."""
    answered = [chat for chat in chats if chat[1] and all(sample.trained[1:].any() for sample in chat[1])]
    if not answered:
        raise Refusal(f"{name} has no chat with anything to train on. Check the data.")
    lengths = [max(len(sample.ids) for sample in samples) for _, samples in answered]
    kept = [chat for chat, length in zip(answered, lengths, strict=True) if length <= o.tgt_len]
    too_long = f"{len(answered) - len(kept):,} longer than --sequence_len={o.tgt_len}"
    are_outliers = len(answered) - len(kept) <= max(1, _OUTLIERS * len(answered))
    if not (kept and (are_outliers or o.allow_drops)):
        other_remedy = ", or train on the others with --allow_drops" if kept else ""
        raise Refusal(
            f"{name} has {len(answered):,} chats, with {too_long}. Keep them with --sequence_len={max(lengths)}, "
            f"if the base reads that many tokens. Or else shorten them{other_remedy}."
        )
    dropped = f"{too_long} and {len(chats) - len(answered):,} with nothing to train on"
    log.info(f"{name}: kept {len(kept):,} of {len(chats):,} chats; dropped {dropped}")
    return kept

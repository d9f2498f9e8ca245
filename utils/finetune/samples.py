"""Records -> samples, from the cache or made now, and what the user should know of them."""

import json
import logging
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from tqdm import tqdm

from ..errors import Refusal
from ..files import atomic
from ..text.cache import VERSION, cache_folder
from ..text.code_key import code_key
from ..text.sources import listed
from ..text.survey import key_of
from ..text.tokenizers import BaseTokenizer
from .conversations import Records
from .records import Chat, RecordReader
from .targets import Pieces, Sample, encode_chat, encode_document

log = logging.getLogger("samebits")


def tokenized(
    records: Records, entry: dict[str, Any], tokenizer: BaseTokenizer, o: Namespace
) -> tuple[str, list[Pieces]]:
    """A hash of what the records say, and each one's samples."""
    cache = cache_folder(o.cache_dir)
    if getattr(o, "reader_version", None) == 1:
        from . import reader1

        conversations = [(where, reader1.messages_of(record, entry, where)) for where, record in records]
        key = key_of([messages for _, messages in conversations])
        return key, [[sample] for sample in reader1.encode(conversations, key, tokenizer, cache)]

    train_on_inputs = getattr(o, "train_on_inputs", False)
    template = None if entry.get("type") == "completion" else tokenizer.template
    if entry.get("type", "").startswith("alpaca") and template and not template.is_alpaca:
        log.info(f"{entry['path']}: the chat template stands in for the prompt of type {entry['type']}")
    reader = RecordReader(entry, template, train_on_inputs)
    chats = [(where, reader.read(record, where)) for where, record in records]
    if reader.unused:
        fields = [f"{name} ({n:,})" for name, n in reader.unused.items()]
        log.info(f"{entry['path']}: fields that are not used, and how often: {listed(fields)}")

    def encode_one(chat: Chat | str) -> tuple[Pieces, list[str]]:
        if isinstance(chat, str):
            return encode_document(chat, tokenizer, o.tgt_len)
        return encode_chat(chat, tokenizer.template, o.tgt_len, train_on_inputs)

    key = key_of(ascii([chat for _, chat in chats]))  # not as JSON, since Arrow has more types
    encoded, notes = encode_all(chats, encode_one, [key, tokenizer.digest, o.tgt_len, train_on_inputs], cache)
    for note, n in notes.items():
        log.warning(f"{entry['path']}: {n:,} {note}")
    return key, encoded


def encode_all(
    chats: Records, encode_one: Callable[[Any], tuple[Pieces, list[str]]], inputs: list[Any], cache: Path
) -> tuple[list[Pieces], dict[str, int]]:
    """Each chat's samples, and how often each note was made. `inputs` is all else that they depend on."""
    path = cache / f"chats-{key_of(VERSION, code_key(__package__, 'chats', 'reader1'), inputs)}.safetensors"
    with suppress(OSError, safetensors.SafetensorError):
        return _read(path)
    encoded = []
    notes: Counter[str] = Counter()
    for where, chat in tqdm(chats, "tokenizing", unit="chat", disable=None, leave=False, delay=1):
        try:
            pieces, noted = encode_one(chat)
        except (ValueError, TypeError, RecursionError) as error:  # tokenizers takes broken Unicode for another type
            raise Refusal(f"{where}: {error}. Mend or remove the record.") from None
        encoded.append(pieces)
        notes.update(noted)
    if any(encoded):
        _write(path, encoded, notes)
    return encoded, notes


def _write(path: Path, chats: list[Pieces], notes: dict[str, int]) -> None:
    samples = [sample for pieces in chats for sample in pieces]
    arrays = {
        "ids": np.concatenate([sample.ids for sample in samples]),
        "trained": np.concatenate([sample.trained for sample in samples]),
        "ends": np.cumsum([len(sample.ids) for sample in samples]),
        "pieces": np.array([len(pieces) for pieces in chats]),
        "notes": np.frombuffer(json.dumps(notes).encode(), np.uint8),
    }
    with atomic(path) as file:
        file.write(safetensors.numpy.save(arrays))


def _read(path: Path) -> tuple[list[Pieces], dict[str, int]]:
    arrays = safetensors.numpy.load_file(path)
    ids, trained = (np.split(arrays[name], arrays["ends"][:-1]) for name in ("ids", "trained"))
    samples = map(Sample, ids, trained)
    return [[next(samples) for _ in range(n)] for n in arrays["pieces"]], json.loads(arrays["notes"].tobytes())


def keep_usable(chats: list[Pieces], name: str, length: int) -> list[Pieces]:
    answered = [pieces for pieces in chats if pieces and all(sample.trained[1:].any() for sample in pieces)]
    kept = [pieces for pieces in answered if all(len(sample.ids) <= length for sample in pieces)]
    dropped = (
        f"{len(answered) - len(kept):,} longer than --sequence_len={length} "
        f"and {len(chats) - len(answered):,} with nothing to train on"
    )
    if not kept:
        raise Refusal(f"{name} has no chat to use: dropped {dropped}. Raise --sequence_len, or check the data.")
    log.info(f"{name}: kept {len(kept):,} of {len(chats):,} chats; dropped {dropped}")
    return kept

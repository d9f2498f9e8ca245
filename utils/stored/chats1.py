"""Chats as --reader_version=1 reads them, so that its runs resume on the same targets: only roles and contents."""

import functools
import re
from argparse import Namespace
from typing import Any

import numpy as np

from ..finetune.conversations import Records
from ..finetune.records import RecordReader
from ..finetune.samples import Tokenized, encode_all
from ..finetune.targets import Encoded, Sample, overlapping
from ..finetune.template import CLOSE, OPEN, BaseTokenizer, Messages, Template, marked, message
from ..text.decoding import suffix
from ..text.sources import Skipped, Source
from ..text.survey import key_of
from .reader1 import find_sources, is_zstd, read_records

FORMATS = ".json", ".jsonl", ".ndjson", ".parquet"
_FIELDS = "system", "conversations", "messages", "from", "role", "value", "content", "text"


def read_files(entry: dict[str, Any], o: Namespace) -> dict[str, Records]:
    def is_read(source: Source) -> bool:
        return source.chosen or (suffix(source.path) in FORMATS and not is_zstd(source.path))

    skipped = Skipped()
    splits = find_sources(entry["path"], None, None, skipped)
    skipped.report()
    return {
        split: [record for source in filter(is_read, files) for record in read_records(source.path, o.encoding)]
        for split, files in splits.items()
    }


class _Reader(RecordReader):
    def fields_of(self, record: Any, where: str) -> dict[str, Any]:
        """Only the usual fields, and those that the entry names."""
        if not isinstance(record, dict):
            return super().fields_of(record, where)  # which refuses it
        read = {*_FIELDS, *(name for key, name in self.entry.items() if "field" in key)}
        if not record.get("system"):
            read.remove("system")
        return {name: value for name, value in record.items() if name in read and value is not None}


def tokenize(records: Records, entry: dict[str, Any], tokenizer: BaseTokenizer, o: Namespace) -> tuple[str, Tokenized]:
    reader = _Reader(entry, None, train_on_inputs=False)
    chats = [(where, reader.chat(reader.fields_of(record, where), where).messages) for where, record in records]
    key = key_of([messages for _, messages in chats])
    return key, encode_all(chats, lambda chat: _encode(tokenizer.template, chat), [key, tokenizer.digest], o)[0]


def _encode(template: Template, messages: Messages) -> Encoded:
    """The targets are each answer's content and the token that ends it. Raises ValueError."""
    messages = [message(m["role"], template.guarded(m["content"])) for m in messages]
    answers = [m["content"] for m in messages if m["role"] == "assistant"]
    if not answers:
        return [], []
    text = template.render(messages)
    parts = re.split(f"[{OPEN}{CLOSE}]", template.render(list(map(_marked_if_answer, messages))))
    if "".join(parts) != text or len(parts) != 2 * len(answers) + 1:
        raise ValueError("the chat template rewrites an answer, which --chat_template=chatml would not")

    end = re.compile(rf"\s*{re.escape(_end_of_answer(template))}")
    contents = np.cumsum([len(part) for part in parts[:-1]]).reshape(-1, 2)  # the odd parts are the answers
    spans = []
    for answer, (start, stop) in zip(answers, contents, strict=True):
        indent = answer[: len(answer) - len(answer.lstrip())]
        if text.endswith(indent, 0, start):  # the template has not trimmed it
            start -= len(indent)
        ending = end.match(text, stop)
        spans.append((start, ending.end() if ending else stop))
    encoding = template.encoder.encode(text)
    return [Sample(np.array(encoding.ids, np.int32), overlapping(encoding, spans))], []


@functools.lru_cache(1)
def _end_of_answer(template: Template) -> str:
    """The added token that follows an answer directly."""
    after = template.render_own([message("user", "a"), message("assistant", CLOSE)]).partition(CLOSE)[2].lstrip()
    names = [name for name in template.renderer.get_added_vocab() if name.strip() and after.startswith(name)]
    return max(names, key=len, default=template.end)


def _marked_if_answer(turn: dict[str, str]) -> dict[str, str]:
    return turn | {"content": marked(turn["content"], OPEN, CLOSE)} if turn["role"] == "assistant" else turn

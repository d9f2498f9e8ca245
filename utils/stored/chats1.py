"""Chats as --reader_version=1 reads them, so that its runs resume on the same targets: only roles and contents."""

import functools
import re
from argparse import Namespace
from typing import Any

import numpy as np

from ..errors import Refusal
from ..finetune.conversations import Records, field_of
from ..finetune.samples import Tokenized, encode_all
from ..finetune.targets import Encoded, Sample
from ..finetune.template import CLOSE, OPEN, BaseTokenizer, Messages, Template, marked, message
from ..text.decoding import suffix
from ..text.readers import text_of
from ..text.sources import Skipped, Source
from ..text.survey import key_of
from .files1 import find_sources
from .reader1 import is_zstd, read_records

FORMATS = ".json", ".jsonl", ".ndjson", ".parquet"
ROLES = {"human": "user", "gpt": "assistant"} | {role: role for role in ("user", "assistant", "system", "tool")}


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


def messages_of(record: Any, entry: dict[str, Any], where: str) -> Messages:
    def field(record: Any, key: str, where: str, *usual: str) -> str:
        return field_of(record, entry.get(key), usual, where, key)

    turns = record[field(record, "field_messages", where, "conversations", "messages")]
    if not isinstance(turns, list):
        raise Refusal(f"{where}: its messages are not a list. Mend or remove the record.")
    messages = [message("system", text_of(record, "system", where))] if record.get("system") else []
    for number, turn in enumerate(turns, 1):
        here = f"{where}, message {number}"
        role = str(turn[field(turn, "message_field_role", here, "from", "role")]).strip()
        if role.lower() not in ROLES:
            raise Refusal(f"{here} has the role {role!r}. Change it to one of: {', '.join(ROLES)}.")
        name = field(turn, "message_field_content", here, "value", "content")
        parts = turn[name]
        if isinstance(parts, list) and all(isinstance(part, dict) and "text" in part for part in parts):  # OpenAI's
            content = "".join(text_of(part, "text", here) for part in parts)
        else:
            content = text_of(turn, name, here)
        messages.append(message(ROLES[role.lower()], content))
    return messages


def tokenize(records: Records, entry: dict[str, Any], tokenizer: BaseTokenizer, o: Namespace) -> tuple[str, Tokenized]:
    def encode_one(messages: Messages) -> Encoded:
        ids, trained = encode_messages(tokenizer.template, messages)
        return [Sample(np.array(ids, np.int32), trained)], []

    chats = [(where, messages_of(record, entry, where)) for where, record in records]
    key = key_of([messages for _, messages in chats])
    return key, encode_all(chats, encode_one, [key, tokenizer.digest], o)[0]


def encode_messages(template: Template, messages: Messages) -> tuple[list[int], np.ndarray]:
    """The tokens, and for each whether it belongs to an answer or ends one. Raises ValueError."""
    messages = [message(m["role"], template.guarded(m["content"])) for m in messages]
    answers = [m["content"] for m in messages if m["role"] == "assistant"]
    if not answers:
        return [], np.zeros(0, bool)
    try:
        text = template.render(messages)
        with_marks = template.render(list(map(mark_answer, messages)))
    except Exception as error:  # a template raises what it likes, as when roles do not alternate
        raise ValueError(f"the chat template rejects it: {error}") from None
    parts = re.split(f"[{OPEN}{CLOSE}]", with_marks)
    if "".join(parts) != text or len(parts) != 2 * len(answers) + 1:
        raise ValueError("the chat template rewrites an answer, which --chat_template=chatml would not")

    end = _end_of_answer(template)
    encoding = template.encoder.encode(text)
    begins, ends = np.array(encoding.offsets).T
    trained = np.zeros(len(begins), bool)
    spans = np.cumsum([len(part) for part in parts[:-1]]).reshape(-1, 2)  # the odd parts are the answers
    for answer, (start, stop) in zip(answers, spans, strict=True):
        indent = answer[: len(answer) - len(answer.lstrip())]
        if text.endswith(indent, 0, start):  # the template has not trimmed it
            start -= len(indent)
        if ending := re.compile(rf"\s*{re.escape(end)}").match(text, stop):
            stop = ending.end()
        trained |= (begins < stop) & (ends > start)
    return encoding.ids, trained


@functools.lru_cache(1)
def _end_of_answer(template: Template) -> str:
    """The added token that follows an answer directly."""
    after = template.render_own([message("user", "a"), message("assistant", CLOSE)]).partition(CLOSE)[2].lstrip()
    names = [name for name in template.renderer.get_added_vocab() if name.strip() and after.startswith(name)]
    return max(names, key=len, default=template.end)


def mark_answer(turn: dict[str, str]) -> dict[str, str]:
    if turn["role"] != "assistant":
        return turn
    return message("assistant", marked(turn["content"], OPEN, CLOSE))

"""A pretrained model's tokenizer and chat template: from messages to tokens, and which of them to train on.

All of it is described by one plain dict, which checkpoints carry:

    tokenizer   the content of tokenizer.json
    special     role -> token, such as eos_token
    template    Jinja, or None
    chats       whether the model is trained on chats, so that a prompt is a user's turn
    added       tokens that the base has never seen
"""

import json
import re
from argparse import Namespace
from datetime import datetime
from typing import Any

import numpy as np

from .. import hub
from ..errors import Refusal, require

Messages = list[dict[str, str]]

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TODAY = datetime(2024, 7, 26)  # some templates write the date, which must not change the tokens from day to day
# Unicode keeps these three for a program's own use. The first two mark an answer while the template renders it.
# The third is put inside a special token's name in a user's text, so that the name stays text.
OPEN, CLOSE, GUARD = "\ufdd0", "\ufdd1", "\ufdd2"


def to_transformers(about: dict[str, Any]) -> Any:
    backend = require("tokenizers", "hf", "--base_model").Tokenizer.from_str(json.dumps(about["tokenizer"]))
    wrapper = hub.import_transformers().PreTrainedTokenizerFast
    return wrapper(tokenizer_object=backend, chat_template=about["template"], **about["special"])


def describe(o: Namespace, saved: dict[str, Any] | None) -> dict[str, Any]:
    """The base's tokenizer, or a checkpoint's, after --chat_template and --special_tokens."""
    if saved:
        tokenizer = to_transformers(saved)
    else:
        folder, _ = hub.download(o)
        loader = hub.import_transformers().AutoTokenizer
        try:
            tokenizer = loader.from_pretrained(folder, trust_remote_code=o.trust_remote_code)
            if not tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids:  # transformers made one up
                raise ValueError("it has no tokenizer.")
        except Exception as error:
            raise hub.unreadable(o, error) from None
    known = tokenizer.get_vocab()
    if o.chat_template == "chatml":
        tokenizer.chat_template = CHATML
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_special_tokens(o.special_tokens or {})
    if o.datasets and not tokenizer.chat_template:
        raise Refusal(f"the tokenizer of {o.base_model} has no chat template. Add --chat_template=chatml.")
    special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    only_pads = {special.get("pad_token")} - {token for role, token in special.items() if role != "pad_token"}
    return {
        "tokenizer": json.loads(tokenizer.backend_tokenizer.to_str()),
        "special": special,
        "template": tokenizer.get_chat_template() if tokenizer.chat_template else None,
        "chats": bool(o.datasets or (o.chat_template and o.generate is not None)),
        "added": sorted({*(saved["added"] if saved else ()), *(tokenizer.get_vocab().keys() - known - only_pads)}),
    }


class Template:
    def __init__(self, about: dict[str, Any]) -> None:
        self.renderer = to_transformers(about)
        definition = about["tokenizer"]
        tokens = {token["content"]: token for token in definition["added_tokens"]}

        after = self.render_own([message("user", "a"), message("assistant", CLOSE)]).partition(CLOSE)[2].lstrip()
        self.end = max((name for name in tokens if name.strip() and after.startswith(name)), key=len, default="")
        if not self.end:
            raise Refusal("the chat template ends an answer with no token of its own. Add --chat_template=chatml.")
        self.end_id = tokens[self.end]["id"]

        reserved = [name for name, token in tokens.items() if token["special"] or name == self.end]
        self.reserved = re.compile("|".join(map(re.escape, reserved)))
        # Added tokens are looked for before the normalizer runs, and so while GUARD still hides them.
        unguard = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
        changes = {
            "added_tokens": [token | {"normalized": False} if n in reserved else token for n, token in tokens.items()],
            "normalizer": {"type": "Sequence", "normalizers": list(filter(None, [unguard, definition["normalizer"]]))},
            **dict.fromkeys(("post_processor", "truncation", "padding")),
        }
        self.encoder = type(self.renderer.backend_tokenizer).from_str(json.dumps(definition | changes))

    def render(self, messages: Messages, **settings: Any) -> str:
        return self.renderer.apply_chat_template(messages, tokenize=False, strftime_now=TODAY.strftime, **settings)

    def render_own(self, messages: Messages, **settings: Any) -> str:
        """For messages that we made up, and to which a template may want a system message added."""
        for opening in ([], [message("system", "")]):
            try:
                return self.render(opening + messages, **settings)
            except Exception as error:  # a template raises what it likes
                problem = hub.first_line(error)
        raise Refusal(f"the chat template fails on a plain chat: {problem}. Add --chat_template=chatml.")

    def guarded(self, text: str) -> str:
        return self.reserved.sub(lambda name: name[0][0] + GUARD + name[0][1:], text)

    def encode_prompt(self, text: str) -> list[int]:
        asked = [message("user", self.guarded(text.encode(errors="replace").decode()))]
        return self.encoder.encode(self.render_own(asked, add_generation_prompt=True)).ids

    def encode(self, messages: Messages) -> tuple[list[int], np.ndarray]:
        """The tokens, and for each whether it belongs to an answer or ends one. Raises ValueError."""
        messages = [message(m["role"], self.guarded(m["content"])) for m in messages]
        answers = [m["content"] for m in messages if m["role"] == "assistant"]
        if not answers:
            return [], np.zeros(0, bool)
        try:
            text, marked = self.render(messages), self.render(list(map(mark_answer, messages)))
        except Exception as error:  # a template raises what it likes, as when roles do not alternate
            raise ValueError(f"the chat template rejects it: {error}") from None
        parts = re.split(f"[{OPEN}{CLOSE}]", marked)
        if "".join(parts) != text or len(parts) != 2 * len(answers) + 1:
            raise ValueError("the chat template rewrites an answer, which --chat_template=chatml would not")

        encoding = self.encoder.encode(text)
        begins, ends = np.array(encoding.offsets).T
        trained = np.zeros(len(begins), bool)
        for answer, (start, stop) in zip(answers, np.cumsum(list(map(len, parts[:-1]))).reshape(-1, 2), strict=True):
            indent = answer[: len(answer) - len(answer.lstrip())]
            start -= len(indent) * text.endswith(indent, 0, start)
            if ending := re.compile(rf"\s*{re.escape(self.end)}").match(text, stop):
                stop = ending.end()
            trained |= (begins < stop) & (ends > start)
        return encoding.ids, trained


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def mark_answer(turn: dict[str, str]) -> dict[str, str]:
    """The marks go inside any white space, which the template may want to trim."""
    text = turn["content"]
    start = len(text) - len(text.lstrip())
    stop = start + len(text.strip())
    marked = f"{text[:start]}{OPEN}{text[start:stop]}{CLOSE}{text[stop:]}"
    return message("assistant", marked) if turn["role"] == "assistant" else turn

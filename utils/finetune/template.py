"""A pretrained model's tokenizer and chat template: from messages to text, and the tokens that end a turn.

All of it is described by one plain dict, which checkpoints carry. Those of commit 40c133e have the first five keys:

    tokenizer       the content of tokenizer.json
    special         role -> token, such as eos_token
    template        Jinja, or None
    chats           whether the model is trained on chats, so that a prompt is a user's turn
    added           tokens that the base has never seen
    tool_template   the tokenizer's other template, for chats with tools, or None
    eot_tokens      the tokens that the user has named as ending a turn
    stops           the ids at which the model's generation stopped before this run
    parse_special   whether a special token's name in the data is that token
    opens_documents whether each document of a text begins as a prompt does, with BOS
"""

import functools
import json
from argparse import Namespace
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from .. import hub
from ..config.parse import defaults
from ..errors import Refusal, require
from ..moved import kept_in_reader1
from . import turn_end
from .turn_end import CLOSE, OPEN, any_of, message  # noqa: F401 (the first two are public here)

__getattr__ = kept_in_reader1("mark_answer", folder="finetune")

Messages = list[dict[str, Any]]

CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
# The prompt of Stanford's Alpaca (Taori et al. 2023), whose opening depends on whether the task has an input.
ALPACA_INPUT = "\n\n### Input:\n"
_ALPACA = (
    "{% if messages[0]['role'] != 'system' %}Below is an instruction that describes a task"
    "{% if '### Input:' in messages[0]['content'] %}, paired with an input that provides further context{% endif %}"
    "{{ '. Write a response that appropriately completes the request.\\n\\n' }}{% endif %}"
    "{% for message in messages %}{% if message['role'] == 'assistant' %}"
    "{{ '### Response:\\n' + message['content'] + eos_token }}{% elif message['role'] == 'system' %}"
    "{{ message['content'] + '\\n\\n' }}{% else %}{{ '### Instruction:\\n' + message['content'] + '\\n\\n' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}{{ '### Response:\\n' }}{% endif %}"
)
TODAY = datetime(2024, 7, 26)  # some templates write the date, which must not change the tokens from day to day
_DATE_CODES = *"aAbBcdDeFHIjmMpRSTuwxXyYzZ", "-d", "-m", "-H", "-I"
GUARD = "\ufdd2"  # no character. It is put inside a special token's name in a user's text, so that the name stays text.


def to_transformers(about: dict[str, Any]) -> Any:
    backend = require("tokenizers", "hf", "--base_model").Tokenizer.from_str(json.dumps(about["tokenizer"]))
    wrapper = hub.import_transformers().PreTrainedTokenizerFast
    return wrapper(tokenizer_object=backend, chat_template=about["template"], **about["special"])


def load(o: Namespace, folder: Path) -> Any:
    try:
        loader = hub.import_transformers().AutoTokenizer
        tokenizer = loader.from_pretrained(folder, trust_remote_code=o.trust_remote_code)
        if not tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids:  # transformers made one up
            raise ValueError("it has no tokenizer.")
    except Exception as error:
        raise hub.unreadable(o, error) from None
    return tokenizer


def summarise(tokenizer: Any) -> dict[str, Any]:
    """The keys that a tokenizer of transformers decides."""
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
    return {
        "tokenizer": json.loads(tokenizer.backend_tokenizer.to_str()),
        "special": {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        "template": named.get("default") if named else tokenizer.chat_template or None,
        "tool_template": named.get("tool_use"),
    }


def stops_of(folder: Path) -> list[int]:
    """The ids at which transformers ends a text of the model in this folder."""
    for name in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError):  # loading the model says what is wrong with its files
            config = json.loads((folder / name).read_bytes())
            ids = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
            return [ids] if isinstance(ids, int) else ids or []
    return []


def describe(o: Namespace, saved: dict[str, Any] | None) -> dict[str, Any]:
    """The base's tokenizer, or a checkpoint's, after the options that change it."""
    o = Namespace(**defaults() | vars(o))  # a script's may lack some
    folder, _ = hub.download(o)
    tokenizer = to_transformers(saved) if saved else load(o, folder)
    saved = saved or {}
    if saved.get("tool_template"):
        tokenizer.chat_template = {"default": saved["template"], "tool_use": saved["tool_template"]}
    known = tokenizer.get_vocab()
    _apply_options(tokenizer, o)
    about = summarise(tokenizer)

    has_chats = any(entry.get("type") != "completion" for entry in o.datasets or ())
    if has_chats and not about["template"]:
        raise Refusal(f"the tokenizer of {o.base_model} has no chat template. Add --chat_template=chatml.")
    special = about["special"]
    only_pads = {special.get("pad_token")} - {token for role, token in special.items() if role != "pad_token"}
    chats = has_chats or bool((o.chat_template or o.chat_template_jinja) and o.generate is not None)
    stops = [*stops_of(folder), *saved.get("stops", ())]
    if saved.get("chats") and not chats:  # it goes on with plain text, and must still stop after an answer
        stops += Template(saved).stops
    return about | {
        "chats": chats,
        "added": sorted({*saved.get("added", ()), *(tokenizer.get_vocab().keys() - known - only_pads)}),
        "eot_tokens": o.eot_tokens or [],
        "stops": list(dict.fromkeys(stops)),
        "parse_special": o.parse_special_tokens,
        "opens_documents": o.reader_version != 1,
    }


def _apply_options(tokenizer: Any, o: Namespace) -> None:
    if o.chat_template == "chatml":
        tokenizer.chat_template = CHATML
        tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    special = dict(o.special_tokens or {})
    more = special.pop("additional_special_tokens", [])
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(o.add_tokens or [])
    tokenizer.add_tokens(more, special_tokens=True)
    if o.chat_template == "alpaca":
        wants_bos = tokenizer.backend_tokenizer.encode("a").special_tokens_mask[0]
        tokenizer.chat_template = "{{ bos_token }}" + _ALPACA if wants_bos else _ALPACA
    elif o.chat_template_jinja:
        tokenizer.chat_template = o.chat_template_jinja


class Template:
    def __init__(self, about: dict[str, Any]) -> None:
        self.renderer = to_transformers(about)
        self.tool_template = about.get("tool_template")
        self.source = about["template"] + (self.tool_template or "")
        self.is_alpaca = self.source.endswith(_ALPACA)
        self.parses_special = about.get("parse_special", False)
        self.wants_text_arguments = False  # whether the template takes a call's arguments only as JSON text

        added = about["tokenizer"]["added_tokens"]
        special = [token["content"] for token in added if token["special"]]
        self._set_ends(about, special)
        reserved = {*special, self.end} & {token["content"] for token in added}
        self.reserved = any_of(reserved)
        definition = _guardable(about["tokenizer"], reserved)
        self.encoder = type(self.renderer.backend_tokenizer).from_str(json.dumps(definition))

    def _set_ends(self, about: dict[str, Any], special: list[str]) -> None:
        """The tokens that end an answer and a tool call, and the ids at which generation stops."""
        names = {token["id"]: token["content"] for token in about["tokenizer"]["added_tokens"]}
        named, earlier_stops = about.get("eot_tokens", []), about.get("stops", [])
        named_ids = [self._id_of(name) for name in named]
        preferred = named or [*(names.get(stop) for stop in earlier_stops), about["special"].get("eos_token")]
        self.end = turn_end.of_answer(self.render_own, [*names.values(), *named], preferred)
        if not self.end:
            raise Refusal(
                "the chat template ends an answer with no token of its own. Name the one that does with --eot_tokens, "
                "or add --chat_template=chatml."
            )
        self.end_id = self._id_of(self.end)

        choices = [*special, *named, self.end], [*preferred, self.end]
        call_end = turn_end.of_call(self.render_own, *choices)
        if call_end is None:  # as with DeepSeek's template
            call_end = turn_end.of_call(self._render_with_text_arguments, *choices)
            self.wants_text_arguments = call_end is not None
        self.call_end = call_end or self.end
        self.stops = [self.end_id, self._id_of(self.call_end), *named_ids, *earlier_stops]

    def _id_of(self, name: str) -> int:
        backend = self.renderer.backend_tokenizer
        found = backend.token_to_id(name)
        ids = backend.encode(name, add_special_tokens=False).ids if found is None else [found]
        if len(ids) != 1:
            raise Refusal(f"--eot_tokens: {name!r} is no token of this base. Leave it out, or add it by --add_tokens.")
        return ids[0]

    def _render_with_text_arguments(self, messages: Messages, **settings: Any) -> str:
        return self.render_own(list(map(_with_text_arguments, messages)), **settings)

    def render(self, messages: Messages, **settings: Any) -> str:
        source = self.tool_template if settings.get("tools") and self.tool_template else self.renderer.chat_template
        source = _with_fixed_date(source)
        if self.wants_text_arguments:
            messages = list(map(_with_text_arguments, messages))
        return self.renderer.apply_chat_template(messages, tokenize=False, chat_template=source, **settings)

    def render_own(self, messages: Messages, **settings: Any) -> str:
        """For messages that we made up, and to which a template may want a system message added."""
        for opening in ([], [message("system", "")]):
            try:
                return self.render(opening + messages, **settings)
            except Exception as error:  # a template raises what it likes
                problem = hub.first_line(error)
        raise Refusal(f"the chat template fails on a plain chat: {problem}. Add --chat_template=chatml.")

    def guarded(self, text: str) -> str:
        if self.parses_special:
            return text
        return self.reserved.sub(lambda name: name[0][0] + GUARD + name[0][1:], text)

    def encode_prompt(self, text: str) -> list[int]:
        asked = [message("user", self.guarded(text.encode(errors="replace").decode()))]
        return self.encoder.encode(self.render_own(asked, add_generation_prompt=True)).ids

    def encode(self, messages: Messages) -> tuple[list[int], np.ndarray]:
        """As --reader_version=1 finds the targets. New runs use targets.py, unless a script has replaced this."""
        from .reader1 import encode_messages

        return encode_messages(self, messages)

    unedited_encode = encode


def _guardable(definition: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """A tokenizer.json that adds nothing, and reads a reserved name with GUARD in it as text."""
    # Added tokens that are not normalized are looked for first, and so while GUARD still hides them.
    added = [
        token | {"normalized": False} if token["content"] in reserved else token for token in definition["added_tokens"]
    ]
    unguard = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
    normalizer = {"type": "Sequence", "normalizers": list(filter(None, [unguard, definition["normalizer"]]))}
    turned_off = dict.fromkeys(("post_processor", "truncation", "padding"))
    return definition | {"added_tokens": added, "normalizer": normalizer} | turned_off


@functools.cache
def _with_fixed_date(source: str) -> str:
    """transformers passes no function to a template, so a macro takes the place of its strftime_now."""
    if "strftime_now" not in source:
        return source
    replacements = "".join(f".replace('%{code}', '{TODAY.strftime('%' + code)}')" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n" + source


def _with_text_arguments(turn: dict[str, Any]) -> dict[str, Any]:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return turn | {"tool_calls": list(map(as_text, turn["tool_calls"]))} if "tool_calls" in turn else turn

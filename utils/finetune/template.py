"""A pretrained model's tokenizer and chat template: from messages to text, and the tokens that end a turn.

One plain dict, `about`, describes all of it, and checkpoints carry that. The oldest of them have only the first
five keys:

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

import copy
import functools
import json
import os
import re
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from .. import hub
from ..errors import Refusal, require
from ..text.vocabularies import HubTokenizer, repeatable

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
# A template's family -> another model type of transformers that has this template.
_MODEL_TYPES = {"llama3": "llama", "gemma": "gemma2", "cohere": "cohere2", "phi4": "phi3"}
_MODEL_TYPES |= dict.fromkeys(("mistral1", "mistral2", "mistral3"), "mistral")

# Noncharacters, which Unicode keeps for a program's own use.
OPEN, CLOSE = "\ufdd0", "\ufdd1"  # put around a text, to find it again in what a template renders
GUARD = "\ufdd2"  # put inside a special token's name in a user's text, so that the name is tokenized as text


def message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def marked(text: str, before: str, after: str) -> str:
    """The text between two marks. They go inside any white space, which a template may trim."""
    start = len(text) - len(text.lstrip())
    stop = start + len(text.strip())
    return text[:start] + before + text[start:stop] + after + text[stop:]


def to_transformers(about: dict[str, Any]) -> Any:
    backend = require("tokenizers", "hf", "--base_model").Tokenizer.from_str(json.dumps(about["tokenizer"]))
    wrapper = hub.import_transformers().PreTrainedTokenizerFast
    return wrapper(tokenizer_object=backend, chat_template=about["template"], **about["special"])


def load(o: Namespace, folder: Path) -> Any:
    # An access token that was saved in tokenizer_config.json would join the vocabulary, as any *_token does.
    tokenizer = hub.load("AutoTokenizer", folder, o, use_auth_token=None)
    with hub.refusing(f"--base_model={o.base_model} has no tokenizer", "Check its files"):
        if not tokenizer.backend_tokenizer.encode("a", add_special_tokens=False).ids:
            raise ValueError("transformers has made up an empty one")
    return tokenizer


def summarise(tokenizer: Any) -> dict[str, Any]:
    """The part of `about` that comes from a tokenizer of transformers."""
    templates = tokenizer.chat_template
    if not isinstance(templates, dict):
        templates = {"default": templates or None}
    return {
        "tokenizer": json.loads(tokenizer.backend_tokenizer.to_str()),
        "special": {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        "template": templates.get("default"),
        "tool_template": templates.get("tool_use"),
    }


def stops_of(folder: Path) -> list[int]:
    """The ids at which transformers ends a text of the model in this folder."""
    for name in ("generation_config.json", "config.json"):
        with suppress(OSError, ValueError):  # loading the model says what is wrong with its files
            config = json.loads((folder / name).read_bytes())
            ids = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
            return [ids] if isinstance(ids, int) else ids or []
    return []


def describe(o: Namespace, saved: dict[str, Any] | None, opens_documents: bool) -> dict[str, Any]:
    """`about` for the base's tokenizer, or for a checkpoint's, after the options that change it."""
    folder, _ = hub.download(o)
    is_settled = saved and o.resume
    if o.template_family and not is_settled:
        _check_family(o, folder)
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
    is_given_template = bool(o.chat_template or o.chat_template_jinja)
    chats = has_chats or (is_given_template and o.generate is not None)

    # A token that only pads is never learnt, so it is no reason to train the embedding.
    special = about["special"]
    only_pads = {special.get("pad_token")} - {token for role, token in special.items() if role != "pad_token"}
    new_tokens = tokenizer.get_vocab().keys() - known - only_pads

    stops = [*stops_of(folder), *saved.get("stops", ())]
    if saved.get("chats") and not chats:  # a chat model that now trains on plain text must still stop after an answer
        stops += Template(saved).stops
    return about | {
        "chats": chats,
        "added": sorted({*saved.get("added", ()), *new_tokens}),
        "eot_tokens": o.eot_tokens or [],
        "stops": list(dict.fromkeys(stops)),
        "parse_special": o.parse_special_tokens,
        "opens_documents": opens_documents,
    }


def _check_family(o: Namespace, folder: Path) -> None:
    """The base's own template stands in for a named one that we lack, if it is of that family."""

    def family(name: str) -> str:
        return "".join(re.findall(r"^([a-z]*)_?v?(\d?)", name)[0])  # qwen_25 and qwen2_moe are both qwen2

    model_type = hub.load("AutoConfig", folder, o).model_type
    asked = family(o.template_family)
    if family(model_type) not in (asked, _MODEL_TYPES.get(asked)):
        raise Refusal(
            f"there is no chat template named {o.template_family} here, and a base of type {model_type} has another. "
            "Give it by --chat_template_jinja=FILE, or take the base's own with --chat_template=tokenizer_default."
        )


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
        self.source = about["template"] + (about.get("tool_template") or "")
        self.is_alpaca = self.source.endswith(_ALPACA)
        self._plain = _with_fixed_date(about["template"])
        self._for_tools = _with_fixed_date(about.get("tool_template") or about["template"])
        self._takes_arguments_as_text = False

        added = {token["id"]: token["content"] for token in about["tokenizer"]["added_tokens"]}
        special = [token["content"] for token in about["tokenizer"]["added_tokens"] if token["special"]]
        eot_tokens, earlier_stops = about.get("eot_tokens", []), about.get("stops", [])
        eot_ids = [self._id_of(name) for name in eot_tokens]
        preferred = eot_tokens or [*map(added.get, earlier_stops), about["special"].get("eos_token")]
        answer, reply = message("assistant", CLOSE), message("user", OPEN)
        self.end = self._end_of(answer, reply, [*added.values(), *eot_tokens], preferred)
        if not self.end:
            remedy = "Name the one that does with --eot_tokens, or add --chat_template=chatml"
            raise Refusal(f"the chat template ends an answer with no token of its own. {remedy}.")
        self.call_end = self._try_a_call([*special, *eot_tokens, self.end], [*preferred, self.end]) or self.end
        self.end_id = self._id_of(self.end)
        self.stops = [self.end_id, self._id_of(self.call_end), *eot_ids, *earlier_stops]  # of generation

        reserved = {*special, self.end}.intersection(added.values())
        self._reserved = _any_of(() if about.get("parse_special") else reserved)
        definition = _guardable(about["tokenizer"], reserved)
        self.encoder = type(self.renderer.backend_tokenizer).from_str(json.dumps(definition))

    def _end_of(self, turn: Any, reply: Any, candidates: list[str], preferred: list[str], **settings: Any) -> str:
        """The candidate that ends a made-up turn, or "". The turn's text ends in CLOSE, and the reply's has OPEN."""
        question = message("user", "a")
        pattern = _any_of(name for name in candidates if name.strip())
        at_end = pattern.findall(self.render_own([question, turn], **settings).partition(CLOSE)[2])
        before_reply = []
        with suppress(Refusal):  # a template may allow one exchange only
            following = self.render_own([question, turn, reply], **settings).partition(CLOSE)[2]
            before_reply = pattern.findall(following.partition(OPEN)[0])
        # Tokens that come whether or not a reply follows belong to the turn. Phi-3's EOS, at a chat's end, does not.
        if of_turn := os.path.commonprefix([at_end, before_reply]):  # which takes any sequences
            return next((token for token in of_turn if token in preferred), of_turn[-1])
        # gpt-oss ends its last answer with another token than earlier ones. In GLM, the reply's opening ends a turn.
        return next(iter(at_end + before_reply), "")

    def _try_a_call(self, candidates: list[str], preferred: list[str]) -> str:
        """Find out whether the template takes a call's arguments only as JSON text, as DeepSeek's. Returns its end."""
        call_id = "a" * 9  # Mistral's templates insist on that length
        call = {"id": call_id, "type": "function", "function": {"name": "f", "arguments": {"x": CLOSE}}}
        turn = message("assistant", "") | {"tool_calls": [call]}
        result = message("tool", OPEN) | {"name": "f", "tool_call_id": call_id}
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
        tools = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": parameters}}]
        for as_text in (False, True):
            self._takes_arguments_as_text = as_text
            with suppress(Refusal):
                return self._end_of(turn, result, candidates, preferred, tools=tools)
        self._takes_arguments_as_text = False  # it fails either way
        return ""

    def _id_of(self, name: str) -> int:
        backend = self.renderer.backend_tokenizer
        found = backend.token_to_id(name)
        ids = backend.encode(name, add_special_tokens=False).ids if found is None else [found]
        if len(ids) != 1:
            raise Refusal(f"--eot_tokens: {name!r} is no token of this base. Leave it out, or add it by --add_tokens.")
        return ids[0]

    def render(self, messages: Messages, /, **settings: Any) -> str:
        source = self._for_tools if settings.get("tools") else self._plain
        try:
            if self._takes_arguments_as_text:
                messages = copy.deepcopy(messages)
                for function in (call["function"] for turn in messages for call in turn.get("tool_calls", ())):
                    function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            return self.renderer.apply_chat_template(messages, tokenize=False, chat_template=source, **settings)
        except Exception as error:  # a template raises what it likes, as when roles do not alternate
            raise ValueError(f"the chat template rejects it: {hub.first_line(error)}") from None

    def render_own(self, messages: Messages, **settings: Any) -> str:
        """For messages that are not from the data. If the template insists on a system message, one is added."""
        with suppress(ValueError):
            return self.render(messages, **settings)
        with hub.refusing("the chat template fails on a plain chat", "Add --chat_template=chatml"):
            return self.render([message("system", ""), *messages], **settings)

    def guarded(self, text: str) -> str:
        """With GUARD after the first character of each special token's name."""
        return self._reserved.sub(lambda name: name[0][0] + GUARD + name[0][1:], text)

    def encode_prompt(self, text: str) -> list[int]:
        asked = [message("user", self.guarded(text.encode(errors="replace").decode()))]
        return self.encoder.encode(self.render_own(asked, add_generation_prompt=True)).ids


class BaseTokenizer(HubTokenizer):
    """A pretrained model's own tokenizer. The data is `about`, as JSON."""

    kind = "pretrained"

    def __init__(self, data: bytes) -> None:
        self.about = json.loads(data)
        super().__init__(json.dumps(self.about["tokenizer"]).encode())
        self.data = data
        special = self.about["special"]
        ends = [self.model.token_to_id(special["eos_token"])] if "eos_token" in special else []
        self.separator = ends[0] if ends else self.separator
        self.stops = tuple(dict.fromkeys([*self.template.stops, *ends])) if self.about["chats"] else ()
        self._before_text, _ = self.added_around_a_text()  # such as BOS
        self.opening = tuple(self._before_text) if self.about.get("opens_documents") else ()
        self.model.encode_special_tokens = not self.about.get("parse_special")

    @property
    def final_tokens(self) -> set[int]:
        return super().final_tokens | set(self.about.get("stops", ()))

    @functools.cached_property
    def template(self) -> Template:
        return Template(self.about)

    def encode_prompt(self, text: str) -> list[int]:
        if self.about["chats"]:
            return self.template.encode_prompt(text)
        return [*self._before_text, *self.encode(text)]


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of the names, and nothing if there are none."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _guardable(definition: dict[str, Any], reserved: set[str]) -> dict[str, Any]:
    """A tokenizer.json that adds no BOS or padding, and reads a reserved name with GUARD in it as plain text."""
    # The normalizer removes GUARD. Tokens with `normalized` off are looked for before that, while it hides them.
    added = [
        token | {"normalized": False} if token["content"] in reserved else token for token in definition["added_tokens"]
    ]
    unguard = {"type": "Replace", "pattern": {"String": GUARD}, "content": ""}
    steps = [unguard, definition["normalizer"]] if definition["normalizer"] else [unguard]
    normalizer = {"type": "Sequence", "normalizers": steps}
    return repeatable(definition) | {"added_tokens": added, "normalizer": normalizer, "post_processor": None}


def _with_fixed_date(source: str) -> str:
    """transformers passes no function to a template, so a macro takes the place of its strftime_now."""
    if "strftime_now" not in source:
        return source
    replacements = "".join(f".replace('%{code}', '{TODAY.strftime('%' + code)}')" for code in _DATE_CODES)
    return "{% macro strftime_now(format) %}{{ format" + replacements + " }}{% endmacro %}\n" + source

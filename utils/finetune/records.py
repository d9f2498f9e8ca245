"""One record -> a chat, as templates take it. Each field takes effect, is refused, or is reported as unused."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from ..errors import Refusal
from ..text.readers import text_of
from .template import ALPACA_INPUT, Messages, Template, message

_ROLES = {role: role for role in ("user", "assistant", "system", "developer", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_ROLES |= dict.fromkeys(("function", "ipython", "observation"), "tool")
_CONTENTS = "value", "content"
_REASONING = "reasoning_content", "thinking", "reasoning"
_SWITCHES = "weight", "train", "training", "loss"  # of a message: whether to train on it
_TEXT_TYPES = "text", "input_text", "output_text"
_LINKS = "tool_call_id", "name"  # tie a tool's result to its call. Most templates ignore them, which does no harm.

# Fields that we cannot follow, and that change what a record means. Each with what it is, for the message.
_PREFERENCE = "preference data, of which only the good answers can be trained on, as `messages`"
_REFUSED = {
    **dict.fromkeys(("chosen", "rejected", "rejected_response", "kto_tag"), _PREFERENCE),
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "no text"),
    **dict.fromkeys(("train_detail", "loss_mask", "mask", "loss_scale"), "a choice of targets that is not offered"),
}
# Arguments of apply_chat_template, which a record must not set.
_NOT_VARIABLES = "messages", "chat_template", "tokenize", "add_generation_prompt", "continue_final_message"

_Fields = dict[str, Any]
_Turn = tuple[dict[str, Any], bool]  # a message, and whether it is an answer to train on


class Chat(NamedTuple):
    """Checkpoints hold a hash of its repr, so its name and those of its fields must stay."""

    messages: Messages
    answers: list[int]  # the messages to train on
    settings: dict[str, Any]  # what else the template gets, such as tools


class RecordReader:
    """For one entry of `datasets`. Each method pops what it reads from a copy of the record, so the rest is unused."""

    def __init__(self, entry: dict[str, Any], template: Template | None, train_on_inputs: bool) -> None:
        """Plain documents need no template."""
        self.entry, self.train_on_inputs = dict(entry), bool(train_on_inputs)
        # A template can only read a field or a variable whose name is somewhere in its source.
        self.template_words = set(re.findall(r"\w+", template.source)) if template else set()
        self.before_input = ALPACA_INPUT if template and template.is_alpaca else "\n\n"
        self.renamed = dict(entry.get("message_property_mappings", {}))  # a template's name -> the record's
        for name in self.renamed.keys() & {"role", "content"}:
            self.entry[f"message_field_{name}"] = self.renamed.pop(name)
        self.unused: Counter[str] = Counter()

    def read(self, record: Any, where: str) -> Chat | str:
        """A chat or, for an entry of type completion, a text."""
        fields = self.fields_of(record, where)
        result: Chat | str
        if self.entry.get("type") == "completion":
            result = _take_text(fields, self._name_in(fields, "field", ("text",), where), where)
        else:
            result = self.chat(fields, where)
        self.unused.update(fields.keys())
        return result

    def fields_of(self, record: Any, where: str) -> _Fields:
        """A copy of a record or message, without its null and ignored fields."""
        if not isinstance(record, dict):
            raise Refusal(f"{where} is not an object. Mend or remove it.")
        ignored = self.entry.get("ignore_fields", ())
        fields = {name: value for name, value in record.items() if value is not None and name not in ignored}
        for name, value in fields.items():
            if name in _REFUSED and value not in ([], ""):
                raise _refusal(where, name, f"is {_REFUSED[name]}")
        return fields

    def _name_in(self, fields: _Fields, key: str, usual: tuple[str, ...], where: str) -> str:
        """The field that this key of the entry names, or else the first usual one that the record has."""
        names = (self.entry[key],) if self.entry.get(key) else usual
        for name in names:
            if name in fields:
                return name
        has = ", ".join(map(str, list(fields)[:10])) or "none"
        raise Refusal(f"{where} has no {' or '.join(names)} (it has: {has}). Mend it, or set {key} under `datasets`.")

    def chat(self, fields: _Fields, where: str) -> Chat:
        if fields.get("label") in (True, False):
            raise _refusal(where, "label", f"is {_PREFERENCE}")
        if fields.pop("weight", 1) != 1:
            raise _refusal(where, "weight", "weighs a whole chat, which is not offered")
        system = _take_text(fields, self.entry.get("field_system", "system"), where)
        turns = [(message("system", system), False)] if system else []
        turns += self._turns(fields, where)
        if self.entry.get("drop_system_message") and turns and turns[0][0]["role"] == "system":
            turns = turns[1:]
        answers = [i for i, (_, is_trained) in enumerate(turns) if is_trained]
        return Chat([turn for turn, _ in turns], answers, self._settings(fields, where))

    def _turns(self, fields: _Fields, where: str) -> list[_Turn]:
        has_messages = self.entry.get("field_messages") or fields.keys() & {"conversations", "messages"}
        is_alpaca = not has_messages and fields.keys() & {"instruction", "output"}
        if is_alpaca or self.entry.get("type", "").startswith("alpaca"):
            if lacking := {"instruction", "output"} - fields.keys():
                raise Refusal(f"{where} has no {min(lacking)}, which an Alpaca record needs. Mend or remove it.")
            if fields.pop("history", None):
                raise _refusal(where, "history", "holds earlier turns, which are read only from `messages`")
            question, given, answer = (_take_text(fields, name, where) for name in ("instruction", "input", "output"))
            question += self.before_input + given if given else ""
            return [(message("user", question), False), (message("assistant", answer), True)]
        if not has_messages and fields.keys() >= {"prompt", "completion"}:
            prompt = self._messages(fields, "prompt", f"{where}, prompt", "user")
            context = [(turn, is_trained and self.train_on_inputs) for turn, is_trained in prompt]
            return context + self._messages(fields, "completion", f"{where}, completion", "assistant")
        name = self._name_in(fields, "field_messages", ("conversations", "messages"), where)
        return self._messages(fields, name, where)

    def _messages(self, fields: _Fields, name: str, where: str, role: str | None = None) -> list[_Turn]:
        """With a role, the field may also be the text of one such message."""
        if isinstance(fields[name], list):
            return [self._message(turn, f"{where}, message {n}") for n, turn in enumerate(fields.pop(name), 1)]
        if not role:
            raise Refusal(f"{where}: its messages are not a list. Mend or remove the record.")
        return [(message(role, _take_text(fields, name, where)), role == "assistant")]

    def _message(self, record: Any, where: str) -> _Turn:
        fields = self.fields_of(record, where)
        written = str(fields.pop(self._name_in(fields, "message_field_role", ("from", "role"), where))).strip()
        role = _ROLES.get(written.lower())
        if not role:
            raise Refusal(f"{where} has the role {written!r}. Change it to one of: {', '.join(_ROLES)}.")
        for ours, theirs in self.renamed.items():
            if theirs in fields:
                fields[ours] = fields.pop(theirs)

        parts = _take_calls(fields, where) | self._reasoning(fields, where)
        turn = message(role, self._content(fields, where, may_lack=bool(parts))) | parts
        is_trained = self._take_switches(fields, role, where)
        for name, value in fields.items():
            is_wanted = name in self.template_words or (role == "tool" and name in _LINKS)
            if is_wanted and name not in turn:  # `content`, say, may be taken from another field
                turn[name] = value
            else:
                self.unused[f"a message's {name}"] += 1
        return turn, is_trained

    def _content(self, fields: _Fields, where: str, may_lack: bool) -> str:
        """A text or, in OpenAI's form, a list of parts."""
        named = self.entry.get("message_field_content")
        if may_lack and fields.keys().isdisjoint([named] if named else _CONTENTS):
            return ""
        name = self._name_in(fields, "message_field_content", _CONTENTS, where)
        if not isinstance(fields[name], list):
            return _take_text(fields, name, where)
        text = ""
        for item in fields.pop(name):
            part = self.fields_of(item, f"{where}: a part of its content")
            if part.pop("type", "text") not in _TEXT_TYPES or "text" not in part:
                raise Refusal(f"{where}: a part of its content is no text. Mend or remove the record.")
            if switches := part.keys() & _SWITCHES:
                raise _refusal(where, min(switches), "chooses targets inside a message, which is not offered")
            text += _take_text(part, "text", where)
            self.unused.update(f"a part's {other}" for other in part)
        return text

    def _reasoning(self, fields: _Fields, where: str) -> dict[str, str]:
        """The message's reasoning, if it has any, under each name that templates look for."""
        names = [name for name in (self.entry.get("field_thinking"), *_REASONING) if name in fields]
        texts = {_take_text(fields, name, where) for name in names} - {""}
        if len(texts) > 1:
            raise _refusal(where, names[-1], f"differs from {names[0]!r}, and both are reasoning")
        wanted = self.entry.get("template_thinking_key", _REASONING[0]), *_REASONING
        return dict.fromkeys(wanted, texts.pop()) if texts else {}

    def _take_switches(self, fields: _Fields, role: str, where: str) -> bool:
        """Whether the message is an answer to train on, by its role and by fields such as `weight`."""
        names = fields.keys() & {self.entry.get("message_field_training"), *_SWITCHES}
        switches = {name: fields.pop(name) for name in sorted(names)}
        for name, value in switches.items():
            if value not in ((0, 1) if role == "assistant" else (self.train_on_inputs,)):
                rule = "An answer is trained on (1) or not (0), and for other messages only --train_on_inputs decides"
                raise _refusal(where, name, f"is {value!r:.20}. {rule}")
        return role == "assistant" and all(switches.values())

    def _settings(self, fields: _Fields, where: str) -> _Fields:
        given = _parsed(fields.pop("chat_template_kwargs", {}), "chat_template_kwargs", where)
        if not (isinstance(given, dict) and given.keys() <= self.template_words.difference(_NOT_VARIABLES)):
            raise _refusal(where, "chat_template_kwargs", "sets a variable that the chat template does not have")
        settings = dict(given)
        if "tools" in settings:
            settings["tools"] = _functions(settings["tools"], "chat_template_kwargs", where)
        for name in (self.entry.get("field_tools", "tools"), "functions"):
            if tools := _functions(fields.pop(name, []), name, where):
                settings["tools"] = settings.get("tools", []) + tools
        if documents := fields.pop("documents", None):
            if "documents" not in self.template_words:
                raise _refusal(where, "documents", "has no place in the chat template")
            settings["documents"] = documents
        return settings


def _take_text(fields: _Fields, name: str, where: str) -> str:
    return text_of({name: fields.pop(name, "")}, name, where)


def _take_calls(fields: _Fields, where: str) -> _Fields:
    calls = _functions(fields.pop("tool_calls", []), "tool_calls", where)
    if "function_call" in fields and not calls:  # OpenAI's older form
        calls = _functions([_parsed(fields.pop("function_call"), "function_call", where)], "function_call", where)
    for call in calls:  # OpenAI writes them as JSON text, which templates would quote once more
        call["function"]["arguments"] = _parsed(call["function"].get("arguments") or {}, "arguments", where)
    return {"tool_calls": calls} if calls else {}


def _parsed(value: Any, name: str, where: str) -> Any:
    """Data sets often keep nested fields as JSON text."""
    try:
        return json.loads(value or "[]") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise _refusal(where, name, "is text, but no JSON") from None


def _functions(value: Any, name: str, where: str) -> list[_Fields]:
    """Tools or calls, each as {"type": "function", "function": {"name": ...}}."""
    items = _parsed(value, name, where)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise _refusal(where, name, "is no list of objects")
    wrapped = [item if "function" in item else {"type": "function", "function": item} for item in items]
    functions = [item["function"] for item in wrapped]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise _refusal(where, name, "has a function without a name")
    return [item | {"function": dict(item["function"])} for item in wrapped]


def _refusal(where: str, name: str, problem: str) -> Refusal:
    remedy = f"If it is right without that field, give `ignore_fields: [{name}]` beside the path in --datasets"
    return Refusal(f"{where}: its field {name!r} {problem}. Mend or remove the record. {remedy}.")

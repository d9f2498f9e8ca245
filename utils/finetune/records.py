"""One record -> a chat, as templates take it. Each field takes effect, is refused, or is reported as unused."""

import json
import re
from collections import Counter
from typing import Any, NamedTuple

from ..errors import Refusal
from ..text.readers import text_of
from .conversations import field_of
from .template import ALPACA_INPUT, Messages, Template, message

_ROLES = {role: role for role in ("user", "assistant", "system", "developer", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
_ROLES |= dict.fromkeys(("function", "ipython", "observation"), "tool")
_REASONING = "reasoning_content", "thinking", "reasoning"
_SWITCHES = "weight", "train", "training", "loss"  # of a message: whether to train on it
_TEXT_TYPES = "text", "input_text", "output_text"
_LINKS = "tool_call_id", "name"  # tie a tool's result to its call. Most templates ignore them, which does no harm.

# Fields that we cannot follow, and that change what a record means. Each with what it is, for the message.
_PREFERENCE = "preference data, which cannot be trained on as chats"
_REFUSED = {
    **dict.fromkeys(("chosen", "rejected", "rejected_response", "kto_tag"), _PREFERENCE),
    **dict.fromkeys(("image", "images", "audio", "audios", "video", "videos"), "no text"),
    **dict.fromkeys(("train_detail", "loss_mask", "mask", "loss_scale"), "a choice of targets that is not offered"),
}
# Arguments of apply_chat_template, which a record must not set.
_NOT_VARIABLES = "messages", "chat_template", "tokenize", "add_generation_prompt", "continue_final_message"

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
        self.entry, self.train_on_inputs = entry, train_on_inputs
        # A template can only read a field or a variable whose name is somewhere in its source.
        self.template_words = set(re.findall(r"\w+", template.source)) if template else set()
        self.variables = self.template_words.difference(_NOT_VARIABLES)  # those that a record may set
        self.before_input = ALPACA_INPUT if template and template.is_alpaca else "\n\n"
        self.renamed = dict(entry.get("message_property_mappings", {}))  # a template's name -> the record's
        for name in ("role", "content"):
            self.renamed.setdefault(name, entry.get(f"message_field_{name}"))
        self.unused: Counter[str] = Counter()

    def read(self, record: Any, where: str) -> Chat | str:
        """A chat or, for an entry of type completion, a text."""
        fields = self._fields(record, where)
        result: Chat | str
        if self.entry.get("type") == "completion":
            name = field_of(fields, self.entry.get("field"), ("text",), where, "field")
            result = _take_text(fields, name, where)
        else:
            result = self._chat(fields, where)
        self.unused.update(fields.keys())
        return result

    def _fields(self, record: Any, where: str) -> dict[str, Any]:
        """A copy of a record or message, without its null and ignored fields."""
        if not isinstance(record, dict):
            raise Refusal(f"{where} is not an object. Mend or remove it.")
        ignored = self.entry.get("ignore_fields", ())
        fields = {name: value for name, value in record.items() if value is not None and name not in ignored}
        for name, value in fields.items():
            if name in _REFUSED and value not in ([], ""):
                raise _refusal(where, name, f"is {_REFUSED[name]}")
        return fields

    def _chat(self, fields: dict[str, Any], where: str) -> Chat:
        if fields.get("label") in (True, False):
            raise _refusal(where, "label", f"is {_PREFERENCE}")
        if fields.pop("weight", 1) != 1:
            raise _refusal(where, "weight", "weighs a whole chat, which is not offered")
        system = self.entry.get("field_system", "system")
        system_text = _take_text(fields, system, where) if system in fields else ""
        turns = [(message("system", system_text), False)] if system_text else []
        turns += self._turns(fields, where)
        if self.entry.get("drop_system_message") and turns and turns[0][0]["role"] == "system":
            turns = turns[1:]
        answers = [i for i, (_, is_trained) in enumerate(turns) if is_trained]
        return Chat([turn for turn, _ in turns], answers, self._settings(fields, where))

    def _turns(self, fields: dict[str, Any], where: str) -> list[_Turn]:
        named = self.entry.get("field_messages")
        has_messages = named or fields.keys() & {"conversations", "messages"}
        is_alpaca = not has_messages and fields.keys() & {"instruction", "output"}
        if is_alpaca or self.entry.get("type", "").startswith("alpaca"):
            return self._alpaca(fields, where)
        if not has_messages and fields.keys() >= {"prompt", "completion"}:
            prompt = self._text_or_messages(fields, "prompt", "user", where)
            context = [(turn, is_trained and self.train_on_inputs) for turn, is_trained in prompt]
            return context + self._text_or_messages(fields, "completion", "assistant", where)
        name = field_of(fields, named, ("conversations", "messages"), where, "field_messages")
        return self._messages(fields.pop(name), where)

    def _alpaca(self, fields: dict[str, Any], where: str) -> list[_Turn]:
        for name in ("instruction", "output"):
            if name not in fields:
                raise Refusal(f"{where} has no {name}, which an Alpaca record needs. Mend it, or give it `messages`.")
        if fields.pop("history", None):
            raise _refusal(where, "history", "holds earlier turns, which are read only from `messages`")
        question = _take_text(fields, "instruction", where)
        if "input" in fields and (given := _take_text(fields, "input", where)):
            question += self.before_input + given
        answer = _take_text(fields, "output", where)
        return [(message("user", question), False), (message("assistant", answer), True)]

    def _text_or_messages(self, fields: dict[str, Any], name: str, role: str, where: str) -> list[_Turn]:
        """A prompt or a completion."""
        if isinstance(fields[name], list):
            return self._messages(fields.pop(name), f"{where}, {name}")
        return [(message(role, _take_text(fields, name, where)), role == "assistant")]

    def _messages(self, turns: Any, where: str) -> list[_Turn]:
        if not isinstance(turns, list):
            raise Refusal(f"{where}: its messages are not a list. Mend or remove the record.")
        return [self._message(turn, f"{where}, message {number}") for number, turn in enumerate(turns, 1)]

    def _message(self, record: Any, where: str) -> _Turn:
        fields = self._fields(record, where)
        name = field_of(fields, self.renamed["role"], ("from", "role"), where, "message_field_role")
        written = str(fields.pop(name)).strip()
        role = _ROLES.get(written.lower())
        if not role:
            raise Refusal(f"{where} has the role {written!r}. Change it to one of: {', '.join(_ROLES)}.")
        for ours, theirs in self.renamed.items():
            if ours not in ("role", "content") and theirs in fields:
                fields[ours] = fields.pop(theirs)

        parts = self._calls(fields, where) | self._reasoning(fields, where)
        turn = message(role, self._content(fields, where, may_lack=bool(parts))) | parts
        is_trained = self._take_switches(fields, role, where)
        for name, value in fields.items():
            is_wanted = name in self.template_words or (role == "tool" and name in _LINKS)
            if is_wanted and name not in turn:  # `content`, say, may be taken from another field
                turn[name] = value
            else:
                self.unused[f"a message's {name}"] += 1
        return turn, is_trained

    def _content(self, fields: dict[str, Any], where: str, may_lack: bool) -> str:
        named = self.renamed["content"]
        names = (named,) if named else ("value", "content")
        if may_lack and fields.keys().isdisjoint(names):
            return ""
        name = field_of(fields, named, names, where, "message_field_content")
        if not isinstance(fields[name], list):
            return _take_text(fields, name, where)
        return "".join(self._part(part, where) for part in fields.pop(name))

    def _part(self, record: Any, where: str) -> str:
        """The text of one item of a content that is a list, as OpenAI's may be."""
        fields = self._fields(record, f"{where}: a part of its content")
        if fields.pop("type", "text") not in _TEXT_TYPES or "text" not in fields:
            raise Refusal(f"{where}: a part of its content is no text. Mend or remove the record.")
        if switches := fields.keys() & _SWITCHES:
            raise _refusal(where, min(switches), "chooses targets inside a message, which is not offered")
        text = _take_text(fields, "text", where)
        self.unused.update(f"a part's {name}" for name in fields)
        return text

    def _reasoning(self, fields: dict[str, Any], where: str) -> dict[str, str]:
        """The message's reasoning, if it has any, under each name that templates look for."""
        candidates = dict.fromkeys((self.entry.get("field_thinking"), *_REASONING))
        names = [name for name in candidates if name in fields]
        texts = {_take_text(fields, name, where) for name in names} - {""}
        if len(texts) > 1:
            raise _refusal(where, names[-1], f"differs from {names[0]!r}, and both are reasoning")
        wanted = self.entry.get("template_thinking_key", _REASONING[0]), *_REASONING
        return dict.fromkeys(wanted, texts.pop()) if texts else {}

    def _calls(self, fields: dict[str, Any], where: str) -> dict[str, Any]:
        calls = _parsed(fields.pop("tool_calls", []), "tool_calls", where)
        if "function_call" in fields and not calls:  # OpenAI's older form
            calls = [_parsed(fields.pop("function_call"), "function_call", where)]
        calls = _functions(calls, "tool_calls", where)
        for call in calls:  # OpenAI writes them as JSON text, which templates would quote once more
            call["function"]["arguments"] = _parsed(call["function"].get("arguments") or {}, "arguments", where)
        return {"tool_calls": calls} if calls else {}

    def _take_switches(self, fields: dict[str, Any], role: str, where: str) -> bool:
        """Whether the message is an answer to train on, by its role and by fields such as `weight`."""
        is_trained = role == "assistant"
        for name in dict.fromkeys((self.entry.get("message_field_training"), *_SWITCHES)):
            if name not in fields:
                continue
            value = fields.pop(name)
            if value not in (0, 1):
                raise _refusal(where, name, f"is {value!r:.20}, and a message is trained on (1) or not (0)")
            if role != "assistant" and value and not self.train_on_inputs:
                raise _refusal(where, name, f"asks to train on a {role} message, which only --train_on_inputs does")
            if role != "assistant" and not value and self.train_on_inputs:
                raise _refusal(where, name, f"leaves out a {role} message, and --train_on_inputs trains on all")
            is_trained = is_trained and bool(value)
        return is_trained

    def _settings(self, fields: dict[str, Any], where: str) -> dict[str, Any]:
        settings = _parsed(fields.pop("chat_template_kwargs", {}), "chat_template_kwargs", where)
        if not (isinstance(settings, dict) and settings.keys() <= self.variables):
            raise _refusal(where, "chat_template_kwargs", "sets a variable that the chat template does not have")
        settings = dict(settings)
        if "tools" in settings:
            settings["tools"] = _functions(settings["tools"], "chat_template_kwargs", where)
        for name in (self.entry.get("field_tools", "tools"), "functions"):
            tools = _parsed(fields.pop(name, []), name, where)
            tools = _functions(tools, name, where)
            if tools:
                settings["tools"] = settings.get("tools", []) + tools
        if documents := fields.pop("documents", None):
            if "documents" not in self.template_words:
                raise _refusal(where, "documents", "has no place in the chat template")
            settings["documents"] = documents
        return settings


def _take_text(fields: dict[str, Any], name: str, where: str) -> str:
    return text_of({name: fields.pop(name)}, name, where)


def _parsed(value: Any, name: str, where: str) -> Any:
    """Data sets often keep nested fields as JSON text."""
    try:
        return json.loads(value or "[]") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise _refusal(where, name, "is text, but no JSON") from None


def _functions(items: Any, name: str, where: str) -> list[dict[str, Any]]:
    """Tools or calls, each as {"type": "function", "function": {"name": ...}}."""
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise _refusal(where, name, "is no list of objects")
    wrapped = [item if "function" in item else {"type": "function", "function": item} for item in items]
    functions = [item["function"] for item in wrapped]
    if not all(isinstance(function, dict) and isinstance(function.get("name"), str) for function in functions):
        raise _refusal(where, name, "has a function without a name")
    return [item | {"function": dict(item["function"])} for item in wrapped]


def _refusal(where: str, name: str, problem: str) -> Refusal:
    remedy = "Keep only the good answers, as `messages`" if _PREFERENCE in problem else "Mend or remove the record"
    return Refusal(
        f"{where}: its field {name!r} {problem}. {remedy}. If the record is right without that field, "
        f"give `ignore_fields: [{name}]` beside the path in --datasets."
    )

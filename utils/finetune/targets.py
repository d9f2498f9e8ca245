"""A chat -> its tokens, and which of them are targets.

At inference, the model gets the template's prompt for the messages so far, and must produce the rest of the turn.
So an answer's targets are what the template renders beyond that prompt, up to the token that ends the turn.
Most templates only append, and then one sample holds all answers. With the others, a chat becomes several samples.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .. import hub
from ..text.tokenizers import SPECIAL_NAMES_STAY_TEXT, BaseTokenizer
from .records import Chat
from .template import CLOSE, GUARD, OPEN, Messages, Template

_THINK = re.compile("(</?think>)")  # templates look for these in an answer, to tell its reasoning apart
_MARK = re.compile(r"~~~\d+~~~")
_OTHER_TEMPLATE = "Choose another with --chat_template or --chat_template_jinja"

# What a user is told, each after the number of times that it happened.
_NAMES = f"name(s) {SPECIAL_NAMES_STAY_TEXT}"
_EDITED = "chat(s) get their targets from your Template.encode, which is given the messages and no other setting"
_SPLIT = (
    "chat(s) are split into several samples, because the template changes or drops parts of earlier turns, such as "
    "reasoning, once later ones follow. So each answer is trained after the prompt that it has at inference"
)
_MOVED = (
    "answer(s) have a prompt that the template changes once the answer follows, as by dropping the system message. "
    "They are trained after the prompt that they have at inference"
)


class Sample(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray  # for each token, whether it is a target

    @property
    def places(self) -> int:
        """In a row. What follows the last target changes no loss, and that target is no input."""
        return int(np.flatnonzero(self.trained)[-1])


Pieces = list[Sample]  # of one chat or document
Span = tuple[int, int]  # of characters


def encode_document(text: str, tokenizer: BaseTokenizer, length: int) -> tuple[Pieces, list[str]]:
    """In pieces of at most `length` tokens. Each begins with the last one's end, so that no target is lost."""
    ids = np.array([*tokenizer.opening, *tokenizer.encode(text), tokenizer.separator] if text else [], np.int32)
    pieces = [ids[start : start + length] for start in range(0, len(ids) - 1, max(1, length - 1))]
    notes = [_NAMES] * tokenizer.count_special_names([text.encode()])
    return [Sample(piece, np.arange(len(piece)) > 0) for piece in pieces], notes


def encode_chat(chat: Chat, template: Template, length: int, train_on_inputs: bool) -> tuple[Pieces, list[str]]:
    """The samples, and notes for the user. Raises ValueError."""
    if not chat.answers:
        return [], []
    if template.encode != template.unedited_encode:
        tokens, trained = template.encode(chat.messages)
        return [Sample(np.array(tokens, np.int32), trained)], [_EDITED]
    turns = _Turns(chat, template)
    whole = turns.render(turns.messages)
    encodings = {whole: template.encoder.encode(whole)}
    if len(ids := encodings[whole].ids) > length:  # it will be dropped, and each answer would cost two renderings
        return [Sample(np.array(ids, np.int32), np.ones(len(ids), bool))], []
    turns.check_nothing_is_dropped()

    spans_in: dict[str, dict[int, Span]] = {}  # a sample's text -> message -> where it is
    for i in reversed(chat.answers):
        prompt, answer = turns.split_at(i)
        text = next((text for text in (*spans_in, whole) if text.startswith(prompt + answer)), prompt + answer)
        spans_in.setdefault(text, {})[i] = len(prompt), len(prompt) + len(answer)

    samples = []
    for text, spans in spans_in.items():
        encoding = encodings.get(text) or template.encoder.encode(text)
        if not train_on_inputs:
            trained = _overlapping(encoding, spans.values())
        elif len(spans_in) == 1 and (left_out := turns.left_out_in(text)) is not None:
            trained = ~_overlapping(encoding, left_out)
        else:  # the history has answers in another form than the model's own, and inputs that other samples train
            widened = [(min(start, turns.start_of_inputs(i)), stop) for i, (start, stop) in spans.items()]
            trained = _overlapping(encoding, widened)
        trained[0] = False  # nothing predicts it
        samples.append(Sample(np.array(encoding.ids, np.int32), trained))

    notes = turns.notes + [_NAMES] * whole.count(GUARD)
    if len(samples) > 1:
        notes.append(_SPLIT)
    return samples, notes


def _overlapping(encoding: Any, spans: Iterable[Span]) -> np.ndarray:
    begins, ends = np.array(encoding.offsets).T
    found = np.zeros(len(begins), bool)
    for start, stop in spans:
        found |= (begins < stop) & (ends > start)
    return found


def _map_texts(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_texts(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def _enclosed(text: str, before: str, after: str) -> str:
    """The marks go inside any white space, which the template may want to trim."""
    start = len(text) - len(text.lstrip())
    stop = start + len(text.strip())
    return text[:start] + before + text[start:stop] + after + text[stop:]


class _Turns:
    """One chat in one template. Marks are put into copies of its messages, to see where they end up."""

    def __init__(self, chat: Chat, template: Template) -> None:
        self.template, self.answers = template, chat.answers
        self.messages: Messages = _map_texts(template.guarded, chat.messages)
        self.settings: dict[str, Any] = _map_texts(template.guarded, chat.settings)
        self.notes: list[str] = []
        for turn in self.messages:
            if turn["role"] == "assistant" and "</think>" in template.source:
                turn["content"] = re.sub(f"<{GUARD}(?=/?think>)", "<", turn["content"])

    def render(self, messages: Messages, **changes: Any) -> str:
        try:
            return self.template.render(messages, **self.settings | changes)
        except Exception as error:  # a template raises what it likes, as when roles do not alternate
            raise ValueError(f"the chat template rejects it: {hub.first_line(error)}") from None

    def _before_and_with(self, messages: Messages, i: int, **changes: Any) -> tuple[str, str]:
        prompt = self.render(messages[:i], add_generation_prompt=True, **changes)
        return prompt, self.render(messages[: i + 1], **changes)

    def _with_marked(self, i: int, before: str, after: str) -> Messages:
        marked = self.messages[i] | {"content": _enclosed(self.messages[i]["content"], before, after)}
        return [*self.messages[:i], marked, *self.messages[i + 1 :]]

    def split_at(self, i: int) -> tuple[str, str]:
        """The prompt for message i, and what the model must produce after it."""
        end = self.template.call_end if "tool_calls" in self.messages[i] else self.template.end
        try:
            prompt, text = self._before_and_with(self.messages, i)
        except ValueError:  # no prompt exists for it, as for a greeting that opens the chat
            return self._find_in_whole(i)
        if text.startswith(prompt):
            answer = text[len(prompt) :]
        else:
            prompt, answer = self._realign(i, prompt, text)
        for token in (end, self.template.end):  # a call may end as an answer does, if it has content too
            if token in answer:
                return prompt, answer.rpartition(token)[0] + token
        return prompt, answer + end  # GLM writes the end only when a reply follows

    def _realign(self, i: int, prompt: str, text: str) -> tuple[str, str]:
        """Where the chat with the answer does not begin with the prompt, compare them from the last message on."""
        marked = self._before_and_with(self._with_marked(i - 1, "", CLOSE), i)
        prompt_end, text_end = (rendering.rpartition(CLOSE)[2] for rendering in marked)
        if not (CLOSE in marked[0] and CLOSE in marked[1] and prompt.endswith(prompt_end) and text.endswith(text_end)):
            return self._find_in_whole(i)
        history = prompt.removesuffix(prompt_end)
        if history != text.removesuffix(text_end):
            self.notes.append(_MOVED)
        if text_end.startswith(prompt_end):
            return history + prompt_end, text_end.removeprefix(prompt_end)

        self.notes.append(
            "answer(s) are trained as the template renders them, though its prompt at inference ends differently, "
            f"with {prompt_end[-40:]!r}"
        )
        up_to_content = self.render(self._with_marked(i, OPEN, "")[: i + 1]).partition(OPEN)[0]
        shared = os.path.commonprefix([prompt_end, text_end, up_to_content[len(text) - len(text_end) :]])
        shared = re.sub(r"<[^<>\s]*\Z", "", shared)  # not half of a tag
        return history + shared, text_end.removeprefix(shared)

    def _find_in_whole(self, i: int) -> tuple[str, str]:
        parts = re.split(f"[{OPEN}{CLOSE}]", self.render(self._with_marked(i, OPEN, CLOSE)))
        has_content_only = not self.messages[i].keys() & {"tool_calls", "reasoning_content"}
        if len(parts) != 3 or "".join(parts) != self.render(self.messages) or not has_content_only:
            raise ValueError(f"the chat template does not show where message {i + 1} begins. {_OTHER_TEMPLATE}")
        prompt, content, rest = parts
        through, end, _ = rest.partition(self.template.end)
        return prompt, content + (through + end if end else self.template.end)

    def start_of_inputs(self, i: int) -> int:
        """Where, in the prompt for message i, the first message since the previous answer begins."""
        earlier = [j for j in range(i) if self.messages[j]["role"] == "assistant"]
        if not earlier:
            return 0
        marked = self._with_marked(earlier[-1] + 1, OPEN, "")
        return len(self.render(marked[:i], add_generation_prompt=True).partition(OPEN)[0])

    def left_out_in(self, text: str) -> list[Span] | None:
        """Where the text has answers that their record says not to train on. None if the template has changed one."""
        others = [i for i, turn in enumerate(self.messages) if turn["role"] == "assistant" and i not in self.answers]
        spans = []
        for i in others:
            prompt, answer = self.split_at(i)
            if text.startswith(prompt + answer):
                spans.append((len(prompt), len(prompt) + len(answer)))
            elif not prompt.startswith(text):
                return None
        return spans

    def check_nothing_is_dropped(self) -> None:
        """Refuse a field that no rendering shows, and note any text that none does."""
        marks = _Marks()
        messages = [marks.in_message(turn, i in self.answers) for i, turn in enumerate(self.messages)]
        changes = {"tools": marks.in_functions(self.settings["tools"], "tools")} if "tools" in self.settings else {}
        marks.tick_off(self.render(messages, **changes))
        for i in reversed(self.answers):  # what the whole lacks may be in the sample of an earlier answer
            if marks.unseen:
                with suppress(ValueError):
                    marks.tick_off(*self._before_and_with(messages, i, **changes))

        dropped = sorted(set(marks.unseen.values()))
        if fields := [label for label in dropped if label in ("tools", "tool_calls", "reasoning")]:
            raise ValueError(
                f"the chat template has no place for its {' and '.join(fields)}. {_OTHER_TEMPLATE}, or list those "
                "fields, by the names that the record has for them, in `ignore_fields` beside the path in --datasets"
            )
        self.notes += [f"chat(s) lose {label}, which the chat template drops. {_OTHER_TEMPLATE}" for label in dropped]


class _Marks:
    """Numbered marks for each part of a chat that a template should show."""

    def __init__(self) -> None:
        self.unseen: dict[str, str] = {}  # a mark -> what it is in

    def _new(self, label: str) -> str:
        mark = f"~~~{len(self.unseen)}~~~"
        self.unseen[mark] = label
        return mark

    def tick_off(self, *renderings: str) -> None:
        for mark in _MARK.findall(" ".join(renderings)):
            self.unseen.pop(mark, None)

    def _in_text(self, text: str, label: str) -> str:
        return _enclosed(text, self._new(label), self._new(label)) if text.strip() else text

    def in_functions(self, items: list[dict[str, Any]], label: str) -> list[dict[str, Any]]:
        names = [item["function"]["name"] + self._new(label) for item in items]
        return [item | {"function": item["function"] | {"name": name}} for item, name in zip(items, names, strict=True)]

    def in_message(self, turn: dict[str, Any], is_trained: bool) -> dict[str, Any]:
        """Reasoning counts only in answers to train on: templates leave it out of the history."""
        turn, label = dict(turn), f"text of a {turn['role']} message"
        parts = _THINK.split(turn["content"]) if turn["role"] == "assistant" else [turn["content"]]
        texts = range(0, len(parts), 2)  # the tags are between them
        for i in texts if is_trained else texts[-1:]:
            is_reasoning = parts[i + 1 : i + 2] == ["</think>"]
            parts[i] = self._in_text(parts[i], "reasoning in <think>" if is_reasoning else label)
        turn["content"] = "".join(parts)
        if is_trained and (reasoning := turn.get("reasoning_content")):
            marked = self._in_text(reasoning, "reasoning")
            turn |= {name: marked for name in turn.keys() - {"role", "content"} if turn[name] == reasoning}
        if "tool_calls" in turn:
            turn["tool_calls"] = self.in_functions(turn["tool_calls"], "tool_calls")
        if isinstance(turn.get("name"), str) and turn["role"] != "tool":
            turn["name"] = self._in_text(turn["name"], "a message's name")
        return turn

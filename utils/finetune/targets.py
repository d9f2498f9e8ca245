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
from ..text.tokenizers import SPECIAL_NAMES_STAY_TEXT
from .records import Chat
from .template import CLOSE, GUARD, OPEN, BaseTokenizer, Messages, Template, marked

_THINK = re.compile("(</?think>)")  # templates look for these in an answer, to tell its reasoning apart
_MARK = re.compile(r"~~~\d+~~~")  # see _Marks
_OTHER_TEMPLATE = "Choose another with --chat_template or --chat_template_jinja"
_SLICE = 2**18  # characters. The tokenizer needs hundreds of bytes for each one that it is given at once.

# Notes. Each is printed after the number of times that it applied.
LOSE = "chat(s) lose"
OTHER_PROMPT = "answer(s) are trained as the template renders them, though its prompt at inference ends differently"
_NAMES = f"name(s) {SPECIAL_NAMES_STAY_TEXT}"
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
        """How many positions of a row it takes: its tokens before the last target. Later ones change no loss."""
        return int(np.flatnonzero(self.trained)[-1])


Encoded = tuple[list[Sample], list[str]]  # the samples of one chat or document, and notes on it
_Span = tuple[int, int]  # of characters


def encode_document(text: str, tokenizer: BaseTokenizer, length: int) -> Encoded:
    """In samples of at most `length` tokens. They overlap by one token, so that no target is lost."""
    if not text:
        return [], []
    ids = np.array([*tokenizer.opening, *tokenizer.encode(text), tokenizer.separator], np.int32)
    parts = [ids[start : start + length] for start in range(0, len(ids) - 1, max(1, length - 1))]
    samples = [Sample(part, np.arange(len(part)) > 0) for part in parts]
    return samples, [_NAMES] * tokenizer.count_special_names([text.encode()])


def encode_chat(chat: Chat, template: Template, length: int, train_on_inputs: bool) -> Encoded:
    """Raises ValueError if the template cannot render all of the chat."""
    if not chat.answers:
        return [], []
    turns = _Turns(chat, template)
    whole = turns.render(turns.messages)
    if overlong := _far_too_long(whole, template, length):
        return overlong
    whole_encoding = template.encoder.encode(whole)
    if len(whole_encoding) > length:  # spare the two renderings that each answer costs
        return _to_be_dropped(len(whole_encoding))
    turns.check_nothing_is_dropped()

    # Each answer goes into a text that begins with its prompt and itself. Where none does, those two are a new text.
    spans_in: dict[str, dict[int, _Span]] = {}  # a sample's text -> an answer's index -> where it is in the text
    for i in reversed(chat.answers):
        prompt, answer = turns.split_at(i)
        exchange = prompt + answer
        text = next((text for text in (*spans_in, whole) if text.startswith(exchange)), exchange)
        spans_in.setdefault(text, {})[i] = len(prompt), len(exchange)
    is_split = len(spans_in) > 1

    samples = []
    for text, spans in spans_in.items():
        if overlong := _far_too_long(text, template, length):  # by reasoning that the whole chat leaves out
            return overlong
        encoding = whole_encoding if text == whole else template.encoder.encode(text)
        if not train_on_inputs:
            trained = _overlapping(encoding, spans.values())
        elif not is_split and (context := turns.untrained_answers_in(text)) is not None:
            trained = ~_overlapping(encoding, context)
        else:
            # Add only the inputs since the previous answer. Earlier inputs are trained in other samples, and the
            # template has rewritten the earlier answers.
            widened = [(min(start, turns.start_of_inputs(i)), stop) for i, (start, stop) in spans.items()]
            trained = _overlapping(encoding, widened)
        trained[0] = False  # nothing predicts it
        samples.append(Sample(np.array(encoding.ids, np.int32), trained))

    notes = turns.notes + [_NAMES] * whole.count(GUARD)
    if is_split:
        notes.append(_SPLIT)
    return samples, notes


def _far_too_long(text: str, template: Template, length: int) -> Encoded | None:
    """Count a huge text's tokens in slices, and leave the rest unread once they would fill two rows."""
    count = 0
    for stop in range(_SLICE, len(text), _SLICE):
        count += len(template.encoder.encode(text[stop - _SLICE : stop]))
        if count > 2 * length:  # cutting adds a few tokens, and never that many
            return _to_be_dropped(count)
    return None


def _to_be_dropped(n_tokens: int) -> Encoded:
    """Of an overlong chat, only the length is of use."""
    return [Sample(np.zeros(n_tokens, np.int32), np.ones(n_tokens, bool))], []


def _overlapping(encoding: Any, spans: Iterable[_Span]) -> np.ndarray:
    """For each token, whether it has a character in one of the spans."""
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


class _Turns:
    """One chat in one template. Marks are put into copies of its messages, to see where they end up."""

    def __init__(self, chat: Chat, template: Template) -> None:
        self.template = template
        self.answers = chat.answers
        self.messages: Messages = _map_texts(template.guarded, chat.messages)
        self.settings: dict[str, Any] = _map_texts(template.guarded, chat.settings)
        self.notes: list[str] = []
        for turn in self.messages:  # a template that looks for <think> must find it, even if it is a special token
            if turn["role"] == "assistant" and "</think>" in template.source:
                turn["content"] = re.sub(f"<{GUARD}(?=/?think>)", "<", turn["content"])

    def render(self, messages: Messages, **changes: Any) -> str:
        try:
            return self.template.render(messages, **self.settings | changes)
        except Exception as error:  # a template raises what it likes, as when roles do not alternate
            raise ValueError(f"the chat template rejects it: {hub.first_line(error)}") from None

    def _before_and_with(self, messages: Messages, i: int, **changes: Any) -> tuple[str, str]:
        """Two renderings: the prompt for message i, and the chat up to and including that message."""
        prompt = self.render(messages[:i], add_generation_prompt=True, **changes)
        return prompt, self.render(messages[: i + 1], **changes)

    def _with_marked(self, i: int, before: str, after: str) -> Messages:
        """A copy of the messages, with marks around the content of message i."""
        messages = list(self.messages)
        messages[i] = messages[i] | {"content": marked(messages[i]["content"], before, after)}
        return messages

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
        """split_at() if the text does not begin with the prompt: compare what follows message i - 1 in each."""
        marked_prompt, marked_text = self._before_and_with(self._with_marked(i - 1, "", CLOSE), i)
        prompt_end = marked_prompt.rpartition(CLOSE)[2]
        text_end = marked_text.rpartition(CLOSE)[2]
        both_have_the_mark = CLOSE in marked_prompt and CLOSE in marked_text
        if not (both_have_the_mark and prompt.endswith(prompt_end) and text.endswith(text_end)):
            return self._find_in_whole(i)
        history = prompt.removesuffix(prompt_end)
        if history != text.removesuffix(text_end):
            self.notes.append(_MOVED)
        if text_end.startswith(prompt_end):
            return history + prompt_end, text_end.removeprefix(prompt_end)

        self.notes.append(f"{OTHER_PROMPT}, with {prompt_end[-40:]!r}")
        up_to_content = self.render(self._with_marked(i, OPEN, "")[: i + 1]).partition(OPEN)[0]
        header = up_to_content[len(text) - len(text_end) :]  # so that none of the answer counts as prompt
        shared = os.path.commonprefix([prompt_end, text_end, header])
        shared = re.sub(r"<[^<>\s]*\Z", "", shared)  # not half of a tag
        return history + shared, text_end.removeprefix(shared)

    def _find_in_whole(self, i: int) -> tuple[str, str]:
        """split_at() as a last resort: find the marked content of message i in the rendering of the whole chat."""
        parts = re.split(f"[{OPEN}{CLOSE}]", self.render(self._with_marked(i, OPEN, CLOSE)))
        is_found = len(parts) == 3 and "".join(parts) == self.render(self.messages)
        has_content_only = not self.messages[i].keys() & {"tool_calls", "reasoning_content"}
        if not (is_found and has_content_only):
            raise ValueError(f"the chat template does not show where message {i + 1} begins. {_OTHER_TEMPLATE}")
        prompt, content, rest = parts
        end = self.template.end
        before_end = rest.partition(end)[0] if end in rest else ""
        return prompt, content + before_end + end

    def start_of_inputs(self, i: int) -> int:
        """Where, in the prompt for message i, the first message since the previous answer begins."""
        earlier = [j for j in range(i) if self.messages[j]["role"] == "assistant"]
        if not earlier:
            return 0
        messages = self._with_marked(earlier[-1] + 1, OPEN, "")
        prompt = self.render(messages[:i], add_generation_prompt=True)
        return len(prompt.partition(OPEN)[0])

    def untrained_answers_in(self, text: str) -> list[_Span] | None:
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
        """Refuse tools, calls or reasoning that the template never renders, and note any other such text."""
        marks = _Marks()
        messages = [marks.in_message(turn, i in self.answers) for i, turn in enumerate(self.messages)]
        changes = {}
        if "tools" in self.settings:
            changes["tools"] = marks.in_functions(self.settings["tools"], "tools")
        marks.tick_off(self.render(messages, **changes))
        for i in reversed(self.answers):  # what the whole chat lacks may be in an earlier answer's sample
            if marks.unseen:
                with suppress(ValueError):
                    marks.tick_off(*self._before_and_with(messages, i, **changes))

        dropped = sorted(set(marks.unseen.values()))
        fields = [label for label in dropped if label in ("tools", "tool_calls", "reasoning")]
        if fields:
            raise ValueError(
                f"the chat template has no place for its {' and '.join(fields)}. {_OTHER_TEMPLATE}, or list those "
                "fields, by the names that the record has for them, in `ignore_fields` beside the path in --datasets"
            )
        for label in dropped:
            self.notes.append(f"{LOSE} {label}, which the chat template drops. {_OTHER_TEMPLATE}")


class _Marks:
    """Puts marks such as ~~~3~~~ into each part of a chat. One that no rendering has was dropped by the template."""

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
        return marked(text, self._new(label), self._new(label)) if text.strip() else text

    def in_functions(self, items: list[dict[str, Any]], label: str) -> list[dict[str, Any]]:
        names = [item["function"]["name"] + self._new(label) for item in items]
        return [item | {"function": item["function"] | {"name": name}} for item, name in zip(items, names, strict=True)]

    def in_message(self, turn: dict[str, Any], is_trained: bool) -> dict[str, Any]:
        """Reasoning counts only in answers to train on: templates leave it out of the history."""
        turn = dict(turn)
        label = f"text of a {turn['role']} message"
        parts = _THINK.split(turn["content"]) if turn["role"] == "assistant" else [turn["content"]]
        texts = range(0, len(parts), 2)  # the odd parts are the tags
        if not is_trained:
            texts = texts[-1:]
        for i in texts:
            is_reasoning = parts[i + 1 : i + 2] == ["</think>"]
            parts[i] = self._in_text(parts[i], "reasoning in <think>" if is_reasoning else label)
        turn["content"] = "".join(parts)

        reasoning = turn.get("reasoning_content")
        if is_trained and reasoning:
            copies = [name for name in turn.keys() - {"role", "content"} if turn[name] == reasoning]
            turn |= dict.fromkeys(copies, self._in_text(reasoning, "reasoning"))
        if "tool_calls" in turn:
            turn["tool_calls"] = self.in_functions(turn["tool_calls"], "tool_calls")
        if isinstance(turn.get("name"), str) and turn["role"] != "tool":
            turn["name"] = self._in_text(turn["name"], "a message's name")
        return turn

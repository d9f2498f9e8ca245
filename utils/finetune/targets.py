"""A chat -> its tokens, and which of them are targets.

At inference, the model gets the template's prompt for the messages so far, and must produce the rest of the turn.
So an answer's targets are what the template renders beyond that prompt, up to the token that ends the turn.
Most templates only append, and then one sample holds all answers. With the others, a chat becomes several samples.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..text.tokenizers import SPECIAL_NAMES_STAY_TEXT
from .records import Chat
from .template import CLOSE, GUARD, OPEN, BaseTokenizer, Messages, Template, marked

_OTHER_TEMPLATE = "Choose another with --chat_template or --chat_template_jinja"
_SLICE = 2**18  # characters. The tokenizer needs hundreds of bytes for each one that it is given at once.

# Notes. Each is printed after the number of times that it applied.
LOSE = "chat(s) lose"
OTHER_PROMPT = "answer(s) are trained as the template renders them, though its prompt at inference ends differently"
_NAMES = f"name(s) {SPECIAL_NAMES_STAY_TEXT}"
_SPLIT = "chat(s) are split into several samples, because the template changes earlier turns once later ones follow"
_MOVED = "answer(s) have a prompt that the template changes once the answer follows. They get the one of inference"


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
    whole_encoding = _encode(whole, template, length)
    if len(whole_encoding) > length:  # it will be dropped, so spare the two renderings that each answer costs
        return [Sample(np.array(whole_encoding.ids, np.int32), np.ones(len(whole_encoding), bool))], []
    dropped = _dropped_parts(chat, template)
    if fields := [label for label in dropped if label in ("tools", "tool_calls", "reasoning")]:
        raise ValueError(
            f"the chat template has no place for its {' and '.join(fields)}. {_OTHER_TEMPLATE}, or list those "
            "fields, by the names that the record has for them, in `ignore_fields` beside the path in --datasets"
        )
    turns.notes += [f"{LOSE} {label}, which the chat template drops. {_OTHER_TEMPLATE}" for label in dropped]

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
        encoding = whole_encoding if text == whole else _encode(text, template, length)
        if len(encoding) > length:  # by reasoning that the whole chat leaves out. Its answer may be unread
            trained = np.ones(len(encoding), bool)
        elif not train_on_inputs:
            trained = overlapping(encoding, spans.values())
        elif not is_split and (context := turns.untrained_answers_in(text)) is not None:
            trained = ~overlapping(encoding, context)
        else:
            # Add only the inputs since the previous answer. Earlier inputs are trained in other samples, and the
            # template has rewritten the earlier answers.
            widened = [(min(start, turns.start_of_inputs(i)), stop) for i, (start, stop) in spans.items()]
            trained = overlapping(encoding, widened)
        trained[0] = False  # nothing predicts it
        samples.append(Sample(np.array(encoding.ids, np.int32), trained))

    return samples, turns.notes + [_NAMES] * whole.count(GUARD) + ([_SPLIT] if is_split else [])


def _encode(text: str, template: Template, length: int) -> Any:
    """A huge text is read only until it would fill two rows. Cutting it adds a few tokens, and never that many."""
    stop = _SLICE
    while len(encoding := template.encoder.encode(text[:stop])) <= 2 * length and stop < len(text):
        stop *= 2
    return encoding


def overlapping(encoding: Any, spans: Iterable[_Span]) -> np.ndarray:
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
        self.render = functools.partial(template.render, **self.settings)
        self.notes: list[str] = []
        for turn in self.messages:  # a template that looks for <think> must find it, even if it is a special token
            if turn["role"] == "assistant" and "</think>" in template.source:
                turn["content"] = re.sub(f"<{GUARD}(?=/?think>)", "<", turn["content"])

    def before_and_with(self, messages: Messages, i: int) -> tuple[str, str]:
        """Two renderings: the prompt for message i, and the chat up to and including that message."""
        return self.render(messages[:i], add_generation_prompt=True), self.render(messages[: i + 1])

    def _with_marked(self, i: int, before: str, after: str) -> Messages:
        """A copy of the messages, with marks around the content of message i."""
        messages = list(self.messages)
        messages[i] = messages[i] | {"content": marked(messages[i]["content"], before, after)}
        return messages

    def split_at(self, i: int) -> tuple[str, str]:
        """The prompt for message i, and what the model must produce after it."""
        end = self.template.call_end if "tool_calls" in self.messages[i] else self.template.end
        try:
            prompt, text = self.before_and_with(self.messages, i)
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
        marked_prompt, marked_text = self.before_and_with(self._with_marked(i - 1, "", CLOSE), i)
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


def _dropped_parts(chat: Chat, template: Template) -> list[str]:
    """What the template never renders. Each part of a copy of the chat gets a mark, such as ~~~3~~~, to look for."""
    turns = _Turns(chat, template)
    labels: list[str] = []  # what each mark is in

    def mark(label: str) -> str:
        labels.append(label)
        return f"~~~{len(labels) - 1}~~~"

    def in_marks(text: str, label: str) -> str:
        return marked(text, mark(label), mark(label)) if text.strip() else text

    for tool in turns.settings.get("tools", ()):
        tool["function"]["name"] += mark("tools")
    for i, turn in enumerate(turns.messages):
        for call in turn.get("tool_calls", ()):
            call["function"]["name"] += mark("tool_calls")
        if isinstance(turn.get("name"), str) and turn["role"] != "tool":
            turn["name"] = in_marks(turn["name"], "a message's name")
        # Reasoning counts only in answers to train on: templates leave it out of the history.
        if i in chat.answers and (reasoning := turn.get("reasoning_content")):
            copies = [name for name in turn.keys() - {"role", "content"} if turn[name] == reasoning]
            turn |= dict.fromkeys(copies, in_marks(reasoning, "reasoning"))
        parts = re.split("(</?think>)", turn["content"]) if turn["role"] == "assistant" else [turn["content"]]
        texts = range(0, len(parts), 2)  # the odd parts are the tags
        for j in texts if i in chat.answers else texts[-1:]:
            is_reasoning = parts[j + 1 : j + 2] == ["</think>"]
            label = "reasoning in <think>" if is_reasoning else f"text of a {turn['role']} message"
            parts[j] = in_marks(parts[j], label)
        turn["content"] = "".join(parts)

    unseen = set(range(len(labels))) - _marks_in(turns.render(turns.messages))
    for i in reversed(chat.answers):  # what the whole chat lacks may be in an earlier answer's sample
        if unseen:
            with suppress(ValueError):
                unseen -= _marks_in(" ".join(turns.before_and_with(turns.messages, i)))
    return sorted({labels[number] for number in unseen})


def _marks_in(text: str) -> set[int]:
    return set(map(int, re.findall(r"~~~(\d{1,9})~~~", text)))

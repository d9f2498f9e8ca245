"""Which token ends a turn: found by rendering made-up chats, with marks around the place where it must be."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from ..errors import Refusal

Render = Callable[..., str]  # messages and the template's variables -> text. Raises Refusal.

# Unicode keeps these for a program's own use, so they can mark places in a text while a template renders it.
OPEN, CLOSE = "\ufdd0", "\ufdd1"


def message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)")


def of_answer(render: Render, candidates: list[str], preferred: list[str]) -> str:
    """One of the candidates, or "" if none follows an answer."""
    return _find(render, message("assistant", CLOSE), message("user", OPEN), candidates, preferred)


def of_call(render: Render, candidates: list[str], preferred: list[str]) -> str | None:
    """The same for a turn that calls a tool. None if the template fails on it."""
    call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": {"x": CLOSE}}}
    turn = message("assistant", "") | {"tool_calls": [call]}
    result = message("tool", OPEN) | {"name": "f", "tool_call_id": call["id"]}
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    tools = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": parameters}}]
    try:
        return _find(lambda messages: render(messages, tools=tools), turn, result, candidates, preferred)
    except Refusal:
        return None


def _find(
    render: Render, turn: dict[str, Any], reply: dict[str, Any], candidates: list[str], preferred: list[str]
) -> str:
    """The turn's last words are CLOSE, and the reply's first are OPEN."""
    question = message("user", "a")
    pattern = any_of(filter(str.strip, candidates))
    at_end = pattern.findall(render([question, turn]).partition(CLOSE)[2])
    before_reply = []
    with suppress(Refusal):  # a template may allow one exchange only
        following = render([question, turn, reply]).partition(CLOSE)[2]
        before_reply = pattern.findall(following.partition(OPEN)[0])

    # Tokens that come whether or not a reply follows belong to the turn. Phi-3's EOS, at a chat's end only, does not.
    of_turn = []
    for token, other in zip(at_end, before_reply, strict=False):
        if token != other:
            break
        of_turn.append(token)
    if of_turn:
        return next((token for token in of_turn if token in preferred), of_turn[-1])
    if at_end:  # gpt-oss ends the answer that it is writing with another token than those in the history
        return at_end[0]
    return before_reply[0] if before_reply else ""  # in GLM, the reply's own opening ends the turn

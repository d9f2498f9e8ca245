"""The kinds of value that a flag can take.

A kind is a function from what was typed (or set from Python) to the value. It raises ValueError with
a description of what it expected. The limits here are far above real use.
"""

import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import Any

Kind = Callable[[Any], Any]

MAX_TEXT = 1000  # characters of a text, and bytes of a path: macOS opens none above 1,023
MAX_FILE_NAME = 255  # bytes
MAX_ITEMS = 5000  # of a list

ON, OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
POSITIONS = {0: "relative", 2: "absolute", 4: "rotary"}  # --attn_type. 0 and 2 are the original's numbers.


def reworded(kind: Kind, value: Any, before: str = "", after: str = "") -> Any:
    """kind(value), with more words around what it expects if it refuses."""
    try:
        return kind(value)
    except ValueError as expected:
        raise ValueError(f"{before}{expected}{after}") from None


@dataclass(frozen=True)
class Limited:
    """A kind of number with a limit. Only checks.beyond_limits() applies it, so an old run beyond it can be read."""

    kind: Kind
    most: float
    least: float = -math.inf

    def __call__(self, value: Any) -> Any:
        return self.kind(value)

    def allows(self, value: Any) -> bool:
        return value in (None, "auto") or self.least <= value <= self.most

    @property
    def described(self) -> str:
        return f"from {self.least:g} to {self.most:g}" if self.least > 0 else f"at most {self.most:g}"


def whole(least: int = 1) -> Kind:
    def convert(value: Any) -> int:
        with suppress(InvalidOperation):
            n = Decimal(str(value))  # reads 1.8e9 and 1_000 exactly
            if least <= n < 2**63 and n == int(n):  # in this order, or int() would write out all of 1e999999999
                return int(n)
        raise ValueError(f"a whole number, {least} or more, and below 2^63")

    return convert


def number(expected: str, allowed: Callable[[float], bool]) -> Kind:
    def convert(value: Any) -> float:
        with suppress(ValueError):
            if math.isfinite(x := float(str(value))) and allowed(x):
                return x
        raise ValueError(expected)

    return convert


def or_auto(kind: Kind) -> Kind:
    return lambda value: "auto" if str(value).lower() == "auto" else reworded(kind, value, after=", or auto")


count = whole(1)
natural = whole(0)
positive = number("a number above 0, and finite", lambda x: x > 0)
amount = number("a number, 0 or more, and finite", lambda x: x >= 0)
fraction = number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
share = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
probability = number("a number above 0, and 1 at most", lambda x: 0 < x <= 1)

# One dimension of a tensor. run/memory.py checks whether the tensors fit in memory.
size = Limited(count, 10**9)
size_or_zero = Limited(natural, 10**9)
size_or_auto = Limited(or_auto(count), 10**9)
# What tensors are multiplied or divided by. float32 spans 1e-38 to 3e38, and optimizers need some headroom.
multiplier = Limited(amount, 1e30)
divisor = Limited(positive, 1e30, least=1e-38)


def switch(value: Any) -> bool:
    if str(value).lower() not in ON + OFF:
        raise ValueError("true or false")
    return str(value).lower() in ON


switch_or_auto = or_auto(switch)


def switch_or_count(value: Any) -> bool | int:
    return natural(value) if str(value)[:1].isdigit() else reworded(switch, value, after=", or a whole number")


def long_string(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a text")
    return str(value)


def string(value: Any) -> str:
    text = long_string(value)
    if len(text) > MAX_TEXT or "\0" in text:
        raise ValueError(f"a text of at most {MAX_TEXT:,} characters, none of them NUL")
    return text


def path(value: Any) -> str:
    text = long_string(value)
    try:
        encoded = os.fsencode(text)
    except UnicodeEncodeError as error:
        raise ValueError(f"a path that this locale's {error.encoding} can spell; rename it, or set LC_ALL") from None
    longest_name = max(map(len, encoded.split(b"/")))
    if not text:
        raise ValueError("a path, and not an empty text")
    if len(encoded) > MAX_TEXT or longest_name > MAX_FILE_NAME or b"\0" in encoded:
        raise ValueError(f"a valid path of at most {MAX_TEXT:,} bytes, and {MAX_FILE_NAME} for each name in it")
    expanded = os.path.expanduser(text)
    if expanded.startswith("~"):
        raise ValueError("~/ or ~USER/ of a user who exists; if a name begins with ~, give the absolute path")
    return expanded


def choice(*names: Any) -> Kind:
    def convert(value: Any) -> Any:
        for name in names:
            if str(name) == str(value).lower().replace("-", "_"):
                return name
        raise ValueError("one of " + ", ".join(map(str, names)))

    return convert


def positions(value: Any) -> int:
    for stored, word in POSITIONS.items():
        if str(value).lower() in (word, str(stored)):
            return stored
    raise ValueError("relative, absolute or rotary, or their numbers 0, 2 or 4; learnt positions are not offered")


def encoding(value: Any) -> str:
    name = string(value)
    try:
        "".encode(name or "utf-8")  # unlike codecs.lookup(), this refuses codecs that are not for text
    except (LookupError, UnicodeError):
        raise ValueError("an encoding such as latin-1 or cp1252, and this one is unknown") from None
    return name


def list_of(kind: Kind) -> Kind:
    def convert(value: Any) -> list[Any]:
        is_split = isinstance(value, list | tuple)
        items = value if is_split else re.findall(r"[^,\s\[\]]+", str(value))  # from a,b or from [a, b]
        if len(items) > MAX_ITEMS:
            raise ValueError(f"a list of at most {MAX_ITEMS:,} items")
        return [reworded(kind, item, "a list with commas, each item ") for item in items]

    return convert


def step_set(value: Any) -> list[int] | None:
    """Numbers, and ranges that include both ends."""
    steps: set[int] = set()
    for item in list_of(str)(value):
        first, dash, last = item.partition("-")
        try:
            span = range(count(first), count(last if dash else first) + 1)
        except ValueError:
            span = range(0)
        steps.update(span[: MAX_ITEMS + 1])
        if not span or len(steps) > MAX_ITEMS:
            raise ValueError(f"at most {MAX_ITEMS:,} steps, from 1 on, such as 7,9 or 100-120")
    return sorted(steps) or None


def name_set(value: Any) -> list[str]:
    return sorted(set(list_of(string)(value)))


def is_regex(layers: str) -> bool:
    return any(character in layers for character in "|(*+?^$\\")


def model_type(value: Any) -> str:
    if not re.fullmatch(r"[\w-]+", name := path(value)):
        raise ValueError("xl, gpt, a transformers type such as llama (pretrained models go to --base_model)")
    return name

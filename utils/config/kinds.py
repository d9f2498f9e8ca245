"""The kinds of value that a flag can take.

A kind is a function from what was typed (or set from Python) to the value. It raises ValueError with
a description of what it expected. The limits here are far above real use, and docs/flags.md lists them.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any

Kind = Callable[[Any], Any]

MAX_TEXT = 1000  # characters of a text, and bytes of a path: macOS opens none above 1,023
MAX_FILE_NAME = 255  # bytes
MAX_ITEMS = 5000  # of a list

CHAT_TEMPLATES = "tokenizer_default", "chatml", "alpaca"


def reworded(kind: Kind, value: Any, before: str = "", after: str = "") -> Any:
    """kind(value), with more words around what it expects if it refuses."""
    try:
        return kind(value)
    except ValueError as expected:
        raise ValueError(f"{before}{expected}{after}") from None


# Numbers


@dataclass(frozen=True)
class Limited:
    """A kind of number with a limit. Calling it does not apply the limit, or an old run beyond it could not be read.

    limits.beyond_limits() applies it, to new values only.
    """

    kind: Kind
    most: float
    least: float | None = None

    def __call__(self, value: Any) -> Any:
        return reworded(self.kind, value, after=f" ({self.described})")

    def allows(self, value: Any) -> bool:
        if value in (None, "auto"):
            return True
        return value <= self.most and (self.least is None or value >= self.least)

    @property
    def described(self) -> str:
        most = short_number(self.most)
        return f"at most {most}" if self.least is None else f"from {short_number(self.least)} to {most}"


def short_number(x: float) -> str:
    """As one would type it: 1e9 for 1000000000."""
    text = f"{x:g}" if float(f"{x:g}") == x else str(x)
    return re.sub(r"e\+0?", "e", text)


def whole(least: int = 1) -> Kind:
    def convert(value: Any) -> int:
        try:
            n = Decimal(str(value))  # reads 1.8e9 and 1_000 exactly
            if n >= 2**63:  # before int(), which would write out all the digits of 1e999999999
                raise ValueError("a whole number below 2^63")
            if least <= n and n == int(n):
                return int(n)
        except InvalidOperation:
            pass
        raise ValueError(f"a whole number, {least} or more")

    return convert


def number(expected: str, allowed: Callable[[float], bool]) -> Kind:
    def convert(value: Any) -> float:
        try:
            x = float(str(value))
        except ValueError:
            x = math.nan
        if x == math.inf and allowed(x):
            raise ValueError("a number below 1e308")
        if not (math.isfinite(x) and allowed(x)):
            raise ValueError(expected)
        return x

    return convert


count = whole(1)
natural = whole(0)
positive = number("a number above 0", lambda x: x > 0)
amount = number("a number, 0 or more", lambda x: x >= 0)
fraction = number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
share = number("a number from 0 to 1", lambda x: 0 <= x <= 1)

# One dimension of a tensor. run/memory.py checks whether the tensors fit in memory.
size = Limited(count, 10**9)
size_or_zero = Limited(natural, 10**9)
# What tensors are multiplied or divided by. float32 spans 1e-38 to 3e38, and optimizers need some headroom.
multiplier = Limited(amount, 1e30)
divisor = Limited(positive, 1e30, least=1e-38)


# Switches, texts and choices


def switch(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def switch_or_count(value: Any) -> bool | int:
    try:
        return natural(value) if str(value)[:1].isdigit() else switch(value)
    except ValueError:
        raise ValueError("true or false, or a whole number below 2^63") from None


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
    if len(encoded) > MAX_TEXT or longest_name > MAX_FILE_NAME or b"\0" in encoded:
        raise ValueError(f"a valid path of at most {MAX_TEXT:,} bytes, and {MAX_FILE_NAME} for each name in it")
    if not text:
        raise ValueError("a path, and not an empty text")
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


def or_auto(kind: Kind) -> Kind:
    plain = kind.kind if isinstance(kind, Limited) else kind

    def convert(value: Any) -> Any:
        return "auto" if str(value).lower() == "auto" else reworded(plain, value, after=", or auto")

    return replace(kind, kind=convert) if isinstance(kind, Limited) else convert


switch_or_auto = or_auto(switch)


# Lists and mappings


def list_of(kind: Kind) -> Kind:
    def convert(value: Any) -> list[Any]:
        is_split = isinstance(value, list | tuple)
        items = value if is_split else re.findall(r"[^,\s\[\]]+", str(value))  # from a,b or from [a, b]
        if len(items) > MAX_ITEMS:
            raise ValueError(f"a list of at most {MAX_ITEMS:,} items")
        return [reworded(kind, item, "a comma-separated list, each item ") for item in items]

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

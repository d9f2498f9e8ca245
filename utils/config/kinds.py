"""The kinds of value that a flag can take.

A kind is a function from what was typed (or set from Python) to the value. It raises ValueError with
a description of what it expected. The limits here are far above real use, and docs/flags.md lists them.
"""

import json
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import Any

from .yamlfile import read_inline, shown

Kind = Callable[[Any], Any]

MAX_TEXT = 1000  # characters of a text, and bytes of a path: macOS opens none above 1,023
MAX_FILE_NAME = 255  # bytes
_MAX_TEMPLATE = 100_000  # characters
MAX_ITEMS = 5000  # of a list

CHAT_TEMPLATES = "tokenizer_default", "chatml", "alpaca"


# Numbers


class _Overflow(ValueError):
    """A number that does not fit in 64 bits."""


@dataclass(frozen=True)
class Limited:
    """A kind of number with a limit. Calling it does not apply the limit, or an old run beyond it could not be read.

    limits.beyond_limits() applies it, to new values only.
    """

    kind: Kind
    most: float
    least: float | None = None

    def __call__(self, value: Any) -> Any:
        try:
            return self.kind(value)
        except _Overflow:
            raise _Overflow(self.described) from None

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
                raise _Overflow("a whole number below 2^63")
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
            raise _Overflow("a number below 1e308")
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


def is_off(value: Any) -> bool:
    """Whether another trainer's config turns a feature off with this value."""
    try:
        return value in (None, "-1", [], {}) or not switch(value)
    except ValueError:
        return False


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
    return os.path.expanduser(text)


def choice(*names: Any) -> Kind:
    def convert(value: Any) -> Any:
        for name in names:
            if str(name) == str(value).lower().replace("-", "_"):
                return name
        raise ValueError("one of " + ", ".join(map(str, names)))

    return convert


def or_auto(kind: Kind) -> Kind:
    def convert(value: Any) -> Any:
        try:
            return "auto" if str(value).lower() == "auto" else kind(value)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return replace(kind, kind=convert) if isinstance(kind, Limited) else convert


switch_or_auto = or_auto(switch)


# Lists and mappings


def list_of(kind: Kind) -> Kind:
    def convert(value: Any) -> list[Any]:
        is_split = isinstance(value, list | tuple)
        items = value if is_split else re.findall(r"[^,\s\[\]]+", str(value))  # from a,b or from [a, b]
        if len(items) > MAX_ITEMS:
            raise ValueError(f"a list of at most {MAX_ITEMS:,} items")
        try:
            return [kind(item) for item in items]
        except ValueError as error:
            raise ValueError(f"a comma-separated list, each item {error}") from None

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


def layer_names(value: Any) -> list[str]:
    """As in peft: suffixes of layers' names, or one regular expression that whole names must match."""
    names = [string(value)] if isinstance(value, str) and is_regex(value) else name_set(value)
    for pattern in filter(is_regex, names):
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"names, or a regular expression ({error})") from None
    return names


def token_list(value: Any) -> list[str] | None:
    """Comma-separated, or a YAML list, in which a token may hold any character."""
    if isinstance(value, str) and re.fullmatch(r"""\[[^,"']+\]""", value):  # is [EOT] a token, or a list?
        raise ValueError(f"""'["{value}"]' for a token with brackets, or '["{value[1:-1]}"]' for one without""")
    tokens = read_inline(value) if str(value).startswith("[") else value
    tokens = tokens.split(",") if isinstance(tokens, str) else tokens
    is_list = isinstance(tokens, list | tuple)
    if not is_list or not all(token and isinstance(token, str) for token in tokens):
        raise ValueError("""a list of tokens, such as '["<|end|>", "[EOT]"]'""")
    return [string(token) for token in tokens] or None


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def jinja(value: Any) -> str:
    """A template's text. A file is read at once, so that the run does not depend on it."""
    text = long_string(value)
    if not _is_template(text):
        try:
            with open(path(text), encoding="utf-8-sig") as file:
                text = file.read(_MAX_TEMPLATE + 1)
        except (OSError, UnicodeError) as error:
            raise ValueError(f"a Jinja template, or a UTF-8 file with one ({error})") from None
    if len(text) > _MAX_TEMPLATE or not _is_template(text):
        raise ValueError(f"a Jinja template of at most {_MAX_TEMPLATE:,} characters")
    return text


def mapping(value: Any, keys: tuple[str, ...], expected: str) -> dict[str, str]:
    """A dict from some of these keys to texts. Empty values are dropped."""
    if not isinstance(value, dict):
        raise ValueError(expected)
    for key, item in value.items():
        if key not in keys or not isinstance(item, str | os.PathLike | None):
            raise ValueError(f"one text for each key, and only these keys (not {shown(key)}): {', '.join(keys)}")
    return {key: string(item) for key, item in value.items() if item}


def special_tokens(value: Any) -> dict[str, Any]:
    tokens = read_inline(value)
    more = None
    if isinstance(tokens, dict):
        tokens = dict(tokens)
        more = token_list(tokens.pop("additional_special_tokens", None) or [])
    keys = "bos_token", "eos_token", "pad_token", "unk_token", "additional_special_tokens"
    named: dict[str, Any] = mapping(tokens, keys, "a mapping, such as '{pad_token: <pad>}'")
    if more:
        named["additional_special_tokens"] = more
    return named


def datasets(value: Any) -> list[dict[str, Any]]:
    """As axolotl writes them. On the command line the YAML is inline, or is just a path."""
    value = read_inline(value) if str(value).startswith(("[", "{")) else value
    items = value if isinstance(value, list) else [value]
    return [_dataset({"path": item} if isinstance(item, str) else item) for item in items]


def _dataset(item: Any) -> dict[str, Any]:
    if not (isinstance(item, dict) and item.get("path")):
        raise ValueError("a list with a path in each entry, such as '[{path: chats.jsonl, split: \"train[:50%]\"}]'")
    entry: dict[str, Any] = {}
    for key, value in item.items():
        if key not in _DATASET_KEYS:
            raise ValueError(f"only these keys (not {shown(key)}): {', '.join(_DATASET_KEYS)}")
        if value in (None, ""):
            continue
        try:
            entry[key] = _DATASET_KEYS[key](value)
        except ValueError as error:
            raise ValueError(f"as {key} {error}") from None
    return entry


def _dataset_type(value: Any) -> str:
    if not re.fullmatch(r"chat_template|sharegpt|chat|alpaca(:\w+)?|completion", str(value)):
        raise ValueError(f"chat_template, alpaca or completion: {shown(value)} is not offered")
    return value


def _data_files(value: Any) -> str | list[str]:
    return list_of(string)(value) if isinstance(value, list) else string(value)


def _renaming(value: Any) -> dict[str, str]:
    any_keys = tuple(value) if isinstance(value, dict) else ()
    return mapping(value, any_keys, "a mapping, such as {role: from}")


_DATASET_KEYS: dict[str, Kind] = {
    "path": path,
    "type": _dataset_type,
    "split": string,
    "name": string,
    "revision": string,
    "ds_type": string,
    "data_files": _data_files,
    "field": string,
    "field_messages": string,
    "field_system": string,
    "field_tools": string,
    "field_thinking": string,
    "template_thinking_key": string,
    "message_field_role": string,
    "message_field_content": string,
    "message_field_training": string,
    "message_property_mappings": _renaming,
    "drop_system_message": switch,
    "ignore_fields": name_set,
}


def is_model_file(model: str) -> bool:
    return ".py:" in model


def model_name(value: Any) -> str:
    name = path(value)
    if not re.fullmatch(r"[\w-]+|.+\.py:\w+", name):
        raise ValueError("xl, a transformers type such as llama, or FILE.py:NAME; pretrained models go to --base_model")
    return name


def model_args(value: Any) -> dict[str, Any] | None:
    """Unlike our own options, these values have the types that YAML gives them."""
    arguments = read_inline(value, typed=True)
    if isinstance(arguments, dict) and all(str(name).isidentifier() for name in arguments):
        with suppress(TypeError, ValueError):
            return json.loads(json.dumps(arguments, allow_nan=False)) or None  # as an export will store them
    raise ValueError("a mapping of names to plain values, with a space after each colon: '{width: 64, bias: false}'")


def param_groups(value: Any) -> list[dict[str, Any]] | None:
    expected = """a list such as '[{match: "*norm*", wd: 0}, {match: "*embed*", lr_scale: 10}]', each glob in quotes"""
    entries = read_inline(value)
    if not isinstance(entries, list):
        entries = [entries]
    groups = []
    for entry in entries:
        if not (isinstance(entry, dict) and isinstance(entry.get("match"), str)):
            raise ValueError(expected)
        settings = {key: item for key, item in entry.items() if key != "match"}
        if unknown := settings.keys() - {"wd", "lr_scale"}:
            raise ValueError(f"only match, wd and lr_scale in each group, and not {min(map(shown, unknown))}")
        glob = string(entry["match"])
        try:
            groups.append({"match": glob} | {key: amount(item) for key, item in settings.items()})
        except ValueError as error:
            raise ValueError(f"as wd and lr_scale {error}") from None
    return groups or None

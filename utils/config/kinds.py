"""The kinds of value that a flag can take.

A kind is a function from what was typed (or set from Python) to the value. It raises ValueError with
a description of what it expected.
"""

import json
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

from .yamlfile import read_inline

Kind = Callable[[Any], Any]


def whole(least: int = 1) -> Kind:
    def convert(value: Any) -> int:
        try:
            n = Decimal(str(value))  # reads 1.8e9 and 1_000 exactly
            if least <= n < 2**63 and n == int(n):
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


def switch(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on", "1")


def switch_or_count(value: Any) -> bool | int:
    return int(str(value)) if str(value).isdigit() else switch(value)


def string(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a text")
    return str(value)


def path(value: Any) -> str:
    return os.path.expanduser(string(value))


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

    return convert


def list_of(kind: Kind) -> Kind:
    def convert(value: Any) -> list[Any]:
        items = value if isinstance(value, list | tuple) else re.findall(r"[^,\s\[\]]+", str(value))
        try:
            return [kind(item) for item in items]
        except ValueError as error:
            raise ValueError(f"a comma-separated list, each item {error}") from None

    return convert


def name_set(value: Any) -> list[str]:
    return sorted(set(list_of(string)(value)))


def mapping(value: Any, keys: tuple[str, ...], expected: str) -> dict[str, str]:
    """From these keys to texts."""
    if not isinstance(value, dict):
        raise ValueError(expected)
    for key, item in value.items():
        if key not in keys or not isinstance(item, str | os.PathLike | None):
            raise ValueError(f"one text for each key, and only these keys (not {key}): {', '.join(keys)}")
    return {key: str(item) for key, item in value.items() if item}


def special_tokens(value: Any) -> dict[str, str]:
    keys = "bos_token", "eos_token", "pad_token", "unk_token"
    return mapping(read_inline(value), keys, "a mapping, such as '{pad_token: <pad>}'")


def datasets(value: Any) -> list[dict[str, str]]:
    """As axolotl writes them. On the command line the YAML is inline, or is just a path."""
    keys = "path", "type", "split", "name", "revision", "data_files", "ds_type"
    fields = "field_messages", "message_field_role", "message_field_content"
    expected = "a list such as '[{path: chats.jsonl, split: \"train[:50%]\"}]'"
    value = read_inline(value) if str(value).startswith(("[", "{")) else value
    entries = []
    for item in value if isinstance(value, list) else [value]:
        entry = mapping({"path": item} if isinstance(item, str) else item, (*keys, *fields), expected)
        if "path" not in entry:
            raise ValueError(f"a path in each entry of {expected}")
        if entry.get("type", "chat_template") not in ("chat_template", "sharegpt", "chat"):
            raise ValueError(f"type chat_template: {entry['type']} is not offered, and plain text goes to --data")
        entries.append(entry | {"path": path(entry["path"])})
    return entries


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
    groups = []
    for entry in entries if isinstance(entries, list) else [entries]:
        if not (isinstance(entry, dict) and isinstance(entry.get("match"), str)):
            raise ValueError(expected)
        settings = {key: item for key, item in entry.items() if key != "match"}
        if unknown := settings.keys() - {"wd", "lr_scale"}:
            raise ValueError(f"only match, wd and lr_scale in each group, and not {min(unknown)}")
        try:
            groups.append({"match": entry["match"]} | {key: amount(item) for key, item in settings.items()})
        except ValueError as error:
            raise ValueError(f"as wd and lr_scale {error}") from None
    return groups or None

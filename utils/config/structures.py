"""The kinds of the options that hold lists and mappings in YAML, and of fine-tuning's. kinds.py explains kinds."""

import json
import math
import os
import re
from contextlib import suppress
from typing import Any

import webencodings

from .kinds import Kind, amount, is_regex, list_of, long_string, name_set, path, reworded, string, switch
from .weights import Weights
from .yamlfile import shown
from .yamlreader import WITH_FIELDS, read_inline

_MAX_TEMPLATE = 100_000  # characters
_MAX_SOURCES = 500  # of --mix
MAX_CELLS = 1000  # of --sweep


def _fields(given: Any, kinds: dict[str, Kind], expected: str, drops_empty: bool = True) -> dict[str, Any]:
    """A mapping with only the keys of `kinds`, and each value converted by its key's kind."""
    if not isinstance(given, dict):
        raise ValueError(expected)
    if unknown := [key for key in given if key not in kinds]:
        raise ValueError(f"only these keys (not {shown(unknown[0])}): {', '.join(kinds)}")
    kept = [key for key in given if not (drops_empty and given[key] in (None, ""))]
    return {key: reworded(kinds[key], given[key], f"as {key} ") for key in kept}


def arguments(value: Any) -> dict[str, Any] | None:
    """Unlike our own options, these values have the types that YAML gives them."""
    given = read_inline(value, typed=True)
    if isinstance(given, dict) and all(str(name).isidentifier() for name in given):
        with suppress(TypeError, ValueError, RecursionError):
            text = json.dumps(given, allow_nan=False)  # as an export will store them
            if read_inline(text, typed=True) is not None:  # and within the limits of a config, if set from Python
                return json.loads(text) or None
    raise ValueError("a mapping of names to plain values, with a space after each colon: '{width: 64, bias: false}'")


def param_groups(value: Any) -> list[dict[str, Any]] | None:
    expected = """a list such as '[{match: "*norm*", wd: 0}, {match: "*embed*", lr_scale: 10}]', each glob in quotes"""
    entries = read_inline(value)
    if not isinstance(entries, list):
        entries = [entries]
    if not all(isinstance(entry, dict) and isinstance(entry.get("match"), str) for entry in entries):
        raise ValueError(expected)
    kinds: dict[str, Kind] = {"match": string, "wd": amount, "lr_scale": amount}
    return [{"match": entry["match"]} | _fields(entry, kinds, expected, drops_empty=False) for entry in entries] or None


def grid(value: Any) -> dict[str, list[Any]]:
    """Axis -> its values, which each cell converts. {model_args: {width: [...]}} gives the axis model_args.width."""
    given = read_inline(value)
    axes: dict[str, Any] = {}
    for name, values in given.items() if isinstance(given, dict) else ():
        has_fields = isinstance(values, dict) and values
        axes |= {f"{name}.{field}": each for field, each in values.items()} if has_fields else {name: values}
    if not (axes and all(isinstance(values, list) and values for values in axes.values())):
        raise ValueError("options with lists of values, and a space after each colon: '{lr: [0.01, 0.02], seed: [1]}'")
    if any("." in name and name.partition(".")[0] not in WITH_FIELDS for name in axes):
        raise ValueError(f"fields only of {', '.join(WITH_FIELDS)}, and a list of whole values for any other option")
    if math.prod(len(values) for values in axes.values()) > MAX_CELLS:
        raise ValueError(f"at most {MAX_CELLS:,} combinations")
    return axes


def weights(value: Any) -> Weights:
    given = read_inline(value, typed=True)
    if not isinstance(given, dict) or not given or None in given.values():
        raise ValueError("each path once, with its weight after a colon and a space: '{books: 3, \"web/*.bin\": 1}'")
    if len(given) > _MAX_SOURCES:
        raise ValueError(f"at most {_MAX_SOURCES} sources; a folder or a glob makes one of many files")
    converted = {path(name): reworded(amount, given[name], f"as the weight of {shown(name)} ") for name in given}
    if len({os.path.abspath(source) for source in converted}) < len(given) or not any(converted.values()):
        raise ValueError("each path once, and a weight above 0")
    return converted


# Fine-tuning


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
    if not isinstance(tokens, list | tuple) or not all(token and isinstance(token, str) for token in tokens):
        raise ValueError("""a list of tokens, such as '["<|end|>", "[EOT]"]'""")
    return list_of(string)(tokens) or None


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def jinja(value: Any) -> str:
    """A template's text. A file is read at once, so that the run does not depend on it."""
    text = long_string(value)
    if not _is_template(text):
        try:
            with open(path(text), "rb") as file:  # a character takes four bytes at most
                text, _ = webencodings.decode(file.read(4 * (_MAX_TEMPLATE + 2)), "utf-8", "strict")
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"a Jinja template, or a UTF-8 file with one ({error})") from None
    if len(text) > _MAX_TEMPLATE or not _is_template(text):
        raise ValueError(f"a Jinja template of at most {_MAX_TEMPLATE:,} characters")
    return text


def special_tokens(value: Any) -> dict[str, Any]:
    kinds: dict[str, Kind] = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), string)
    kinds["additional_special_tokens"] = token_list
    tokens = _fields(read_inline(value), kinds, "a mapping, such as '{pad_token: <pad>}'")
    if more := tokens.pop("additional_special_tokens", None):
        tokens["additional_special_tokens"] = more  # last, wherever it was written
    return tokens


def datasets(value: Any) -> list[dict[str, Any]]:
    """As axolotl writes them. On the command line the YAML is inline, or is just a path."""
    value = read_inline(value) if str(value).startswith(("[", "{")) else value
    return list_of(_dataset)(value if isinstance(value, list) else [value])


def _dataset(item: Any) -> dict[str, Any]:
    entry = {"path": item} if isinstance(item, str) else item
    expected = "with a path, such as '[{path: chats.jsonl, split: \"train[:50%]\"}]'"
    if not (isinstance(entry, dict) and entry.get("path")):
        raise ValueError(expected)
    return _fields(entry, _DATASET_KEYS, expected)


def _dataset_type(value: Any) -> str:
    if not re.fullmatch(r"chat_template|sharegpt|chat|alpaca(:\w+)?|completion", str(value)):
        raise ValueError(f"chat_template, alpaca or completion: {shown(value)} is not offered")
    return value


def _data_files(value: Any) -> str | list[str]:
    return list_of(string)(value) if isinstance(value, list) else string(value)


def _renaming(value: Any) -> dict[str, str]:
    any_keys = value if isinstance(value, dict) else ()
    return _fields(value, dict.fromkeys(any_keys, string), "a mapping, such as {role: from}")


_DATASET_KEYS: dict[str, Kind] = {
    "path": path,
    "type": _dataset_type,
    "data_files": _data_files,
    **dict.fromkeys(("split", "name", "revision", "ds_type"), string),
    **dict.fromkeys(("field", "field_messages", "field_system", "field_tools", "field_thinking"), string),
    **dict.fromkeys(("message_field_role", "message_field_content", "message_field_training"), string),
    "template_thinking_key": string,
    "message_property_mappings": _renaming,
    "drop_system_message": switch,
    "ignore_fields": name_set,
}

"""The kinds, conflicts and cautions of the options that only fine-tuning has."""

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from .kinds import MAX_ITEMS, Kind, is_regex, list_of, long_string, name_set, path, string, switch
from .yamlfile import read_inline, shown

_MAX_TEMPLATE = 100_000  # characters
# fmt: off
# The keys in --datasets that --reader_version=1 understands.
_READER_1_KEYS = (
    "path", "type", "split", "name", "revision", "data_files", "ds_type",
    "field_messages", "message_field_role", "message_field_content",
)
# fmt: on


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
    return list_of(string)(tokens) or None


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
    if len(items) > MAX_ITEMS:
        raise ValueError(f"at most {MAX_ITEMS:,} data sets")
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


def _needing_reader_2(o: Namespace) -> list[str]:
    flags = [f"--{name}" for name in ("train_on_inputs", "eot_tokens", "parse_special_tokens") if getattr(o, name)]
    keys = {key for entry in o.datasets or () for key in entry}
    return flags + sorted(keys.difference(_READER_1_KEYS))


def conflicts(o: Namespace) -> list[tuple[Any, str]]:
    """(whether the rule is broken, what to say then)"""
    quantised = o.load_in_8bit or o.load_in_4bit
    too_new = _needing_reader_2(o) if o.reader_version == 1 else []
    return [
        (o.relora_steps and not o.adapter, "ReLoRA (--relora_steps) restarts an adapter: add --adapter=lora"),
        (o.relora_steps and o.scheduler == "one_cycle", "ReLoRA does not go with one_cycle: use --scheduler=cosine"),
        (o.relora_steps and o.ema, "--ema cannot average adapters across ReLoRA's restarts: give one of them"),
        (o.load_in_8bit and o.load_in_4bit, "--load_in_8bit and --load_in_4bit exclude each other: give one of them"),
        (o.adapter == "qlora" and o.load_in_8bit, "qlora is 4-bit: replace --load_in_8bit with --load_in_4bit"),
        (o.adapter == "qlora" and not (o.load_in_4bit or o.merge_lora), "qlora needs a 4-bit base: add --load_in_4bit"),
        (quantised and not o.adapter, "a quantised base cannot learn: add --adapter=lora, or load it whole"),
        (
            o.merge_lora and quantised,
            "--merge_lora cannot merge into a quantised load: add --no_load_in_8bit --no_load_in_4bit, or use --export",
        ),
        (o.merge_lora and not o.adapter, "--merge_lora needs a run with an adapter: name it with --init_from"),
        (o.datasets and o.eval_tgt_len != o.tgt_len, "chats are scored whole: leave out --eval_tgt_len"),
        (
            o.chat_template and o.chat_template_jinja,
            "--chat_template and --chat_template_jinja both give the template: give one of them",
        ),
        (too_new, f"--reader_version=1 cannot follow {', '.join(too_new)}: start a new run with --reader_version=2"),
    ]


def cautions(o: Namespace) -> Iterator[str]:
    if o.model_revision and os.path.isdir(o.base_model):
        yield "--model_revision has no effect on a folder"
    if o.compile:
        yield "--compile has no effect on a pretrained model"
    if not o.datasets and (o.sample_packing or o.pad_to_sequence_len or o.val_set_size is not None):
        yield (
            "--data is read as plain text, so packing, padding and --val_set_size have no effect; "
            "if it holds chats, add --dataset=chat"
        )
    if not o.datasets and (o.train_on_inputs or o.eot_tokens):
        yield "--data is read as plain text, so --train_on_inputs and --eot_tokens have no effect"
    if o.shuffle and o.datasets and not o.mix:
        yield "--shuffle has no effect on chats, which are always shuffled"

    if o.adapter and "lamb" in o.optim:
        yield "LAMB barely moves a matrix that starts at zero; try --optim=adamw"
    if o.relora_steps and o.relora_warmup_steps + o.relora_anneal_steps > o.relora_steps:
        yield "ReLoRA's warm-up and annealing outlast --relora_steps, so the rate never returns to its schedule"
    if o.datasets and o.max_tokens:
        yield "with chats, --max_tokens counts --tgt_len tokens for each row, full or not"

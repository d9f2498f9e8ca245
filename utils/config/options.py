"""Sets of options: their defaults, and how they are converted, merged and recorded."""

import argparse
import glob
import os
from typing import Any

from ..errors import Refusal
from . import kinds, weights
from .code import CODE, is_code
from .flags import ALTERNATIVES, FEATURES, FLAGS, ONE_LAUNCH
from .yamlfile import shown

Options = dict[str, Any]
_MAX_LISTED = 10  # problems in one message
OF_PARENT = "load_state_fn", "branch_from", "at_step"  # they hold until a run has a state of its own


class Args(argparse.Namespace):
    """The options that were given are its attributes, so vars() lists them. Any other reads as its default."""

    __slots__ = ("inherited", "adopted", "from_config")

    def __init__(self, **given: Any) -> None:
        super().__init__(**given)
        self.inherited: Options = {}  # what setup() has taken from a checkpoint. It holds for a script's later calls.
        self.adopted: Options = {}  # what a preset or a run's record has given, and not the user
        self.from_config: set[str] = set()  # the names that --config has set, and no flag

    def __getattr__(self, name: str) -> Any:
        if name not in FLAGS:
            raise AttributeError(name)
        return self.inherited.get(name, FLAGS[name].default)


def data_paths(o: argparse.Namespace) -> list[tuple[str, str]]:
    """Each, after the flag that names it."""
    paths = [("--data", o.data), ("--valid_data", o.valid_data)]
    paths += [("--mix", path) for path in o.mix or ()]
    paths += [("--datasets", entry["path"]) for entry in o.datasets or ()]
    return [(flag, path) for flag, path in paths if path and not is_code(path)]


def defaults() -> Options:
    return {name: flag.default for name, flag in FLAGS.items()}


def only_uses_model(o: argparse.Namespace) -> bool:
    return bool(o.eval or o.export or o.generate is not None or o.merge_lora)


def convert(values: Options, problems: list[str]) -> Options:
    """Each option converted by its flag's kind. A bad one is left out, and described in `problems`."""
    converted = {}
    for name, value in values.items():
        flag = FLAGS[name]
        is_text = flag.kind in (kinds.string, kinds.long_string)
        says_none = not is_text and isinstance(value, str) and value in ("none", "None")
        is_unset = flag.default is None and (value is None or says_none)
        try:
            converted[name] = None if is_unset else flag.kind(value)
        except ValueError as expected:
            problems.append(f"--{name}={shown(value)}: expected {expected}")
    return converted


def merge(*sources: Options) -> Options:
    """Later sources win."""
    merged: Options = {}
    for source in sources:
        for names in ALTERNATIVES:
            if any(_is_set(source.get(name)) for name in names):
                merged |= {name: FLAGS[name].default for name in names}
        for name, prefix in FEATURES.items():
            if name in source and source[name] is None:
                merged |= {other: FLAGS[other].default for other in merged if other.startswith(prefix)}
        merged |= source
    return merged


def _is_set(value: Any) -> bool:
    return value not in (None, "") and value is not False  # 0 equals False, but is a value


def recorded(args: argparse.Namespace) -> Options:
    """The options that describe a run, as config.yaml and checkpoints keep them: with absolute paths."""
    values = {name: getattr(args, name, flag.default) for name, flag in FLAGS.items() if name not in ONE_LAUNCH}
    history = values.pop("earlier_options")  # it may be long, and resolve_options() has converted it
    values = convert(values, problems=[]) | {"earlier_options": history}
    for name, value in values.items():
        is_path = name == "data" or FLAGS[name].kind is kinds.path
        if name in CODE and is_code(value):
            is_path = ".py:" in value
        if value and is_path:
            values[name] = _unless_on_the_hub(value) if name in ("tokenizer", "base_model") else os.path.abspath(value)
    if values.get("mix"):
        values["mix"] = absolute(values["mix"])
    for entry in values.get("datasets") or ():
        entry["path"] = _unless_on_the_hub(entry["path"])
    return values


def absolute(mix: weights.Weights) -> weights.Weights:
    return {os.path.abspath(source): weight for source, weight in mix.items()}


def _unless_on_the_hub(name: str) -> str:
    """The absolute path, unless this is a hub name or a built-in tokenizer's."""
    is_local = name not in ("byte", "word", "bpe") and (os.path.exists(name) or glob.glob(name))
    return os.path.abspath(name) if is_local else name


def refuse(problems: list[str]) -> None:
    listed = [shown(problem, 800) for problem in problems[:_MAX_LISTED]]
    if len(problems) > _MAX_LISTED:
        listed.append(f"and {len(problems) - _MAX_LISTED} more")
    if len(problems) == 1:
        raise Refusal(listed[0])
    if problems:
        bullets = "".join(f"\n  - {problem}" for problem in listed)
        raise Refusal(f"{len(problems)} problems with the options:{bullets}")

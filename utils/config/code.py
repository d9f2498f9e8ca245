"""The options that may name a user's code. It is run only if this launch names it, and never because a run does."""

import os
import re
import shlex
from collections.abc import Iterable
from typing import Any

from .kinds import Kind, path, reworded

CODE = "model", "optim", "scheduler", "data"


def is_code(value: Any) -> bool:
    """FILE.py:NAME, module:NAME or, from Python, the object itself. A data file may have a colon in its name too."""
    has_the_form = isinstance(value, str) and re.fullmatch(r"(.+\.py|\w[\w.]*):[^\W\d]\w*", value)
    return callable(value) or bool(has_the_form and not os.path.exists(value))


def or_code(kind: Kind) -> Kind:
    """An object is recorded as module:NAME."""

    def convert(value: Any) -> Any:
        if callable(value):
            named = value if hasattr(value, "__name__") else type(value)
            return f"{named.__module__}:{named.__name__.strip('<>')}"
        if is_code(value):
            return path(value)
        return reworded(kind, value, after=", or your own as FILE.py:NAME or module:NAME")

    return convert


def objects_in(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in CODE if callable(options.get(name))}


def flags_for_code(options: dict[str, Any], names: Iterable[str] = CODE) -> list[str]:
    return [f"--{name}={options[name]}" for name in names if is_code(options.get(name))]


def give_again(flags: list[str], source: object) -> str:
    return f"{source} needs Python code, which is run only if you name it. If you trust it, add {shlex.join(flags)}"

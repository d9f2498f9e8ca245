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
            has_name = getattr(value, "__name__", "").isidentifier()  # unlike a lambda or a partial
            return f"{value.__module__}:{value.__name__}" if has_name else "__main__:unnamed"
        if is_code(value):
            return path(value)
        return reworded(kind, value, after=", or your own as FILE.py:NAME or module:NAME")

    return convert


def is_same_code(was: Any, now: Any) -> bool:
    """Code may move, but keeps its NAME. That of a script or a notebook may become a file under any name."""
    if not (is_code(was) and is_code(now)):
        return False
    return was.startswith("__main__:") or was.rpartition(":")[2] == now.rpartition(":")[2]


def objects_in(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in CODE if callable(options.get(name))}


def flags_for_code(options: dict[str, Any], names: Iterable[str] = CODE) -> list[str]:
    return [f"--{name}={options[name]}" for name in names if is_code(options.get(name))]


def give_again(flags: list[str], source: object) -> str:
    return f"{source} needs Python code, which is run only if you name it. If you trust it, add {shlex.join(flags)}"

"""The one loader of a user's model, optimizer, schedule or task: FILE.py:NAME, module:NAME, or an object."""

import importlib.util
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .errors import Refusal, located
from .imports import ROOT, SOURCE, forget_named_files, loading, package_of, read_source
from .randomness import keyed


def find(o: Namespace, flag: str) -> Callable[..., Any]:
    """What this option names. It is looked up once, so that a later edit of its file does not reach the run."""
    if flag in o.objects:
        return o.objects[flag]
    place, _, name = getattr(o, flag).rpartition(":")
    if place == "__main__":
        raise Refusal(
            f"--{flag} was an object in a script or a notebook. Go on from there, or name it as FILE.py:NAME."
        )
    try:
        loading.append(place)
        # What a file draws or seeds while it is imported is the same in every launch, and affects nothing else.
        with keyed(torch.device("cpu"), "import") if o.init_by_name else nullcontext():
            module = _import(place)
    except Exception as error:
        remedy = _remedy(place, "Mend it, or check the path" if place.endswith(".py") else "Install it, or mend it")
        raise Refusal(f"--{flag}: {place} cannot be imported: {located(error)}. {remedy}.") from error
    finally:
        loading.pop()
    if not callable(getattr(module, name, None)):
        makers = {key: getattr(value, "__module__", None) or "" for key, value in vars(module).items()}
        defined = ", ".join(key for key, maker in makers.items() if maker.startswith(module.__name__))
        raise Refusal(f"--{flag}: {place} has no class or function {name}. It has: {defined or 'none'}.")
    return o.objects.setdefault(flag, getattr(module, name))


def call(o: Namespace, flag: str, remedy: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call what the option names. If that fails, the refusal shows the call, the error and the remedy."""
    function = find(o, flag)
    try:
        return function(*args, **kwargs)
    except Exception as error:
        place, _, name = getattr(o, flag).rpartition(":")
        given = [_brief(value) for value in args] + [f"{key}={_brief(value)}" for key, value in kwargs.items()]
        problem = f"--{flag}: {name}({', '.join(given)}) fails: {located(error)}"
        raise Refusal(f"{problem}. {_remedy(place, remedy)}.") from error


def _brief(value: Any) -> str:
    return repr(value) if isinstance(value, int | float | str | None) else "..."


def _remedy(place: str, otherwise: str) -> str:
    """In a checkout, our own `utils` and `train` hide a user's modules of those names."""
    file = Path(place).resolve()
    for name in ("utils", "globals", "train") if file.is_file() else ():
        is_hidden = name in sys.modules and file.parent != ROOT and any(file.parent.glob(f"{name}*"))
        if is_hidden and re.search(rf"^\s*(from|import) {name}\b".encode(), file.read_bytes(), re.MULTILINE):
            return f"`{name}` is samebits' own here: import yours with a dot, as in `from .{name} import ...`"
    return otherwise


def _import(place: str) -> ModuleType:
    """A file is run anew if it was edited. It may import its neighbours, with or without a leading dot."""
    file = Path(place).absolute()
    for folder in (file.parent, Path.cwd()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    if not place.endswith(".py"):
        return importlib.import_module(place)

    source, package = read_source(file.resolve()), package_of(place)
    if package in sys.modules and vars(sys.modules[package]).get(SOURCE) == source:
        return sys.modules[package]
    forget_named_files(keep=lambda other: other != package)
    spec = importlib.util.spec_from_file_location(package, file, submodule_search_locations=[str(file.parent)])
    assert spec
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    vars(module)[SOURCE] = source
    try:
        exec(compile(source, file, "exec"), vars(module))  # a .pyc would hide a second edit within one second
    except BaseException:
        del sys.modules[package]
        raise
    return module

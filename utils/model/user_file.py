"""--model=FILE.py:NAME: run the file, and make its model."""

import importlib.util
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ..errors import Refusal, located
from ..imports import ROOT, SOURCE


def from_file(o: Namespace) -> nn.Module:
    """NAME(vocab_size=V, **model_args)."""
    file, _, name = o.model.rpartition(":")
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        raise Refusal(f"--model: {file} cannot be read: {error.strerror}. Check the path.") from None
    arguments = o.model_args or {}
    if "vocab_size" in arguments:
        raise Refusal("--model_args: vocab_size comes from the tokenizer. Leave it out.")

    try:
        module = _run(Path(file).absolute(), source)
    except Exception as error:
        raise Refusal(f"--model: {file} cannot be imported: {located(error)}. {_remedy(file, 'Mend it')}.") from error
    if not callable(make := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise Refusal(f"--model: {file} has no class or function {name}. It has: {', '.join(defined) or 'none'}.")
    # --init_from passes on an earlier run's arguments, so `null` removes one that the code no longer takes.
    not_taken = _not_taken(make, arguments)
    arguments = {key: value for key, value in arguments.items() if value is not None or key not in not_taken}
    try:
        net = make(vocab_size=o.vocab_size, **arguments)
    except Exception as error:
        call = ", ".join(f"{key}={value!r}" for key, value in {"vocab_size": o.vocab_size, **arguments}.items())
        remedy = _remedy(file, "Check it and --model_args, where `{name: null}` takes back an inherited argument")
        raise Refusal(f"--model: {name}({call}) fails: {located(error)}. {remedy}.") from error
    if not isinstance(net, nn.Module):
        raise Refusal(f"--model: {name}() returns a {type(net).__name__}. Return a torch.nn.Module.")
    return net


def _not_taken(make: Callable[..., Any], arguments: dict[str, Any]) -> list[str]:
    parameters = inspect.signature(make).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return []
    return [key for key in arguments if key not in parameters]


def _remedy(file: str, otherwise: str) -> str:
    """In a checkout, our own `utils` and `train` hide a user's modules of those names."""
    folder = Path(file).resolve().parent
    for name in ("utils", "globals", "train"):
        is_hidden = name in sys.modules and folder != ROOT and any(folder.glob(f"{name}*"))
        if is_hidden and re.search(rf"^\s*(from|import) {name}\b".encode(), Path(file).read_bytes(), re.MULTILINE):
            return f"`{name}` is samebits' own here: import yours with a dot, as in `from .{name} import ...`"
    return otherwise


def _run(file: Path, source: bytes) -> ModuleType:
    """Import the file, anew if it was edited. It may import its neighbours, with or without a leading dot."""
    name = "_samebits_model"
    if (last := sys.modules.get(name)) and (last.__file__, vars(last).get(SOURCE)) == (str(file), source):
        return last
    for earlier in [key for key in sys.modules if key.partition(".")[0] == name]:
        del sys.modules[earlier]
    for folder in (file.parent, Path.cwd()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=[str(file.parent)])
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)[SOURCE] = source
    try:
        exec(compile(source, file, "exec"), vars(module))  # a .pyc would hide a second edit within one second
    except BaseException:
        del sys.modules[name]
        raise
    return module

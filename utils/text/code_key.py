"""The code that turns files into tokens, as a part of the cache's keys: after an edit, the text is read anew."""

import hashlib
import inspect
import sys
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from ..imports import ROOT, source_file

# Parts of samebits that decide no token. What a reader imports from them leads no further.
_PARTS = "train.py", "utils/text/batches.py", "utils/config/", "utils/model/", "utils/optim/", "utils/run/"
_UNRELATED = tuple(f"{ROOT}/{part}" for part in _PARTS)


def code_key(package: str | None, *names: str) -> str:
    """A hash of these modules' files, and of all code but the libraries' that they import or were patched with."""
    parts: set[bytes] = set()
    seen: set[int] = set()

    def add_file(name: Any) -> bool:
        path = source_file(name) if isinstance(name, str) else None
        if not (path and path.is_file()) or str(path).startswith(_UNRELATED):
            return False
        parts.add(hashlib.sha256(path.read_bytes()).digest())
        return True

    def add(thing: Any) -> None:
        if id(thing) in seen:
            return
        seen.add(id(thing))
        members: list[Any] = []
        if isinstance(thing, ModuleType) and add_file(vars(thing).get("__file__")):
            members = list(vars(thing).values())
        elif isinstance(thing, FunctionType):
            members = [sys.modules.get(thing.__module__)]
            if source_file(thing.__code__.co_filename) == ROOT / "train.py":  # a patch, made there
                parts.add(hashlib.sha256((ROOT / "train.py").read_bytes()).digest())
            elif "__file__" not in thing.__globals__:  # typed in
                parts.add(_bytecode(thing))
        elif inspect.isclass(thing):
            members = [sys.modules.get(thing.__module__), *vars(thing).values()]
        for member in members:
            add(member)

    for name in names:
        add(import_module(f".{name}", package))
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def _bytecode(function: FunctionType) -> bytes:
    code = function.__code__
    constants = [value for value in code.co_consts if isinstance(value, str | bytes | int | float)]
    return code.co_code + ascii((code.co_names, constants)).encode()

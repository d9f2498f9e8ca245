"""A hash of the code that turns files into tokens. The cache's keys include it, so an edit tokenizes anew."""

import hashlib
import inspect
import sys
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ..imports import ROOT, source_file

# Parts of samebits that no token depends on. Neither they nor their imports are hashed.
_UNRELATED = "train.py", "utils/text/batches.py", "utils/config/", "utils/model/", "utils/optim/", "utils/run/"
_UNRELATED_PATHS = tuple(f"{ROOT}/{part}" for part in _UNRELATED)


def code_key(package: str | None, *names: str) -> str:
    """A hash of these modules, of the code that they import, and of any patches to them. Libraries are left out."""
    parts: set[bytes] = set()
    seen: set[int] = set()

    def add_file(path: Path) -> None:
        parts.add(hashlib.sha256(path.read_bytes()).digest())

    def add(thing: Any) -> None:
        if id(thing) in seen:
            return
        seen.add(id(thing))
        members: list[Any] = []
        if isinstance(thing, ModuleType) and (path := _file_to_hash(thing)):
            add_file(path)
            members = list(vars(thing).values())
        elif isinstance(thing, FunctionType):
            members = [sys.modules.get(thing.__module__)]
            if source_file(thing.__code__.co_filename) == ROOT / "train.py":  # it patches one of the modules
                add_file(ROOT / "train.py")
            elif "__file__" not in thing.__globals__:  # a patch without a file, as from a notebook
                parts.add(_bytecode(thing))
        elif inspect.isclass(thing):
            members = [sys.modules.get(thing.__module__), *vars(thing).values()]
        for member in members:
            add(member)

    for name in names:
        add(import_module(f".{name}", package))
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()


def _file_to_hash(module: ModuleType) -> Path | None:
    name = vars(module).get("__file__")
    path = source_file(name) if isinstance(name, str) else None
    if path and path.is_file() and not str(path).startswith(_UNRELATED_PATHS):
        return path
    return None


def _bytecode(function: FunctionType) -> bytes:
    code = function.__code__
    constants = [value for value in code.co_consts if isinstance(value, str | bytes | int | float)]
    return code.co_code + ascii((code.co_names, constants)).encode()

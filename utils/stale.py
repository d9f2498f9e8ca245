"""Whether a module that Python ran without samebits looking on differs from its file. Only evidence counts."""

import ast
import inspect
import marshal
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from .errors import Refusal


def check(module: ModuleType, source: bytes, is_written_meanwhile: bool) -> None:
    """`is_written_meanwhile`: the file is known to be younger than this process."""
    if _is_stale(vars(module), source, is_written_meanwhile):
        raise Refusal(
            f"{module.__file__} is not the code that was imported: it was edited before samebits could read it, so a "
            "run cannot record its code. Start Python again, or importlib.reload() the module. If it is a .pyc that "
            "is out of date, save the file again first."
        )


def _is_stale(names: dict[str, Any], source: bytes, is_written_meanwhile: bool) -> bool:
    loader = names.get("__loader__")  # a script that a notebook runs has none
    if loader is not None and type(loader) is not SourceFileLoader:
        return False  # it may rewrite the code, as pytest's does
    try:
        compiled = compile(source, names["__file__"], "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return True
    running = _running(names)
    if loader and (whole := running or _cached(names, is_written_meanwhile)):
        return whole != compiled
    has_other_names = is_written_meanwhile and not running and _has_other_names(names, ast.parse(source))
    return has_other_names or _has_other_functions(names, compiled)


def _running(names: dict[str, Any]) -> CodeType | None:
    """The module's code, if it has yet to end, as a script has."""
    frame = inspect.currentframe()
    while frame:
        code = frame.f_code
        if frame.f_globals is names and code.co_name == "<module>" and code.co_filename == names["__file__"]:
            return code
        frame = frame.f_back
    return None


def _cached(names: dict[str, Any], is_written_meanwhile: bool) -> CodeType | None:
    """The code in the module's .pyc, if the import has either read or written that."""
    with suppress(OSError, EOFError, ValueError):
        path, stat = Path(names.get("__cached__") or ""), os.stat(names["__file__"])
        content = path.read_bytes()
        stamp = b"".join((int(number) % 2**32).to_bytes(4, "little") for number in (stat.st_mtime, stat.st_size))
        is_writable = not sys.dont_write_bytecode and os.access(path.parent, os.W_OK)
        if content.startswith(MAGIC_NUMBER) and (content[8:16] == stamp or (is_written_meanwhile and is_writable)):
            return marshal.loads(content[16:])
    return None


def _has_other_functions(names: dict[str, Any], compiled: CodeType) -> bool:
    """Of those that the file still defines: a reload leaves the others in the module."""
    defined = list(_nested(compiled))
    qualnames = {code.co_qualname for code in defined if "<" not in code.co_qualname}
    live = [function.__code__ for function in _functions(names.values(), names["__name__"])]
    own = [code for code in live if code.co_filename == names["__file__"] and code.co_qualname in qualnames]
    return any(code not in defined for code in own)


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (constant, *_nested(constant))


def _functions(values: Iterable[Any], module: str, in_class: bool = False) -> Iterator[FunctionType]:
    for value in values:
        if issubclass(type(value), type):
            if value.__module__ == module and not in_class:
                yield from _functions(vars(value).values(), module, in_class=True)
        elif type(value) in (FunctionType, staticmethod, classmethod):
            function = inspect.unwrap(value)
            if type(function) is FunctionType:
                yield function


def _has_other_names(names: dict[str, Any], tree: ast.Module) -> bool:
    """Whether a name that only one line binds is missing, or is not the number or the text that the line gives it."""
    uses = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    bindings = Counter(node.id for node in uses if not isinstance(node.ctx, ast.Load))
    for line in tree.body:
        match line:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name) if not bindings[name] and name not in names:
                return True
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with suppress(ValueError, TypeError):  # it is no literal
                    given = ast.literal_eval(value)
                    is_constant = isinstance(given, int | float | str | bytes) and bindings[name] == 1
                    if is_constant and repr(names.get(name)) != repr(given):
                        return True
    return False

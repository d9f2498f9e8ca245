"""Whether a module runs a given source, as far as its code can show. A constant's value shows nothing."""

import inspect
import os
from collections.abc import Iterable, Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FunctionType, ModuleType
from typing import Any


def runs(module: ModuleType, source: bytes) -> bool:
    names = vars(module)
    loader = names.get("__loader__")  # a script that a notebook runs has none
    if loader and getattr(type(loader), "source_to_code", None) is not SourceFileLoader.source_to_code:
        return True  # it may rewrite the code, as pytest's does
    try:
        compiled = _without_places(compile(source, names["__file__"], "exec", dont_inherit=True))
    except (SyntaxError, ValueError):
        return False
    if running := _running(names):
        return _without_places(running) == compiled

    defined = list(_nested(compiled))
    qualnames = {code.co_qualname for code in defined if "<" not in code.co_qualname}  # a reload leaves older ones
    live = [function.__code__ for function in _functions(names.values(), names["__name__"])]
    return all(_without_places(code) in defined for code in live if code.co_qualname in qualnames)


def _without_places(code: CodeType) -> CodeType:
    """IPython's %autoreload replaces only the functions that have changed, so the others keep their line numbers."""
    constants = tuple(_without_places(each) if isinstance(each, CodeType) else each for each in code.co_consts)
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=constants)


def _running(names: dict[str, Any]) -> CodeType | None:
    """The module's code, if it has yet to end, as a script has."""
    frame = inspect.currentframe()
    while frame:
        code = frame.f_code
        is_of_file = os.path.abspath(code.co_filename) == os.path.abspath(names["__file__"])  # not a notebook's cell
        if frame.f_globals is names and code.co_name == "<module>" and is_of_file:
            return code
        frame = frame.f_back
    return None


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
            if type(function) is FunctionType and function.__module__ == module:
                yield function

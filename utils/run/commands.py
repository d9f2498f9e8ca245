"""Which command the options ask for, instead of training. Each is in commands/, and is imported when it is chosen."""

import functools
import inspect
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .. import g
from ..errors import Refusal
from . import evaluation, folder, start

_BY_FLAG = {
    "prepare": "prepare",
    "eval": "score",
    "generate": "generate",
    "export": "export",
    "merge_lora": "export",
    "verify_resume": "verify_resume",
    "compare": "compare",
    "plot": "plot",
}
# Each function that this module offers from commands/ -> its file there.
_FILES = {
    "prepare": "prepare",
    "score": "score",
    "write_token_losses": "score",
    "generate": "generate",
    "export": "export",
    "load_model": "loading",
    "do_without_checkpoint": "loading",
    "verify_resume": "verify",
    "compare": "compare",
    "plot": "plot",
}


def __getattr__(name: str) -> Any:
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"..commands.{_FILES[name]}", __package__), name)


def chosen(args: Namespace, makers: start.Makers = start.UNEDITED) -> Callable[[], int | None] | None:
    flag = next((flag for flag in _BY_FLAG if getattr(args, flag) not in (None, False)), None)
    if flag is None:
        return None
    if flag not in ("prepare", "eval") and g.workers.size > 1:
        raise Refusal(f"--{flag} runs in one process. Start it with python, not torchrun.")
    start.resolve_options()  # refuses two commands at once, among the rest
    command = getattr(sys.modules[__name__], _BY_FLAG[flag])
    return functools.partial(command, makers) if "makers" in inspect.signature(command).parameters else command


def final_evaluation() -> None:
    """For a script that ends its run through g.summary, and then calls conclude()."""
    evaluation.run_final(g.summary)


def conclude() -> None:
    summary, g.summary = getattr(g, "summary", {}), {}
    if "status" in summary:
        folder.conclude(summary)

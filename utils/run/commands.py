"""Which command the options ask for, instead of training. Each is in commands/, and is imported when it is chosen."""

import functools
import sys
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from inspect import signature
from typing import Any, NamedTuple

from .. import g
from ..config.flags import REVISITS
from ..errors import Refusal
from . import evaluation, folder, start


class Loop(NamedTuple):
    """train.py's own functions. Commands that compute steps again are handed them, so that edits there hold."""

    setup: Callable[[], None]
    main_loop: Callable[..., list[float]]
    train: Callable[[], None]


_BY_FLAG = {
    "branch_from": "branch",
    "replay": "replay",
    "inspect": "inspect",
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
    "branch": "branch",
    "replay": "replay",
    "inspect": "inspection",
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


def chosen(
    args: Namespace, makers: start.Makers = start.UNEDITED, loop: Loop | None = None
) -> Callable[[], int | None] | None:
    flag = next((flag for flag in _BY_FLAG if getattr(args, flag, None) not in (None, False)), None)
    if flag is None:
        return None
    if flag not in ("prepare", "eval", *REVISITS) and g.workers.size > 1:
        raise Refusal(f"--{flag} runs in one process. Start it with python, not torchrun.")
    command = getattr(sys.modules[__name__], _BY_FLAG[flag])
    if flag in REVISITS:  # these check their options themselves, against the run's
        return functools.partial(command, loop)
    start.resolve_options()  # refuses two commands at once, among the rest
    return functools.partial(command, makers) if "makers" in signature(command).parameters else command


def final_evaluation() -> None:
    """For a script that ends its run through g.summary, and then calls conclude()."""
    evaluation.run_final(g.summary)


def conclude() -> None:
    summary, g.summary = getattr(g, "summary", {}), {}
    if "status" in summary:
        folder.conclude(summary)

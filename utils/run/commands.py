"""Chooses the command that the options ask for instead of training, and imports it from commands/."""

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
    """train.py's functions. Commands that recompute steps call these, so a user's edits apply to them too."""

    setup: Callable[[], None]
    main_loop: Callable[..., list[float]]
    train: Callable[[], None]


# flag -> the file in commands/, and the function in it
_COMMANDS = {
    "branch_from": ("branch", "branch"),
    "replay": ("replay", "replay"),
    "inspect": ("inspection", "inspect"),
    "prepare": ("prepare", "prepare"),
    "eval": ("score", "score"),
    "generate": ("generate", "generate"),
    "export": ("export", "export"),
    "merge_lora": ("export", "export"),
    "verify_resume": ("verify", "verify_resume"),
    "compare": ("compare", "compare"),
    "plot": ("plot", "plot"),
}


def __getattr__(name: str) -> Any:
    """The commands can be imported from here, and so can three helpers that the first release had here."""
    helpers = ("score", "write_token_losses"), ("loading", "load_model"), ("loading", "do_without_checkpoint")
    for file, function in (*_COMMANDS.values(), *helpers):
        if function == name:
            return getattr(import_module(f"..commands.{file}", __package__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def chosen(
    args: Namespace, makers: start.Makers = start.UNEDITED, loop: Loop | None = None
) -> Callable[[], int | None] | None:
    """The command, ready to call, or None if the options ask for training."""
    flags = [flag for flag in _COMMANDS if getattr(args, flag, None) not in (None, False)]
    if not flags:
        return None
    flag = flags[0]
    if flag not in ("prepare", "eval", *REVISITS) and g.workers.size > 1:
        raise Refusal(f"--{flag} runs in one process. Start it with python, not torchrun.")

    _, function = _COMMANDS[flag]
    command = getattr(sys.modules[__name__], function)  # a script may have replaced it in this module
    if flag in REVISITS:  # these check their options themselves, against those of the run that they name
        return functools.partial(command, loop)
    start.resolve_options()  # refuses bad options, such as two commands at once
    if "makers" in signature(command).parameters:
        return functools.partial(command, makers)
    return command


def final_evaluation() -> None:
    """For a script that ends its run through g.summary, and then calls conclude()."""
    evaluation.run_final(g.summary)


def conclude() -> None:
    """Write g.summary to summary.json, if the run got as far as having a status."""
    summary = getattr(g, "summary", {})
    g.summary = {}
    if "status" in summary:
        folder.conclude(summary)

"""One file for each thing that train.py does instead of training.

Each command is given the module `train`, and calls its functions, so that a user's edits hold for commands too.
"""

import functools
from argparse import Namespace
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType

from .. import g
from ..config.flags import REVISITS
from ..errors import Refusal
from ..ownership import SWEEP

# flag -> the file, and the function in it
_COMMANDS = {
    "sweep": ("sweep", "sweep"),
    "branch_from": ("branch", "branch"),
    "replay": ("replay", "replay"),
    "inspect": ("inspection", "inspect"),
    "prepare": ("using", "prepare"),
    "eval": ("score", "score"),
    "generate": ("using", "generate"),
    "export": ("export", "export"),
    "merge_lora": ("export", "export"),
    "verify_resume": ("verify", "verify_resume"),
    "compare": ("compare", "compare"),
    "plot": ("plot", "plot"),
}


def chosen(args: Namespace, train: ModuleType) -> Callable[[], None] | None:
    """The command, ready to call, or None if the options ask for training."""
    flag = next((flag for flag in _COMMANDS if getattr(args, flag) not in (None, False)), None)
    if flag is None and args.logdir and Path(args.logdir, SWEEP).exists():
        flag = "sweep"
    if flag is None:
        return None
    if flag not in ("prepare", "eval", *REVISITS) and g.workers.size > 1:
        raise Refusal(f"--{flag} runs in one process. Start it with python, not torchrun.")
    if flag not in (*REVISITS, "sweep"):  # those take their options from the run that they name, or from each cell
        train.options_setup()
    file, function = _COMMANDS[flag]
    return functools.partial(getattr(import_module(f".{file}", __package__), function), train)

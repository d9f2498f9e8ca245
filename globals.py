"""The live run. train.py fills these in, and an edit anywhere under utils/ reaches them with `from .. import g`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from argparse import Namespace
    from logging import Logger
    from pathlib import Path
    from typing import Any

    from torch import device as Device

    from train import State
    from utils.config.options import Args
    from utils.run import Folder, Origin, Reducer, Workers
    from utils.text import Data

args: Args  # the flags and --config, as given. A script may edit them before any setup().

# From logging_setup():
workers: Workers
logger: Logger
logdir: Path | None  # None until the run's folder exists

# From setup():
origin: Origin  # the checkpoint or the weights that the state starts from, if any
given: dict[str, Any]  # args over a checkpoint's options and the defaults, as config.yaml has them
options: Namespace  # the same, checked, with every derived and tuned value filled in
device: Device
corpus: Data
state: State  # all that affects a later step
reducer: Reducer

# From main_loop():
folder: Folder  # this call's logs, saves and status
summary: dict[str, Any]  # how the loop ended. What a script adds goes to summary.json.

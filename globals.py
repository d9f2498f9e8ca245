"""The live run. train.py fills these in; any file under utils/ reaches them with `from .. import g`."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from argparse import Namespace
    from logging import Logger
    from pathlib import Path
    from typing import Any

    from torch import device as Device

    from utils.run.gradients import Reducer
    from utils.run.launch import Launch
    from utils.run.metrics import Metrics
    from utils.run.origin import Origin
    from utils.run.state import State
    from utils.run.workers import Workers
    from utils.text.interface import Data

args: Namespace  # the options as given; callers may edit them
logger: Logger
workers: Workers
logdir: Path | None  # None until the run's folder exists

# From setup(). The first three also from data_setup().
options: Namespace  # args, checked, with every derived and tuned value filled in
device: Device
corpus: Data
state: State  # all that affects a later step
reducer: Reducer
origin: Origin | None  # the checkpoint or the weights that the state started from

# From main_loop():
launch: Launch | None  # this call's saves, evaluations and status
metrics: Metrics
summary: dict[str, Any]  # for scripts: how the loop ended. What they add goes to summary.json.

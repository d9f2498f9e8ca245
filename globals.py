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
    from utils.run.metrics import Metrics
    from utils.run.state import State
    from utils.run.workers import Workers
    from utils.text.batches import Corpus
    from utils.text.chats import Chats

args: Namespace  # the options as given; callers may edit them
logger: Logger
workers: Workers
logdir: Path | None  # None until the run's folder exists

# From data_setup(), and anew from each main_loop():
options: Namespace  # args, checked, with every derived and tuned value filled in
device: Device
corpus: Corpus | Chats

# From main_loop():
state: State  # all that affects a later step
reducer: Reducer
metrics: Metrics
summary: dict[str, Any]  # what summary.json will say

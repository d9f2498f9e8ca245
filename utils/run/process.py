"""How the process works with others, and how it ends: with an exit code and a message, and no traceback."""

import atexit
import gc
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .. import arithmetic, g, imports, memory, randomness
from ..errors import Failure, Refusal
from ..optim.guard import SpikeError
from . import console, device, signals, workers
from .gradients import Reducer

if TYPE_CHECKING:
    from train import State


def join_workers(local: bool) -> workers.Workers:
    rank, size = workers.launched(local)
    local_rank = 0 if local else int(os.environ.get("LOCAL_RANK", 0))
    if size == 1:
        return workers.Workers(rank, size, local_rank)
    from .distributed import Distributed

    return Distributed(rank, size, local_rank)


def make_reducer(state: "State") -> Reducer:
    o, size = state.about.options, state.about.workers.size
    if size == 1 and not o.exact_reduce:
        return Reducer(state)
    from .reducers import DDPReducer, ExactReducer

    has_idle_workers = math.ceil(o.batch_size / o.micro_batch_size) < size  # DDP would wait for them
    return ExactReducer(state) if o.exact_reduce or has_idle_workers else DDPReducer(state)


@contextmanager
def caller_left_alone() -> Iterator[None]:
    """Afterwards the caller has its generators and torch's settings back, and g.state keeps the run's generators."""
    with device.restored():
        try:
            yield
        finally:
            imports.promised.clear()
            if hasattr(g, "state"):
                about = g.state.about
                about.generators = about.generators or randomness.get_state(about.device)


@dataclass
class Outcome:
    code: int = 0


@contextmanager
def exit_code() -> Iterator[Outcome]:
    rank, _ = workers.launched(local=False)
    log = console.make_logger(speaks=rank == 0)
    outcome = Outcome()
    vars(g).pop("state", None)  # only the options say what a command starts from
    try:
        with signals.handled(signals.leave), arithmetic.restored(), caller_left_alone():
            yield outcome
    except Refusal as error:
        log.error(error)
        outcome.code = 2
    except (Failure, SpikeError) as error:
        log.error(error)
        outcome.code = 1
    except signals.Interrupted as signal:
        log.info(f"left on {signal}")
        outcome.code = 128 + signal.number
    except Exception as error:
        if not (message := memory.explain(error)):
            raise
        log.error(message)
        outcome.code = 1
    if workers.launched(local=False)[1] > 1:
        from .distributed import leave

        leave(outcome.code)
    atexit.register(gc.freeze)  # or the exit spends half a second collecting torch's modules

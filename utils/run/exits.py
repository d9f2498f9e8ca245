"""How the command line ends: with an exit code and a message, and not with a traceback."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .. import arithmetic, g, memory
from ..errors import Failure, Refusal
from ..optim.guard import SpikeError
from . import console, signals, workers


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
        with signals.handled(signals.leave), arithmetic.restored():  # --portable ends with this call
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
    workers.leave(outcome.code)
    gc.freeze()  # or the exit spends half a second collecting torch's modules

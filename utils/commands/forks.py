"""Runs jobs side by side, each in a fork of this process. A fork has the imports already, and dies with its parent."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any

from .. import run
from ..errors import Failure
from ..run import console, signals

Slot = dict[str, str]  # environment variables


class Fork:
    def __init__(self, work: Callable[[Any], Any], job: Any, slot: Slot) -> None:
        self.job, self.slot, self.is_told = job, slot, False
        self._result, self._stderr = TemporaryFile(), TemporaryFile()  # noqa: SIM115 (end() closes them)
        self.process: Any = multiprocessing.get_context("fork").Process(target=self._child, args=[work])
        # OpenMP hangs in the fork of a thread that has used it, as a script's may have. So a new thread forks.
        thread = threading.Thread(target=self._start)
        thread.start()
        thread.join()
        if self.process.pid is None:
            raise Failure("no process could be started, for the reason above. The same command tries again.")

    def _start(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.SIGNALS)  # Python would drop one as the child begins
        self.process.start()

    def _child(self, work: Callable[[Any], Any]) -> None:
        os.setpgid(0, 0)  # so that Ctrl-C comes once, from the parent
        threading.Thread(target=_die_with_parent, daemon=True).start()
        os.environ.update(self.slot)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        os.dup2(self._stderr.fileno(), 2)
        sys.stdout, sys.stderr = (open(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2))  # noqa: SIM115
        console.handler().waiting.clear()  # the parent's lines
        with run.exit_code() as outcome:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.SIGNALS)
            pickle.dump(work(self.job), self._result)
            self._result.flush()
        sys.exit(outcome.code)

    def end(self) -> None:
        """Kill it, with any process that its job has started. Sets `stderr`, and `result`: None if the job failed."""
        self.process.kill()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        with self._result as result, self._stderr as stderr:
            result.seek(0)
            stderr.seek(0)
            self.result = pickle.load(result) if self.process.exitcode == 0 and result.peek() else None
            self.stderr = stderr.read().decode(errors="replace").strip()


def _die_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os.killpg(0, signal.SIGKILL)


def side_by_side(queue: deque[Any], work: Callable[[Any], Any], slots: list[Slot]) -> Iterator[Fork]:
    """Each job's fork as it ends. The caller may add to the queue meanwhile. At a signal, all jobs save and end."""
    free, running = list(slots), list[Fork]()
    with signals.deferred():
        try:
            while running or (queue and not signals.pending()):
                while queue and free and not signals.pending():
                    running.append(Fork(work, queue.popleft(), free.pop(0)))
                time.sleep(0.01)
                for fork in list(running):
                    if not fork.process.is_alive():
                        running.remove(fork)
                        fork.end()
                        free.append(fork.slot)
                        yield fork
                    elif signals.pending() and not fork.is_told:
                        fork.is_told = True
                        fork.process.terminate()
        finally:
            for fork in running:
                fork.end()
        if number := signals.pending():
            raise signals.Interrupted(number)

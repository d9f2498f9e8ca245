"""Runs jobs side by side, each in a fork of this process. A fork has the imports already, and dies with its parent."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple, TypeVar

from .. import run
from ..errors import Failure
from ..run import console, signals

Job = TypeVar("Job")
Slot = dict[str, str]  # environment variables


class Ended(NamedTuple):
    code: int  # as train.py's, or minus the signal that killed it
    result: Any  # what the job returned, through JSON. None if it has not.
    stderr: str


class _Fork(NamedTuple):
    process: Any
    job: Any
    slot: Slot
    files: list[IO[bytes]]  # for its result and its stderr


def side_by_side(queue: deque[Job], work: Callable[[Job], Any], slots: list[Slot]) -> Iterator[tuple[Job, Ended]]:
    """Each job as it ends. The caller may add to the queue meanwhile. At a signal, all jobs save and end."""
    free, running, are_told = list(slots), list[_Fork](), False
    with signals.deferred():
        try:
            while running or (queue and not signals.pending()):
                while queue and free and not signals.pending():
                    running.append(_fork(work, queue.popleft(), free.pop(0)))
                if signals.pending() and not are_told:
                    are_told = True
                    for fork in running:
                        fork.process.terminate()
                time.sleep(0.01)
                for fork in [fork for fork in running if not fork.process.is_alive()]:
                    _kill_all_of(fork)
                    running.remove(fork)
                    free.append(fork.slot)
                    result, stderr = map(_content, fork.files)
                    yield fork.job, Ended(fork.process.exitcode, json.loads(result or "null"), stderr)
        finally:
            for fork in running:
                _kill_all_of(fork)
        if number := signals.pending():
            raise signals.Interrupted(number)


def _fork(work: Callable[[Job], Any], job: Job, slot: Slot) -> _Fork:
    files: list[IO[bytes]] = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115 (_content closes them)
    process = multiprocessing.get_context("fork").Process(target=_child, args=(work, job, slot, *files))

    def start() -> None:
        # Python would drop a signal that comes as the child begins.
        signal.pthread_sigmask(signal.SIG_BLOCK, signals.SIGNALS)
        process.start()

    # OpenMP hangs in the fork of a thread that has used it, as a script's may have. So a new thread forks.
    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    if process.pid is None:
        raise Failure("no process could be started, for the reason above. The same command tries again.")
    return _Fork(process, job, slot, files)


def _kill_all_of(fork: _Fork) -> None:
    """With any process that its job has started."""
    fork.process.kill()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(fork.process.pid, signal.SIGKILL)


def _content(file: IO[bytes]) -> str:
    with file:
        file.seek(0)
        return file.read().decode(errors="replace").strip()


def _child(work: Callable[[Any], Any], job: Any, slot: Slot, result: IO[bytes], stderr: IO[bytes]) -> None:
    os.setpgid(0, 0)  # so that Ctrl-C comes once, from the parent
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.update(slot)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(stderr.fileno(), 2)
    sys.stdout, sys.stderr = (open(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2))  # noqa: SIM115
    console.handler().waiting.clear()  # the parent's lines
    with run.exit_code() as outcome:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.SIGNALS)
        result.write(json.dumps(work(job)).encode())
        result.flush()
    sys.exit(outcome.code)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)

"""Runs jobs side by side, each in a fork of this process. A fork has the imports already, and dies with its parent."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import IO, Any, NamedTuple, TypeVar

from .. import run
from ..run import console, signals

Job = TypeVar("Job")
Slot = dict[str, str]  # environment variables


class Ended(NamedTuple):
    code: int  # as train.py's, or minus the signal that killed it
    result: Any  # what the job returned, through JSON. None unless the code is 0.
    stderr: str


def side_by_side(queue: deque[Job], work: Callable[[Job], Any], slots: list[Slot]) -> Iterator[tuple[Job, Ended]]:
    """Each job as it ends. The caller may add to the queue meanwhile. At a signal, all jobs save and end."""
    free, told = list(slots), set()
    running: dict[Any, tuple[Any, ...]] = {}  # by the process's sentinel
    with signals.deferred():
        try:
            while running or (queue and not signals.pending()):
                while queue and free and not signals.pending():
                    job, slot = queue.popleft(), free.pop(0)
                    files = [tempfile.TemporaryFile() for _ in range(2)]  # noqa: SIM115 (closed below)
                    process = multiprocessing.get_context("fork").Process(target=_child, args=(work, job, slot, *files))
                    process.start()
                    running[process.sentinel] = process, job, slot, files
                for process, *_ in running.values():
                    if signals.pending() and process not in told:
                        told.add(process)
                        process.terminate()
                for sentinel in wait(list(running), timeout=0.2):
                    process, job, slot, files = running.pop(sentinel)
                    process.join()
                    free.append(slot)
                    result, stderr = map(_content, files)
                    yield (
                        job,
                        Ended(process.exitcode, None if process.exitcode else json.loads(result or "null"), stderr),
                    )
        finally:
            for process, *_ in running.values():
                process.kill()
        if number := signals.pending():
            raise signals.Interrupted(number)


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
        if number := signals.pending():  # it came before this process had its own handler
            raise signals.Interrupted(number)
        result.write(json.dumps(work(job)).encode())
        result.flush()
    sys.exit(outcome.code)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)  # with any process that the job has started

"""SIGTERM, SIGUSR1 and Ctrl-C."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
received: list[int] = []  # since deferred() began


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextmanager
def handled(handler: Callable[[int, Any], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()  # only that one may set handlers
    before = {number: signal.signal(number, handler) for number in SIGNALS if on_main_thread}
    try:
        yield
    finally:
        for number, old in before.items():
            signal.signal(number, old)


def leave(number: int, frame: Any) -> None:
    """The handler for times when there is nothing to save."""
    raise Interrupted(number)


def _restore_default_in_child() -> None:
    """A library's process pool ends its workers with SIGTERM, and with our handler each would print a traceback."""
    if signal.getsignal(signal.SIGTERM) is leave:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


os.register_at_fork(after_in_child=_restore_default_in_child)


def note(number: int, frame: Any) -> None:
    """The handler during training. A second Ctrl-C ends the process at once."""
    if number == signal.SIGINT and number in received:
        os._exit(128 + number)  # checkpoints are atomic, so this loses only the steps since the last one
    received.append(number)


@contextmanager
def deferred() -> Iterator[None]:
    """Signals are only noted, for the loop to act on at a step's boundary."""
    received.clear()
    try:
        with handled(note):
            yield
    finally:
        received.clear()


def pending() -> int:
    return received[0] if received else 0

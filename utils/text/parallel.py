"""Apply a function to each item, in order, on several cores.

The pool is ProcessPoolExecutor, because multiprocessing.Pool waits for ever if a worker is killed, as for lack of
memory. But its workers outlive a parent that is killed, so start_worker() makes them follow it.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

task: Callable[[Any], Any]  # set in each worker process, so that a tokenizer travels once


def start_worker(function: Callable[[Any], Any]) -> None:
    global task
    task = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def follow_parent() -> None:  # a worker that outlived a killed run would go on holding its locks
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def work(item: Any) -> Any:
    return task(item)


def map_in_pool(function: Callable[[Any], Any], items: list[Any], n_workers: int) -> Generator[Any, None, None]:
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(n_workers, context, initializer=start_worker, initargs=(function,))
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)  # `with pool` would finish all the items first, even after Ctrl-C

"""Apply a function to each chunk of staged text, in order, on all cores.

The pool is ProcessPoolExecutor, because multiprocessing.Pool waits for ever if a worker is killed, as for lack of
memory. But its workers outlive a parent that is killed, so start_worker() makes them follow it.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from .staging import Span, progress_bar

T = TypeVar("T")
task: Callable[[bytes, bool], Any]  # set in each worker process, so that a tokenizer travels once


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def start_worker(function: Callable[[bytes, bool], Any]) -> None:
    global task
    task = function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's business
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def follow_parent() -> None:  # a worker that outlived a killed run would go on holding its locks
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def work(chunk: Span, last: bool) -> Any:
    return task(chunk.read(), last)


def map_chunks(
    function: Callable[[bytes, bool], T], text: Span, title: str, chunks: list[Span] | None = None
) -> Iterator[T]:
    """function(a chunk's bytes, whether it is the last). The chunks do not depend on the number of cores."""
    chunks = chunks or list(text.chunks())
    lasts = [chunk.stop == text.stop for chunk in chunks]
    pool = None
    if cores() > 1 and len(chunks) >= 4:  # fewer would not repay starting the workers
        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        n_workers = min(cores(), len(chunks))
        pool = ProcessPoolExecutor(n_workers, context, initializer=start_worker, initargs=(function,))
    try:
        results = pool.map(work, chunks, lasts) if pool else map(function, map(Span.read, chunks), lasts)
        with progress_bar(title, text.size) as bar:
            for chunk, result in zip(chunks, results, strict=True):
                bar.update(chunk.size)
                yield result
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)  # `with pool` would finish all the chunks first, even after Ctrl-C

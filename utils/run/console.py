"""What a run says: lines on the screen and in train.log, and a progress bar on a terminal."""

import functools
import logging
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from ..errors import log


def printable(text: str, encoding: str = "utf-8") -> str:
    """Escape control characters, which a terminal would obey, and characters that the encoding lacks."""
    text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(text: str, end: str = "\n", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    try:
        tqdm.write(printable(text, getattr(stream, "encoding", None) or "ascii"), stream, end)
        stream.flush()
    except BrokenPipeError:  # the reader has gone, as `tee` does on Ctrl-C; that must not stop a save
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


class Handler(logging.Handler):
    """Lines wait in memory until there is a train.log, so that a refused run leaves no folder behind."""

    def __init__(self) -> None:
        super().__init__()
        self.file: Path | None = None
        self.waiting: list[str] = []
        self.to_stderr = False

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.levelno > logging.INFO:
            text = f"{record.levelname.lower()}: {text}"
        to_stderr = self.to_stderr or record.levelno >= logging.WARNING
        show(text, stream=sys.stderr if to_stderr else sys.stdout)
        self.waiting.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        self.flush()

    def flush(self) -> None:
        if self.file and self.waiting:
            try:
                with open(self.file, "a", encoding="utf-8") as file:
                    file.write(printable("".join(self.waiting)))
            except OSError:  # a full disk is reported by the next metric or checkpoint
                return
            self.waiting.clear()


@functools.cache
def handler() -> Handler:
    return Handler()


def make_logger(speaks: bool, to_stderr: bool = False) -> logging.Logger:
    """A worker that does not speak, which is any but the first, prints only errors."""
    log.setLevel(logging.INFO if speaks else logging.ERROR)
    log.propagate = False
    log.addHandler(handler())
    handler().file, handler().to_stderr = None, to_stderr
    return log


@contextmanager
def quietly() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def log_to(file: Path) -> None:
    handler().file = file
    handler().flush()


class Progress:
    """The bar, and a plain line every log_interval steps."""

    def __init__(self, done: int, total: int, tokens: int, visible: bool) -> None:
        self.bar = tqdm(
            initial=done,
            total=total,
            file=sys.stdout,
            disable=None if visible else True,  # None: shown only on a terminal
            leave=False,
            dynamic_ncols=True,
            bar_format="{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}{postfix}, ETA {remaining}",
        )
        self.first_done, self.first_tokens, self.tokens = done, tokens, tokens
        self.started = time.monotonic()
        self.seconds = 0.0  # spent in steps, without evaluations and saves
        self.flops = 0  # of those steps
        self.losses: list[float] = []  # since the last line

    @property
    def tokens_per_second(self) -> float:
        return (self.tokens - self.first_tokens) / self.seconds if self.seconds else 0.0

    def update(
        self, record: dict[str, Any], seconds: float, done: int, total: int, line: bool, extra: Iterable[str] = ()
    ) -> None:
        """Move the bar on. If `line`, also print a line, with the record's values that `extra` names."""
        self.tokens = record["tokens"]
        self.seconds += seconds
        if math.isfinite(record["loss"]):
            self.losses.append(record["loss"])
        speed = f"{self.tokens_per_second:,.0f} tokens/s"
        self.bar.set_postfix_str(f"loss {record['loss']:.3f}, {speed}", refresh=False)
        self.bar.total = total
        self.bar.update(done - self.bar.n)
        if line:
            if self.flops and self.seconds:
                speed += f" | {self.flops / self.seconds / 1e9:,.1f} GFLOP/s"
            pace = (time.monotonic() - self.started) / max(1, done - self.first_done)
            n = len(self.losses)
            mean = f"mean loss of {n} steps {sum(self.losses) / n:.4f} | " if n > 1 else ""
            more = "".join(f"{name} {record[name]:.4g} | " for name in extra if name in record)
            eta = tqdm.format_interval(pace * max(0, total - done))
            log.info(
                f"step {record['step']} ({min(1, done / total):.0%}) | loss {record['loss']:.4f} | {mean}{more}"
                f"lr {record['lr']:.3g} | grad norm {record['grad_norm']:.3g} | {speed} | ETA {eta}"
            )
            self.losses.clear()

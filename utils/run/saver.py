"""Checkpoints in a run's folder: copy the state, write it in the background, and delete the oldest."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError

from .. import ownership
from ..errors import Failure, log
from ..files import settle, write_text
from ..ownership import RUN_MARK, SCRATCH
from . import checkpoint
from .checkpoint import Saved
from .metrics import Metrics


class Saver:
    def __init__(self, logdir: Path | None, metrics: Metrics) -> None:
        """With no folder, as on all workers but the first, nothing is written."""
        self.logdir, self.metrics = logdir, metrics
        self.thread = ThreadPoolExecutor(1, "saver")
        self.writing: Future[None] | None = None
        self._in_use: set[int] = set()  # steps whose folders the user has put files into

    def attach(self, name: str, write: Callable[[Path], None]) -> None:
        """Write a folder that appears with the next checkpoint, or not at all."""
        self.wait()
        if self.logdir:
            folder = self.logdir / SCRATCH / name
            try:
                write(folder)
                settle(folder)
            except (OSError, SafetensorError) as error:
                ownership.clear_scratch(self.logdir)
                raise Failure(f"saving {name}/ failed: {error}. {checkpoint.remedy(error, self.logdir)}") from None

    def save(self, saved: Saved, keep: int) -> None:
        """`saved` is a snapshot. Training may go on as soon as this returns."""
        self.wait()
        if self.logdir:
            self.writing = self.thread.submit(self.write, self.logdir, saved, keep)

    def add(self, step: int, name: str, text: str) -> None:
        """Put a file into a checkpoint's folder, once that is there. The checkpoint is whole without it."""

        saving = self.writing

        def write(path: Path) -> None:
            if saving:
                saving.result()  # its error is still raised by wait()
            with suppress(OSError):
                write_text(path, text)

        if self.logdir:
            self.writing = self.thread.submit(write, self.logdir / f"checkpoint-{step}" / name)

    def close(self) -> None:
        self.thread.shutdown()
        self.wait()

    def wait(self) -> None:
        """Until the last save is on the disk. Raises its error, if it failed."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def check(self) -> None:
        """Raise the error of a save that has failed, without waiting for one that is under way."""
        if self.writing and self.writing.done():
            self.wait()

    def write(self, logdir: Path, saved: Saved, keep: int) -> None:
        scratch, folder = logdir / SCRATCH, logdir / f"checkpoint-{saved['step']}"
        try:
            self.metrics.sync()
            checkpoint.write(saved, scratch / "state.pt")
            ownership.install_checkpoint(folder)
            mark = logdir / RUN_MARK
            if not mark.stat().st_size:
                write_text(mark, "This run has had a checkpoint, so --resume never starts it afresh.\n")
            if keep:
                self.rotate(logdir, saved, keep)
        except OSError as error:
            raise Failure(f"saving {folder} failed: {error}. {checkpoint.remedy(error, logdir)}") from None
        finally:
            ownership.clear_scratch(logdir)

    def rotate(self, logdir: Path, saved: Saved, keep: int) -> None:
        """Delete the checkpoints that --keep has no room for, except those that the run may yet need."""
        folders = {
            step: folder
            for step, folder in checkpoint.in_folder(logdir).items()
            if step <= saved["step"] and (folder / "state.pt").exists()
        }
        newest = list(folders)[-max(2, keep) :]  # two, in case the last one is damaged
        best = saved["plateau"]["best_step"]
        last_healthy = saved["health"]["checkpoint"]
        last_merged = max((step for step in folders if (folders[step] / "relora").exists()), default=None)
        for step in folders.keys() - {*newest, best, last_healthy, last_merged} - self._in_use:
            if not ownership.remove_checkpoint(folders[step]):
                self._in_use.add(step)
                log.info(f"{folders[step]} is not rotated away, because it holds files that the run did not write")

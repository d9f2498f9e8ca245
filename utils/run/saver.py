"""Checkpoints in a run's folder: a snapshot now, the writing in the background, then rotation."""

import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError

from ..errors import Failure
from ..files import settle, sync, write_text
from ..text.sources import RUN_MARK
from . import checkpoint
from .checkpoint import Saved
from .metrics import Metrics
from .state import State

SCRATCH = ".saving"  # a checkpoint's name while it is being written, or deleted


class Saver:
    def __init__(self, logdir: Path, metrics: Metrics, keep: int) -> None:
        self.logdir, self.metrics, self.keep = logdir, metrics, keep
        self.thread = ThreadPoolExecutor(1, "saver")
        self.writing: Future[None] | None = None
        self.has_attachments = False

    def attach(self, state: State, name: str, write: Callable[[Path], None]) -> None:
        """Write a folder that appears with the next checkpoint, or not at all."""
        self.wait()
        self.has_attachments = True
        if state.workers.is_main:
            folder = self.logdir / SCRATCH / name
            try:
                write(folder)
                settle(folder)
            except (OSError, SafetensorError) as error:
                shutil.rmtree(folder.parent, ignore_errors=True)
                raise Failure(f"saving step {state.step} failed: {error}. Free some disk space, then resume.") from None

    def save(self, state: State) -> None:
        """All workers call this. Training may go on as soon as it returns."""
        self.wait()
        saved, self.has_attachments = state.state_dict(), False
        if state.workers.is_main:
            self.writing = self.thread.submit(self.write, checkpoint.snapshot(saved))

    def wait(self) -> None:
        """Until the last save is on the disk. Raises its error, if it failed."""
        writing, self.writing = self.writing, None
        if writing:
            writing.result()

    def check(self) -> None:
        if self.writing and self.writing.done():
            self.wait()

    def write(self, saved: Saved) -> None:
        scratch, folder = self.logdir / SCRATCH, self.logdir / f"checkpoint-{saved['step']}"
        try:
            self.metrics.sync()
            checkpoint.write(saved, scratch / "state.pt")
            if folder.exists():  # the same step again, now evaluated
                for part in scratch.iterdir():
                    shutil.rmtree(folder / part.name, ignore_errors=True)  # a file is replaced in one move
                    part.replace(folder / part.name)
                sync(folder)
            else:
                scratch.rename(folder)
            sync(self.logdir)
            if not (self.logdir / RUN_MARK).stat().st_size:
                write_text(
                    self.logdir / RUN_MARK, "This run has had a checkpoint, so --resume never starts it afresh.\n"
                )
            self.rotate(saved)
        except OSError as error:
            raise Failure(f"saving {folder} failed: {error}. Free some disk space, then resume.") from None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def rotate(self, saved: Saved) -> None:
        folders = {step: folder for step, folder in checkpoint.in_folder(self.logdir).items() if step <= saved["step"]}
        spared = {*list(folders)[-max(2, self.keep) :], saved["plateau"]["best_step"]}
        spared |= {max((step for step in folders if (folders[step] / "relora").exists()), default=None)}
        for step in folders.keys() - spared if self.keep else ():
            shutil.rmtree(self.logdir / SCRATCH, ignore_errors=True)
            folders[step].rename(self.logdir / SCRATCH)  # first, so that a kill leaves no half of a checkpoint

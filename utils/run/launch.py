"""One call of main_loop: its files and signals, and its decisions to save and to stop."""

import logging
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from .. import g
from ..errors import Failure
from ..optim.guard import SpikeError
from . import checkpoint, console, folder, range_test, signals, start
from .metrics import Metrics, Record
from .origin import Origin
from .saver import Saver
from .state import save_state

log = logging.getLogger("samebits")


class Launch:
    def __init__(self, logdir: Path, source: Origin | None) -> None:
        state, is_main = g.state, g.workers.is_main
        self.logdir = logdir
        self.status = ""  # why the loop ends
        self.signal = 0
        self.save_is_due = False
        self.started = self.saved_at = time.monotonic()
        on_disk = source and source.continues and source.path.parent.parent.resolve() == logdir.resolve()
        self.saved = (state.step, state.evaluated) if on_disk else None
        g.summary = {}
        g.metrics = Metrics(logdir if is_main else None)
        self.saver = Saver(logdir, g.metrics, g.options.keep)
        if is_main:
            folder.begin(logdir, fresh=not on_disk)
            g.metrics.rewind(state.step, state.evaluated)
            if "curve" in state.about["tuned"]:
                range_test.write_curve(logdir, state.about["tuned"]["curve"])
            for step, old in checkpoint.in_folder(logdir).items():
                if step > state.step or not (source and source.continues):  # not of this run's past: keep it, unlisted
                    why = "damaged" if source and old in source.damaged else "earlier"
                    old.rename(old.with_name(f"{why}-{old.name}-{time.time_ns()}"))
        log.info(f"the run's folder is {logdir}")
        self.progress = console.Progress(*start.progress(), state.tokens, visible=is_main)
        self.profiler = start_profiler(logdir) if g.options.profile and is_main else None

    def is_over(self) -> bool:
        """Called at each step's boundary, where all workers agree on signals and on what the clock says."""
        state, o, now = g.state, g.options, time.monotonic()
        self.saver.check()
        out_of_time = o.stop_after_minutes is not None and now - self.started >= 60 * o.stop_after_minutes
        save_time = 0 < 60 * o.save_minutes <= now - self.saved_at
        number, out_of_time, save_time = g.workers.max([signals.pending(), out_of_time, save_time])
        done, total = start.progress()
        endings = {
            "interrupted": number,
            "finished": done >= total,
            "early_stopped": state.plateau.stops(o),
            "paused": out_of_time or o.stop_at_step is not None and state.step >= o.stop_at_step,
        }
        self.signal = int(number)
        self.status = next((name for name, reached in endings.items() if reached), "")
        on_schedule = state.step > 0 and o.save_interval and state.step % o.save_interval == 0
        just_tuned = state.step == 0 and state.about["tuned"]
        is_best = state.plateau.best_step == state.step
        self.save_is_due = any((self.status, save_time, on_schedule, just_tuned, is_best, self.saver.has_attachments))
        return bool(self.status)

    def save(self) -> None:
        """In the background, unless this very state is in the folder already."""
        if self.saved != (g.state.step, g.state.evaluated):
            self.saver.save(g.state)
            self.saved = g.state.step, g.state.evaluated
        self.saved_at = time.monotonic()

    def log(self, record: Record, seconds: float) -> None:
        o, step = g.options, record["step"]
        g.metrics.write(record)
        done, total = start.progress()
        line = step <= o.verbose_log_steps or o.log_interval > 0 and (step % o.log_interval == 0 or done >= total)
        self.progress.update(record, seconds, done, total, line)
        if self.profiler:
            self.profiler.step()

    def finish(self) -> None:
        state, o = g.state, g.options
        self.save()
        self.saver.wait()
        if o.save_state_fn:
            save_state(state, o.save_state_fn)
        g.summary |= {
            "status": self.status,
            "step": state.step,
            "tokens": state.tokens,
            "tokens_per_second": self.progress.tokens_per_second,
            "fingerprint": checkpoint.fingerprint(state.state_dict()),
        }
        if self.status == "early_stopped":
            best = f"{state.plateau.best_loss or 0:.4f} at step {state.plateau.best_step}"
            log.info(f"stopping early: {state.plateau.since_best} evaluation(s) have not beaten {best}")
        log.info(f"{self.status} at step {state.step}, saved in {self.logdir / f'checkpoint-{state.step}'}")

    def close(self) -> None:
        self.progress.bar.close()
        if self.profiler:
            self.profiler.stop()
        try:
            self.saver.wait()
        finally:
            self.saver.thread.shutdown()
            g.metrics.close()


def start_profiler(logdir: Path) -> torch.profiler.profile:
    def write(profiler: torch.profiler.profile) -> None:
        profiler.export_chrome_trace(str(logdir / "trace.json"))
        log.info(f"wrote {logdir / 'trace.json'}; Perfetto and chrome://tracing open it")

    done, total = start.progress()
    total = min(total, g.options.stop_at_step or total)
    skipped = min(2, max(0, total - done - 1))  # the first steps are not typical
    schedule = torch.profiler.schedule(wait=0, warmup=skipped, active=3, repeat=1)
    profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True)
    profiler.start()
    return profiler


def resume_command(*flags: str) -> str:
    name = Path(sys.argv[0]).name
    script = ["samebits"] if name == "samebits" else ["python", sys.argv[0] if name == "train.py" else "train.py"]
    if g.workers.size > 1:
        script = ["torchrun", f"--nproc_per_node={g.workers.size}", sys.argv[0]]
    return shlex.join([*script, "--resume", f"--logdir={g.logdir}", *flags])


@contextmanager
def running(source: Origin | None) -> Iterator[Launch]:
    """However the loop ends by its own decision, the state is on the disk before this returns or raises."""
    with ExitStack() as stack:
        stack.enter_context(folder.claimed())
        stack.enter_context(signals.deferred())
        assert g.logdir
        try:
            launch = Launch(g.logdir, source)
        except OSError as error:
            raise Failure(f"{g.logdir} cannot be written: {error}. Free some disk space, or change --logdir.") from None
        stack.callback(launch.close)
        try:
            yield launch
        except SpikeError as spike:
            launch.status = "spike"
            try:
                launch.finish()
            except checkpoint.NotFinite as error:
                raise SpikeError(f"{spike}; {error}") from None
            raise SpikeError(f"{spike}. To go on: {resume_command(g.state.guard.remedy(g.options))}") from None
        launch.finish()
        if launch.status in ("paused", "interrupted"):
            log.info(f"to go on: {resume_command()}")
        if number := int(g.workers.max([signals.pending()])[0]):
            raise signals.Interrupted(number)

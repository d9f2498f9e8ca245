"""One call of main_loop: its folder, its saves and logs, and the signals and clocks that the loop acts on."""

import logging
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import g
from ..config.kinds import is_model_file
from ..errors import Failure
from ..optim.guard import SpikeError
from . import checkpoint, code, console, folder, signals, start
from .metrics import Metrics, Record, plain_record
from .origin import Origin
from .saver import Saver
from .state import save_state

log = logging.getLogger("samebits")


class Events(NamedTuple):
    """What has happened outside the state, as all workers see it."""

    signal: int  # its number, or 0
    time_is_up: bool  # --stop_after_minutes
    time_to_save: bool  # --save_minutes
    files_wait: bool  # for this step's checkpoint, as ReLoRA's do after a restart


class Launch:
    def __init__(self, logdir: Path, source: Origin | None) -> None:
        state, is_main = g.state, g.workers.is_main
        self.logdir = logdir
        self.status = ""  # why the loop ends
        self.scores: dict[str, Record | None] = {}  # each split's last evaluation
        self.outcome: dict[str, Any] = {}  # once the last state is on the disk
        self.signal = 0
        self.save_is_due = False
        self.started = self.saved_at = time.monotonic()
        self._n_modules = 0  # when the imports were last looked through
        on_disk = _is_in_folder(source, logdir)
        self.saved = (source.saved["step"], source.saved["evaluated"]) if source and on_disk else None
        g.summary = {}
        g.metrics = Metrics(logdir if is_main else None)
        self.saver = Saver(logdir, g.metrics, g.options.keep)
        if is_main:
            folder.begin(logdir, fresh=not on_disk)
            g.metrics.rewind(state.step, state.evaluated)
            if "curve" in state.about["tuned"]:
                from .range_test import write_curve

                write_curve(logdir, state.about["tuned"]["curve"])
            _set_aside_other_checkpoints(logdir, source)
        log.info(f"the run's folder is {logdir}")
        self.progress = console.Progress(*start.progress(), state.tokens, visible=is_main)
        self.profiler = start_profiler(logdir) if g.options.profile and is_main else None

    def agree_on_events(self) -> Events:
        """All workers call this between steps. It also raises the error of a save that failed in the background."""
        o, now = g.options, time.monotonic()
        self.saver.check()
        time_is_up = o.stop_after_minutes is not None and now - self.started >= 60 * o.stop_after_minutes
        time_to_save = 0 < 60 * o.save_minutes <= now - self.saved_at
        agreed = g.workers.max([signals.pending(), time_is_up, time_to_save])
        self.signal = int(agreed[0])
        return Events(self.signal, bool(agreed[1]), bool(agreed[2]), self.saver.has_attachments)

    def is_over(self) -> bool:
        """For a loop without train.py: set `status` and `save_is_due`, as its reason_to_end and should_save do."""
        state, o, events = g.state, g.options, self.agree_on_events()
        done, total = start.progress()
        endings = {
            "interrupted": events.signal,
            "finished": done >= total,
            "early_stopped": state.plateau.stops(o),
            "paused": events.time_is_up or (o.stop_at_step is not None and state.step >= o.stop_at_step),
        }
        self.status = next((name for name, reached in endings.items() if reached), "")
        on_schedule = state.step > 0 and o.save_interval and state.step % o.save_interval == 0
        just_tuned = state.step == 0 and state.about["tuned"]
        is_best = state.plateau.best_step == state.step
        reasons = self.status, events.time_to_save, events.files_wait, on_schedule, just_tuned, is_best
        self.save_is_due = any(reasons)
        return bool(self.status)

    def save(self) -> None:
        """In the background, unless this very state is in the folder already."""
        if self.saved != (g.state.step, g.state.evaluated):
            self._track_new_imports()
            self.saver.save(g.state)
            self.saved = g.state.step, g.state.evaluated
        self.saved_at = time.monotonic()

    def _track_new_imports(self) -> None:
        """A user's code may import more of their files while it trains."""
        if len(sys.modules) != self._n_modules:
            self._n_modules = len(sys.modules)
            if code.note(g.state.about["environment"]) and g.workers.is_main:
                with suppress(OSError):  # the save reports a full disk
                    code.copy(self.logdir / "code")

    def log(self, record: Record, seconds: float) -> None:
        o, step = g.options, record["step"]
        record = plain_record(record)
        g.metrics.write(record)
        done, total = start.progress()
        on_schedule = o.log_interval > 0 and (step % o.log_interval == 0 or done >= total)
        line = on_schedule or step <= o.verbose_log_steps
        self.progress.update(record, seconds, done, total, line, extra=g.reducer.extra_losses)
        if self.profiler:
            self.profiler.step()

    def finish(self) -> None:
        state, o = g.state, g.options
        self.save()
        self.saver.wait()
        path = self.logdir / f"checkpoint-{state.step}" / "state.pt"
        g.origin = Origin(path, {"step": state.step, "evaluated": state.evaluated}, continues=True)  # for a next loop
        if o.save_state_fn:
            save_state(state, o.save_state_fn)
        self.outcome = {
            "status": self.status,
            "step": state.step,
            "tokens": state.tokens,
            "tokens_per_second": self.progress.tokens_per_second,
            "fingerprint": checkpoint.fingerprint(state.state_dict()),
        }
        g.summary |= self.outcome
        if self.status == "early_stopped":
            best = f"{state.plateau.best_loss or 0:.4f} at step {state.plateau.best_step}"
            log.info(f"stopping early: {state.plateau.since_best} evaluation(s) have not beaten {best}")
        log.info(f"{self.status} at step {state.step}, saved in {self.logdir / f'checkpoint-{state.step}'}")

    def conclude(self) -> None:
        """Write summary.json and say the fingerprint, if the run got as far as having one."""
        if self.outcome:
            folder.conclude(g.summary | self.outcome | self.scores)

    def close(self) -> None:
        self.progress.bar.close()
        if self.profiler:
            self.profiler.stop()
        try:
            self.saver.wait()
        finally:
            self.saver.thread.shutdown()
            g.metrics.close()


def _is_in_folder(source: Origin | None, logdir: Path) -> bool:
    """Whether the run goes on from one of this folder's own checkpoints."""
    if not (source and source.continues and source.path.is_file()):
        return False
    return source.path.parent.parent.resolve() == logdir.resolve()


def _set_aside_other_checkpoints(logdir: Path, source: Origin | None) -> None:
    """Those that are not of this run's past are kept, under a name that a resume does not look for."""
    for step, old in checkpoint.in_folder(logdir).items():
        if step > g.state.step or not (source and source.continues):
            why = "damaged" if source and old in source.damaged else "earlier"
            old.rename(old.with_name(f"{why}-{old.name}-{time.time_ns()}"))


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
    if g.workers.size > 1:
        script = ["torchrun", f"--nproc_per_node={g.workers.size}", sys.argv[0]]
    elif name == "samebits":
        script = [name]
    else:
        script = ["python", sys.argv[0] if name == "train.py" else "train.py"]
    if is_model_file(g.options.model):
        flags = f"--model={g.options.model}", *flags
    return shlex.join([*script, "--resume", f"--logdir={g.logdir}", *flags])


@contextmanager
def running(source: Origin | None) -> Iterator[Launch]:
    """However the loop ends by its own decision, the state is on the disk before this returns or raises."""
    with ExitStack() as stack:
        stack.enter_context(folder.claimed())
        stack.enter_context(signals.deferred())
        assert g.logdir
        try:
            launch = g.launch = Launch(g.logdir, source)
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

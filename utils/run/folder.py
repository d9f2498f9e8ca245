"""The run's folder during one call of main_loop(): its logs and saves, and the signals and clocks to act on."""

import atexit
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import g
from ..config.inheritance import Use
from ..errors import Failure, log
from ..files import write_text
from ..optim.guard import SpikeError
from . import advice, checkpoint, code, console, provenance, record, room, signals, watch
from .checkpoint import Saved
from .claim import claimed
from .metrics import Metrics, Record, plain_record, to_json
from .options import options_change, progress
from .origin import Origin, release_state
from .room import Kind
from .saver import Saver
from .state import write_state


class Events(NamedTuple):
    """What has happened outside the training itself. All workers see the same."""

    signal: int = 0  # its number
    time_is_up: bool = False  # --stop_after_minutes
    must_save: bool = False  # for --save_minutes, or so that a resume need not tune or merge again


class Folder:
    """Every worker has one, and only the first one's writes. commands/recompute.py has one that compares instead."""

    def __init__(self, by_script: bool = False) -> None:
        self.by_script = by_script  # whether a script has had g.state since setup(), and may have changed it
        self.status = ""  # why the loop has ended
        self.logdir = Path()  # from opened() on
        self.metrics = Metrics(None)
        self.saver = Saver(None, self.metrics)
        self._outcome: dict[str, Any] = {}  # for summary.json. Empty until the last state is on the disk.
        self._saved: tuple[int, int] | None = None  # `step` and `evaluated` of the newest checkpoint
        self._has_attachments = False
        self._n_modules = 0  # len(sys.modules) at the last search for new imports
        self._mirror: Any = None
        self._profiler: Any = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around the loop. Whether that ends normally, on a signal or at a spike, the last state is on the disk."""
        if self.by_script:
            watch.check_still_set_up()
            watch.warn_of_late_args()
        with claimed() as self.logdir, signals.deferred():
            try:
                self._begin()
            except OSError as error:
                remedy = checkpoint.remedy(error, self.logdir)
                raise Failure(f"{self.logdir} cannot be written: {error}. {remedy}") from None
            try:
                yield
                self._finish()
            except SpikeError as spike:
                raise SpikeError(self._stop_at(spike)) from None
            except checkpoint.NotFinite as error:
                raise checkpoint.NotFinite(f"{error}. {advice.roll_back(self.logdir)}") from None
            finally:
                self._close()
            self._say_how_to_go_on()
            if number := int(g.workers.max([signals.pending()])[0]):  # one that came during the last save, too
                raise signals.Interrupted(number)

    def _begin(self) -> None:
        state, o, is_main = g.state, g.options, g.workers.is_main
        self._began_at = self._saved_at = self._step_began_at = time.monotonic()
        if hasattr(g, "folder"):
            g.folder._end_mirror()
        g.folder, g.summary = self, {}
        last_summary = record.read_summary(self.logdir)
        kind = room.open_launch(self.logdir, g.origin, self.by_script)
        takes_up_summary = kind is not Kind.NEW and last_summary.get("step") == state.step
        self._last_speed = last_summary.get("tokens_per_second", 0.0) if takes_up_summary else 0.0  # if no step follows
        if kind is Kind.RESUME:
            self._saved = g.origin.saved["step"], g.origin.saved["evaluated"]
        if is_main:
            self.metrics = Metrics(self.logdir)
            self.metrics.rewind(state.step, state.evaluated)
            self.saver = Saver(self.logdir, self.metrics)
        if o.wandb_project and is_main:
            from .wandb_mirror import Mirror

            self._mirror = Mirror(self.logdir, o, record.run_id(record.read(self.logdir)))
            self.metrics.on_record = self._mirror.log
            atexit.register(self._end_mirror)  # a script may log more after main_loop()
        if kind is Kind.UNSAVED:
            self.save(state.state_dict())
        log.info(f"the run's folder is {self.logdir}")
        self._progress = console.Progress(*progress(), state.tokens, visible=is_main)
        if o.profile and is_main:
            from .profiling import start_profiler

            self._profiler = start_profiler(self.logdir)

    def evaluation_is_due(self) -> bool:
        state, every = g.state, g.options.eval_interval
        if options_change() and watch.has_too_many_spikes():  # the run had stopped, and evaluated after its resume
            return False
        return every > 0 and state.step % every == 0 and state.evaluated < state.step and g.corpus.can_score("valid")

    def next_origin(self) -> Origin:
        """What setup() goes on from where --earlier_options changes the options."""
        self.save(g.state.state_dict())
        g.summary.pop("valid", None)  # other options may score otherwise
        return release_state(self.logdir)

    def poll(self) -> Events:
        """All workers call this between steps. It also raises the error of a save that failed in the background."""
        o = g.options
        self.saver.check()
        now = self._step_began_at = time.monotonic()
        time_is_up = o.stop_after_minutes is not None and now - self._began_at >= 60 * o.stop_after_minutes
        time_to_save = 0 < 60 * o.save_minutes <= now - self._saved_at
        is_just_tuned = g.state.step == 0 and bool(g.state.about.tuned)
        agreed = g.workers.max([signals.pending(), time_is_up, time_to_save or is_just_tuned or self._has_attachments])
        return Events(int(agreed[0]), bool(agreed[1]), bool(agreed[2]))

    def attach(self, name: str, write: Callable[[Path], None]) -> None:
        """Write a folder that appears in this step's checkpoint, or not at all."""
        self._has_attachments = True
        self.saver.attach(name, write)

    def save(self, saved: Saved) -> None:
        """Write a checkpoint in the background, unless the folder has this state already."""
        if self._saved != (saved["step"], saved["evaluated"]):
            self._track_new_imports()
            self.saver.save(saved, g.options.keep)
            self._saved, self._has_attachments = (saved["step"], saved["evaluated"]), False
        self._saved_at = self._step_began_at = time.monotonic()

    def _track_new_imports(self) -> None:
        """A user's code may import more of their files while it trains."""
        has_imported, self._n_modules = len(sys.modules) != self._n_modules, len(sys.modules)
        if has_imported and code.note(g.state.about.environment) and g.workers.is_main:
            with suppress(OSError):  # the save that follows reports a full disk
                code.copy(self.logdir / "code")

    def log(self, record: Record) -> None:
        self.metrics.write(record)

    def log_step(self, record: Record) -> None:
        seconds = time.monotonic() - self._step_began_at
        record = plain_record(record)
        self.log(record)
        o, health, step = g.options, g.state.health, record["step"]
        done, total = progress()
        is_on_schedule = o.log_interval > 0 and (step % o.log_interval == 0 or done >= total)
        has_line = is_on_schedule or step <= o.verbose_log_steps
        self._progress.update(record, seconds, done, total, has_line, extra=g.reducer.extra_losses)
        if self._profiler:
            self._profiler.step()

        had_diverged = health.has_diverged
        watch.note_loss(step, record["loss"], follows_save=self._saved is not None and self._saved[0] == step - 1)
        if health.has_diverged and not had_diverged:
            self.saver.wait()
            log.warning(advice.diagnosis(self.logdir))

    def _finish(self) -> None:
        """Wait for the last save, and settle the status and the outcome."""
        state, saved = g.state, g.state.state_dict()
        self.saver.wait()
        if g.origin.use is Use.NEXT_STRETCH and g.workers.is_main:  # other values have been derived since it began
            provenance.write_config(self.logdir, record.read(self.logdir))
        path = self.logdir / f"checkpoint-{state.step}" / "state.pt"
        # A script may call main_loop(new=False) again, which then resumes from here.
        g.origin = Origin(path, {"step": state.step, "evaluated": state.evaluated}, continues=True)
        if g.options.save_state_fn:
            write_state(saved, Path(g.options.save_state_fn), state.about)
        if self.status in ("finished", "early_stopped") and state.health.has_diverged:
            self.status = "diverged"
        self._outcome = {
            "status": self.status,
            "step": state.step,
            "tokens": state.tokens,
            "tokens_per_second": self._progress.tokens_per_second or self._last_speed,
            "fingerprint": checkpoint.fingerprint(saved),
        }
        g.summary |= self._outcome
        if self.status == "early_stopped":
            best = f"{state.plateau.best_loss or 0:.4f} at step {state.plateau.best_step}"
            log.info(f"stopping early: {state.plateau.since_best} evaluation(s) have not beaten {best}")
        log.info(f"{self.status} at step {state.step}, saved in {path.parent}")

    def _stop_at(self, spike: SpikeError) -> str:
        """Save, and return a message that says why the run stopped and how to go on."""
        by_watchdog = isinstance(spike, watch.LossTooHigh)
        self.status = "loss_too_high" if by_watchdog else "spike"
        try:
            self.save(g.state.state_dict())
            self._finish()
        except checkpoint.NotFinite as error:
            return f"{spike}; {error}. {advice.roll_back(self.logdir)}"
        if g.state.health.has_diverged:
            return f"{spike}; {advice.diagnosis(self.logdir)}"
        remedy = "--loss_watchdog_threshold=none" if by_watchdog else g.state.guard.remedy(g.options)
        was_not_taken = g.options.spike_action == "stop" and not by_watchdog
        inspect = advice.how_to_inspect(g.state.step + 1 if was_not_taken else g.state.step)
        return f"{spike}{inspect}\n  To go on: {advice.command('--resume', f'--logdir={self.logdir}', remedy)}"

    def _say_how_to_go_on(self) -> None:
        health = g.state.health
        if options_change():
            log.warning(watch.how_to_change_options())
            return
        had_better_checkpoint = health.has_risen and health.checkpoint is not None
        fails_later = self.status == "diverged"  # fail_if_diverged() then gives the same message
        if (health.has_diverged or had_better_checkpoint) and not fails_later:
            log.warning(advice.diagnosis(self.logdir))
        if self.status in ("paused", "interrupted") and not health.has_diverged:
            log.info(f"to go on: {advice.command('--resume', f'--logdir={self.logdir}')}")

    def _close(self) -> None:
        self._progress.bar.close()
        if self._profiler:
            self._profiler.stop()
        try:
            self.saver.close()
        finally:
            self.metrics.close()

    def _end_mirror(self) -> None:
        if self._mirror:
            self._mirror.close(self._outcome)

    def conclude(self) -> None:
        """Write summary.json and say the fingerprint, if the run got as far as having one."""
        self.metrics.close()
        self._end_mirror()
        if self._outcome:
            write_summary(self.logdir, g.summary | self._outcome)

    def fail_if_diverged(self) -> None:
        if self.status == "diverged":
            raise Failure(advice.diagnosis(self.logdir))


def flattened(summary: dict[str, Any]) -> dict[str, Any]:
    """Turn the records "valid" and "test" into valid_loss and so on. One from an earlier step is dropped."""
    summary = dict(summary)
    for split in ("valid", "test"):
        scores = summary.pop(split, None)
        if scores and scores["step"] == summary["step"]:
            summary |= {f"{split}_{name}": value for name, value in scores.items() if name not in ("step", "split")}
    return summary


def write_summary(logdir: Path, summary: dict[str, Any]) -> None:
    if g.workers.is_main:
        write_text(logdir / "summary.json", to_json(flattened(summary), indent=1) + "\n")
    log.info(f"fingerprint {summary['fingerprint']}")

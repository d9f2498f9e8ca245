"""One call of main_loop: its folder, its saves and logs, and the signals and clocks that the loop acts on."""

import logging
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import g
from ..errors import Failure
from ..lazy import wandb_mirror
from ..optim.guard import SpikeError
from . import advice, beginning, checkpoint, code, console, folder, origin, plan, record, scripts, signals, start
from .beginning import Kind
from .metrics import Metrics, Record, plain_record
from .origin import Origin
from .profiling import start_profiler
from .saver import Saver
from .state import save_state

log = logging.getLogger("samebits")


class Events(NamedTuple):
    """What has happened outside the training itself. All workers see the same."""

    signal: int  # its number, or 0
    time_is_up: bool  # --stop_after_minutes
    time_to_save: bool  # --save_minutes
    has_attachments: bool  # files that go into this step's checkpoint, such as ReLoRA's after a restart


class _LossTooHigh(SpikeError):
    """--loss_watchdog_threshold stops a run in the same way as the spike guard."""


def _is_too_high(loss: float) -> bool:
    threshold = g.options.loss_watchdog_threshold
    return threshold is not None and not loss <= threshold  # true for nan, too


def note_loss(step: int, loss: float, follows_save: bool) -> None:
    """Update g.state.health. A step that --skip_steps leaves out does not alarm the watchdog."""
    health, o = g.state.health, g.options
    health.observe(step, loss, o.vocab_size, follows_save)
    is_alarming = _is_too_high(loss) and step not in (o.skip_steps or ())
    health.too_high = health.too_high + 1 if is_alarming else 0


class Launch:
    def __init__(self, logdir: Path, source: Origin | None, by_script: bool = False) -> None:
        state, is_main = g.state, g.workers.is_main
        self.logdir = logdir
        self.status = ""  # why the loop ends
        self.scores: dict[str, Record | None] = {}  # each split's last evaluation
        self.outcome: dict[str, Any] = {}  # for summary.json. Empty until the last state is on the disk.
        self.signal = 0
        self.save_is_due = False
        self.started = self.saved_at = time.monotonic()
        self._n_modules = 0  # len(sys.modules) at the last search for new imports
        if earlier := getattr(g, "launch", None):
            earlier.end_mirror()
        last_summary = origin.read_summary(logdir)
        kind = beginning.open_launch(logdir, source, by_script)
        self._last_speed = 0.0  # the summary keeps it if this launch takes no step
        if kind is not Kind.NEW and last_summary.get("step") == state.step:
            self._last_speed = last_summary.get("tokens_per_second", 0.0)
        self.saved = None  # (step, evaluated) of the newest checkpoint
        if source and kind is Kind.RESUME:
            self.saved = source.saved["step"], source.saved["evaluated"]
        g.summary = {}
        g.metrics = Metrics(logdir if is_main else None)
        g.metrics.rewind(state.step, state.evaluated)
        self.mirror = None
        if g.options.wandb_project and is_main:
            self.mirror = wandb_mirror.Mirror(logdir, g.options, record.run_id(record.read(logdir)))
            g.metrics.on_record = self.mirror.log
        self.saver = Saver(logdir, g.metrics, g.options.keep)
        if kind is Kind.UNSAVED:
            self.save()
        log.info(f"the run's folder is {logdir}")
        self.progress = console.Progress(*start.progress(), state.tokens, visible=is_main)
        self.profiler = start_profiler(logdir) if g.options.profile and is_main else None

    @property
    def options_change(self) -> bool:
        """Whether this launch repeats a run that was resumed at this step with other options."""
        return plan.options_change_at(g.options, g.state.step)

    @contextmanager
    def as_resumed(self) -> Iterator[None]:
        """Inside, setup() resumes from this launch's last checkpoint, with the options of the following steps."""
        args, minutes = g.args, g.options.stop_after_minutes
        if minutes is not None:
            minutes = max(0.0, minutes - (time.monotonic() - self.started) / 60)
        g.args = Namespace(**vars(args) | g.state.about["options"])
        g.args.resume, g.args.logdir = True, str(self.logdir)
        g.args.load_state_fn = None
        g.args.stop_after_minutes = minutes
        del g.state, g.reducer  # to free their memory before the next ones are built
        try:
            yield
        finally:
            g.args = args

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
        at_stop = o.stop_at_step is not None and state.step >= o.stop_at_step
        endings = {
            "interrupted": events.signal,
            "finished": done >= total,
            "early_stopped": state.plateau.stops(o),
            "paused": at_stop or events.time_is_up,
        }
        self.status = next((name for name, reached in endings.items() if reached), "")
        on_schedule = state.step > 0 and o.save_interval and state.step % o.save_interval == 0
        just_tuned = state.step == 0 and state.about["tuned"]
        is_best = state.plateau.best_step == state.step
        reasons = self.status, events.time_to_save, events.has_attachments, on_schedule, just_tuned, is_best
        self.save_is_due = any(reasons)
        if not self.status:
            self.watch_loss()
        return bool(self.status)

    def save(self) -> None:
        """Write a checkpoint in the background, unless the folder has this state already."""
        if self.saved != (g.state.step, g.state.evaluated):
            self._track_new_imports()
            self.saver.save(g.state)
            self.saved = g.state.step, g.state.evaluated
        self.saved_at = time.monotonic()

    def _track_new_imports(self) -> None:
        """A user's code may import more of their files while it trains."""
        if len(sys.modules) == self._n_modules:
            return
        self._n_modules = len(sys.modules)
        new_files = code.note(g.state.about["environment"])
        if new_files and g.workers.is_main:
            with suppress(OSError):  # the save that follows reports a full disk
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
        self._watch_health(step, record["loss"])

    def _watch_health(self, step: int, loss: float) -> None:
        health = g.state.health
        had_diverged = health.has_diverged
        saved_step = self.saved[0] if self.saved else None
        note_loss(step, loss, follows_save=saved_step == step - 1)
        if health.has_diverged and not had_diverged:
            self.saver.wait()
            log.warning(advice.diagnosis(self.logdir))

    def watch_loss(self) -> None:
        """The loop calls this before a step, so a resume stops here again unless it has a higher threshold."""
        health, o = g.state.health, g.options
        is_still_too_high = bool(health.recent) and _is_too_high(health.recent[-1])
        if is_still_too_high and health.too_high >= o.loss_watchdog_patience:
            raise _LossTooHigh(
                f"the loss has been above --loss_watchdog_threshold={o.loss_watchdog_threshold:g} for "
                f"{health.too_high} steps, up to step {g.state.step}"
            )

    def finish(self) -> None:
        """Save the last state, and settle the status and the outcome."""
        state, o = g.state, g.options
        self.save()
        self.saver.wait()
        path = self.logdir / f"checkpoint-{state.step}" / "state.pt"
        # A script may call main_loop(new=False) again, which then resumes from here.
        g.origin = Origin(path, {"step": state.step, "evaluated": state.evaluated}, continues=True)
        if o.save_state_fn:
            save_state(state, o.save_state_fn)
        if self.options_change and self.status != "interrupted":
            self.status = "paused"
        if self.status in ("finished", "early_stopped") and state.health.has_diverged:
            self.status = "diverged"
        self.outcome = {
            "status": self.status,
            "step": state.step,
            "tokens": state.tokens,
            "tokens_per_second": self.progress.tokens_per_second or self._last_speed,
            "fingerprint": checkpoint.fingerprint(state.state_dict()),
        }
        g.summary |= self.outcome
        if self.status == "early_stopped":
            best = f"{state.plateau.best_loss or 0:.4f} at step {state.plateau.best_step}"
            log.info(f"stopping early: {state.plateau.since_best} evaluation(s) have not beaten {best}")
        log.info(f"{self.status} at step {state.step}, saved in {path.parent}")

    def fail_if_diverged(self) -> None:
        if self.status == "diverged":
            raise Failure(advice.diagnosis(self.logdir))

    def stop_at(self, spike: SpikeError) -> str:
        """Save, and return a message that says why the run stopped and how to go on."""
        by_watchdog = isinstance(spike, _LossTooHigh)
        self.status = "loss_too_high" if by_watchdog else "spike"
        try:
            self.finish()
        except checkpoint.NotFinite as error:
            return f"{spike}; {error}. {advice.roll_back(self.logdir)}"
        if g.state.health.has_diverged:
            return f"{spike}; {advice.diagnosis(self.logdir)}"
        remedy = "--loss_watchdog_threshold=none" if by_watchdog else g.state.guard.remedy(g.options)
        spike_step = g.state.step
        if g.options.spike_action == "stop" and not by_watchdog:  # that step was not taken
            spike_step += 1
        return f"{spike}{advice.how_to_inspect(spike_step)}\n  To go on: {resume_command(remedy)}"

    def conclude(self) -> None:
        """Write summary.json and say the fingerprint, if the run got as far as having one."""
        self.end_mirror()
        if self.outcome:
            folder.conclude(g.summary | self.outcome | self.scores)

    def end_mirror(self) -> None:
        if self.mirror:
            self.mirror.close(self.outcome)

    def close(self) -> None:
        self.progress.bar.close()
        if self.profiler:
            self.profiler.stop()
        try:
            self.saver.wait()
        finally:
            self.saver.thread.shutdown()
            g.metrics.close()


def resume_command(*flags: str) -> str:
    return advice.command("--resume", f"--logdir={g.logdir}", *flags)


def _say_how_to_go_on(launch: Launch) -> None:
    health = g.state.health
    had_better_checkpoint = health.has_risen and health.checkpoint is not None
    fails_later = launch.status == "diverged"  # fail_if_diverged() then gives the same message
    if (health.has_diverged or had_better_checkpoint) and not fails_later:
        log.warning(advice.diagnosis(launch.logdir))
    if launch.status in ("paused", "interrupted") and not health.has_diverged:
        log.info(f"to go on: {resume_command()}")


@contextmanager
def running(source: Origin | None, by_script: bool = False) -> Iterator[Launch]:
    """Around the loop. Whether that ends normally, on a signal or at a spike, the last state is saved."""
    revisit = origin.revisit_of(g.args)
    if revisit and revisit.checker:  # another run's steps are being computed again
        yield revisit.checker
        return
    with folder.claimed(), signals.deferred():
        assert g.logdir
        try:
            launch = g.launch = Launch(g.logdir, source, by_script)
        except OSError as error:
            raise Failure(f"{g.logdir} cannot be written: {error}. {checkpoint.remedy(error, g.logdir)}") from None
        with closing(launch):
            try:
                yield launch
                launch.finish()
            except SpikeError as spike:
                message = launch.stop_at(spike)
                was_resumed_here = launch.options_change and launch.outcome  # so its repeat goes on, too
                if not was_resumed_here:
                    raise SpikeError(message) from None
            except checkpoint.NotFinite as error:
                raise checkpoint.NotFinite(f"{error}. {advice.roll_back(g.logdir)}") from None
            if not launch.options_change:
                _say_how_to_go_on(launch)
            elif by_script:
                log.warning(scripts.how_to_change_options())
            if number := int(g.workers.max([signals.pending()])[0]):  # one that came during the last save, too
                raise signals.Interrupted(number)

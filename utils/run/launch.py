"""One call of main_loop: its folder, its saves and logs, and the signals and clocks that the loop acts on."""

import logging
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import g
from ..errors import Failure
from ..lazy import wandb_mirror
from ..optim.guard import SpikeError
from . import advice, beginning, checkpoint, code, console, folder, origin, signals, start
from .beginning import Kind
from .metrics import Metrics, Record, plain_record
from .origin import Origin
from .profiling import start_profiler
from .saver import Saver
from .state import save_state

log = logging.getLogger("samebits")


class Events(NamedTuple):
    """What has happened outside the state, as all workers see it."""

    signal: int  # its number, or 0
    time_is_up: bool  # --stop_after_minutes
    time_to_save: bool  # --save_minutes
    files_wait: bool  # for this step's checkpoint, as ReLoRA's do after a restart


class _LossTooHigh(SpikeError):
    """The watchdog stops a run as the guard does."""


def _is_too_high(loss: float) -> bool:
    threshold = g.options.loss_watchdog_threshold
    return threshold is not None and not loss <= threshold  # true for nan, too


def note_loss(step: int, loss: float, follows_save: bool) -> None:
    """In the state's health. A step that --skip_steps leaves out does not alarm the watchdog."""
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
        self.outcome: dict[str, Any] = {}  # once the last state is on the disk
        self.signal = 0
        self.save_is_due = False
        self.started = self.saved_at = time.monotonic()
        self._n_modules = 0  # when the imports were last looked through
        if earlier := getattr(g, "launch", None):
            earlier.end_mirror()
        last_summary = origin.read_summary(logdir)
        kind = beginning.open_launch(logdir, source, by_script)
        self._last_speed = 0.0  # for a launch that takes no step
        if kind is not Kind.NEW and last_summary.get("step") == state.step:
            self._last_speed = last_summary.get("tokens_per_second", 0.0)
        self.saved = None  # the step of the newest checkpoint, and of its last evaluation
        if source and kind is Kind.RESUME:
            self.saved = source.saved["step"], source.saved["evaluated"]
        g.summary = {}
        g.metrics = Metrics(logdir if is_main else None)
        g.metrics.rewind(state.step, state.evaluated)
        self.mirror = wandb_mirror.Mirror(logdir, g.options) if g.options.wandb_project and is_main else None
        self.saver = Saver(logdir, g.metrics, g.options.keep)
        if kind is Kind.UNSAVED:
            self.save()
        log.info(f"the run's folder is {logdir}")
        self.progress = console.Progress(*start.progress(), state.tokens, visible=is_main)
        self.profiler = start_profiler(logdir) if g.options.profile and is_main else None

    @property
    def options_change(self) -> bool:
        """Whether a resume once changed the options at this step. Only a run that is computed again gets here."""
        return g.state.step == getattr(g.options, "options_until", None)

    @contextmanager
    def as_resumed(self) -> Iterator[None]:
        """Inside, setup() goes on from this launch's last checkpoint, as that resume did."""
        args, minutes = g.args, g.options.stop_after_minutes
        if minutes is not None:
            minutes = max(0.0, minutes - (time.monotonic() - self.started) / 60)
        resume = {"resume": True, "logdir": str(self.logdir), "load_state_fn": None, "stop_after_minutes": minutes}
        g.args = Namespace(**vars(args) | g.state.about["options"] | resume)
        del g.state, g.reducer  # before the next ones are built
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
        if not self.status:
            self.watch_loss()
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
        self._watch_health(step, record["loss"])

    def _watch_health(self, step: int, loss: float) -> None:
        health = g.state.health
        had_diverged = health.has_diverged
        note_loss(step, loss, follows_save=self.saved is not None and self.saved[0] == step - 1)
        if health.has_diverged and not had_diverged:
            self.saver.wait()
            log.warning(advice.diagnosis(self.logdir))

    def watch_loss(self) -> None:
        """Between steps, so that a resume stops here again, until it is given another threshold."""
        health, o = g.state.health, g.options
        if health.too_high >= o.loss_watchdog_patience and any(map(_is_too_high, health.recent[-1:])):
            raise _LossTooHigh(
                f"the loss has been above --loss_watchdog_threshold={o.loss_watchdog_threshold:g} for "
                f"{health.too_high} steps, up to step {g.state.step}"
            )

    def finish(self) -> None:
        state, o = g.state, g.options
        self.save()
        self.saver.wait()
        path = self.logdir / f"checkpoint-{state.step}" / "state.pt"
        g.origin = Origin(path, {"step": state.step, "evaluated": state.evaluated}, continues=True)  # for a next loop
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
        log.info(f"{self.status} at step {state.step}, saved in {self.logdir / f'checkpoint-{state.step}'}")

    def fail_if_diverged(self) -> None:
        if self.status == "diverged":
            raise Failure(advice.diagnosis(self.logdir))

    def stop_at(self, spike: SpikeError) -> str:
        """Save, and return the message of the stop."""
        by_watchdog = isinstance(spike, _LossTooHigh)
        self.status = "loss_too_high" if by_watchdog else "spike"
        try:
            self.finish()
        except checkpoint.NotFinite as error:
            return f"{spike}; {error}. {advice.roll_back(self.logdir)}"
        if g.state.health.has_diverged:
            return f"{spike}; {advice.diagnosis(self.logdir)}"
        remedy = "--loss_watchdog_threshold=none" if by_watchdog else g.state.guard.remedy(g.options)
        is_untaken = g.options.spike_action == "stop" and not by_watchdog
        look = advice.how_to_inspect(g.state.step + 1 if is_untaken else g.state.step)
        return f"{spike}{look}\n  To go on: {resume_command(remedy)}"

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
    is_unwell = health.has_diverged or (health.has_risen and health.checkpoint is not None)
    if is_unwell and launch.status != "diverged":  # which fail_if_diverged() reports
        log.warning(advice.diagnosis(launch.logdir))
    if launch.status in ("paused", "interrupted") and not health.has_diverged:
        log.info(f"to go on: {resume_command()}")


@contextmanager
def running(source: Origin | None, by_script: bool = False) -> Iterator[Launch]:
    """However the loop ends by its own decision, the state is on the disk before this returns or raises."""
    if hasattr(g.args, "revisit") and g.args.revisit.checker:  # another folder's steps are being computed again
        yield g.args.revisit.checker
        return
    with ExitStack() as stack:
        stack.enter_context(folder.claimed())
        stack.enter_context(signals.deferred())
        assert g.logdir
        try:
            launch = g.launch = Launch(g.logdir, source, by_script)
        except OSError as error:
            raise Failure(f"{g.logdir} cannot be written: {error}. {checkpoint.remedy(error, g.logdir)}") from None
        stack.callback(launch.close)
        try:
            yield launch
            launch.finish()
        except SpikeError as spike:
            message = launch.stop_at(spike)
            if not (launch.options_change and launch.outcome):
                raise SpikeError(message) from None
        except checkpoint.NotFinite as error:
            raise checkpoint.NotFinite(f"{error}. {advice.roll_back(g.logdir)}") from None
        if not launch.options_change:
            _say_how_to_go_on(launch)
        elif by_script:
            log.warning(start.options_change_here())
        if number := int(g.workers.max([signals.pending()])[0]):
            raise signals.Interrupted(number)

"""The run's folder during one call of main_loop(): its logs and saves, and the signals and clocks to act on."""

import atexit
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import g
from ..config.inheritance import Use
from ..errors import Failure, located, log
from ..optim.guard import LossTooHigh, SpikeError
from ..ownership import NEXT_STEP
from . import advice, checkpoint, code, compute, console, provenance, record, signals, undo, watch
from .checkpoint import Saved
from .claim import claimed
from .launch import Kind, Launch, describe_step
from .metrics import Metrics, Record, plain_record, to_json
from .options import options_change, progress
from .origin import Origin, release_state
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
        self.takes_spare_step = False  # from finish() until that step is undone
        self.logdir = Path()  # from opened() on
        self.metrics = Metrics(None)
        self.saver = Saver(None, self.metrics)
        self._outcome: dict[str, Any] = {}  # for summary.json. Empty until the last state is on the disk.
        self._saved: tuple[int, int] | None = None  # `step` and `evaluated` of the newest checkpoint
        self._has_saved = False
        self._undo = ExitStack()  # of the spare step
        self._has_attachments = False
        self._n_modules = 0  # len(sys.modules) at the last search for new imports
        self._mirror: Any = None
        self._profiler: Any = None

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Around the loop. Whether that ends normally, on a signal or at a spike, the last state is on the disk."""
        if self.by_script:
            watch.check_still_set_up()
            watch.check_args_are_unchanged()
        with claimed() as self.logdir, signals.deferred():
            self._begin()
            try:
                with self._spare_step_undone():
                    yield
                if not self._outcome:  # an edit has left the loop
                    self._save_last(g.state.state_dict())
            except SpikeError as spike:
                raise SpikeError(self._stop_at(spike)) from None
            except checkpoint.NotFinite as error:
                raise checkpoint.NotFinite(f"{error}. {advice.roll_back(self.logdir)}") from None
            finally:
                self._close()
            advice.say_how_to_go_on(self.status, self.logdir)
            if number := int(g.workers.max([signals.pending()])[0]):  # one that came during the last save, too
                raise signals.Interrupted(number)

    def _begin(self) -> None:
        state = g.state
        self._began_at = self._saved_at = self._step_began_at = time.monotonic()
        if hasattr(g, "folder"):
            g.folder._end_mirror()
        g.folder, g.summary = self, {}
        last_summary = record.read_summary(self.logdir)
        self._launch = launch = Launch(self.logdir, self.by_script)
        takes_up_summary = launch.kind is not Kind.NEW and last_summary.get("step") == state.step
        self._last_speed = last_summary.get("tokens_per_second", 0.0) if takes_up_summary else 0.0  # if no step follows
        if launch.kind is Kind.RESUME:
            self._saved = g.origin.saved["step"], g.origin.saved["evaluated"]
        self.metrics = launch.metrics
        self.saver = Saver(self.metrics.logdir, self.metrics)
        launch.write(self._start_outputs)
        if launch.kind is Kind.UNSAVED:
            self.save(state.state_dict())
        if not launch.proof:
            launch.release()
        self._progress = console.Progress(*progress(), state.tokens, visible=g.workers.is_main)

    def _start_outputs(self) -> None:
        o, is_main = g.options, g.workers.is_main
        if o.wandb_project and is_main:
            from .wandb_mirror import Mirror

            self._mirror = Mirror(self.logdir, o, record.run_id(record.read(self.logdir)))
            self.metrics.on_record = self._mirror.log
            atexit.register(self._end_mirror)  # a script may log more after main_loop()
        log.info(f"the run's folder is {self.logdir}")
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
        self._launch.release()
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
        self._launch.release()
        self._has_attachments = True
        self.saver.attach(name, write)

    def save(self, saved: Saved) -> None:
        """Write a checkpoint in the background, unless the folder has this state already."""
        if self._saved != (saved["step"], saved["evaluated"]):
            if self._has_saved:  # a resume holds only one in memory while it proves itself
                self._launch.release()
            self.saver.wait()
            self._launch.write(self._track_new_imports)
            if self._launch.is_untested and g.origin.continues:  # its weights are still the last launch's
                saved = saved | {"environment": g.origin.saved["environment"]}
            if g.workers.is_main:
                self._launch.write(self.saver.save, checkpoint.snapshot(saved), g.options.keep)
            self._saved, self._has_attachments, self._has_saved = (saved["step"], saved["evaluated"]), False, True
        self._saved_at = self._step_began_at = time.monotonic()

    def _track_new_imports(self) -> None:
        """A user's code may import more of their files while it trains."""
        has_imported, self._n_modules = len(sys.modules) != self._n_modules, len(sys.modules)
        if has_imported and (names := code.note(g.state.about.environment)) and g.workers.is_main:
            with suppress(OSError):  # the save that follows reports a full disk
                provenance.add_imports(self.logdir, names)

    def log(self, record: Record) -> None:
        if not self.takes_spare_step:
            record = plain_record(record)
            if "split" in record and not self._outcome:
                self._launch.check(record)
            self._launch.write(self.metrics.write, record)

    def log_text(self, tag: str, text: str) -> None:
        self._launch.write(self.metrics.write_text, tag, g.state.step, text)

    def log_step(self, record: Record) -> None:
        seconds = time.monotonic() - self._step_began_at
        record = plain_record(record)
        if self.takes_spare_step and g.workers.max([False])[0]:  # it has failed on another worker
            return
        follows_save = self._saved is not None and self._saved[0] == record["step"] - 1
        described = describe_step(record) if follows_save else None
        if not self.takes_spare_step:
            self._launch.check(record, described)
        if described:
            self._launch.write(self.saver.add, record["step"] - 1, NEXT_STEP, to_json(described))
        if self.takes_spare_step:
            return
        self.log(record)
        o, health, step = g.options, g.state.health, record["step"]
        done, total = progress()
        is_on_schedule = o.log_interval > 0 and (step % o.log_interval == 0 or done >= total)
        has_line = is_on_schedule or step <= o.verbose_log_steps
        self._progress.flops += (g.state.about.flops_per_batch or 0) * g.state.plateau.segments
        self._progress.update(record, seconds, done, total, has_line, extra=g.reducer.extra_losses)
        if self._profiler:
            self._profiler.step()

        had_diverged = health.has_diverged
        watch.note_loss(record, follows_save)
        if health.has_diverged and not had_diverged:
            self.saver.wait()
            log.warning(advice.diagnosis(self.logdir))

    def finish(self, saved: Saved) -> None:
        """Save. No step would follow that checkpoint for a resume to compare with, so get ready for a spare one."""
        self._save_last(saved)
        if not (self._launch.is_untested or options_change()):
            self._undo.enter_context(undo.undone())
            self.takes_spare_step = True

    @contextmanager
    def _spare_step_undone(self) -> Iterator[None]:
        """The run has ended well by then, so no error in that step changes its outcome."""
        try:
            with self._undo:
                yield
        except Exception as error:
            if not self.takes_spare_step:
                raise
            g.workers.max([True])  # the others ask in log_step()
            log.info(f"a resume will have no step to compare with, since the next one fails: {located(error)}")
        self.takes_spare_step = False

    def _save_last(self, saved: Saved) -> None:
        """Wait for it, and settle the status and the outcome."""
        state = g.state
        self._launch.release()
        self.save(saved)
        self.saver.wait()
        if g.origin.use is Use.NEXT_STRETCH and g.workers.is_main:  # other values have been derived since it began
            provenance.write_config(self.logdir, record.read(self.logdir))
        path = self.logdir / f"checkpoint-{state.step}" / "state.pt"
        # A script may call main_loop(new=False) again, which then resumes from here.
        if self._launch.is_untested and self._launch.kind is Kind.RESUME:
            g.origin = g.origin._replace(damaged={})
        else:
            g.origin = Origin(path, {"step": state.step, "evaluated": state.evaluated}, continues=True)
        if g.options.save_state_fn:
            write_state(saved, Path(g.options.save_state_fn), state.about)
        if self.status in ("finished", "early_stopped") and state.health.has_diverged:
            self.status = "diverged"
        self._outcome = {
            "status": self.status,
            "step": state.step,
            "tokens": state.tokens,
            **compute.size()._asdict(),
            "flops": state.about.flops_per_batch and state.about.flops_per_batch * state.cursor,
            "tokens_per_second": self._progress.tokens_per_second or self._last_speed,
            "fingerprint": checkpoint.fingerprint(saved),
            "exact": g.workers.on_main(lambda: all(launch.get("exact", True) for launch in record.read(self.logdir))),
        }
        g.summary |= self._launch.final_scores | self._outcome
        advice.report_status(self.status, path.parent)

    def _stop_at(self, spike: SpikeError) -> str:
        """Save, and return a message that says why the run stopped and how to go on."""
        self.status = "loss_too_high" if isinstance(spike, LossTooHigh) else "spike"
        try:
            self._save_last(g.state.state_dict())
        except checkpoint.NotFinite as error:
            return f"{spike}; {error}. {advice.roll_back(self.logdir)}"
        return advice.spike_message(spike, self.logdir)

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
            record.write_summary(self.logdir, g.summary | self._outcome)

    def fail_if_diverged(self) -> None:
        if self.status == "diverged":
            raise Failure(advice.diagnosis(self.logdir))

"""Recomputes any step of a run with train.py's own loop, and checks it against the run's log."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from .. import g, run
from ..config.options import Args, Options
from ..errors import Failure
from ..optim.guard import SpikeError
from ..ownership import START
from ..run import checkpoint, next_step, record, watch
from ..run.console import log, quietly
from ..run.logged import Logged, read_lines
from ..run.metrics import Record, plain_record
from ..run.origin import Origin, release_state
from .differences import Differences
from .history import History

_NO_FOLDER = {"logdir": None, "resume": False, "stop_at_step": None, "stop_after_minutes": None, "save_state_fn": None}


class Differs(Failure):
    """A recomputed step differs from the original run's."""


def open_run(train: ModuleType, name: str) -> tuple[History, Options]:
    """Put the run's options under g.args, and refuse bad ones now. Also returns the given ones that change a step."""
    history, given = History(name), vars(g.args)
    g.args = history.args_under(given)
    train.options_setup(Origin(history.folder, run=history.latest))
    return history, history.overrides(given)


class Recomputation(run.Folder):
    """A folder that writes nothing. It compares each result with the run's, and raises Differs at the first mismatch.

    It sets up the run in g from `origin`, and go_to() then takes it forward. All workers do both.
    """

    def __init__(self, train: ModuleType, history: History, origin: Origin, overrides: Options) -> None:
        super().__init__(by_script=True)  # so that the loop leaves the changes of options to go_to()
        self.history, self.differences = history, Differences(history, overrides)
        self.last_record: Record = {}
        self.logged = Logged(read_lines(history.folder))
        self.n_equal_states = 0
        self.expects_evaluations = False  # whether one that the run has logged must happen again
        self._train = train
        self._unlogged: list[int] = []
        self._steps_to_compare = set(g.workers.on_main(history.steps_with_fingerprints))
        is_checkpoint = origin.continues and origin.path.name != START
        self._origin_name = origin.path.parent if is_checkpoint else "its start"
        g.args = Args(**vars(g.args) | _NO_FOLDER)
        vars(g).pop("state", None)
        self._set_up(origin)

    def _set_up(self, origin: Origin) -> None:
        """What was derived, such as the number of threads, is as it was for the next step."""
        self._past_launch = self.history.launch_after(origin.step)
        is_within_launch = origin.continues and self._past_launch["step"] < origin.step
        past = {
            "options": (origin.run or self.history.latest)["options"],
            "resolved": (origin.saved if is_within_launch else record.as_saved(self._past_launch))["resolved"],
            "data": origin.saved["data"] if origin.continues else self.history.data,
        }
        with quietly():
            self._train.setup(origin._replace(run=past))
        self.differences.note(self._past_launch)

    def follow_options(self) -> None:
        if run.options_change():
            self._set_up(release_state(self.history.folder))

    def announce(self, step: int) -> None:
        if step > g.state.step:
            steps = f"steps {g.state.step + 1} to {step}"
            log.info(f"computing {steps} of {self.history.folder} again, from {self._origin_name}")

    def go_to(self, step: int, watched: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """Take the steps up to `step`, inside `watched()`."""
        self._last_step = step
        hidden = None if g.workers.is_main else True
        with tqdm(initial=g.state.step, total=step, unit="step", disable=hidden, leave=False, delay=0.5) as self._bar:
            while (began := g.state.step) < step:
                self.follow_options()
                with watched(), quietly(), suppress(SpikeError):  # the run may have been resumed after such a stop
                    self._train.main_loop(new=False, folder=self)
                self._compare_state()
                if g.state.step == began:
                    raise self.differs(began + 1, "the run took it, and now ends or stops before it")
        if self._unlogged:
            log.warning(
                f"{self.history.folder / 'metrics.jsonl'} has no line in UTF-8 JSON for {len(self._unlogged):,} of "
                f"them, the first being step {self._unlogged[0]}, so those are not checked"
            )
            self._unlogged.clear()

    def differs(self, step: int, finding: str) -> Differs:
        return Differs(f"step {step} differs: {finding}. {self.differences.causes(step)}")

    # What the loop calls.

    @contextmanager
    def opened(self) -> Iterator[None]:
        g.folder, g.summary = self, {}
        with next_step.scratch_folder():
            yield

    def evaluation_is_due(self) -> bool:
        """If a signal interrupted it, the next launch did it, with its own options."""
        following = self.history.launch_after(g.state.step) if run.options_change() else {}
        was_put_off = following.get("step") == g.state.step != following.get("evaluated", g.state.step)
        return not was_put_off and super().evaluation_is_due()

    def poll(self) -> run.Events:
        self._compare_state()  # at the point where the run saved
        return run.Events(time_is_up=g.state.step >= self._last_step)

    def save(self, saved: checkpoint.Saved) -> None:
        pass

    def finish(self, saved: checkpoint.Saved) -> None:
        pass

    def attach(self, name: str, write: Callable[[Path], None]) -> None:
        pass

    def log_text(self, tag: str, text: str) -> None:
        pass

    def log_step(self, record: Record) -> None:
        step = record["step"]
        if self.expects_evaluations and "valid" in self.logged.of_step:
            raise self.differs(step - 1, "the run evaluated after it, and now does not")
        if (launch := self.history.launch_after(step - 1)) is not self._past_launch:
            self._past_launch = launch
            self.differences.note(launch)
        self.logged.go_to(step)
        if "train" not in self.logged.of_step and step <= self.history.last_step:
            self._unlogged.append(step)
        self.last_record = plain_record(record)
        self.log(self.last_record)
        watch.note_loss(self.last_record, follows_save=False)
        self._bar.update()

    def log(self, record: Record) -> None:
        if finding := self.logged.compare(record):
            raise self.differs(record["step"], finding)

    def _compare_state(self) -> None:
        """The log is not enough, because a wrong update shows there only in the next step's loss."""
        step = g.state.step
        if not (self.last_record.get("step") == step and step in self._steps_to_compare):
            return
        self._steps_to_compare.remove(step)
        state = g.state.state_dict()
        then, now = g.workers.on_main(lambda: (self.history.fingerprint_at(step), checkpoint.fingerprint(state)))
        if then is None:  # the run is still training, and has just deleted that checkpoint
            return
        if then != now:
            raise self.differs(step, f"its log is the same, but the state after it has the fingerprint {then} → {now}")
        self.n_equal_states += 1

"""Recomputes any step of a run with train.py's own loop, and checks it against the run's log."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from .. import g, run
from ..config.options import Args
from ..errors import Failure, log
from ..optim.guard import SpikeError
from ..run import checkpoint, code, environment, provenance, record, undo, watch
from ..run.console import quietly
from ..run.logged import Logged, read_lines
from ..run.metrics import Record, plain_record
from ..run.origin import Origin, release_state
from ..text.sources import listed
from .history import History

_NO_FOLDER = {"logdir": None, "resume": False, "stop_at_step": None, "stop_after_minutes": None, "save_state_fn": None}


class Differs(Failure):
    """A recomputed step differs from the original run's."""


class Recomputation(run.Folder):
    """A folder that writes nothing. It compares each result with the run's, and raises Differs at the first mismatch.

    It sets up the run in g from `origin`, and go_to() then takes it forward. All workers do both.
    """

    def __init__(self, train: ModuleType, history: History, origin: Origin, last_step: int) -> None:
        super().__init__(by_script=True)  # so that the loop leaves the changes of options to go_to()
        self._train, self.history, self.logged = train, history, Logged(read_lines(history.folder))
        self.last_record: Record = {}
        self.n_equal_states = 0
        self.expects_evaluations = False  # whether one that the run has logged must happen again
        self._unlike = {"code": set[str](), "machine": set[str]()}  # how this process differs from the run's launches
        self._copies: list[Path] = []  # the folders with those launches' code
        self._unlogged: list[int] = []
        ended = record.read_summary(history.folder).get("step", 0)
        self._steps_to_compare = set(g.workers.on_main(lambda: [*checkpoint.in_folder(history.folder), ended]))
        g.args = Args(**vars(g.args) | _NO_FOLDER)
        vars(g).pop("state", None)
        self._set_up(origin)
        if last_step > origin.step:
            source = origin.path.parent if origin.continues and origin.path.name == "state.pt" else "its start"
            log.info(f"computing steps {origin.step + 1} to {last_step} of {history.folder} again, from {source}")

    def _set_up(self, origin: Origin) -> None:
        """What was derived, such as the number of threads, is as it was for the next step."""
        launch = self.history.launch_after(origin.step)
        is_within_launch = origin.continues and launch["step"] < origin.step
        past = {
            "options": (origin.run or self.history.latest)["options"],
            "resolved": (origin.saved if is_within_launch else record.as_saved(launch))["resolved"],
            "data": origin.saved["data"] if origin.continues else self.history.data,
        }
        with quietly():
            self._train.setup(origin._replace(run=past))
        self._compare_with(launch)

    def _compare_with(self, launch: record.Entry) -> None:
        self._past_launch, o, launches = launch, g.options, self.history.launches
        harmless = set(environment.HARMLESS_IF_PORTABLE if o.portable else ())
        if any("threads" in stretch for stretch in o.earlier_options or ()):  # a launch records only its first number
            harmless.add("threads")
        if o.exact_reduce:
            harmless.add("workers")
        for name, (old, new) in environment.changes(launch["environment"], g.state.about.environment).items():
            remedy = f" (without --exact_reduce, use torchrun --nproc_per_node={old})" if name == "workers" else ""
            if name not in harmless:
                self._unlike["machine"].add(f"{name} {old} → {new}{remedy}")
        copies = provenance.code_copies(self.history.folder, launches[: launches.index(launch) + 1])
        if copies != self._copies:
            self._copies = copies
            edited = code.unlike_copies(copies, {}) if copies[0].is_dir() else ["any file, as the run has no code/"]
            self._unlike["code"].update(edited)

    def findings(self) -> dict[str, str]:
        """For the code and the machine, what differs from the run's."""
        found = {kind: listed(sorted(names), most=10) for kind, names in self._unlike.items()}
        if found["code"] and self._copies[0].is_dir():
            found["code"] += f" (the run's is in {' and '.join(map(str, self._copies))})"
        return found

    def differs(self, step: int, finding: str) -> Differs:
        causes = [f"It differs in its {kind}: {found}" for kind, found in self.findings().items() if found]
        launch = self.history.launch_after(step - 1)
        if launch.get("guessed") or (step == 1 and launch["options"]["init_from"] and not self.history.parent):
            causes.append("The run is older than launches.jsonl, so the options or weights of that step are a guess")
        if not g.options.deterministic or g.device.type == "mps":
            causes.append("The run is not deterministic")
        if given := sorted(f"--{name}" for name in self.history.changed):
            causes.insert(0, f"You gave {', '.join(given)}")
        unknown = "Look for a clock, an unseeded generator, or state that a resume has lost"
        return Differs(f"step {step} differs: {finding}. {'. '.join(causes) or unknown}.")

    def follow_options(self) -> None:
        if run.options_change():
            self._set_up(release_state(self.history.folder))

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
        if steps := self._unlogged:
            which = f"{len(steps):,} of them, the first being step {steps[0]}"
            log.warning(f"{self.history.folder}/metrics.jsonl has no line for {which}, so those are not checked")
            steps.clear()

    def _compare_state(self) -> None:
        """The log is not enough, because a wrong update shows there only in the next step's loss."""
        step = g.state.step
        if self.last_record.get("step") == step and step in self._steps_to_compare:
            self._steps_to_compare.remove(step)
            state = g.state.state_dict()
            then, now = g.workers.on_main(lambda: (self.history.fingerprint_at(step), checkpoint.fingerprint(state)))
            if then not in (now, None):  # None if the run is still training, and has just deleted that checkpoint
                raise self.differs(step, f"its log is the same, but the fingerprint after it is {then} → {now}")
            if then:
                self.n_equal_states += 1

    # What the loop calls.

    def _write_nothing(self, *args: Any, **kwargs: Any) -> None:
        pass

    save = finish = attach = log_text = _write_nothing

    @contextmanager
    def opened(self) -> Iterator[None]:
        g.folder, g.summary = self, {}
        with undo.scratch_folder():
            yield

    def evaluation_is_due(self) -> bool:
        """If a signal interrupted it, the next launch did it, with its own options."""
        following = self.history.launch_after(g.state.step) if run.options_change() else {}
        was_put_off = following.get("step") == g.state.step != following.get("evaluated", g.state.step)
        return not was_put_off and super().evaluation_is_due()

    def poll(self) -> run.Events:
        self._compare_state()  # at the point where the run saved
        return run.Events(time_is_up=g.state.step >= self._last_step)

    def log_step(self, record: Record) -> None:
        step = record["step"]
        if self.expects_evaluations and "valid" in self.logged.of_step:
            raise self.differs(step - 1, "the run evaluated after it, and now does not")
        if (launch := self.history.launch_after(step - 1)) is not self._past_launch:
            self._compare_with(launch)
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

"""The loop's launch and logs while steps are computed again: they compare with the run's, and write nothing."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .. import g
from ..errors import Failure
from ..run import checkpoint, launch, origin
from ..run.metrics import Metrics, Record, plain_record, to_json
from .history import History

# What an edit adds to the log is left out, since it may be a time.
_COMPARED = "loss", "grad_norm", "lr", "tokens", "skipped", "targets"


class Differs(Failure):
    """A step has not come out as it did in the run."""

    def __init__(self, step: int, finding: str) -> None:
        super().__init__(f"step {step} differs: {finding}")
        self.step, self.finding = step, finding


class _ComparedLog(Metrics):
    def __init__(self, history: History) -> None:
        super().__init__(None)
        self._logged = history.logged
        self.agreeing: set[tuple[int, str]] = set()  # steps and splits

    def write(self, record: Record) -> None:
        for part in record.get("parts", ()):
            self.write(part)
        step, split = record["step"], record.get("split", "train")
        if then := self._logged.get((step, split)):
            now = json.loads(to_json({name: record[name] for name in _COMPARED if name in record and name in then}))
            if changes := [f"{name} {then[name]} → {value}" for name, value in now.items() if value != then[name]]:
                where = "" if split == "train" else f"in the evaluation on {split}, "
                raise Differs(step, where + ", ".join(changes))
            self.agreeing.add((step, split))


class Checker:
    """It has what main_loop uses of a Launch, and of its `saver`. A loop that uses more must add that here."""

    def __init__(self, history: History) -> None:
        self._history = history
        self.logs = _ComparedLog(history)
        self.status = ""
        self.scores: dict[str, Record | None] = {}
        self.saver = self
        self.bar: Any = None
        self.last_record: Record = {}
        self.agreeing_states = 0
        self._kept = set(g.workers.on_main(self._steps_with_fingerprints))
        self._no_evaluation_at: int | None = None

    def _steps_with_fingerprints(self) -> list[int]:
        folder = self._history.folder
        return [*checkpoint.in_folder(folder), origin.read_summary(folder).get("step", 0)]

    def take_over_logs(self) -> None:
        g.metrics, g.summary = self.logs, {}

    @contextmanager
    def without_evaluation_at(self, step: int | None) -> Iterator[None]:
        self._no_evaluation_at, interval = step, g.options.eval_interval
        try:
            yield
        finally:
            g.options.eval_interval = interval

    def log(self, record: Record, seconds: float) -> None:
        self.last_record = record = plain_record(record)
        self.logs.write(record)
        launch.note_loss(record["step"], record["loss"], follows_save=False)
        if record["step"] == self._no_evaluation_at:
            g.options.eval_interval = 0
        self.bar.update()

    def agree_on_events(self) -> launch.Events:
        self.compare_state()  # the loop is now where it would save
        return launch.Events(signal=0, time_is_up=False, time_to_save=False, files_wait=False)

    def compare_state(self) -> None:
        """With the run's checkpoint, if it has one here. The log shows an update only in the next step's loss."""
        step = g.state.step
        if step not in self._kept or self.last_record.get("step") != step:
            return
        self._kept.remove(step)
        state = g.state.state_dict()
        then, now = g.workers.on_main(lambda: (self._history.fingerprint_at(step), checkpoint.fingerprint(state)))
        if then is None:  # rotated away meanwhile
            return
        if then != now:
            raise Differs(step, f"its log is the same, but the state after it has the fingerprint {then} → {now}")
        self.agreeing_states += 1

    def watch_loss(self) -> None:
        """Where the watchdog stopped the run, its log ends."""

    def save(self) -> None:
        """Nothing is written."""

    def attach(self, *_: Any) -> None:
        """Nor are ReLoRA's files."""

"""Stand-ins for the loop's Launch and Metrics while steps are recomputed.

They write nothing. They compare each result with the original run's, and raise Differs at the first mismatch.
"""

import json
from typing import Any

from .. import g
from ..errors import Failure
from ..run import checkpoint, launch
from ..run.metrics import Metrics, Record, plain_record, to_json
from .history import History

# Fields that a user's edit adds to the log are not compared, since they may be timings.
_COMPARED = "loss", "grad_norm", "lr", "tokens", "skipped", "targets"


class Differs(Failure):
    """A recomputed step differs from the original run's."""

    def __init__(self, step: int, finding: str) -> None:
        super().__init__(f"step {step} differs: {finding}")
        self.step, self.finding = step, finding


class _ComparedLog(Metrics):
    def __init__(self, history: History) -> None:
        super().__init__(None)
        self._logged = history.logged
        self.agreeing: set[tuple[int, str]] = set()  # (step, split) of each record that matched

    def write(self, record: Record) -> None:
        for part in record.get("parts", ()):
            self.write(part)
        step, split = record["step"], record.get("split", "train")
        logged = self._logged.get((step, split))
        if not logged:
            return
        compared = {name: record[name] for name in _COMPARED if name in record and name in logged}
        now = json.loads(to_json(compared))  # as metrics.jsonl would have it, with null for nan
        changes = [f"{name} {logged[name]} → {value}" for name, value in now.items() if value != logged[name]]
        if changes:
            where = "" if split == "train" else f"in the evaluation on {split}, "
            raise Differs(step, where + ", ".join(changes))
        self.agreeing.add((step, split))


class _NoSaver:
    def attach(self, *_: Any) -> None:
        """Drop the files that a ReLoRA restart would add to the next checkpoint."""


class Checker:
    """launch.running() gives this to main_loop() in place of a Launch.

    It does not inherit from Launch, whose methods write to the run's folder. If you make main_loop() use another
    member of Launch, add it here too.
    """

    def __init__(self, history: History) -> None:
        self.status = ""
        self.scores: dict[str, Record | None] = {}
        self.saver = _NoSaver()

        # The rest is for Recomputation.
        self.logs = _ComparedLog(history)
        self.bar: Any = None
        self.no_evaluation_at: int | None = None
        self.last_record: Record = {}
        self.agreeing_states = 0
        self._history = history
        self._steps_to_compare = set(g.workers.on_main(history.steps_with_fingerprints))

    def log(self, record: Record, seconds: float) -> None:
        record = plain_record(record)
        self.last_record = record
        self.logs.write(record)
        launch.note_loss(record["step"], record["loss"], follows_save=False)
        if record["step"] == self.no_evaluation_at:
            g.options.eval_interval = 0  # Recomputation restores it
        self.bar.update()

    def agree_on_events(self) -> launch.Events:
        self.compare_state()  # the loop calls this at the point where it would save
        return launch.Events(signal=0, time_is_up=False, time_to_save=False, has_attachments=False)

    def watch_loss(self) -> None:
        """Not needed: if the loss watchdog stopped the run, there are no later steps to recompute."""

    def save(self) -> None:
        """Nothing is written."""

    def compare_state(self) -> None:
        """Compare g.state with the run's fingerprint for this step, if it has one.

        The log is not enough, because a wrong update shows there only in the next step's loss.
        """
        step = g.state.step
        was_recomputed = self.last_record.get("step") == step
        if not (was_recomputed and step in self._steps_to_compare):
            return
        self._steps_to_compare.remove(step)
        state = g.state.state_dict()
        then, now = g.workers.on_main(lambda: (self._history.fingerprint_at(step), checkpoint.fingerprint(state)))
        if then is None:  # the run is still training, and has just deleted that checkpoint
            return
        if then != now:
            raise Differs(step, f"its log is the same, but the state after it has the fingerprint {then} → {now}")
        self.agreeing_states += 1

"""A run's past, as its folder tells it: who took each step with which options, and what came out. It only reads."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from .. import ownership
from ..errors import Refusal
from ..run import checkpoint, code, origin, provenance, record
from ..run.checkpoint import Damaged, Saved
from ..run.metrics import Record, read_records
from ..run.origin import Origin

log = logging.getLogger("samebits")


class PastLaunch(NamedTuple):
    step: int  # that it went on from
    saved: Saved  # its options and data, as a checkpoint has them
    environment: dict[str, Any]
    code: list[Path]  # the folders with copies of its source files. The last one that has a file holds.
    had_evaluated: bool = True  # whether the evaluation at `step` was done before it began


class History:
    def __init__(self, name: str) -> None:
        self.folder = folder = Path(name)
        _check_is_run(folder)
        self._entries = record.read(folder)
        self._start_entry = record.first_with_parent(self._entries)  # of the launch that wrote start-state.pt
        self.launches = [self._launch(number) for number in range(len(self._entries))]
        self.before_record: list[PastLaunch] = []  # those of `launches` that are known from checkpoints only
        self.lost_launches: set[int] = set()  # the steps from which a launch went on whose options are unknown
        is_whole = self._start_entry or (self._entries and self._entries[0]["step"] == 0)
        if not is_whole:
            self._add_launches_before_record()
        if not self.launches:
            raise Refusal(f"{folder} has neither {ownership.RECORD} nor a checkpoint. Name a run that has trained.")

    def _launch(self, number: int) -> PastLaunch:
        entry = self._entries[number]
        copies = provenance.code_copies(self.folder, self._entries[: number + 1])
        had_evaluated = entry.get("evaluated", entry["step"]) == entry["step"]
        return PastLaunch(entry["step"], record.as_saved(entry), entry.get("environment", {}), copies, had_evaluated)

    def _add_launches_before_record(self) -> None:
        """The first release kept no record, but each checkpoint has its launch's options and the steps of all resumes.

        A lone checkpoint with resumes [10, 20] tells of the launch at step 20, and that those at 0 and 10 are lost.
        """
        known: dict[int, PastLaunch] = {}
        launch_steps = {0}
        for step, folder in checkpoint.in_folder(self.folder).items():
            with suppress(Damaged):
                saved = checkpoint.read(folder / "state.pt")
                launch_steps.update(saved["resumes"])
                if not self.launches or step <= self.launches[0].step:
                    began = max(saved["resumes"], default=0)
                    about = {key: saved[key] for key in ("options", "resolved", "data")} | {"step": began}
                    known[began] = PastLaunch(began, about, code.without(saved["environment"]), [self.folder / "code"])
        self.before_record = list(known.values())
        self.launches = self.before_record + self.launches
        self.lost_launches = launch_steps - {launch.step for launch in self.launches}

    def launch_after(self, step: int) -> PastLaunch:
        """The launch that took the next step. One that fell back on an older checkpoint replaced the earlier ones."""
        return next((launch for launch in reversed(self.launches) if launch.step <= step), self.launches[0])

    def is_recorded(self, step: int) -> bool:
        """Whether the folder tells the options and the weights with which the step was taken. Since the first
        release, it always does."""
        has_lost_weights = self.launch_after(0).saved["options"]["init_from"] and not self._start_entry
        if step == 1 and has_lost_weights:
            return False
        launch_steps = {0, *self.lost_launches, *(launch.step for launch in self.launches)}
        return max(began for began in launch_steps if began < max(1, step)) not in self.lost_launches

    @cached_property
    def logged(self) -> dict[tuple[int, str], Record]:
        """By step and split. A step's own line has the split "train"."""
        path = self.folder / "metrics.jsonl"
        try:
            lines = [line for _, line in read_records(path)] if path.exists() else []
        except OSError as error:
            raise Refusal(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None
        logged: dict[tuple[int, str], Record] = {}
        for line in lines:
            if isinstance(line["step"], int):
                place = line["step"], line.get("split", "train")
                logged[place] = logged.get(place, {}) | line  # an edit may log a second line for a step
        return logged

    @cached_property
    def last_step(self) -> int:
        steps = [step for step, _ in self.logged]
        return max([*steps, *checkpoint.in_folder(self.folder), self.launches[-1].step])

    @cached_property
    def first_step(self) -> int:
        """The step of the earliest state that can be had."""
        return step_of(self.beginning)

    @cached_property
    def beginning(self) -> Origin | None:
        """What the run began with, or else its oldest checkpoint. None stands for new weights from the seed."""
        try:
            if self._start_entry:
                path = self.folder / ownership.START
                return Origin(path, checkpoint.read(path), not self._start_entry["parent"]["weights_only"])
            first_logged = min((step for step, split in self.logged if split == "train"), default=1)
            if first_logged > 1:
                raise Refusal(f"{self.folder} began at step {first_logged - 1}, with a state that it has not kept")
            weights = self.launch_after(0).saved["options"]["init_from"]
            return origin.weights_at(Path(weights)) if weights else None
        except Refusal as error:
            if oldest := next(self.checkpoints(), None):
                log.warning(f"{error}; so the steps before {oldest.path.parent} cannot be had again")
                return oldest
            raise

    def checkpoints(self, first: int = 0, last: int | None = None, newest_first: bool = False) -> Iterator[Origin]:
        """The good ones between these steps. A live run may rotate one away at any time."""
        for step, folder in sorted(checkpoint.in_folder(self.folder).items(), reverse=newest_first):
            if first <= step and (last is None or step <= last):
                try:
                    yield Origin(folder / "state.pt", checkpoint.read(folder / "state.pt"), continues=True)
                except Damaged as error:
                    log.warning(f"{error}; passing over it")

    def nearest_to(self, step: int) -> Origin | None:
        """The latest kept state at or before the step. If there is none, the earliest that there is."""
        return next(self.checkpoints(last=step, newest_first=True), None) or self.beginning

    def fingerprint_at(self, step: int) -> str | None:
        if kept := next(self.checkpoints(step, step), None):
            return checkpoint.fingerprint(kept.saved)
        summary = origin.read_summary(self.folder)
        return summary.get("fingerprint") if summary.get("step") == step else None

    def check_has_state(self, step: int, flag: str) -> None:
        if step > self.last_step:
            raise Refusal(f"{flag}: {self.folder} has only come to step {self.last_step}. Give a lower --at_step.")
        if any(at <= step for at in checkpoint.in_folder(self.folder)) or step >= self.first_step:
            return
        parent = self._start_entry and self._start_entry["parent"]["path"]
        remedy = f"Give a later step, or go to its parent, {parent}" if parent else "Give a later step"
        raise Refusal(f"{flag}: the earliest state of {self.folder} is that after step {self.first_step}. {remedy}.")


def step_of(source: Origin | None) -> int:
    return source.saved["step"] if source and source.continues else 0


def _check_is_run(folder: Path) -> None:
    part = ownership.part_of_run(folder)
    if part and not ownership.is_run(folder):
        step = part.name.removeprefix("checkpoint-")
        at_step = f", with --at_step={step}" if step.isdecimal() else ""
        raise Refusal(f"{folder} is a part of a run. Name the run's folder, {part.parent}{at_step}.")
    if not ownership.is_run(folder):
        problem = "is not a run's folder" if folder.exists() else "does not exist"
        raise Refusal(f"{folder} {problem}. Name the --logdir of a run.")

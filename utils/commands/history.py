"""Reads a run's past from its folder: the options of each launch, the logged results, and the saved states.

A launch is one start or resume of the run. Nothing here writes.
"""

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
    step: int  # the number of steps that were done when it began
    saved: Saved  # its options and data, as a checkpoint has them
    environment: dict[str, Any]
    code: list[Path]  # folders with copies of its source files; later folders override earlier ones
    had_evaluated: bool = True  # whether the evaluation at `step` was done before it began


class History:
    def __init__(self, name: str) -> None:
        self.folder = folder = Path(name)
        _check_is_run(folder)
        self._entries = record.read(folder)
        self._start_entry = record.first_with_parent(self._entries)  # of the launch that wrote start-state.pt
        self.launches = [self._launch(number) for number in range(len(self._entries))]
        # These two are for runs of the first release, which wrote no launches.jsonl.
        self.before_record: list[PastLaunch] = []  # those of `launches` that are known only from checkpoints
        self.lost_launches: set[int] = set()  # the steps at which launches with unknown options began
        is_recorded_from_step_0 = bool(self._entries) and self._entries[0]["step"] == 0
        if not (self._start_entry or is_recorded_from_step_0):
            self._add_launches_before_record()
        if not self.launches:
            raise Refusal(f"{folder} has neither {ownership.RECORD} nor a checkpoint. Name a run that has trained.")

    def _launch(self, number: int) -> PastLaunch:
        entry = self._entries[number]
        copies = provenance.code_copies(self.folder, self._entries[: number + 1])
        had_evaluated = entry.get("evaluated", entry["step"]) == entry["step"]
        return PastLaunch(entry["step"], record.as_saved(entry), entry.get("environment", {}), copies, had_evaluated)

    def _add_launches_before_record(self) -> None:
        """Each checkpoint has the options of the launch that saved it, and the steps of all resumes before it.

        So a lone checkpoint with resumes [10, 20] describes the launch at step 20. Those at 0 and 10 are lost.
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
                    environment = code.without(saved["environment"])
                    known[began] = PastLaunch(began, about, environment, [self.folder / "code"])
        self.before_record = list(known.values())
        self.launches = self.before_record + self.launches
        self.lost_launches = launch_steps - {launch.step for launch in self.launches}

    def launch_after(self, step: int) -> PastLaunch:
        """The launch that took the step after this one.

        The latest one wins: a launch that resumed from an older checkpoint has redone the steps after it.
        """
        for launch in reversed(self.launches):
            if launch.step <= step:
                return launch
        return self.launches[0]

    def is_recorded(self, step: int) -> bool:
        """Whether the step's options and initial weights are known. Only the first release's runs may lack them."""
        began_with_weights = self.launch_after(0).saved["options"]["init_from"]
        if step == 1 and began_with_weights and not self._start_entry:
            return False
        launch_steps = {0, *self.lost_launches, *(launch.step for launch in self.launches)}
        launch_step = max((began for began in launch_steps if began < step), default=0)
        return launch_step not in self.lost_launches

    @cached_property
    def logged(self) -> dict[tuple[int, str], Record]:
        """(step, split) -> its line of metrics.jsonl. A training step has the split "train"."""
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
        """The step of the earliest state that the run still has."""
        return step_of(self.beginning)

    @cached_property
    def beginning(self) -> Origin | None:
        """What the run began with or, if that is gone, its oldest checkpoint."""
        try:
            return self._initial_state()
        except Refusal as error:
            oldest = next(self.checkpoints(), None)
            if oldest is None:
                raise
            log.warning(f"{error}; so the steps before {oldest.path.parent} cannot be computed again")
            return oldest

    def _initial_state(self) -> Origin | None:
        """None stands for new weights from the seed."""
        if self._start_entry:
            path = self.folder / ownership.START
            return Origin(path, checkpoint.read(path), continues=not self._start_entry["parent"]["weights_only"])
        first_logged = min((step for step, split in self.logged if split == "train"), default=1)
        if first_logged > 1:
            raise Refusal(f"{self.folder} began at step {first_logged - 1}, with a state that it has not kept")
        weights = self.launch_after(0).saved["options"]["init_from"]
        return origin.weights_at(Path(weights)) if weights else None

    def checkpoints(self, up_to: int | None = None, newest_first: bool = False) -> Iterator[Origin]:
        """The good ones, each read only when it is asked for."""
        for step in sorted(checkpoint.in_folder(self.folder), reverse=newest_first):
            if up_to is not None and step > up_to:
                continue
            if kept := self.checkpoint_at(step):
                yield kept

    def checkpoint_at(self, step: int) -> Origin | None:
        """None if it is missing or damaged. A run that is still training may delete one at any time."""
        folder = checkpoint.in_folder(self.folder).get(step)
        if folder is None:
            return None
        try:
            return Origin(folder / "state.pt", checkpoint.read(folder / "state.pt"), continues=True)
        except Damaged as error:
            log.warning(f"{error}; passing over it")
            return None

    def nearest_to(self, step: int) -> Origin | None:
        """The latest saved state at or before the step. If there is none, the earliest state of all."""
        return next(self.checkpoints(up_to=step, newest_first=True), None) or self.beginning

    def steps_with_fingerprints(self) -> list[int]:
        return [*checkpoint.in_folder(self.folder), origin.read_summary(self.folder).get("step", 0)]

    def fingerprint_at(self, step: int) -> str | None:
        if kept := self.checkpoint_at(step):
            return checkpoint.fingerprint(kept.saved)
        summary = origin.read_summary(self.folder)
        return summary.get("fingerprint") if summary.get("step") == step else None

    def check_has_state(self, step: int, flag: str) -> None:
        if step > self.last_step:
            raise Refusal(f"{flag}: {self.folder} has only come to step {self.last_step}. Give a lower --at_step.")
        has_earlier_checkpoint = any(saved <= step for saved in checkpoint.in_folder(self.folder))
        if has_earlier_checkpoint or step >= self.first_step:
            return
        remedy = "Give a later step"
        if self._start_entry and self._start_entry["parent"]["path"]:
            remedy += f", or go to its parent, {self._start_entry['parent']['path']}"
        raise Refusal(f"{flag}: the earliest state of {self.folder} is that after step {self.first_step}. {remedy}.")


def step_of(source: Origin | None) -> int:
    return source.saved["step"] if source and source.continues else 0


def _check_is_run(folder: Path) -> None:
    if ownership.is_run(folder):
        return
    if part := ownership.part_of_run(folder):
        step = part.name.removeprefix("checkpoint-")
        at_step = f", with --at_step={step}" if step.isdecimal() else ""
        raise Refusal(f"{folder} is a part of a run. Name the run's folder, {part.parent}{at_step}.")
    problem = "is not a run's folder" if folder.exists() else "does not exist"
    raise Refusal(f"{folder} {problem}. Name the --logdir of a run.")

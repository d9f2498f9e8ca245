"""Comparing the results of steps that are computed again with the lines that a run has logged for them."""

import json
from collections.abc import Iterator
from pathlib import Path

from ..errors import Refusal
from .metrics import Record, read_records, to_json

# Fields that a user's edit adds to the log are not compared, since they may be timings.
_COMPARED = "loss", "grad_norm", "grad_checksum", "lr", "tokens", "skipped", "targets"


def read_lines(logdir: Path) -> Iterator[Record]:
    """Those of metrics.jsonl, in their order. A training step's has the split "train"."""
    path = logdir / "metrics.jsonl"
    try:
        for _, line in read_records(path) if path.exists() else ():
            if isinstance(line["step"], int):
                yield {"split": "train"} | line
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}. Check its permissions.") from None


def changed_fields(logged: Record, record: Record) -> dict[str, str]:
    """Name -> "loss 2.5 → 2.6", for each field that both have, and in which they differ."""
    compared = {name: record[name] for name in _COMPARED if name in record and name in logged}
    now = json.loads(to_json(compared))  # as metrics.jsonl would have it, with null for nan
    return {name: f"{name} {logged[name]} → {value}" for name, value in now.items() if value != logged[name]}


class Logged:
    """Goes through a log's lines, in step with the loop."""

    def __init__(self, lines: Iterator[Record]) -> None:
        self.of_step: dict[str, Record] = {}  # split -> the line of the present step, until it has been compared
        self.n_equal = {"steps": 0, "evaluations": 0}
        self._lines = lines
        self._next = next(lines, None)

    def go_to(self, step: int) -> None:
        self.of_step = {}
        while (line := self._next) and line["step"] <= step:
            if line["step"] == step:  # an edit may log a second line for a step
                self.of_step[line["split"]] = self.of_step.get(line["split"], {}) | line
            self._next = next(self._lines, None)

    def compare(self, record: Record) -> str:
        """What differs from the logged line of this step or evaluation. Empty if nothing does, or there is none."""
        for part in record.get("parts", ()):
            if finding := self.compare(part):
                return finding
        split = record.get("split", "train")
        logged = self.of_step.pop(split, None)
        if not logged:
            return ""
        if changed := changed_fields(logged, record):
            where = "" if split == "train" else f"in the evaluation on {split}, "
            return where + ", ".join(changed.values())
        self.n_equal["steps" if split == "train" else "evaluations"] += 1
        return ""

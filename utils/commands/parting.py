"""Where two runs part, by their logs and by the checkpoints that both have.

A log can be late: a change in the last bit of a weight may take many steps to reach a loss.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Refusal, log
from ..run import checkpoint
from ..run.checkpoint import Saved
from ..run.environment import differences
from . import states
from .runs import Run


class _Pair(NamedTuple):
    """Both runs' checkpoints of one step."""

    step: int
    ours: Saved
    theirs: Saved


def in_both(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The differences in the keys that both have. An older release wrote fewer."""
    shared = [key for key in ours if key in theirs]
    return differences({key: ours[key] for key in shared}, {key: theirs[key] for key in shared})


def parting(a: Run, b: Run) -> list[str]:
    """The first line names the earliest difference. The others give the rest of the evidence."""
    logged_at, in_logs = _in_logs(a, b)
    equal, unequal = _in_checkpoints(a, b)
    state_step = unequal.step if unequal else _in_summaries(a, b)

    if state_step is not None and (state_step, False) < logged_at:
        after = f"after step {equal.step} and " if equal and equal.step < state_step else ""
        evidence = f"checkpoint-{state_step} differs" if unequal else "their fingerprints differ"
        lines = [f"the runs part {after}at or before step {state_step}: {evidence}"]
        lines.append(f"their logs first differ at {in_logs}" if in_logs else "their logs show no difference")
    else:
        lines = [f"the runs part at {in_logs}" if in_logs else _agreement(a, b)]

    if unequal:
        before = f"checkpoint-{equal.step} is still equal" if equal else "no earlier one can be compared"
        lines.append(f"in checkpoint-{unequal.step} ({before}):")
    elif equal:
        lines.append(f"the checkpoints that both have are equal in fingerprint, up to checkpoint-{equal.step}")
    else:
        lines.append("they have no good checkpoint of the same step")
    if shown := unequal or equal:
        lines += [f"  {line}" for line in states.report(shown.ours, shown.theirs)]
    return lines


def _in_logs(a: Run, b: Run) -> tuple[tuple[float, bool], str]:
    """The first line that differs: its step and whether it comes after that step's update, and its description."""
    places = [(step, "") for step in a.steps.keys() & b.steps.keys()]
    places += a.evaluations.keys() & b.evaluations.keys()
    for step, split in sorted(places, key=lambda place: (place[0], place[1] == "test", place[1])):  # as they are logged
        ours, theirs = (run.evaluations[step, split] if split else run.steps[step] for run in (a, b))
        if changed := in_both(ours, theirs):
            place = f"step {step}, in the evaluation on {split}" if split else f"step {step}"
            values = ", ".join(f"{name} {x} | {y}" for name, (x, y) in changed.items())
            return (step, bool(split)), f"{place}: {values}"
    return (math.inf, False), ""


def _agreement(a: Run, b: Run) -> str:
    steps = a.steps.keys() & b.steps.keys()
    evaluations = a.evaluations.keys() & b.evaluations.keys()
    if not steps:
        return "the runs have no step in common"
    line = f"the runs agree on all {len(steps):,} steps that they share, and on {len(evaluations):,} evaluation(s)"
    if a.steps.keys() != b.steps.keys():
        line += f"; they end at steps {max(a.steps)} | {max(b.steps)}"
    return line


def _in_summaries(a: Run, b: Run) -> int | None:
    """The step at which both runs ended, if their fingerprints differ. Those outlast deleted checkpoints."""
    ours, theirs = a.json("summary.json"), b.json("summary.json")
    changed = in_both(ours, theirs)
    return ours["step"] if "fingerprint" in changed and "step" not in changed else None


def _in_checkpoints(a: Run, b: Run) -> tuple[_Pair | None, _Pair | None]:
    """The last pair with equal fingerprints before the first with unequal ones, and that one.

    Bisection could miss the first, because a difference can vanish again: rounding may absorb it.
    """
    ours, theirs = checkpoint.in_folder(a.folder), checkpoint.in_folder(b.folder)
    equal = None
    for step in sorted(ours.keys() & theirs.keys()):
        if pair := _read(step, ours[step] / "state.pt", theirs[step] / "state.pt"):
            if checkpoint.fingerprint(pair.ours) != checkpoint.fingerprint(pair.theirs):
                return equal, pair
            equal = pair
    return equal, None


def _read(step: int, ours: Path, theirs: Path) -> _Pair | None:
    try:
        return _Pair(step, checkpoint.read(ours), checkpoint.read(theirs))
    except Refusal as error:  # it is damaged, or a run that is still training has just deleted it
        log.warning(f"checkpoint-{step} is passed over: {error}")
        return None

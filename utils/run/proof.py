"""A resume shows that it computes what the last launch computed, or it does not go on.

The evidence is each step that the log has beyond the checkpoint, and the checkpoint's next-step.json. Where there is
none, the recorded conditions decide.
"""

from pathlib import Path
from typing import Any

from .. import g
from ..config.flags import BUDGETS, WARMUPS, names
from ..errors import Refusal, log
from ..files import read_json
from ..ownership import NEXT_STEP
from . import changes
from .logged import Logged, changed_fields, read_lines
from .metrics import Record

# Options that cannot change the next gradient. The first kind change a step only through its logged rate, if at all.
_OF_THE_RATE = {"lr", "min_lr_ratio", "eta_min", "scheduler", "decay_fraction", *WARMUPS, *BUDGETS}
_OF_THE_RATE |= {"evals_per_epoch", "max_eval_steps", *(name for name in names("Run") if name.startswith("eval_"))}
_OF_THE_UPDATE = {"wd", "param_groups", "mom", "adam_beta1", "adam_beta2", "adam_epsilon", "lamb_floor", "clip", "ema"}
_OF_THE_UPDATE |= {"optim_args", *names("Spikes and plateaus")}


class Proof:
    """All workers call its methods. The first one has the evidence, and its verdict holds for all."""

    def __init__(self, logdir: Path) -> None:
        origin, step = g.origin, g.state.step
        self.is_pending = True
        self.is_exact = True
        self.new_options = changes.new_options()
        self._first_step = step + 1
        self._next_step = read_json(logdir / f"checkpoint-{step}" / NEXT_STEP)
        self._then = origin.saved["environment"] if origin.continues else read_json(logdir / "environment.json")
        lines: list[Record] = []  # in memory, because the file may be rewound before all are compared
        g.workers.on_main(lambda: lines.extend(line for line in read_lines(logdir) if line["step"] >= step))
        self._last_step = max((line["step"] for line in lines if line["split"] == "train"), default=0)
        self._logged = Logged(iter(lines))
        self._logged.go_to(step)
        if self._last_step > self._first_step and not self.new_options:
            log.info(f"steps {self._first_step} to {self._last_step} are in the log, and are compared as they come")

    def check(self, record: Record, described: dict[str, Any] | None = None) -> None:
        """Take in a step or an evaluation. `described` is next_step.describe() of a step that follows a checkpoint."""
        self.is_pending, self.is_exact = g.workers.on_main(lambda: self._judge(record, described or {}))

    def _judge(self, record: Record, described: dict[str, Any]) -> tuple[bool, bool]:
        """Whether more steps are to be compared, and whether the run is still exact."""
        step = record["step"]
        if "split" in record:
            finding = "" if self.new_options else self._logged.compare(record)
            return self._differs(step, finding) if finding else (True, True)

        self._logged.go_to(step)
        expected = self._next_step if step == self._first_step else {}
        line = self._logged.of_step.get("train") or expected.get("line")
        if not line:
            return (True, True) if step < self._last_step else self._by_conditions()
        fields = changed_fields(line, record)
        tensor = _first_changed(expected.get("tensors", {}), described.get("tensors", {}))
        finding = ", ".join([*fields.values(), *tensor])
        if finding:
            return self._judge_difference(step, set(fields), finding)
        if step < self._last_step and not self.new_options:
            return True, True
        steps = f"step {step} has" if step == self._first_step else f"steps {self._first_step} to {step} have"
        log.info(f"this resume is exact: {steps} the bits that the last launch computed")
        return False, True

    def _judge_difference(self, step: int, fields: set[str], finding: str) -> tuple[bool, bool]:
        """New options may change the first step on purpose. So may an evaluation that a signal had put off."""
        new, evaluated = self.new_options, g.state.evaluated
        was_put_off = step == self._first_step and self._next_step.get("evaluated", evaluated) != evaluated
        has_other_gradient = bool(fields - {"lr", "skipped"})
        if has_other_gradient:
            batch_has_grown = was_put_off and "tokens" in fields
            may_be_meant = batch_has_grown or bool(new - _OF_THE_RATE - _OF_THE_UPDATE)
        elif new & _OF_THE_UPDATE or (new & _OF_THE_RATE and "lr" in fields):
            log.info(f"this resume is exact: step {step} has the gradient that the last launch computed")
            return False, True
        else:
            may_be_meant = was_put_off or bool(new - _OF_THE_RATE)
        if may_be_meant:
            return self._by_conditions(f"step {step} cannot be compared, as options or an evaluation have changed it")
        return self._differs(step, finding)

    def _differs(self, step: int, finding: str) -> tuple[bool, bool]:
        problem = f"step {step} differs from the last launch's: {finding}"
        if conditions := changes.conditions(self._then, harmless_too=True):
            return _other_bits(f"{problem}. What has changed: {'; '.join(conditions)}", "Undo that")
        return _other_bits(
            f"{problem}. Nothing that the run records has changed",
            "Look for state that is not saved (--verify_resume), a clock, an unseeded generator or a faulty machine",
        )

    def _by_conditions(self, reason: str = "this resume has no step to compare with") -> tuple[bool, bool]:
        if conditions := changes.conditions(self._then):
            return _other_bits(f"{reason}, and the bits may differ: {'; '.join(conditions)}", "Undo that")
        code = "the code" if "script" in self._then else "your own files (an earlier release's source is not compared)"
        log.info(f"{reason}, but the machine and {code} are the last launch's")
        return False, True


def _other_bits(problem: str, remedy: str) -> tuple[bool, bool]:
    o = g.options
    has_no_promise = not o.deterministic or g.device.type == "mps"
    if not (o.allow_other_bits or has_no_promise):
        raise Refusal(f"{problem}. {remedy}, or add --allow_other_bits to go on with other bits.")
    log.warning(f"{problem}. The run goes on, and is no longer exact")
    return False, False


def _first_changed(then: dict[str, int], now: dict[str, int]) -> list[str]:
    return [f"first in {name}" for name in now if then.get(name, now[name]) != now[name]][:1]

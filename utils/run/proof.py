"""A resume shows that it computes what the last launch computed, or it does not go on.

The evidence is each step that the log has beyond the checkpoint, and the checkpoint's next-step.json. Where there is
none, the recorded conditions decide.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import g
from ..config import stretches
from ..config.flags import BUDGETS, SHAPE, STRETCHED, WARMUPS, names
from ..config.inheritance import Use
from ..config.options import recorded
from ..errors import Refusal, log
from ..files import read_json
from ..imports import ROOT, read_source
from ..ownership import NEXT_STEP
from . import code, environment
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
        self.new_options = new_options()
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
        """Take in a step or an evaluation. `described` is describe_step() of a step that follows a checkpoint."""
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
        if changed := conditions(self._then, harmless_too=True):
            return _other_bits(f"{problem}. What has changed: {'; '.join(changed)}", "Undo that")
        return _other_bits(
            f"{problem}. Nothing that the run records has changed",
            "Look for state that is not saved (--verify_resume), a clock, an unseeded generator or a faulty machine",
        )

    def _by_conditions(self, reason: str = "this resume has no step to compare with") -> tuple[bool, bool]:
        if changed := conditions(self._then):
            return _other_bits(f"{reason}, and the bits may differ: {'; '.join(changed)}", "Undo that")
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


def report_changes(run: dict[str, Any]) -> None:
    if g.origin.continues:
        _report_changed_options(g.origin.saved)
        is_new_run = g.origin.use not in (Use.RESUME, Use.NEXT_STRETCH)  # a resume measures instead
        if is_new_run and (named := conditions(g.origin.saved["environment"])):
            log.info(f"the bits may differ from those of the run that this one comes from: {'; '.join(named)}")
    else:
        log.info(f"{g.args.logdir} has no checkpoint yet, so its run starts again from step 0")
        _report_changed_options(run)


def _report_changed_options(saved: dict[str, Any]) -> None:
    for name, new in recorded(g.options).items():
        old = saved["resolved"].get(name, new)
        if old != new and name not in (*SHAPE, "bpe", "earlier_options"):
            log.info(f"changed: {name} {old} → {new}")


def new_options() -> set[str]:
    """Those in which this resume differs from the last launch, and that may change a step."""
    run, step = g.origin.described or {}, g.state.step
    now = g.state.about.given | {"micro_batch_size": g.options.micro_batch_size}
    was, now = (stretches.with_paths_of(now, options) for options in (run["options"], now))
    changed = {name for name in STRETCHED if now[name] != was[name]}
    spelt_out = {name for name in changed if was[name] is None and now[name] == run["resolved"][name]}
    if stretches.ahead(was, step) != stretches.ahead(now, step):
        changed.add("earlier_options")
    if _has_new_device():
        changed.add("device")
    return changed - spelt_out - set(names("Sampling and scoring"))


def _has_new_device() -> bool:
    saved = g.origin.saved
    return g.origin.continues and bool(g.options.device) and saved["environment"]["device"] != g.device.type


def conditions(then: dict[str, Any], harmless_too: bool = False) -> list[str]:
    """Each way in which this launch's machine, variables, script or code differ from the environment `then`."""
    o, now = g.options, g.state.about.environment
    left_out = {"threads"}  # an option: a resume restores it, or the user changes it on purpose
    if _has_new_device():
        left_out |= {"device", "hardware", "variables"}
    if o.portable and not harmless_too:
        left_out |= environment.HARMLESS_IF_PORTABLE
    if o.exact_reduce and not harmless_too:
        left_out.add("workers")
    changed = environment.changes(then, now)
    named = [f"{name} {old} → {new}" for name, (old, new) in changed.items() if name not in left_out]

    edited = edited_files(then, now) if "code" in then else []
    if "script" not in then:  # an earlier release's run. This one has other source, and is tested to keep its bits.
        edited = [name for name in edited if name in then.get("code_paths", {})]
    named += [f"{name} was edited" for name in edited[:10]]
    if len(edited) > 10:
        named.append(f"so were {len(edited) - 10} more files")
    return named


def edited_files(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The files in which two environments differ. One that the new launch is yet to import is read from the disk."""
    hashes = dict(now["code"])
    for name in was["code"].keys() - hashes.keys():
        path = Path(was.get("code_paths", {}).get(name, ROOT / name))
        with suppress(OSError):
            if path.is_file():
                hashes[name] = code.short_hash(read_source(path))
    return sorted(name for name in was["code"] | hashes if was["code"].get(name) != hashes.get(name))

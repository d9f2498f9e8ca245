"""--compare: where two runs or two checkpoints part, and why. ranking.py has the tables of runs."""

import difflib
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import g
from ..errors import Refusal, log
from ..run import checkpoint
from ..run.console import show
from ..run.environment import differences
from . import states
from .ranking import check_table, tabulate
from .runs import Run, read_runs

# When it shows: a step's line comes before its checkpoint, and that before its evaluation. Then its description.
_Finding = tuple[float, str]


def compare(train: ModuleType) -> None:
    o = g.options
    check_table(o, o)
    paths = [Path(name) for name in o.compare]
    not_runs = [path for path in paths if not (path / "metrics.jsonl").exists()]
    if any(path.is_file() or (path / "state.pt").exists() for path in not_runs):
        if len(paths) != 2 or not_runs != paths or o.table:
            raise Refusal(
                "--compare takes either runs, or exactly two checkpoints and no --table: "
                "--compare A/checkpoint-N B/checkpoint-N"
            )
        return _compare_checkpoints(paths)
    runs = read_runs(paths)
    if len(runs) < 2:
        raise Refusal("--compare needs two runs or more: --compare RUN RUN")
    if len(runs) == 2:
        _compare_runs(*runs)
    tabulate(runs, o.table)


def _compare_checkpoints(paths: list[Path]) -> None:
    try:
        a, b = (checkpoint.read(path / "state.pt" if path.is_dir() else path) for path in paths)
    except checkpoint.Damaged as error:
        raise Refusal(f"{error}. Check the path, or name another checkpoint.") from None
    show(f"{paths[0]} | {paths[1]}")
    _show_section("state", states.report(a, b))
    _show_fingerprints(checkpoint.fingerprint(a), checkpoint.fingerprint(b))
    _show_section("options", _sides(a["resolved"], b["resolved"]))
    _show_section("environment", _environment(a["environment"], b["environment"]))
    _show_section("code", _sides(a["environment"].get("code", {}), b["environment"].get("code", {})))


def _compare_runs(a: Run, b: Run) -> None:
    show(f"{a.folder} | {b.folder}")
    notes: list[str] = []
    findings = sorted(filter(None, [_in_logs(a, b), _in_states(a, b, notes)]))
    for number, (_, finding) in enumerate(findings):
        show(f"they also differ {finding}" if number else f"the runs part {finding}")
    if not findings:
        steps, lines = len(a.steps.keys() & b.steps.keys()), len(a.lines.keys() & b.lines.keys())
        agreement = f"agree on all {steps:,} steps that they share, and on {lines - steps:,} evaluation(s)"
        show(f"the runs {agreement if steps else 'have no step in common'}")
    for note in notes:
        show(note)
    _show_fingerprints(a.summary.get("fingerprint"), b.summary.get("fingerprint"))
    _show_section("options", _sides(a.options, b.options))
    _show_section("environment", _environment(a.environment, b.environment))

    ours, theirs = a.folder / "code", b.folder / "code"
    names = {path.relative_to(root) for root in (ours, theirs) for path in root.rglob("*")}
    sources = sorted(name for name in names if name.suffix in (".py", ".yaml"))
    edits = [line for name in sources for line in _file_diff(ours / name, theirs / name)]
    for run in (a, b):  # code/ has only the first launch's files
        for launch in run.launches:
            if launch["code_folder"] not in (None, "code"):
                where = f"at step {launch['step']}; see {run.folder / launch['code_folder']}"
                edits += [f"{run.folder} was resumed with an edited {name} {where}" for name in launch["code"]]
    _show_section("code", edits)
    show("")


def _in_logs(a: Run, b: Run) -> _Finding | None:
    for (step, split), line in a.lines.items():
        if changed := ", ".join(_in_both(line, b.lines.get((step, split), {}))):
            if split == "train":
                return step - 0.25, f"at step {step}: {changed}"
            return step + 0.25, f"at step {step}, in the evaluation on {split}: {changed}"
    return None


def _in_states(a: Run, b: Run, notes: list[str]) -> _Finding | None:
    """A log can be late: a change in the last bit of a weight may take many steps to reach a loss.

    Bisection could miss the first checkpoint that differs, because rounding may absorb a difference again.
    `notes` gets a difference that has not reached the weights, such as in the count of evaluations since the best.
    """
    ours, theirs = checkpoint.in_folder(a.folder), checkpoint.in_folder(b.folder)
    after = ""
    for step in sorted(ours.keys() & theirs.keys()):
        try:
            x, y = checkpoint.read(ours[step] / "state.pt"), checkpoint.read(theirs[step] / "state.pt")
        except Refusal as error:  # it is damaged, or a run that is still training has just deleted it
            log.warning(f"checkpoint-{step} is passed over: {error}")
            continue
        if checkpoint.fingerprint(x) != checkpoint.fingerprint(y):
            return step, "\n  ".join([f"{after}at or before step {step}, in checkpoint-{step}:", *states.report(x, y)])
        if not notes and (lines := states.report(x, y, only_shared=True)):
            notes.append("\n  ".join([f"outside the fingerprint, checkpoint-{step} differs in:", *lines]))
        after = f"after step {step} and "
    last = a.summary.get("step")  # its fingerprint outlasts the checkpoint
    if last and last == b.summary.get("step") and a.summary.get("fingerprint") != b.summary.get("fingerprint"):
        return last, f"{after}at or before step {last}, in their fingerprints"
    return None


def _sides(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    says_nothing: Any = ({}, None), (None, {})  # an empty dict, whose other side has a line for each entry
    changed = differences(ours, theirs)
    return [f"{name}: {x} | {y}" for name, (x, y) in changed.items() if (x, y) not in says_nothing]


def _in_both(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    """As _sides(), in the keys that both have. An older release wrote fewer."""
    shared = ours.keys() & theirs.keys()
    return _sides({key: ours[key] for key in shared}, {key: theirs[key] for key in shared})


def _environment(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    if not (ours and theirs):
        return ["not recorded for both"]
    ignored = "code", "code_paths", "imported_later", "command", "git_diff"
    return _in_both({name: value for name, value in ours.items() if name not in ignored}, theirs)


def _file_diff(*paths: Path) -> list[str]:
    """The lines of a unified diff. A missing file counts as empty."""
    old, new = (path.read_text("utf-8", "replace").splitlines() if path.is_file() else [] for path in paths)
    return list(difflib.unified_diff(old, new, str(paths[0]), str(paths[1]), n=1, lineterm=""))


def _show_fingerprints(ours: str | None, theirs: str | None) -> None:
    show(f"fingerprints: {ours or 'none yet'} | {theirs or 'none yet'}{' (equal)' if ours and ours == theirs else ''}")


def _show_section(title: str, lines: list[str]) -> None:
    show("\n  ".join([f"{title}:", *lines]) if lines else f"{title}: the same")

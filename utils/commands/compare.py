"""--compare: where two runs or two checkpoints differ and why. ranking.py has the tables of runs."""

from pathlib import Path
from types import ModuleType
from typing import Any

from .. import g
from ..errors import Refusal
from ..run import checkpoint
from ..run.console import show
from ..run.environment import differences
from ..text.sources import listed
from . import states, table
from .differences import file_diff
from .parting import in_both, parting
from .ranking import tabulate
from .runs import Run, read_runs


def _sides(changed: dict[str, tuple[Any, Any]]) -> list[str]:
    says_nothing: Any = ({}, None), (None, {})  # an empty dict, whose other side has a line for each entry
    return [f"{name}: {sides[0]} | {sides[1]}" for name, sides in changed.items() if sides not in says_nothing]


def code_diff(a: Path, b: Path) -> list[str]:
    """The diff of the source files in two folders."""
    names = {path.relative_to(root) for root in (a, b) for path in root.rglob("*") if path.suffix in (".py", ".yaml")}
    return [line for name in sorted(names) for line in file_diff(a / name, b / name)]


def _later_edits(run: Run) -> list[str]:
    """The edits that resumes brought. code/ has only the first launch's files, so its diff does not show them."""
    lines = []
    for launch in run.launches:
        if launch["code_folder"] not in (None, "code"):
            where = f"at step {launch['step']}; see {run.folder / launch['code_folder']}"
            lines += [f"{run.folder} was resumed with an edited {name} {where}" for name in launch["code"]]
    return lines


def _show_histories(runs: list[Run]) -> None:
    as_typed = {str(run.folder.absolute()): run.folder for run in runs}
    for run in runs:
        if fork := run.fork:
            show(f"{run.folder} forks from {as_typed.get(fork['path'], fork['path'])} after step {fork['step']}")
        if not run.is_exact:
            steps = listed([f"step {step}" for step in run.inexact_steps]) or "an unrecorded step"
            show(f"{run.folder} is not exact: it went on with other bits after {steps}, under --allow_other_bits")


def _show_fingerprints(ours: str, theirs: str) -> None:
    note = " (equal)" if ours == theirs and ours != "none yet" else ""
    show(f"fingerprints: {ours} | {theirs}{note}")


def _show_section(title: str, lines: list[str]) -> None:
    show(f"{title}:" if lines else f"{title}: the same")
    for line in lines:
        show(f"  {line}")


def _environment(ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    if not (ours and theirs):
        return ["not recorded for both"]
    ignored = "code", "code_paths", "imported_later", "command", "git_diff"
    return _sides(in_both({name: value for name, value in ours.items() if name not in ignored}, theirs))


def compare_two(a: Run, b: Run) -> None:
    show(f"{a.folder} | {b.folder}")
    _show_histories([a, b])
    show("\n".join(parting(a, b)))
    _show_fingerprints(*(run.json("summary.json").get("fingerprint", "none yet") for run in (a, b)))
    _show_section("options", _sides(differences(a.options, b.options)))
    _show_section("environment", _environment(a.json("environment.json"), b.json("environment.json")))
    _show_section("code", code_diff(a.folder / "code", b.folder / "code") + _later_edits(a) + _later_edits(b))


def _compare_checkpoints(paths: list[Path]) -> None:
    try:
        a, b = (checkpoint.read(path / "state.pt" if path.is_dir() else path) for path in paths)
    except checkpoint.Damaged as error:
        raise Refusal(f"{error}. Check the path, or name another checkpoint.") from None
    show(" | ".join(map(str, paths)))
    show(f"steps: {a['step']} | {b['step']}")
    _show_section("state", states.report(a, b))
    _show_fingerprints(checkpoint.fingerprint(a), checkpoint.fingerprint(b))
    _show_section("options", _sides(differences(a["resolved"], b["resolved"])))
    _show_section("environment", _environment(a["environment"], b["environment"]))
    edited = list(differences(a["environment"].get("code", {}), b["environment"].get("code", {})))
    _show_section("code", [listed(edited)] if edited else [])


def compare(train: ModuleType) -> None:
    table.check(g.options, g.options)
    paths = [Path(name) for name in g.options.compare]
    not_runs = [path for path in paths if not (path / "metrics.jsonl").exists()]
    if files := [path for path in not_runs if path.is_file() or (path / "state.pt").exists()]:
        if len(paths) != 2 or not_runs != paths:
            raise Refusal(
                f"{files[0]} is not a run's folder. --compare takes either runs, or exactly two checkpoints: "
                "--compare A/checkpoint-N B/checkpoint-N"
            )
        if g.options.table:
            raise Refusal("--table has a row for each run, and these are checkpoints. Leave it out.")
        _compare_checkpoints(paths)
        return

    runs = read_runs(g.options.compare)
    if len(runs) < 2:
        raise Refusal("--compare needs two runs or more: --compare RUN RUN")
    if len(runs) == 2:
        compare_two(*runs)
        show("")
        tabulate(runs, g.options.table)
    else:
        report(runs, g.options.table)


def report(runs: list[Run], table_file: str | None) -> None:
    _show_histories(runs)
    tabulate(runs, table_file)

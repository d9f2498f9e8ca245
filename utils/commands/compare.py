"""--compare: where two runs part and why, or a table of a sweep."""

import difflib
import math
import statistics
from pathlib import Path
from typing import Any

from .. import g
from ..errors import Refusal
from ..run import checkpoint
from ..run.console import show, show_table
from ..run.environment import differences
from ..run.record import read as read_launches
from .runs import Run, by_seed, fork_of, read_run


def parting(a: Run, b: Run) -> str:
    """The first step or evaluation that both runs have, and in which they differ."""
    steps = a.steps.keys() & b.steps.keys()
    evaluations = a.evaluations.keys() & b.evaluations.keys()
    pairs = {(step, ""): (a.steps[step], b.steps[step]) for step in steps}
    pairs |= {key: (a.evaluations[key], b.evaluations[key]) for key in evaluations}
    for step, split in sorted(pairs, key=lambda key: (key[0], key[1] == "test", key[1])):
        if changed := differences(*pairs[step, split]):
            place = f"step {step}, in the evaluation on {split}" if split else f"step {step}"
            return f"the runs part at {place}: " + ", ".join(_sides(changed, "{} {} | {}"))
    if not steps:
        return "the runs have no step in common"
    line = f"the runs agree on all {len(steps):,} steps that they share, and on {len(evaluations):,} evaluation(s)"
    if a.steps.keys() != b.steps.keys():
        line += f"; they end at steps {max(a.steps)} | {max(b.steps)}"
    return line


def _sides(changed: dict[str, tuple[Any, Any]], layout: str) -> list[str]:
    return [layout.format(name, *values) for name, values in changed.items()]


def code_diff(a: Path, b: Path) -> list[str]:
    def lines(path: Path) -> list[str]:
        return path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []

    names = {p.relative_to(root) for root in (a, b) for p in root.rglob("*") if p.suffix in (".py", ".yaml")}
    diffs = (
        difflib.unified_diff(lines(a / n), lines(b / n), str(a / n), str(b / n), n=1, lineterm="")
        for n in sorted(names)
    )
    return [line for diff in diffs for line in diff]


def _later_edits(run: Run) -> list[str]:
    """code/ has the first launch's files. The record has the later edits, and a checkpoint the last hashes."""
    lines, named = [], set()
    for launch in read_launches(run.folder):
        if launch["code_folder"] not in (None, "code"):
            where = f"at step {launch['step']}; see {run.folder / launch['code_folder']}"
            lines += [f"{run.folder} was resumed with an edited {name} {where}" for name in launch["code"]]
            named.update(launch["code"])
    try:
        newest = checkpoint.newest_good(run.folder)
    except Refusal:
        newest = None
    first = run.json("environment.json").get("code", {})
    last = newest[1]["environment"]["code"] if newest else {}
    edited = [name for name in first if last.get(name, first[name]) != first[name] and name not in named]
    return lines + [f"{run.folder} was resumed with an edited {name}, of which it has no copy" for name in edited]


def _show_forks(runs: list[Run]) -> None:
    named = {str(run.folder.absolute()): run.folder for run in runs}
    for run in runs:
        if fork := fork_of(run):
            show(f"{run.folder} forks from {named.get(fork.parent, fork.parent)} after step {fork.step}")


def compare_two(a: Run, b: Run) -> None:
    show(f"{a.folder} | {b.folder}")
    _show_forks([a, b])
    show(parting(a, b))
    prints = [run.json("summary.json").get("fingerprint", "none yet") for run in (a, b)]
    are_equal = prints[0] == prints[1] != "none yet"
    show(f"fingerprints: {' | '.join(prints)}{' (equal)' if are_equal else ''}")
    ignored = "code", "code_paths", "command", "git_diff"
    environments = [{k: v for k, v in run.json("environment.json").items() if k not in ignored} for run in (a, b)]
    sections = {
        "options": _sides(differences(a.options, b.options), "{}: {} | {}"),
        "environment": _sides(differences(*environments), "{}: {} | {}"),
        "code": code_diff(a.folder / "code", b.folder / "code") + _later_edits(a) + _later_edits(b),
    }
    for title, lines in sections.items():
        show("\n  ".join([f"{title}:", *lines]) if lines else f"{title}: the same")


def _best_step(run: Run) -> int | None:
    """Since the weights of its mix last changed: before, the loss was another mean."""
    changes = [stretch["until_step"] for stretch in run.options.get("earlier_options") or () if "mix" in stretch]
    steps = [step for step in run.valid if step > max(changes, default=-1)]
    return min(steps or run.valid, key=run.valid.__getitem__, default=None)


def _differing_options(runs: list[Run]) -> list[str]:
    names = list({name: None for run in runs for name in run.options})
    return [name for name in names if any(run.options.get(name) != runs[0].options.get(name) for run in runs)]


def tabulate(runs: list[Run]) -> None:
    """Best first."""
    names = _differing_options(runs)
    rows = [["run", *names, "steps", "best valid loss", "at step"]]
    bests = [(run, _best_step(run)) for run in runs]
    for run, best in sorted(bests, key=lambda pair: math.inf if pair[1] is None else pair[0].valid[pair[1]]):
        result = ["-", "-"] if best is None else [f"{run.valid[best]:.4f}", str(best)]
        options = [str(run.options.get(name, "-")) for name in names]
        rows.append([str(run.folder), *options, str(max(run.steps, default=0)), *result])
    show_table(rows)


def _tabulate_seeds(groups: list[list[Run]]) -> None:
    """Best first. The standard deviation is the sample's, with n - 1."""
    names = [name for name in _differing_options([group[0] for group in groups]) if name != "seed"]
    rows = []
    for group in groups:
        losses = [run.valid[best] for run in group if (best := _best_step(run)) is not None]
        mean = statistics.fmean(losses) if losses else math.inf
        spread = f"{statistics.stdev(losses):.4f}" if len(losses) > 1 else "-"
        steps = sorted({max(run.steps, default=0) for run in group})
        row = [", ".join(str(run.folder) for run in group), *(str(group[0].options.get(name, "-")) for name in names)]
        row += [", ".join(map(str, steps)), str(len(losses)), f"{mean:.4f}" if losses else "-", spread]
        rows.append((mean, row))
    header = ["runs that differ only in seed", *names, "steps", "n", "mean best valid loss", "standard deviation"]
    show_table([header, *(row for _, row in sorted(rows))])


def compare() -> None:
    runs = [read_run(name) for name in g.options.compare]
    if len(runs) < 2:
        raise Refusal("--compare needs two runs or more: --compare RUN RUN")
    if len(runs) == 2:
        compare_two(*runs)
        show("")
    else:
        _show_forks(runs)
    tabulate(runs)
    if len(groups := by_seed(runs)) < len(runs):
        show("")
        _tabulate_seeds(groups)

"""--compare: where two runs part and why, or a table of a sweep."""

import difflib
import json
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from .. import g
from ..errors import Refusal
from ..run.console import show
from ..run.environment import differences
from ..run.metrics import Record, read_records


class Run(NamedTuple):
    folder: Path
    options: dict[str, Any]  # given and derived
    steps: dict[int, Record]
    valid: dict[int, float]

    def json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return {}


def read_run(name: str) -> Run:
    folder = Path(name)
    try:
        given, _, derived = (folder / "config.yaml").read_text(encoding="utf-8").partition("\n# Derived:\n")
        options = yaml.safe_load("\n".join(line[2:] for line in derived.splitlines())) or {}
        options = yaml.safe_load(given) | options
        records = [record for _, record in read_records(folder / "metrics.jsonl")]
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise Refusal(
            f"{name} is not a run's folder ({error}). Name one that has config.yaml and metrics.jsonl."
        ) from None
    steps = {record["step"]: record for record in records if "split" not in record}
    valid = {r["step"]: r["loss"] for r in records if r.get("split") == "valid" and r["loss"] is not None}
    return Run(folder, options, steps, valid)


def parting(a: Run, b: Run) -> str:
    shared = sorted(a.steps.keys() & b.steps.keys())
    for step in shared:
        if changed := differences(a.steps[step], b.steps[step]):
            return f"the runs part at step {step}: " + ", ".join(f"{k} {x} | {y}" for k, (x, y) in changed.items())
    if not shared:
        return "the runs have no step in common"
    line = f"the runs agree on all {len(shared):,} steps that they share"
    return line if a.steps.keys() == b.steps.keys() else f"{line}; they end at steps {max(a.steps)} | {max(b.steps)}"


def code_diff(a: Path, b: Path) -> list[str]:
    def lines(path: Path) -> list[str]:
        return path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []

    names = {p.relative_to(root) for root in (a, b) for p in root.rglob("*") if p.suffix in (".py", ".yaml")}
    diffs = (
        difflib.unified_diff(lines(a / n), lines(b / n), str(a / n), str(b / n), n=1, lineterm="")
        for n in sorted(names)
    )
    return [line for diff in diffs for line in diff]


def compare_two(a: Run, b: Run) -> None:
    show(f"{a.folder} | {b.folder}\n{parting(a, b)}")
    prints = [run.json("summary.json").get("fingerprint", "none yet") for run in (a, b)]
    show(f"fingerprints: {' | '.join(prints)}" + " (equal)" * (prints[0] == prints[1] != "none yet"))
    ignored = "code", "command", "git_diff"
    environments = [{k: v for k, v in run.json("environment.json").items() if k not in ignored} for run in (a, b)]
    sections = {
        "options": [f"{k}: {x} | {y}" for k, (x, y) in differences(a.options, b.options).items()],
        "environment": [f"{k}: {x} | {y}" for k, (x, y) in differences(*environments).items()],
        "code": code_diff(a.folder / "code", b.folder / "code"),
    }
    for title, lines in sections.items():
        show(f"{title}:" + ("".join(f"\n  {line}" for line in lines) or " the same"))


def tabulate(runs: list[Run]) -> None:
    """Best first."""
    names = list({name: None for run in runs for name in run.options})
    names = [name for name in names if any(run.options.get(name) != runs[0].options.get(name) for run in runs)]
    rows = [["run", *names, "steps", "best valid loss", "at step"]]
    for run in sorted(runs, key=lambda run: min(run.valid.values(), default=float("inf"))):
        best = min(run.valid, key=run.valid.__getitem__, default=None)
        result = ["-", "-"] if best is None else [f"{run.valid[best]:.4f}", str(best)]
        rows.append(
            [str(run.folder), *(str(run.options.get(n, "-")) for n in names), str(max(run.steps, default=0)), *result]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        show("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def compare() -> None:
    runs = [read_run(name) for name in g.options.compare]
    if len(runs) < 2:
        raise Refusal("--compare needs two runs or more: --compare RUN RUN")
    if len(runs) == 2:
        compare_two(*runs)
        show("")
    tabulate(runs)

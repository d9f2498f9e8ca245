"""The tables of --compare and --sweep, on the screen and in the file of --table."""

import csv
import io
import math
import re
import statistics
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..run import outputs
from ..run.console import printable, show, show_table
from .runs import FREE_AMONG_SEEDS, Run, by_seed, grouped, measure_of

Row = dict[str, Any]  # column -> a number, a text, or None
_MEASURES = {"bits_per_byte": "bits per byte", "loss": "valid loss"}


def best_step(run: Run) -> int | None:
    """The loss of a --mix is a weighted mean, so only the evaluations since the weights last changed count."""
    losses = run.valid("loss")
    mix_changes = [entry["until_step"] for entry in run.options.get("earlier_options") or () if "mix" in entry]
    comparable = [step for step in losses if step > max(mix_changes, default=-1)]
    return min(comparable or losses, key=losses.__getitem__, default=None)


def _final(run: Run, measure: str) -> float:
    """inf unless the run has ended well, so that no other run ranks above one that has."""
    return run.valid(measure).get(run.last_step, math.inf) if run.has_ended_well else math.inf


def _of_run(run: Run, measure: str) -> Row:
    row = {"run": str(run.folder), **run.differs, "steps": run.last_step, "status": run.status}
    for name in (measure, "loss"):
        row[f"final {_MEASURES[name]}"], _ = _mean_and_deviation([_final(run, name)])
    best = best_step(run)
    row[f"best {_MEASURES[measure]}"] = None if best is None else run.valid(measure).get(best)
    return row | {"at step": best, "parameters": run.summary.get("parameters"), "FLOPs": run.summary.get("flops")}


def _mean_and_deviation(scores: list[float]) -> tuple[float | None, float | None]:
    """If a seed has no final score, there is no mean: that of the others would flatter them."""
    if not (scores and all(map(math.isfinite, scores))):
        return None, None
    return statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else None


def _about_seeds(group: list[Run]) -> Row:
    folders = ", ".join(str(run.folder) for run in group)
    if len(folders) > 40 and len(group) > 1:
        folders = f"{group[0].folder} and {len(group) - 1} more"
    return {
        "runs that differ only in seed": folders,
        **{name: value for name, value in group[0].differs.items() if name not in FREE_AMONG_SEEDS},
        "steps": ", ".join(map(str, sorted({run.last_step for run in group}))),
        "status": ", ".join(f"{n} {status}" for status, n in Counter(run.status for run in group).items()),
    }


def _over_seeds(group: list[Run], baseline: list[Run], measure: str) -> Row:
    """The difference is paired: runs of one seed share their data order, and so a part of their noise."""
    ours, theirs = ({run.options.get("seed"): _final(run, measure) for run in runs} for runs in (group, baseline))
    mean, deviation = _mean_and_deviation(list(ours.values()))
    is_paired = group is not baseline and ours.keys() == theirs.keys()
    difference, spread = _mean_and_deviation([ours[seed] - theirs[seed] for seed in ours] if is_paired else [])
    return {
        "n": len(group),
        f"mean final {_MEASURES[measure]}": mean,
        "standard deviation": deviation,
        "paired difference": "baseline" if group is baseline else difference,
        "standard error": spread and spread / math.sqrt(len(group)),
    }


def tabulate(runs: list[Run], file: str | None) -> None:
    """Best first, among the runs that have scored the same text. The first of those that is named is the baseline."""
    inexact = _show_histories(runs)
    seeds = by_seed(runs, also_same=lambda run: run.status in ("unfinished", "paused", "interrupted"))
    texts, settings = grouped(runs, lambda run: run.validation_set), list(runs[0].differs)
    rows: dict[Run, Row] = {}
    for alike in texts:
        if rows:
            show("\nnot comparable with those above, since other text or tokens were scored, or another loss:")
        measure = measure_of(alike)
        alike.sort(key=lambda run: _final(run, measure))
        for run in alike:
            rows[run] = _of_run(run, measure)
            if inexact:
                rows[run]["exact"] = "no" if run in inexact else "yes"
        show_table(_as_text([rows[run] for run in alike], settings))

        groups = [group for group in seeds if group[0] in alike]
        if any(len(group) > 1 for group in groups):
            joint_rows = []
            for group in sorted(groups, key=lambda group: statistics.fmean(_final(run, measure) for run in group)):
                joint = _over_seeds(group, groups[0], measure)
                joint_rows.append(_about_seeds(group) | joint)
                rows |= {run: rows[run] | joint for run in group if run in alike}
            show("")
            show_table(_as_text(joint_rows, settings))
    if len(texts) > 1:
        rows = {run: row | {"validation set": run.validation_set} for run, row in rows.items()}
    if file:
        write_table(Path(file), list(rows.values()), settings)


def _show_histories(runs: list[Run]) -> list[Run]:
    """Returns the runs that are not exact."""
    as_typed, inexact = {str(run.folder.absolute()): run.folder for run in runs}, []
    for run in runs:
        if fork := run.fork:
            show(f"{run.folder} forks from {as_typed.get(fork['path'], fork['path'])} after step {fork['step']}")
        steps = [f" after step {launch['step']}" for launch in run.launches if launch.get("exact") is False]
        if steps or run.summary.get("exact") is False:
            inexact.append(run)
            show(f"{run.folder} is not exact: it went on with other bits{''.join(steps[:1])}, under --allow_other_bits")
    return inexact


def _as_text(rows: list[Row], settings: list[str]) -> list[list[str]]:
    """With the header. Results are rounded, and settings are not."""

    def shown(column: str, value: Any) -> str:
        if value is None:
            return "-"
        if column == "FLOPs":
            return f"{value:.3g}"
        if column in settings or not isinstance(value, float):
            return str(value)
        return f"± {value:.4f}" if column.startswith("standard ") else f"{value:.4f}"

    columns = list(dict.fromkeys(column for row in rows for column in row))
    return [columns, *([shown(column, row.get(column)) for column in columns] for row in rows)]


def check_table(args: Namespace, inputs: Namespace) -> None:
    if args.table and not args.table.endswith((".csv", ".md")):
        raise Refusal(f"--table={args.table} needs a name that ends in .csv or .md")
    if args.table:
        outputs.check(Path(args.table), f"--table={args.table}", inputs)


def write_table(path: Path, rows: list[Row], settings: list[str]) -> None:
    """CSV has every digit."""
    header, *body = _as_text(rows, settings)
    text = io.StringIO()
    if path.suffix == ".csv":
        lines: list[list[Any]] = [header, *([row.get(column) for column in header] for row in rows)]
        csv.writer(text, lineterminator="\n").writerows(map(_no_formula, line) for line in lines)
    else:
        for line in (header, ["---"] * len(header), *body):
            text.write(f"| {' | '.join(map(_no_markup, line))} |\n")
    with outputs.writing(path) as file:
        file.write(printable(text.getvalue()).encode())


def _no_formula(value: Any) -> Any:
    """A spreadsheet would run a text such as =cmd()."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+@-]", value) else value


def _no_markup(text: str) -> str:
    """An underscore within a word is plain text already."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text.replace("\n", " "))

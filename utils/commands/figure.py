"""One logged number of several runs, against their progress or against an option."""

import math
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ..config.flags import BUDGETS, NO_RESULT
from ..errors import Refusal
from ..run.advice import as_typed
from .ranking import by_validation
from .runs import ENDED_WELL, FREE_AMONG_SEEDS, Run, all_but_seed, by_seed, lineage, relative, settings, what_differs

Legend = list[tuple[str, dict[str, Any]]]  # labels, each with the style of its line
Points = dict[Any, float]  # x -> y

PROGRESS = "step", "tokens", "flops"
_MOST_IN_LABEL = 5  # settings. With more, it names the folder.
TITLES = {
    "loss": "training loss (nats per token)",
    "valid_loss": "validation loss (nats per token)",
    "valid_bits_per_byte": "validation loss (bits per byte)",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "flops": "training FLOPs",
}


def _logged(run: Run) -> dict[str, Points]:
    """Name -> step -> number. An evaluation's names begin with its split, as in summary.json."""
    summary = run.json("summary.json")
    lines = [("", step, line) for step, line in run.steps.items()]
    lines += [(f"{split}_", step, line) for (step, split), line in run.evaluations.items()]
    found: dict[str, Points] = defaultdict(dict)
    for prefix, step, line in [("", summary.get("step"), summary), *lines]:
        for name, value in line.items():
            if isinstance(value, int | float | None):
                found[prefix + name][step] = math.nan if value is None else value
    return {name: dict(sorted(points.items())) for name, points in found.items()}


def _curve(run: Run, name: str) -> Points:
    return _logged(run).get(name, {})


def _progress(run: Run, x: str) -> Points:
    """Step -> the steps, tokens or FLOPs so far."""
    if x != "flops":
        return _curve(run, x)
    summary = run.json("summary.json")
    tokens = _curve(run, "tokens") if summary.get("flops") else {}
    return {step: summary["flops"] * n / max(1, summary["tokens"]) for step, n in tokens.items()}


def line_style(i: int) -> dict[str, Any]:
    return {"color": f"C{i}", "linestyle": ("-", "--", ":", "-.")[i // 10 % 4]}  # there are ten colours


def _draw_mean(ax: Any, seeds: list[Points], style: dict[str, Any]) -> None:
    """At each x, the mean and the standard deviation of the seeds that have a value there."""
    xs = sorted({x for points in seeds for x in points})
    values = np.ma.masked_invalid([[points.get(x, math.nan) for x in xs] for points in seeds])
    mean = values.mean(axis=0)
    ax.plot(xs, mean, **style)
    if len(seeds) > 1:
        spread = values.std(axis=0, ddof=1)
        if style["linestyle"] != "none":
            ax.fill_between(xs, mean - spread, mean + spread, color=style["color"], alpha=0.2, linewidth=0)
        if "marker" in style:  # a band through one point has no width
            ax.vlines(xs, mean - spread, mean + spread, color=style["color"])


def _labels(groups: list[list[Run]]) -> list[str]:
    """The settings that a group's runs share, and not all groups. If that is not enough, its first folder too."""
    runs = [run for group in groups for run in group]
    if len(groups) == 1 and len(runs) > 1:
        return [f"{len(runs)} runs"]
    differing = what_differs(runs)
    names = [
        name
        for name in differing[runs[0].folder]
        if all(len({repr(differing[run.folder][name]) for run in group}) == 1 for group in groups)
    ]
    if len(names) > _MOST_IN_LABEL:
        names = []
    labels = [", ".join(f"{name}={as_typed(differing[group[0].folder][name])}" for name in names) for group in groups]
    if len(set(labels)) < len(labels) or not names:
        folders = [f"{first.folder} and {len(rest)} more" if rest else str(first.folder) for first, *rest in groups]
        labels = [f"{folder}: {label}" if label else folder for folder, label in zip(folders, labels, strict=True)]
    if len(texts := by_validation(runs)) > 1:
        numbers = {run.folder: i for i, alike in enumerate(texts, 1) for run in alike}
        labels = [
            f"{label} [validation set {numbers[group[0].folder]}]" for label, group in zip(labels, groups, strict=True)
        ]
    return labels


def one_panel(figure: Any, runs: list[Run], x: str, y: str) -> Legend:
    names = {name for run in runs for name in _logged(run)}
    if y not in names:
        raise Refusal(f"--plot_y={y}: no run has logged that. They have: {', '.join(sorted(names))}.")
    ax = figure.subplots()
    ax.set(xlabel=TITLES.get(x, x), ylabel=TITLES.get(y, y))
    has_lengths = not what_differs(runs)[runs[0].folder].keys().isdisjoint(BUDGETS)
    is_score = not any(y in line for run in runs for line in run.steps.values())
    if x in PROGRESS and not (has_lengths and is_score):
        return curves(ax, runs, x, y)
    return _final_values(ax, runs, x, y)


def unbroken_seeds(runs: list[Run]) -> list[list[Run]]:
    """As by_seed(), but a band would hide a seed that has failed or stopped."""
    groups = []
    for seeds in by_seed(runs):
        groups += [seeds] if all(run.status in ENDED_WELL for run in seeds) else [[run] for run in seeds]
    return groups


def curves(ax: Any, runs: list[Run], x: str, y: str) -> Legend:
    """A line for each of unbroken_seeds()."""
    groups = unbroken_seeds(runs)
    legend = []
    for i, (group, label) in enumerate(zip(groups, _labels(groups), strict=True)):
        at = _progress(group[0], x)
        seeds = [{at[step]: value for step, value in _curve(run, y).items() if step in at} for run in group]
        looks = {"marker": "o", "markersize": 4} if len(seeds[0]) < 50 else {"linewidth": 1, "alpha": 0.8}
        _draw_mean(ax, seeds, line_style(i) | looks)
        if group[0].status not in ENDED_WELL:
            label += f" ({group[0].status})"
        legend.append((label if seeds[0] else f"{label} (not recorded)", line_style(i)))
    if x == "flops" and any(len(line.get_xdata()) for line in ax.lines):
        ax.set_xscale("log")
    return legend


def _final_values(ax: Any, runs: list[Run], x: str, y: str) -> Legend:
    """A line joins the runs that differ only in x, or for progress in their length."""
    xs = {run.folder: (run.json("summary.json") if x in PROGRESS else settings(run)).get(x) for run in runs}
    if all(value is None for value in xs.values()):
        raise Refusal(f"--plot_x={x}: no run has a value for that. Name an option in which they differ.")
    if x in PROGRESS:  # a seed that has stopped early leaves its gap where the others have ended
        ends = {repr(all_but_seed(run)): xs[run.folder] for run in runs if run.status in ENDED_WELL}
        for run in runs:
            if run.status not in ENDED_WELL:
                xs[run.folder] = ends.get(repr(all_but_seed(run)), xs[run.folder])
    is_numeric = x in PROGRESS or all(type(value) in (int, float) for value in xs.values())
    places = _set_x_axis(ax, xs, is_numeric, has_own_ticks=x not in PROGRESS)

    along = *(BUDGETS if x in PROGRESS else [x]), *FREE_AMONG_SEEDS, *NO_RESULT
    differing, alike = what_differs(runs), defaultdict(list)
    for run in runs:
        alike[repr([item for item in differing[run.folder].items() if item[0] not in along])].append(run)
    lines = [line for group in alike.values() for line in _comparable(group, xs)]

    legend, has_gaps = [], False
    for i, (line, label) in enumerate(zip(lines, _labels(lines), strict=True)):
        scores = defaultdict(list)  # place -> each seed's
        for run in line:
            score = _curve(run, y).get(run.last_step, math.nan) if run.status in ENDED_WELL else math.nan
            if run.folder in places:
                scores[places[run.folder]].append(score)
        gaps = [at for at, each in scores.items() if not all(map(math.isfinite, each))]  # the rest would flatter
        most = max(map(len, scores.values()), default=1)
        seeds = [{at: each[n] for at, each in scores.items() if n < len(each) and at not in gaps} for n in range(most)]
        style = line_style(i) | {"marker": "o", "markersize": 5} | ({} if is_numeric else {"linestyle": "none"})
        _draw_mean(ax, seeds, style)
        ax.plot(gaps, [0.97] * len(gaps), "x", color=style["color"], transform=ax.get_xaxis_transform())
        legend.append((label, style))
        has_gaps |= bool(gaps)
    if has_gaps:
        legend.append(("diverged or unfinished", {"marker": "x", "linestyle": "none", "color": "black"}))
    return legend


def _comparable(runs: list[Run], xs: dict[Path, Any]) -> list[list[Run]]:
    """Split runs with the same options, so that a line has one validation set, and averages only different seeds."""
    points = {(repr(xs[run.folder]), repr(lineage(run))) for run in runs}
    has_two_kinds_at_one_x = len(points) > len({x for x, _ in points})
    is_mixed = has_two_kinds_at_one_x or len(by_validation(runs)) > 1
    lines, repeats = defaultdict(list), Counter[str]()
    for run in runs:
        kind = repr(lineage(run)) if is_mixed else ""
        seed = repr((kind, xs[run.folder], run.options.get("seed")))
        repeats[seed] += 1
        lines[kind, repeats[seed]].append(run)
    return list(lines.values())


def _set_x_axis(ax: Any, xs: dict[Path, Any], is_numeric: bool, has_own_ticks: bool) -> dict[Path, float]:
    """Returns each run's place on it."""
    if not is_numeric:
        words = {folder: as_typed(relative(value)) for folder, value in xs.items()}
        ticks = list(dict.fromkeys(words.values()))
        ax.set_xticks(range(len(ticks)), [word.replace("$", r"\$") for word in ticks])
        ax.set_xlim(-0.5, len(ticks) - 0.5)
        return {folder: ticks.index(word) for folder, word in words.items()}
    places = {folder: value for folder, value in xs.items() if value is not None}
    values = sorted(set(places.values()))
    if values[0] > 0 and values[-1] >= 4 * values[0]:
        ax.set_xscale("log")
    if has_own_ticks and len(values) <= 10:
        ax.set_xticks(values, [f"{value:g}" for value in values])
        ax.set_xticks([], minor=True)
    return places

"""One logged number of several runs, against their progress or against an option."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from ..config.flags import BUDGETS, NO_RESULT, SIZES
from ..errors import Refusal
from .ranking import by_validation
from .runs import ENDED_WELL, Run, by_seed, relative, settings, what_differs

Legend = list[tuple[str, dict[str, Any]]]  # labels, each with the style of its line
Points = dict[Any, float]  # x -> y

PROGRESS = "step", "tokens", "flops"
OF_SUMMARY = "parameters", "non_embedding_parameters"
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


def curve(run: Run, name: str) -> Points:
    return _logged(run).get(name, {})


def _progress(run: Run, x: str) -> Points:
    """Step -> the steps, tokens or FLOPs so far."""
    if x != "flops":
        return curve(run, x)
    summary = run.json("summary.json")
    tokens = curve(run, "tokens") if summary.get("flops") else {}
    return {step: summary["flops"] * n / max(1, summary["tokens"]) for step, n in tokens.items()}


def line_style(i: int) -> dict[str, Any]:
    return {"color": f"C{i}", "linestyle": ("-", "--", ":", "-.")[i // 10 % 4]}  # there are ten colours


def draw_mean(ax: Any, seeds: list[Points], style: dict[str, Any]) -> None:
    """At each x, the mean and the standard deviation of the seeds that have a value there."""
    xs = sorted({x for points in seeds for x in points})
    values = np.ma.masked_invalid([[points.get(x, math.nan) for x in xs] for points in seeds])
    mean = values.mean(axis=0)
    ax.plot(xs, mean, **style)
    if len(seeds) > 1:
        spread = values.std(axis=0, ddof=1)
        ax.fill_between(xs, mean - spread, mean + spread, color=style["color"], alpha=0.2, linewidth=0)
        if "marker" in style:  # a band through one point has no width
            ax.vlines(xs, mean - spread, mean + spread, color=style["color"])


def labels(groups: list[list[Run]], left_out: tuple[str, ...] = ()) -> list[str]:
    """What sets each group apart. If that is not enough, its first folder too."""
    runs = [run for group in groups for run in group]
    differing = {run.folder: each for run, each in zip(runs, what_differs(runs), strict=True)}
    shared = [differing[group[0].folder] for group in groups]
    for own, group in zip(shared, groups, strict=True):
        varying = [name for name in own if any(differing[run.folder][name] != own[name] for run in group)]
        left_out = *left_out, *varying
    found = [", ".join(f"{k}={v}" for k, v in own.items() if k not in left_out and v is not None) for own in shared]
    if len(set(found)) < len(found) or not all(found):
        folders = [str(group[0].folder) + f" and {len(group) - 1} more" * (len(group) > 1) for group in groups]
        found = [f"{folder}: {label}" if label else folder for folder, label in zip(folders, found, strict=True)]
    texts = by_validation(runs)
    numbers = {run.folder: f" [validation set {i}]" for i, alike in enumerate(texts, 1) for run in alike}
    return [label + numbers[group[0].folder] * (len(texts) > 1) for label, group in zip(found, groups, strict=True)]


def _lines(runs: list[Run], along: tuple[str, ...]) -> list[list[list[Run]]]:
    """The runs that differ only in seed, grouped again by all that they share besides the settings `along`."""
    differing = {run.folder: each for run, each in zip(runs, what_differs(runs), strict=True)}
    lines = defaultdict(list)
    for seeds in by_seed(runs):
        own = differing[seeds[0].folder].items()
        lines[repr([item for item in own if item[0] not in (*along, "seed", *NO_RESULT)])].append(seeds)
    return list(lines.values())


def one_panel(figure: Any, runs: list[Run], x: str, y: str) -> Legend:
    names = {name for run in runs for name in _logged(run)}
    if y not in names:
        raise Refusal(f"--plot_y={y}: no run has logged that. They have: {', '.join(sorted(names))}.")
    ax = figure.subplots()
    ax.set(xlabel=TITLES.get(x, x), ylabel=TITLES.get(y, y))
    has_lengths = not what_differs(runs)[0].keys().isdisjoint(BUDGETS)
    is_score = not any(y in line for run in runs for line in run.steps.values())
    if x in PROGRESS and not (has_lengths and is_score):
        return _curves(ax, runs, x, y)
    return _final_values(ax, runs, x, y)


def _curves(ax: Any, runs: list[Run], x: str, y: str) -> Legend:
    groups = unbroken_seeds(runs)
    legend = []
    for i, (group, label) in enumerate(zip(groups, labels(groups), strict=True)):
        at = _progress(group[0], x)
        seeds = [{at[step]: value for step, value in curve(run, y).items() if step in at} for run in group]
        style = line_style(i) | ({"marker": "o", "markersize": 4} if len(seeds[0]) < 50 else {"linewidth": 1})
        draw_mean(ax, seeds, style)
        legend.append((label + status_of(group) + " (not recorded)" * (not seeds[0]), style))
    if x == "flops" and any(len(line.get_xdata()) for line in ax.lines):
        ax.set_xscale("log")
    return legend


def unbroken_seeds(runs: list[Run]) -> list[list[Run]]:
    """As by_seed(), but a band would hide a seed that has failed or stopped."""
    groups = []
    for seeds in by_seed(runs):
        groups += [seeds] if all(run.status in ENDED_WELL for run in seeds) else [[run] for run in seeds]
    return groups


def status_of(group: list[Run]) -> str:
    return "" if group[0].status in ENDED_WELL else f" ({group[0].status})"


def _final_values(ax: Any, runs: list[Run], x: str, y: str) -> Legend:
    """A line joins the runs that differ only in x: for progress in their length, and for parameters in their size."""
    is_counted = x in (*PROGRESS, *OF_SUMMARY)

    def x_of(run: Run) -> Any:
        return run.json("summary.json").get(x) if is_counted else relative(settings(run).get(x))

    def y_of(run: Run) -> float:
        return _logged(run).get(y, {}).get(run.last_step, math.nan) if run.status in ENDED_WELL else math.nan

    found = [x_of(run) for run in runs]
    if all(value is None for value in found):
        raise Refusal(f"--plot_x={x}: no run has a value for that. Name an option in which they differ.")
    is_numeric = is_counted or all(type(value) in (int, float) for value in found)
    words = list(dict.fromkeys(map(str, found)))
    sizes = *SIZES, *(name for name in what_differs(runs)[0] if name.startswith("model_args."))
    along = BUDGETS if x in PROGRESS else sizes if x in OF_SUMMARY else (x,)
    lines = _lines(runs, along)
    legend, has_gaps = [], False
    for i, (line, label) in enumerate(zip(lines, labels([sum(line, []) for line in lines], along), strict=True)):
        by_x: dict[Any, list[float]] = defaultdict(list)
        for seeds in line:
            if (at := x_of(seeds[0]) if is_numeric else words.index(str(x_of(seeds[0])))) is not None:
                by_x[at] += map(y_of, seeds)
        gaps = [at for at, ys in by_x.items() if not all(map(math.isfinite, ys))]  # the others' mean would flatter
        most = max(map(len, by_x.values()), default=1)
        points = [{at: ys[n] for at, ys in by_x.items() if n < len(ys) and at not in gaps} for n in range(most)]
        style = line_style(i) | {"marker": "o", "markersize": 5} | ({} if is_numeric else {"linestyle": "none"})
        draw_mean(ax, points, style)
        ax.plot(gaps, [0.97] * len(gaps), "x", color=style["color"], transform=ax.get_xaxis_transform())
        legend.append((label, style))
        has_gaps |= bool(gaps)

    values = sorted({value for value in found if value is not None}) if is_numeric else []
    if values and values[0] > 0 and values[-1] >= 4 * values[0]:
        ax.set_xscale("log")
    if not is_numeric:
        ax.set_xticks(range(len(words)), [word.replace("$", r"\$") for word in words])
        ax.set_xlim(-0.5, len(words) - 0.5)
    elif not is_counted and len(values) <= 10:
        ax.set_xticks(values, [f"{value:g}" for value in values])
        ax.set_xticks([], minor=True)
    return legend + [("diverged or unfinished", {"marker": "x", "linestyle": "none", "color": "black"})] * has_gaps

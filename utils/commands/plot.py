"""--plot: four curves of several runs in one picture, or the one figure that --plot_x and --plot_y choose."""

import math
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .. import g, ownership
from ..config.flags import BUDGETS, FLAGS, NO_RESULT
from ..errors import Refusal, require
from ..run import outputs
from ..run.advice import as_typed
from .runs import FREE_AMONG_SEEDS, Run, by_seed, grouped, measure_of, read_runs

Style = dict[str, Any]
Legend = list[tuple[str, Style]]
Logged = dict[Run, dict[str, dict[int, float]]]  # for each run: name -> step -> number

_PROGRESS = "step", "tokens", "flops"
_MOST_IN_LABEL = 5  # settings. With more, it names the folder.
_TITLES = {
    "loss": "training loss (nats per token)",
    "valid_loss": "validation loss (nats per token)",
    "valid_bits_per_byte": "validation loss (bits per byte)",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "flops": "training FLOPs",
}
_CROSS: Style = {"marker": "x", "linestyle": "none"}
_MARKS = {"skipped step": _CROSS, "fork": {"ls": "-."}, "resume": {"ls": "--"}, "ReLoRA restart": {"ls": ":"}}


def plot(train: ModuleType) -> None:
    check_plot(g.options, g.options)
    draw(read_runs(g.options.plot), g.options, Path(g.options.logdir or "."))


def check_plot(args: Namespace, inputs: Namespace) -> None:
    require("matplotlib.figure", "plot", "a plot")
    if args.plot_file and not args.plot_file.endswith((".png", ".pdf", ".svg")):
        raise Refusal(f"--plot_file={args.plot_file} needs a name that ends in .png, .pdf or .svg")
    if args.plot_file:
        outputs.check(Path(args.plot_file), f"--plot_file={args.plot_file}", inputs)
    if args.plot_x and args.plot_x.partition(".")[0] not in (*_PROGRESS, *FLAGS):
        raise Refusal(f"--plot_x={args.plot_x}: expected an option, or one of {', '.join(_PROGRESS)}")


def draw(runs: list[Run], args: Namespace, folder: Path) -> None:
    logged, score = {run: _numbers(run) for run in runs}, f"valid_{measure_of(runs)}"
    figure = require("matplotlib.figure", "plot", "a plot").Figure(layout="constrained")
    if args.plot_x or args.plot_y:
        width, height = 7, 5
        legend = _one_panel(figure.subplots(), logged, args.plot_x or "step", args.plot_y or score)
    else:
        width, height = 12, 8
        legend = _four_panels(figure, logged, score)
    for ax in figure.axes:
        ax.grid(alpha=0.25)
    samples = [figure.axes[0].plot([], [], **style)[0] for _, style in legend]
    labels = [_no_math(label) for label, _ in legend]
    columns = max(1, min(4, 10 * width // (8 + max(map(len, labels)))))
    title = "mean ± standard deviation over seeds" if len(_unbroken_seeds(logged)) < len(runs) else None
    figure.legend(samples, labels, loc="outside lower center", ncols=columns, frameon=False, title=title)
    figure.set_size_inches(width, height + 0.2 * len(legend) / columns)

    path = Path(args.plot_file) if args.plot_file else ownership.place_for(folder / "plot.png")
    outputs.check(path, f"--plot: {path}")
    metadata = {"Comment": ownership.SIGNATURE} if path.suffix == ".png" else None
    with outputs.writing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=150, metadata=metadata)


def _numbers(run: Run) -> dict[str, dict[int, float]]:
    """An evaluation's names begin with its split, as in summary.json."""
    found: dict[str, dict[int, float]] = defaultdict(dict)
    for (step, split), line in [((run.summary.get("step", 0), "train"), run.summary), *run.lines.items()]:
        for name, value in line.items():
            if isinstance(value, int | float | None):
                found[name if split == "train" else f"{split}_{name}"][step] = math.nan if value is None else value
    if flops := run.summary.get("flops"):
        found["flops"] = {step: flops * n / max(1, run.summary["tokens"]) for step, n in found["tokens"].items()}
    return found


def _no_math(text: str) -> str:
    return text.replace("$", r"\$")


def _style(i: int) -> Style:
    return {"color": f"C{i}", "linestyle": ("-", "--", ":", "-.")[i // 10 % 4]}  # there are ten colours


def _labels(groups: list[list[Run]]) -> list[str]:
    """The settings that a group's runs share, and not all groups. If that is not enough, its first folder too."""
    firsts = [group[0] for group in groups]
    names = list(firsts[0].differs)
    for group in groups:
        names = [name for name in names if all(run.differs[name] == group[0].differs[name] for run in group)]
    if len(names) > _MOST_IN_LABEL:
        names = []
    settings = [[f"{name}={as_typed(run.differs[name])}" for name in names] for run in firsts]
    labels = []
    for (first, *rest), parts in zip(groups, settings, strict=True):
        if not parts or settings.count(parts) > 1:
            parts = [f"{first.folder} and {len(rest)} more" if rest else str(first.folder), *parts]
        has_other_texts = any(run.validation_set != first.validation_set for run in firsts)
        labels.append(", ".join(parts) + (f" [validation set {first.validation_set}]" if has_other_texts else ""))
    return labels


def _unbroken_seeds(logged: Logged) -> list[list[Run]]:
    """If a seed has failed or stopped, all are drawn alone: a band would hide that one, or flatter the rest."""
    groups = []
    for seeds in by_seed(list(logged)):
        groups += [seeds] if all(run.has_ended_well for run in seeds) else [[run] for run in seeds]
    return groups


def _curves(ax: Any, logged: Logged, x: str, y: str) -> Legend:
    """At each step, the mean and the standard deviation of the seeds that have a value there."""
    groups, legend = _unbroken_seeds(logged), []
    for i, (group, label) in enumerate(zip(groups, _labels(groups), strict=True)):
        at = logged[group[0]][x]
        steps = sorted({step for run in group for step in logged[run][y] if step in at})
        xs = [at[step] for step in steps]
        values = np.ma.masked_invalid([[logged[run][y].get(step, math.nan) for step in steps] for run in group])
        mean, color = values.mean(axis=0), _style(i)["color"]
        ax.plot(xs, mean, **_style(i), **({"marker": "o", "markersize": 4} if len(xs) < 50 else {"linewidth": 1}))
        if len(group) > 1:
            spread = values.std(axis=0, ddof=1)
            ax.fill_between(xs, mean - spread, mean + spread, color=color, alpha=0.2)
        if not group[0].has_ended_well:
            label += f" ({group[0].status})"
        legend.append((label if steps else f"{label} (not recorded)", _style(i)))
        if steps and x == "flops":
            ax.set_xscale("log")
    return legend


def marks(run: Run) -> dict[str, list[int]]:
    """Each kind of mark -> the steps that get it."""
    first, every = run.fork.get("step", 0), run.options.get("relora_steps")
    return {
        "skipped step": [step for step, line in run.steps.items() if line["skipped"]],
        "fork": [first] if run.fork else [],
        "resume": sorted({launch["step"] for launch in run.launches if launch["step"] > first}),
        "ReLoRA restart": [step for step in run.steps if every and step % every == 0],
    }


def _mark(ax: Any, xs: list[Any], style: Style, color: str) -> None:
    """Crosses lie along the top, since what they stand for may have no finite value. Any other mark is a line."""
    if style is _CROSS:
        ax.plot(xs, [0.97] * len(xs), color=color, transform=ax.get_xaxis_transform(), **style)
    else:
        for x in xs:
            ax.axvline(x, color=color, alpha=0.6, linewidth=1, **style)


def _four_panels(figure: Any, logged: Logged, score: str) -> Legend:
    legends, marked = [], {}
    for y, ax in zip(("loss", score, "lr", "grad_norm"), figure.subplots(2, 2, sharex=True).flat, strict=True):
        legends.append(_curves(ax, logged, "step", y))
        ax.set(title=_TITLES[y], yscale="log" if y == "grad_norm" else "linear")
        ax.set_xlabel("step" if y in ("lr", "grad_norm") else "")
        for i, group in enumerate(_unbroken_seeds(logged)):
            of_runs = list(map(marks, group))
            for kind, style in _MARKS.items():
                if steps := [step for each in of_runs for step in each[kind]]:
                    _mark(ax, steps, style, _style(i)["color"])
                    marked[kind] = style | {"color": "black"}
    return [*legends[0], *marked.items()]


def _one_panel(ax: Any, logged: Logged, x: str, y: str) -> Legend:
    names = sorted({name for numbers in logged.values() for name in numbers})
    if y not in names:
        raise Refusal(f"--plot_y={y}: no run has logged that. They have: {', '.join(names)}.")
    ax.set(xlabel=_TITLES.get(x, x), ylabel=_TITLES.get(y, y))
    has_lengths = any(name in run.differs for run in logged for name in BUDGETS)
    is_score = not any(y in line for run in logged for line in run.steps.values())
    if x in _PROGRESS and not (has_lengths and is_score):
        return _curves(ax, logged, x, y)
    return _final_values(ax, logged, x, y)


def _ends(logged: Logged, x: str) -> dict[Run, Any]:
    """Each run's last step, tokens or FLOPs. One that has not ended well leaves its gap at its seeds' furthest."""
    ends: dict[Run, Any] = {}
    for seeds in by_seed(list(logged)):
        own = {run: max((n for n in logged[run][x].values() if n > 0), default=0) for run in seeds}
        ends |= {run: own[run] if run.has_ended_well else max(own.values()) for run in seeds}
    return {run: end for run, end in ends.items() if end}


def _final_values(ax: Any, logged: Logged, x: str, y: str) -> Legend:
    """A point is the mean over seeds. A line joins the points that differ only in x, or for progress in length."""
    xs: dict[Run, Any] = _ends(logged, x) if x in _PROGRESS else {run: run.settings.get(x) for run in logged}
    points = by_seed(list(xs), also_same=xs.get)
    if all(value is None for value in xs.values()):
        raise Refusal(f"--plot_x={x}: no run has a value for that. Name an option in which they differ.")
    is_numeric = all(type(xs[seeds[0]]) in (int, float) for seeds in points)
    if is_numeric:
        points.sort(key=lambda seeds: xs[seeds[0]])
        ticks = sorted({xs[seeds[0]] for seeds in points})
        ax.set_xscale("log" if 0 < 4 * ticks[0] <= ticks[-1] else "linear")
        if x not in _PROGRESS and len(ticks) <= 10:
            ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            ax.set_xticks([], minor=True)
    else:
        xs = {run: _no_math(as_typed(value)) for run, value in xs.items()}
        ax.margins(x=0.25)

    def final(run: Run) -> float:
        return logged[run][y].get(run.last_step, math.nan) if run.has_ended_well else math.nan

    lines, legend, has_gaps = _lines(points, xs, along=BUDGETS if x in _PROGRESS else (x,)), [], False
    for i, (line, label) in enumerate(zip(lines, _labels([sum(line, []) for line in lines]), strict=True)):
        at, scores = [xs[seeds[0]] for seeds in line], [list(map(final, seeds)) for seeds in line]
        means = list(map(np.mean, scores))  # nan if one is, since the rest would flatter
        style = _style(i) | {"marker": "o"} | ({} if is_numeric else {"linestyle": "none"})
        ax.errorbar(at, means, [np.std(each, ddof=1) if len(each) > 1 else 0 for each in scores], **style)
        legend.append((label, style))
        if gaps := [place for place, mean in zip(at, means, strict=True) if math.isnan(mean)]:
            _mark(ax, gaps, _CROSS, style["color"])
            has_gaps = True
    return [*legend, ("diverged or unfinished", _CROSS | {"color": "black"})] if has_gaps else legend


def _lines(points: list[list[Run]], xs: dict[Run, Any], along: tuple[str, ...]) -> list[list[list[Run]]]:
    """If two points with the same settings lie at one x, their code, data or history tells the lines apart."""
    ignored = *along, *FREE_AMONG_SEEDS, *NO_RESULT
    lines = []
    for alike in grouped(points, lambda seeds: [item for item in seeds[0].differs.items() if item[0] not in ignored]):
        is_mixed = len({xs[seeds[0]] for seeds in alike}) < len(alike)
        is_mixed |= len({seeds[0].validation_set for seeds in alike if seeds[0].valid("loss")}) > 1
        lines += grouped(alike, lambda seeds: seeds[0].lineage, lambda seeds: xs[seeds[0]]) if is_mixed else [alike]
    return lines

"""--plot: the curves of several runs in one picture."""

import math
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from .. import g, ownership
from ..errors import require
from ..run import outputs
from .ranking import by_validation, measure_of
from .runs import ENDED_WELL, Run, by_seed, read_run

PANELS = {
    "loss": "training loss (nats per token)",
    "valid_loss": "validation loss (nats per token)",
    "valid_bits_per_byte": "validation loss (bits per byte)",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
}
MARKS: dict[str, dict[str, Any]] = {
    "skipped step": {"marker": "x", "linestyle": "none"},
    "fork": {"linestyle": "-.", "linewidth": 1.5},
    "resume": {"linestyle": "--", "linewidth": 1},
    "ReLoRA restart": {"linestyle": ":", "linewidth": 1},
}


def marks(run: Run) -> dict[str, list[int]]:
    """Each kind of mark -> the steps that get it."""
    first = run.fork.get("step", 0)
    every = run.options.get("relora_steps")
    marked = {
        "skipped step": [step for step, record in run.steps.items() if record["skipped"]],
        "resume": sorted({launch["step"] for launch in run.launches if launch["step"] > first}),
        "ReLoRA restart": [step for step in run.steps if every and step % every == 0],
    }
    return marked | {"fork": [first]} if run.fork else marked


def _curve(run: Run, key: str) -> dict[int, float]:
    if key.startswith("valid_"):
        return run.valid(key.removeprefix("valid_"))
    return {step: math.nan if record[key] is None else record[key] for step, record in run.steps.items()}


def _style(key: str) -> dict[str, Any]:
    return {"marker": "o", "markersize": 4} if key.startswith("valid_") else {"linewidth": 1, "alpha": 0.8}


def _draw_marks(run: Run, axes: dict[str, Any], color: str) -> list[str]:
    """Returns the kinds of mark that the run has."""
    marked = marks(run)
    for key, ax in axes.items():
        for kind in ("fork", "resume", "ReLoRA restart"):
            for step in marked.get(kind, ()):
                ax.axvline(step, color=color, alpha=0.6, **MARKS[kind])
        if key in ("loss", "grad_norm"):  # along the top, since a skipped step's value may not be finite
            skips = marked["skipped step"]
            heights = [0.97] * len(skips)
            ax.plot(skips, heights, color=color, transform=ax.get_xaxis_transform(), **MARKS["skipped step"])
    return [kind for kind, steps in marked.items() if steps]


def _draw_band(runs: list[Run], axes: dict[str, Any], color: str) -> None:
    """For several seeds: at each step, the mean and standard deviation of the runs that reached it."""
    for key, ax in axes.items():
        curves = [_curve(run, key) for run in runs]
        steps = sorted({step for curve in curves for step in curve})
        values = np.ma.masked_invalid([[curve.get(step, math.nan) for step in steps] for curve in curves])
        mean, spread = values.mean(axis=0), values.std(axis=0, ddof=1)
        ax.plot(steps, mean, color=color, **_style(key))
        ax.fill_between(steps, mean - spread, mean + spread, color=color, alpha=0.25, linewidth=0)
        if key.startswith("valid_"):  # a band through one point has no width
            ax.vlines(steps, mean - spread, mean + spread, color=color, alpha=0.5)


def _label(runs: list[Run], texts: list[list[Run]]) -> str:
    label = str(runs[0].folder).replace("$", r"\$")
    if len(runs) > 1:
        label += f" and {len(runs) - 1} more seed(s): mean ± standard deviation"
    if runs[0].status not in ENDED_WELL:
        label += f" ({runs[0].status})"
    if len(texts) > 1:
        label += f" [validation set {next(i for i, alike in enumerate(texts, 1) if runs[0] in alike)}]"
    return label


def plot(train: ModuleType) -> None:
    every_run = [read_run(name) for name in g.options.plot]
    groups = []
    for seeds in by_seed(every_run):  # a band would hide a seed that has failed or stopped
        groups += [seeds] if all(run.status in ENDED_WELL for run in seeds) else [[run] for run in seeds]
    texts = by_validation(every_run)
    figure = require("matplotlib.figure", "plot", "--plot").Figure(figsize=(12, 8), layout="constrained")
    keys = "loss", f"valid_{measure_of(every_run)}", "lr", "grad_norm"
    axes = dict(zip(keys, figure.subplots(2, 2, sharex=True).flat, strict=True))
    legend = []  # labels, each with the style of its line
    marked = set()
    for i, runs in enumerate(groups):
        color = f"C{i}"
        if len(runs) > 1:
            _draw_band(runs, axes, color)
        else:
            for key, ax in axes.items():
                points = _curve(runs[0], key)
                ax.plot(list(points), list(points.values()), color=color, **_style(key))
        marked |= {kind for run in runs for kind in _draw_marks(run, axes, color)}
        legend.append((_label(runs, texts), _style("loss") | {"color": color}))
    legend += [(kind, style | {"color": "black"}) for kind, style in MARKS.items() if kind in marked]
    samples = [axes["lr"].plot([], [], **style)[0] for _, style in legend]

    for key, ax in axes.items():
        ax.set(title=PANELS[key], xlabel="step" if key in ("lr", "grad_norm") else None)
        ax.grid(alpha=0.25)
    axes["grad_norm"].set_yscale("log")
    has_long_labels = any(len(label) > 30 for label, _ in legend)
    columns = min(2 if has_long_labels else 4, len(legend))
    figure.legend(samples, [label for label, _ in legend], loc="outside lower center", ncols=columns, frameon=False)
    _save(figure)


def _save(figure: Any) -> None:
    path = ownership.place_for(Path(g.options.logdir or ".") / "plot.png")
    outputs.check(path, f"--plot: {path}")
    with outputs.writing(path) as file:
        figure.savefig(file, format="png", dpi=110, metadata={"Comment": ownership.SIGNATURE})

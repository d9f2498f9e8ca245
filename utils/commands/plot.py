"""--plot: the curves of several runs in one picture."""

import logging
import math
from pathlib import Path
from typing import Any

from .. import g, ownership
from ..errors import Refusal, require
from ..files import atomic
from ..run import checkpoint
from .compare import Run, read_run

log = logging.getLogger("samebits")
PANELS = {
    "loss": "training loss (nats)",
    "valid": "validation loss (nats)",
    "lr": "learning rate",
    "grad_norm": "gradient norm",
}
MARKS: dict[str, dict[str, Any]] = {
    "skipped step": {"marker": "x", "linestyle": "none"},
    "resume": {"linestyle": "--", "linewidth": 1},
    "ReLoRA restart": {"linestyle": ":", "linewidth": 1},
}


def marks(run: Run) -> dict[str, list[int]]:
    try:
        newest = checkpoint.newest_good(run.folder)
    except Refusal:  # the curves are worth drawing all the same
        newest = None
    every = run.options.get("relora_steps")
    return {
        "skipped step": [step for step, record in run.steps.items() if record["skipped"]],
        "resume": newest[1]["resumes"] if newest else [],
        "ReLoRA restart": [step for step in run.steps if every and step % every == 0],
    }


def draw(run: Run, axes: dict[str, Any], color: str) -> tuple[Any, list[str]]:
    """Returns the run's line for the legend, and the kinds of mark that it has."""
    marked = marks(run)
    for key, ax in axes.items():
        points = run.valid if key == "valid" else {step: record[key] for step, record in run.steps.items()}
        values = [math.nan if value is None else value for value in points.values()]
        style = {"marker": "o", "markersize": 4} if key == "valid" else {"linewidth": 1, "alpha": 0.8}
        (line,) = ax.plot(list(points), values, color=color, **style)
        for kind in ("resume", "ReLoRA restart"):
            for step in marked[kind]:
                ax.axvline(step, color=color, alpha=0.6, **MARKS[kind])
        if key in ("loss", "grad_norm"):  # along the top, since a skipped step's value may not be finite
            skips = marked["skipped step"]
            ax.plot(
                skips, [0.97] * len(skips), color=color, transform=ax.get_xaxis_transform(), **MARKS["skipped step"]
            )
    return line, [kind for kind, steps in marked.items() if steps]


def plot() -> None:
    runs = [read_run(name) for name in g.options.plot]
    figure = require("matplotlib.figure", "plot", "--plot").Figure(figsize=(12, 8), layout="constrained")
    axes = dict(zip(PANELS, figure.subplots(2, 2, sharex=True).flat, strict=True))
    drawn = [draw(run, axes, f"C{i}") for i, run in enumerate(runs)]
    legend = [(line, str(run.folder).replace("$", r"\$")) for run, (line, _) in zip(runs, drawn, strict=True)]
    for kind, style in MARKS.items():
        if any(kind in kinds for _, kinds in drawn):
            legend.append((axes["lr"].plot([], [], color="black", **style)[0], kind))
    for key, ax in axes.items():
        ax.set(title=PANELS[key], xlabel="step" if key in ("lr", "grad_norm") else None)
        ax.grid(alpha=0.25)
    axes["grad_norm"].set_yscale("log")
    figure.legend(*zip(*legend, strict=True), loc="outside lower center", ncols=min(4, len(legend)), frameon=False)
    path = ownership.place_for(Path(g.options.logdir or ".") / "plot.png")
    ownership.check_outside_runs(path.parent, "--plot")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            figure.savefig(file, format="png", dpi=110, metadata={"Comment": ownership.SIGNATURE})
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {error.strerror}. Name another folder with --logdir.") from None
    log.info(f"wrote {path}")

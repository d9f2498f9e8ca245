"""--plot: four curves of several runs in one picture, or the one figure that --plot_x and --plot_y choose."""

from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import g, ownership
from ..config.flags import FLAGS
from ..errors import Refusal, require
from ..run import outputs
from .figure import PROGRESS, TITLES, Legend, curves, line_style, one_panel, unbroken_seeds
from .ranking import measure_of
from .runs import Run, by_seed, read_runs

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


def _four_panels(figure: Any, runs: list[Run]) -> Legend:
    keys = "loss", f"valid_{measure_of(runs)}", "lr", "grad_norm"
    axes = dict(zip(keys, figure.subplots(2, 2, sharex=True).flat, strict=True))
    legends = []
    for key, ax in axes.items():
        legends.append(curves(ax, runs, "step", key))
        ax.set(title=TITLES[key], xlabel="step" if key in ("lr", "grad_norm") else None)
    axes["grad_norm"].set_yscale("log")
    marked = set()
    for i, seeds in enumerate(unbroken_seeds(runs)):
        marked |= {kind for run in seeds for kind in _draw_marks(run, axes, line_style(i)["color"])}
    return legends[0] + [(kind, style | {"color": "black"}) for kind, style in MARKS.items() if kind in marked]


def check(args: Namespace, inputs: Namespace) -> None:
    require("matplotlib.figure", "plot", "a plot")
    if args.plot_file and not args.plot_file.endswith((".png", ".pdf", ".svg")):
        raise Refusal(f"--plot_file={args.plot_file} needs a name that ends in .png, .pdf or .svg")
    if args.plot_file:
        outputs.check(Path(args.plot_file), f"--plot_file={args.plot_file}", inputs)
    if args.plot_x and args.plot_x.partition(".")[0] not in (*PROGRESS, *FLAGS):
        raise Refusal(f"--plot_x={args.plot_x}: expected an option, or one of {', '.join(PROGRESS)}")


def draw(runs: list[Run], args: Namespace, folder: Path) -> None:
    is_chosen = args.plot_x or args.plot_y
    size = (7, 5) if is_chosen else (12, 8)
    figure = require("matplotlib.figure", "plot", "a plot").Figure(figsize=size, layout="constrained")
    if is_chosen:
        legend = one_panel(figure, runs, args.plot_x or "step", args.plot_y or f"valid_{measure_of(runs)}")
    else:
        legend = _four_panels(figure, runs)
    for ax in figure.axes:
        ax.grid(alpha=0.25)
    texts = [label.replace("$", r"\$") for label, _ in legend]  # or matplotlib would read it as mathematics
    samples = [figure.axes[0].plot([], [], **style)[0] for _, style in legend]
    columns = max(1, min(4, 10 * size[0] // (8 + max(map(len, texts)))))
    has_seeds = any(len(group) > 1 for group in by_seed(runs))
    title = "mean ± standard deviation over seeds" if has_seeds else None
    figure.legend(samples, texts, loc="outside lower center", ncols=columns, frameon=False, title=title)
    figure.set_figheight(size[1] + 0.2 * len(legend) / columns)
    _save(figure, Path(args.plot_file) if args.plot_file else ownership.place_for(folder / "plot.png"))


def plot(train: ModuleType) -> None:
    o = g.options
    check(o, o)
    draw(read_runs(o.plot), o, Path(o.logdir or "."))


def _save(figure: Any, path: Path) -> None:
    outputs.check(path, f"--plot: {path}")
    metadata = {"Comment": ownership.SIGNATURE} if path.suffix == ".png" else None
    with outputs.writing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=150, metadata=metadata)

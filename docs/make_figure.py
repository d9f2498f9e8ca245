"""The README's loss plot: python -m docs.make_figure STRAIGHT KILLED, for two runs of which one was resumed once."""

import sys
from pathlib import Path

from matplotlib.figure import Figure

from utils.commands.plot import marks
from utils.commands.runs import Run, read_run


def _curve(run: Run) -> tuple[list[int], list[float]]:
    return list(run.steps), [record["loss"] for record in run.steps.values()]


def main(straight: Run, killed: Run) -> None:
    figure = Figure(figsize=(8, 2.4), layout="constrained")
    ax = figure.subplots()
    ax.plot(*_curve(straight), color="#a6c8e8", linewidth=4, label="never stopped")
    ax.plot(*_curve(killed), color="#b3400c", linewidth=0.8, label="killed, and resumed at the line")
    (resumed_at,) = marks(killed)["resume"]
    ax.axvline(resumed_at, color="gray", linestyle="--", linewidth=1)
    ax.set(xlabel="step", ylabel="training loss")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(Path(__file__).with_name("loss.png"), dpi=110)


if __name__ == "__main__":
    main(read_run(sys.argv[1]), read_run(sys.argv[2]))

"""--lr=auto: Smith's range test (2017). Train a throwaway state at a rising rate, and see where it stops learning."""

import math
import statistics
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from .. import arithmetic, g
from ..config.resolve import default_rate
from ..errors import Refusal
from .console import log, quietly
from .metrics import Record, to_json
from .process import make_reducer

STEPS = 200
BELOW, ABOVE = 10, 30  # the rates run from this far below the optimizer's default to this far above
WINDOW = 4  # a loss is averaged with this many on each side
MARGIN = 2  # a whole run does best at a rate this many times below the one where the curve is lowest
# The trial has no schedule, restarts or spike threshold, so that only the rate decides a step.
PLAIN = {"scheduler": "constant", "warmup_steps": 0, "warmup_tokens": None, "eta_min": 0.0, "relora_steps": None}
PLAIN |= {"spike_threshold": None, "spike_action": "skip", "warmup_ratio": None}


def _rates(first: float, last: float) -> list[float]:
    if arithmetic.is_portable():  # NumPy's powers depend on the machine
        return [first * arithmetic.power(last / first, i / (STEPS - 1)) for i in range(STEPS)]
    return np.geomspace(first, last, STEPS).tolist()


def measure(build: Callable[[], None], train_step: Callable[[], Record]) -> list[Record]:
    """The rate and loss of each step. Workers see the same losses, so they stop together and choose alike."""
    o = g.options
    rates = _rates(default_rate(o) / BELOW, default_rate(o) * ABOVE)
    curve: list[Record] = []
    g.options = Namespace(**vars(o) | PLAIN | {"lr": rates[0]})
    with quietly(), ExitStack() as stack:
        stack.callback(setattr, g, "options", o)
        build()
        g.reducer = make_reducer(g.state)
        for lr in rates:
            g.options.lr = lr
            loss = train_step()["loss"]
            curve.append({"lr": lr, "loss": loss})
            at_start = max(point["loss"] for point in curve[:WINDOW])
            if not loss < 3 * at_start:  # it has diverged, perhaps to nan
                break
    return curve


def lowest_point(curve: list[Record]) -> float | None:
    """The first rate at which the smoothed loss is near its lowest, unless it never fell by more than its noise."""
    losses = [point["loss"] for point in curve if math.isfinite(point["loss"])]
    width = 2 * WINDOW + 1
    if len(losses) <= width:
        return None
    # fmean sums exactly, so that every machine chooses alike.
    smooth = np.array([statistics.fmean(losses[i : i + width]) for i in range(len(losses) - width + 1)])
    noise = statistics.median(np.abs(np.diff(losses)))
    first = int((smooth <= smooth.min() + noise / 2).argmax())
    has_fallen = smooth[0] - smooth.min() > 2 * noise
    return curve[WINDOW + first]["lr"] if has_fallen else None


def find_rate(build: Callable[[], None], train_step: Callable[[], Record]) -> tuple[float, str]:
    """`build` sets g.state to the run's starting point. Returns the rate, and the curve as JSON."""
    log.info(f"--lr=auto: a range test of up to {STEPS} steps")
    curve = measure(build, train_step)
    lowest = lowest_point(curve)
    if lowest is None:
        raise Refusal("--lr=auto: no rate lowered the loss. Give a number, or leave --lr out for the default.")
    lr = float(f"{lowest / MARGIN:.2g}")
    if lr < g.options.eta_min:
        raise Refusal(f"--lr=auto found {lr}, which is below --eta_min. Give --min_lr_ratio in place of that.")
    log.info(f"tuned: --lr={lr} (the loss was lowest at {lowest:.2g}; lr_range_test.json has the curve)")
    return lr, "[\n" + ",\n".join(map(to_json, curve)) + "\n]\n"

"""The spike guard: decides from a step's gradient norm whether its update may be applied."""

import math
import statistics
from argparse import Namespace
from dataclasses import dataclass, field

# --spike_threshold=auto is FACTOR times the median of the last WINDOW norms, once there are ENOUGH.
FACTOR, WINDOW, ENOUGH = 4.0, 50, 5


class SpikeError(ValueError):
    """The guard stopped the run. Its state is saved, and the message says how to go on."""


@dataclass
class Guard:
    recent: list[float] = field(default_factory=list)  # norms of the last applied steps
    streak: list[float] = field(default_factory=list)  # norms of the spikes since then

    def threshold(self, o: Namespace) -> float:
        if o.spike_threshold != "auto":
            return math.inf if o.spike_threshold is None else o.spike_threshold
        if len(self.recent) < ENOUGH:
            return math.inf
        # If one more spike would stop the run, the norms have probably risen to stay.
        # The threshold then follows the skipped steps, and not the applied ones.
        one_more_stops = len(self.streak) >= max(1, o.spike_limit - 1)
        has_risen = one_more_stops and all(map(math.isfinite, self.streak))
        typical = statistics.median(self.streak if has_risen else self.recent)
        return FACTOR * typical if typical else math.inf  # a threshold of 0 would make every step a spike

    def is_spike(self, o: Namespace, norm: float) -> bool:
        return not norm < self.threshold(o)  # true for nan, too

    def record(self, o: Namespace, norm: float) -> None:
        if self.is_spike(o, norm):
            self.streak.append(norm)
            return
        has_risen = len(self.recent) >= ENOUGH and norm >= FACTOR * statistics.median(self.recent)
        if has_risen and self.streak and o.spike_threshold == "auto":  # forget the norms from before the rise
            self.recent = [norm] * ENOUGH
        self.recent = [*self.recent, norm][-WINDOW:]
        self.streak = []

    def explain(self, o: Namespace, norm: float) -> str:
        cause = f">= threshold {self.threshold(o):.4g}" if math.isfinite(norm) else "is not finite"
        streak = f"; streak {len(self.streak) + 1} of {o.spike_limit}" if o.spike_action == "skip" else ""
        return f"gradient norm {norm:.4g} {cause}{streak}"

    def remedy(self, o: Namespace) -> str:
        """The flag with which a run that the guard stopped can go on."""
        if o.spike_action == "stop":
            return "--spike_action=skip"
        if all(map(math.isfinite, self.streak)):
            threshold = 2 * max(self.streak) or 1
            return f"--spike_threshold={threshold:.3g}"
        return f"--spike_limit={2 * len(self.streak)}"

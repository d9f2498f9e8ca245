"""What keeps a bad gradient from the weights: the spike guard, and float16's loss scale."""

import math
import statistics
from argparse import Namespace
from dataclasses import dataclass, field

# --spike_threshold=auto is FACTOR times the median of the last WINDOW norms, once there are ENOUGH.
FACTOR, WINDOW, ENOUGH = 4.0, 50, 5


class SpikeError(ValueError):
    """The guard stopped the run. Its state is saved, and the message says how to go on."""


class LossTooHigh(SpikeError):
    """--loss_watchdog_threshold stops a run in the same way as the spike guard."""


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


GROWTH_INTERVAL = 2000  # steps without an overflow before the scale doubles, as in torch.amp.GradScaler


def is_dynamic(o: Namespace) -> bool:
    return o.fp16 and (o.dynamic_loss_scale or o.static_loss_scale is None)


@dataclass
class LossScale:
    """GradScaler's rule on plain numbers: the loop already knows of an overflow, so this needs no sync."""

    value: float = 1.0
    good_steps: int = 0

    @classmethod
    def initial(cls, o: Namespace) -> "LossScale":
        return cls(o.static_loss_scale or (2.0**16 if o.fp16 else 1.0))

    def can_fall(self, o: Namespace) -> bool:
        """Whether an overflow may still be the scale's fault. At 1, it is the model's."""
        return is_dynamic(o) and self.value > 1

    def update(self, o: Namespace, overflow: bool) -> None:
        if overflow:
            self.value, self.good_steps = self.value / 2, 0
        elif is_dynamic(o):
            self.good_steps += 1
            if self.good_steps == GROWTH_INTERVAL:
                self.value, self.good_steps = min(2 * self.value, 2.0**32), 0

"""Whether the run has diverged, and which checkpoint is the last from before that. It changes no training bit."""

import math
import statistics
from dataclasses import dataclass, field

WINDOW = 10  # losses are averaged over this many steps
FACTOR, MARGIN = 1.25, 0.25  # a healthy loss is at most FACTOR times the lowest average, plus MARGIN nats
RUIN, STREAK = 10, 3  # a run has diverged once STREAK losses in a row are RUIN times an untrained model's


@dataclass
class Health:
    recent: list[float] = field(default_factory=list)  # the last WINDOW losses
    untrained: float = 1.0  # the loss of a uniform guess, or of step 1 if that is higher
    lowest: float = math.inf  # average so far
    checkpoint: int | None = None  # the step of the last healthy one
    too_high: int = 0  # losses in a row above --loss_watchdog_threshold

    def observe(self, step: int, loss: float, vocab_size: int, follows_save: bool) -> None:
        """A step's loss is that of the weights before its update, so it judges the checkpoint of the step before."""
        self.untrained = max(self.untrained, math.log(vocab_size))
        if step == 1 and math.isfinite(loss):
            self.untrained = max(self.untrained, loss)
        self.recent = [*self.recent, loss][-WINDOW:]
        if len(self.recent) == WINDOW and all(map(math.isfinite, self.recent)):
            self.lowest = min(self.lowest, statistics.fmean(self.recent))
        if follows_save and self._is_healthy(loss):
            self.checkpoint = step - 1

    def forget_losses(self) -> None:
        if not self.has_diverged:
            self.recent, self.lowest = [], math.inf

    def _is_healthy(self, loss: float) -> bool:
        lowest = min(self.lowest, self.untrained)
        return loss <= lowest + (FACTOR - 1) * abs(lowest) + MARGIN  # false for nan

    @property
    def has_risen(self) -> bool:
        return math.isfinite(self.lowest) and not any(map(self._is_healthy, self.recent))

    @property
    def has_diverged(self) -> bool:
        last = self.recent[-STREAK:]
        return len(last) == STREAK and not any(loss <= RUIN * self.untrained for loss in last)

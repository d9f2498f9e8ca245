"""Whether the run has diverged, and which checkpoint is the last from before that. It changes no training bit."""

import math
import statistics
from dataclasses import dataclass, field

_WINDOW = 10  # losses are averaged over this many steps
# A loss is healthy if it is at most _FACTOR times the lowest average so far, plus _MARGIN nats.
_FACTOR, _MARGIN = 1.25, 0.25
# A run has diverged once _STREAK losses in a row are over _DIVERGED times an untrained model's.
_STREAK, _DIVERGED = 3, 10


@dataclass
class Health:
    recent: list[float] = field(default_factory=list)  # the last _WINDOW losses
    untrained: float = 1.0  # the loss of a uniform guess, or of step 1 if that is higher
    lowest: float = math.inf  # the lowest average so far
    checkpoint: int | None = None  # the step of the last healthy checkpoint
    too_high: int = 0  # losses in a row above --loss_watchdog_threshold

    def observe(self, step: int, loss: float, vocab_size: int, follows_save: bool) -> None:
        """A step's loss is that of the weights before its update, so it judges the checkpoint of the step before."""
        self.untrained = max(self.untrained, math.log(vocab_size))
        if step == 1 and math.isfinite(loss):
            self.untrained = max(self.untrained, loss)
        self.recent = [*self.recent, loss][-_WINDOW:]
        if len(self.recent) == _WINDOW and all(map(math.isfinite, self.recent)):
            self.lowest = min(self.lowest, statistics.fmean(self.recent))
        if follows_save and self._is_healthy(loss):
            self.checkpoint = step - 1

    def forget_losses(self) -> None:
        if not self.has_diverged:
            self.recent, self.lowest = [], math.inf

    def _is_healthy(self, loss: float) -> bool:
        lowest = min(self.lowest, self.untrained)
        return loss <= lowest + (_FACTOR - 1) * abs(lowest) + _MARGIN  # false for nan

    @property
    def has_risen(self) -> bool:
        """Whether none of the recent losses is healthy."""
        return math.isfinite(self.lowest) and not any(map(self._is_healthy, self.recent))

    @property
    def has_diverged(self) -> bool:
        last = self.recent[-_STREAK:]
        return len(last) == _STREAK and not any(loss <= _DIVERGED * self.untrained for loss in last)

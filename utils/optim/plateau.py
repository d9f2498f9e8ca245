"""What the scheduled evaluations have shown, and what the run has done about it."""

import math
from argparse import Namespace
from dataclasses import dataclass

from .schedules import final_rate


@dataclass
class Plateau:
    best_loss: float | None = None
    best_step: int | None = None
    since_best: int = 0  # evaluations
    since_action: int = 0  # evaluations since the best, or since the last plateau
    lr_cuts: int = 0
    batch_increases: int = 0
    lr_scale: float = 1.0  # multiplies the scheduled rate
    segments: int = 1  # consecutive segments of each row in a step
    exhausted: bool = False  # the last plateau found no remedy left

    def observe(self, o: Namespace, step: int, loss: float) -> str | None:
        """Take in a validation loss. Returns the decision, if there was one, with its reason."""
        if math.isfinite(loss) and (self.best_loss is None or loss < self.best_loss):
            self.best_loss, self.best_step = loss, step
            self.since_best, self.since_action, self.exhausted = 0, 0, False
            return None
        self.since_best += 1
        self.since_action += 1
        if self.since_action <= o.patience:
            return None
        self.since_action, self.exhausted = 0, False
        reason = f"plateau at step {step}, {self.since_best} evaluation(s) without a new best"
        if self.batch_increases < o.increase_batch_on_plateau:
            self.batch_increases += 1
            self.segments *= o.batch_factor
            tally = f"{self.batch_increases} of {o.increase_batch_on_plateau}"
            return f"{reason}: the batch grows to {self.segments} segments of each row ({tally})"
        if self.lr_cuts < o.reduce_lr_on_plateau:
            self.lr_cuts += 1
            self.lr_scale *= o.lr_factor
            tally = f"{self.lr_cuts} of {o.reduce_lr_on_plateau}"
            return f"{reason}: the learning rate falls to {self.lr_scale:g} of its schedule ({tally})"
        self.exhausted = True
        return None

    def forget_best(self) -> None:
        self.best_loss = self.best_step = None
        self.since_best, self.since_action, self.exhausted = 0, 0, False

    def scale(self, o: Namespace, lr: float) -> float:
        """The scheduled rate after the cuts, which stop at the final rate."""
        return max(lr * self.lr_scale, min(lr, final_rate(o)))

    def stops(self, o: Namespace) -> bool:
        """A bare --early_stop waits for a plateau that has no remedy left. --early_stop=N counts evaluations."""
        if o.early_stop is True:
            return self.exhausted
        return 0 < o.early_stop <= self.since_best

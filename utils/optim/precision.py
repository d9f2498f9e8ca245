"""float16's loss scale. The rest of mixed precision is autocast(), in model/interface.py."""

from argparse import Namespace
from dataclasses import dataclass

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

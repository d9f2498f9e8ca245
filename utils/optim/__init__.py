"""Optimizers, their schedules, the loss scale, the spike guard and plateaus."""

from .base import has_modes
from .groups import AnyOptimizer, note_settings, set_rate
from .guard import Guard, LossScale
from .optimizers import build_optimizer, load_optimizer
from .plateau import Plateau
from .schedules import learning_rate, relora_factor

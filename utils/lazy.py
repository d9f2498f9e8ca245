"""Features that most runs do without. Each is imported when one of its functions is first called."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["ema", "relora", "tuning", "wandb_mirror"]


class _Lazy:
    def __init__(self, path: str) -> None:
        self._path = path

    def __getattr__(self, name: str) -> Any:
        return getattr(import_module(self._path, __package__), name)


if TYPE_CHECKING:
    from .run import ema, relora, tuning, wandb_mirror
else:
    ema = _Lazy(".run.ema")
    relora = _Lazy(".run.relora")
    tuning = _Lazy(".run.tuning")
    wandb_mirror = _Lazy(".run.wandb_mirror")

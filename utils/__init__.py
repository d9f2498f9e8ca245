"""The parts that train.py is made of. `g` is the live run (globals.py), installed or not."""

from typing import TYPE_CHECKING

from . import moved  # noqa: F401 (it makes the old paths of moved modules importable)

if TYPE_CHECKING or __package__ == "utils":
    import globals as g
else:
    from .. import globals as g

__all__ = ["g"]

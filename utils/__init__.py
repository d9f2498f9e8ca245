"""The parts that train.py is made of. `g` is the live run (globals.py), installed or not."""

import os
from typing import TYPE_CHECKING

from .first_use import call_each_kernel_once
from .imports import keep_sources

if TYPE_CHECKING or __package__ == "utils":
    import globals as g
else:
    from .. import globals as g

__all__ = ["g"]

keep_sources()
call_each_kernel_once()  # here, so that it comes before any code of a user's that imports samebits

# On CUDA, transformers would download kernels and run them. It reads this variable each time that it loads a model,
# so setting it here works even if a script has imported transformers already.
os.environ.setdefault("USE_HUB_KERNELS", "0")

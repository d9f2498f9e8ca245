"""From files to tokens to batches."""

from .batches import Batch
from .interface import Data

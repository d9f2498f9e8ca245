"""Writing a corpus, and reading it in this process."""

import numpy as np
from helpers import options

from utils.build import load_data
from utils.text.batches import Corpus
from utils.text.cache import Split
from utils.text.tokenizers import Bytes


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def counting(n, start=0):
    """A corpus in which each token is its own position."""
    return Corpus(Bytes(), dict.fromkeys(("train", "valid"), Split(np.arange(start, start + n), "")), {})


def load(data, **changes):
    return load_data(options(data=str(data), **changes))


def texts(data, **changes):
    return {name: bytes(split.tokens[:]).decode() for name, split in load(data, **changes).splits.items()}


def whole(data, **changes):
    found = texts(data, **changes)
    return found["train"] + found["valid"]

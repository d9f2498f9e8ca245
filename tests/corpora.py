"""Writing a corpus, and reading it in this process."""

import numpy as np
import pytest
from helpers import options

from utils.build import load_data
from utils.text import survey
from utils.text.batches import Corpus
from utils.text.cache import Split
from utils.text.tokenizers import Bytes


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    """For modules that import it. Their tests must not rewrite a file with as many bytes, which could go unnoticed."""
    monkeypatch.setattr(survey, "wait_for_clock_tick", lambda stamp: None)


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

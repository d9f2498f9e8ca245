"""Python's, NumPy's and torch's global generators: seeding them from a key, and saving them."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed(device: torch.device, *key: Any) -> None:
    number = int.from_bytes(hashlib.sha256(repr(key).encode()).digest()[:8], "little") >> 1
    random.seed(number)
    np.random.seed(divmod(number, 2**32))
    torch.default_generator.manual_seed(number)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(number)


def get_state(device: torch.device) -> dict[str, Any]:
    name, keys, *rest = np.random.get_state()
    state = {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *rest),
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(device: torch.device, state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(state["numpy"]))
    torch.set_rng_state(state["cpu"].clone())
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].clone(), device)


@contextmanager
def keyed(device: torch.device, *key: Any) -> Iterator[None]:
    """Inside, all randomness follows from the key alone. Outside, it is as if nothing had been drawn."""
    before = get_state(device)
    seed(device, *key)
    try:
        yield
    finally:
        set_state(device, before)

"""A comparison for users' own tests. It imports nothing of ours, so it also works on its own."""

from typing import Any

import torch


def assert_close(observed: Any, expected: Any, rtol: float = 1e-5, atol: float = 1e-8) -> None:
    """Raise AssertionError unless two numbers, lists, arrays or tensors agree in shape and value."""
    a, b = (torch.as_tensor(x, dtype=torch.float64, device="cpu") for x in (observed, expected))
    torch.testing.assert_close(a, b, rtol=rtol, atol=atol)

"""The values of state.keep(): turning a checkpoint's plain data back into their own types."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def restore(saved: Any, like: Any) -> Any:
    """`saved`, with the types and devices of `like`, which is the value's initial one."""
    if hasattr(like, "load_state_dict") and isinstance(saved, dict):
        like.load_state_dict(saved)
        return like
    if isinstance(like, nn.Parameter) and isinstance(saved, Tensor):
        with torch.no_grad():
            return like.copy_(saved)
    if isinstance(like, Tensor) and isinstance(saved, Tensor):
        return saved.to(like.device).requires_grad_(like.requires_grad)
    if isinstance(like, np.generic):
        return type(like)(saved)
    if isinstance(like, dict) and isinstance(saved, dict):
        restored = copy.copy(like)
        restored.clear()
        for key, item in saved.items():
            restored[key] = restore(item, _initial_item(like, key))
        return restored
    if isinstance(like, list | tuple) and isinstance(saved, list | tuple) and len(like) == len(saved):
        items = list(map(restore, saved, like))
        is_named_tuple = hasattr(like, "_fields")
        return type(like)(*items) if is_named_tuple else type(saved)(items)
    return saved


def _initial_item(like: dict[Any, Any], key: Any) -> Any:
    if key not in like and isinstance(like, defaultdict) and like.default_factory:
        return like.default_factory()
    return like.get(key)

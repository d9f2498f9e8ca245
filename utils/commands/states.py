"""The entries of a checkpoint's state by name, and how those of two checkpoints differ."""

import reprlib
from typing import Any

import torch
from torch import Tensor

from ..run import checkpoint
from ..run.checkpoint import Saved

_SHOWN = 3  # entries of each part
_PIECE = 2**18  # elements that are copied at once


def entries(saved: Saved) -> dict[str, Any]:
    """Dotted name -> a tensor or a plain value, for all that later steps depend on. The fingerprint's parts lead."""
    parts, groups = checkpoint.trained_parts(saved), saved["optimizer"]["param_groups"]
    name_of: dict[int, str] = {}  # an optimizer numbers its parameters. The numbers stay where a group has no names.
    for group in groups:
        name_of |= dict(zip(group["params"], group.get("names", ()), strict=False))
    parts["optimizer"] = {name_of.get(number, number): own for number, own in saved["optimizer"]["state"].items()}
    others = {key: saved[key] for key in ("base", "guard", "plateau", "random", "tokens")} | {"param_groups": groups}
    leaves = [*checkpoint.leaves(parts), *checkpoint.leaves(others)]
    return {name: leaf for name, leaf in leaves if not isinstance(leaf, dict)}  # not an empty one


def report(a: Saved, b: Saved, only_shared: bool = False) -> list[str]:
    """A few lines for each part that differs, however large the model is."""
    ours, theirs = entries(a), entries(b)
    parts: dict[str, list[str]] = {}
    for name in ours | theirs:
        if only_shared and not (name in ours and name in theirs):  # as another worker's generators are not
            continue
        if checkpoint.digest(ours.get(name)) != checkpoint.digest(theirs.get(name)):
            parts.setdefault(name.partition(".")[0], []).append(name)
    lines = []
    for part, names in parts.items():
        # Another shape or type, or a missing tensor, explains the other values, and so comes first.
        names.sort(key=lambda name: _layout(ours.get(name)) == _layout(theirs.get(name)))
        lines += [f"{name}: {_difference(ours.get(name), theirs.get(name))}" for name in names[:_SHOWN]]
        if len(names) > _SHOWN:
            lines.append(f"and {len(names) - _SHOWN:,} more in {part}")
    return lines


def _layout(leaf: Any) -> str | None:
    return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}" if isinstance(leaf, Tensor) else None


def _difference(a: Any, b: Any) -> str:
    """Elements are compared by their bytes, so that -0.0 is not 0.0, and a nan is itself."""
    if not _layout(a) or _layout(a) != _layout(b):
        return " | ".join(_layout(side) or reprlib.repr(side) for side in (a, b))
    count, largest = 0, torch.zeros(())
    for x, y in zip(a.reshape(-1).split(_PIECE), b.reshape(-1).split(_PIECE), strict=True):
        differs = (x.view(torch.uint8) != y.view(torch.uint8)).view(len(x), -1).any(dim=1)
        count += int(differs.sum())
        distance = (x.cdouble() - y.cdouble()).abs()  # every type converts to complex
        largest = largest.maximum(distance.where(differs, 0).max())
    return f"{count:,} of {a.numel():,} elements, by up to {largest:.3g}"

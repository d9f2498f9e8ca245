"""The entries of a checkpoint's state by name, and how those of two checkpoints differ."""

import reprlib
from typing import Any

import torch
from torch import Tensor

from ..run import checkpoint
from ..run.checkpoint import Saved
from ..text.sources import listed

Entries = dict[str, Any]  # dotted name -> a tensor or a plain value

_PARTS = {"model": "weights", "optimizer": "optimizer", "mems": "mems", "extra": "kept state"}
_SHOWN = 3  # entries of each part
_PIECE = 2**18  # elements that are copied at once


def trained(saved: Saved) -> Entries:
    """What the fingerprint covers."""
    parts = checkpoint.trained_parts(saved)
    parts["optimizer"]["state"] = _moments_by_name(saved)
    return {name: leaf for name, leaf in checkpoint.leaves(parts) if not isinstance(leaf, dict)}  # not an empty one


def others(saved: Saved) -> Entries:
    """The rest of what later steps depend on. It also changes with the number of workers, or of evaluations."""
    parts = {key: saved[key] for key in ("base", "guard", "plateau", "random", "tokens")}
    return dict(checkpoint.leaves(parts | {"optimizer.param_groups": saved["optimizer"]["param_groups"]}))


def _moments_by_name(saved: Saved) -> dict[Any, Any]:
    """An optimizer numbers its parameters. The numbers stay where a group has no names."""
    moments, groups = saved["optimizer"]["state"], saved["optimizer"]["param_groups"]
    name_of: dict[int, str] = {}
    for group in groups:
        name_of |= dict(zip(group["params"], group.get("names", ()), strict=False))
    return {name_of.get(number, number): own for number, own in moments.items()}


def hashes(entries: Entries) -> dict[str, str]:
    return {name: checkpoint.digest(leaf) for name, leaf in entries.items()}


def differing(ours: Entries, theirs: Entries) -> list[str]:
    """The names of the entries whose bits differ, or that one side lacks."""
    a, b = hashes(ours), hashes(theirs)
    return [name for name in a | b if a.get(name) != b.get(name)]


def report(a: Saved, b: Saved) -> list[str]:
    """A few lines for each part that differs, however large the model is."""
    ours, theirs = trained(a), trained(b)
    changed = differing(ours, theirs)
    # Another shape or type, or a missing tensor, explains the other values, and so comes first.
    changed.sort(key=lambda name: _layout(ours.get(name)) == _layout(theirs.get(name)))
    lines = []
    for title in (*_PARTS.values(), "counters"):
        names = [name for name in changed if _title(name) == title]
        if names:
            total = sum(_title(name) == title for name in ours | theirs)
            lines.append(f"{title}: {len(names):,} of {total:,} differ")
            lines += [f"  {name}: {_difference(name, ours, theirs)}" for name in names[:_SHOWN]]
    if names := differing(others(a), others(b)):
        lines.append(f"outside the fingerprint: {listed(names, most=_SHOWN)}")
    return lines


def _title(name: str) -> str:
    return _PARTS.get(name.partition(".")[0], "counters")


def _layout(leaf: Any) -> str | None:
    return f"{str(leaf.dtype).removeprefix('torch.')} {list(leaf.shape)}" if isinstance(leaf, Tensor) else None


def _difference(name: str, ours: Entries, theirs: Entries) -> str:
    a, b = ours.get(name), theirs.get(name)
    if isinstance(a, Tensor) and isinstance(b, Tensor) and _layout(a) == _layout(b):
        return _in_elements(a, b)
    sides = [_layout(side[name]) or reprlib.repr(side[name]) if name in side else "missing" for side in (ours, theirs)]
    return " | ".join(sides)


def _in_elements(a: Tensor, b: Tensor) -> str:
    """By their bytes, so that -0.0 is not 0.0, and a nan is itself."""
    count, largest = 0, torch.zeros(())
    for x, y in zip(a.reshape(-1).split(_PIECE), b.reshape(-1).split(_PIECE), strict=True):
        differs = (x.view(torch.uint8) != y.view(torch.uint8)).view(len(x), -1).any(dim=1)
        count += int(differs.sum())
        distance = (x.cdouble() - y.cdouble()).abs()  # every type converts to complex
        largest = largest.maximum(distance.where(differs, 0).max())
    return f"{count:,} of {a.numel():,} elements, by up to {largest:.3g}"

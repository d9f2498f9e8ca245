"""The value of --mix: paths and their weights. A source is known by its name, so that its path may change."""

import glob
import os
from collections import Counter
from fractions import Fraction
from pathlib import Path
from typing import Any

Weights = dict[str, float]  # by path


def paths_by_name(mix: Weights) -> dict[str, str]:
    """Sorted by name. A name is a path's last part, or as many last parts as it takes to be unique."""
    parts = {source: Path(os.path.abspath(source)).parts for source in mix}
    sources_ending_in = Counter(own[start:] for own in parts.values() for start in range(len(own)))
    named = {}
    for source, own in parts.items():
        length = 1
        while length < len(own) and glob.has_magic(own[-length]):  # web/*.bin is a better name than *.bin
            length += 1
        while length < len(own) and sources_ending_in[own[-length:]] > 1:
            length += 1
        named["/".join(own[-length:])] = source
    return dict(sorted(named.items()))


def shares(mix: Weights | None) -> dict[str, Fraction]:
    """Each source's fraction of the tokens, by name. Exact, so that 0.3 and 0.1 give the same batches as 3 and 1."""
    if not mix:
        return {}
    exact = {name: Fraction(str(mix[source])) for name, source in paths_by_name(mix).items()}
    total = sum(exact.values())
    return {name: weight / total for name, weight in exact.items()}


def relocated(options: dict[str, Any], to: Weights | None) -> dict[str, Any]:
    """The options, with their mix's sources at the paths that they have in the mix `to`."""
    if not (options.get("mix") and to):
        return options
    old, new = paths_by_name(options["mix"]), paths_by_name(to)
    moved = {new.get(name, source): options["mix"][source] for name, source in old.items()}
    return options | {"mix": moved}

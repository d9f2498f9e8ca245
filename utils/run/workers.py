"""The processes of a run, and how they agree. This is the case of one; distributed.py has that of several."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

from .. import arithmetic
from ..errors import Refusal

T = TypeVar("T")


def launched(local: bool) -> tuple[int, int]:
    """(rank, number of workers), as torchrun gave them."""
    if local or "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class Workers:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, rows: int, at_a_time: int) -> dict[int, slice]:
        """Cut the rows into micro-batches. Returns this worker's: index among all of them -> rows."""
        n = math.ceil(rows / at_a_time)
        first = math.ceil(n * self.rank / self.size)
        end = math.ceil(n * (self.rank + 1) / self.size)
        return {i: slice(i * at_a_time, min((i + 1) * at_a_time, rows)) for i in range(first, end)}

    def sum(self, values: list[float]) -> list[float]:
        """Exact, and so the same on any number of workers, if only one worker fills each place."""
        return self.reduce(values, "SUM")

    def max(self, values: list[float]) -> list[float]:
        return self.reduce(values, "MAX")

    def reduce(self, values: list[float], operation: str) -> list[float]:
        return values

    def gather(self, value: T, everywhere: bool = False) -> list[T]:
        """Every worker's plain data and tensors, in rank order. Unless `everywhere`, only the first worker gets all."""
        return [value]

    def pool(self, entries: list[tuple[Any, str, float, int]]) -> dict[str, tuple[float, int]]:
        """All workers' (place, name, sum, count) -> each name's sum and count, added in the order of the places."""
        sums, counts = defaultdict(list), Counter[str]()
        for _, name, value, count in sorted(chain(*self.gather(entries, everywhere=True))):
            sums[name].append(value)
            counts[name] += count
        return {name: (arithmetic.total(sums[name]), counts[name]) for name in sums}

    def check_agree(self, **values: Any) -> None:
        for rank, theirs in enumerate(by_rank := self.gather(values, everywhere=True)):
            if differing := [name for name in values if theirs[name] != by_rank[0][name]]:
                raise Refusal(
                    f"workers 0 and {rank} start with different {' and '.join(differing)}. "
                    "Give all machines the same command, the same data, and a --logdir that they share."
                )

    def on_main(self, function: Callable[[], T]) -> T:
        """Run a function on the first worker only. All workers get its result, or its refusal."""
        result: Any = None
        try:
            result = function() if self.is_main else None
        except Refusal as error:
            self.gather((None, str(error)), everywhere=True)
            raise
        result, refusal = self.gather((result, None), everywhere=True)[0]
        if refusal:
            raise Refusal(refusal)
        return result

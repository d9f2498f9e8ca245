"""The processes of a run under torchrun, and how they agree. With one process, all of this is trivial.

Numbers and messages travel on the CPU, over gloo. Only gradients use NCCL.
"""

import functools
import io
import math
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import Failure, Refusal

T = TypeVar("T")
# A worker may wait days while another tokenizes. One that dies closes its sockets, which ends the wait at once.
PATIENCE = timedelta(days=7)
_SECONDS_TO_LEAVE = 5  # after an error


def launched(local: bool) -> tuple[int, int]:
    """(rank, number of workers), as torchrun gave them."""
    if local or "RANK" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1))


def join_workers(local: bool) -> "Workers":
    rank, size = launched(local)
    if size > 1 and not dist.is_initialized():
        store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=PATIENCE))
        store = dist.PrefixStore(_new_prefix(store, rank, size), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
        sys.excepthook = functools.partial(_report_and_leave, sys.excepthook)
    return Workers(rank, size, 0 if local else int(os.environ.get("LOCAL_RANK", 0)))


def _new_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree on a prefix for keys, because after a restart torchrun's store still holds the dead workers' addresses.

    TORCHELASTIC_RESTART_COUNT will not do: each machine counts only its own workers' failures. So worker 0 draws the
    prefix, and each of the others asks for it under a random key, where no earlier answer can be.
    """
    key = secrets.token_hex(16)
    if rank > 0:
        store.set(f"asks/{rank}", key)
        prefix = store.get(f"answers/{key}").decode()
        store.set(f"{prefix}/heard/{rank}", "yes")
        return prefix

    waiting = list(range(1, size))
    while waiting:  # ask again until each has heard: a key that is read may still be a dead worker's
        for other in waiting:
            theirs = store.get(f"asks/{other}").decode()
            store.set(f"answers/{theirs}", key)
        time.sleep(0.01)
        waiting = [other for other in waiting if not store.check([f"{key}/heard/{other}"])]
    return key


def leave(code: int = 0) -> None:
    """Leave the process group. After an error, which is a `code` other than 0, exit by force if that hangs.

    It would hang on GPUs: NCCL's shutdown waits for all workers, and those without an error are waiting for this one.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return
    deadline = threading.Timer(_SECONDS_TO_LEAVE, os._exit, [code])
    if code:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):  # the error may be a full disk
                stream.flush()
        deadline.start()
    dist.destroy_process_group()
    deadline.cancel()
    time.sleep(0.2)  # gloo's threads need the GIL to drop their last tensors, and abort if Python is exiting


def _report_and_leave(report: Callable[..., Any], *error: Any) -> None:
    """For an uncaught exception. Left to Python's own exit, NCCL's teardown would have no deadline."""
    try:
        report(*error)
    finally:
        leave(1)


@dataclass
class Workers:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    nccl: Any = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, rows: int, at_a_time: int) -> dict[int, slice]:
        """Cut the rows into micro-batches. Returns this worker's: index among all of them -> rows."""
        n = math.ceil(rows / at_a_time)
        first = math.ceil(n * self.rank / self.size)
        end = math.ceil(n * (self.rank + 1) / self.size)
        return {i: slice(i * at_a_time, min((i + 1) * at_a_time, rows)) for i in range(first, end)}

    def gradient_group(self, device: torch.device) -> Any:
        """The process group for gradients. None is the default one, on gloo."""
        if device.type != "cuda":
            return None
        if self.nccl is None:
            self.nccl = dist.new_group(backend="nccl")
        return self.nccl

    def sum(self, values: list[float]) -> list[float]:
        """Exact, and so the same on any number of workers, if only one worker fills each place."""
        return self.reduce(values, "SUM")

    def max(self, values: list[float]) -> list[float]:
        return self.reduce(values, "MAX")

    def reduce(self, values: list[float], operation: str) -> list[float]:
        if self.size == 1:
            return values
        tensor = torch.tensor(values, dtype=torch.float64)
        self.talk(lambda: dist.all_reduce(tensor, getattr(dist.ReduceOp, operation)))
        return tensor.tolist()

    def gather(self, value: T, everywhere: bool = False) -> list[T]:
        """Every worker's plain data and tensors, in rank order. Unless `everywhere`, only the first worker gets all."""
        if self.size == 1:
            return [value]
        buffer = io.BytesIO()
        torch.save(value, buffer)  # not gather_object, which would unpickle whatever arrives
        data = buffer.getvalue()
        only_my_size = [0.0] * self.size
        only_my_size[self.rank] = len(data)
        sizes = [int(size) for size in self.sum(only_my_size)]
        mine = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        if not (everywhere or self.is_main):
            self.talk(lambda: dist.gather(mine, dst=0))
            return [value]

        parts = [torch.empty_like(mine) for _ in sizes]
        if everywhere:
            self.talk(lambda: dist.all_gather(parts, mine))
        else:
            self.talk(lambda: dist.gather(mine, parts, dst=0))
        files = (io.BytesIO(part[:size].numpy().tobytes()) for part, size in zip(parts, sizes, strict=True))
        return [torch.load(file, map_location="cpu", weights_only=True) for file in files]

    def on_main(self, function: Callable[[], T]) -> T:
        """Run a function on the first worker only. All workers get its result, or its refusal."""
        result: Any = None
        refusal = None
        try:
            result = function() if self.is_main else None
        except Refusal as error:
            refusal = str(error)
        result, refusal = self.gather((result, refusal), everywhere=True)[0]
        if refusal:
            raise Refusal(refusal)
        return result

    def talk(self, collective: Callable[[], Any]) -> None:
        """Run a collective operation. If another worker has died, say so without a traceback."""
        try:
            collective()
        except RuntimeError as error:
            raise self.lost_another(error) from None

    def lost_another(self, error: RuntimeError) -> Failure:
        return Failure(f"worker {self.rank} lost another worker; see that one's error. ({error})")

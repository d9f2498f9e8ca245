"""Several workers under torchrun. Numbers and messages travel on the CPU, over gloo. Only gradients use NCCL."""

import functools
import io
import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import Failure
from .workers import Workers

T = TypeVar("T")
# A worker may wait days while another tokenizes. One that dies closes its sockets, which ends the wait at once.
PATIENCE = timedelta(days=7)
_SECONDS_TO_LEAVE = 5  # after an error


class Distributed(Workers):
    def __init__(self, rank: int, size: int, local_rank: int) -> None:
        super().__init__(rank, size, local_rank)
        self.nccl: Any = None
        if not dist.is_initialized():
            store, _, _ = next(dist.rendezvous("env://", rank, size, timeout=PATIENCE))
            store = dist.PrefixStore(_new_prefix(store, rank, size), store)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=PATIENCE)
            sys.excepthook = functools.partial(_report_and_leave, sys.excepthook)

    def gradient_group(self, device: torch.device) -> Any:
        """The process group for gradients. None is the default one, on gloo."""
        if device.type == "cuda" and self.nccl is None:
            self.nccl = dist.new_group(backend="nccl")
        return self.nccl if device.type == "cuda" else None

    def reduce(self, values: list[float], operation: str) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64)
        self.talk(dist.all_reduce, tensor, getattr(dist.ReduceOp, operation))
        return tensor.tolist()

    def gather(self, value: T, everywhere: bool = False) -> list[T]:
        buffer = io.BytesIO()
        torch.save(value, buffer)  # not gather_object, which would unpickle whatever arrives
        data = buffer.getvalue()
        sizes = [int(size) for size in self.sum([len(data) if rank == self.rank else 0 for rank in range(self.size)])]
        mine = torch.frombuffer(bytearray(data.ljust(max(sizes), b"\0")), dtype=torch.uint8)
        parts = [torch.empty_like(mine) for _ in sizes] if everywhere or self.is_main else None
        if everywhere:
            self.talk(dist.all_gather, parts, mine)
        else:
            self.talk(dist.gather, mine, parts, dst=0)
        if parts is None:
            return [value]
        files = (io.BytesIO(part[:size].numpy().tobytes()) for part, size in zip(parts, sizes, strict=True))
        return [torch.load(file, map_location="cpu", weights_only=True) for file in files]

    def talk(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Run a collective operation. If another worker has died, say so without a traceback."""
        try:
            collective(*args, **kwargs)
        except RuntimeError as error:
            raise self.lost_another(error) from None

    def lost_another(self, error: RuntimeError) -> Failure:
        return Failure(f"worker {self.rank} lost another worker; see that one's error. ({error})")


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

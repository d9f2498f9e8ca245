"""The processes of a random history: train.py with a signal on its way, and the run that is never stopped."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

import train
from utils import g
from utils.run import checkpoint

# Each process is a fork of a server that has only imported the code, which saves the seconds of importing torch.
SERVER = multiprocessing.get_context("forkserver")
_ONE_THREAD = threading.Lock()  # start() polls all children, and two threads that poll one lose its exit code
_WRITES = "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree"

Changes = list[tuple[int, str, Any]]  # from this step on, this option has this value
Variables = dict[str, str]


class Strike(NamedTuple):
    signal: int
    event: int  # it comes at this change to the disk, or step, counted from the process's start
    delay: float  # or this many seconds later, in the middle of whatever runs then
    rank: int = 0


def _arm(strike: Strike) -> None:
    events = 0

    def count() -> None:
        nonlocal events
        events += 1
        if events == strike.event and strike.delay:
            timer = threading.Timer(strike.delay, os.kill, (os.getpid(), strike.signal))
            timer.daemon = True
            timer.start()
        elif events == strike.event:
            os.kill(os.getpid(), strike.signal)

    def audit(name: str, args: tuple[Any, ...]) -> None:
        writes = name in _WRITES or (name == "open" and bool(args[2] & (os.O_WRONLY | os.O_RDWR)))
        if writes and "/code/utils" not in str(args[0]):  # or most strikes would meet the copying of the code
            count()

    def train_step(original: Any = train.train_step) -> Any:
        count()
        return original()

    train.train_step = train_step
    sys.addaudithook(audit)


def _change_on_the_way(changes: Changes, fingerprints: Path) -> None:
    """Set the options in the running loop, so that nothing of saving or resuming is involved."""

    def reason_to_end(events: Any, original: Any = train.reason_to_end) -> str:
        vars(g.options).update({name: value for step, name, value in changes if step == g.state.step})
        saved = g.state.state_dict()
        if g.workers.is_main:
            with open(fingerprints, "a") as file:
                print(json.dumps(checkpoint.fingerprint(saved)), file=file)
        return original(events)

    train.reason_to_end = reason_to_end


def _main(argv: list[str], folder: Path, strike: Strike | None, changes: Changes | None, torchrun: Variables) -> None:
    os.chdir(folder)
    os.environ.update(torchrun)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed fork would leak
    for descriptor in (1, 2):
        os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_APPEND), descriptor)
    if strike:
        _arm(strike)
    if changes is not None:
        _change_on_the_way(changes, folder / "fingerprints")
    sys.exit(train.main(argv))


def _as_torchrun_gives(workers: int) -> list[Variables]:
    if workers == 1:
        return [{}]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": str(workers)}
    shared["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(workers)]


def launch(
    argv: list[str], folder: Path, strike: Strike | None = None, changes: Changes | None = None, workers: int = 1
) -> tuple[int | None, str]:
    """The exit code of the worker that is struck, or else of the first, and what all have printed."""
    (folder / "output").write_bytes(b"")
    struck = strike.rank if strike else 0
    processes = [
        SERVER.Process(target=_main, args=(argv, folder, strike if rank == struck else None, changes, variables))
        for rank, variables in enumerate(_as_torchrun_gives(workers))
    ]
    with _ONE_THREAD:
        for process in processes:
            process.start()
    wait([processes[struck].sentinel], timeout=300)
    with _ONE_THREAD:
        code = processes[struck].exitcode
    for process in processes:  # as torchrun ends the others once one has died
        wait([process.sentinel], timeout=0 if code == -signal.SIGKILL else 10)
        with _ONE_THREAD:
            process.kill()
            process.join()
    return code, (folder / "output").read_text()

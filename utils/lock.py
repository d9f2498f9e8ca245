"""A lock that dies with its process, also on a file system without flock, as some Lustre and NFS mounts are.

There, the holder keeps changing the file's ctime, and a newcomer watches it. Machines' clocks need not agree.
filelock's own fallback goes by the holder's process id, which another machine cannot look up.
"""

import errno
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from .errors import Refusal

log = logging.getLogger("samebits")

_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP
_BEAT_SECONDS = 1.0
_BEATS_MISSED = 15  # before the holder counts as dead


class Busy(Refusal):
    """Another live process holds the lock."""


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, or raise Busy. The file is made if need be, and is never written or removed."""
    busy = Busy(f"another process holds {path}. Stop it, or wait for it to end.")
    try:
        path.touch(exist_ok=False)
        is_new = True
    except FileExistsError:
        is_new = False

    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise busy from None
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            if not is_new and _has_heartbeat(path):
                raise busy from None
            stack.enter_context(_heartbeat(path))
        yield


def _has_heartbeat(path: Path) -> bool:
    first = _last_beat(path)
    for missed in range(_BEATS_MISSED):
        if missed == 3:  # a live holder has usually shown itself by now
            log.info(f"without flock, it takes {_BEAT_SECONDS * _BEATS_MISSED:g} s to be sure that {path} is free")
        time.sleep(_BEAT_SECONDS)
        if _last_beat(path) != first:
            return True
    return False


def _last_beat(path: Path) -> int:
    with open(path, "rb") as file:  # opening makes NFS ask the server, where stat may answer from a cache
        return os.fstat(file.fileno()).st_ctime_ns


def _beat(path: Path) -> None:
    """Change ctime alone, by setting the other times to what they are. The file may be a user's."""
    status = path.stat()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextmanager
def _heartbeat(path: Path) -> Iterator[None]:
    released = threading.Event()

    def keep_beating() -> None:
        while not released.wait(_BEAT_SECONDS):
            with suppress(OSError):  # a file server may be away for a moment
                _beat(path)

    path = path.absolute()  # the process may change its directory
    _beat(path)
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        released.set()
        thread.join()

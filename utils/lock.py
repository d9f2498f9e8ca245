"""A lock that dies with its process, also on a file system without flock, as some Lustre and NFS mounts are.

There it is a lease, which the holder keeps renewing and a newcomer watches. Machines' clocks need not agree.
FileLock's own fallback goes by the holder's process id alone, which another machine cannot look up.
"""

import errno
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, SoftFileLease, Timeout

from .errors import Refusal, log

_NO_FLOCK = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP
_LEASE_SECONDS = 15.0  # without a renewal, before the holder counts as dead


class Busy(Refusal):
    """Another live process holds the lock."""


def lease_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


@contextmanager
def held(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, or raise Busy. The file is made if need be, and is never written or removed."""
    with ExitStack() as stack:
        try:
            stack.enter_context(_acquired(path))
        except Timeout:
            raise Busy(f"another process holds {path}. Stop it, or wait for it to end.") from None
        yield


def _acquired(path: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(path, fallback_to_soft=False).acquire(blocking=False)
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    if lease_of(path).exists():
        log.info(f"without flock, it can take {_LEASE_SECONDS:g} s to tell if {path.name} is free")
    return SoftFileLease(lease_of(path), lease_duration=_LEASE_SECONDS).acquire(timeout=1.2 * _LEASE_SECONDS)

"""The lock of a run's folder and of the token cache, with flock and without."""

import errno
import fcntl
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from helpers import ROOT, options, server, wait_for

from utils import lock
from utils.build import load_data
from utils.text import cache

LEASE_SECONDS = 1.5


def break_flock(patch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    if number:
        patch.setattr(fcntl, "flock", flock)
    patch.setattr(lock, "_LEASE_SECONDS", LEASE_SECONDS)


def hold(path, number, sign):
    break_flock(pytest.MonkeyPatch(), number)
    socket.gethostname = lambda: "another-machine"
    with lock.held(path):
        sign.touch()
        time.sleep(500)


@contextmanager
def held_by_another(path, number, sign):
    holder = server.Process(target=hold, args=(path, number, sign))
    holder.start()
    try:
        wait_for(sign.exists)
        yield
    finally:
        holder.kill()
        holder.join()


@pytest.mark.parametrize(
    ("number", "users_text"),
    [(None, None), (None, b"mine"), (errno.ENOSYS, None), (errno.ENOLCK, b"mine")],
)
def test_a_live_holder_is_noticed_and_a_killed_one_is_not(tmp_path, monkeypatch, number, users_text):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    path = folder / ".lock"
    if users_text:
        path.write_bytes(users_text)
        os.utime(path, ns=(7, 7))
    break_flock(monkeypatch, number)

    with held_by_another(path, number, tmp_path / "holds"), pytest.raises(lock.Busy), lock.held(path):
        pass
    assert not number or b"another-machine" in lock.lease_of(path).read_bytes()  # so only its age can free it
    for _ in range(2):  # after a kill, and after a release
        with lock.held(path):
            pass

    assert list(folder.iterdir()) == [path]
    assert path.read_bytes() == (users_text or b"")
    assert not users_text or path.stat().st_mtime_ns == 7


def test_without_flock_a_refused_run_leaves_no_folder(run, tmp_path):
    edit = "import errno, pytest, test_lock; test_lock.break_flock(pytest.MonkeyPatch(), errno.EOPNOTSUPP)"
    run("a/b", code=2, data="missing", edit=edit)
    assert not (tmp_path / "a").exists()


def test_other_errors_are_not_taken_for_a_missing_flock(tmp_path, monkeypatch):
    break_flock(monkeypatch, errno.EIO)
    with pytest.raises(OSError, match="Input/output"), lock.held(tmp_path / ".lock"):
        pass


def test_without_flock_the_cache_waits_for_a_builder_only_while_it_lives(tmp_path, monkeypatch):
    expected = load_data(options(data=ROOT / "data", cache_dir=tmp_path / "first")).identity()
    (name,) = (path.name for path in tmp_path.glob("first/*.lock"))
    (tmp_path / "cache").mkdir()
    break_flock(monkeypatch, errno.ENOSYS)
    said = []
    monkeypatch.setattr(cache.log, "info", said.append)

    with ThreadPoolExecutor(1) as thread:
        with held_by_another(tmp_path / "cache" / name, errno.ENOSYS, tmp_path / "holds"):
            loading = thread.submit(load_data, options(data=ROOT / "data", cache_dir=tmp_path / "cache"))
            wait_for(lambda: loading.done() or "waiting for it" in "".join(said))
            assert not loading.done()
        assert loading.result().identity() == expected

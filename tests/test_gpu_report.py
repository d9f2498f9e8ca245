"""benchmarks/gpu.py finds a fault, and goes on after one."""

import sys
import time
from functools import partial

import pytest

from benchmarks import gpu


def test_it_goes_on_after_a_failure_and_after_a_part_that_hangs(monkeypatch, capsys):
    def python(code):
        return partial(gpu.run, [sys.executable, "-c", code])

    parts = {
        "hanging": (0.01, python("import time; time.sleep(1000)")),
        "failing": (0.5, python("raise SystemExit('no such kernel')")),
        "passing": (1.0, python("print('fine')")),
    }
    monkeypatch.setattr(gpu, "parts", lambda device: parts)
    monkeypatch.setattr(sys, "argv", ["gpu", "--device=cpu", "--minutes=1"])
    assert gpu.main() == 1
    report = capsys.readouterr().out
    for expected in ("**hanging**: FAILED, out of time", "no such kernel", "**passing**: fine", "hanging, failing."):
        assert expected in report


def test_a_resume_that_changes_bits_fails(monkeypatch, tmp_path):
    launches, command = iter([[], [], ["--lr=0.001"]]), gpu.command
    monkeypatch.setattr(gpu, "command", lambda *flags: command(*flags, *next(launches)))
    with pytest.raises(gpu.Failed, match="fingerprints differ"):
        gpu.kill_and_resume(["--device=cpu", "--threads=1", *gpu.SHORT], tmp_path, time.monotonic() + 240)

"""benchmarks/gpu.py goes on after a part that fails."""

import sys
from functools import partial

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

"""What the benchmarks share."""

import json
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


def table(title: str, header: list[str], rows: list[list[Any]]) -> None:
    """Print it as Markdown."""
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = ("| " + " | ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)) + " |" for row in cells)
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


def command(*flags: Any) -> list[str]:
    return [sys.executable, str(ROOT / "train.py"), *map(str, flags)]


def timed(argv: list[str]) -> tuple[float, str]:
    """Seconds for a whole process, and what it printed."""
    began = time.perf_counter()
    done = subprocess.run(argv, capture_output=True, text=True, cwd=ROOT)
    if done.returncode:
        raise SystemExit(f"{' '.join(argv)} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began, done.stdout


def summary(logdir: Path) -> dict[str, Any]:
    return json.loads((logdir / "summary.json").read_text())


def proc_status(field: str, pid: int | str = "self") -> int:
    """A size in bytes from Linux's /proc/PID/status; 0 if the process has gone."""
    try:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0])
    except (OSError, IndexError):
        return 0


def peak_memory() -> int:
    """Of this process. On Linux, getrusage would count the parent's too."""
    return proc_status("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def start_run(*flags: Any) -> None:
    """Set up a run in this process, quietly, so that train.train_step() can be called."""
    import train
    from utils import g

    g.args = train.parse_args(list(map(str, flags)))
    train.logging_setup()
    g.logger.setLevel("ERROR")
    train.setup()


class Contender:
    """A process of its own, so that its memory is its own. It does a round of work each time it is asked."""

    def __init__(self, python: str, module: str, *arguments: Any) -> None:
        argv = [python, "-m", module, json.dumps(arguments)]
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT)
        self.round()  # warm-up

    def round(self) -> dict[str, float]:
        assert self.process.stdin and self.process.stdout
        print(file=self.process.stdin, flush=True)
        for line in self.process.stdout:
            if line.startswith("result "):
                return json.loads(line.removeprefix("result "))
        raise SystemExit("a contender failed; its error is above")

    def close(self) -> None:
        self.process.communicate()


def report(**result: float) -> None:
    """A contender's answer to one round."""
    print("result", json.dumps(result), flush=True)

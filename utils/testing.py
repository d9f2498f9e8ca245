"""For a user's own tests. docs/examples/test_determinism.py shows how."""

import os
import shlex
import subprocess
import sys

from .imports import ROOT


def assert_exact_resume(*flags: str | os.PathLike[str], script: str | os.PathLike[str] | None = None) -> str:
    """Raise AssertionError unless a run with these flags resumes bit for bit. Returns what the check covered.

    It runs `python train.py FLAGS --verify_resume`. `script` replaces train.py, and must call train.main().
    """
    __tracebackhide__ = True  # pytest then points at the caller's line
    command = [sys.executable, str(script or ROOT / "train.py"), *map(str, flags), "--verify_resume"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode or "resume is exact" not in done.stdout:
        problem = done.stderr.strip() or "the script did not run the check: let it call train.main()"
        raise AssertionError(f"{problem}\nThe command was: {shlex.join(command)}")
    return done.stdout[done.stdout.index("resume is exact") :]

"""--wandb_project: a second process follows metrics.jsonl, and passes it on to Weights & Biases.

wandb is never imported here. So it cannot block a step, catch a signal, or draw from the run's random generators.
"""

import atexit
import json
import logging
import os
import subprocess
import sys
import threading
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.options import recorded
from ..text.survey import key_of
from . import record

log = logging.getLogger("samebits")

_SECONDS_TO_FINISH = 30


class Mirror:
    """Starts wandb_sender.py. Make it after launches.jsonl is written and metrics.jsonl is rewound to the step."""

    def __init__(self, logdir: Path, o: Namespace) -> None:
        self._process: subprocess.Popen[str] | None = None
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("wandb_sender.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
                errors="replace",
                start_new_session=True,  # so that it outlives a Ctrl-C, and sends the last steps
            )
        except OSError as error:
            log.warning(f"wandb cannot be started, and training goes on without it: {error}")
            return
        self._listener = threading.Thread(target=_relay, args=(self._process,), daemon=True)
        self._listener.start()
        _send(self._process, _task(logdir, o))
        atexit.register(self.close)

    def close(self, outcome: dict[str, Any] | None = None) -> None:
        """Send the run's outcome, and give the sender some time to finish."""
        if self._process is None:
            return
        _send(self._process, outcome or {})
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.close()
        self._listener.join(_SECONDS_TO_FINISH)
        if self._listener.is_alive():
            log.warning(f"wandb has not finished, and goes on in the background as process {self._process.pid}")
        self._process = None


def _send(process: subprocess.Popen[str], message: dict[str, Any]) -> None:
    with suppress(OSError):  # the sender has died, which _relay() reports
        print(json.dumps(message), file=process.stdin, flush=True)


def _task(logdir: Path, o: Namespace) -> dict[str, Any]:
    logdir = logdir.absolute()
    settings = {
        "project": o.wandb_project,
        "entity": o.wandb_entity,
        "name": o.wandb_name or os.environ.get("WANDB_NAME") or logdir.name,
        "mode": o.wandb_mode,
        "id": record.run_id(record.read(logdir)),
        "dir": os.environ.get("WANDB_DIR") or str(logdir / "runs"),
        "config": recorded(o),
    }
    metrics = logdir / "metrics.jsonl"
    # The sender notes there how many of the file's bytes it has passed on to this project.
    sent = logdir / "runs" / f"wandb-sent-{key_of(o.wandb_project, o.wandb_entity)[:8]}"
    offset = 0
    with suppress(OSError, ValueError):
        offset = min(int(sent.read_text()), metrics.stat().st_size)
    return {"settings": settings, "metrics": str(metrics), "offset": offset, "sent": str(sent)}


def _relay(process: subprocess.Popen[str]) -> None:
    """Log the sender's notices and, if it fails, the cause."""
    assert process.stdout
    cause = "its process was ended"
    for line in process.stdout:
        kind, _, text = line.rstrip().partition(": ")
        if kind == "notice":
            log.info(text)
        elif kind == "failure":
            cause = text
    if process.wait():
        log.warning(f"wandb has failed, which changes nothing in the run: {cause}")

"""The process that wandb_mirror.py starts. It imports no other file of samebits, since those import torch.

Standard input brings two lines of JSON: the task at the start, and the run's outcome at the end. If the run is
killed, the input ends without the second line.
"""

import json
import math
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_POLL_SECONDS = 1.0


def _say(kind: str, text: str) -> None:
    with suppress(OSError):  # the run is gone
        os.write(1, f"{kind}: {' '.join(text.split())}\n".encode(errors="replace"))


def _send_new_lines(metrics: BinaryIO, run: Any, sent: Path) -> None:
    """Log each new line's numbers as <split>/<name>, as TensorBoard has them, and note the offset in `sent`."""
    while (line := metrics.readline()).endswith(b"\n"):
        try:
            record = json.loads(line)
            step, split = record.pop("step"), record.pop("split", "train")
        except (ValueError, KeyError):  # a line that a kill has cut off
            continue
        numbers = {}
        for name, value in record.items():
            if value is None:  # metrics.jsonl has null for inf and nan
                value = math.nan
            if isinstance(value, int | float):
                numbers[f"{split}/{name}"] = float(value)
        run.log(numbers, step=step)
    metrics.seek(-len(line), os.SEEK_CUR)  # to the start of a line that is still being written
    sent.write_text(str(metrics.tell()))


def _mirror() -> None:
    task = json.loads(sys.stdin.readline())
    outcome: list[str] = []
    reader = threading.Thread(target=lambda: outcome.append(sys.stdin.readline()), daemon=True)  # ends with the run
    reader.start()

    import wandb

    sent = Path(task["sent"])
    sent.parent.mkdir(exist_ok=True)
    quiet = wandb.Settings(console="off", silent=True, disable_git=True)
    run = wandb.init(**task["settings"], resume="allow", allow_val_change=True, settings=quiet)
    place = f"{os.path.dirname(run.dir)} (offline)" if run.offline else run.url
    _say("notice", f"wandb: {place}")
    with open(task["metrics"], "rb") as metrics:
        metrics.seek(task["offset"])
        while reader.is_alive():
            _send_new_lines(metrics, run, sent)
            reader.join(_POLL_SECONDS)
        _send_new_lines(metrics, run, sent)
    was_killed = not outcome[0]
    run.summary.update({} if was_killed else json.loads(outcome[0]))
    run.finish(exit_code=int(was_killed))


if __name__ == "__main__":
    try:
        _mirror()
    except Exception as error:  # wandb, the network and the disk can raise any type
        remedy = ". Run: pip install wandb" if isinstance(error, ImportError) else ""
        _say("failure", f"{type(error).__name__}: {error}{remedy}")
        sys.exit(1)

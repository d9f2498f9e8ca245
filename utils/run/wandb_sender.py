"""The process that wandb_mirror.py starts. It imports nothing of ours, which would bring in torch.

Its input is a line with its task and, when the run ends, one with the outcome. A killed run just closes it.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

_SECONDS_BETWEEN_LOOKS = 1.0


def _say(kind: str, text: str) -> None:
    with suppress(OSError):  # the run is gone
        os.write(1, f"{kind}: {' '.join(text.split())}\n".encode(errors="replace"))


def _send_new_lines(metrics: BinaryIO, run: Any, sent: Path) -> None:
    """Under the names that TensorBoard has for them."""
    while (line := metrics.readline()).endswith(b"\n"):
        try:
            record = json.loads(line)
            step, split = record.pop("step"), record.pop("split", "train")
        except (ValueError, KeyError):  # a line that a kill has cut off
            continue
        numbers = {name: float("nan") if value is None else value for name, value in record.items()}
        run.log({f"{split}/{name}": float(x) for name, x in numbers.items() if isinstance(x, int | float)}, step=step)
    metrics.seek(-len(line), os.SEEK_CUR)  # to the start of a line that is still being written
    sent.write_text(str(metrics.tell()))


def _mirror() -> None:
    task = json.loads(sys.stdin.readline())
    outcome: list[str] = []
    run_is_live = threading.Thread(target=lambda: outcome.append(sys.stdin.readline()), daemon=True)
    run_is_live.start()

    import wandb

    sent = Path(task["sent"])
    sent.parent.mkdir(exist_ok=True)
    quiet = wandb.Settings(console="off", silent=True, disable_git=True)
    run = wandb.init(**task["settings"], resume="allow", allow_val_change=True, settings=quiet)
    _say("notice", f"wandb: {os.path.dirname(run.dir) + ' (offline)' if run.offline else run.url}")
    with open(task["metrics"], "rb") as metrics:
        metrics.seek(task["offset"])
        while run_is_live.is_alive():
            _send_new_lines(metrics, run, sent)
            run_is_live.join(_SECONDS_BETWEEN_LOOKS)
        _send_new_lines(metrics, run, sent)
    was_killed = not outcome[0]
    run.summary.update({} if was_killed else json.loads(outcome[0]))
    run.finish(exit_code=int(was_killed))


if __name__ == "__main__":
    try:
        _mirror()
    except Exception as error:  # wandb, the network and the disk each have their own
        is_missing = isinstance(error, ImportError)
        remedy = ". In the samebits checkout, run: pip install '.[wandb]'" if is_missing else ""
        _say("failure", f"{type(error).__name__}: {error}{remedy}")
        sys.exit(1)

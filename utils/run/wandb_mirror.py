"""--wandb_project: passes the lines of metrics.jsonl on to Weights & Biases. No failure of wandb changes the run."""

import hashlib
import io
import json
import math
import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch

from ..config.credentials import is_secret
from ..config.options import recorded
from ..errors import require
from ..randomness import keyed
from .console import log
from .metrics import Record, read_records, scalars


class Mirror:
    """Make it once metrics.jsonl is rewound to the run's step. It first sends the lines that the project lacks."""

    def __init__(self, logdir: Path, o: Namespace, run_id: str | None) -> None:
        logdir = logdir.absolute()
        project = hashlib.sha256(json.dumps([o.wandb_project, o.wandb_entity]).encode()).hexdigest()[:8]
        self.lines = logdir / "metrics.jsonl"
        self.sent = logdir / "runs" / f"wandb-sent-{project}"  # how many bytes of those the project surely has
        self.run: Any = None
        with self._guarded():
            self.sent.parent.mkdir(exist_ok=True)
            with redirect_stderr(io.StringIO()):  # on a terminal, wandb would wait for someone to log in
                self.run = _start(logdir, o, run_id)
            # wandb drops a step= that it has seen, as after a kill. So the step is a metric, and the others' x-axis.
            self.run.define_metric("*", step_metric="step")
            place = f"{os.path.dirname(self.run.dir)} (offline)" if self.run.offline else self.run.url
            log.info(f"wandb: {place}")
            offset = 0
            with suppress(OSError, ValueError):
                offset = int(self.sent.read_text())
            for end, record in read_records(self.lines):
                if end > offset:  # metrics.jsonl has null for inf and nan
                    self._send({name: math.nan if value is None else value for name, value in record.items()})
            self.sent.write_text(str(self.lines.stat().st_size))

    def log(self, record: Record) -> None:
        if self.run:
            with self._guarded():
                self._send(record)

    def close(self, outcome: dict[str, Any]) -> None:
        """`outcome` becomes wandb's summary. Without one, the run counts as failed."""
        if self.run:
            with self._guarded():
                self.run.summary.update(outcome)
                self.run.finish(exit_code=0 if outcome else 1)
                self.sent.write_text(str(self.lines.stat().st_size))
            self.run = None

    def _send(self, record: Record) -> None:
        self.run.log(scalars(record) | {"step": record["step"]})

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Inside, nothing is drawn from the run's generators, and an error only ends the mirror."""
        try:
            with keyed(torch.device("cpu"), "wandb"):
                yield
        except Exception as error:  # wandb, the network and the disk can raise any type
            self.run = None
            detail = "" if is_secret("", error) else f": {error}"  # it may quote a proxy's URL, with its password
            log.warning(f"wandb has failed, which changes nothing in the run: {type(error).__name__}{detail}")


def _start(logdir: Path, o: Namespace, run_id: str | None) -> Any:
    wandb = require("wandb", "wandb", "--wandb_project")
    settings = wandb.Settings(
        console="off",
        silent=True,
        disable_git=True,
        save_code=False,
        x_disable_meta=True,  # which has the command line, with whatever a script's own flags hold
        stop_fn=lambda: None,  # or wandb would send this process SIGINT when it wants to stop
        finish_timeout=30,  # seconds
        finish_timeout_raises=True,
    )
    return wandb.init(
        project=o.wandb_project,
        entity=o.wandb_entity,
        name=o.wandb_name or os.environ.get("WANDB_NAME") or logdir.name,
        mode=o.wandb_mode,
        id=run_id,
        dir=os.environ.get("WANDB_DIR") or str(logdir / "runs"),
        config=recorded(o),
        resume="allow",
        allow_val_change=True,
        reinit="create_new",  # a script may have a wandb run of its own
        settings=settings,
    )

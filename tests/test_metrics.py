"""metrics.jsonl and TensorBoard's files, after a kill or a power cut in the middle of a write."""

import pytest
from helpers import board, records

from utils.run.metrics import Metrics


def log_steps(logdir, after, until):
    metrics = Metrics(logdir)
    metrics.rewind(after, evaluated=0)
    for step in range(after + 1, until + 1):
        metrics.write({"step": step, "loss": step / 2})
    metrics.close()
    return metrics


@pytest.mark.parametrize(("lost", "zeros"), [(0, 0), (3, 0), (20, 0), (20, 100), (0, 100)])
def test_each_step_is_logged_once_and_the_users_events_stay(tmp_path, lost, zeros):
    first = log_steps(tmp_path, after=0, until=4)
    for path in (first.lines, first.events):
        path.write_bytes(path.read_bytes()[: -lost or None] + bytes(zeros))
    users = first.events.with_name("events.out.tfevents.1.host")
    users.write_bytes(b"")

    log_steps(tmp_path, after=3, until=6)
    log_steps(tmp_path, after=2, until=5)
    expected = [(step, step / 2) for step in range(1, 6)]
    assert [(record["step"], record["loss"]) for record in records(tmp_path)] == expected
    assert board(tmp_path, "train/loss") == expected
    assert users.exists()  # though an empty file of ours would go

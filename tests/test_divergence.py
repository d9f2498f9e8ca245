"""A run that diverges keeps its last healthy checkpoint, names it, and gives a command that works."""

import math
import shlex

import pytest
from helpers import assert_same_training, killed_in, records, saved_steps, summary

from utils.run import origin
from utils.run.health import Health


def obey(run, message):
    words = shlex.split(message.rpartition("To go on: ")[2])
    assert words[:2] == ["python", "train.py"]
    return run.command(*words[2:])


@pytest.mark.parametrize(("optim", "lr", "status"), [("adam", 1e9, "spike"), ("lamb", 1e3, "diverged")])
def test_a_ruinous_resume_leaves_the_checkpoint_before_it(run, tmp_path, optim, lr, status):
    settings = {"optim": optim, "max_steps": 26, "save_interval": 2}
    run("unbroken", **settings)
    run("a", stop_at_step=10, **settings)
    run.command("--resume", "--logdir=a", f"--lr={lr}", **killed_in(18))
    ruined = run.command("--resume", "--logdir=a", code=1)
    assert summary(tmp_path / "a")["status"] == status and saved_steps(tmp_path / "a")[0] == 10
    assert "last healthy checkpoint is a/checkpoint-10" in ruined.err and "--spike_limit" not in ruined.err
    obey(run, ruined.err)
    assert records(tmp_path / "a-from-10") == records(tmp_path / "unbroken")[10:]
    assert summary(tmp_path / "a-from-10")["fingerprint"] == summary(tmp_path / "unbroken")["fingerprint"]
    assert origin.weights_at(tmp_path / "a").saved["step"] == 10  # nothing was evaluated on the way


def test_a_run_that_diverges_at_once_is_told_a_lower_rate(run, tmp_path):
    ruined = run("a", code=1, lr=1e3, max_steps=6)
    assert "the run has diverged" in ruined.out and "No checkpoint is healthy" in ruined.err
    obey(run, ruined.err)
    run("b", lr=0.02, max_steps=6)
    assert_same_training(tmp_path / "b", tmp_path / "a-from-0")


def test_a_loss_that_only_rises_keeps_a_checkpoint_too_and_is_no_failure(run, tmp_path):
    done = run("a", max_steps=30, save_interval=2, lr=0.001, edit="scale_loss(dict.fromkeys(range(16, 99), 1.6))")
    assert saved_steps(tmp_path / "a") == [14, 26, 28, 30] and summary(tmp_path / "a")["status"] == "finished"
    assert "the loss has risen" in done.out and "a/checkpoint-14" in done.out


def test_weights_that_are_not_finite_are_never_saved_and_come_with_the_command(run, tmp_path):
    edit = "in_step(6, lambda: g.state.model.r_w_bias.data.fill_(torch.nan))"
    failed = run("a", code=1, save_interval=4, max_steps=8, edit=edit)
    assert "r_w_bias is not finite" in failed.err and saved_steps(tmp_path / "a") == [4]
    obey(run, failed.err)
    assert summary(tmp_path / "a-from-4")["status"] == "finished"


def test_a_checkpoint_is_judged_by_the_step_after_it():
    health = Health()
    for step, loss in enumerate([5.5, 5.0, 4.0, 900.0, 4.0, math.nan, math.inf], 1):
        health.observe(step, loss, vocab_size=256, follows_save=step in (3, 4, 6))
        assert not health.has_diverged
    assert health.checkpoint == 2
    health.observe(8, 3e7, vocab_size=256, follows_save=True)
    assert health.has_diverged and health.checkpoint == 2

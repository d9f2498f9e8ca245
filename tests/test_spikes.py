"""The spike guard and the plateau remedies, in whole runs."""

import shlex

import pytest
from helpers import TINY, assert_equal, assert_same_run, flags, records, saved, saved_steps, summary

from utils.run.checkpoint import fingerprint


def skipped(logdir):
    return [record["step"] for record in records(logdir) if record["skipped"]]


def test_two_spikes_in_a_row_stop_the_run_with_the_initial_weights(run, tmp_path):
    run("start", stop_at_step=0)
    done = run("a", code=1, spike_threshold=0, spike_limit=2, max_steps=4)
    assert "step 1 skipped: gradient norm" in done.out and ">= threshold 0; streak 1 of 2" in done.out
    assert skipped(tmp_path / "a") == [1, 2] and summary(tmp_path / "a")["status"] == "spike"
    for key in ("model", "optimizer"):
        initial, now = saved(tmp_path / "start")[key], saved(tmp_path / "a", 2)[key]
        assert_equal(initial.get("state", initial), now.get("state", now))

    run.command(*shlex.split(done.err.partition("To go on: ")[2])[2:])
    assert skipped(tmp_path / "a") == [1, 2] and summary(tmp_path / "a")["step"] == 4


def test_python_callers_get_a_value_error(run):
    edit = f"""
g.args = train.parse_args({flags(**TINY, spike_threshold=0, spike_limit=1, logdir="a")})
train.logging_setup(), train.data_setup()
try:
    train.main_loop()
except ValueError as error:
    os._exit(7 if "1 spikes in a row" in str(error) else 1)
"""
    run("unused", code=7, edit=edit)


def test_stop_saves_the_state_from_before_the_update_and_skip_moves_data_and_schedule_on(run, tmp_path):
    settings = {"max_steps": 6, "save_interval": 1, "keep": 0}
    spikes = {"edit": "scale_loss({3: 1e4, 5: 1e4})", "spike_threshold": 100}
    run("clean", **settings)
    run("stopped", code=1, spike_action="stop", **spikes, **settings)
    assert summary(tmp_path / "stopped")["fingerprint"] == fingerprint(saved(tmp_path / "clean", 2))

    run("a", spike_limit=2, **spikes, **settings)
    assert skipped(tmp_path / "a") == [3, 5] and saved_steps(tmp_path / "a") == list(range(1, 7))
    assert_equal(saved(tmp_path / "a", 2)["model"], saved(tmp_path / "a", 3)["model"])
    for key in ("lr", "tokens"):
        assert [r[key] for r in records(tmp_path / "a")] == [r[key] for r in records(tmp_path / "clean")]


def test_non_finite_gradients_are_never_applied_and_cannot_go_on_for_ever(run, tmp_path):
    done = run("a", code=1, edit="scale_loss(dict.fromkeys(range(2, 99), float('nan')))", spike_limit=3)
    assert skipped(tmp_path / "a") == [2, 3, 4] and "is not finite" in done.out
    assert saved(tmp_path / "a")["mems"] is None


def test_the_loss_scale_finding_its_range_is_no_spike(run, tmp_path):
    out = run("a", fp16=True, static_loss_scale=2**24, dynamic_loss_scale=True, spike_limit=1).out
    assert len(skipped(tmp_path / "a")) >= 2 and not records(tmp_path / "a")[-1]["skipped"]
    assert "float16 overflowed" in out and "streak" not in out


def test_auto_saves_a_run_from_bad_batches_that_ruin_it_unguarded(run, tmp_path):
    settings = {"optim": "sgd", "lr": 0.3, "clip": 0, "max_steps": 30, "eval_interval": 0, "spike_limit": 30}
    bad = "scale_loss({10: 3000, 17: 3000, 18: 3000})"
    run("clean", **settings)
    run("guarded", edit=bad, spike_threshold="auto", **settings)
    run("unguarded", edit=bad, code=None, **settings)
    clean, guarded, unguarded = (records(tmp_path / name)[-1]["loss"] for name in ("clean", "guarded", "unguarded"))
    assert skipped(tmp_path / "guarded") == [10, 17, 18]
    assert guarded == pytest.approx(clean, rel=0.03)
    assert unguarded is None or unguarded > 2 * clean


# Every evaluation is made worse than the one before.
WORSENING = """
from utils.run import evaluation
evaluate = evaluation.evaluate
evaluation.evaluate = lambda split: (r := evaluate(split)) | {"loss": r["loss"] + g.state.step}
"""
PLATEAUS = {"eval_interval": 2, "patience": 0, "scheduler": "constant", "warmup_steps": 0, "max_eval_steps": 1}
REMEDIES = {"increase_batch_on_plateau": 1, "reduce_lr_on_plateau": 2, "early_stop": True}


def test_two_workers_resume_inside_a_streak_and_between_two_plateaus(run, tmp_path):
    edit = WORSENING + "scale_loss(dict.fromkeys([7, 8, 9], 1e3))"
    settings = PLATEAUS | REMEDIES | {"workers": 2, "edit": edit, "spike_threshold": "auto", "max_new_tokens": 0}
    run.resumes_exactly([7], **settings)
    assert skipped(tmp_path / "broken") == [7, 8, 9]
    assert "streak 3 of 10" in (tmp_path / "broken/train.log").read_text()
    steps = records(tmp_path / "broken")
    assert [r["tokens"] // 96 for r in steps] == [1, 2, 3, 4, 6, 8, 10, 12, 14, 16]
    assert [r["lr"] for r in steps] == [0.02] * 6 + [0.01] * 2 + [0.005] * 2
    assert summary(tmp_path / "broken")["status"] == "early_stopped"

    run("broken", resume=True, **settings)  # it stays stopped
    assert_same_run(tmp_path / "straight", tmp_path / "broken")

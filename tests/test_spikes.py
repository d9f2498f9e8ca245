"""The spike guard and the plateau remedies, in whole runs."""

import shlex

import pytest
from helpers import assert_equal, assert_same_run, records, saved, saved_steps, summary


def skipped(logdir):
    return [record["step"] for record in records(logdir) if record["skipped"]]


def test_two_spikes_in_a_row_stop_the_run_with_the_initial_weights(run, tmp_path):
    run("start", stop_at_step=0)
    done = run("a", code=1, spike_threshold=0, spike_limit=2)
    assert "step 1 skipped: gradient norm" in done.out and ">= threshold 0; streak 1 of 2" in done.out
    assert skipped(tmp_path / "a") == [1, 2] and summary(tmp_path / "a")["status"] == "spike"
    for key in ("model", "optimizer"):
        initial, now = saved(tmp_path / "start")[key], saved(tmp_path / "a", 2)[key]
        assert_equal(initial.get("state", initial), now.get("state", now))

    run.command(*shlex.split(done.err.partition("To go on: ")[2])[2:])
    assert skipped(tmp_path / "a") == [1, 2] and summary(tmp_path / "a")["step"] == 12


def test_python_callers_get_a_value_error(run):
    edit = """
g.args = train.parse_args(["--spike_threshold=0", "--spike_limit=1", "--d_model=8", "--logdir=a"])
train.logging_setup(), train.data_setup()
try:
    train.main_loop()
except ValueError:
    os._exit(7)
"""
    run("unused", code=7, edit=edit)


def test_stop_saves_the_state_from_before_the_update(run, tmp_path):
    run("clean", stop_at_step=5)
    run("a", code=1, edit="scale_loss({6: 1e4})", spike_threshold=100, spike_action="stop")
    assert summary(tmp_path / "a")["fingerprint"] == summary(tmp_path / "clean")["fingerprint"]


def test_a_skipped_step_moves_data_and_schedule_on_and_is_saved(run, tmp_path):
    run("clean")
    run("a", edit="scale_loss({3: 1e4, 5: 1e4})", spike_threshold=100, spike_limit=2, save_interval=1, keep=0)
    assert skipped(tmp_path / "a") == [3, 5] and saved_steps(tmp_path / "a") == list(range(1, 13))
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
    settings = {"optim": "sgd", "lr": 0.3, "clip": 0, "max_steps": 60, "eval_interval": 0, "spike_limit": 60}
    bad = "scale_loss({20: 3000, 35: 3000, 36: 3000})"
    run("clean", **settings)
    run("guarded", edit=bad, spike_threshold="auto", **settings)
    run("unguarded", edit=bad, code=None, **settings)
    clean, guarded, unguarded = (records(tmp_path / name)[-1]["loss"] for name in ("clean", "guarded", "unguarded"))
    assert skipped(tmp_path / "guarded") == [20, 35, 36]
    assert guarded == pytest.approx(clean, rel=0.03)
    assert unguarded is None or unguarded > 2 * clean


@pytest.mark.parametrize("workers", [1, 2])
def test_resume_inside_a_streak(run, tmp_path, workers):
    bad = "scale_loss(dict.fromkeys([7, 8, 9], 1e3))"
    run.resumes_exactly([8], workers=workers, edit=bad, spike_threshold="auto")
    assert skipped(tmp_path / "broken") == [7, 8, 9]
    assert "streak 3 of 10" in (tmp_path / "broken/train.log").read_text()


# From step 4 on, every evaluation is made worse than the one before.
WORSENING = """
from utils.run import evaluation
evaluate = evaluation.evaluate
evaluation.evaluate = lambda split: (r := evaluate(split)) | {"loss": r["loss"] + g.state.step}
"""
PLATEAUS = {"edit": WORSENING, "eval_interval": 2, "patience": 0, "scheduler": "constant", "warmup_steps": 0}


@pytest.mark.parametrize("workers", [1, 2])
def test_resume_between_two_plateaus(run, tmp_path, workers):
    remedies = {"increase_batch_on_plateau": 1, "reduce_lr_on_plateau": 2, "early_stop": True}
    run.resumes_exactly([5, 6], workers=workers, **remedies, **PLATEAUS)
    steps = records(tmp_path / "broken")
    assert [r["tokens"] // 96 for r in steps] == [1, 2, 3, 4, 6, 8, 10, 12, 14, 16]
    assert [r["lr"] for r in steps] == [0.01] * 6 + [0.005] * 2 + [0.0025] * 2
    assert summary(tmp_path / "broken")["status"] == "early_stopped"

    run("broken", resume=True, workers=workers, **remedies, **PLATEAUS)  # it stays stopped
    assert_same_run(tmp_path / "straight", tmp_path / "broken")

"""Kills, signals, damaged files and full disks, on real processes."""

import os
import random
import shutil
import signal

import pytest
import torch
from helpers import TINY, assert_same_run, board, flags, records, saved, saved_steps, summary, wait_for

from utils.run import checkpoint

LOGGED = {"save_interval": 4, "eval_interval": 4}
KILLS = {
    "before the first save": "in_step(2, lambda: send(9))",
    "between saves": "in_step(7, kill_once_saved)",
    "in an evaluation": "before(train.evaluation, 'score', lambda *_: g.state.step == 8 and send(9))",
    "with half a file written": """
def half(value, file):
    if value["step"] == 8:
        file.write(b"PK half a checkpoint"), file.flush(), send(9)
before(torch, "save", half)""",
    "before the rename": "before(os, 'rename', lambda old, new: str(new).endswith('-8') and send(9))",
    "while rotating": "import shutil; before(shutil, 'rmtree', lambda p: (p / 'state.pt').exists() and send(9))",
    "in the final evaluation": "before(train.evaluation, 'evaluate', lambda split: split == 'test' and send(9))",
}


@pytest.mark.parametrize("moment", KILLS)
def test_sigkill_costs_no_bit_and_no_logged_point(run, tmp_path, moment):
    settings = {**LOGGED, "max_steps": 18, "resume": True}
    run("a", **settings)
    run("b", code=-9, edit=KILLS[moment], **settings)
    for path in (tmp_path / "b" / "metrics.jsonl", *tmp_path.glob("b/runs/*/events*")):
        with open(path, "ab") as file:
            file.write(b'{"step": 1, "lo')  # as if the kill had cut a write short
    run("b", **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert [step for step, _ in board(tmp_path / "b", "train/loss")] == list(range(1, 19))
    for tag in ("train/loss", "train/lr", "train/grad_norm", "valid/loss", "test/loss"):
        assert board(tmp_path / "b", tag) == board(tmp_path / "a", tag)
    assert not (tmp_path / "b" / ".saving").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_at_the_steps_end(run, tmp_path, number):
    run("a")
    run("b", code=128 + number, edit=f"in_step(5, lambda: send({number}))")
    assert saved_steps(tmp_path / "b") == [5] and summary(tmp_path / "b")["status"] == "interrupted"
    run("b", resume=True)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_an_interrupted_evaluation_ends_at_once_and_runs_again(run, tmp_path):
    run("a", **LOGGED)
    edit = (
        "before(train.evaluation, 'score', lambda *_: g.state.step == 8 and (print('scoring', flush=True), send(15)))"
    )
    assert run("b", code=143, edit=edit, **LOGGED).out.count("scoring") == 1
    assert saved(tmp_path / "b")["step"] == 8 and [r["step"] for r in records(tmp_path / "b", "valid")] == [4]
    run("b", resume=True, **LOGGED)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_second_ctrl_c_leaves_at_once(run, tmp_path):
    run("a", code=130, edit="in_step(3, lambda: (send(2), time.sleep(0.1), send(2), time.sleep(500)))")
    assert saved_steps(tmp_path / "a") == [] and len(records(tmp_path / "a")) == 2


def test_saves_and_pauses_by_the_clock(run, tmp_path):
    edit = (
        "real = time.monotonic; time.monotonic = lambda: real() + 250 * g.state.step if hasattr(g, 'state') else real()"
    )
    run("a", edit=edit, keep=0, stop_after_minutes=30)  # by default, a save every ten minutes
    assert saved_steps(tmp_path / "a") == [3, 6, 8] and summary(tmp_path / "a")["status"] == "paused"
    run.command("--logdir=a", "--resume")
    assert summary(tmp_path / "a")["status"] == "finished"


def test_rotation_spares_the_best_and_the_two_newest(run, tmp_path):
    edit = """
evaluate = train.evaluation.evaluate
train.evaluation.evaluate = lambda split: evaluate(split) | {"loss": abs(g.state.step - 4)}
"""
    run("a", edit=edit, keep=1, save_interval=1, eval_interval=2)
    assert saved_steps(tmp_path / "a") == [4, 11, 12]
    assert "checkpoint-4" in run.command("--init_from=a", "--generate=x", "--max_new_tokens=1").err
    run("b", eval_interval=0, save_interval=2)
    assert saved_steps(tmp_path / "b") == [8, 10, 12]
    assert "checkpoint-12" in run.command("--init_from=b", "--generate=x", "--max_new_tokens=1").err


def truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


def flip(path):
    data = bytearray(path.read_bytes())
    weights = torch.load(path, weights_only=True)["model"]["r_w_bias"].numpy().tobytes()
    data[data.index(weights)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, flip, os.remove])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(run, tmp_path, damage):
    run("a", **LOGGED)
    run("b", stop_at_step=8, **LOGGED)
    damage(tmp_path / "b/checkpoint-8/state.pt")
    out = run("b", resume=True, **LOGGED).out
    assert "warning: b/checkpoint-8/state.pt" in out and "resuming from b/checkpoint-4" in out
    assert_same_run(tmp_path / "a", tmp_path / "b")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_with_no_good_checkpoint_it_never_starts_afresh(run, tmp_path):
    run("a", stop_at_step=4)
    flip(tmp_path / "a/checkpoint-4/state.pt")
    before = contents(tmp_path / "a")
    assert "no good checkpoint" in run("a", code=2, resume=True).err
    assert contents(tmp_path / "a") == before
    shutil.rmtree(tmp_path / "a/checkpoint-4")
    assert "are gone" in run("a", code=2, resume=True).err


def test_any_flipped_bit_is_found_or_harmless(run, tmp_path):
    run("a", stop_at_step=2, n_layer=1, d_model=4, tokenizer="word")
    path = tmp_path / "a/checkpoint-2/state.pt"
    good, expected, rng, found = path.read_bytes(), checkpoint.digest(checkpoint.read(path)), random.Random(0), 0
    for i in range(150):
        data = bytearray(good)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        (copy := tmp_path / f"{i}.pt").write_bytes(data)
        try:
            assert checkpoint.digest(checkpoint.read(copy)) == expected
        except checkpoint.Damaged:
            found += 1
    assert found > 50


def test_a_newer_format_is_refused_by_name(run, tmp_path):
    run("a", stop_at_step=8, **LOGGED)
    state = saved(tmp_path / "a")
    torch.save({**state, "format": 7, "checksum": "by another method"}, tmp_path / "a/checkpoint-8/state.pt")
    assert "has format 7" in run("a", code=2, resume=True).err


def test_pickled_objects_are_never_loaded(run, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"format": 1, "model": Trap()}, tmp_path / "trap.pt")
    run("a", code=2, init_from="trap.pt")
    run("a", code=2, load_state_fn="trap.pt")
    assert not (tmp_path / "sprung").exists() and not (tmp_path / "a").exists()


@pytest.mark.parametrize("stop", [None, 8], ids=["in the background", "at the end"])
def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint_whole(run, tmp_path, stop):
    edit = "import resource; in_step(1 + 4, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (60000, 60000)))"
    run("a", **LOGGED)
    run("b", stop_at_step=4, **LOGGED)
    failed = run("b", code=1, edit=edit, resume=True, stop_at_step=stop, **LOGGED)
    assert "step 8 could not be saved" in failed.err and "disk space" in failed.err and "Traceback" not in failed.err
    assert [path.parent.name for path in (tmp_path / "b").rglob("*state.pt*")] == ["checkpoint-4"]
    run("b", resume=True, **LOGGED)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_background_save_holds_the_state_of_its_own_step(run, tmp_path):
    run("a", stop_at_step=4)
    run("b", save_interval=4, edit="before(torch, 'save', lambda *_: time.sleep(0.3))")
    assert checkpoint.fingerprint(saved(tmp_path / "b", 4)) == summary(tmp_path / "a")["fingerprint"]


def test_non_finite_state_is_never_saved(run, tmp_path):
    failed = run("a", code=1, save_interval=4, edit="in_step(6, lambda: g.state.model.r_w_bias.data.fill_(torch.nan))")
    assert "r_w_bias is not finite" in failed.err and saved_steps(tmp_path / "a") == [4]


def test_a_used_folder_is_refused_and_a_finished_run_unharmed(run, tmp_path):
    run("a", **LOGGED)
    before, ended = contents(tmp_path / "a"), summary(tmp_path / "a")
    assert "--resume" in run("a", code=2).err
    assert contents(tmp_path / "a") == before
    run("a", resume=True, **LOGGED)
    after = contents(tmp_path / "a")
    assert all(after[path] == before[path] for path in before if path.name in ("state.pt", "metrics.jsonl"))
    assert summary(tmp_path / "a") == ended and ended["tokens_per_second"] > 0
    assert [step for step, _ in board(tmp_path / "a", "test/loss")] == [12]


def test_a_users_own_files_are_not_overwritten(run, tmp_path):
    (tmp_path / "mine" / "code").mkdir(parents=True)
    assert "would overwrite code" in run("mine", code=2, resume=True).err
    assert [path.name for path in (tmp_path / "mine").iterdir()] == ["code"]


def test_one_live_run_in_a_folder_and_the_lock_dies_with_it(run, tmp_path):
    first = run.start(flags(**TINY, logdir="a"), edit="in_step(1, lambda: (open('live', 'w'), time.sleep(500)))")
    wait_for((tmp_path / "live").exists)
    assert "another run is live" in run("a", code=2, resume=True).err
    first.process.kill()
    first.wait(-9)
    run("a", resume=True)


def test_simultaneous_launches_get_different_folders(run, tmp_path):
    for launch in [run.start(flags(**TINY), edit="time.strftime = lambda _: 'now'") for _ in range(3)]:
        launch.wait()
    assert len({summary(folder)["fingerprint"] for folder in (tmp_path / "out").iterdir()}) == 1
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_a_changed_option_is_applied_or_refused(run, tmp_path):
    run("a", stop_at_step=5, scheduler="constant")
    for flag in ("--d_model=32", "--optim=adam", "--batch_size=4", "--bpe", "--seed=5", "--adaptive"):
        assert "cannot change" in run.command("--logdir=a", "--resume", flag, code=2).err
    out = run.command("--logdir=a", "--resume", "--lr=0.002", "--wd=0.1", "--mem_len=8", "--bf16").out
    assert "changed: lr 0.01 → 0.002" in out and "changed: mem_len 24 → 8" in out
    state = saved(tmp_path / "a")
    assert records(tmp_path / "a")[-1]["lr"] == 0.002 and state["mems"].size(2) == 8
    assert state["optimizer"]["param_groups"][0]["weight_decay"] == 0.1

"""Kills, signals, damaged files and full disks, on real processes."""

import os
import random
import shutil
import signal

import pytest
import torch
from helpers import (
    TINY,
    Runner,
    assert_same_run,
    board,
    flags,
    launch_options,
    records,
    saved,
    saved_steps,
    summary,
    wait_for,
)

from utils.errors import Refusal
from utils.run import checkpoint, origin

LOGGED = {"save_interval": 4, "eval_interval": 4, "max_steps": 18}  # the save at step 16 deletes the first checkpoint


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    """The run that never stopped. Tests only read it."""
    runner = Runner(tmp_path_factory.mktemp("straight"))
    runner("a", **LOGGED)
    return runner.folder / "a"


@pytest.fixture(scope="module")
def paused_original(tmp_path_factory):
    runner = Runner(tmp_path_factory.mktemp("paused"))
    runner("b", stop_at_step=8, **LOGGED)
    return runner.folder / "b"


@pytest.fixture
def paused(paused_original, tmp_path):
    """The same run, paused at step 8, as the test's own folder b."""
    return shutil.copytree(paused_original, tmp_path / "b")


KILLS = {
    "before the first save": "in_step(2, lambda: send(9))",
    "between saves": "in_step(7, kill_once_saved)",
    "in an evaluation": "before(evaluation, 'score', lambda *_: g.state.step == 8 and send(9))",
    "with half a file written": """
def half(value, file):
    if value["step"] == 8:
        file.write(b"PK half a checkpoint"), file.flush(), send(9)
before(torch, "save", half)""",
    "before the rename": "before(os, 'rename', lambda old, new: str(new).endswith('-8') and send(9))",
    "while rotating": "import shutil; before(shutil, 'rmtree', lambda p: (p / 'state.pt').exists() and send(9))",
    "in the final evaluation": "before(evaluation, 'evaluate', lambda split: split == 'test' and send(9))",
}


@pytest.mark.parametrize("moment", KILLS)
def test_sigkill_costs_no_bit_and_no_logged_point(run, tmp_path, straight, moment):
    settings = LOGGED | {"resume": True}
    run("b", code=-9, edit=KILLS[moment], **settings)
    for path in (tmp_path / "b" / "metrics.jsonl", *tmp_path.glob("b/runs/*/events*")):
        with open(path, "ab") as file:
            file.write(b'{"step": 1, "lo')  # as if the kill had cut a write short
    run("b", **settings)
    assert_same_run(straight, tmp_path / "b")
    assert [step for step, _ in board(tmp_path / "b", "train/loss")] == list(range(1, 19))
    for tag in ("train/loss", "train/lr", "train/grad_norm", "valid/loss", "test/loss"):
        assert board(tmp_path / "b", tag) == board(straight, tag)
    assert not (tmp_path / "b" / ".saving").exists()


def test_a_signal_saves_at_the_steps_end(run, tmp_path, straight):
    for step, number in ((3, signal.SIGTERM), (5, signal.SIGUSR1), (7, signal.SIGINT)):
        run("b", code=128 + number, edit=f"in_step({step}, lambda: send({number}))", resume=True, **LOGGED)
        assert saved_steps(tmp_path / "b")[-1] == step and summary(tmp_path / "b")["status"] == "interrupted"
    run("b", resume=True, **LOGGED)
    assert_same_run(straight, tmp_path / "b")


def test_an_interrupted_evaluation_ends_at_once_and_runs_again(run, tmp_path, straight):
    edit = "before(evaluation, 'score', lambda *_: g.state.step == 8 and (print('scoring', flush=True), send(15)))"
    assert run("b", code=143, edit=edit, **LOGGED).out.count("scoring") == 1
    assert saved(tmp_path / "b")["step"] == 8 and [r["step"] for r in records(tmp_path / "b", "valid")] == [4]
    run("b", resume=True, **LOGGED)
    assert_same_run(straight, tmp_path / "b")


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


def test_the_best_checkpoint_and_the_newest_are_kept_and_init_from_takes_the_best(run, tmp_path):
    edit = """
evaluate = evaluation.evaluate
evaluation.evaluate = lambda split: evaluate(split) | {"loss": abs(g.state.step - 4)}
"""
    run("a", edit=edit, keep=1, save_interval=1, eval_interval=2)
    assert saved_steps(tmp_path / "a") == [4, 11, 12]
    assert "checkpoint-4" in run.command("--init_from=a", "--generate=x", "--max_new_tokens=1").err
    run("b", eval_interval=0, save_interval=1, max_steps=5)
    assert saved_steps(tmp_path / "b") == [3, 4, 5]
    assert origin.weights_at(tmp_path / "b").saved["step"] == 5


def truncate(path):
    path.write_bytes(path.read_bytes()[:5000])


def flip(path):
    data = bytearray(path.read_bytes())
    weights = torch.load(path, weights_only=True)["model"]["r_w_bias"].numpy().tobytes()
    data[data.index(weights)] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, flip, os.remove])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(run, tmp_path, straight, paused, damage):
    damage(paused / "checkpoint-8/state.pt")
    out = run("b", resume=True, **LOGGED).out
    assert "warning: b/checkpoint-8/state.pt" in out and "resuming from b/checkpoint-4" in out
    assert len(list(paused.glob("damaged-checkpoint-8-*"))) == 1
    assert_same_run(straight, tmp_path / "b")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_with_no_good_checkpoint_it_never_starts_afresh(run, paused):
    shutil.rmtree(paused / "checkpoint-8")
    flip(paused / "checkpoint-4/state.pt")
    before = contents(paused)
    assert "no good checkpoint" in run("b", code=2, resume=True).err
    assert contents(paused) == before
    shutil.rmtree(paused / "checkpoint-4")
    assert "are gone" in run("b", code=2, resume=True).err


def test_any_flipped_bit_is_found_or_harmless(run, tmp_path):
    run("a", stop_at_step=2, n_layer=1, d_model=4, tokenizer="word")
    path = tmp_path / "a/checkpoint-2/state.pt"
    good, expected = path.read_bytes(), checkpoint.digest(checkpoint.read(path))
    rng, found = random.Random(0), 0
    for i in range(60):
        data = bytearray(good)
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        copy = tmp_path / f"{i}.pt"
        copy.write_bytes(data)
        try:
            assert checkpoint.digest(checkpoint.read(copy)) == expected
        except checkpoint.Damaged:
            found += 1
    assert found > 20


def test_a_newer_format_is_refused_by_name(paused):
    newer = saved(paused) | {"format": 7, "checksum": "by another method"}
    torch.save(newer, paused / "checkpoint-8/state.pt")
    with pytest.raises(Refusal, match="has format 7"):
        launch_options("--resume", f"--logdir={paused}")


def test_pickled_objects_are_never_loaded(run, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"format": 1, "model": Trap()}, tmp_path / "trap.pt")
    run("a", code=2, init_from="trap.pt")
    run("a", code=2, load_state_fn="trap.pt")
    assert not (tmp_path / "sprung").exists() and not (tmp_path / "a").exists()


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint_whole(run, tmp_path, straight, paused):
    edit = "import resource; in_step(9, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (60000, 60000)))"
    for stop in (None, 12):  # the save fails in the background, and then at the launch's end
        error = run("b", code=1, edit=edit, resume=True, stop_at_step=stop, **LOGGED).err
        assert "step 12 could not be saved" in error and "disk space" in error and "Traceback" not in error
        assert {path.parent.name for path in paused.rglob("*state.pt*")} == {"checkpoint-4", "checkpoint-8"}
    run("b", resume=True, **LOGGED)
    assert_same_run(straight, tmp_path / "b")


WRITES_AFTER_THE_NEXT_STEP = """
from helpers import wait_for
from utils.run import checkpoint
before(checkpoint, "write", lambda saved, _: saved["step"] == 8 and wait_for(lambda: g.state.step > 8))
"""


def test_a_background_save_holds_the_state_of_its_own_step(run, tmp_path, paused):
    run("a", stop_at_step=9, edit=WRITES_AFTER_THE_NEXT_STEP, **LOGGED)
    assert checkpoint.fingerprint(saved(tmp_path / "a", 8)) == summary(paused)["fingerprint"]


def test_a_used_folder_is_refused_and_a_finished_run_unharmed(run, tmp_path, straight):
    shutil.copytree(straight, tmp_path / "a")
    before, ended = contents(tmp_path / "a"), summary(tmp_path / "a")
    assert "--resume" in run("a", code=2).err
    assert contents(tmp_path / "a") == before
    run("a", resume=True, **LOGGED)
    after = contents(tmp_path / "a")
    assert all(after[path] == before[path] for path in before if path.name in ("state.pt", "metrics.jsonl"))
    assert summary(tmp_path / "a") == ended and ended["tokens_per_second"] > 0
    assert [step for step, _ in board(tmp_path / "a", "test/loss")] == [18]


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
    run("a", resume=True, stop_at_step=1)


def test_simultaneous_launches_get_different_folders(run, tmp_path):
    same_time = "time.strftime = lambda _: 'now'"
    for launch in [run.start(flags(**TINY, stop_at_step=1), edit=same_time) for _ in range(3)]:
        launch.wait()
    assert len({summary(folder)["fingerprint"] for folder in (tmp_path / "out").iterdir()}) == 1
    assert len(list((tmp_path / "out").iterdir())) == 3


def test_a_changed_option_is_applied_or_refused(run, paused):
    for flag in ("--d_model=32", "--optim=adam", "--batch_size=4", "--bpe", "--seed=5", "--adaptive"):
        with pytest.raises(Refusal, match="cannot change"):
            launch_options(f"--logdir={paused}", "--resume", flag)
    changes = "--scheduler=constant", "--lr=0.002", "--wd=0.1", "--mem_len=8", "--bf16"
    out = run.command("--logdir=b", "--resume", "--stop_at_step=10", *changes).out
    assert "changed: lr 0.02 → 0.002" in out and "changed: mem_len 24 → 8" in out
    state = saved(paused)
    assert records(paused)[-1]["lr"] == 0.002 and state["mems"].size(2) == 8
    assert state["optimizer"]["param_groups"][0]["weight_decay"] == 0.1

"""Going back to any step of a run: --replay, --branch_from and --skip_steps."""

import json
import shlex
import shutil

import pytest
from helpers import (
    LSTM,
    ROOT,
    TINY,
    Runner,
    assert_equal,
    assert_same_run,
    flags,
    killed_in,
    needs_cuda,
    records,
    saved,
    saved_steps,
    summary,
    wait_for,
)

import train
from utils.config.kinds import step_set
from utils.errors import Refusal
from utils.run import checkpoint

# Most tests here compute a run's steps several times, so the steps and evaluations are as cheap as can be.
SMALL = TINY | {"n_layer": 1, "max_eval_steps": 2, "max_new_tokens": 0}
EVENTFUL = SMALL | {"max_steps": 24, "eval_interval": 5, "micro_batch_size": 3}


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def lines_after(logdir, step):
    lines = map(json.loads, (logdir / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if line["step"] > step]


def assert_ends_as(branch, parent, fork):
    assert lines_after(branch, 0) == lines_after(parent, fork) != []
    assert summary(branch)["fingerprint"] == summary(parent)["fingerprint"]
    for key in ("guard", "plateau", "tokens", "evaluated"):
        assert_equal(saved(branch)[key], saved(parent)[key], key)


def remove_checkpoints(logdir):
    for step in saved_steps(logdir)[:-1]:
        shutil.rmtree(logdir / f"checkpoint-{step}")


@pytest.fixture(scope="module")
def eventful_original(tmp_path_factory):
    run = Runner(tmp_path_factory.mktemp("eventful"))
    run("a", base=EVENTFUL, save_interval=4, keep=2, **killed_in(10))
    run.command("--resume", "--logdir=a", "--lr=0.003", "--mem_len=8")
    assert saved(run.folder / "a")["resumes"] == [8] and min(saved_steps(run.folder / "a")) > 15
    return run.folder / "a"


@pytest.fixture
def eventful(eventful_original, tmp_path):
    """A run that was killed and resumed from step 8 with another rate and memory. Its early checkpoints are gone."""
    return shutil.copytree(eventful_original, tmp_path / "a")


def test_a_replay_passes_and_finds_the_step_at_which_an_edit_first_acts(run, tmp_path, eventful):
    before = contents(eventful)
    out = run.command("--replay=a").out
    assert "exact: 24 step(s), 6 evaluation(s) and 2 saved state(s)" in out and "machine: the same" in out
    assert summary(eventful)["fingerprint"] in out
    run.command("--replay=a", "--config=a/config.yaml", "--at_step=20", "--save_state_fn=20.pt")
    assert_equal(train.load_state(tmp_path / "20.pt").model.state_dict(), saved(eventful, 20)["model"])

    assert "step 14 differs: loss" in run.command("--replay=a", code=1, edit="scale_loss({14: 1.000001})").err
    scores = "real = evaluation.evaluate; evaluation.evaluate = lambda s: (r := real(s)) | {'loss': r['loss'] + 1}"
    assert "step 5 differs: in the evaluation on valid" in run.command("--replay=a", code=1, edit=scores).err
    failed = run.command("--replay=a", "--lr=0.003", code=1)  # its rate from step 8 on
    assert "step 1 differs: lr" in failed.err and "You gave --lr" in failed.err
    never = "train.run.Folder.evaluation_is_due = lambda _: False"
    assert "step 5 differs: the run evaluated" in run.command("--replay=a", code=1, edit=never).err
    assert contents(eventful) == before and not (tmp_path / "out").exists()


def test_a_replay_on_two_workers_follows_a_growing_batch_and_may_evaluate_otherwise(run):
    plateaus = {"eval_interval": 2, "lr": 0.0, "patience": 0, "increase_batch_on_plateau": 1, "max_steps": 6}
    run("a", base=SMALL, workers=2, **plateaus)
    assert "exact: 6 step(s), 4 evaluation(s)" in run(None, base={}, workers=2, replay="a").out
    run("b", base=SMALL, eval_interval=2, stop_at_step=4)
    run.command("--resume", "--logdir=b", "--eval_interval=5")
    (run.folder / "c.yaml").write_text("eval_interval: 3")
    for other in ("--eval_interval=5", "--config=c.yaml"):
        assert "the replay is exact" in run.command("--replay=b", other).out


def test_a_replay_shows_the_edit_of_a_model_and_passes_a_refactoring(run, tmp_path):
    source = (ROOT / "docs/examples/lstm.py").read_text()
    (tmp_path / "m.py").write_text(source)
    run("a", base=LSTM, model="m.py:LSTM")
    assert "run only if you name it" in run.command("--replay=a", code=2).err
    (tmp_path / "m.py").write_text(source + "# tidied\n")
    out = run.command("--replay=a", "--model=m.py:LSTM").out
    assert "code: differs from the run's in m.py" in out and "a/code" in out
    (tmp_path / "m.py").write_text(source.replace("nn.Dropout(dropout)", "nn.Dropout(2 * dropout)"))
    for command in (["--replay=a"], ["--branch_from=a", "--at_step=5", "--logdir=b"]):
        failed = run.command(*command, "--model=m.py:LSTM", code=1)
        assert "step 1 differs" in failed.err and "differs in its code: m.py" in failed.err


def test_an_unchanged_branch_ends_as_its_parent(run, tmp_path, eventful):
    before = contents(eventful)
    for fork in (0, 8, 20):  # the start, the change of options, a checkpoint after an evaluation
        branch = tmp_path / f"b{fork}"
        run.command("--branch_from=a", f"--at_step={fork}", f"--logdir={branch}")
        assert_ends_as(branch, eventful, fork)
        parent = json.loads((branch / "launches.jsonl").read_text().splitlines()[0])["parent"]
        assert (parent["path"], parent["step"]) == (str(eventful), fork)
    assert contents(eventful) == before


def test_a_changed_branch_is_the_resume_that_might_have_been_and_survives_kills(run, tmp_path, eventful):
    run("wanted", base=EVENTFUL, stop_at_step=6)
    run.command("--resume", "--logdir=wanted", "--lr=0.003", "--stop_at_step=8")
    run.command("--resume", "--logdir=wanted", "--mem_len=8")

    # The rate is the one that the parent gets at step 8. Given here, it holds from the fork.
    branch = "--branch_from=a", "--at_step=6", "--lr=0.003", "--logdir=b"
    run.command("--branch_from=a", "--at_step=6", "--logdir=b", **killed_in(3))  # on the way to the fork
    run.command("--resume", "--logdir=b", "--lr=0.003", **killed_in(7))
    shutil.move(eventful, tmp_path / "gone")
    run.command(*branch, "--resume", **killed_in(15))
    run.command("--resume", "--logdir=b")
    assert_ends_as(tmp_path / "b", tmp_path / "wanted", 6)

    run.command("--replay=b", "--at_step=10")
    run.command("--config=b/config.yaml", "--logdir=repeat")
    assert_same_run(tmp_path / "b", tmp_path / "repeat")
    assert f"go to its parent, {eventful}" in run.command("--branch_from=b", "--at_step=3", code=2).err


def test_a_cool_down_branched_from_a_constant_rate_is_the_run_that_planned_it(run, tmp_path):
    run("a", base=SMALL, scheduler="constant", max_steps=30, stop_at_step=17)
    cool_down = {"scheduler": "wsd", "max_steps": 20, "decay_fraction": 0.25}
    run("planned", base=SMALL, **cool_down)
    run.command("--branch_from=a", "--at_step=15", "--logdir=b", *flags(**cool_down))
    assert_ends_as(tmp_path / "b", tmp_path / "planned", 15)
    assert "b forks from a after step 15" in run.command("--compare", "a", "b").out


FEATURES = {
    "auto": SMALL | {"micro_batch_size": "auto", "bpe": True, "vocab_size": 300, "threads": None},
    "fp16 and init_from": SMALL | {"fp16": True, "static_loss_scale": 3e7, "dynamic_loss_scale": True, "shuffle": 2},
}


@pytest.mark.parametrize("feature", [*FEATURES, "relora"])
def test_each_kind_of_run_is_computed_again_and_branched(run, tmp_path, job, feature):
    options = job | {"relora_steps": 3, "relora_warmup_steps": 1} if feature == "relora" else FEATURES[feature]
    if feature == "fp16 and init_from":
        run("weights", base=SMALL, max_steps=2)
        options = options | {"init_from": "weights"}
    run("a", base=options)
    if feature == "fp16 and init_from":
        assert {record["skipped"] for record in records(tmp_path / "a")} == {True, False}
        shutil.rmtree(tmp_path / "weights")
    remove_checkpoints(tmp_path / "a")
    out = run.command("--branch_from=a", "--at_step=8", "--logdir=b", edit="torch.set_num_threads(3)").out
    assert "computing steps 1 to 8" in out
    assert_ends_as(tmp_path / "b", tmp_path / "a", 8)


@needs_cuda
def test_a_cuda_run_can_be_had_again(run, tmp_path):
    run("a", device="cuda", fp16=True)
    run.command("--replay=a")
    run.command("--inspect=a", "--at_step=6")
    run.command("--branch_from=a", "--at_step=6", "--logdir=b")
    assert_ends_as(tmp_path / "b", tmp_path / "a", 6)


def test_a_mix_whose_weights_changed_and_whose_files_moved_can_be_replayed_and_branched(run, tmp_path):
    for name in ("x", "y"):
        shutil.copytree(ROOT / "data" / ("git" if name == "x" else "wikiextracted"), tmp_path / "old" / name)
    run("a", base=SMALL, data=None, mix="{old/x: 1, old/y: 1}", shuffle=2, stop_at_step=5, max_steps=14)
    run.command("--resume", "--logdir=a", "--mix={old/x: 5, old/y: 1}")
    remove_checkpoints(tmp_path / "a")
    run.command("--branch_from=a", "--at_step=2", "--stop_at_step=3", "--logdir=sooner", "--mix={old/x: 5, old/y: 1}")
    assert records(tmp_path / "sooner")[0] != records(tmp_path / "a")[2]
    (tmp_path / "old").rename(tmp_path / "new")
    moved = "--mix={new/x: 5, new/y: 1}"
    run.command("--replay=a", moved)
    run.command("--branch_from=a", "--at_step=3", "--logdir=b", moved)
    assert_ends_as(tmp_path / "b", tmp_path / "a", 3)


def test_stops_of_the_guard_and_an_evaluation_that_a_signal_put_off_are_replayed(run, tmp_path):
    spikes = "scale_loss({3: 1e4, 4: 1e4, 5: 1e4})\n"
    run("a", base=SMALL, code=1, edit=spikes, spike_threshold=100, spike_limit=2, eval_interval=8)
    run.command("--resume", "--logdir=a", code=1, edit=spikes)
    unseen = "after_step(4, lambda: g.state.model.r_w_bias.data.neg_())"
    assert "step 4 differs: its log" in run.command("--replay=a", "--at_step=4", code=1, edit=spikes + unseen).err
    signal = "before(evaluation, 'score', lambda *_: send(15))"
    run.command("--resume", "--logdir=a", code=143, edit=signal)
    run.command("--resume", "--logdir=a", "--eval_mem_len=2")
    assert "exact: 12 step(s), 3 evaluation(s)" in run.command("--replay=a", edit=spikes).out


def test_a_run_of_several_workers_needs_as_many_or_exact_reduce(run, tmp_path):
    run("exact", base=SMALL, workers=2, exact_reduce=True, micro_batch_size=1, max_steps=4)
    assert "machine: the same" in run.command("--replay=exact").out

    changes = "[{until_step: 2, lr: 0.003}]"
    run("a", base=SMALL, workers=2, micro_batch_size=1, max_steps=5, earlier_options=changes)
    remove_checkpoints(tmp_path / "a")
    failed = run.command("--replay=a", code=1)
    assert "--exact_reduce" in failed.err and "torchrun --nproc_per_node=2" in failed.err
    run("b", workers=2, base={}, branch_from="a", at_step=4)
    assert_ends_as(tmp_path / "b", tmp_path / "a", 4)


def test_a_live_run_is_only_read_and_a_damaged_checkpoint_is_passed_over(run, tmp_path):
    waits = "import helpers; in_step(10, lambda: helpers.wait_for(lambda: os.path.exists('go')))"
    live = run.start(flags(**SMALL, logdir="a", save_interval=4), edit=waits)
    wait_for(
        lambda: (tmp_path / "a/checkpoint-8").exists() and (tmp_path / "a/metrics.jsonl").read_text().count("\n") > 8
    )
    (tmp_path / "a/checkpoint-8/state.pt").write_bytes(b"PK")
    assert "exact: 9 step(s)" in run.command("--replay=a").out
    out = run.command("--branch_from=a", "--logdir=b").out
    assert "passing over it" in out and "computing steps 5 to 9 of a again, from a/checkpoint-4" in out
    (tmp_path / "go").touch()
    live.wait()
    assert_ends_as(tmp_path / "b", tmp_path / "a", 9)
    assert saved_steps(tmp_path / "a") == [4, 8, 12]

    log = tmp_path / "a/metrics.jsonl"
    log.write_text(log.read_text().replace('{"step": 3,', '{"step": "3",'))
    assert "for 1 of them, the first being step 3, so those are not checked" in run.command("--replay=a").out


def test_a_run_without_a_record_goes_as_far_as_its_checkpoints_tell(run, tmp_path):
    run("a", base=SMALL, stop_at_step=5, reader_version=1)
    run.command("--resume", "--logdir=a", "--lr=0.003", "--save_interval=4")
    (tmp_path / "a/launches.jsonl").unlink()
    for path in tmp_path.glob("a/checkpoint-*/state.pt"):  # as the first release wrote them
        state = checkpoint.snapshot(checkpoint.read(path))
        del state["checksum"], state["options"]["earlier_options"], state["resolved"]["earlier_options"]
        checkpoint.write(state, path)
    assert "exact: 12 step(s)" in run.command("--replay=a").out

    shutil.rmtree(tmp_path / "a/checkpoint-5")
    assert "older than launches.jsonl" in run.command("--replay=a", code=1).err
    assert "shown without the one before" in run.command("--inspect=a", "--at_step=9").out


def test_a_bad_command_is_refused_with_its_cause_and_leaves_nothing(run, tmp_path):
    run("a", base=SMALL, save_interval=6)
    run("other", base=SMALL, max_steps=2)
    run.command("--branch_from=other", "--at_step=1", "--logdir=branch")
    before = contents(tmp_path / "a")
    for command, cause in {
        "--branch_from=a --at_step=13": "has only come to step 12",
        "--branch_from=a --at_step=3 --logdir=a --resume": "starts another",
        "--branch_from=a --at_step=3 --seed=2": "--seed cannot change",
        "--branch_from=a --at_step=3 --skip_steps=3": "Give --at_step=2",
        f"--branch_from=a --at_step=3 --data={ROOT / 'README.md'}": "the data has changed",
        "--branch_from=a --init_from=a": "both give weights",
        "--branch_from=a --eval": "separate commands",
        "--branch_from=a/checkpoint-6": "a step with --at_step",
        "--branch_from=a --at_step=1 --logdir=branch --resume": "starts another",
        "--replay=nowhere": "does not exist",
        "--replay=a --stop_at_step=0": "--at_step names the step",
        "--replay=a --at_step=0": "has logged no step",
        "--inspect=a --at_step=0": "steps count from 1",
        "--inspect=a --at_step=3 --logdir=a/checkpoint-6": "belongs to the run",
        "--at_step=3": "belongs to --branch_from",
    }.items():
        assert cause in run.command(*command.split(), code=2).err, command
    assert contents(tmp_path / "a") == before and not (tmp_path / "out").exists()
    from_python = "g.args = train.parse_args(['--branch_from=a']); train.main_loop()"
    assert "--branch_from is a command" in run.command(code=1, edit=from_python).err


def test_skipped_steps_read_their_batch_make_no_update_and_resume_exactly(run, tmp_path):
    run.resumes_exactly([7], base=SMALL, skip_steps="7,9-10", save_interval=1, keep=0, ema=0.5)
    a = tmp_path / "straight"
    assert [record["step"] for record in records(a) if record["skipped"]] == [7, 9, 10]
    for key in ("model", "extra"):
        assert_equal(saved(a, 8)[key], saved(a, 10)[key])
    assert_equal(saved(a, 8)["optimizer"]["state"], saved(a, 10)["optimizer"]["state"])
    assert saved(a, 10)["cursor"] == 10 and len(saved(a)["guard"]["recent"]) == 9

    run("plain", base=SMALL, ema=0.5)
    run.command("--branch_from=plain", "--skip_steps=7,9,10", "--logdir=b")
    assert_ends_as(tmp_path / "b", a, 6)
    assert "step 3 is taken already" in run.command("--resume", "--logdir=plain", "--skip_steps=3", code=2).err


def test_skipped_steps_stop_neither_the_guard_nor_the_watchdog(run, tmp_path):
    spikes = "scale_loss({4: 2, 5: 2, 6: 2})"
    watchful = {"spike_threshold": 100, "spike_action": "stop", "loss_watchdog_threshold": 8}
    run("a", base=SMALL, edit=spikes.replace("2}", "1e3}"), skip_steps="4-6", **watchful)
    run("b", base=SMALL, code=1, spike_threshold=0, spike_limit=1)
    run.command("--resume", "--logdir=b", "--skip_steps=2-12")
    assert summary(tmp_path / "a")["status"] == summary(tmp_path / "b")["status"] == "finished"


def test_the_guards_messages_give_a_command_that_shows_the_step(run):
    spike = "scale_loss({7: 1e4})"
    skipped = run("a", base=SMALL, stop_at_step=7, edit=spike, spike_threshold=100).out
    stopped = run("b", base=SMALL, edit=spike, spike_threshold=100, spike_action="stop", code=1).err
    for message in (skipped, stopped):
        command = shlex.split(message.partition("To see its batch: ")[2].splitlines()[0])
        assert "The rows of step 7" in run.command(*command[2:], edit=spike).out
    assert "The rows of step 7" in run.command("--inspect=b", edit=spike).out


def test_a_given_division_of_the_batch_holds_from_the_fork(run, tmp_path):
    run("a", base=SMALL, gradient_accumulation_steps=2, stop_at_step=8)
    run.command("--resume", "--logdir=a", "--gradient_accumulation_steps=3")
    for given, micro in (("--seed=1111", 3), ("--gradient_accumulation_steps=3", 2)):
        run.command("--branch_from=a", "--at_step=4", given, f"--logdir=b{micro}", "--stop_at_step=5")
        assert saved(tmp_path / f"b{micro}")["resolved"]["micro_batch_size"] == micro
    run.command("--resume", "--logdir=b3")
    assert_ends_as(tmp_path / "b3", tmp_path / "a", 4)


def test_a_branch_that_diverges_is_sent_back_to_its_fork(run, tmp_path):
    run("a", base=SMALL)
    ruined = run.command("--branch_from=a", "--at_step=5", "--lr=1e3", "--logdir=b", code=1).err
    run.command(*shlex.split(ruined.rpartition("To go on: ")[2])[2:])
    assert_ends_as(tmp_path / "b-from-5", tmp_path / "a", 5)


def test_steps_are_numbers_and_ranges():
    assert step_set("9, 7,8-10") == step_set([7, 8, "9-10"]) == step_set("[7, 8, 9, 10]") == [7, 8, 9, 10]
    for bad in ("0", "5-3", "-2", "3-", "x", "1.5", "1-1000000000000", "1-3000,4000-7000"):
        with pytest.raises(Refusal, match="such as 7,9 or 100-120"):
            train.parse_args([f"--skip_steps={bad}"])

"""A run keeps its identity: launches.jsonl, and a config.yaml that repeats the run."""

import json
import shutil

import pytest
import yaml
from helpers import GPT, ROOT, TINY, Runner, assert_same_run, flags, killed_in, records, saved, saved_steps, summary
from hypothesis import given
from hypothesis import strategies as st

import train
from utils.config import stretches
from utils.config.inheritance import with_present_flags
from utils.config.options import defaults
from utils.errors import Refusal
from utils.run import origin, record

RESUME = "--resume", "--logdir=b"
SHORT = TINY | {"max_steps": 4, "warmup_steps": 2, "max_eval_steps": 1, "max_new_tokens": 0}


@pytest.fixture(scope="module")
def paused(tmp_path_factory):
    """A SHORT run, paused at step 2. Tests copy it."""
    runner = Runner(tmp_path_factory.mktemp("paused"))
    runner("a", base=SHORT, stop_at_step=2)
    return runner.folder / "a"


def launches(logdir):
    return [json.loads(line) for line in (logdir / "launches.jsonl").read_text().splitlines()]


def config(logdir):
    return yaml.safe_load((logdir / "config.yaml").read_text())


def test_the_config_opens_with_what_the_user_gave_in_any_launch(run, tmp_path):
    run.command("--config=sprint", f"--data={ROOT / 'data'}", "--seed=1111", "--max_steps=1", "--logdir=b")
    run.command(*RESUME, "--top_k=3")
    names = list(config(tmp_path / "b"))
    assert set(names[:4]) == {"data", "seed", "max_steps", "top_k"}
    assert names.index("optim") < names.index("dropout")  # the preset's, and then the defaults


def test_a_run_killed_before_its_first_checkpoint_is_the_same_run(run, tmp_path):
    settings = {"base": SHORT, "bpe": True, "threads": None, "micro_batch_size": 2}
    run("a", **settings, edit="torch.set_num_threads(3)")
    run("b", **settings, code=-9, edit="torch.set_num_threads(3); in_step(2, lambda: send(9))")
    before = (tmp_path / "b/config.yaml").read_text()
    assert "--d_model cannot change" in run.command(*RESUME, "--d_model=32", code=2).err
    assert "the data has changed" in run.command(*RESUME, f"--data={ROOT / 'README.md'}", code=2).err
    assert "has no checkpoint yet" in run.command(*RESUME).out
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert (tmp_path / "b/config.yaml").read_text() == before and saved(tmp_path / "b")["environment"]["threads"] == 3


def test_a_run_killed_while_it_reads_its_data_is_the_same_run_and_names_no_code_to_run(run, tmp_path):
    dies = "before(train, 'make_data', lambda *_: send(9))"
    run("a", base=GPT, max_steps=3)
    for _ in range(2):  # nothing has been trained, so the folder is free for the same command
        run("b", base=GPT, max_steps=3, code=-9, edit=dies)
    assert "run only if you name it" in run.command(*RESUME, code=2).err
    run.command(*RESUME, f"--model={GPT['model']}", **killed_in(2))
    assert "run only if you name it" in run.command(*RESUME, code=2).err
    run.command(*RESUME, f"--model={GPT['model']}")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_run_of_the_first_release_without_a_checkpoint_has_its_config(run, tmp_path):
    run("a", base=SHORT)
    run("b", base=SHORT, **killed_in(2))
    (tmp_path / "b/launches.jsonl").unlink()
    run.command(*RESUME)
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_changed_options_outlive_a_kill_and_a_damaged_checkpoint_and_the_config_repeats_them(run, tmp_path):
    change = "--max_steps=10", "--lr=0.001", "--mem_len=8", "--wd=0.1", "--gradient_accumulation_steps=2"
    run("a", base=SHORT, max_steps=6, save_interval=4, eval_interval=5)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    run.command("--resume", "--logdir=a", *change)
    run.command(*RESUME, *change, **killed_in(8))
    assert not (tmp_path / "b/summary.json").exists()
    shutil.copytree(tmp_path / "b", tmp_path / "c")
    assert "changed: lr 0.02 → 0.001" in run.command(*RESUME).out
    assert_same_run(tmp_path / "a", tmp_path / "b")

    (tmp_path / "c/checkpoint-6/state.pt").write_bytes(b"PK")
    assert "until step 6, the run has its earlier options" in run.command("--resume", "--logdir=c").out
    assert_same_run(tmp_path / "a", tmp_path / "c")

    assert config(tmp_path / "b")["lr"] == 0.001
    run.command("--config=b/config.yaml", "--logdir=repeat", **killed_in(5))
    run.command("--resume", "--logdir=repeat")
    assert_same_run(tmp_path / "a", tmp_path / "repeat")

    first, second, third = launches(tmp_path / "b")
    assert [launch["step"] for launch in (first, second, third)] == [0, 6, 6]
    assert first["changed"] == third["changed"] == {} and second["changed"]["lr"] == 0.001
    assert second["workers"] == 1 and second["parent"] is None and second["code"] == []

    overridden = train.parse_args([f"--config={tmp_path}/b/config.yaml", "--lr=0.5", "--epochs=1"])
    assert overridden.earlier_options[0].keys().isdisjoint({"lr", "max_steps"})
    assert overridden.earlier_options[0]["mem_len"] == 24


def test_the_config_repeats_a_run_through_a_stop_of_the_guard(run, tmp_path):
    groups = '[{match: "*norm*", lr_scale: %s}]'
    run("a", workers=2, base=SHORT, code=1, spike_threshold=0, spike_limit=2, param_groups=groups % 2)
    run("a", workers=2, base={}, resume=True, spike_threshold="none", param_groups=groups % 3)
    run("b", workers=2, base={}, config="a/config.yaml")
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("flag", ["load_state_fn", "init_from"])
def test_a_run_with_a_parent_needs_it_no_more(run, tmp_path, paused, flag):
    shutil.copytree(paused, tmp_path / "parent")
    start = {"base": SHORT, flag: "parent/checkpoint-2", "lr": 0.02}
    fingerprint = summary(tmp_path / "parent")["fingerprint"]
    run("a", **start)
    run("b", **start, **killed_in(4))
    shutil.rmtree(tmp_path / "parent")
    run.command(*RESUME)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert "options: the same" in run.command("--compare", "a", "b").out
    parent = launches(tmp_path / "b")[0]["parent"]
    assert (parent["step"], parent["fingerprint"]) == (2, fingerprint) and "parent/checkpoint-2" in parent["path"]

    (tmp_path / "b").rename(tmp_path / "moved")
    run.command("--config=moved/config.yaml", "--logdir=repeat")
    assert_same_run(tmp_path / "a", tmp_path / "repeat")
    assert "checkpoint-4" in run.command("--config=moved/config.yaml", "--logdir=moved", "--eval").out


def test_the_final_evaluation_can_be_the_best(run, tmp_path):
    run("a", eval_interval=8)
    first, last = records(tmp_path / "a", "valid")
    assert last["loss"] < first["loss"] and origin.weights_at(tmp_path / "a").saved["step"] == 12
    assert saved(tmp_path / "a")["plateau"]["best_step"] == 8  # as in a run that goes on past step 12

    worse = "evaluate = evaluation.evaluate; evaluation.evaluate = lambda s: evaluate(s) | {'loss': 9.0}"
    run.command("--resume", "--logdir=a", "--max_steps=13", edit=worse)
    assert saved_steps(tmp_path / "a")[-1] == 13 and origin.weights_at(tmp_path / "a").saved["step"] == 8


def test_each_launch_keeps_the_code_that_has_changed(run, tmp_path):
    edit = "import sys; sys.dont_write_bytecode = True; sys.path.insert(0, '.'); import mine\n"
    dies = {"code": -9, "edit": edit + "in_step(2, lambda: send(9))"}
    for version, how in (("0", dies), ("1", {"stop_at_step": 1}), ("2", {"stop_at_step": 2}), ("2", {})):
        (tmp_path / "mine.py").write_text(version)
        run("a", base=SHORT, resume=True, **{"edit": edit} | how)
    assert [(launch["code"], launch["code_folder"]) for launch in launches(tmp_path / "a")] == [
        ([], "code"),
        (["mine.py"], "code"),  # no step of the first version is left
        (["mine.py"], "code-edits/3"),
        ([], None),
    ]
    versions = {path.read_text(): path.parent.name for path in (tmp_path / "a").rglob("mine.py")}
    assert versions == {"0": "code", "1": "code", "2": "3"} and (tmp_path / "a/code/mine.py").read_text() == "1"


def test_an_edit_of_the_config_is_kept_and_said_to_have_no_effect(run, tmp_path, paused):
    shutil.copytree(paused, tmp_path / "b")
    with open(tmp_path / "b/config.yaml", "a") as file:
        file.write("lr: 0.5\n")
    assert "was edited, to no effect" in run.command(*RESUME, "--stop_at_step=3").out
    (kept,) = tmp_path.glob("b/earlier-*/config.yaml")
    assert kept.read_text().endswith("lr: 0.5\n") and saved(tmp_path / "b", 3)["resolved"]["lr"] == 0.02


def test_a_record_is_read_as_editors_save_it_and_brings_no_trust(tmp_path):
    entry = {"step": 0, "options": {"lr": 0.5, "trust_remote_code": True}, "derived": {}, "data": {}}
    line = json.dumps(entry | {"code": [], "code_folder": None, "parent": None})
    (tmp_path / ".samebits").touch()
    (tmp_path / "launches.jsonl").write_text(f"\ufeff{line}\r\n\r\n{line}")
    assert len(record.read(tmp_path)) == 2
    args = train.parse_args(["--resume", f"--logdir={tmp_path}"])
    assert args.lr == 0.5 and not args.trust_remote_code
    for bad in (line[:-9], "[]", '{"step": "3"}'):
        (tmp_path / "launches.jsonl").write_text(f"{line}\n{bad}\n")
        with pytest.raises(Refusal, match="line 2, is not a launch"):
            record.read(tmp_path)


@pytest.mark.parametrize(
    "value", ["[{lr: 1}]", "[{until_step: 3, d_model: 8}]", "[{until_step: 3, lr: x}]", "[{until_step: 0, lr: 1}]"]
)
def test_bad_earlier_options_are_refused(value):
    with pytest.raises(Refusal, match="--earlier_options"):
        train.parse_args([f"--earlier_options={value}"])


def test_a_flag_that_was_taken_out_again_is_dropped_from_the_earlier_options():
    earlier = [{"until_step": 2, "noise": 0.1}, {"until_step": 4, "noise": 0.2, "lr": 0.1}]
    saved = {"options": {"earlier_options": earlier}, "resolved": {}}
    assert with_present_flags(saved)["options"]["earlier_options"] == [{"until_step": 4, "lr": 0.1}]


CHANGE = st.fixed_dictionaries({}, optional={name: st.sampled_from([0.1, 0.2, 0.3]) for name in ("lr", "wd")})


@given(st.lists(st.tuples(st.integers(0, 5), CHANGE), max_size=6))
def test_a_change_holds_from_its_step_in_whatever_order_the_launches_come(history):
    options = defaults()
    by_step = [dict(options) for _ in range(7)]
    for step, change in history:
        change = {name: value for name, value in change.items() if value != options[name]}
        now = options | change
        options = now | {"earlier_options": stretches.after_launch(options, now, step, resumed=True, batches=step)}
        by_step[step:] = [then | change for then in by_step[step:]]
    for step, then in enumerate(by_step):
        assert stretches.in_force(options, step) | {"earlier_options": None} == then


@pytest.mark.parametrize(
    "changes",
    [["--micro_batch_size=1"], ["--gradient_accumulation_steps=auto", "--micro_batch_size=2"]],
    ids=" ".join,
)
def test_the_config_repeats_a_change_of_the_micro_batch(run, tmp_path, changes):
    run("a", base=SHORT, gradient_accumulation_steps=2, stop_at_step=2)
    run.command("--resume", "--logdir=a", *changes)
    run.command("--config=a/config.yaml", "--logdir=b")
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert config(tmp_path / "a") == config(tmp_path / "b")


def test_the_options_outlive_a_crash_in_the_set_up_and_may_change_until_a_step_is_taken(run, tmp_path):
    run(None, base=SHORT, code=1, edit="before(train, 'make_data', lambda *_: 1 / 0)")
    (logdir,) = (tmp_path / "out").iterdir()
    again = "--resume", f"--logdir={logdir}"
    run(logdir, code=2, data="nowhere", seed=3)
    run.command(*again, "--lr=0.003", code=-9, edit="before(train, 'make_data', lambda *_: send(9))")
    run.command(*again, **killed_in(1))
    run.command(*again, "--batch_size=4")
    run("a", base=SHORT, lr=0.003, batch_size=4)
    assert_same_run(tmp_path / "a", logdir)


def test_a_run_that_has_taken_no_step_may_gain_a_parent_and_change_its_batch(run, tmp_path, paused):
    shutil.copytree(paused, tmp_path / "parent")
    run("a", base=SHORT, init_from="parent", batch_size=4)
    run("b", base=SHORT, **killed_in(1))
    run.command(*RESUME, "--init_from=parent", **killed_in(1))
    shutil.rmtree(tmp_path / "parent")
    run.command(*RESUME, "--batch_size=4")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_the_config_keeps_the_micro_batch_of_other_workers(run, tmp_path):
    run("a", workers=2, base=SHORT, exact_reduce=True, stop_at_step=2)
    run.command("--resume", "--logdir=a")
    run.command("--config=a/config.yaml", "--logdir=b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_scripts_changes_before_step_1_are_the_runs_start(run, tmp_path):
    def script(logdir, step):
        return f"""
in_step({step}, lambda: send(9))
g.args = train.parse_args({flags(**SHORT, logdir=logdir, resume=True)})
train.setup()
g.state.model.r_w_bias.data += 1
train.main_loop(new=False)
os._exit(0)
"""

    run("unused", edit=script("a", step=99))
    run("unused", edit=script("b", step=2), code=-9)
    assert "has its changes from the first launch" in run("unused", edit=script("b", step=99), code=1).err
    run.command(*RESUME)
    assert records(tmp_path / "a") == records(tmp_path / "b")


def test_a_script_is_not_carried_past_a_change_of_options_unawares(run, tmp_path):
    earlier = "[{until_step: 2, lr: 0.1}]"
    run("a", base=SHORT, earlier_options=earlier)
    edit = f"""
import pytest
g.args = train.parse_args({flags(**SHORT, logdir="b", earlier_options=earlier)})
train.setup()
assert len(train.main_loop(new=False)) == 2
with pytest.raises(ValueError, match="set up anew"):
    train.train_step()
train.save_state(g.state, "state.pt")
g.args.load_state_fn = "state.pt"
train.setup()
train.main_loop(new=False)
os._exit(0)
"""
    assert "changes the options at step 2" in run("unused", edit=edit).out
    assert records(tmp_path / "a") == records(tmp_path / "b")


def test_a_run_of_the_first_release_keeps_an_edited_config_and_claims_no_more_than_it_knows(run, tmp_path, paused):
    for name, ending in (("a", ""), ("b", "lr: 0.5\n")):
        shutil.copytree(paused, tmp_path / name)
        (tmp_path / name / "launches.jsonl").unlink()
        with open(tmp_path / name / "config.yaml", "a") as file:
            file.write(ending)
        assert ("was edited, to no effect" in run.command("--resume", f"--logdir={name}").out) == bool(ending)
    assert (tmp_path / "a/config.yaml").read_text().startswith("# The record begins at step 2.")

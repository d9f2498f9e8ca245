"""The user's files, and a run's own, stay whole: from the command line and from Python."""

import ast
import errno
import json
import os
import shutil

import pytest
import torch
from helpers import ROOT, TINY, Runner, assert_same_run, flags, launch_options, options, records, saved_steps, summary

from utils import ownership
from utils.errors import Refusal
from utils.run import checkpoint, claim, outputs

SHORT = TINY | {"max_steps": 3, "max_eval_steps": 1, "max_new_tokens": 0}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Runs that several tests read or copy."""
    runner = Runner(tmp_path_factory.mktemp("originals"))
    runner("a", base=SHORT, save_interval=1)
    runner("on_one_file", base=SHORT, data=ROOT / "data/train.txt")
    return runner.folder


@pytest.fixture
def finished(originals, tmp_path):
    """A SHORT run with a checkpoint at each step, as the test's own folder a."""
    return shutil.copytree(originals / "a", tmp_path / "a")


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"my own {name}")
    return {folder / name: f"my own {name}" for name in names}


def assert_whole(planted):
    assert {path: path.read_text() for path in planted} == planted


def from_python(script, **changes):
    return f"import pytest\ng.args = train.parse_args({flags(**SHORT | changes)})\n{script}\nos._exit(0)"


def test_only_one_module_removes_or_renames_what_it_has_not_just_made():
    own_temporary_files = {"files.py", "outputs.py", "cache.py", "verify.py", "export.py", "merged.py"}
    own_temporary_files.add("tokenizer_export.py")
    found = set()
    for path in (ROOT / "train.py", *ROOT.glob("utils/**/*.py")):
        called = {node.attr for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)}
        if called & {"unlink", "rmtree", "rmdir", "rename", "removedirs", "move", "truncate"}:
            found.add(path.name)
    assert found - own_temporary_files == {"ownership.py", "metrics.py"}  # which cuts off what will be logged again


def test_the_users_files_in_a_run_stay_as_they_are(run, tmp_path):
    names = ".code/a.py", ".a.partial", ".a.1.partial", ".b.partial/c", "trace.json", "train.log", "plot.png"
    planted = plant(tmp_path / "a", *names)
    run("a", base=SHORT, max_steps=6, profile=True, save_interval=1, stop_at_step=2)
    planted |= plant(tmp_path / "a", "checkpoint-1/notes", "runs/mine/events.out.tfevents.1.host")
    plant(tmp_path / "a", ".config.yaml.1.partial", ".saving/state.pt")  # these two are a killed launch's
    assert "checkpoint-1 is not rotated away" in run.command("--resume", "--logdir=a", "--profile").out
    for _ in range(2):
        run.command("--plot", "a", "--logdir=a")
    assert_whole(planted)
    assert saved_steps(tmp_path / "a") == [1, 4, 5, 6] and not (tmp_path / "a/.config.yaml.1.partial").exists()
    assert sorted(path.name for path in tmp_path.glob("a/*-[23].*")) == ["plot-2.png", "trace-2.json", "train-2.log"]


def test_a_script_is_refused_the_users_folder(run, tmp_path):
    names = "code/model.py", "config.yaml", "checkpoint-500/model.safetensors", ".saving/x", "launches.jsonl"
    for i, name in enumerate(names):
        plant(tmp_path / f"mine/{i}", name)
    before = contents(tmp_path / "mine")
    script = f"""
for i in range({len(names)}):
    g.args.logdir = f"mine/{{i}}"
    with pytest.raises(ValueError, match="would overwrite"):
        train.main_loop()
"""
    run("unused", edit=from_python(script))
    assert contents(tmp_path / "mine") == before


def test_a_script_sets_aside_the_run_or_the_steps_that_it_replaces(run, tmp_path, finished):
    first = {name: content for name, content in contents(tmp_path / "a").items() if name.name[0] != "."}
    run("unused", edit=from_python("train.main_loop()", logdir="a", seed=2, save_interval=1))
    (aside,) = tmp_path.glob("a/earlier-*")
    assert [name.name for name in first if contents(aside).get(name) != first[name]] == ["train.log"]

    second = records(tmp_path / "a")
    back = {"logdir": "a", "seed": 2, "load_state_fn": "a/checkpoint-1", "lr": 0.1, "max_steps": 2}
    run("unused", edit=from_python("train.main_loop()", **back))
    (later,) = set(tmp_path.glob("a/earlier-*")) - {aside}
    assert records(later) == second and saved_steps(later) == [2, 3] and saved_steps(tmp_path / "a") == [1, 2]
    run.command("--config=a/config.yaml", "--logdir=repeat")
    assert records(tmp_path / "repeat") == records(tmp_path / "a") and records(tmp_path / "a")[0] == second[0]


def test_an_older_checkpoint_is_not_mistaken_for_the_newest(run, tmp_path, finished):
    shutil.rmtree(finished / "checkpoint-1")
    before = contents(tmp_path / "a")
    back = "--load_state_fn=a/checkpoint-2"
    for more in ([], ["--resume"]):
        refusal = run.command(back, "--logdir=a", *more, code=2).err
        assert "--resume" not in refusal and "--config=a/config.yaml" in refusal
    for older in ("--init_from=a/checkpoint-2", "--load_state_fn=a/checkpoint-1"):  # the second one is gone
        assert "later steps" in run.command(older, "--logdir=a", "--resume", code=2).err
    assert "belongs to the run" in run("a/checkpoint-3", code=2).err
    assert "belongs to the run" in run.command("--init_from=a", "--export=a/checkpoint-3/x", code=2).err
    run.command(back, "--logdir=b", "--config=a/config.yaml")
    assert summary(tmp_path / "b")["fingerprint"] == summary(tmp_path / "a")["fingerprint"]
    assert contents(tmp_path / "a") == before


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("texts/a.jsonl", "a file of --data"),
        ("link.jsonl", "a file of --data"),
        ("held.jsonl", "a file of --valid_data"),
        ("job.yaml", "a file of --config"),
        (ROOT / "train.py", "a file of the code"),
        ("old/launches.jsonl", "belongs to the run"),
        ("old/checkpoint-3/new.jsonl", "belongs to the run"),
        ("new/metrics.jsonl", "the run in new needs"),
        ("new", "the run in new needs"),
        ("texts", "a folder or a special file"),
        ("pipe", "a folder or a special file"),
        ("job.yaml/x.jsonl", "cannot be written"),
        ("n" * 250, "cannot be written"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_an_output_that_would_harm_or_fail_is_refused(tmp_path, monkeypatch, output, cause):
    monkeypatch.chdir(tmp_path)
    plant(
        tmp_path, "texts/a.jsonl", "held.jsonl", "job.yaml", "old/.samebits", "old/launches.jsonl", "old/metrics.jsonl"
    )
    os.symlink("texts/a.jsonl", "link.jsonl")
    os.mkfifo("pipe")
    (tmp_path / "job.yaml").write_text("valid_data: held.jsonl")
    with pytest.raises(Refusal, match=cause):
        launch_options("--data=texts", "--config=job.yaml", "--logdir=new", f"--save_state_fn={output}")


def test_a_report_may_replace_an_earlier_one_but_lies_in_no_checkpoint(finished):
    (finished / "plot.png").write_text(ownership.SIGNATURE)
    outputs.check(finished / "plot.png", "--plot")
    for path, o in ((finished / "plot.png", options()), (finished / "checkpoint-1/plot.png", None)):
        with pytest.raises(Refusal, match="belongs to the run"):
            outputs.check(path, "it", o)


def test_outputs_are_checked_before_any_work_and_may_replace_an_earlier_one(run, tmp_path):
    (tmp_path / "texts").mkdir()
    text = json.dumps({"text": (ROOT / "data/train.txt").read_text()})
    (tmp_path / "texts/a.jsonl").write_text(text)
    assert "would overwrite" in run("a", code=2, data="texts", save_state_fn="texts/a.jsonl").err
    assert not (tmp_path / "a").exists()
    run("a", base=SHORT, data="texts", save_state_fn="texts/state.pt", stop_at_step=1)
    run("b", base=SHORT, data="texts", save_state_fn="texts/state.pt", load_state_fn="texts/state.pt")
    assert checkpoint.read(tmp_path / "texts/state.pt")["step"] == 3
    assert "would overwrite" in run.command("--eval", "--init_from=a", "--token_losses=texts/a.jsonl", code=2).err
    assert "among the data" in run.command("--eval", "--init_from=a", "--token_losses=texts/b.jsonl", code=2).err
    script = "train.setup()\nwith pytest.raises(ValueError):\n    train.save_state(g.state, 'texts/a.jsonl')"
    run("unused", edit=from_python(script, data="texts"))
    assert (tmp_path / "texts/a.jsonl").read_text() == text


def test_an_evaluation_only_adds_to_a_run(run, tmp_path, finished):
    run("b", code=-9, edit="in_step(2, lambda: send(9))")
    before = contents(tmp_path / "a"), contents(tmp_path / "b")
    run.command("--eval", "--logdir=a", f"--data={ROOT / 'README.md'}", "--max_eval_steps=1")
    run.command("--eval", "--logdir=a", "--max_eval_steps=1")
    assert "--resume" not in run.command("--eval", "--init_from=a", "--logdir=b", "--resume", code=2).err
    after = contents(tmp_path / "a")
    assert {name.name for name in after if after[name] != before[0].get(name)} == {"train.log", "evaluations.jsonl"}
    assert contents(tmp_path / "b") == before[1]
    other, own = map(json.loads, (tmp_path / "a/evaluations.jsonl").read_text().splitlines())
    assert own["valid_loss"] == summary(tmp_path / "a")["valid_loss"] != other["valid_loss"]
    run.command("--eval", "--init_from=a", "--logdir=scores")
    assert "holds an evaluation" in run.command("--resume", "--logdir=scores", code=2).err


def test_a_merged_model_outlives_its_checkpoint_and_a_killed_merge_blocks_nothing(run, job, tmp_path):
    run("a", base=job, max_steps=4, save_interval=1, keep=2, stop_at_step=1)
    dies = "from utils.run import exports; before(exports, 'write', lambda *_: send(9))"
    run.command("--merge_lora", "--init_from=a/checkpoint-1", code=-9, edit=dies)
    run.command("--resume", "--logdir=a", "--stop_at_step=2")
    run.command("--merge_lora", "--init_from=a/checkpoint-1/state.pt")
    run.command("--resume", "--logdir=a")
    assert saved_steps(tmp_path / "a") == [3, 4] and (tmp_path / "a/merged-1/model.safetensors").exists()
    assert not list(tmp_path.glob("a/.*.partial"))


@pytest.mark.parametrize(("logdir", "data"), [(".", "texts/*.txt"), ("texts", "texts"), ("texts", "texts/**/*")])
def test_a_run_beside_its_data_resumes(run, tmp_path, originals, logdir, data):
    (tmp_path / "texts").mkdir()
    shutil.copy(ROOT / "data/train.txt", tmp_path / "texts/story.txt")
    run(logdir, base=SHORT, data=data, stop_at_step=1, profile=True)
    run.command("--resume", f"--logdir={logdir}")
    assert_same_run(originals / "on_one_file", tmp_path / logdir)


@pytest.mark.parametrize("data", ["texts", "texts/*/*.txt", "texts/more/**"])
def test_a_run_that_would_hide_a_part_of_its_data_is_refused(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    plant(tmp_path, "texts/a.txt", "texts/more/b.txt", "other/c.txt")
    claim._check_harms_nothing(tmp_path / "other", options(data=data))
    with pytest.raises(Refusal, match="would hide"):
        claim._check_harms_nothing(tmp_path / "texts/more", options(data=data))


def test_a_folder_whose_name_is_not_utf8(run, tmp_path, originals):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    shutil.copytree(ROOT / "data", folder / "data")
    run(folder / "b", base=SHORT, data=folder / "data", stop_at_step=1, profile=True)
    run.command("--resume", f"--logdir={folder}/b")
    assert_same_run(originals / "a", folder / "b")
    run.command(f"--config={folder}/b/config.yaml", f"--logdir={folder}/c", f"--init_from={folder}/b")
    run.command(f"--init_from={folder}/c", f"--export={folder}/export")
    run.command(f"--init_from={folder}/export", "--generate=x", "--max_new_tokens=1")
    assert not list(folder.glob("b/damaged*")) and (folder / "b/trace.json").exists()


def test_what_transformers_cannot_write_under_such_a_name_is_refused_at_once(run, job):
    name = os.fsdecode(b"caf\xe9")
    assert "not UTF-8" in run(name, base=job, relora_steps=2, code=2).err
    run(name, base=job, max_steps=1)
    assert "not UTF-8" in run.command("--merge_lora", f"--logdir={name}", code=2).err


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "I/O error"), RuntimeError("unable to mmap")])
def test_only_a_files_content_makes_it_damaged(tmp_path, monkeypatch, error):
    def fail(*_, **__):
        raise error

    shutil.copytree(ROOT / "tests/fixtures/format1/byte-lamb", tmp_path / "a")
    monkeypatch.setattr(torch, "load", fail)
    with pytest.raises(Refusal, match="looks whole") as caught:
        checkpoint.newest_good(tmp_path / "a")
    assert not isinstance(caught.value, checkpoint.Damaged)


def test_a_folder_that_a_script_names_after_setup_keeps_its_run(run, finished):
    before = contents(finished)
    script = "train.setup()\ng.args.logdir = 'a'\ntrain.main_loop(new=False)"
    run("unused", edit=from_python(script, logdir="b", seed=5, resume=True, max_steps=1))
    (aside,) = finished.glob("earlier-*")
    assert saved_steps(aside) == [1, 2, 3] and saved_steps(finished) == [1]
    assert all(contents(aside)[name] == before[name] for name in before if name.suffix in (".pt", ".jsonl"))


def test_a_script_goes_on_in_its_folder_after_an_exception(run, tmp_path, originals):
    script = """
errors = [KeyError()]
def fail():
    if errors:
        raise errors.pop()
in_step(3, fail)
with pytest.raises(KeyError):
    train.main_loop()
train.main_loop(new=False)
"""
    run("unused", edit=from_python(script, logdir="b"))
    assert records(tmp_path / "b") == records(originals / "a") and not list(tmp_path.glob("b/earlier-*"))


def test_an_export_is_no_run_and_a_copied_checkpoint_takes_no_file(run, tmp_path):
    run("a", base=SHORT, stop_at_step=2, save_state_fn="a/last.pt")
    run.command("--eval", "--logdir=a", "--load_state_fn=a/last.pt", *flags(**TINY))
    run.command("--init_from=a", "--export=export")
    planted = plant(tmp_path / "export", "metrics.jsonl")
    assert "would overwrite metrics.jsonl" in run("export", code=2, resume=True).err
    assert_whole(planted)

    plant(tmp_path / "mine", "metrics.jsonl")
    (tmp_path / "mine/train.log").write_text("2024-05-01 10:00:00 | INFO | mine\n")
    shutil.copytree(tmp_path / "a/checkpoint-2", tmp_path / "mine/checkpoint-2")
    run.command("--resume", "--logdir=mine")
    assert [path.read_text() for path in tmp_path.glob("mine/earlier-*/metrics.jsonl")] == ["my own metrics.jsonl"]
    assert (tmp_path / "mine/train.log").read_text().endswith("mine\n")
    assert "belongs to the run" in run.command("--resume", "--logdir=a", "--save_state_fn=a/train.log", code=2).err


def test_a_file_beside_an_adapter_keeps_its_checkpoint(tmp_path):
    for name, notes_at in (("checkpoint-1", 9), ("checkpoint-2", 11)):
        plant(tmp_path / name, "state.pt", "adapter/README.md")
        os.utime(tmp_path / name / "state.pt", (10, 10))
        os.utime(tmp_path / name / "adapter/README.md", (notes_at, notes_at))
        ownership.remove_checkpoint(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


def test_an_evaluation_hides_none_of_the_data_that_it_inherits(run, tmp_path):
    for name in ("texts/a.txt", "texts/more/b.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"{name} has some text. " * 50)
    run("a", base=SHORT, data="texts")
    assert "would hide" in run.command("--eval", "--init_from=a", "--logdir=texts/more", code=2).err

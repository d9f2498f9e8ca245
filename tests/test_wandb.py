"""--wandb_project, in offline mode only."""

import json
import os
import struct

import pytest
from helpers import assert_same_run, killed_in, records, summary, wait_for

import train


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_DIR", raising=False)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))


def sent(path):
    """The records of a .wandb file, which is a LevelDB log: blocks of 32 KB, in which each piece has a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, found = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if -at % 2**15 in range(1, 7):
            at += -at % 2**15
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4) and at <= len(data):  # a whole record, or the last piece of one
            found.append(Record.FromString(pieces))
            pieces = b""
    return found


def values(items):
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def launches(logdir):
    return [sent(path) for path in sorted(logdir.glob("runs/wandb/offline-run-*/*.wandb"))]


def test_a_killed_and_resumed_run_is_one_wandb_run_with_the_same_bits(run, tmp_path):
    run("plain", eval_interval=5)
    fails = "import sys; sys.executable = 'false'"
    assert "wandb has failed" in run("a", eval_interval=5, stop_at_step=2, wandb_project="p", edit=fails).out
    run.command("--resume", "--logdir=a", "--save_interval=7", **killed_in(8))
    wait_for(lambda: any(record.HasField("exit") for launch in launches(tmp_path / "a") for record in launch))
    out = run.command("--resume", "--logdir=a").out
    assert_same_run(tmp_path / "plain", tmp_path / "a")
    assert "(offline)" in out and "warning" not in out

    first, second = launches(tmp_path / "a")
    runs = [record.run for record in first + second if record.HasField("run")]
    assert len({(about.run_id, about.project, about.display_name) for about in runs}) == 1
    assert (runs[0].project, runs[0].display_name, values(runs[0].config.update)["d_model"]) == ("p", "a", 16)
    history = [values(record.history.item) for record in first + second if record.HasField("history")]
    for split in (None, "valid", "test"):
        key = f"{split or 'train'}/loss"
        logged = [(line["step"], line["loss"]) for line in records(tmp_path / "a", split)]
        assert [(row["_step"], row[key]) for row in history if key in row] == logged
    updates = [values(record.summary.update) for record in second if record.HasField("summary")]
    assert any(update.get("fingerprint") == summary(tmp_path / "a")["fingerprint"] for update in updates)


# Stand-ins for wandb. The first notes each run's id, and then fails.
FAILING = """
import types
Settings = dict
def init(id, **_):
    print(id, file=open("ids", "a"))
    return types.SimpleNamespace(dir="x", offline=True, log=lambda *_, **__: 1 / 0)
"""
HANGING = """
import os, time
deadline = time.monotonic() + 240
while not os.path.exists("released") and time.monotonic() < deadline:
    time.sleep(0.05)
"""
BROKEN = {
    FAILING: "ZeroDivisionError",
    "raise ImportError('none here')": "pip install wandb",
    "import os; os.abort()": "its process was ended",
    HANGING: "wandb has not finished",
}


def test_no_failure_of_wandb_stops_training_or_changes_a_bit(run, tmp_path, monkeypatch):
    run("plain")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'fake'}{os.pathsep}{os.environ['PYTHONPATH']}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (tmp_path / "fake").mkdir()
    for number, (source, said) in enumerate(BROKEN.items()):
        (tmp_path / "fake/wandb.py").write_text(source)
        impatient = "from utils.run import wandb_mirror; wandb_mirror._SECONDS_TO_FINISH = 0"
        assert said in run(str(number), wandb_project="p", edit=impatient if source == HANGING else "").out
        assert_same_run(tmp_path / "plain", tmp_path / str(number))
    (tmp_path / "released").touch()

    (tmp_path / "fake/wandb.py").write_text(FAILING)
    run.command("--replay=0")
    run.command("--branch_from=0", "--at_step=5", "--logdir=branch")
    of_parent, of_branch = (tmp_path / "ids").read_text().split()
    assert of_parent != of_branch


def test_axolotls_keys_take_effect_or_are_refused():
    job = ["--wandb_project=p", "--wandb_entity=team", "--wandb_watch=false"]
    assert train.parse_args([*job, "--use_wandb"]).wandb_entity == "team"
    assert train.parse_args([*job, "--use_wandb=false"]).wandb_project is None
    with pytest.raises(ValueError, match="name the project"):
        train.parse_args(["--use_wandb"])

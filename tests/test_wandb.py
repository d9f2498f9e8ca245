"""--wandb_project, in offline mode only."""

import json
import struct

import pytest
from helpers import assert_same_run, killed_in, records, summary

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
    assert "wandb has failed" in run("a", eval_interval=5, stop_at_step=2, wandb_project="p", edit=MISSING).out
    run.command("--resume", "--logdir=a", "--stop_at_step=4")
    run.command("--resume", "--logdir=a", "--save_interval=7", **killed_in(9))
    last = run.command("--resume", "--logdir=a")
    assert_same_run(tmp_path / "plain", tmp_path / "a")
    assert "(offline)" in last.out and "warning" not in last.out and last.err == ""

    first, *_, third = launches(tmp_path / "a")  # what the killed launch has sent is left to chance
    runs = [record.run for record in first + third if record.HasField("run")]
    assert len({(about.run_id, about.project, about.display_name) for about in runs}) == 1
    assert (runs[0].project, runs[0].display_name, values(runs[0].config.update)["d_model"]) == ("p", "a", 16)
    assert ("*", "step") in [(record.metric.glob_name, record.metric.step_metric) for record in third]
    history = [values(record.history.item) for record in first + third if record.HasField("history")]
    for split in (None, "valid", "test"):
        key = f"{split or 'train'}/loss"
        logged = [(line["step"], line["loss"]) for line in records(tmp_path / "a", split)]
        assert [(row["step"], row[key]) for row in history if key in row] == logged
    updates = [values(record.summary.update) for record in third if record.HasField("summary")]
    assert any(update.get("fingerprint") == summary(tmp_path / "a")["fingerprint"] for update in updates)


def test_no_secret_of_a_script_or_the_environment_is_recorded_or_sent(run, tmp_path, monkeypatch):
    secret = "madeup" + "0" * 34
    for name in ("HF_TOKEN", "WANDB_API_KEY"):
        monkeypatch.setenv(name, secret)
    script = "import sys; sys.argv = ['mine.py', '--api_key', 'madeup' + '0' * 34]"
    out = run("a", max_steps=1, wandb_project="p", edit=script).out
    assert launches(tmp_path / "a") and secret not in out
    files = [file for file in (tmp_path / "a").rglob("*") if file.is_file()]
    assert [file for file in files if secret.encode() in file.read_bytes()] == []


def test_wandb_takes_over_no_signal_and_no_stream(run):
    edit = """
import sys
from utils.run import signals
streams = sys.stdout, sys.stderr
def check():
    assert (sys.stdout, sys.stderr) == streams
    assert all(signal.getsignal(number) is signals.note for number in signals.SIGNALS)
in_step(2, check)
"""
    assert "(offline)" in run("a", max_steps=2, wandb_project="p", edit=edit).out


MISSING = "import sys; sys.modules['wandb'] = None"


def stand_in(fails_in=None):
    """A wandb that notes its settings, draws from each generator in each call, and fails in one of them."""
    return f"""
import json, sys, types

def call(name):
    def function(*_, **settings):
        random.random(), numpy.random.rand(), torch.rand(1)
        if name == "init":
            print(json.dumps(settings, default=str), file=open("settings", "a"), flush=True)
        if name == {fails_in!r}:
            raise ZeroDivisionError
        return run
    return function

calls = {{name: call(name) for name in ("define_metric", "log", "finish")}}
run = types.SimpleNamespace(dir="x", offline=True, summary={{}}, **calls)
sys.modules["wandb"] = types.ModuleType("wandb")
vars(sys.modules["wandb"]).update(Settings=dict, init=call("init"))
"""


def settings(folder):
    return [json.loads(line) for line in (folder / "settings").read_text().splitlines()]


def test_no_failure_of_wandb_stops_training_or_changes_a_bit(run, tmp_path):
    run("plain")
    assert "pip install" in run("missing", wandb_project="p", edit=MISSING).out
    for name in ("nothing", "init", "log"):
        out = run(name, wandb_project="p", edit=stand_in(fails_in=name)).out
        assert out.count("ZeroDivisionError") == (0 if name == "nothing" else 1)
        assert_same_run(tmp_path / "plain", tmp_path / name)


def test_wandb_gets_its_settings_a_branch_has_its_own_id_and_a_replay_sends_nothing(run, tmp_path):
    wanted = {"wandb_project": "p", "wandb_entity": "team", "wandb_name": "mine", "wandb_mode": "offline"}
    run("a", max_steps=3, edit=stand_in(), **wanted)
    run.command("--replay=a", edit=stand_in())
    run.command("--branch_from=a", "--at_step=2", "--logdir=branch", edit=stand_in())
    of_parent, of_branch = settings(tmp_path)
    assert {name: of_parent[name.removeprefix("wandb_")] for name in wanted} == wanted
    assert of_parent["id"] != of_branch["id"]


def test_axolotls_keys_take_effect_or_are_refused():
    job = ["--wandb_project=p", "--wandb_entity=team", "--wandb_watch=false"]
    assert train.parse_args([*job, "--use_wandb"]).wandb_entity == "team"
    assert train.parse_args([*job, "--use_wandb=false"]).wandb_project is None
    with pytest.raises(ValueError, match="name the project"):
        train.parse_args(["--use_wandb"])

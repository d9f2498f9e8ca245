"""What earlier releases wrote must open whole, and go on training."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, assert_equal, board, records, saved, summary

from utils.run.exports import load_export

FIRST = ROOT / "tests/fixtures/format1"


@pytest.mark.parametrize("kind", json.loads((FIRST / "expected.json").read_text()))
def test_a_stored_run_loads_and_goes_on(run, tmp_path, kind):
    folder, expected = FIRST, json.loads((FIRST / "expected.json").read_text())[kind]
    shutil.copytree(folder / kind, tmp_path / "a")
    config = yaml.safe_load((folder / kind / "config.yaml").read_text())
    moved = [f"--{name}={folder / Path(config[name]).name}" for name in ("data", "base_model") if name in config]
    run.command("--resume", "--logdir=a", "--stop_at_step=3", *moved)
    assert summary(tmp_path / "a")["fingerprint"] == expected["fingerprint"]
    # Another CPU or torch rounds otherwise than the one that wrote the fixture, so these two steps cannot be ==.
    out = run.command("--resume", "--logdir=a", "--allow_other_bits", *moved).out
    assert "was edited" not in out and "script" not in out  # the upgrade itself is no reason to refuse
    assert [record["loss"] for record in records(tmp_path / "a")] == pytest.approx(expected["losses"], rel=1e-3)
    if kind in ("byte-lamb", "lora-8bit"):
        run.command("--config=a/config.yaml", "--logdir=b", "--stop_at_step=1", *moved)


LAUNCHES = ROOT / "tests/fixtures/format1-launches"  # of the first release that wrote launches.jsonl
EXPECTED = json.loads((LAUNCHES / "expected.json").read_text())


@pytest.mark.parametrize("kind", EXPECTED)
def test_a_stored_run_with_launches_goes_on_and_repeats(run, tmp_path, kind):
    shutil.copytree(LAUNCHES, tmp_path, dirs_exist_ok=True)
    expected, logdir = EXPECTED[kind], tmp_path / kind
    resume = "--resume", f"--logdir={kind}", *expected["inputs"]
    if "fingerprint" in expected:
        run.command(*resume, "--stop_at_step=3")
        assert summary(logdir)["fingerprint"] == expected["fingerprint"]
    run.command(*resume, *([] if "last_fingerprint" in expected else ["--allow_other_bits"]))  # as above
    losses = [record["loss"] for record in records(logdir)]
    assert losses == pytest.approx(expected["losses"], rel=1e-3)  # as above
    assert [step for step, _ in board(logdir, "train/loss")] == [record["step"] for record in records(logdir)]
    if "last_fingerprint" in expected:  # --portable has the same bits on every machine
        assert losses == expected["losses"] and summary(logdir)["fingerprint"] == expected["last_fingerprint"]
    if kind in ("changed", "branch"):
        run.command(f"--config={kind}/config.yaml", "--logdir=again")
        assert summary(tmp_path / "again")["fingerprint"] == expected["last_fingerprint"]


@pytest.mark.parametrize("kind", ["init_from", "mix"])
def test_a_stored_run_replays(run, tmp_path, kind):
    shutil.copytree(LAUNCHES, tmp_path, dirs_exist_ok=True)
    expected = EXPECTED[kind]
    assert f"fingerprint {expected['fingerprint']}" in run.command(f"--replay={kind}", *expected["inputs"]).out


def test_a_stored_run_branches(run, tmp_path):
    shutil.copytree(LAUNCHES, tmp_path, dirs_exist_ok=True)
    run.command("--branch_from=changed", "--at_step=1", "--logdir=b", *EXPECTED["changed"]["inputs"])
    assert summary(tmp_path / "b")["fingerprint"] == EXPECTED["changed"]["last_fingerprint"]


def test_stored_runs_compare(run):
    assert "the runs part at step 2" in run.command("--compare", LAUNCHES / "changed", LAUNCHES / "branch").out


@pytest.mark.parametrize(("folder", "kind"), [(FIRST, "bpe-muon"), (LAUNCHES, "records")], ids=["first", "launches"])
def test_a_stored_export_loads(folder, kind):
    model, tokenizer = load_export(folder / "export")
    assert_equal(dict(model.state_dict()), saved(folder / kind)["model"])
    assert tokenizer.decode(tokenizer.encode_prompt("the sea")) == "the sea"

"""What earlier releases wrote must open whole, and go on training."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, assert_equal, records, saved, summary

from utils.run.checkpoint import FORMAT
from utils.run.exports import load_export

FORMATS = [ROOT / "tests/fixtures" / f"format{n}" for n in range(1, FORMAT + 1)]
RUNS = [
    pytest.param(folder, kind, expected, id=f"{folder.name}/{kind}")
    for folder in FORMATS
    for kind, expected in json.loads((folder / "expected.json").read_text()).items()
]


@pytest.mark.parametrize(("folder", "kind", "expected"), RUNS)
def test_a_stored_run_loads_and_goes_on(run, tmp_path, folder, kind, expected):
    shutil.copytree(folder / kind, tmp_path / "a")
    config = yaml.safe_load((folder / kind / "config.yaml").read_text())
    moved = [f"--{name}={folder / Path(config[name]).name}" for name in ("data", "base_model") if name in config]
    run.command("--resume", "--logdir=a", "--stop_at_step=3", *moved)
    assert summary(tmp_path / "a")["fingerprint"] == expected["fingerprint"]
    run.command("--resume", "--logdir=a", *moved)
    # Another CPU or torch rounds otherwise than the one that wrote the fixture, so these two steps cannot be ==.
    assert [record["loss"] for record in records(tmp_path / "a")] == pytest.approx(expected["losses"], rel=1e-3)
    run.command("--config=a/config.yaml", "--logdir=b", "--stop_at_step=1", *moved)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_export_loads(folder):
    model, tokenizer = load_export(folder / "export")
    assert_equal(dict(model.state_dict()), saved(folder / "bpe-muon")["model"])
    assert tokenizer.decode(tokenizer.encode_prompt("the sea")) == "the sea"

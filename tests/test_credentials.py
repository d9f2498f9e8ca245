"""No secret gets into a run's record, or into a message. All secrets here are made up."""

import subprocess

import pytest

import train
from utils.errors import Refusal
from utils.run import code, environment

SECRET = "madeup1234"


@pytest.mark.parametrize(
    "given",
    [
        [f"--hf_use_auth_token={SECRET}"],
        ["--hf-use-auth-token", SECRET],
        [f"--data=https://me:{SECRET}@example.invalid/a.txt"],
        [f"--datasets=[{{path: a/b, data_files: 'https://example.invalid/a.json?a=1&token={SECRET}'}}]"],
        [f"--model_args={{width: 8, api_key: {SECRET}}}"],
        [f"--wandb_name=hf_{SECRET * 4}"],
        [f"hf_{SECRET * 4}"],
        f"hf_use_auth_token: {SECRET}",
        f"use_wandb: false\nwandb_api_key: {SECRET}",
        f"datasets:\n- path: a/b\n  token: {SECRET}",
    ],
    ids=str,
)
def test_a_secret_in_a_flag_or_a_config_is_refused_and_not_quoted(given, tmp_path, said):
    if isinstance(given, str):
        (tmp_path / "job.yaml").write_text(given)
        given = [f"--config={tmp_path / 'job.yaml'}"]
    with pytest.raises(Refusal, match="HF_TOKEN") as refusal:
        train.parse_args(given)
    assert SECRET not in str(refusal.value) + said.text


def test_tokens_of_a_vocabulary_and_prompts_are_no_secrets():
    words = "--hf_use_auth_token", "--special_tokens={pad_token: <|endoftext|>}", "--model_args={token: 12}"
    words += (
        "--datasets=[{path: a/b, data_files: 'hf://datasets/a/b@main/c.json'}]",
        "--generate",
        "{password: hunter2}",
    )
    assert train.parse_args(list(words)).generate == "{password: hunter2}"


def test_the_diff_has_the_code_that_runs_and_no_other_file(tmp_path, monkeypatch):
    def write(text):
        for name in ("train.py", "job.yaml", "upload.py"):
            (tmp_path / name).write_text(f"{text} of {name}\n")

    write("first")
    for words in ("init", "add .", "-c user.name=a -c user.email=a@example.invalid commit -m a"):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    write("edit")
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setattr(code, "named_files", lambda: {"train.py": tmp_path / "train.py"})
    diff = environment.provenance()["git_diff"]
    assert diff.count("+edit") == 1 and "+edit of train.py" in diff

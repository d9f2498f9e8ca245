"""--inspect: a step's rows with their files, and its gradients and updates."""

import json
import random
import shlex
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import LSTM, TINY, options, records, saved, saved_steps
from tiny_base import CHATS

from utils.build import load_data
from utils.text import staging
from utils.text.places import places_of_targets

STRAY = "§¶þÿ¤©®±µ¿"


def report(folder):
    return json.loads((folder / "inspect.json").read_text())


def assert_adds_up(found, logged):
    """The rows and the parameters together give the step's own line."""
    assert {name: found[name] for name in logged} == logged
    rows = found["rows"]
    mean = sum(row["loss"] * row["targets"] for row in rows) / sum(row["targets"] for row in rows)
    assert mean == pytest.approx(logged["loss"], rel=1e-6)
    norms = torch.tensor([norms["grad_norm"] for norms in found["parameters"].values()])
    assert float(norms.norm()) == pytest.approx(logged["grad_norm"], rel=1e-5)
    assert [row["loss"] for row in rows] == sorted((row["loss"] for row in rows), reverse=True)


def test_one_command_names_the_file_behind_a_spike_and_another_goes_past_it(run, tmp_path):
    rng = random.Random(0)
    (tmp_path / "texts").mkdir()
    for i in range(20):
        words = [rng.choice(["the", "cat", "sat", "on", "a", "mat"]) for _ in range(330)]
        if i == 13:
            words.insert(200, "".join(rng.choices(STRAY, k=100)))
        (tmp_path / f"texts/{i}.txt").write_text(" ".join(words), encoding="utf-8")
    settings = {"batch_size": 2, "tgt_len": 128, "optim": "adam", "lr": 0.02, "dropout": 0, "dropatt": 0}
    run("a", data="texts", max_steps=60, skip_steps=60, **settings)
    assert saved_steps(tmp_path / "a") == [60]
    (tmp_path / "texts").rename(tmp_path / "moved")

    out = run.command("--inspect=a", "--logdir=look", "--data=moved").out
    worst, step = report(tmp_path / "look")["rows"][0], report(tmp_path / "look")["step"]
    assert worst["file"] == "moved/13.txt" and f"is from {worst['file']}" in out
    assert sum(map(worst["text"].count, STRAY)) > 20 and worst["text"][20:40] in out
    assert all(token["id"] > 127 for token in worst["worst_tokens"])

    run.command(*shlex.split(out.partition("To go on without this step: ")[2].splitlines()[0])[2:], "--logdir=b")
    first, second = records(tmp_path / "b")[:2]
    assert first == records(tmp_path / "a")[step - 1] | {"skipped": True} and second != records(tmp_path / "a")[step]
    assert records(tmp_path / "b")[-1]["skipped"]


def test_the_figures_are_the_steps_own_with_dropout_memory_and_a_change_of_options(run, tmp_path):
    run("a", save_interval=1, keep=0, stop_at_step=7, micro_batch_size=4, ema=0.9, eval_mem_len=3, same_length=True)
    run.command("--resume", "--logdir=a", "--lr=0.1")
    (tmp_path / "a/inspect.json").write_text("mine")
    assert "from a/checkpoint-6" in run.command("--inspect=a", "--at_step=8", "--logdir=a").out
    assert (tmp_path / "a/inspect.json").read_text() == "mine"
    found = json.loads((tmp_path / "a/inspect-2.json").read_text())
    assert_adds_up(found, records(tmp_path / "a")[7])
    assert sorted(row["row"] for row in found["rows"]) == list(range(6))
    for step, about in ((8, found), (7, found["before"])):
        old, new = (saved(tmp_path / "a", at)["model"] for at in (step - 1, step))
        assert {name: norms["update_norm"] for name, norms in about["parameters"].items()} == {
            name: float((new[name] - old[name]).norm()) for name in new
        }


SHORTENS = "whole = train.forward_backward; train.forward_backward = lambda all: whole([b.shortened(5) for b in all])"
PLATEAUS = {"lr": 0.5, "eval_interval": 1, "patience": 0, "increase_batch_on_plateau": 1}


@pytest.mark.parametrize(
    ("base", "workers", "edit", "step", "n_rows"),
    [(LSTM, 2, "", 3, 6), (TINY, 1, SHORTENS, 1, 6), (TINY | PLATEAUS, 1, "", 11, 12)],
    ids=["a model's file, on two workers", "an edit, at step 1", "two segments"],
)
def test_each_kind_of_step_adds_up(run, tmp_path, base, workers, edit, step, n_rows):
    run("a", base=base, workers=workers, edit=edit, stop_at_step=step + 1)
    run("look", base={"model": base.get("model")}, workers=workers, edit=edit, inspect="a", at_step=step)
    found = report(tmp_path / "look")
    assert_adds_up(found, records(tmp_path / "a")[step - 1])
    assert len({(row["batch"], row["row"]) for row in found["rows"]}) == n_rows
    assert (found["before"] is None) == (step == 1)
    text = (TINY["data"] / "train.txt").read_text()
    assert all(row["file"].endswith("train.txt") and row["text"] in text for row in found["rows"])


def test_a_chat_is_named_by_its_line(run, tmp_path, job):
    run("a", base=job, stop_at_step=4)
    run.command("--inspect=a", "--at_step=4", "--logdir=look")
    found = report(tmp_path / "look")
    assert_adds_up(found, records(tmp_path / "a")[3])
    for row in found["rows"]:
        assert row["file"] == str(job["data"]) and len(row["sources"]) > 1
        for source in row["sources"]:
            (turns,) = CHATS[int(source.rpartition("line ")[2]) - 1].values()
            assert all(list(turn.values())[1] in row["text"] for turn in turns)


def write_letters(folder, letters, suffix=".txt"):
    """Each file has one letter, so that a token tells its file."""
    folder.mkdir()
    for i, letter in enumerate(letters):
        text = f"{letter * 2} {letter}{letter}{letter}\n" * (9 + 7 * i)
        if suffix == ".npy":
            np.save(folder / letter, np.frombuffer(text.encode(), np.uint8))
        else:
            (folder / f"{letter}{suffix}").write_text(
                3 * (json.dumps({"text": text}) + "\n") if "j" in suffix else text
            )
    if suffix == ".txt":
        (folder / "c-empty.txt").touch()


@pytest.mark.parametrize(
    ("suffix", "changes"),
    [
        (".txt", {}),
        (".txt", {"tokenizer": "word", "shuffle": 2}),
        (".jsonl", {"bpe": True, "vocab_size": 280}),
        (".jsonl", {"reader_version": 1}),
        (".npy", {"vocab_size": 256}),
        (".txt", {"mix": True}),
    ],
)
def test_every_token_is_traced_to_its_file(tmp_path, monkeypatch, suffix, changes):
    monkeypatch.setattr(staging.Span.chunks, "__defaults__", (700,))
    write_letters(tmp_path / "x", "bcdef", suffix)
    changes = {"data": str(tmp_path / "x")} | changes
    if changes.get("mix"):
        write_letters(tmp_path / "y", "ghi")
        changes = {"mix": {str(tmp_path / "x"): 1, str(tmp_path / "y"): 2}}
    o = options(**changes, batch_size=3, tgt_len=4, cache_dir=str(tmp_path / "cache"))
    data = load_data(Namespace(**vars(o)))
    numbers = list(range(data.batches_per_epoch(o)))
    indices, places = places_of_targets(data, o, numbers)
    seen = set()
    for number, of_batch in zip(numbers, indices, strict=True):
        targets = data.train_batch(o, number).targets
        for token, index in zip(targets.flatten().tolist(), of_batch.flatten().tolist(), strict=True):
            text = chr(token) if suffix == ".npy" else data.tokenizer.decode([token])
            if letter := text.strip()[:1].strip("<"):
                assert places[index].file.endswith(f"/{letter}{suffix}")
                seen.add(letter)
    assert seen >= set("bcdef")

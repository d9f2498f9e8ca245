"""The inputs are what the record says: a damaged cache is rebuilt, and a token file that changes stops the run."""

import errno
import hashlib
import itertools
import json
import os
import re
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from corpora import write
from helpers import assert_same_run, options, records, saved_steps

from utils.build import load_data
from utils.errors import Failure, Refusal
from utils.text import cache, shards, survey
from utils.text.places import places_of_targets

IDS = np.random.default_rng(0).integers(1, 200, 3000).astype("<u2")
TEXT = " ".join(f"w{i}" for i in IDS[:700])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def given(tmp_path, request):
    """The options for a kind of data. Its cache is tmp_path/cache."""

    def given(kind, repeats=1):
        data, ids = tmp_path / "data", np.tile(IDS, repeats)
        changes = {"data": str(data), "cache_dir": str(tmp_path / "cache"), "batch_size": 2, "tgt_len": 96}
        if kind in ("text", "words"):
            write(data, {"a.txt": TEXT * repeats, "b.txt": TEXT.upper()})
            return options(**changes, tokenizer="word" if kind == "words" else None)
        if kind == "chats":
            job = request.getfixturevalue("job")
            return options(**changes | {name: job[name] for name in ("base_model", "data", "dataset", "chat_template")})
        if kind == "records":
            write(data, {"a.jsonl": json.dumps({"input_ids": ids.tolist()})})
        else:
            data.mkdir()
            for number in range(2):
                np.save(data / f"{number}.npy", ids)
        return options(**changes, vocab_size=300)

    return given


def batches(data, o):
    found = [data.train_batch(o, number) for number in range(data.batches_per_epoch(o))]
    found += data.eval_batches(o, "valid")
    return [(batch.inputs.tolist(), batch.targets.tolist()) for batch in found]


def all_that_is_read(o, resumed=None):
    data = load_data(Namespace(**vars(o)), run=resumed and {"options": vars(o), "data": resumed})
    indices, _ = places_of_targets(data, o, list(range(data.batches_per_epoch(o))))
    places = [of_batch.tolist() for of_batch in indices]
    return data.identity(), data.describe(), data.tokenizer.digest, batches(data, o), places


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.stat().st_size)


def overwrite(path, change):
    """In place, and with mtime set back, as `cp -p` would."""
    stat, content = path.stat(), change(path.read_bytes())
    with open(path, "r+b") as file:
        file.write(content)
        file.truncate()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # within one tick of the clock
        path.touch()
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def zeroed(content):
    quarter = len(content) // 4
    return content[:quarter] + bytes(quarter) + content[2 * quarter :]


def with_other_digits(content):
    """JSON stays valid."""
    return re.sub(rb"[1-8]", lambda digit: b"%d" % (int(digit[0]) + 1), content)


CHANGES = {
    "cut off": lambda content: content[: len(content) // 8 * 4],
    "emptied": lambda content: b"",
    "extended": lambda content: content + b"\1\0\0\0",
    "zeroed": zeroed,
    "flipped": flipped,
    "other digits": with_other_digits,
    "other JSON": lambda content: b"null",
}


@pytest.mark.parametrize("kind", ["words", "records", "chats"])
def test_any_damage_to_any_file_of_the_cache_changes_nothing(given, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(survey, "wait_for_clock_tick", lambda _: None)  # overwrite() waits for less
    o = given(kind)
    clean = all_that_is_read(o)
    for path in files_in(tmp_path / "cache"):
        damages = [*CHANGES, "missing"] if kind == "records" else ["cut off", "other digits", "missing"]
        for number, damage in enumerate(damages):
            if damage == "missing":
                path.unlink(missing_ok=True)
            elif path.exists():
                overwrite(path, CHANGES[damage])
            resumed = clean[0] if number % 2 else None
            assert all_that_is_read(o, resumed) == clean, f"{path.name}: {damage}"


def test_whole_entries_under_each_others_names_are_rebuilt(given, tmp_path):
    o = given("text")
    other = Namespace(**vars(o) | {"data": str(write(tmp_path / "other", {"a.txt": TEXT.replace("w", "v")}))})
    clean = [all_that_is_read(each) for each in (o, other)]
    for pattern in ("tokens-*", "seal-tokens-*", "files-*"):
        ring = [tmp_path / "spare", *sorted(tmp_path.glob(f"cache/{pattern}")), tmp_path / "spare"]
        for new, old in itertools.pairwise(ring):
            old.rename(new)
    assert [all_that_is_read(each) for each in (o, other)] == clean


def test_a_resume_rebuilds_a_damaged_cache_and_a_change_stops_the_run_before_it_is_trained_on(run, tmp_path):
    zero = """
import glob
def zero():
    with open(*glob.glob("cache/tokens-*/train.bin"), "r+b") as file:
        file.write(bytes(4096))
in_step(3, zero)
"""
    run("straight", cache_dir="cache", max_steps=4)
    stopped = run("broken", cache_dir="cache", max_steps=4, save_interval=1, edit=zero, code=1)
    assert re.search(r"train\.bin has changed during the run.*[Rr]esume", stopped.err)
    assert "Traceback" not in stopped.err
    assert len(records(tmp_path / "broken")) == saved_steps(tmp_path / "broken")[-1] == 2
    assert "is damaged" in run.command("--resume", "--logdir=broken", "--cache_dir=cache").out
    assert_same_run(tmp_path / "straight", tmp_path / "broken")


def token_file(tmp_path):
    patterns = "cache/tokens-*/train.bin", "cache/ids-*.bin", "data/0.npy"
    return next(path for pattern in patterns for path in tmp_path.glob(pattern))


@pytest.mark.parametrize("kind", ["text", "shards"])
def test_a_token_file_that_changes_gives_no_further_batch_until_it_is_restored(given, tmp_path, kind):
    o = given(kind)
    data = load_data(Namespace(**vars(o)))
    clean, path = batches(data, o), token_file(tmp_path)
    original = path.read_bytes()
    for damage in ("flipped", "cut off", "emptied", "extended"):
        overwrite(path, CHANGES[damage])
        with pytest.raises(Failure, match=f"{path.name} has changed during the run"):
            batches(data, o)
        path.write_bytes(original)
    assert batches(data, o) == clean


def test_an_evaluation_reads_no_changed_file(given, tmp_path):
    o = given("text")
    data = load_data(o)
    overwrite(*tmp_path.glob("cache/tokens-*/valid.bin"), flipped)
    with pytest.raises(Failure, match="valid.bin has changed"):
        next(data.eval_batches(o, "valid"))


def test_bytes_that_were_wrong_for_a_moment_are_read_again(given, tmp_path, monkeypatch):
    o = given("text")
    data = load_data(o)
    clean, path, pread = batches(data, o), token_file(tmp_path), os.pread

    def while_it_is_zeroed(*where):
        monkeypatch.setattr(os, "pread", pread)
        original = path.read_bytes()
        path.write_bytes(bytes(len(original)))
        wrong = pread(*where)
        path.write_bytes(original)
        return wrong

    monkeypatch.setattr(os, "pread", while_it_is_zeroed)
    assert batches(data, o) == clean and os.pread is pread


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are hashed."""
    names, file_digest = [], hashlib.file_digest

    def noting(file, kind):
        names.append(file.name)
        return file_digest(file, kind)

    monkeypatch.setattr(hashlib, "file_digest", noting)
    return names


@pytest.mark.parametrize("kind", ["text", "shards"])
def test_harmless_events_stop_no_run_and_each_costs_one_hash(given, tmp_path, hashed, kind):
    o = given(kind)
    clean, data, path = batches(load_data(o), o), load_data(o), token_file(tmp_path)
    events = [
        path.touch,
        lambda: path.chmod(0o600),
        lambda: os.link(path, tmp_path / "link"),
        lambda: path.write_bytes(path.read_bytes()),
        lambda: os.replace(shutil.copy(path, tmp_path / "copy"), path),
    ]
    for event in events:
        hashed.clear()
        event()
        assert batches(data, o) == clean and len(hashed) == 1


@pytest.mark.parametrize("kind", ["text", "records"])
def test_a_run_outlives_its_cache(given, tmp_path, kind):
    o = given(kind)
    data = load_data(o)
    shutil.rmtree(tmp_path / "cache")
    assert batches(data, o) == batches(load_data(o), o)


def test_a_shard_that_is_opened_again_is_checked_again(given, tmp_path, hashed):
    o = given("shards")
    data = load_data(o)
    clean, path = batches(data, o), token_file(tmp_path)
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    for _ in range(2):
        shards._opened.cache_clear()  # as when there are too many to keep open
        assert batches(data, o) == clean and len(hashed) == 1
    for event, message in ((lambda: np.save(path, IDS[::-1]), "has changed"), (path.unlink, "cannot be read")):
        event()
        shards._opened.cache_clear()
        with pytest.raises(Failure, match=message):
            batches(data, o)


def bytes_read_by(action):
    def so_far():
        return int(Path("/proc/self/io").read_text().split()[1])

    before = so_far()
    action()
    return so_far() - before


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="only Linux counts the bytes that a process reads")
@pytest.mark.parametrize("kind", ["words", "records", "shards"])
def test_a_warm_start_reads_no_tokens_and_a_copied_cache_is_read_once(given, tmp_path, said, kind):
    def start():
        load_data(o).train_batch(o, 0)

    o = given(kind, repeats=100)
    start()
    size = token_file(tmp_path).stat().st_size
    assert bytes_read_by(start) < size / 4
    o.cache_dir = shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    said.clear()
    start()
    assert bytes_read_by(start) < size / 4 and "tokenized" not in said.text and "damaged" not in said.text


def test_a_read_only_cache_is_used_if_it_is_whole(given, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    o = given("words")
    clean = all_that_is_read(o)
    o.cache_dir = shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    monkeypatch.setattr(survey, "write_text", refuse)  # root may write whatever a folder's mode is
    monkeypatch.setattr(cache.lock, "held", refuse)
    assert all_that_is_read(o) == clean
    overwrite(*tmp_path.glob("copy/tokens-*/train.bin"), flipped)
    with pytest.raises(Refusal, match="Read-only.*--cache_dir"):
        load_data(o)


def test_a_file_is_hashed_only_once_a_later_write_would_change_its_stamp(tmp_path, monkeypatch):
    path = write(tmp_path, {"a": "a"}) / "a"
    monkeypatch.setattr(survey, "sha256_of", lambda _: survey.time.time_ns())
    hashed_at = survey.hashed([path], tmp_path)[path].sha256
    assert hashed_at - path.stat().st_ctime_ns > 10**7  # a tick of the slowest kernel clock


def test_records_that_change_while_they_are_copied_leave_no_entry(given, tmp_path, monkeypatch):
    def edited_first(path, encoding, read_records=shards.read_records):
        overwrite(path, lambda content: content.replace(b"[", b"[1, "))
        return read_records(path, encoding)

    monkeypatch.setattr(shards, "read_records", edited_first)
    with pytest.raises(Refusal, match="changed while it was being read"):
        load_data(given("records"))
    assert not list(tmp_path.glob("cache/ids-*"))

"""Which files are read: nothing is skipped unnamed, and nothing that is held out is trained on."""

import gzip
import json
import re
import shutil
from argparse import Namespace

import pytest
from corpora import load, no_waiting, texts, whole, write  # noqa: F401
from helpers import OLD_LAMB, OLD_XL, ROOT, TINY, assert_same_run, options, saved, summary
from tiny_base import CHATS

import train
from utils.build import load_data
from utils.config.options import recorded
from utils.run import checkpoint
from utils.text.corpus import corpus_of, files_to_read
from utils.text.resuming import check_same_data


def content(name, text):
    if name.endswith(".gz"):
        return gzip.compress(content(name.removesuffix(".gz"), text).encode())
    if name.endswith((".jsonl", ".json")):
        return json.dumps({"text": text})
    return f"text\n{text}\n" if name.endswith(".csv") else text


def folder(root, **files):
    """The files' names, by their text."""
    return write(root, {name: content(name, text) for text, name in files.items()})


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "validation.csv", "test.csv"),
        ("train_sft.jsonl", "val_sft.jsonl", "test_sft.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("en/c4-train.00000-of-00001.json.gz", "en/c4-validation.00000-of-00001.json.gz", "x/c4-test.json.gz"),
        ("corpus/train/a.txt", "corpus/dev/a.txt", "corpus/test/a.txt"),
        ("train/00.jsonl", "eval.jsonl", "more/test.jsonl"),
        ("story.txt", "story_valid.txt", "story-test.txt"),
        ("a.txt", "deep/down/valid.txt", "test/b.txt"),
        ("train.en", "valid.en", "test.en"),
        ("train_10M/a.train", "dev/a.dev", "test/a.test"),
        ("trainData.jsonl", "valData.jsonl", "testset.jsonl"),
        ("x/train/unit_test.jsonl", "x/validation_matched/0.jsonl", "x/test/night_train.jsonl"),
        ("train.jsonl", "eval.jsonl", "test_matched.jsonl"),
        ("train/a.txt", "eval/a.txt", "test/a.txt"),
        ("day1.jsonl", "my_heldout.jsonl", "test_set.jsonl"),
        ("plays.txt", "my_validation.txt", "blood_test.txt"),
        ("night_train.md", "x/dev.md", "my_test_set.jsonl"),
        ("train.jsonl", "my_validation.txt", "testing/a.txt"),
        ("train.en", "held-out.en", "newstest2014.en"),
    ],
    ids=str,
)
def test_held_out_files_are_found_wherever_they_lie(tmp_path, names):
    folder(tmp_path, **dict(zip("abc", names, strict=True)))
    assert texts(tmp_path) == {"train": "a", "valid": "b", "test": "c"}


def test_beside_splits_other_files_are_skipped_by_name(tmp_path, said):
    others = {"no": "x/raw/all.csv", "nor": "x/notes.md", "neither": "x/train.log"}
    folder(tmp_path, a="x/train.csv", b="x/train_more.csv", c="x/val.csv", d="y/more.csv", **others)
    assert texts(tmp_path) == {"train": "a\nb\nd", "valid": "c"}
    assert all(name in said.text for name in ("held out by name: x/val.csv (valid)", *others.values()))


def test_a_train_without_a_held_out_file_hides_nothing(tmp_path):
    assert whole(folder(tmp_path, a="a.md", b="books/b.jsonl", c="training/intro.txt")) == "a\nb\nc"


def test_scripts_beside_the_data_do_not_hide_its_validation_file(tmp_path):
    folder(tmp_path, a="a.sh", b="b.py", c="c.yaml", d="corpus.txt", e="valid.txt")
    assert texts(tmp_path)["valid"] == "e"


def test_code_beside_a_trees_train_and_test_folders_is_read(tmp_path):
    folder(tmp_path, a="a.py", b="pkg/deep/b.py", c="train/c.py", d="test/d.py")
    assert list(load(tmp_path).identity()["files"]) == [
        *(f"train: {name}" for name in ("a.py", "pkg/deep/b.py", "train/c.py")),
        "test: test/d.py",
    ]


def test_an_export_scores_what_its_run_held_out(run, tmp_path):
    write(tmp_path, {"secret.txt": "some more text\n" * 99})
    run("a", data="secret.txt", max_steps=1)
    run.command("--init_from=a", "--export=out")
    assert "secret" not in (tmp_path / "out/options.json").read_text()
    run.command("--init_from=out", "--eval", "--data=secret.txt", "--logdir=b")
    assert summary(tmp_path / "b")["valid_targets"] == summary(tmp_path / "a")["valid_targets"] < 100


def test_each_set_of_splits_is_read(tmp_path):
    folder(tmp_path, a="de_train.txt", b="de_val.txt", c="en_train.txt", d="en_val.txt")
    assert texts(tmp_path) == {"train": "a\nc", "valid": "b\nd"}


@pytest.mark.parametrize("names", [("train.txt", "all.txt"), ("train/a.txt", "more/b.txt"), ("x/train.csv", "x/b.csv")])
def test_an_unnamed_file_like_the_training_files_is_refused_unless_it_is_the_validation_data(tmp_path, names):
    folder(tmp_path, a=names[0], b=names[1])
    with pytest.raises(ValueError, match=f"may hold the same text: {names[1]}"):
        load(tmp_path)
    assert texts(tmp_path, valid_data=str(tmp_path / names[1])) == {"train": "a", "valid": "b"}


def test_valid_data_replaces_a_split_which_is_still_not_trained_on(tmp_path):
    folder(tmp_path, a="data/x/train.csv", b="data/x/val.csv", c="own.txt")
    assert texts(tmp_path / "data", valid_data=str(tmp_path / "own.txt")) == {"train": "a", "valid": "c"}


def test_valid_data_has_its_own_numbering_and_no_copy_of_what_it_replaces_is_trained_on(tmp_path):
    files = {"d/train/0-of-2.txt": "a", "d/train/1-of-2.txt": "held", "d/valid/0.txt": "held", "v/0-of-1.txt": "b"}
    assert texts(write(tmp_path, files) / "d", valid_data=str(tmp_path / "v")) == {"train": "a", "valid": "b"}


def test_held_out_files_alone_are_no_corpus_and_a_card_alone_is_no_validation_data(tmp_path):
    folder(tmp_path, a="set/data/test-00000.jsonl", b="set/data/validation-00000.jsonl", c="other/README.md")
    with pytest.raises(ValueError, match="no training text"):
        load(tmp_path / "set")
    assert whole(tmp_path / "set/data/test-00000.jsonl") == "a"
    with pytest.raises(ValueError, match="has no file of data"):
        load(tmp_path / "set/data/test-00000.jsonl", valid_data=str(tmp_path / "other"))


POINTER = "version https://git-lfs.github.com/spec/v1\nsize 5000\n"


def test_token_files_that_are_all_held_out_are_refused(tmp_path):
    with pytest.raises(ValueError, match="held-out splits, but no training text"):
        load(write(tmp_path, {"val.bin": bytes(200)}), vocab_size=9)


def test_chats_that_are_all_held_out_are_scored_but_not_trained_on(job, tmp_path):
    write(tmp_path, {"held/data/validation-00000.jsonl": lines(0, 2), "own.jsonl": lines(2, 5)})
    held = job | {"data": tmp_path / "held", "val_set_size": 0}
    assert len(load_data(options(**held), to_score=True).splits["valid"]) == 2
    splits = load_data(options(**held | {"data": tmp_path / "own.jsonl", "valid_data": held["data"]})).splits
    assert (len(splits["train"]), len(splits["valid"])) == (3, 2)
    with pytest.raises(ValueError, match="held-out splits, but no training text"):
        load_data(options(**held))


@pytest.mark.parametrize("name", ["part-{}-of-4/a.jsonl", "part-0000{}-of-00004.jsonl"])
def test_missing_shards_are_refused_and_a_glob_takes_some(tmp_path, name):
    folder(tmp_path, a=name.format(1), b=name.format(2))
    with pytest.raises(ValueError, match="only 2 of the 4"):
        load(tmp_path)
    assert whole(tmp_path / "part-*") == "a\nb"


def test_a_resume_without_a_checkpoint_is_refused_only_if_its_tokens_differ(tmp_path):
    write(tmp_path, {"d.txt": "some text " * 9, "v/0.txt": "more text"})
    o = options(data=tmp_path / "d.txt", valid_data=tmp_path / "v")
    run = {"options": recorded(o), "data": {"splits": load_data(o).identity()["splits"]}}
    write(tmp_path, {"v/1.txt": POINTER})
    check_same_data(run["data"], load_data(o, run=run).identity())
    write(tmp_path, {"d.txt": "other text " * 9})
    with pytest.raises(ValueError, match="not those of the first launch"):
        check_same_data(run["data"], load_data(o, run=run).identity())


@pytest.mark.parametrize("name", ["zeros.txt", "my_validation.txt", "0-of-2.txt"])
def test_a_run_on_files_that_the_rule_would_not_choose_resumes_and_is_evaluated(tmp_path, name):
    write(tmp_path, {"a.txt": "some text " * 9, name: "more " * 2000 + "\0" * (name == "zeros.txt")})
    o = options(data=tmp_path)
    listed = {f"train: {file}": "" for file in ("a.txt", name)}
    trained = corpus_of(files_to_read(o, listed), o, None, to_score=False).identity()
    for command in (o, Namespace(**vars(o) | {"eval": True})):
        assert load_data(command, run={"options": recorded(o), "data": trained}).identity() == trained


def test_eval_of_a_moved_corpus_scores_what_was_held_out_and_of_a_part_all_of_that(tmp_path):
    files = {"a.txt": "some text " * 9, "b.txt": "more text " * 9}
    o = options(data=write(tmp_path / "here", files))
    run = {"options": recorded(o), "data": load_data(o).identity()}
    moved = load_data(options(data=write(tmp_path / "there", files), eval=True), to_score=True, run=run)
    assert moved.identity() == run["data"]
    part = load_data(options(data=tmp_path / "there/a.txt", eval=True), to_score=True, run=run)
    assert bytes(part.splits["valid"].tokens[:]).decode() == files["a.txt"]


def begun(**changes):
    """A function that loads the data as a resume of a run with these options would, and says if it is the same."""
    o = options(**changes)
    first = load_data(o)
    run = {"options": recorded(o), "data": first.identity()}

    def resumes(**moved):
        found = load_data(options(**changes | moved), first.tokenizer, run=run).identity()
        check_same_data(run["data"], found)
        return found == run["data"]

    resumes.run = run
    return resumes


TEXTS = {"d/b/2.txt": "two " * 30, "d/b/10.txt": "ten " * 30, "v/0.txt": "held out"}
IDS = {f"d/b/{name}.bin": bytes([i, 0]) * 50 for i, name in enumerate(("train_2", "train_10", "val_0"), 1)}
STRAYS = {"d/b/1.txt": "new", "d/a/2.txt": "new", "d/b/test.txt": "new", "v/1.txt": "new"}


@pytest.mark.parametrize(
    ("files", "strays", "changes"),
    [
        (TEXTS, STRAYS, {"data": "d"}),
        (TEXTS, STRAYS, {"data": "d", "valid_data": "v"}),
        (TEXTS, STRAYS, {"data": "d/*/*.txt", "valid_data": "v/*"}),
        (TEXTS, STRAYS, {"data": "d", "valid_data": "v", "reader_version": 1}),
        (TEXTS, STRAYS, {"mix": "{d: 1, v: 1}", "tokenizer": "word"}),
        (IDS, {"d/b/train_1.bin": bytes(8)}, {"data": "d/b", "vocab_size": 9}),
    ],
    ids=["folder", "valid_data", "globs", "reader 1", "mix", "shards"],
)
def test_a_resume_reads_the_files_that_its_checkpoint_lists(tmp_path, monkeypatch, files, strays, changes):
    monkeypatch.chdir(write(tmp_path / "here", files))
    resumes = begun(**changes)
    write(tmp_path / "here", strays)
    assert begun(**changes).run["data"]["splits"] != resumes.run["data"]["splits"]  # a new run reads them
    assert resumes()
    monkeypatch.chdir((tmp_path / "here").rename(tmp_path / "moved"))
    assert resumes()

    first = tmp_path / "moved" / next(iter(files))
    content = first.read_bytes()
    renamed = first.rename(first.with_stem("renamed"))
    assert resumes()
    renamed.unlink()
    with pytest.raises(ValueError, match=f"{first.name} was removed"):
        resumes()
    first.write_bytes(content * 2)
    for stray in strays:
        (tmp_path / "moved" / stray).unlink()
    with pytest.raises(ValueError, match=f"{first.name} was edited"):
        resumes()


@pytest.mark.parametrize("kind", ["mix", "token_files"])
def test_a_stored_run_resumes_beside_new_files(run, tmp_path, kind):
    shutil.copytree(ROOT / "tests/fixtures/format1-launches", tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "expected.json").read_text())[kind]
    write(tmp_path, {"tables/0.txt": "new text " * 9, "shards/train_2.bin": bytes(20)})
    done = run.command("--resume", f"--logdir={kind}", "--stop_at_step=3", *expected["inputs"])
    assert "that the checkpoint lists" in done.out
    assert summary(tmp_path / kind)["fingerprint"] == expected["fingerprint"]


def test_a_resume_refuses_options_that_leave_out_its_files_or_add_validation_data(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, TEXTS))
    resumes = begun(data="d/b")
    for data in ("d/b/2*", "d/b/2.txt"):
        with pytest.raises(ValueError, match=r"\(train: 10.txt was removed\)"):
            resumes(data=data)
    with pytest.raises(ValueError, match=r"\(valid: 0.txt was added\)"):
        resumes(valid_data="v")


def test_held_out_files_of_one_name_are_all_listed_and_an_older_list_that_lacks_some_resumes(tmp_path):
    folder(tmp_path, a="de/train.jsonl", b="de/eval.jsonl", c="en/train.jsonl", d="en/eval.jsonl")
    resumes = begun(data=f"{tmp_path}/*/*.jsonl")
    listed = resumes.run["data"]["files"]
    assert resumes() and "valid: de/eval.jsonl" in listed
    del listed["valid: de/eval.jsonl"]
    listed["valid: eval.jsonl"] = listed.pop("valid: en/eval.jsonl")
    resumed = load_data(options(data=f"{tmp_path}/*/*.jsonl"), run=resumes.run)
    assert bytes(resumed.splits["valid"].tokens[:]) == b"b\nd"


def test_a_new_file_does_not_change_which_field_a_mixs_source_is_read_by(tmp_path, monkeypatch):
    monkeypatch.chdir(write(folder(tmp_path, **{"text " * 9: "a/0.jsonl"}), {"b/0.jsonl": '{"body": "more text"}'}))
    resumes = begun(mix="{a: 1, b: 1}", text_field="body")
    write(tmp_path, {"a/1.jsonl": '{"body": "new"}'})
    assert resumes()


def test_a_source_tree_is_all_text_and_holds_out_only_beside_a_train(tmp_path):
    folder(tmp_path, a="a.py", b="eval/b.py", c="README.md", d="requirements-dev.txt", e="test/c.py", f="test_a.py")
    write(tmp_path, {"train.py": "g", "tests/broken.jsonl": "{", "x/y.c": "h", "x/z.c": "i", "z.json": '{"j": 1}'})
    assert whole(tmp_path) == 'a\nb\nc\nd\ne\nf\ng\nh\ni\n{"j": 1}'
    write(tmp_path, {"data/train.txt": "x", "data/valid.txt": "y"})
    assert texts(tmp_path)["valid"] == "y"
    code = folder(tmp_path / ".code", a="train/a.py", b="train/test/b.py", c="val/c.py")
    assert texts(code) == {"train": "a\nb", "valid": "c"}


def test_a_copy_of_a_held_out_file_is_not_trained_on(tmp_path, said):
    write(tmp_path, {"data/a.txt": "one", "data/b.txt": "two", "copy.txt": "two"})
    assert texts(tmp_path / "data", valid_data=str(tmp_path / "copy.txt")) == {"train": "one", "valid": "two"}
    assert "copies of held-out files" in said.text and "b.txt" in said.text
    with pytest.raises(ValueError, match="all held out too"):
        load(write(tmp_path / "overfit", {"train.txt": "same", "valid.txt": "same"}))


def test_a_file_beside_its_compressed_copy_is_read_once(tmp_path):
    assert whole(write(tmp_path, {"a.txt": "once", "a.txt.gz": gzip.compress(b"once")})) == "once"
    write(tmp_path, {"b.txt": "other"})
    for held in ("a.txt", "a.txt.gz"):
        assert texts(tmp_path, valid_data=str(tmp_path / held)) == {"train": "other", "valid": "once"}


def test_a_data_sets_card_and_script_are_metadata_and_among_books_a_readme_is_text(tmp_path, said):
    card = {"README.md": "---\nlicense: mit\n---\n" * 9, "LICENSE": "no", "config.json": '{"a": 1}', "load.py": "x"}
    write(tmp_path, {"blobs/1f": content("a.jsonl", "rows")})
    (write(tmp_path / "set", card) / "train-00000-of-00001.jsonl").symlink_to("../blobs/1f")
    assert whole(tmp_path / "set") == "rows" and all(name in said.text for name in card)
    assert whole(write(folder(tmp_path / "unsplit", rows="a.jsonl"), card)) == "rows"
    assert whole(write(tmp_path / "books", {"README.md": "read me", "a.txt": "book"})) == "book\nread me"
    with pytest.raises(ValueError, match="nothing to read but README.md"):
        load(write(tmp_path / "card", {"README.md": "a card"}))


def test_what_is_unlike_the_data_is_skipped_by_name_whatever_its_size(tmp_path, said):
    others = {
        "cover.png": b"\x89PNG\0" * 999,
        "a.pdf": "%PDF-",
        "b.txt": "",
        "desktop.ini": "[x]",
        "metadata.csv": "id",
    }
    assert whole(write(tmp_path, {"a.txt": "book"} | others)) == "book"
    assert all(name in said.text for name in others)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.txt", POINTER, "git lfs pull"),
        ("eval.jsonl", POINTER, "git lfs pull"),
        ("b.txt.part", "the first part", "unfinished"),
        ("b.txt", None, "broken link"),
        ("b.md", "UTF-16 without a BOM".encode("utf-16-le"), "NUL"),
        ("b.rst", "text " * 2000 + "\0" * 9, "NUL.*--dataset=plain"),
        ("b.txt", '{"body": "one"}\n{"body": "two"}\n', "holds JSON.*--dataset=plain"),
        ("b.csv", "id,body\n1,other field\n", "no column 'text'"),
        ("b.jsonl", '{"messages": []}\n', "--dataset=chat"),
        ("b.bin", bytes(8), "both text .* and token ids"),
        ("valid.txt", "", "nothing to read for the valid split"),
        ("a.md.gz", gzip.compress(b"an earlier text", mtime=0), "differ"),
        ("a.csv", "text\nrow\n", "differ"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_file_like_the_data_is_not_skipped_however_small_also_with_a_warm_cache(tmp_path, name, content, message):
    write(tmp_path, {"a.md": "some text " * 9999, "a.txt": "more"})
    if content is None:
        (tmp_path / name).symlink_to("nowhere")
    else:
        write(tmp_path, {name: content})
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


def test_an_editors_temporary_file_is_skipped(tmp_path):
    write(tmp_path, {"a.txt": "some text " * 99, "~WRL0001.tmp": "a part"})
    assert len(load(tmp_path).files) == 1


def chats(first, last):
    return [json.dumps(chat) for chat in CHATS[first:last]]


def lines(first, last):
    return "\n".join(chats(first, last))


CHAT_FILES = {
    "two.json": f"[{','.join(chats(0, 2))}]\n[{','.join(chats(2, 5))}]",
    "sft/train_sft.jsonl": lines(0, 3),
    "sft/test_sft.jsonl": lines(3, 5),
    "sft/README.md": "a card",
    "days/monday.jsonl": lines(0, 4),
    "days/held.jsonl": lines(4, 6),
}


@pytest.mark.parametrize(
    ("data", "valid_data", "now", "at_first"),
    [
        ("two.json", None, {"train": 5}, {"train": 2}),
        ("sft", None, {"train": 3, "test": 2}, {"train": 5}),
        ("days", "days/held.jsonl", {"train": 4, "valid": 2}, {"train": 6, "valid": 2}),
    ],
)
def test_chats_are_found_and_read_as_text_is(job, tmp_path, data, valid_data, now, at_first):
    write(tmp_path, CHAT_FILES)
    job = job | {"data": tmp_path / data, "valid_data": valid_data and tmp_path / valid_data, "val_set_size": 0}
    for version, expected in ((2, now), (1, at_first)):
        splits = load_data(options(**job, reader_version=version)).splits
        assert {name: len(samples) for name, samples in splits.items()} == expected


# Version 2 reads each of these in another way. The values are what the first release gave.
READ_DIFFERENTLY = {
    "a.csv": "text\nrow\n",
    "b.json": '[{"text": "first"}][{"text": "second"}]',
    "c.json": '["string"]',
    "d.jsonl.zst": b"\x28\xb5\x2f\xfd\0\0",
    "e.ipynb": '{"cells": []}',
    "f.txt": "version https://git-lfs.github.com/spec/v1\n",
    "g.bin": bytes(5000),
    "h/test.txt": "held out " * 40,
}
AT_FIRST = f'text\nrow\n\nfirst\n["string"]\n{{"cells": []}}\n{READ_DIFFERENTLY["f.txt"]}\n{"held out " * 40}'


def test_a_run_from_before_reader_versions_resumes_with_its_reader(run, tmp_path, monkeypatch):
    write(tmp_path / "data", READ_DIFFERENTLY)
    assert whole(tmp_path / "data", reader_version=1) == AT_FIRST
    old = (
        TINY
        | OLD_XL
        | OLD_LAMB
        | {"data": "data", "eval_rows": 0, "batch_size": 2, "max_steps": 4, "max_new_tokens": 0}
    )
    run("straight", base=old, reader_version=1)
    run("old", base=old, reader_version=1, stop_at_step=2)
    state = saved(tmp_path / "old")
    for name in ("reader_version", "mix", "shuffle", "token_dtype"):
        del state["options"][name], state["resolved"][name]
    del state["checksum"]
    checkpoint.write(state | {"format": 1}, tmp_path / "old/checkpoint-2/state.pt")
    (tmp_path / "old/launches.jsonl").unlink()

    assert "cannot change (1 → 2)" in run.command("--resume", "--logdir=old", "--reader_version=2", code=2).err
    run.command("--resume", "--logdir=old")
    assert_same_run(tmp_path / "straight", tmp_path / "old")
    assert "zst cannot be read" in run("new", base=old, init_from="old", code=2).err  # by the present reader

    config = tmp_path / "old/config.yaml"
    assert "reader_version: 1" in config.read_text()
    config.write_text(re.sub("reader_version: 1\n|# Format .*\n", "", config.read_text()))
    (tmp_path / "copy.yaml").write_text(config.read_text())
    repeated = run.command("--config=copy.yaml", "--data=data", "--logdir=copy")
    assert "comes from a run with --reader_version=1" in repeated.out + repeated.err
    assert_same_run(tmp_path / "straight", tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "other", READ_DIFFERENTLY)
    assert train.parse_args([f"--config={config}"]).reader_version == 1
    assert train.parse_args(["--config=copy.yaml", "--data=other"]).reader_version is None  # the present one


def test_a_resume_chooses_again_if_its_list_does_not_give_its_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path, {"a/1.txt": "one " * 30, "a/2.txt": "two " * 30, "a, b/1.txt": "three " * 30}))
    assert begun(mix='{a: 1, "a, b": 2}')()
    resumes = begun(data="a")
    (tmp_path / "a/1.txt.gz").write_bytes(gzip.compress(b"one " * 30))
    (tmp_path / "a/1.txt").unlink()
    assert resumes() is False  # it is not refused, though a file has another name and hash

"""Finding and reading the files that people have."""

import bz2
import gzip
import json
import lzma
import os

import pytest
from corpora import load, no_waiting, texts, whole, write  # noqa: F401
from helpers import options

from utils.build import load_data
from utils.text import decoding, readers

TEXT = "Première ligne, 日本語 😀\n\n\tindented  twice\nlast line\n" * 8


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.txt", TEXT.encode("utf-8-sig")),
        ("crlf.txt", TEXT.replace("\n", "\r\n").encode()),
        ("utf16.txt", TEXT.replace("\n", "\r\n").encode("utf-16")),
        ("utf16be.txt", ("\ufeff" + TEXT).encode("utf-16-be")),
        ("a.txt.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("a.BZ2", bz2.compress(TEXT.encode("utf-16"))),
        ("a.xz", lzma.compress(TEXT.encode())),
        ("a.jsonl", json.dumps({"text": TEXT.replace("\n", "\r\n")}).encode("utf-8-sig")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_form_gives_the_clean_text(tmp_path, name, content):
    assert whole(write(tmp_path, {name: content})) == TEXT


def test_characters_and_crlf_may_straddle_blocks(tmp_path):
    text = "a" * (decoding.BLOCK - 1) + "\r\n" + "b" * (decoding.BLOCK - 2) + "é"
    assert whole(write(tmp_path, {"a": text}) / "a") == text.replace("\r", "")


def test_other_encodings_are_refused_with_file_and_offset(tmp_path):
    write(
        tmp_path,
        {"late/a.txt": b"x" * 1_500_000 + "café noir".encode("cp1252"), "bare/b.txt": "one\ntwo".encode("utf-16-le")},
    )
    with pytest.raises(ValueError, match=r"a\.txt .* offset 1500003.*--encoding"):
        load(tmp_path / "late")
    assert whole(tmp_path / "late", encoding="cp1252").endswith("café noir")
    with pytest.raises(ValueError, match="--encoding=utf-16-le"):
        load(tmp_path / "bare")
    assert whole(tmp_path / "bare", encoding="utf-16-le") == "one\ntwo"


def test_encoding_is_pythons_codec_of_that_name_and_a_bom_overrides_it(tmp_path):
    write(tmp_path, {"a.txt": b"\x80\xe9", "b.txt": "é".encode("utf-16"), "c.txt": "é".encode("utf-8-sig")})
    assert whole(tmp_path, encoding="latin-1") == "\x80é\né\né"
    assert whole(tmp_path, encoding="cp437") == "ÇΘ\né\né"


def test_a_tree_is_read_in_natural_order_with_separators_between_documents(tmp_path, said):
    files = {"a10.py": "ten", "a2.py": "two", "B/c.md": "deep", "empty.txt": "", "train.py": "x", "test/t.py": "y"}
    unwanted = {".git/HEAD": "no", "x.png": b"\x89PNG\0\0", "out/run/.samebits": "", "out/run/train.log": "no"}
    write(tmp_path, files | unwanted)
    (tmp_path / "B" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert whole(tmp_path) == "two\nten\ndeep\ny\nx"
    assert all(name in said.text for name in (".git", "out/run", "pipe", "x.png"))


def test_globs_and_paths_that_look_like_globs(tmp_path):
    write(tmp_path, {"a1.txt": "one", "a[1].txt": "literal", "sub/a2.txt": "two", "b.md": "no"})
    assert whole(tmp_path / "a[1].txt") == "literal"
    assert whole(tmp_path / "**" / "a?.txt") == "one\ntwo"


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("TRAIN.TXT", "Val.txt", "Test.txt"),
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens"),
        ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
        ("train/a.txt", "dev/a.txt", "test/a.txt"),
        ("stories-train.txt", "stories-validation.txt", "stories-test.txt"),
        ("train-00000-of-00001.txt", "validation-00000-of-00001.txt", "test-00000-of-00001.txt"),
    ],
    ids=str,
)
def test_splits_are_found_by_name_and_nothing_else_is_read(tmp_path, names):
    write(tmp_path, dict(zip(names, "abc", strict=True)) | {"README": "no"})
    assert texts(tmp_path) == {"train": "a", "valid": "b", "test": "c"}


@pytest.mark.parametrize(
    ("read", "other", "dataset"), [("ptb.{}.txt", "ptb.char.{}.txt", None), ("{}.txt.raw", "{}.txt", "enwik8")]
)
def test_a_benchmark_that_comes_in_two_forms_is_read_in_one(tmp_path, read, other, dataset):
    splits = {"train": "a", "valid": "b", "test": "c"}
    write(
        tmp_path,
        {read.format(split): splits[split] for split in splits} | dict.fromkeys(map(other.format, splits), "no"),
    )
    assert texts(tmp_path, dataset=dataset) == splits


def test_a_story_about_a_train_is_no_split(tmp_path):
    assert whole(write(tmp_path, {"a.txt": "one", "night_train.txt": "two"})) == "one\ntwo"


def test_the_held_out_part_is_announced_and_not_in_the_vocabulary(tmp_path, said):
    lines = [f"word{i}\n" for i in range(1000)]
    found = texts(write(tmp_path, {"a": "".join(lines)}))
    assert found["train"] + found["valid"] == "".join(lines) and found["train"].endswith("\n")
    assert len(found["valid"]) == pytest.approx(0.05 * len("".join(lines)), rel=0.1) and "held out" in said.text
    corpus = load(tmp_path, tokenizer="word")
    assert "word999" not in corpus.tokenizer.words and "50.00% <unk>" in corpus.describe()[-1]


@pytest.mark.parametrize("dataset", [None, "wiki"])
def test_wikiextractor_output(tmp_path, dataset):
    page = '<doc id="1" url="u" title="a &gt; b">\n{}\n</doc>\n'.format
    files = {"AA/wiki_00": page("one") + page("two <b>"), "AA/wiki_01.txt": page("three")}
    write(tmp_path, files | {"AB/wiki_00.bz2": bz2.compress(b'{"id": "4", "text": "four"}\n')})
    assert whole(tmp_path, dataset=dataset) == "one\n\ntwo <b>\n\nthree\n\nfour"


def test_the_git_layout(tmp_path):
    assert whole(write(tmp_path, {"git_10.txt": "b", "git_9.txt": "a", "x.txt": "no"}), dataset="git") == "a\nb"


@pytest.mark.parametrize("dataset", ["wt103", "ptb"])
def test_word_benchmarks_end_each_line_with_eos(tmp_path, dataset):
    corpus = load(write(tmp_path, {"train.txt": " b a <unk> \n \n a a", "valid.txt": "a new\n"}), dataset=dataset)
    words = {name: [corpus.tokenizer.words[i] for i in split.tokens[:]] for name, split in corpus.splits.items()}
    assert words == {
        "train": ["b", "a", "<unk>", "<eos>", "<eos>", "a", "a", "<eos>"],
        "valid": ["a", "<unk>", "<eos>"],
    }
    assert corpus.tokenizer.words == ["<eos>", "a", "<unk>", "b"]


def test_lm1b_shards_are_joined_without_a_separator(tmp_path):
    train, held = (
        "training-monolingual.tokenized.shuffled/news.en-0000",
        "heldout-monolingual.tokenized.shuffled/news.en.heldout-0000",
    )
    files = {
        f"{train}1-of-00100": "a\n",
        f"{train}2-of-00100": "b\n",
        f"{held}0-of-00050": "b b\n",
        f"{held}1-of-00050": "a a\n",
    }
    corpus = load(write(tmp_path, files), dataset="lm1b")
    found = {name: corpus.tokenizer.decode(split.tokens[:].tolist()) for name, split in corpus.splits.items()}
    assert found == {"train": "a\nb\n", "valid": "a a\n", "test": "b b\n"}


@pytest.mark.parametrize("dataset", ["enwik8", "text8"])
def test_byte_benchmarks_stay_raw_and_split_90_5_5(tmp_path, dataset):
    raw = (b"\xef\xbb\xbfa\r\n\xff\xfe\0b") * 100
    splits = load(write(tmp_path, {dataset: raw, "readme": "no"}), dataset=dataset).splits
    assert [bytes(splits[name].tokens[:]) for name in ("train", "valid", "test")] == [
        raw[:900],
        raw[900:950],
        raw[950:],
    ]


def test_json_records(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding.read_bytes, "__defaults__", (40,))  # records straddle blocks
    records = [{"body": f"doc {i} \u2028", "n": i} for i in range(30)]
    lines = "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    write(
        tmp_path,
        {"a.jsonl": lines, "b.json.gz": gzip.compress(lines.encode()), "c.json": json.dumps(records, indent=1)},
    )
    for name in ("a.jsonl", "b.json.gz", "c.json"):
        assert whole(tmp_path / name, text_field="body") == "\n".join(record["body"] for record in records)


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"text": ["one", "", "two"], "n": [1, 2, 3]}), tmp_path / "a.parquet")
    assert whole(tmp_path) == "one\ntwo"
    with pytest.raises(ValueError, match=r"row 1 has no field 'body' \(it has: text, n\)"):
        load(tmp_path, text_field="body")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "the corpus is empty"),
        ({"a.txt": ""}, "holds no data"),
        ({"a.jsonl": '{"text": "x"}\n\n{"text": \n'}, r"a\.jsonl, line 3: the record is not JSON"),
        ({"a.jsonl": '{"text": "x"}\n{"body": "y"}\n'}, r"a\.jsonl, line 2 has no field 'text'.*--text_field"),
        ({"a.jsonl": '{"text": 1}'}, "line 1.*not text"),
        ({"a.json": '{"name": "x"}'}, "holds settings.*--dataset=plain"),
        ({"a.jsonl": '{"text": "\\ud800"}'}, "line 1.*surrogate"),
        ({"a.jsonl": "[" * 100_000}, "line 1: the record is not JSON"),
        ({"a.json": '[{"text": "x"},\n{"text": }]'}, "line 2"),
        ({"a.gz": gzip.compress(b"text" * 100)[:-9]}, r"a\.gz cannot be read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, files))


def test_a_missing_path_is_refused(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        load(tmp_path / "nothing")


def test_an_endless_record_is_refused_without_reading_it_all(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORD", 2**20)
    # Reading to the end would find the file cut short, and say that instead.
    write(tmp_path, {"a.jsonl.gz": gzip.compress(b'{"text": "' + b"x" * 2**24)[:-100]})
    with pytest.raises(ValueError, match="line 1: .* exceeds 1,048,576 characters"):
        load(tmp_path)
    write(tmp_path, {"a.csv": "text\n" + "x" * 2**22})
    with pytest.raises(ValueError, match="a line may have 1,048,576 characters"):
        load(tmp_path / "a.csv")


def test_without_data_the_standard_library_is_used():
    corpus = load_data(options())
    assert "train: argparse.py" in corpus.files and len(corpus.splits["train"].tokens) > 10**6

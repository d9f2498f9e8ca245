"""Each container gives the text that it holds, or a refusal that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sys
import tarfile
import zipfile

import pytest
from corpora import load, no_waiting, texts, whole, write  # noqa: F401
from helpers import SHARED, needs_shared
from hypothesis import given
from hypothesis import strategies as st

from utils.text import decoding, readers

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DOCUMENTS = ['Il a dit: "café, thé; eau".', "two\nlines, 日本語", "\tlast \\n one"]
JOINED = "\n".join(DOCUMENTS)
RECORDS = [{"id": i, "text": text} for i, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def table(header=("id", "text"), **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *enumerate(DOCUMENTS)])
    return out.getvalue()


def archive(kind):
    out = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(out, "w") as packed:
            packed.writestr("a.txt", JOINED)
    else:
        with tarfile.open(fileobj=out, mode=f"w:{kind}") as packed:
            packed.addfile(tarfile.TarInfo("a.txt"))
    return out.getvalue()


def names(value):
    return value if isinstance(value, str) and len(value) < 40 else ""


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table()),
        ("excel.CSV", table().encode("utf-8-sig")),
        ("semicolons.csv", table(delimiter=";")),
        ("quoted.csv", table(quoting=csv.QUOTE_ALL, lineterminator="\n")),
        ("empty_rows.csv", "\r\n,\r\n" + table() + ",\r\n\r\n"),
        ("spaces.csv", "id, text\n" + "".join(f'0, "{text.replace(chr(34), 2 * chr(34))}"\n' for text in DOCUMENTS)),
        ("hint.csv", "sep=;\r\n" + table(delimiter=";")),
        ("title.csv", "Export of 3 May\r\n" + table()),
        ("titles.csv", "Export, in full\r\nBy:;me\r\n\r\n" + table()),
        ("padded_title.tsv", "Export\t\r\n" + table(delimiter="\t")),
        ("nulls.jsonl", '{"text": null}\n' + LINES + '{"text": null}\n'),
        ("header.csv", table(("", " Text "))),
        ("a.tsv", table(delimiter="\t").encode("utf-16")),
        ("a.csv.gz", gzip.compress(table().encode())),
        ("strings.json", json.dumps(DOCUMENTS, indent=1)),
        ("strings.jsonl", "\n".join(map(json.dumps, DOCUMENTS))),
        ("two_arrays.json", json.dumps(RECORDS[:1]) + json.dumps(RECORDS[1:])),
        ("array_lines.jsonl", f"{json.dumps(RECORDS[:2])}\n[]\n{json.dumps(RECORDS[2:])}\n"),
        ("jq.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("one.json", json.dumps({"text": JOINED}, indent=2)),
        ("members.jsonl.gz", gzip.compress(LINES[:30].encode()) + gzip.compress(LINES[30:].encode())),
        ("streams.jsonl.bz2", bz2.compress(LINES[:30].encode()) + bz2.compress(LINES[30:].encode())),
        ("streams.jsonl.xz", lzma.compress(LINES[:30].encode()) + lzma.compress(LINES[30:].encode())),
    ],
    ids=names,
)
def test_a_container_gives_its_documents(tmp_path, name, content):
    write(tmp_path, {name: content})
    assert whole(tmp_path) == whole(tmp_path / name) == JOINED


def test_zstd_is_read_through_all_its_frames_and_a_cut_is_noticed(tmp_path):
    frames = zstd.compress(LINES[:30].encode()) + zstd.compress(LINES[30:].encode())
    write(tmp_path, {"a.jsonl.zst": frames, "cut.jsonl.zst": frames[:-5]})
    assert whole(tmp_path / "a.jsonl.zst") == JOINED
    with pytest.raises(ValueError, match="cut off"):
        load(tmp_path / "cut.jsonl.zst")


@given(st.lists(st.lists(st.text('a"[],\n'), max_size=3), min_size=1, max_size=3), st.integers(1, 9))
def test_json_arrays_read_alike_wherever_the_blocks_end(tmp_path_factory, arrays, block):
    path = write(tmp_path_factory.mktemp("json"), {"a.json": " ".join(map(json.dumps, arrays))}) / "a.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding.read_bytes, "__defaults__", (block,))
        assert [record for _, record in readers.read_json(path, None)] == sum(arrays, [])


def test_a_json_array_is_read_as_its_records_are_needed(tmp_path):
    # Reading to the end would find the file cut off.
    write(tmp_path, {"a.json.gz": gzip.compress(json.dumps(["x" * decoding.BLOCK] * 8).encode())[:-100]})
    _, first = next(readers.read_json(tmp_path / "a.json.gz", None))
    assert first == "x" * decoding.BLOCK


def test_a_notebook_gives_its_cells_source(tmp_path):
    cells = [{"source": ["# Title\n", "words"]}, {"source": []}, {"source": "x = 1\n", "outputs": [{"text": "no"}]}]
    write(tmp_path, {"a.ipynb": json.dumps({"cells": cells, "nbformat": 4}, indent=1)})
    assert whole(tmp_path) == "# Title\nwords\n\nx = 1\n"


def test_arrow_as_a_file_a_stream_or_a_saved_data_set(tmp_path, said):
    datasets, feather = pytest.importorskip("datasets"), pytest.importorskip("pyarrow.feather")
    rows = datasets.Dataset.from_list(RECORDS)
    feather.write_feather(rows.data.table, tmp_path / "a.feather", chunksize=2)
    rows.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "no"})  # leaves cache-*.arrow there
    assert whole(tmp_path / "a.feather") == whole(tmp_path / "saved") == JOINED
    assert all(name in said.text for name in ("dataset_info.json", "state.json", "cache-"))

    datasets.DatasetDict(train=rows.select([0]), validation=rows.select([1])).save_to_disk(tmp_path / "dict")
    assert texts(tmp_path / "dict") == {"train": DOCUMENTS[0], "valid": DOCUMENTS[1]}

    rows.save_to_disk(tmp_path / "stale", num_shards=2)
    rows.save_to_disk(tmp_path / "stale")
    with pytest.raises(ValueError, match="left from an earlier version"):
        load(tmp_path / "stale")

    first = tmp_path / "saved" / "data-00000-of-00002.arrow"
    first.write_bytes(first.read_bytes()[:-8])  # between two batches
    with pytest.raises(ValueError, match="cut off"):
        load(tmp_path / "saved")
    first.unlink()
    with pytest.raises(ValueError, match="only 1 of the 2 files"):
        load(tmp_path / "saved")


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123456\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", table(("id", "body")), r"no column 'text' \(it begins: id,body\).*--text_field"),
        ("a.csv", "id,type,body\n1,text,one\n2,text,two\n", "no column 'text'"),
        ("a.csv", "text\nwhole\nunquoted, with a comma\n", "line 3 has 2 field"),
        ("a.csv", 'text\nwhole\n"never closed\n', "cut off"),
        ("a.csv", "text,id\nwhole,1\nhal", "cut off"),
        ("a.tsv", 'id\ttext\n1\t"Hello\n2\tshe said bye"\n', "joined several rows"),
        ("a.json", json.dumps({"text": {"0": "x"}}), "orient='records'"),
        ("a.json", json.dumps({"stories": DOCUMENTS}), "it has: stories"),
        ("a.pkl", "(lp0\nVtext", "pickle"),
        ("a.csv", "text,text\na,b\n", "several columns"),
        ("a.json", json.dumps([{"body": "x"}]), "no field 'text'.*--dataset=plain"),
        ("a.json", json.dumps({"data": RECORDS}, indent=1), r"no field 'text' \(it has: data\)"),
        ("a.json", json.dumps([{"conversations": []}], indent=1), "--dataset=chat"),
        ("a.json", json.dumps(RECORDS)[:-1], "cut off"),
        ("a.json", json.dumps(RECORDS) + " and more", "not JSON"),
        ("a.jsonl", LINES[:-9], "line 3: .* cut off"),
        ("a.txt", "日本語".encode()[:-1], "unexpected end of data at offset 6.*cut off"),
        ("a.txt", "café".encode("cp1252"), "offset 3.*--encoding"),
        ("a.ipynb", '{"worksheets": []}', "format 4"),
        ("a.tar.xz", archive("xz"), "an archive"),
        ("a.tgz", archive("gz"), "hides its compression"),
        ("a.docx", archive("zip"), "an archive"),
        ("a.txt", gzip.compress(b"text"), "hides its compression"),
        ("a.pdf", "%PDF-1.4\n1 0 obj", "formatted document"),
        ("a.warc.wet.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: warcinfo"), "an archive"),
        ("a.txt", POINTER, "git lfs pull"),
        ("a.parquet", POINTER, "git lfs pull"),
        ("a.jsonl.gz", POINTER, "git lfs pull"),
        ("a.txt", "/annex/objects/SHA256E-s99--00.txt\n", "placeholder"),
        ("a.txt", "\n<!DOCTYPE html><title>Sign in</title>", "failed download"),
        ("a.bin", "Entry not found", "failed download"),
        ("a.txt", "404: Not Found", "failed download"),
        ("a.txt.crdownload", "the first part", "unfinished"),
    ],
    ids=names,
)
def test_what_is_not_the_text_is_refused(tmp_path, name, content, message):
    write(tmp_path, {name: content})
    for data in (tmp_path / name, tmp_path):
        with pytest.raises(ValueError, match=message):
            load(data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("b.json.gz", gzip.compress(LINES.encode() * 999)[:-20], "cut off"),
        ("b.csv", "text\ncafé noir\n".encode("cp1252"), "--encoding"),
        ("b.json", '[{"text": 1}]', "not text"),
    ],
    ids=names,
)
def test_damaged_data_is_refused_and_not_skipped_though_it_is_the_smaller_part(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, {"a.txt": "text " * 999, name: content}))


@pytest.mark.parametrize("name", ["a.csv", "a.json", "a.ipynb", "a.bin"])
def test_plain_reads_a_file_as_it_is(tmp_path, name):
    write(tmp_path, {name: table(lineterminator="\n")})
    assert whole(tmp_path, dataset="plain") == table(lineterminator="\n")


def test_plain_takes_markup_and_nuls_and_a_text_field_needs_records(tmp_path):
    write(tmp_path, {"lines.txt": LINES, "torn.txt": "text " * 2000 + "\0" * 9, "x/a.txt": "text"})
    assert whole(tmp_path / "*.txt", dataset="plain") == LINES + "\n" + "text " * 2000 + "\0" * 9
    with pytest.raises(ValueError, match="--text_field=body, but no file"):
        load(tmp_path / "x", text_field="body")


@needs_shared
@pytest.mark.parametrize(
    ("name", "begins", "lines"),
    [
        ("notes.csv", "Rain fell on day 0.\nRain", 9),
        ("strings.json", "The café opens at six.\nBread is warm.\nThe", 16),
        ("book.ipynb", "print(1 + 1)\n", 1),
        ("docs.jsonl.zst", "It is 2.\nIt", 100),
        ("saved_to_disk", "", 100),
    ],
)
def test_the_reported_cases(name, begins, lines):
    text = whole(SHARED / "cases" / name)
    assert text.startswith(begins) and len(text.splitlines()) == lines and "{" not in text

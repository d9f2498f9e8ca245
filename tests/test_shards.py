"""Token files: every layout gives the same ids, in place, and a damaged one is refused."""

import itertools
import json
import resource
import struct

import numpy as np
import pytest
from corpora import load, write
from helpers import SHARED, needs_shared, options

from utils.errors import Failure
from utils.text import shards

IDS = np.random.default_rng(0).integers(0, 300, 700)
TRAIN, VALID = IDS[:600], IDS[600:]


def bare(ids, dtype="<u2"):
    return np.asarray(ids).astype(dtype).tobytes()


def llmc(ids, magic=20240520, version=1, dtype="<u2"):
    return struct.pack("<3i", magic, version, len(ids)).ljust(1024, b"\0") + bare(ids, dtype)


def npy(ids, dtype="<u2"):
    header = str({"descr": dtype, "fortran_order": False, "shape": np.shape(ids)}).encode().ljust(117) + b"\n"
    return b"\x93NUMPY\x01\0" + struct.pack("<H", len(header)) + header + bare(ids, dtype)


def megatron(name, ids, code=8, dtype="<u2"):
    lengths = [len(part) for part in np.array_split(ids, 3)]
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4) + bare(lengths, "<i4") + bare(offsets, "<i8")
    return {f"{name}.bin": bare(ids, dtype), f"{name}.idx": index + bare(range(4), "<i8")}


def lines(ids, field="input_ids"):
    return "".join(json.dumps({field: part.tolist()}) + "\n" for part in np.array_split(ids, 4))


def sharded(pattern, encode):
    """Twelve, so that the natural order is not the alphabet's."""
    files = {pattern.format("train", i): encode(part) for i, part in enumerate(np.array_split(TRAIN, 12), 1)}
    return files | {pattern.format("val", 0): encode(VALID)}


LAYOUTS = {
    "nanogpt": {"train.bin": bare(TRAIN), "val.bin": bare(VALID), "meta.pkl": b"\x80\x04\0", "input.txt": "x" * 9999},
    "llmc": sharded("web_{}_{}.bin", llmc),
    "llmc for llama": sharded("web_{}_{}.bin", lambda ids: llmc(ids, 20240801, 7, "<u4")),
    "npy": sharded("web_{}_{}.npy", npy),
    "npy in folders": sharded("{}/{}.npy", lambda ids: npy(ids, ">i8")) | {"README.md": "words"},
    "megatron": megatron("train_text_document", TRAIN) | megatron("valid_text_document", VALID, 4, "<i4"),
    "megatron's cache": megatron("a", TRAIN) | {"a_train_indexmap_doc_idx.npy": npy([1]), "val.bin": bare(VALID)},
    "with a copy of the held-out file": {"1.bin": bare(TRAIN), "2.bin": bare(VALID), "val.bin": bare(VALID)},
    "records": {"train.jsonl": lines(TRAIN), "valid.jsonl": lines(VALID)},
    "all kinds": {"1.bin": llmc(TRAIN[:7]), "2.npy": npy([]), "3.jsonl": lines(TRAIN[7:]), "val.bin": bare(VALID)},
}


def ids_of(data, **changes):
    return {
        name: split.tokens[:].tolist() for name, split in load(data, **{"vocab_size": 300} | changes).splits.items()
    }


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_ids_and_only_records_are_copied(tmp_path, layout):
    data = write(tmp_path / "data", LAYOUTS[layout])
    assert ids_of(data, cache_dir=tmp_path / "cache") == {"train": TRAIN.tolist(), "valid": VALID.tolist()}
    assert len(list(tmp_path.glob("cache/**/*.bin"))) == sum(name.endswith(".jsonl") for name in LAYOUTS[layout])


def test_shards_without_splits_hold_out_their_end_and_megatrons_prefix_names_its_files(tmp_path):
    write(tmp_path, {"x/a.bin": bare(IDS[:690]), "x/b.bin": bare(IDS[690:])} | megatron("web_text_document", IDS))
    expected = {"train": IDS[:665].tolist(), "valid": IDS[665:].tolist()}
    assert ids_of(tmp_path / "x") == ids_of(tmp_path / "web_text_document") == expected


def test_a_bare_files_type_follows_the_vocabulary_or_is_given(tmp_path):
    write(tmp_path, {"train.bin": bare(TRAIN, "<u4"), "val.bin": bare(VALID, "<u4")})
    assert ids_of(tmp_path, vocab_size=70_000)["train"] == TRAIN.tolist()
    with pytest.raises(ValueError, match="every second id .* --token_dtype"):
        ids_of(tmp_path)
    assert ids_of(tmp_path, token_dtype="uint32")["train"] == TRAIN.tolist()


def test_records_lose_their_padding_and_text_comes_before_ids(tmp_path):
    padded = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [5, 6, -100], "text": "ab"}
    write(tmp_path, {"train.jsonl": json.dumps(padded), "valid.jsonl": json.dumps(padded | {"input_ids": [5, 6, 7]})})
    assert ids_of(tmp_path, text_field="input_ids")["train"] == [5, 6]
    assert ids_of(tmp_path, vocab_size=None)["train"] == list(b"ab")


def test_ids_in_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.table({"input_ids": np.array_split(IDS, 9)}), tmp_path / "a.parquet")
    assert sum(ids_of(tmp_path).values(), []) == IDS.tolist()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.bin": bare(IDS)[:-1]}, r"a\.bin is cut off"),
        ({"a.bin": llmc(IDS)[:-2]}, r"a\.bin is cut off"),
        ({"a.bin": llmc(IDS)[:500]}, r"a\.bin is cut off"),
        ({"a.npy": npy(IDS)[:-2]}, r"a\.npy is cut off"),
        ({"a.npy": npy(IDS)[:20]}, r"a\.npy is cut off"),
        (megatron("a", IDS) | {"a.bin": bare(IDS[:-1])}, r"a\.bin is cut off"),
        (megatron("a", IDS) | {"a.idx": megatron("a", IDS)["a.idx"][:40]}, r"a\.idx is cut off"),
        ({"a.bin": llmc(IDS) * 2}, "joined"),
        ({"a.npy": npy(IDS) * 2}, "joined"),
        ({"a.npy": npy(IDS.reshape(7, 100))}, "one row"),
        ({"a.bin": llmc(IDS, magic=20240522)}, "not of training tokens"),
        ({"1.bin": bare(IDS), "2.bin": bare([*IDS, 300])}, r"2\.bin holds the id 300"),
        ({"a.npy": npy([1, -1], "<i2")}, "id -1"),
        ({"a.npy": npy([0.5], "<f4")}, "integers"),
        ({"a.bin": b"LITPKDS" + bare(IDS)}, "LitGPT"),
        ({"a.jsonl": lines(IDS) + '{"input_ids": [300]}'}, r"a\.jsonl holds the id 300"),
        ({"a.jsonl": lines(IDS) + '{"input_ids": [-100]}'}, "line 5 holds the id -100"),
        ({"a.jsonl": lines(IDS) + '{"input_ids": [1.5]}'}, "line 5 has no list of token ids"),
        ({"a.jsonl": '{"input_ids": [1, 2], "labels": [-100, 2]}'}, "labels that differ"),
        ({"train.bin": bare(IDS), "valid.txt": "text"}, r"valid\.txt holds text, .* all token ids"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        ids_of(write(tmp_path, files))


def test_shards_read_as_the_joined_array(tmp_path):
    whole = np.arange(20)
    parts = np.split(whole, [1, 1, 2, 9, 12, 12, 19])  # some are empty, and some have one id
    files = {f"train_{i}.npy": npy(part) for i, part in enumerate(parts)} | {"val.npy": npy([98])}
    corpus = load(write(tmp_path, files), vocab_size=99)
    tokens = corpus.splits["train"].tokens
    for start, stop in itertools.combinations(range(21), 2):  # within a shard, or over several
        assert tokens[start:stop].tolist() == whole[start:stop].tolist()
    assert tokens[:0].tolist() == tokens[5:3].tolist() == [] and tokens[::-2].tolist() == whole[::-2].tolist()


def test_more_shards_than_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    write(tmp_path, {f"{i}.bin": bare([i]) for i in range(300)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert sum(ids_of(tmp_path).values(), []) == list(range(300))
        rows = load(tmp_path, vocab_size=300).read_rows(list(range(280)), 1)
        assert rows.flatten().tolist() == list(range(280))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_warm_start_reads_no_shard_and_a_change_is_noticed(tmp_path, monkeypatch):
    first = load(write(tmp_path, LAYOUTS["all kinds"]), vocab_size=300)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "layout_of", None)
        patch.setattr(shards, "read_records", None)
        assert load(tmp_path, vocab_size=300).identity() == first.identity()
    write(tmp_path, {"1.bin": llmc(TRAIN[1:8])})
    assert load(tmp_path, vocab_size=300).identity()["splits"]["train"] != first.identity()["splits"]["train"]
    with pytest.raises(Failure, match="changed during the run"):
        first.train_batch(options(batch_size=1, tgt_len=599), 0)


def test_the_tokenizer_that_made_the_ids_gives_their_text(job, tmp_path):
    from utils.text.supplied import load_tokenizer

    named, text = str(job["base_model"] / "tokenizer.json"), "What is 2 plus 3? " * 3
    ids = load_tokenizer(named).encode(text)
    write(tmp_path, {"train_1.bin": llmc(ids[:5]), "train_2.bin": llmc(ids[5:]), "val.bin": llmc(ids)})
    assert load(tmp_path, tokenizer=named).preview() == text
    with pytest.raises(ValueError, match="gives token ids. Give their --vocab_size"):
        load(tmp_path)


def test_shuffled_shards_give_the_batches_of_one_file(tmp_path):
    sharded = load(write(tmp_path / "shards", LAYOUTS["llmc"]), vocab_size=300)
    one = load(write(tmp_path / "one", {"train.npy": npy(TRAIN), "valid.npy": npy(VALID)}), vocab_size=300)
    o = options(batch_size=6, tgt_len=16, shuffle=4)
    for number in range(12):  # two epochs
        assert sharded.train_batch(o, number).targets.tolist() == one.train_batch(o, number).targets.tolist()


def test_shuffled_shards_resume_exactly(run, tmp_path):
    write(tmp_path / "shards", LAYOUTS["llmc"])
    # An epoch is 6 steps, so the stop is in the second one, between two shuffles.
    run.resumes_exactly([7], data="shards", vocab_size=300, shuffle=4, max_steps=9)


@needs_shared
@pytest.mark.parametrize("name", ["nanogpt", "llmc", "npy-shards", "megatron", "records"])
def test_the_reported_cases(name):
    folder = SHARED / "cases" / "tokens"
    expected = {split: np.load(folder / "plain" / f"{split}.npy").tolist() for split in ("train", "valid")}
    assert ids_of(folder / name, vocab_size=25000) == expected

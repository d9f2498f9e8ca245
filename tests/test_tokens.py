"""Tokenizers, the cache, and batches."""

import contextlib
import fcntl
import io
import json
import os
import re
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import sentencepiece
import torch
from corpora import counting, write
from helpers import OLD_LAMB, OLD_XL, ROOT, TINY, assert_same_run, assert_same_training, flags, options, wait_for
from hypothesis import example, given
from hypothesis import strategies as st
from tiny_base import write_jsonl

from utils.build import load_data, tokenizer_from_state
from utils.model import sampling
from utils.text import cache, corpus, file_types, pieces, staging, survey, words
from utils.text.batches import IGNORE
from utils.text.staging import Span
from utils.text.supplied import load_tokenizer
from utils.text.tokenizers import Bytes

TRAIN = (ROOT / "data" / "train.txt").read_text()


def span(folder, text):
    (folder / "staged").write_bytes(text.encode())
    return Span(folder / "staged", 0, len(text.encode()))


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    return pieces.learn_bpe(span(tmp_path_factory.mktemp("bpe"), TRAIN), 400)


@given(st.text() | st.text(" \n\t▁▅⁇the"))
@example("def f():\n\n\treturn  'Ａ😀 ▁x' </s> <unk> <0x41>\0 \n ")
@example("word " * 1000 + "x" * 5000)
def test_bpe_and_bytes_round_trip_any_text(bpe, text):
    for tokenizer in (bpe, tokenizer_from_state(bpe.state_dict()), Bytes()):
        assert tokenizer.decode(tokenizer.encode_prompt(text)) == text
    assert bpe.separator not in bpe.encode(text)


@pytest.mark.parametrize("text", ["\n", "\0▅", "".join(map(chr, range(0x4E00, 0x5E00))), "ab" * 5000], ids=len)
@pytest.mark.parametrize("size", [260, 8192])
def test_bpe_trains_on_anything(tmp_path, text, size):
    tokenizer = pieces.learn_bpe(span(tmp_path, text), size)
    assert 258 < tokenizer.size <= size and tokenizer.decode(tokenizer.encode(text)) == text


def test_bpe_learns_from_one_long_line_and_shrinks(tmp_path):
    line = TRAIN.replace("\n", " ") * 150
    tokenizer = pieces.learn_bpe(span(tmp_path, line), 8192)
    assert tokenizer.size < 2000 and len(tokenizer.encode(line)) < len(line) / 3


def test_bpe_samples_all_over_a_large_corpus_the_same_way_each_time(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "BPE_SAMPLE", 20_000)
    text = span(tmp_path, "early " * 50_000 + "belated " * 50_000)
    first, second = pieces.learn_bpe(text, 300), pieces.learn_bpe(text, 300)
    assert first.data == second.data and len(first.encode(" early belated")) == 2


ODD_TEXT = st.text(st.sampled_from("ab \n\t\0\x1c\x85\xa0\u2003\u200bé😀"), max_size=40)


@given(texts=st.lists(ODD_TEXT, min_size=1, max_size=5), other=ODD_TEXT)
def test_numpy_counts_and_finds_the_words_that_python_does(texts, other):
    def plain(text):
        return text.replace("\n", " <eos> ").split()

    counts = words.add_up(words.count(text.encode(), last=False) for text in texts)
    assert counts == Counter(word for text in texts for word in plain(text))
    vocabulary = list({"<unk>": 0, "<eos>": 0, **counts})
    text = f"{texts[0]} {other}"
    expected = [vocabulary.index(word) if word in vocabulary else 0 for word in plain(text)]
    assert words.Words("\n".join(vocabulary).encode()).encode(text).tolist() == expected


def test_every_space_that_python_knows_parts_words():
    spaces = [chr(i) for i in range(0x3100) if chr(i).isspace() and chr(i) != "\n"]
    assert len(words.split("a".join(["", *spaces, ""]).encode()).short) == len(spaces) + 1


def test_a_capped_word_vocabulary(tmp_path):
    tokenizer = words.learn_words(span(tmp_path, "b a a a c d e f b\n"), 4)
    assert tokenizer.words == ["<unk>", "a", "b", "<eos>"]
    assert tokenizer.decode(tokenizer.encode_prompt("a  c\nb")) == "a <unk>\nb"


def test_a_tokenizer_json_keeps_special_tokens_in_text_as_text(tmp_path):
    library = pytest.importorskip("tokenizers")
    theirs = library.ByteLevelBPETokenizer()
    theirs.train_from_iterator([TRAIN], 300, special_tokens=["<|endoftext|>"], show_progress=False)
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours = load_tokenizer(str(tmp_path / "tokenizer.json"), eos_token="<|endoftext|>")
    assert ours.encode(TRAIN) == theirs.encode(TRAIN).ids
    assert ours.separator == theirs.token_to_id("<|endoftext|>") not in ours.encode("a <|endoftext|>")
    restored = tokenizer_from_state(ours.state_dict())  # as from a checkpoint
    assert restored.digest == ours.digest and restored.encode("a <|endoftext|>") == ours.encode("a <|endoftext|>")


def write_tokenizer(folder, template=None, special=("<s>", "</s>", "<end>"), dropout=None, **settings):
    """A tokenizer.json as Llama's, that also truncates and pads. Each setting is a JSON file beside it."""
    library = pytest.importorskip("tokenizers")
    vocabulary = ["<s>", "</s>", "<end>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab"]
    ids = {piece: i for i, piece in enumerate(vocabulary)}
    theirs = library.Tokenizer(library.models.BPE(ids, [("a", "b")], dropout=dropout, byte_fallback=True))
    normalizers, decoders = library.normalizers, library.decoders
    theirs.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    theirs.decoder = decoders.Sequence(undo)
    theirs.add_special_tokens(list(special))
    theirs.enable_truncation(3)
    theirs.enable_padding(length=50)
    if template:
        theirs.post_processor = library.processors.TemplateProcessing(template, None, [("<s>", 0), ("<end>", 2)])
    theirs.save(str(folder / "tokenizer.json"))
    for name, content in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder / "tokenizer.json")


SPACE, AB, NEWLINE = 259, 262, 13


@pytest.mark.parametrize(
    ("files", "eos_token", "opening", "separator"),
    [
        ({"tokenizer_config": {"eos_token": "<end>"}, "config": {"eos_token_id": 1}}, None, [], 2),
        ({"special_tokens_map": {"eos_token": {"content": "<end>"}}}, None, [], 2),
        ({"config": {"eos_token_id": [2, 1]}, "template": "<s> $A"}, None, [0], 2),
        ({"template": "<s> $A <end>", "dropout": 0.9}, None, [0], 2),
        ({"special": ()}, None, [], NEWLINE),  # its </s> is an ordinary token
        ({"tokenizer_config": {"eos_token": "</s>"}}, "<end>", [], 2),
        ({}, "newline", [], NEWLINE),
        ({"template": "<s> $A <end>"}, "guess", [], 1),
    ],
)
def test_documents_begin_and_end_as_the_tokenizer_declares(tmp_path, files, eos_token, opening, separator):
    name = write_tokenizer(tmp_path, **files)
    write_jsonl(tmp_path / "a.jsonl", [{"text": "abababab"}] * 60)
    found = load_data(options(data=tmp_path / "a.jsonl", tokenizer=name, eos_token=eos_token))
    document = [*opening, SPACE, AB, AB, AB, AB]
    assert found.splits["train"].tokens[:].tolist()[: 9 * len(document) + 9] == [*document, separator] * 9
    assert found.splits["train"].lost_bytes == 0
    restored = tokenizer_from_state(found.tokenizer.state_dict())
    assert restored.encode_prompt("abababab") == document
    assert restored.final_tokens == {separator} - {NEWLINE}


def test_a_declared_beginning_and_end_survive_a_resume_without_their_files(run, tmp_path):
    (tmp_path / "theirs").mkdir()
    name = write_tokenizer(tmp_path / "theirs", "<s> $A", dropout=0.5, tokenizer_config={"eos_token": "<end>"})
    data = write_jsonl(tmp_path / "a.jsonl", [{"text": "ab" * (i % 7) + str(i)} for i in range(300)])
    run("a", data=data, tokenizer=name, max_steps=6)
    run("b", data=data, tokenizer=name, max_steps=6, stop_at_step=3)
    shutil.rmtree(tmp_path / "theirs")
    run.command("--resume", "--logdir=b", "--cache_dir=cold")
    assert_same_training(tmp_path / "a", tmp_path / "b")


def test_an_end_token_is_not_guessed(tmp_path, bpe):
    name = write_tokenizer(tmp_path)
    with pytest.raises(ValueError, match=r"which of its special tokens \(<s>, </s>, <end>\).*--eos_token"):
        load_tokenizer(name)
    with pytest.raises(ValueError, match="has no token <eos>"):
        load_tokenizer(name, "<eos>")
    (tmp_path / "my.model").write_bytes(bpe.data)
    with pytest.raises(ValueError, match="names its own"):
        load_tokenizer(str(tmp_path / "my.model"), "</s>")
    with pytest.raises(ValueError, match="--eos_token: that is for a tokenizer.json"):
        options(bpe=True, eos_token="</s>")


def test_the_config_of_an_earlier_format_keeps_its_files_and_its_guessed_end_token(run, tmp_path):
    name = write_tokenizer(tmp_path, "<s> $A <end>")
    write(tmp_path / "d", {"a.txt": "some more text\n" * 20, "b.txt": "and more\n" * 20})
    run("a", base=TINY | OLD_XL | OLD_LAMB, data="d", tokenizer=name, eos_token="guess", eval_rows=0, max_steps=2)
    config = tmp_path / "a/config.yaml"
    config.write_text(re.sub("(?m)^(eos_token|# Format ).*\n", "", config.read_text()))
    write(tmp_path / "d", {"c.txt": "a file that the rule would choose now"})
    run.command(f"--config={config}", "--logdir=b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_bytes_that_a_tokenizer_loses_are_announced_and_not_counted(tmp_path, said):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["if x: go"]), model_writer=model, model_type="char", minloglevel=2
    )
    (tmp_path / "my.model").write_bytes(model.getvalue())
    (tmp_path / "text").mkdir()
    (tmp_path / "text/train.txt").write_text("go\n    if x:\n")
    (tmp_path / "text/valid.txt").write_text("if x:\n    go\n")
    assert load(tmp_path, tokenizer="bpe").splits["valid"].text_bytes == 13 and "lossy" not in said.text
    for _ in ("tokenized", "cached"):
        said.clear()
        assert load(tmp_path, tokenizer=tmp_path / "my.model").splits["valid"].text_bytes == len("if x: go")
        assert "lossy: it drops or changes 10 bytes" in said.text


@given(st.text("ab 港é😀\n", min_size=1, max_size=30), st.text("ab 港é😀\n", max_size=30))
def test_streamed_text_is_the_whole_text(tmp_path_factory, bpe, prompt, rest):
    for tokenizer in (load_tokenizer(write_tokenizer(tmp_path_factory.mktemp("json")), "<end>"), bpe, Bytes()):
        begun, ids = tokenizer.encode_prompt(f"{prompt}港"), tokenizer.encode_prompt(f"{prompt}港{rest}港")
        assert "".join(sampling.stream(begun, ids[len(begun) :], tokenizer.decode)) == f"{rest}港"
        assert "".join(sampling.stream(begun, ids[len(begun) : -2], tokenizer.decode)).startswith(rest)


def test_generation_ends_with_the_document_and_prints_only_its_text(run, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "ab港"}] * 99)
    name = write_tokenizer(tmp_path, "<s> $A <end>")
    run("a", data="a.jsonl", tokenizer=name, optim="adam", lr=0.02, max_steps=60, dropout=0, dropatt=0)
    run.command("--init_from=a", "--export=out")
    talkative = "from utils.model import sampling; before(sampling, 'choose', lambda *_: print('choosing'))"
    done = run.command("--init_from=out", "--generate=ab", "--temperature=0", edit=talkative)
    assert done.out == "ab港\n" and done.err.count("choosing") == 4


@pytest.mark.parametrize("command", ["--eval", "--generate=a", "--export=out"])
def test_a_command_without_a_model_is_refused(run, command):
    assert "needs a trained model" in run.command(command, f"--data={ROOT / 'data'}", code=2).err


def test_a_hub_name_is_fetched(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    write_tokenizer(tmp_path, config={"eos_token_id": 2})
    (tmp_path / "fetched").mkdir()

    def download(name, file):
        if name != "some/model" or not (tmp_path / file).exists():
            raise hub.errors.EntryNotFoundError(file)
        return shutil.copy(tmp_path / file, tmp_path / "fetched")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert load_tokenizer("some/model").end == 2
    with pytest.raises(ValueError, match="is not byte, word, bpe or a file"):
        load_tokenizer("other/model")


@pytest.mark.parametrize("name", ["bad.model", "bad.json", "missing.model"])
def test_a_bad_tokenizer_file_is_refused(tmp_path, name):
    for file in ("bad.model", "bad.json"):
        (tmp_path / file).write_text("junk")
    with pytest.raises(ValueError, match="--tokenizer|tokenizer.json"):
        load_tokenizer(str(tmp_path / name))


def load(tmp_path, **changes):
    return load_data(options(data=str(tmp_path / "text"), cache_dir=str(tmp_path / "cache"), **changes))


@pytest.mark.parametrize("tokenizer", ["word", "bpe"])
def test_chunks_on_several_cores_give_the_whole_texts_tokens(tmp_path, monkeypatch, tokenizer):
    text = TRAIN + TRAIN.replace("\n", " é")  # lines, and then one long line
    monkeypatch.setattr(staging.Span.chunks, "__defaults__", (300,))
    monkeypatch.setattr(staging, "cores", lambda: 2)
    (tmp_path / "text").mkdir()
    (tmp_path / "text/train.txt").write_text(text)
    (tmp_path / "text/valid.txt").write_text(text[:99])
    found = load(tmp_path, tokenizer=tokenizer)
    ending = "\n" * (tokenizer == "word" and not text.endswith("\n"))
    assert found.splits["train"].tokens[:].tolist() == found.tokenizer.encode_prompt(text + ending)


@pytest.mark.parametrize(("words", "dtype"), [(200, np.uint8), (300, np.uint16), (70_000, np.uint32)])
def test_the_integer_type_fits_the_vocabulary(tmp_path, words, dtype):
    (tmp_path / "text").write_text(" ".join(map(str, range(words))))
    tokens = load(tmp_path, tokenizer="word").splits["train"].tokens[:]
    assert tokens.dtype == dtype and len(set(tokens.tolist())) == len(tokens)


def test_a_warm_start_reads_nothing_and_a_disguised_edit_is_noticed(tmp_path, monkeypatch):
    (tmp_path / "text").write_text(TRAIN)
    first = load(tmp_path, tokenizer="bpe")
    with monkeypatch.context() as patch:
        patch.setattr(corpus, "stage", None)
        os.utime(tmp_path / "text")  # hashed again, but not tokenized again
        assert load(tmp_path, tokenizer="bpe").identity() == first.identity()
        patch.setattr(survey, "sha256_of", None)
        patch.setattr(file_types, "read_bytes", None)
        assert load(tmp_path, tokenizer="bpe").identity() == first.identity()
    stat = (tmp_path / "text").stat()
    (tmp_path / "text").write_text(TRAIN.replace("seven", "eight"))
    os.utime(tmp_path / "text", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    edited = load(tmp_path, tokenizer="bpe")
    assert "at eight" in edited.preview() and {path.name for path in tmp_path.iterdir()} == {"text", "cache"}


def test_a_half_built_cache_is_never_used(run, tmp_path):
    def tokens(cache_dir):
        splits = load_data(options(data=ROOT / "data", cache_dir=tmp_path / cache_dir)).splits
        return {name: split.tokens[:].tolist() for name, split in splits.items()}

    kill = "before(os, 'replace', lambda _, path: path.name == 'test.bin' and send(9))"
    run(None, code=-9, edit=kill, cache_dir="cache", prepare=True)
    assert list(tmp_path.glob("cache/building-*/tokens-*/train.bin")) and not list(tmp_path.glob("cache/tokens-*"))
    assert tokens("cache") == tokens("whole")
    assert not list(tmp_path.glob("cache/building-*/"))


WAIT_FOR_THE_OTHER = """
from pathlib import Path
from helpers import wait_for
from utils.text import cache

def other_is_waiting():
    return any("waiting for it" in path.read_text() for path in Path().glob(".process*.out"))

before(cache, "write_split", lambda *_: wait_for(other_is_waiting, 60))
"""


def test_two_runs_build_one_cache_at_once(run):
    argv = ["--prepare", *flags(**TINY, bpe=True, cache_dir="cache")]
    both = [run.start(argv, WAIT_FOR_THE_OTHER) for _ in range(2)]
    outputs = [process.wait().out for process in both]
    assert sum("tokenized into" in out for out in outputs) == 1
    assert all("train: " in out and "an epoch is" in out for out in outputs)


KILLED_WITH_WORKERS = """
import fcntl, multiprocessing
from pathlib import Path
from utils.text import staging
from utils.text.staging import Span

held = open("text")
fcntl.flock(held, fcntl.LOCK_EX)  # the workers inherit it, as they do the cache's lock
staging.cores = lambda: 2
text = Span(Path("text"), 0, 80)
results = staging.map_chunks(lambda chunk, last: len(chunk), text, "", list(text.chunks(10)))
next(results)
Path("workers").write_text(" ".join(str(worker.pid) for worker in multiprocessing.active_children()))
send(9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, workers are not forked and inherit no lock")
def test_the_workers_of_a_killed_run_let_go_of_its_locks(run, tmp_path):
    def is_free():
        with open(tmp_path / "text") as file, contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True

    (tmp_path / "text").write_text("x" * 80)
    run.command(edit=KILLED_WITH_WORKERS, code=-9)
    workers = (tmp_path / "workers").read_text().split()
    assert len(workers) == 2
    try:
        wait_for(is_free, 20)
    except AssertionError:
        for worker in workers:
            os.kill(int(worker), 9)
        raise


def test_a_full_disk_leaves_no_half_of_a_cache(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "text").write_text(TRAIN)
    monkeypatch.setattr(cache, "write_split", full)
    with pytest.raises(ValueError, match="No space.*--cache_dir"):
        load(tmp_path)
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


@given(st.integers(1, 5), st.integers(1, 7), st.integers(1, 200), st.integers(0, 9), st.integers(0, 9))
def test_an_epoch_sees_no_token_twice_and_reports_what_it_leaves_out(rows, tgt_len, more, seed, epoch):
    o, n = options(batch_size=rows, tgt_len=tgt_len, seed=seed, shuffle=0), rows * tgt_len + more
    data, steps = counting(n), counting(n).batches_per_epoch(o)
    batches = [data.train_batch(o, epoch * steps + i) for i in range(steps)]
    inputs, targets = (torch.cat([batch[i] for batch in batches], 1) for i in (0, 1))
    assert torch.equal(targets, inputs + 1) and (inputs.flatten().diff() == 1).all()
    assert targets.numel() + data.left_out(o) == n - 1 and data.left_out(o) < rows * tgt_len
    assert f"leaves out {data.left_out(o)} tokens" in data.describe_epoch(o)
    assert [batch.first for batch in batches] == [True] + [False] * (steps - 1)


def test_no_token_is_always_left_out():
    o, data = options(batch_size=4, tgt_len=50), counting(390)
    assert {int(i) for epoch in range(12) for i in data.train_batch(o, epoch).targets.flatten()} == set(range(1, 390))


@given(st.integers(1, 20), st.integers(1, 9), st.integers(2, 150))
def test_evaluation_scores_every_token_but_the_first_once(rows, tgt_len, n):
    batches = list(counting(n).eval_batches(options(eval_rows=rows, eval_tgt_len=tgt_len), "valid"))
    inputs, targets = (torch.cat([batch[i] for batch in batches], 1) for i in (0, 1))
    assert targets[targets != IGNORE].tolist() == list(range(1, n)) == (inputs[targets != IGNORE] + 1).tolist()


def test_too_few_tokens_are_refused_with_the_numbers():
    with pytest.raises(ValueError, match="found 12 .* needed 13"):
        counting(12).batches_per_epoch(options(batch_size=3, tgt_len=4))

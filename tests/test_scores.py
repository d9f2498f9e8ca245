"""What is scored and trained: an evaluation's rows, its bytes, and targets of -100."""

import itertools
import json
import math

import numpy as np
import pytest
import torch
from helpers import GPT, ROOT, TINY, assert_equal, flags, launch_options, options, records, saved, summary
from tiny_base import make_base

from utils import gpu
from utils.build import load_data
from utils.model.config import XLConfig
from utils.model.xl import TransformerXL
from utils.text.batches import IGNORE, Corpus
from utils.text.cache import Split
from utils.text.tokenizers import Bytes

TEXT = (ROOT / "data/train.txt").read_text()


def counting(n):
    split = Split(np.arange(n), "")
    return Corpus(Bytes(), {"train": split, "valid": split}, {})


@pytest.mark.parametrize(
    ("n", "given", "rows"), [(50, None, 1), (3500, None, 3), (99_000, None, 16), (50, 5, 5), (50, 0, 7)]
)
def test_the_rows_follow_from_the_text_unless_they_are_given(n, given, rows):
    assert len(next(counting(n).eval_batches(options(batch_size=7, eval_rows=given), "valid")).inputs) == rows


def test_a_score_does_not_depend_on_the_training_batch_or_the_workers(run, tmp_path):
    (tmp_path / "held.txt").write_text(TEXT * 3)
    frozen = TINY | {"valid_data": "held.txt", "lr": 0, "max_steps": 1, "max_eval_steps": 3, "eval_rows": None}
    run("a", base=frozen, batch_size=1, init_std=0.3)
    run("b", base=frozen, batch_size=8, micro_batch_size=2, init_std=0.3, workers=2)
    a, b = summary(tmp_path / "a"), summary(tmp_path / "b")
    assert a["valid_targets"] == b["valid_targets"] == 3 * 3 * 16
    assert a["valid_loss"] == pytest.approx(b["valid_loss"], rel=1e-6)


def test_eval_takes_its_rows_from_the_command_line_or_a_runs_own_choice(run, tmp_path):
    def rows(*words):
        o = launch_options("--eval", *words)
        return o.batch_size if o.eval_rows == 0 else o.eval_rows

    run("a", eval_rows=3, max_steps=1)
    own, stored = f"--init_from={tmp_path}/a", f"--init_from={ROOT}/tests/fixtures/format1/byte-lamb"
    assert [rows(own), rows(own, "--batch_size=5"), rows(own, "--batch_size=5", "--eval_rows=2")] == [3, 5, 2]
    assert [rows(stored), rows(own, f"--data={ROOT}/README.md"), rows(stored, "--batch_size=5")] == [None, None, 5]
    assert rows(own, f"--config={tmp_path}/a/config.yaml") == 3


@pytest.mark.parametrize("tokenizer", ["byte", "word", "bpe", "hub"])
def test_a_part_of_a_split_counts_its_own_bytes(tmp_path, tokenizer):
    documents = ["the sea is wide", "a 海 and an é", "of the sea"]
    (tmp_path / "text").mkdir()
    for split, texts in (("train", [TEXT, *documents]), ("valid", [*documents, "z q x j " * 50])):
        lines = (json.dumps({"text": text}) + "\n" for text in texts)
        (tmp_path / f"text/{split}.jsonl").write_text("".join(lines))
    name = str(make_base(tmp_path / "base")) if tokenizer == "hub" else tokenizer
    o = options(data=str(tmp_path / "text"), tokenizer=name, eval_tgt_len=1)
    data = load_data(o)
    tokens = data.splits["valid"].tokens[:].tolist()
    n = [i for i, token in enumerate(tokens) if token == data.tokenizer.separator][2]  # up to the third document's end
    size = data.bytes_per_token("valid", n, itertools.islice(data.eval_batches(o, "valid"), n))
    text = "".join(f"{document}\n" for document in documents).removeprefix(data.tokenizer.decode(tokens[:1]))
    assert size * n == pytest.approx(len(text.encode()))


def test_a_mix_divides_its_mean_loss_by_the_mean_bytes_of_what_was_scored(run, tmp_path):
    for name, start in (("short", "z q x j "), ("long", "the the the ")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.txt").write_text(TEXT)
        (tmp_path / name / "valid.txt").write_text(start * 20 + TEXT)
    first_words = {"max_eval_steps": 1, "eval_tgt_len": 12, "eval_rows": None}
    run("a", data=None, mix="{short: 3, long: 1}", tokenizer="word", max_steps=1, **first_words)
    scores = summary(tmp_path / "a")
    (part,) = records(tmp_path / "a", "valid/long")
    assert part["bits_per_byte"] == pytest.approx(part["loss"] / math.log(2) / len(" the"))
    (other,) = records(tmp_path / "a", "valid/short")
    size = 0.25 * len(" the") + 0.75 * other["loss"] / math.log(2) / other["bits_per_byte"]
    assert scores["valid_bits_per_byte"] == pytest.approx(scores["valid_loss"] / math.log(2) / size)


@pytest.mark.parametrize("as_on_gpu", [False, True])
@pytest.mark.parametrize("changes", [{}, {"autograd": True}, {"cutoffs": (5, 12), "div_val": 2}], ids=str)
@pytest.mark.parametrize("share", [0.5, 0])
def test_an_ignored_target_adds_no_loss_and_no_gradient(monkeypatch, changes, as_on_gpu, share):
    monkeypatch.setattr(gpu, "is_used", lambda _: as_on_gpu)
    torch.manual_seed(0)
    shape = {"n_layer": 1, "n_head": 2, "d_head": 4, "d_model": 8, "d_embed": 8, "d_inner": 8, "init_std": 0.3}
    vocabulary = TransformerXL(XLConfig(vocab_size=30, mem_len=0, **shape, **changes)).vocabulary
    h, targets, kept = torch.randn(20, 8, requires_grad=True), torch.randint(30, (20,)), torch.rand(20) < share
    found = vocabulary.loss(h, targets.masked_fill(~kept, IGNORE))
    expected = -(vocabulary.log_probs(h).gather(1, targets[:, None])[:, 0] * kept).sum()
    inputs = [h, *vocabulary.parameters()]
    gradients = (torch.autograd.grad(loss, inputs, materialize_grads=True) for loss in (found, expected))
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(found, expected)


# In place, as a user would write it. Step 3 has no target, and the first micro-batch never has one.
MASKED = """
from utils.text.batches import Corpus
whole = Corpus.train_batch
def train_batch(self, o, number):
    batch = whole(self, o, number)
    batch.targets[:3] = batch.targets[:, ::2] = -100
    if number == 2:
        batch.targets[:] = -100
    return batch
Corpus.train_batch = train_batch
"""


@pytest.mark.parametrize("base", [TINY, TINY | {"portable": True}, GPT], ids=["xl", "portable", "a user's model"])
def test_a_step_without_targets_is_skipped_and_alarms_nothing(run, tmp_path, base):
    resumes = base is TINY
    watched = {"loss_watchdog_threshold": 9, "loss_watchdog_patience": 1, "spike_limit": 1, "wd": 0.1}
    base = base | watched | {"micro_batch_size": 3, "max_steps": 4, "max_eval_steps": 1, "max_new_tokens": 0}
    argv = flags(**base, save_interval=1, logdir="a", resume=True)
    out = run.command(*argv, f"--stop_at_step={3 if resumes else 4}", edit=MASKED).out
    assert "step 3 skipped: it has no target" in out
    if resumes:
        assert "this resume is exact" in run.command(*argv, edit=MASKED).out
    lines = [(line["tokens"], line["skipped"], line["loss"] is None) for line in records(tmp_path / "a")]
    assert lines == [(24, False, False), (48, False, False), (48, True, True), (72, False, False)]
    for part in ("model", "guard"):
        assert_equal(saved(tmp_path / "a", 2)[part], saved(tmp_path / "a", 3)[part])


@pytest.mark.parametrize(("shuffle", "reorders"), [(2, True), (5, True), (6, False), (16, False)])
def test_the_epochs_line_says_whether_the_seed_reorders_the_batches(shuffle, reorders):
    data = counting(4 * 3 * 10 + 1)
    by_seed = [options(batch_size=4, tgt_len=3, shuffle=shuffle, seed=seed) for seed in (1, 2, 3)]
    first_batches = {frozenset(data.train_batch(o, 0).inputs.flatten().tolist()) for o in by_seed}
    assert (len(first_batches) > 1) == reorders == ("move to new places" in data.describe_epoch(by_seed[0]))

"""What train.py does instead of training, the presets, and what it shows on a terminal."""

import json
import os
import pty
import select
import shutil
import termios
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, flags, records, summary

import train
from utils.config.resolve import fit_vocabulary, resolve
from utils.model import sampling
from utils.model.config import XLConfig
from utils.model.xl import TransformerXL
from utils.run.exports import load_export


@pytest.mark.parametrize(
    "model", [{}, {"tokenizer": "word", "adaptive": True}, {"bpe": True, "attn_type": 2, "mem_len": 0}], ids=str
)
def test_generate_and_export_need_no_data(run, tmp_path, model):
    shutil.copytree(ROOT / "data", tmp_path / "text")
    run("a", data="text", max_steps=4, eval_interval=2, **model)
    shutil.rmtree(tmp_path / "text")

    def generate(source, prompt, *more):
        done = run.command(f"--init_from={source}", f"--generate={prompt}", "--max_new_tokens=20", *more)
        assert done.out.startswith(prompt) and done.out[len(prompt) :].strip()
        return done

    prompt = "the sea " * 100 + "zyxw 😀"  # longer than the context, and with words that the data lacks
    from_run = generate("a", prompt)
    assert ("outside the vocabulary" in from_run.err) == ("tokenizer" in model)
    run.command("--init_from=a", "--export=out")
    assert generate("out", prompt).out == from_run.out
    if not model:
        assert generate("a", "", "--seed=2").out != generate("a", "").out

    events = next((tmp_path / "a/runs").glob("*/events*")).read_bytes()
    assert events.count(b"valid/sample") == 2


def test_greedy_text_equals_full_recomputation_with_an_export(run, tmp_path):
    run("a", max_steps=40, lr=0.05, eval_interval=0)
    run.command("--init_from=a", "--export=out")
    model, tokenizer = load_export(tmp_path / "out")
    ids = tokenizer.encode_prompt("The ")
    for _ in range(30):
        h, _ = model.states(torch.tensor([ids]), None, 0)
        ids.append(int(model.vocabulary.log_probs(h[0])[-1].argmax()))
    out = run.command("--init_from=a", "--generate=The ", "--temperature=0", "--max_new_tokens=30").out
    assert out == tokenizer.decode(ids) + "\n"
    assert "is not empty" in run.command("--init_from=a", "--export=out", code=2).err


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [({}, {0, 1, 2, 3}), ({"top_k": 2}, {1, 3}), ({"top_p": 0.8}, {1, 3, 2}), ({"top_p": 0.1}, {1})],
)
def test_top_k_and_top_p(settings, allowed):
    o, generator = Namespace(**{"temperature": 1.0, "top_k": 0, "top_p": 1.0, **settings}), torch.Generator()
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log()
    assert {sampling.choose(logits, o, generator.manual_seed(i)) for i in range(200)} == allowed


def test_streaming_never_shows_half_a_character():
    def decode(ids):
        return bytes(ids).decode(errors="replace")

    assert [part for part in sampling.stream([97], list("é😀b".encode()), decode) if part] == ["é", "😀", "b"]


def test_eval_scores_other_text_with_the_runs_tokenizer_and_longer_memory(run, tmp_path):
    run("a", tokenizer="word")
    text = (ROOT / "data/train.txt").read_text() + "zyxw\n"
    (tmp_path / "other.txt").write_text(text)
    score = "--eval", "--init_from=a", "--data=other.txt", "--batch_size=1"
    run.command(*score, "--logdir=b", "--token_losses=losses.jsonl")
    run.command(*score, "--logdir=c", "--eval_mem_len=100", "--same_length", "--clamp_len=30")
    rows = [json.loads(line) for line in (tmp_path / "losses.jsonl").read_text().splitlines()]
    b, c = summary(tmp_path / "b"), summary(tmp_path / "c")
    assert len(rows) == b["valid_targets"] == c["valid_targets"] == len(text.split()) + text.count("\n") - 1
    assert [row["text"] for row in rows[-2:]] == ["<unk>", "\n"]
    assert (
        np.mean([row["loss"] for row in rows]) == pytest.approx(b["valid_loss"]) and b["valid_loss"] != c["valid_loss"]
    )
    assert 0 < b["valid_top1"] < b["valid_top5"] < 1


def test_profile_writes_a_trace(run, tmp_path):
    run("a", profile=True)
    assert any(e.get("name") == "aten::mm" for e in json.loads((tmp_path / "a/trace.json").read_text())["traceEvents"])


@pytest.mark.parametrize(
    ("name", "vocab_size", "millions"),
    [("wt103_base", 267735, 151), ("wt103_lamb", 267735, 192), ("enwik8_base", 256, 41)],
)
def test_presets_have_the_papers_sizes(name, vocab_size, millions):
    o = resolve(train.parse_args([f"--config={name}"]), workers=1)
    fit_vocabulary(o, vocab_size)
    with torch.device("meta"):
        model = TransformerXL(XLConfig.from_options(o))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6) == millions


ON_A_TERMINAL = """
import functools, sys, tqdm
sys.stdout = sys.stderr = open({name!r}, "w", encoding="ascii")
tqdm.tqdm.__init__ = functools.partialmethod(tqdm.tqdm.__init__, mininterval=0)
"""


def test_an_ascii_terminal_gets_a_bar_and_escaped_text(run, tmp_path):
    (tmp_path / "text").write_text("é\x1b[31m😀 " * 300)
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    argv = flags(**TINY | {"data": "text", "max_steps": 100, "n_layer": 1})
    started, shown = run.start(argv, ON_A_TERMINAL.format(name=os.ttyname(terminal))), b""
    while started.process.is_alive() or select.select([reader], [], [], 0.1)[0]:
        if select.select([reader], [], [], 0.1)[0]:
            shown += os.read(reader, 65536)
    started.wait()
    os.close(reader)
    os.close(terminal)
    assert shown.isascii()
    assert b"%|" in shown and b"tokens/s, ETA" in shown
    assert rb"\xe9\x1b[31m\U0001f600" in shown and b"\x1b[31m" not in shown


def test_a_pipe_gets_plain_lines(run, tmp_path):
    out = run("a", log_interval=5, verbose_log_steps=2).out
    assert [line.split()[1] for line in out.splitlines() if "tokens/s" in line] == ["1", "2", "5", "10", "12"]
    assert "%|" not in out
    losses = [record["loss"] for record in records(tmp_path / "a")]
    assert f"step 2 (17%) | loss {losses[1]:.4f} | lr" in out
    assert f"step 10 (83%) | loss {losses[9]:.4f} | mean loss of 5 steps {np.mean(losses[5:10]):.4f} |" in out

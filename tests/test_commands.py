"""What train.py does instead of training, the presets, and what it shows on a terminal."""

import json
import os
import pty
import shutil
import subprocess
import sys
import termios
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import ROOT, TINY, flags, records, summary

import train
from utils.commands import plot
from utils.commands.runs import read_run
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
    without_prompt = generate("a", "")
    if not model:
        assert generate("a", "", "--seed=2").out != without_prompt.out

    events = next((tmp_path / "a/runs").glob("*/events*")).read_bytes()
    assert events.count(b"valid/sample") == 2


def test_greedy_text_equals_full_recomputation_with_an_export(run, tmp_path):
    run("a", max_steps=150, lr=0.03, eval_interval=0)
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


def test_compare_finds_where_runs_part_and_tabulates_a_sweep(run, tmp_path):
    for name, lr in (("a", 0.01), ("b", 0.03), ("c", 0.001)):
        run(name, lr=lr)
    shutil.copytree(tmp_path / "a", tmp_path / "twin")
    (tmp_path / "twin/launches.jsonl").write_text("damaged\n")  # which must not stop a comparison
    out = run.command("--compare", "a", "twin").out
    assert "agree on all 12 steps" in out and "(equal)" in out and "code: the same" in out
    assert "twin/launches.jsonl cannot be read" in out
    with open(tmp_path / "b/code/train.py", "a") as file:
        file.write("# an edit\n")
    out = run.command("--compare", "a", "b").out
    assert "part at step 1: lr" in out and "lr: 0.01 | 0.03" in out and "+# an edit" in out
    header, *rows = (line.split() for line in run.command("--compare", "a", "b", "c").out.splitlines())
    assert header[:3] == ["run", "lr", "steps"] and [row[0] for row in rows] == ["b", "a", "c"]
    assert rows[0][3:5] == ["finished", f"{summary(tmp_path / 'b')['valid_bits_per_byte']:.4f}"]


def test_plot_marks_skips_resumes_and_restarts(run, tmp_path):
    for stop in (5, None):
        run("a", resume=True, stop_at_step=stop, edit="scale_loss({3: float('nan')})")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/config.yaml").write_text("relora_steps: 4\n")
    assert plot.marks(read_run(tmp_path / "a")) == {"skipped step": [3], "resume": [5], "ReLoRA restart": []}
    assert plot.marks(read_run(tmp_path / "b"))["ReLoRA restart"] == [4, 8, 12]
    legend = """
from matplotlib.figure import Figure
before(Figure, "savefig", lambda figure, _: print([text.get_text() for text in figure.legends[0].get_texts()]))
"""
    assert "['a', 'b', 'skipped step', 'resume', 'ReLoRA restart']" in run.command("--plot", "a", "b", edit=legend).out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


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


def test_an_ascii_terminal_gets_a_bar_and_escaped_text(tmp_path):
    (tmp_path / "text").write_text("é\x1b[31m😀 " * 300)
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    argv = [sys.executable, ROOT / "train.py", *flags(**TINY | {"data": "text", "max_steps": 100})]
    environment = os.environ | {"PYTHONIOENCODING": "ascii", "TQDM_MININTERVAL": "0"}
    with subprocess.Popen(argv, cwd=tmp_path, env=environment, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        try:
            while part := os.read(reader, 65536):
                shown += part
        except OSError:  # how Linux says that the other side has closed
            os.close(reader)
    assert process.returncode == 0 and shown.isascii()
    assert b"%|" in shown and b"tokens/s, ETA" in shown
    assert rb"\xe9\x1b[31m\U0001f600" in shown and b"\x1b[31m" not in shown


def test_a_pipe_gets_plain_lines(run, tmp_path):
    out = run("a", log_interval=5, verbose_log_steps=2).out
    assert [line.split()[1] for line in out.splitlines() if "tokens/s" in line] == ["1", "2", "5", "10", "12"]
    assert "%|" not in out
    losses = [record["loss"] for record in records(tmp_path / "a")]
    assert f"step 2 (17%) | loss {losses[1]:.4f} | lr" in out
    assert f"step 10 (83%) | loss {losses[9]:.4f} | mean loss of 5 steps {np.mean(losses[5:10]):.4f} |" in out

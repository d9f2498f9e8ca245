"""--verify_resume, --compare and assert_exact_resume find what differs."""

import json
import re
import runpy
import subprocess
import sys
from argparse import Namespace

import pytest
from helpers import ANY, FORKED_LAUNCHES, PRELUDE, ROOT, TINY, assert_same_run, flags

from utils.commands.verify import STEPS, _miniature
from utils.config.options import defaults
from utils.testing import assert_exact_resume

UNSAVED_AVERAGE = """
average = []
def follow():
    bias = g.state.model.vocabulary.out_biases[0].data
    average[:] = [0.9 * (average or [bias])[0] + 0.1 * bias]
before(train, "train_step", follow)
evaluate = evaluation.evaluate
def with_average(split):
    bias = g.state.model.vocabulary.out_biases[0]
    trained, bias.data = bias.data, (average or [bias.data])[0]
    record = evaluate(split)
    bias.data = trained
    return record
evaluation.evaluate = with_average
"""
# A count of the steps, which is used only `when`.
COUNTER = """
unsaved = []
def count():
    seen = {seen}
    seen.append(1)
    if {when}:
        g.state.model.r_w_bias.data += 0.01 * len(seen)
before(train, "train_step", count)
"""
AT_EPOCHS_END = "g.state.step and g.state.cursor % g.corpus.batches_per_epoch(g.options) == 0"

LONG_RUN = TINY | {"max_steps": 100_000, "batch_size": 1, "n_layer": 1}  # 84 steps an epoch, 500 between evaluations


def verify(run, edit, steps=None, code=0, base=LONG_RUN):
    return run.command("--verify_resume", *flags(**base, stop_at_step=steps), edit=edit + FORKED_LAUNCHES, code=code)


@pytest.mark.parametrize(
    ("edit", "steps", "message"),
    [
        (UNSAVED_AVERAGE, 6, "at step 4, in .*valid.*not saved"),
        (COUNTER.format(seen="unsaved", when="g.state.step % 10 == 9"), 10, "at step 10, in .*model[.].*not saved"),
        (COUNTER.format(seen="unsaved", when=AT_EPOCHS_END), 6, "at step 4, in .*model[.].*not saved"),
    ],
    ids=["an average that only evaluation uses", "every tenth step", "an epoch's end"],
)
def test_the_check_finds_unsaved_state_wherever_it_is_used(run, edit, steps, message):
    assert re.search(message, verify(run, edit, steps, code=1).err)


def test_the_check_scales_a_runs_intervals_down():
    o = Namespace(**defaults() | {"relora_steps": 300, "eval_interval": 500, "reset_every": 1000})
    scaled = _miniature(o, STEPS)
    wanted = {"max_steps": 24, "relora_steps": 8, "eval_interval": 4, "reset_every": 4, "max_epoch_batches": 12}
    assert wanted.items() <= scaled.items()


def test_the_check_runs_a_users_script_with_a_new_hash_seed_for_each_launch(tmp_path):
    edit = "in_step(1, lambda: g.state.keep('order', list(set('abcdefgh'))))"
    (tmp_path / "mine.py").write_text(f"{PRELUDE}\n{edit}\nraise SystemExit(train.main())")
    with pytest.raises(AssertionError, match="at step 1, in extra.order.*order of a set"):
        assert_exact_resume(*flags(**LONG_RUN, stop_at_step=2), script=tmp_path / "mine.py")


def test_the_example_test_passes_with_kept_state_and_says_what_it_did_not_cover(run, tmp_path, monkeypatch):
    def in_forks(command, **_):
        keeps = "before(train, 'train_step', lambda: g.state.keep('seen', []).append(1))"
        done = run.command(*command[2:], "--stop_at_step=4", edit=keeps + FORKED_LAUNCHES)
        assert "equal after each of 4 steps" in done.out and "max_epoch_batches=2" in done.out
        assert "not covered: what first happens after step 4" in done.out and not (tmp_path / "out").exists()
        return subprocess.CompletedProcess(command, 0, done.stdout, done.err)

    monkeypatch.setattr("utils.testing.subprocess", Namespace(run=in_forks))
    runpy.run_path(str(ROOT / "docs/examples/test_determinism.py"))["test_my_model_resumes_exactly"]()


def test_a_script_that_checks_nothing_fails(tmp_path):
    (tmp_path / "empty.py").touch()
    with pytest.raises(AssertionError, match="did not run the check"):
        assert_exact_resume(script=tmp_path / "empty.py")


def test_max_epoch_batches_repeats_the_start_of_each_row(run):
    watch = """
batch = lambda: g.corpus.train_batch(g.options, g.state.cursor)
before(train, "train_step", lambda: batch().first and print("begins", g.state.step))
"""
    out = run("a", max_epoch_batches=5, max_steps=None, epochs=3, edit=watch).out
    assert [line for line in out.splitlines() if "begins" in line] == ["begins 0", "begins 5", "begins 10"]
    assert "finished at step 15" in out


MINE = """
from docs.examples.lstm import LSTM
from models.sizes import WIDTH
from . import beside

class Mine(LSTM):
    def __init__(self, vocab_size):
        super().__init__(vocab_size, width=WIDTH)

    def forward(self, tokens, mems=None):
        if len(tokens) == 6:  # first in step 1
            import late
        return super().forward(tokens, mems)
"""


def test_each_file_of_the_users_that_a_run_imports_is_hashed_and_copied(run, tmp_path):
    (tmp_path / "models").mkdir()
    sources = {"mine.py": MINE, "sizes.py": "WIDTH = 8\n", "beside.py": "", "late.py": "", "unused.py": ""}
    for name, source in sources.items():
        (tmp_path / "models" / name).write_text(source)
    mine = {"base": ANY, "model": "models/mine.py:Mine"}
    run("a", **mine)
    run("b", stop_at_step=5, **mine)
    hashed = json.loads((tmp_path / "a/environment.json").read_text())["code"]
    assert {"mine.py", "models/sizes.py", "beside.py", "docs/examples/lstm.py"} <= hashed.keys()
    assert (tmp_path / "a/code/late.py").exists() and not list(tmp_path.glob("a/code/**/unused.py"))
    assert not [name for name in hashed if "site-packages" in name or "torch" in name]

    for name in ("sizes.py", "late.py"):
        (tmp_path / "models" / name).write_text(sources[name] + "# an edit\n")
    (tmp_path / "b/checkpoint-5/next-step.json").unlink()  # so that the hashes decide
    out = run("b", resume=True, stop_at_step=7, allow_other_bits=True, **mine).out
    assert "late.py was edited; models/sizes.py was edited" in out
    assert "b was resumed with an edited models/sizes.py" in run.command("--compare", "a", "b").out

    (tmp_path / "models").rename(tmp_path / "gone")
    copy = [sys.executable, "-E", "b/code/train.py", "--model=b/code/mine.py:Mine", "--resume", "--logdir=b"]
    subprocess.run(copy, cwd=tmp_path, check=True)
    assert_same_run(tmp_path / "a", tmp_path / "b")

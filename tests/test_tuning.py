"""The `auto` options."""

import json
import math
from argparse import Namespace

import pytest
import yaml
from helpers import assert_same_run, saved

from utils.errors import Refusal
from utils.run import range_test


def range_test_of(steps):
    return f"from utils.run import range_test\nrange_test.STEPS = {steps}\n"


def test_a_tuned_run_equals_one_given_the_printed_values(run, tmp_path):
    auto = dict.fromkeys(("lr", "batch_size", "micro_batch_size", "eval_batch_size"), "auto")
    out = run("tuned", workers=2, stop_at_step=0, check_model=True, edit=range_test_of(30), max_steps=4, **auto).out
    assert "tuned: " not in run("tuned", workers=2, resume=True, max_steps=4, **auto).out
    printed = dict(line.split()[1][2:].split("=") for line in out.splitlines() if line.startswith("tuned: "))
    run("by_hand", workers=2, max_steps=4, **printed)
    assert_same_run(tmp_path / "tuned", tmp_path / "by_hand")

    config = yaml.safe_load((tmp_path / "tuned/config.yaml").read_text())
    for name in auto:
        assert config[name] == saved(tmp_path / "tuned", 0)["options"][name] == float(printed[name])
    assert config["batch_size"] <= 1358 // 16 // 5  # a fifth of the training text's segments
    rates = [point["lr"] for point in json.loads((tmp_path / "tuned/lr_range_test.json").read_text())]
    assert rates == sorted(rates) and rates[0] < config["lr"] < rates[-1]


def test_fine_tuning_tunes_itself_too(run, job, tmp_path):
    auto = dict.fromkeys(("lr", "micro_batch_size", "eval_batch_size"), "auto")
    run("a", base=job, relora_steps=4, max_steps=5, edit=range_test_of(30), **auto)
    assert saved(tmp_path / "a")["resolved"]["batch_size"] == 2
    assert "tuned: " not in run.command("--config=a/config.yaml", "--logdir=b").out
    assert_same_run(tmp_path / "a", tmp_path / "b")


VALLEY = [{"lr": i, "loss": 2 + abs(i - 30) / 10} for i in range(50)]


def test_the_lowest_point_of_a_curve():
    assert 27 <= range_test.lowest_point([*VALLEY, {"lr": 50, "loss": math.nan}]) <= 30
    assert range_test.lowest_point(VALLEY[:3]) is None


@pytest.mark.parametrize(("curve", "message"), [(VALLEY[30:], "no rate lowered the loss"), (VALLEY, "below --eta_min")])
def test_a_range_test_without_a_usable_rate_is_refused(monkeypatch, curve, message):
    monkeypatch.setattr(range_test, "measure", lambda *_: curve)
    monkeypatch.setattr(range_test.g, "options", Namespace(eta_min=20), raising=False)
    with pytest.raises(Refusal, match=message):
        range_test.find_rate(None, None)


def test_on_the_cpu_a_memory_budget_ends_the_search(run):
    edit = """
from utils import memory
from utils.run import tuning
peaks = [100]  # a row takes 10 in training, and 1 in an evaluation
tuning.probe = lambda rows, training: peaks.append(100 + rows * (10 if training else 1)) or 1.0
memory.peak = lambda device: max(peaks)
before(tuning, "tune", lambda *_: setattr(memory, "capacity", lambda device: 2 * 139))
"""
    out = run("a", micro_batch_size="auto", eval_batch_size="auto", stop_at_step=0, edit=edit).out
    assert "--micro_batch_size=2 (more would pass the memory budget)" in out and "--eval_batch_size=4 (" in out


# A mock GPU for tuning.py. It holds the state's real tensors, and each row of a pass takes as much as the weights.
A_GPU = """
import sys
from utils import memory
from utils.run import tuning
from utils.run.checkpoint import leaves

class Run:
    device = torch.device("cuda:0")
    __getattr__ = lambda self, name: getattr(g, name)

def weights():
    return sum(p.nbytes for p in g.state.model.parameters())

def probe(rows, training):
    moments = sum(t.nbytes for _, t in leaves(g.state.optimizer.state_dict()["state"]) if torch.is_tensor(t))
    peaks.append(2 * weights() + moments + rows * weights())
    return 1.0

def stop():
    sys.stdout.flush()
    os._exit(0)

peaks = []
tuning.g, tuning.probe = Run(), probe
torch.cuda.reset_peak_memory_stats = lambda device: peaks.clear()
torch.cuda.max_memory_allocated = lambda device: max(peaks, default=0)
before(tuning, "tune", lambda *_: setattr(memory, "capacity", lambda device: 12.9 * weights() / 0.9))
tune_evaluation = tuning.tune_evaluation
tuning.tune_evaluation = lambda: (tune_evaluation(), stop())
"""


@pytest.mark.parametrize(
    ("changes", "rows"),
    [
        ({}, 8),  # weights, gradients, two moments and eight rows are twelve times the weights, and 12.9 fit
        ({"optim": "adam", "ema": 0.9}, 4),  # which makes its moments in its first step
        ({"exact_reduce": True}, 4),
        ({"workers": 2}, 4),
        ({"mem_len": 24}, 4),
    ],
    ids=str,
)
def test_on_a_gpu_a_tuned_batch_leaves_room_for_the_rest_of_the_run(run, changes, rows):
    settings = {"batch_size": 32, "mem_len": 0, "micro_batch_size": "auto", "eval_batch_size": "auto"}
    out = run("a", edit=A_GPU, eval_rows=None, **settings | changes).out
    assert f"--micro_batch_size={rows} ({2 * rows} rows do not fit" in out
    assert f"--eval_batch_size={rows} ({2 * rows} rows do not fit" in out  # after a try that filled the memory

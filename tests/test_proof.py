"""A resume shows that it computes what the last launch computed, or it does not go on."""

import json
import os
import random
import shlex
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ANY, ROOT, TINY, assert_same_run, flags, killed_in, records, saved_steps, summary

import train
from utils import g
from utils.run import checkpoint
from utils.run.gradients import checksum

RESUME = "--resume", "--logdir=a"
MODEL = """
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)

    def forward(self, tokens):
        return self.head(nn.functional.gelu(self.embedding(tokens)))
"""
MINE = ANY | {"model": "mine.py:Net"}
STOPS = {
    "killed": {"save_interval": 4, **killed_in(7)},
    "paused": {"stop_at_step": 4},
    "signalled": {"code": 143, "edit": "in_step(4, lambda: send(signal.SIGTERM))"},
}


def content(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refused(run, *more, edit=""):
    """The message of a resume that is refused, and that leaves the folder as it was."""
    before = content(run.folder / "a")
    message = run.command(*RESUME, *more, code=2, edit=edit).err
    assert content(run.folder / "a") == before and "--allow_other_bits" in message
    return message


def one_ulp(step):
    """An edit in which one call of one kernel gives one element that is wrong in its last bit."""
    return f"""
def wrong(grad):
    grad = grad.clone()
    grad[0, 0] = grad[0, 0].nextafter(torch.tensor(9.0))
    return grad if g.state.step + 1 == {step} else None
in_step({step}, lambda: g.state.model.layers[1].ff.up.weight.register_hook(wrong))
"""


@pytest.mark.parametrize("stop", STOPS)
def test_an_edit_is_refused_if_it_changes_a_bit_and_only_then(run, tmp_path, stop):
    (tmp_path / "mine.py").write_text(MODEL)
    run("straight", base=MINE)
    run("a", base=MINE, **STOPS[stop])
    (tmp_path / "mine.py").write_text(MODEL.replace("gelu", "relu"))
    message = refused(run, "--model=mine.py:Net")
    assert "step 5 differs" in message and "the gradient of embedding.weight" in message
    assert "mine.py was edited" in message

    (tmp_path / "mine.py").write_text(f"# a comment\n{MODEL}")
    done = run.command(*RESUME, "--model=mine.py:Net")
    assert done.out.count("this resume is exact") == 1 and "warning" not in done.out + done.err
    assert_same_run(tmp_path / "straight", tmp_path / "a")
    assert summary(tmp_path / "a")["exact"] is True


def test_other_kernels_are_refused(run, tmp_path):
    variable = "MKL_CBWR=COMPATIBLE"
    if not torch.backends.mkl.is_available():
        pytest.skip("this build of torch has only one set of kernels")
    run("a", stop_at_step=4, d_model=64)
    name, value = variable.split("=")
    command = [sys.executable, ROOT / "train.py", *RESUME]  # the variables are read as torch starts
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {name: value}, capture_output=True, text=True)
    assert done.returncode == 2 and "step 5 differs" in done.stderr and variable in done.stderr


def test_another_number_of_workers_is_refused_by_all_of_them(run, tmp_path):
    run("a", micro_batch_size=1, workers=2, save_interval=4, stop_at_step=4)
    assert "workers 2 → 1" in refused(run)
    before = content(tmp_path / "a")
    run("a", workers=3, resume=True, code=2)
    assert content(tmp_path / "a") == before


def test_an_edit_of_the_optimizer_is_refused_though_the_gradient_is_the_same(run):
    run("a", stop_at_step=4)
    message = refused(run, edit="in_step(5, lambda: g.state.optimizer.param_groups[0].update(eps=1e-3))")
    assert "step 5 differs from the last launch's: first in model." in message


@pytest.mark.parametrize("saves", [{"save_interval": 4}, {}], ids=["from a checkpoint", "from the start"])
def test_a_fault_in_one_kernel_call_is_caught_by_the_resume_that_repeats_its_step(run, saves):
    run("a", **saves, code=-9, edit=one_ulp(6) + "in_step(8, kill_once_saved)")
    message = refused(run)
    assert "step 6 differs" in message and "grad_checksum" in message and "faulty machine" in message


def test_a_checkpoint_that_falls_due_waits_for_the_proof(run, tmp_path):
    run("straight")
    run("a", save_interval=4, **killed_in(11))
    (tmp_path / "a/checkpoint-8/state.pt").write_bytes(b"damaged")
    assert "step 10 differs" in refused(run, edit=one_ulp(10))
    assert "steps 5 to 10 have the bits" in run.command(*RESUME).out
    assert saved_steps(tmp_path / "a") == [4, 8, 12]
    assert_same_run(tmp_path / "straight", tmp_path / "a")


def test_steps_are_still_compared_once_a_second_save_has_had_to_change_the_folder(run, tmp_path):
    run("a", **killed_in(11))
    for _ in range(2):
        assert "step 9 differs" in run.command(*RESUME, "--save_interval=2", edit=one_ulp(9), code=2).err
    run.command(*RESUME, "--save_interval=2", "--allow_other_bits", edit=one_ulp(9))
    assert summary(tmp_path / "a")["exact"] is False


def test_a_repeated_evaluation_is_compared(run):
    run("a", eval_interval=4, save_interval=2, lr=0.0, **killed_in(10))  # with no new best, 8 is not saved again
    (run.folder / "a/checkpoint-8/state.pt").unlink()
    edit = "evaluate = evaluation.evaluate\nevaluation.evaluate = lambda split: evaluate(split) | {'loss': 1.0}"
    assert "step 8 differs from the last launch's: in the evaluation on valid" in refused(run, edit=edit)


def test_allow_other_bits_goes_on_is_inherited_and_shows(run, tmp_path):
    run("straight")
    run("a", stop_at_step=2)
    run.command(*RESUME, "--allow_other_bits", "--stop_at_step=4")
    assert summary(tmp_path / "a")["exact"] is True  # the flag alone changes no bit
    out = run.command(*RESUME, code=-9, edit=one_ulp(5) + "in_step(7, kill_once_saved)").out
    assert "warning: step 5 differs" in out
    assert "this resume is exact" in run.command(*RESUME, edit=one_ulp(5)).out
    assert summary(tmp_path / "a")["exact"] is False
    assert "a is not exact" in run.command("--compare", "straight", "a").out


@pytest.mark.parametrize(("stop", "change"), [("killed", "--lr=0.001"), ("paused", "--dropout=0.3")])
def test_a_change_of_options_needs_no_flag_and_hides_no_other_change(run, tmp_path, stop, change):
    run("a", **STOPS[stop])
    other_machine = "from utils.run import environment\nenvironment.hardware = lambda device: 'another'\n"
    assert "→ another" in refused(run, change, edit=other_machine + one_ulp(5))
    done = run.command(*RESUME, change, edit=other_machine if "lr" in change else "")
    assert "warning" not in done.out and summary(tmp_path / "a")["exact"] is True


def test_an_option_excuses_only_what_it_can_change(run):
    run("a", stop_at_step=4, scheduler="constant")
    assert "step 5 differs" in refused(run, "--max_steps=20", "--eval_interval=5", "--wd=0.1", edit=one_ulp(5))
    other_update = "in_step(5, lambda: g.state.optimizer.param_groups[0].update(eps=1e-3))"
    assert "step 5 differs" in refused(run, "--max_steps=20", "--top_k=3", edit=other_update)
    assert "step 5 has the gradient" in run.command(*RESUME, "--wd=0.1").out


def test_a_finished_run_keeps_its_scores_whatever_resumes_it(run, tmp_path):
    run("a")
    before = {name: (tmp_path / "a" / name).read_text() for name in ("metrics.jsonl", "summary.json")}
    run.command(*RESUME, edit="before(evaluation, 'score', lambda *_: g.state.model.r_w_bias.data.add_(1))")
    assert before == {name: (tmp_path / "a" / name).read_text() for name in before}

    run.command(*RESUME, "--lr=0.5", code=-9, edit="before(evaluation, 'score', lambda *_: send(9))")  # it scores anew
    run.command(*RESUME)
    assert before["metrics.jsonl"] == (tmp_path / "a/metrics.jsonl").read_text()


def test_a_put_off_evaluation_excuses_no_gradient_and_hides_no_edit(run, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    run("a", base=MINE, eval_interval=4, **STOPS["signalled"])
    (tmp_path / "mine.py").write_text(MODEL.replace("gelu", "relu"))
    assert "step 5 differs" in refused(run, "--model=mine.py:Net")
    (tmp_path / "a/checkpoint-4/next-step.json").unlink()
    run.command(*RESUME, "--model=mine.py:Net", "--stop_at_step=4")  # which evaluates, and saves again
    assert "mine.py was edited" in refused(run, "--model=mine.py:Net")


def test_a_script_cannot_go_on_from_a_refused_step(run):
    run("a", stop_at_step=4)
    script = f"""
import pytest
g.args = train.parse_args({list(RESUME)})
train.setup()
for message in ("step 5 differs", "Call setup"):
    with pytest.raises(ValueError, match=message):
        train.main_loop(new=False)
raise SystemExit
"""
    run.command(edit=one_ulp(5) + script)


def test_a_finished_run_proves_itself_when_it_is_extended(run):
    run("a", max_steps=4)
    assert "this resume is exact: step 5" in run.command(*RESUME, "--max_steps=6").out


def test_with_nothing_to_compare_the_conditions_decide(run, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    run("a", base=MINE, save_interval=4, **killed_in(5))
    (tmp_path / "mine.py").write_text(f"# a comment\n{MODEL}")
    message = refused(run, "--model=mine.py:Net")
    assert "no step to compare" in message and "mine.py was edited" in message
    (tmp_path / "mine.py").write_text(MODEL)
    assert "no step to compare" in run.command(*RESUME, "--model=mine.py:Net").out


def test_a_launch_that_takes_no_step_leaves_the_evidence_to_the_next(run):
    run("a", stop_at_step=4)
    run.command(*RESUME, "--stop_at_step=4", edit=one_ulp(5))
    assert "step 5 differs" in refused(run, edit=one_ulp(5))


def test_a_plateau_in_an_evaluation_that_a_signal_put_off_is_no_difference(run, tmp_path):
    plateau = {"eval_interval": 2, "lr": 0.0, "patience": 0, "increase_batch_on_plateau": 1}
    run("straight", **plateau)
    run("a", **plateau, code=143, edit="before(evaluation, 'evaluate', lambda *_: g.state.step == 4 and send(15))")
    run.command(*RESUME)
    assert_same_run(tmp_path / "straight", tmp_path / "a")
    tokens = [record["tokens"] for record in records(tmp_path / "a")]
    assert tokens[4] - tokens[3] == 2 * tokens[0]


def test_a_signals_save_does_not_wait_for_the_spare_step(run, tmp_path):
    run("a", code=-9, edit=f"in_step(4, lambda: send({signal.SIGTERM}))\nin_step(5, lambda: send(9))")
    assert saved_steps(tmp_path / "a") == [4]


def test_a_launch_computes_one_step_more_than_it_logs(run, tmp_path):
    count = "before(train, 'train_step', lambda: os.write(1, b'<step>'))\n"
    assert run("a", save_interval=4, code=-9, edit="in_step(8, kill_once_saved)\n" + count).out.count("<step>") == 8
    assert run.command(*RESUME, "--stop_at_step=9", edit=count).out.count("<step>") == 5 + 1
    assert run.command(*RESUME, edit=count).out.count("<step>") == 3 + 1


def test_an_error_in_one_workers_spare_step_does_not_spoil_the_run(run, tmp_path):
    run("straight", workers=2, max_steps=3)
    edit = "before(train.optim, 'set_rate', lambda *_: g.state.step == 3 and g.workers.is_main and 1 / 0)"
    assert "ZeroDivisionError" in run("a", workers=2, max_steps=3, edit=edit).out
    assert_same_run(tmp_path / "straight", tmp_path / "a")


def test_the_spare_step_leaves_no_trace_in_what_a_script_holds(run, tmp_path):
    script = f"""
from utils.run.checkpoint import fingerprint

def go(stops):
    g.args = train.parse_args({flags(**TINY, optim="adamw", ema=0.9)} + [f"--logdir=run{{len(stops)}}"])
    train.setup()
    group, kept = g.state.optimizer.param_groups[0], g.state.keep("mine", {{"sum": torch.zeros(()), "steps": []}})

    def hook(*_):
        kept["sum"] += torch.rand(())
        kept["steps"].append(g.state.step)
        group["lr_scale"] *= 0.9
        with open(g.logdir / "mine.txt", "a") as file:
            print(g.state.step, file=file)

    g.state.optimizer.register_step_post_hook(hook)
    losses = []
    for g.options.stop_at_step in stops:
        losses += train.main_loop(new=False)
    assert kept["steps"] == list(range(12)) == list(map(int, (g.logdir / "mine.txt").read_text().split()))
    assert float(g.reducer.norm()) == last_norm[12]
    return losses, fingerprint(g.state.state_dict())

last_norm = {{}}
after_step(12, lambda: last_norm.update({{12: float(g.reducer.norm())}}))
assert go([None]) == go([3, 7, None])
raise SystemExit
"""
    run("unused", edit=script)


WRAPPER = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import train
from utils import g

def train_step(step=train.train_step):
    g.state.optimizer.param_groups[0]["lr_scale"] = 0.9**g.state.step
    return step()

train.train_step = train_step
sys.exit(train.main())
"""


def test_a_wrappers_run_is_resumed_by_the_wrapper(run, tmp_path):
    def python(*words):
        return subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True, check=True).stdout

    (tmp_path / "wrapper.py").write_text(WRAPPER)
    out = python("wrapper.py", *flags(**TINY, logdir="a", stop_at_step=4))
    assert "script wrapper.py → train.py" in refused(run)
    advised = shlex.split(out.partition("to go on: ")[2].splitlines()[0])
    assert advised[:2] == ["python", "wrapper.py"] and "this resume is exact" in python(*advised[1:])


@pytest.mark.parametrize("damage", [b"", b"[]"])
def test_a_damaged_next_step_file_counts_as_none(run, tmp_path, damage):
    run("a", stop_at_step=11)
    (tmp_path / "a/checkpoint-11/next-step.json").write_bytes(damage)
    assert "no step to compare" in run.command(*RESUME).out


def test_a_checksum_shows_the_last_bit_but_not_the_order_or_the_sign_of_zero():
    x = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    assert checksum([x]) == checksum([x.flip(0)[:300], x[:700].view(7, 100).T, torch.tensor(-0.0)])
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        y = x.to(dtype, copy=True)
        y[5] = y[5].nextafter(torch.tensor(9.0, dtype=dtype))
        assert checksum([y]) != checksum([x.to(dtype)])


def callers_settings():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return generators, torch.are_deterministic_algorithms_enabled(), torch.get_num_threads()


@pytest.mark.parametrize("call", ["main", "main_loop"])
def test_the_caller_keeps_its_generators_and_settings_and_the_state_its_own(tmp_path, call):
    vars(g).pop("state", None)
    torch.use_deterministic_algorithms(False)
    argv = flags(**TINY | {"logdir": tmp_path / "a", "threads": torch.get_num_threads() + 1, "max_steps": 2})
    before = callers_settings()
    g.args = train.parse_args(argv)
    assert train.main(argv) == 0 if call == "main" else train.main_loop()
    assert callers_settings() == before

    train.save_state(g.state, tmp_path / "state.pt")
    loaded = train.load_state(tmp_path / "state.pt")
    assert callers_settings() == before
    of_run = checkpoint.read(tmp_path / "a/checkpoint-2/state.pt")["random"]
    assert checkpoint.digest(loaded.state_dict()["random"]) == checkpoint.digest(of_run)


def test_a_script_goes_on_after_main_with_the_runs_generators(run, tmp_path):
    noise = "before(train.optim, 'set_rate', lambda *_: g.reducer.grads()[0].add_(torch.rand(())))\n"
    run("straight", edit=noise)
    script = f"""
train.main({flags(**TINY, logdir="a", stop_at_step=4)})
torch.rand(3)
g.options.stop_at_step = None
train.main_loop(new=False)
raise SystemExit
"""
    run("unused", edit=noise + script)
    assert records(tmp_path / "a") == records(tmp_path / "straight")
    assert json.loads((tmp_path / "a/launches.jsonl").read_text().splitlines()[-1])["exact"] is True

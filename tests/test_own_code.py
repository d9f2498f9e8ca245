"""An optimizer, a schedule, a task or an objective in a user's file gets all that the built-in ones get."""

import re
import shlex
import shutil

import pytest
import torch
from helpers import (
    ANY,
    FORKED_LAUNCHES,
    GPT,
    ROOT,
    TINY,
    assert_equal,
    assert_same_run,
    assert_same_training,
    flags,
    killed_in,
    launch_options,
    records,
    saved,
    summary,
)
from safetensors.torch import load_file, save_file

import train
from benchmarks.common import start_run
from docs.examples.gpt import GPT as Teacher
from utils import g
from utils.errors import Refusal
from utils.run import evaluation

EXAMPLES = ROOT / "docs/examples"
CHECKED = TINY | {"check_model": None}
TASK = CHECKED | {"data": f"{EXAMPLES}/copy_task.py:copy", "vocab_size": 11, "mem_len": None, "max_eval_steps": 3}
SCHEDULE = {"scheduler": f"{EXAMPLES}/schedule.py:sqrt_cooldown", "warmup_steps": None}
SCHEDULE_FREE = CHECKED | {"optim": "schedulefree:AdamWScheduleFree", "lr": 0.01, "scheduler": "constant"}
LION = {"optim": f"{EXAMPLES}/lion.py:Lion", "optim_args": "{betas: [0.8, 0.9]}", "wd": 0.1}
MASKED = ANY | {"model": f"{EXAMPLES}/masked.py:Masked", "model_args": "{width: 64}", "threads": 2}
DISTIL = ANY | {"model": f"{EXAMPLES}/distil.py:Distil", "model_args": "{teacher: ., width: 16}"}
RUNS = {
    "a task, Lion and a schedule": TASK | {"data_args": "{symbols: 5}"} | LION | SCHEDULE,
    "masked, with torch's": MASKED | {"optim": "torch.optim:RMSprop"},
    "distilled, with pytorch-optimizer's": DISTIL | {"optim": "pytorch_optimizer:SOAP"},
}


@pytest.mark.parametrize("name", ["lion", "schedule", "copy_task", "masked", "distil"])
def test_an_example_is_short_and_imports_nothing_of_ours(name):
    source = (EXAMPLES / f"{name}.py").read_text()
    assert len(source.splitlines()) < 30 and not re.search(r"(from|import) (samebits|utils|train)", source)


@pytest.mark.parametrize("name", RUNS)
def test_each_example_trains_and_survives_a_kill(run, tmp_path, name):
    save_file({k: v.clone() for k, v in Teacher(256).state_dict().items()}, tmp_path / "model.safetensors")
    job = {"base": RUNS[name], "max_steps": 8, "eval_interval": 4, "save_interval": 3, "resume": True}
    run("straight", **job)
    run("broken", **job, **killed_in(6), check_model=False)
    assert "this resume is exact" in run("broken", **job, check_model=False).out
    assert_same_run(tmp_path / "straight", tmp_path / "broken")
    first, last = records(tmp_path / "broken", "valid")
    assert last["loss"] < first["loss"] and summary(tmp_path / "broken")["valid_accuracy"] == last["accuracy"]


def test_the_copy_task_is_learnt(run, tmp_path):
    task = "--vocab_size=11", "--tgt_len=8", "--n_layer=2", "--d_model=32", "--max_steps=250", "--threads=1"
    run.command(f"--data={TASK['data']}", *task, "--logdir=a")
    assert summary(tmp_path / "a")["valid_accuracy"] >= 0.99


# All four in one file. It seeds and draws as it is imported, and leaves a trace.
EVERYTHING = """
import numpy as np, torch
from torch import nn
from .lion import Lion

open("ran", "a").write("once ")
torch.manual_seed(0)
TABLE = np.random.permutation(7)

def decay(done, total):
    return 1 - done / total

def lookup(rng, rows, length, split, number, shift=0):
    inputs = rng.integers(7, size=(rows, length))
    return inputs, torch.tensor(np.where(inputs == 0, -100, TABLE[(inputs + shift) % 7]))

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)

    def forward(self, tokens, targets=None):
        logits = self.head(self.table(tokens))
        if targets is None:
            return logits
        loss = nn.functional.cross_entropy((logits + torch.rand_like(logits)).mT, targets, label_smoothing=0.1)
        return {"logits": logits, "loss": loss, "metrics": {"spread": logits.std(), "rows": len(tokens)}}
"""
CODE = {"model": "all.py:Net", "optim": "all.py:Lion", "scheduler": "all.py:decay", "data": "all.py:lookup"}
ALL = ANY | CODE | {"vocab_size": 7, "warmup_steps": None, "lr": 0.01, "max_eval_steps": 3, "eval_interval": 4}


@pytest.fixture
def everything(tmp_path):
    shutil.copy(EXAMPLES / "lion.py", tmp_path)
    (tmp_path / "all.py").write_text(EVERYTHING)
    return flags(**CODE)


def test_all_four_have_the_same_bits_on_any_number_of_workers(run, tmp_path, everything):
    exact = {"base": ALL, "exact_reduce": True, "micro_batch_size": 4, "resume": True, "save_interval": 3}
    run("a", **exact)
    assert (tmp_path / "ran").read_text() == "once "
    run("b", workers=3, stop_at_step=5, check_model=False, **exact)  # one of them is idle
    run("b", **exact)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    step, scores = records(tmp_path / "a")[0], records(tmp_path / "a", "valid")[0]
    assert 2 < step["rows"] < 4 and scores["rows"] == 4 and step["spread"] > 0 < scores["spread"]
    assert step["lr"] == 0.01 and records(tmp_path / "a")[6]["lr"] == 0.005


def test_all_four_resume_exactly_under_ddp(run, everything):
    run.resumes_exactly([3], base=ALL, workers=2, check_model=False)


def test_all_four_pass_the_check_of_a_resume(run, everything):
    argv = flags(**ALL | {"check_model": False}, stop_at_step=4)
    assert "resume is exact" in run.command(*argv, "--verify_resume", edit=FORKED_LAUNCHES).out


def test_all_four_can_be_revisited_scored_and_compared(run, tmp_path, everything):
    run("a", base=ALL, data_args="{shift: 1}", eval_rows=4)
    assert (tmp_path / "a/code/all.py").read_text() == EVERYTHING and (tmp_path / "a/code/lion.py").exists()
    copies = [flag.replace("all.py", "a/code/all.py") for flag in everything]
    assert "the replay is exact" in run.command("--replay=a", *copies).out
    skip = run.command("--inspect=a", "--at_step=7", *copies).out.partition("without this step: ")[2]
    run.command(*shlex.split(skip)[2:], "--logdir=branch")
    assert [line["step"] for line in records(tmp_path / "branch") if line["skipped"]] == [7]

    run.command("--init_from=a", "--eval", "--max_eval_steps=3", "--logdir=scored", copies[0], copies[3])
    for name in ("valid_loss", "valid_accuracy", "valid_spread"):
        assert summary(tmp_path / "scored")[name] == summary(tmp_path / "a")[name]
    sgd = {"optim": "torch.optim:SGD", "optim_args": "{momentum: 0.5}"}
    run("other", base=ALL | sgd, data_args="{shift: 1}", eval_rows=4, seed=2, check_model=False)
    *_, header, first, second = run.command("--compare", "a", "other").out.splitlines()
    assert {"optim", "optim_args.momentum"} <= set(header.split())
    assert "all.py:Lion" in first and "torch.optim:SGD" in second


def test_no_code_runs_unless_the_launch_names_it(run, tmp_path, everything, monkeypatch):
    def refusal(*words):
        with pytest.raises(Refusal) as caught:
            launch_options(*words)
        return str(caught.value)

    paused = run("a", base=ALL, stop_at_step=5, max_steps=6, check_model=False)
    (tmp_path / "ran").unlink()
    monkeypatch.chdir(tmp_path)
    commands = "--resume --logdir=a", "--config=a/config.yaml", "--load_state_fn=a/checkpoint-5"
    for command, flag in zip(commands, everything, strict=False):
        others = [other for other in everything if other != flag]
        asked_for = refusal(*command.split(), *others).partition("If you trust it, add ")[2]
        assert asked_for.strip() == flag.replace("all.py", str(tmp_path / "all.py"))
    assert "add --optim=" in refusal("--resume", "--logdir=a", *everything, "--optim=none")
    assert "add --data=" in refusal("--init_from=a", "--eval", everything[0])
    assert "holds no run" in run.command("--resume", "--logdir=typo", *everything, code=2).err
    assert "add --data=" in run.command("--replay=a", *everything[:3], code=2).err
    assert "add --scheduler=" in run.command("--branch_from=a", *everything, "--scheduler=cosine", code=2).err
    with pytest.raises(Refusal, match="pass optim="):
        train.load_state(tmp_path / "a/checkpoint-5/state.pt", model=torch.nn.Embedding, optim="adam")
    (tmp_path / "net.py").write_text(EVERYTHING.replace('open("ran", "a").write("once ")', ""))
    run.command("--init_from=a", "--generate=1", "--max_new_tokens=2", "--model=net.py:Net")
    run.command("--init_from=a", "--eval", "--model=net.py:Net", "--data=net.py:lookup")
    assert not (tmp_path / "ran").exists()

    run.command(*shlex.split(paused.out.partition("to go on: ")[2].splitlines()[0])[2:])
    assert summary(tmp_path / "a")["status"] == "finished"
    (tmp_path / "all.py").write_text(EVERYTHING.replace("permutation(7)", "permutation(7)[::-1]"))
    assert "the task was edited" in run.command("--resume", "--logdir=a", *everything, code=2).err


ENDING = "def ending(done, total): return sqrt_cooldown(done, total) if done < 8 else 0.1"


def test_a_resume_may_take_up_a_schedule_and_change_optim_args(run, tmp_path):
    run("a", **LION, stop_at_step=5)
    again = f"--optim={LION['optim']}", f"--scheduler={SCHEDULE['scheduler']}"
    run.command("--resume", "--logdir=a", *again, "--optim_args={betas: [0.5, 0.6]}")
    assert saved(tmp_path / "a")["optimizer"]["param_groups"][0]["betas"] == (0.5, 0.6)
    assert [line["lr"] for line in records(tmp_path / "a")][5:10] == [1e-3] * 5
    run.command("--config=a/config.yaml", "--logdir=b", *again)
    assert_same_run(tmp_path / "a", tmp_path / "b")

    (tmp_path / "more.py").write_text("from docs.examples.schedule import sqrt_cooldown\n" + ENDING)
    another = again[0], "--scheduler=more.py:ending"
    assert "--branch_from this run" in run.command("--resume", "--logdir=a", *another, code=2).err
    run.command("--branch_from=a", "--at_step=8", "--logdir=c", *another)
    assert [line["lr"] for line in records(tmp_path / "c")] == [1e-4] * 4
    assert "--optim cannot change" in run.command("--branch_from=a", *again, "--optim=torch.optim:SGD", code=2).err


def test_a_schedule_free_run_survives_a_kill_and_is_judged_by_its_evaluation_weights(run, tmp_path):
    run("a", base=SCHEDULE_FREE, eval_interval=0)
    watched = SCHEDULE_FREE | {"eval_interval": 3, "save_interval": 2, "resume": True, "check_model": False}
    run("watched", base=watched, **killed_in(8))
    assert "this resume is exact" in run("watched", base=watched).out
    assert_same_training(tmp_path / "a", tmp_path / "watched")
    assert_equal(saved(tmp_path / "a")["eval_weights"], saved(tmp_path / "watched")["eval_weights"])
    assert saved(tmp_path / "a")["environment"]["versions"]["schedulefree"] == "1.4.1"

    state = train.load_state(tmp_path / "a/checkpoint-12/state.pt", optim=SCHEDULE_FREE["optim"])
    trained = state.model.r_w_bias.clone()
    state.optimizer.eval()
    assert not torch.equal(state.model.r_w_bias, trained)
    without_library = "import sys; sys.modules['schedulefree'] = None"
    run.command("--init_from=a", "--export=out", edit=without_library)
    assert_equal(load_file(tmp_path / "out/model.safetensors"), dict(state.model.state_dict()))
    run.command("--init_from=a", "--eval", "--logdir=scored", edit=without_library)
    assert summary(tmp_path / "scored")["valid_loss"] == pytest.approx(summary(tmp_path / "a")["valid_loss"], abs=1e-6)


def test_from_python_an_option_is_the_object_itself(run, tmp_path, everything):
    run("named", base=ALL)
    edit = f"""
import functools, sys; sys.path.insert(0, ".")
cell = {{"__name__": "__main__"}}
from utils.randomness import keyed
with keyed(torch.device("cpu"), "import"):
    exec(open("all.py").read().replace("from .lion", "from lion"), cell)
g.args = train.parse_args({flags(**ALL | dict.fromkeys(CODE), logdir="a", resume=True)})
g.args.model, g.args.optim, g.args.data = cell["Net"], functools.partial(cell["Lion"]), cell["lookup"]
g.args.scheduler = lambda done, total: 1 - done / total
g.args.stop_at_step = 5
train.main_loop()
assert train.load_state("a/checkpoint-5/state.pt").step == 5
os._exit(7)
"""
    run.command(edit=edit, code=7)
    assert "data: __main__:lookup" in (tmp_path / "a/config.yaml").read_text()
    run.command("--resume", "--logdir=a", *everything)  # the cell has become a file
    assert_same_run(tmp_path / "named", tmp_path / "a")


# What is refused before step 1. These runs are only set up, in this process.


def set_up(tmp_path, source, base=CHECKED, **changes):
    (tmp_path / "mine.py").write_text(f"import itertools, random, numpy as np, torch\n{source}")
    named = {name: f"{tmp_path}/mine.py{value}" for name, value in changes.items() if str(value).startswith(":")}
    vars(g).pop("state", None)
    start_run(*flags(**base | changes | named))


OPTIMIZER = """
class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr, **_):
        super().__init__(params, {{"lr": lr}})
        self.lr, self.count = lr, 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                {}

def matrices(groups, lr): return torch.optim.SGD(groups[:1], lr)
def fixed(groups, lr): return torch.optim.SGD(groups, 0.1)
def decaying(groups, lr): return torch.optim.SGD(groups, lr, weight_decay=0.1)

class Stale:
    def __init__(self, groups, lr):
        inner = torch.optim.SGD(groups, lr)
        self.param_groups, self.step = inner.param_groups, inner.step
        self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

class Flat(torch.optim.SGD):
    def state_dict(self): return dict()
"""
SGD = "p -= group['lr'] * p.grad"


@pytest.mark.parametrize(
    ("update", "changes", "message"),
    [
        (f"{SGD}; self.count += 1", {}, "differs after a resume, in self.count"),
        (SGD, {"optim": ":Stale"}, "differs after a resume, in the weights"),
        (SGD, {"optim": ":Flat"}, "a state_dict.. like torch.optim's: KeyError"),
        (SGD, {"optim": ":matrices"}, "has no group with .*bias"),
        (SGD, {"optim": ":fixed"}, "--lr would have no effect"),
        (SGD, {"optim": ":decaying"}, "Give it as --wd"),
        ("p -= self.lr * p.grad", {}, r'never reads group\["lr"\]'),
        (SGD, {"wd": 0.1}, 'never reads the "weight_decay"'),
        (f"{SGD}; self.state[p]['seen'] = {{1}}", {}, "is a set, which a checkpoint cannot hold"),
        ("p -= p.grad.sum(1)", {}, r"fails in a trial.*mine.py, line 12"),
        (SGD, {"optim_args": "{lr: 1}"}, "Give it as --lr"),
        (SGD, {"optim_args": "{weight_decay: 1}", "wd": 0.1}, "both set the weight decay"),
        (SGD, {"adam_beta1": 0.5}, "--adam_beta1: .* --optim_args"),
        (SGD, {"optim": ":Yours"}, "no class or function Yours. It has: Mine"),
        (SGD, {"optim": "torch.optim:SGD", "optim_args": "{momentun: 1}"}, r"SGD\(.*momentun=1\) fails"),
        (SGD, {"optim": "nothing_like_it:SGD"}, "cannot be imported.*Install it"),
        (SGD, {"optim": "adam", "optim_args": "{eps: 1}"}, "--optim_args: .* adam takes flags"),
        (SGD, {"optim": "lion.py"}, "one of lamb, .* FILE.py:NAME"),
    ],
)
def test_a_bad_optimizer_is_refused(tmp_path, update, changes, message):
    with pytest.raises(Refusal, match=message):
        set_up(tmp_path, OPTIMIZER.format(update), **{"optim": ":Mine"} | changes)


def test_an_optimizers_state_keeps_its_types_and_the_trial_leaves_no_trace(tmp_path):
    update = f"{SGD} * self.state[p].setdefault('m', [torch.rand_like(p).bfloat16()])[0].mul_(0.9)"
    states = []
    for is_checked in (True, False):
        set_up(tmp_path, OPTIMIZER.format(update), optim=":Mine", check_model=is_checked)
        train.train_step()
        states.append(train.run.snapshot({key: g.state.state_dict()[key] for key in ("model", "optimizer")}))
    assert_equal(*states)


def test_a_run_does_not_record_the_files_of_an_earlier_run_in_the_process(tmp_path):
    set_up(tmp_path, OPTIMIZER.format(SGD), optim=":Mine")
    assert "mine.py" in g.state.about.environment["code"]
    set_up(tmp_path, "")
    assert "mine.py" not in g.state.about.environment["code"]


def test_weight_decay_in_optim_args_acts_as_wd(tmp_path):
    set_up(tmp_path, "", optim="torch.optim:AdamW", optim_args="{weight_decay: 0.3}")
    assert [group["weight_decay"] for group in g.state.optimizer.param_groups] == [0.3, 0]


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("def f(step): return 1", {}, r"f\(0, 12\) fails: TypeError"),
        ("def f(done, total): return 1 - done / 10", {}, "gives -0.1.* for done=11"),
        ("def f(done, total): pass", {}, "gives None"),
        ("def f(done, total): return np.ones(2)", {}, "gives array"),
        ("import train; train.parse_args([])", {}, "starts a run as it is imported"),
        ("def f(done, total, n=itertools.count(1)): return 1 / next(n)", {}, "other factors"),
        ("def f(done, total): return random.random()", {}, "other factors"),
        ("def f(done, total): return 1", {"warmup_steps": 3}, "whole schedule"),
        ("", {"earlier_options": "[{until_step: 2, scheduler: 'a.py:f'}]"}, "only built-in schedules"),
    ],
)
def test_a_bad_schedule_is_refused(tmp_path, source, changes, message):
    with pytest.raises(Refusal, match=message):
        set_up(tmp_path, source, **{"scheduler": ":f", "warmup_steps": None} | changes)


def task(result):
    return f"""
n = itertools.count()
def f(rng, rows, length, split, number):
    x = rng.integers(11, size=(rows, length))
    return {result}
"""


@pytest.mark.parametrize(
    ("result", "changes", "message"),
    [
        ("np.random.randint(11, size=x.shape), x", {}, "Draw from `rng` alone"),
        ("x, (x + next(n)) % 11", {}, "keep no counter"),
        ("x, np.random.default_rng().permutation(x)", {}, "another batch"),
        ("x", {}, r"Return \(inputs, targets\)"),
        ("x[:, :-1], x[:, 1:]", {}, r"inputs are \[16, 15\] .* \[16, 16\] .*--tgt_len"),
        ("x, x / 1", {}, "targets are .* of float64"),
        ("x + 1, x", {}, "inputs hold 11, .* raise --vocab_size"),
        ("x, x - 1", {}, "targets hold -1, .* -100"),
        ("x, x * 0 - 100", {}, "no target"),
        ("x, x", {"vocab_size": None}, "--vocab_size"),
        ("x, x", {"data_args": "{digits: 3}"}, "digits=3.* fails.*--data_args"),
        ("x, x", {"data_args": "{rows: 3}"}, "Leave it out"),
        ("x, x", {"epochs": 1}, "a task has no epochs"),
        ("x, x", {"valid_data": "a.txt"}, "that is for files"),
        ("x, x", {"bpe": True}, "no text to learn"),
        ("x, x", {"data": ROOT / "data", "data_args": "{a: 1}"}, "that is for a task"),
    ],
)
def test_a_bad_task_is_refused(tmp_path, result, changes, message):
    with pytest.raises(Refusal, match=message):
        set_up(tmp_path, task(result), base=TASK, **{"data": ":f"} | changes)


def test_the_seed_keys_a_tasks_training_batches_only_and_no_memory_crosses_them(tmp_path):
    found = []
    for seed, mem_len in ((1, 0), (2, 0), (2, 16)):
        set_up(tmp_path, task("x, x"), base=TASK, data=":f", seed=seed, mem_len=mem_len)
        batches = [g.corpus.train_batch(g.options, 0), *g.corpus.eval_batches(g.options, "valid")]
        found.append(([batch.inputs.tolist() for batch in batches], evaluation.evaluate("valid")))
    ((train_1, *valid_1), _), ((train_2, *valid_2), scores), (_, scores_with_memory) = found
    assert train_1 != train_2 and valid_1 == valid_2 and valid_1[0] != valid_1[1] and scores == scores_with_memory


def test_a_task_needs_a_causal_model_only_if_its_targets_are_the_next_inputs(tmp_path):
    looks_ahead = """
class Net(torch.nn.Embedding):
    def __init__(self, vocab_size): super().__init__(vocab_size, vocab_size)
    def forward(self, tokens): return super().forward(tokens.roll(-1, 1))
"""
    job = {"base": ANY, "data": ":f", "model": ":Net", "vocab_size": 11}
    set_up(tmp_path, task("x, x[:, ::-1]") + looks_ahead, **job)
    with pytest.raises(Refusal, match="later tokens"):
        set_up(tmp_path, task("x, np.roll(x, -1, 1)") + looks_ahead, **job)


def test_a_preset_takes_a_task_and_a_text_may_have_a_colon_in_its_name(tmp_path, monkeypatch):
    set_up(tmp_path, "", base={"config": "laptop", "data": TASK["data"], "vocab_size": 11, "threads": 1})
    assert g.corpus.tokenizer.size == 11
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes:old").write_text("some text " * 50)
    set_up(tmp_path, "", base=GPT, data="notes:old")
    assert g.corpus.preview().startswith("some text") and g.given["data"] == str(tmp_path / "notes:old")

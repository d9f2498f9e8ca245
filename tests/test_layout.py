"""The shape of the code: a short reading path, features off it, and the released paths and loops."""

import importlib
import json
import subprocess
import sys

import pytest
from helpers import ROOT, TINY, assert_same_run, flags, records, saved, saved_steps, summary

from utils.config.flags import FLAGS, LAYOUT, ONE_LAUNCH, SHAPE
from utils.config.inheritance import upgrade
from utils.moved import MOVED


def test_no_module_hides_one_of_torchs_from_a_script_that_puts_utils_on_its_path(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(ROOT / 'utils')!r}); import train"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_a_default_run_imports_no_feature(tmp_path):
    script = "import json, sys, train; assert train.main(sys.argv[1:]) == 0; print(json.dumps(list(sys.modules)))"
    argv = [sys.executable, "-c", script, *flags(**TINY | {"check_model": None}, eval_interval=4)]
    modules = json.loads(subprocess.check_output(argv, cwd=tmp_path, text=True).splitlines()[-1])
    features = "utils.finetune", "utils.commands", "utils.run.tuning", "utils.run.ema", "utils.optim.muon"
    features += ("utils.portable",)
    assert "utils.model.xl" in modules
    assert [name for name in modules if name.startswith((*features, "utils.model.user", "transformers"))] == []


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_is_the_very_module(old):
    module = importlib.import_module(f"utils.{old}")
    assert module is importlib.import_module(f"utils.{MOVED[old]}") and module.__spec__.name == f"utils.{MOVED[old]}"


def test_old_paths_hold_when_installed(tmp_path):
    (tmp_path / "samebits").symlink_to(ROOT)
    script = """
from samebits.utils.run import compare
from samebits.utils.run.commands import generate
import samebits.utils.commands.compare as new
print(compare is new, generate.__module__)
"""
    out = subprocess.check_output([sys.executable, "-E", "-c", script], cwd=tmp_path, text=True)
    assert out == "True samebits.utils.commands.generate\n"


def test_each_flag_has_one_rule_and_an_old_checkpoint_gets_the_flags_that_it_lacks():
    assert {"model", "n_layer", "tokenizer"} <= set(SHAPE) and {"seed", "tgt_len"} <= set(LAYOUT)
    assert not set(ONE_LAUNCH) & {*SHAPE, *LAYOUT}
    new = upgrade({"options": {"lr": 1.0}, "resolved": {"lr": 2.0}, "step": 3})
    assert new["resolved"].keys() == FLAGS.keys() - set(ONE_LAUNCH)
    assert (new["options"]["lr"], new["resolved"]["lr"], new["resolved"]["model"], new["step"]) == (1, 2, "xl", 3)


RELEASED_LOOP = """
from utils.run import commands, evaluation, folder, launch, start

def main_loop():
    source = start.start_training(train.train_step)
    with launch.running(source) as run:
        while True:
            if evaluation.is_due():
                evaluation.run_scheduled()
            if run.is_over():
                break
            if run.save_is_due:
                run.save()
            run.log(train.train_step(), 1.0)

def mine():
    with folder.claimed(must_be_unused=True):
        main_loop()
        if g.summary["status"] != "paused":
            commands.final_evaluation()
        g.summary["mine"] = 7
        commands.conclude()

train.train = mine
"""


def test_a_loop_written_against_the_release_runs_as_ours(run, tmp_path):
    settings = {"eval_interval": 3, "save_interval": 5, "keep": 0, "resume": True}
    for stop in (7, None):
        run("ours", stop_at_step=stop, **settings)
        run("theirs", stop_at_step=stop, edit=RELEASED_LOOP, **settings)
        ours, theirs = (summary(tmp_path / name) | {"tokens_per_second": 0} for name in ("ours", "theirs"))
        assert theirs == ours | {"mine": 7}
    assert_same_run(tmp_path / "ours", tmp_path / "theirs")
    assert saved_steps(tmp_path / "ours") == saved_steps(tmp_path / "theirs") == [3, 5, 6, 7, 9, 10, 12]


def test_setup_leaves_a_run_for_single_steps_and_for_the_loop(run, tmp_path):
    run("whole")
    edit = f"""
import json
g.args = train.parse_args({flags(**TINY, logdir="a", stop_at_step=7)})
train.setup()
assert not os.path.exists("a")
first = [train.train_step()["loss"] for _ in range(3)]
first += train.main_loop(new=False)
g.options.stop_at_step = None
g.args.lr = 5
print("losses", json.dumps(first + train.main_loop(new=False)), flush=True)
os._exit(0)
"""
    out = run("unused", edit=edit).out
    assert out.count("g.args.lr was changed after setup(), to no effect") == 1
    losses = json.loads(out.partition("losses ")[2])
    assert losses == [record["loss"] for record in records(tmp_path / "whole")]
    assert saved_steps(tmp_path / "a") == [7, 12]


def test_what_a_script_changes_between_setup_and_step_1_takes_effect_or_is_refused(run):
    edit = f"""
import copy, pytest
g.args = train.parse_args({flags(**TINY)})
train.setup()
g.options.lr *= 3
assert train.train_step()["lr"] == g.state.optimizer.param_groups[0]["lr"]

g.state.model = copy.deepcopy(g.state.model)
with pytest.raises(ValueError, match="model was replaced after setup"):
    train.train_step()
g.reducer = train.make_reducer(g.state)
os._exit(7 if train.train_step()["grad_norm"] > 0 else 1)
"""
    run("unused", edit=edit, code=7)


def test_steps_by_hand_after_a_resume_are_saved(run, tmp_path):
    run("a", stop_at_step=9)
    edit = """
g.args = train.parse_args(["--resume", "--logdir=a"])
train.setup()
[train.train_step() for _ in range(3)]
os._exit(len(train.main_loop(new=False)))
"""
    run("unused", edit=edit)
    assert saved_steps(tmp_path / "a") == [9, 12]


RELEASED_PLUGS = """
from utils.model.vocabulary import Logits
from utils.run import start, state

class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.vocabulary = torch.nn.Embedding(256, 256), Logits()

    def states(self, tokens, mems, mem_len):
        return self.table(tokens), None

    def forward(self, tokens, targets, mems):
        return self.vocabulary.loss(self.table(tokens).flatten(0, 1), targets.flatten()), None

state.build_model = lambda *_: Bigram()
state.build_optimizer = lambda model, o: torch.optim.RMSprop(model.parameters(), o.lr)
before(start, "load_corpus", lambda *_: print("my data"))
"""


def test_what_a_script_plugged_into_the_release_is_still_used(run, tmp_path):
    run.resumes_exactly([5], edit=RELEASED_PLUGS, check_model=None)
    state = saved(tmp_path / "broken")
    assert list(state["model"]) == ["table.weight"] and "square_avg" in state["optimizer"]["state"][0]
    assert "my data" in run.processes[0].out
    assert "in make_state's place" in run.processes[0].out and "in make_data's place" in run.processes[0].out


def test_a_plugged_in_model_with_only_forward_trains_and_pickles_as_its_own_class(run):
    edit = f"""{RELEASED_PLUGS}
import pickle, sys
del Bigram.states
Bigram.__module__, sys.modules["__main__"].Bigram = "__main__", Bigram
g.args = train.parse_args({flags(**TINY | {"eval_interval": 0, "check_model": None})})
assert len(train.main_loop()) == 12
copied = pickle.loads(pickle.dumps(g.state.model))
os._exit(7 if type(copied) is Bigram and torch.equal(copied.table.weight, g.state.model.table.weight) else 1)
"""
    assert "has no states(), so it is not checked" in run("unused", edit=edit, code=7).out


def test_a_model_with_only_forward_from_make_state_is_refused_before_step_1(run):
    edit = "train.build_model = lambda *_: torch.nn.Linear(2, 2)"
    assert "Give it as --model=FILE.py:NAME" in run("a", edit=edit, check_model=None, code=2).err

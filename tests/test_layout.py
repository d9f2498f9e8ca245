"""The shape of the code: features stay off a default run, and scripts can drive the loop."""

import json
import subprocess
import sys

from helpers import ROOT, TINY, flags, records, saved_steps

from utils import errors
from utils.config.flags import FLAGS, LAYOUT, ONE_LAUNCH, SHAPE
from utils.config.inheritance import with_present_flags


def test_no_module_hides_one_of_torchs_from_a_script_that_puts_utils_on_its_path(tmp_path):
    script = f"import sys; sys.path.insert(0, {str(ROOT / 'utils')!r}); import train"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0


def test_a_default_run_imports_no_feature(tmp_path):
    script = "import json, sys, train; assert train.main(sys.argv[1:]) == 0; print(json.dumps(list(sys.modules)))"
    argv = [sys.executable, "-c", script, *flags(**TINY | {"check_model": None}, eval_interval=4)]
    modules = json.loads(subprocess.check_output(argv, cwd=tmp_path, text=True).splitlines()[-1])
    features = "utils.finetune", "utils.commands.", "utils.run.tuning", "utils.stored", "utils.optim.muon"
    features += ("utils.portable",)
    assert "utils.model.xl" in modules
    assert [name for name in modules if name.startswith((*features, "utils.model.user", "transformers"))] == []


def test_each_flag_has_one_rule_and_an_old_checkpoint_gets_the_flags_that_it_lacks():
    assert {"model", "n_layer", "tokenizer"} <= set(SHAPE) and {"seed", "tgt_len"} <= set(LAYOUT)
    assert not set(ONE_LAUNCH) & {*SHAPE, *LAYOUT}
    new = with_present_flags({"options": {"lr": 1.0}, "resolved": {"lr": 2.0}, "step": 3})
    assert new["resolved"].keys() == FLAGS.keys() - set(ONE_LAUNCH)
    assert (new["options"]["lr"], new["resolved"]["lr"], new["resolved"]["model"], new["step"]) == (1, 2, "xl", 3)


def test_setup_leaves_a_run_for_single_steps_and_for_the_loop(run, tmp_path):
    run("whole")
    edit = f"""
import json, pytest
g.args = train.parse_args({flags(**TINY, logdir="a", stop_at_step=7)})
train.setup()
assert not os.path.exists("a")
first = [train.train_step()["loss"] for _ in range(3)]
first += train.main_loop(new=False)
g.options.stop_at_step = None
g.args.lr = 5
with pytest.raises(ValueError, match="g.args.lr was changed after setup"):
    train.main_loop(new=False)
del g.args.lr
print("losses", json.dumps(first + train.main_loop(new=False)), flush=True)
os._exit(0)
"""
    out = run("unused", edit=edit).out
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
g.reducer = train.run.make_reducer(g.state)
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


def test_what_a_script_inherits_from_init_from_holds_in_its_later_calls(run):
    run("a", max_steps=1)
    edit = f"""
import copy
args = train.parse_args(["--init_from=a", "--data={ROOT / "data"}", "--batch_size=4", "--max_steps=4", "--threads=1"])
g.args = copy.deepcopy(args)
whole = train.main_loop()
g.args.stop_at_step = 2
train.main_loop()
train.save_state(g.state, "state.pt")
g.args.stop_at_step, g.args.init_from, g.args.load_state_fn = None, None, "state.pt"
assert train.main_loop() == whole[2:] and g.args.mem_len == 24
g.args, g.state = args, train.load_state("state.pt")
assert train.main_loop() == whole[2:]
os._exit(7)
"""
    run.command(edit=edit, code=7)


def test_a_script_may_go_on_in_another_folder(run, tmp_path):
    edit = f"""
g.args = train.parse_args({flags(**TINY, logdir="a", stop_at_step=3)})
train.setup()
train.main_loop(new=False)
g.args.logdir = "b"
train.main_loop(new=False)
os._exit(7)
"""
    run.command(edit=edit, code=7)
    assert (tmp_path / "b/checkpoint-3/state.pt").exists()


def test_an_installed_samebits_names_an_extras_own_packages(monkeypatch, tmp_path):
    monkeypatch.setattr(errors, "__package__", "samebits.utils")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert "'.[hf]'" in errors.how_to_install("hf")  # a checkout that is imported as a package

    required = "torch", 'peft>=0.22; extra == "hf"', 'datasets; extra == "hf"', 'wandb; extra == "wandb"'
    (tmp_path / "site/samebits-1.dist-info").mkdir(parents=True)
    lines = ["Name: samebits", *(f"Requires-Dist: {each}" for each in required)]
    (tmp_path / "site/samebits-1.dist-info/METADATA").write_text("\n".join(lines))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    assert errors.how_to_install("hf") == "Run: pip install 'peft>=0.22' datasets"

"""What a run with many changes of options, or many steps, costs grows no faster than they do."""

import json

import yaml
from helpers import ROOT, TINY, assert_same_run, records, summary

from utils.run import record

SMALL = TINY | {"n_layer": 1, "max_eval_steps": 1, "max_new_tokens": 0}


def test_a_repeat_passes_each_change_within_one_launch_and_resolves_it_once(run, tmp_path):
    rates = [0.001 * (1 + step % 7) for step in range(10)]
    earlier = [{"until_step": step, "lr": lr} for step, lr in enumerate(rates, 1)]
    (tmp_path / "long.yaml").write_text(yaml.dump({"earlier_options": earlier}))
    counts = "before(train.run.options, 'resolve', lambda *_: print('resolved!'))"
    out = run("a", base=SMALL, config="long.yaml", scheduler="constant", warmup_steps=0, max_steps=11, edit=counts).out
    assert [line["lr"] for line in records(tmp_path / "a")] == [*rates, 0.02]
    assert len(record.read(tmp_path / "a")) == 1 and out.count("resolved!") <= 3 * 11


def test_each_line_of_launches_has_only_its_own_change(run, tmp_path):
    run("a", base=SMALL, data=None, mix=f"{{{ROOT}/data/git: 1, {ROOT}/data/train.txt: 1}}", shuffle=2, stop_at_step=1)
    for step in range(2, 4):
        mix = f"--mix={{{ROOT}/data/git: {step}, {ROOT}/data/train.txt: 1}}"
        run.command("--resume", "--logdir=a", mix, f"--stop_at_step={step}")
    lines = map(json.loads, (tmp_path / "a/launches.jsonl").read_text().splitlines())
    assert [len(line["options"]["earlier_options"] or ()) for line in lines] == [0, 1, 1]
    assert [len(line["options"]["earlier_options"] or ()) for line in record.read(tmp_path / "a")] == [0, 1, 2]
    run.command("--config=a/config.yaml", "--logdir=b", "--stop_at_step=3")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_inspecting_a_step_does_not_hold_the_log(run, tmp_path):
    run("a", base=SMALL)
    last = records(tmp_path / "a")[-1]
    with open(tmp_path / "a/metrics.jsonl", "a") as file:
        file.writelines(json.dumps(last | {"step": step}) + "\n" for step in range(13, 10_000))
    traced = """
import tracemalloc, utils.commands.inspection as inspection
tracemalloc.start()
before(inspection, "_show_rows", lambda _: print("peak", tracemalloc.get_traced_memory()[1]))
"""
    out = run.command("--inspect=a", "--at_step=3", edit=traced).out
    assert int(out.partition("peak ")[2].split()[0]) < 4e6  # the lines would take 8 MB


def test_an_edit_that_writes_to_the_folder_replays_and_changes_no_file(run, tmp_path):
    notes = "before(train, 'train_step', lambda: (g.folder.logdir / 'notes').write_text(str(g.state.step)))"
    run("a", base=SMALL, edit=notes)
    run.command("--replay=a", "--at_step=3", edit=notes)
    assert (tmp_path / "a/notes").read_text() == "11"


def test_a_repeat_can_be_replayed_and_branched(run, tmp_path):
    run("a", base=SMALL, d_model=64, eval_interval=2, max_steps=6, stop_at_step=2)
    run.command("--resume", "--logdir=a", "--gradient_accumulation_steps=3", "--threads=2", "--stop_at_step=4")
    run.command("--resume", "--logdir=a", "--threads=none", "--max_eval_steps=2")
    run.command("--config=a/config.yaml", "--logdir=repeat")
    assert "machine: the same" in run.command("--replay=repeat").out
    run.command("--branch_from=repeat", "--at_step=1", "--logdir=branch")
    first, *others = (summary(tmp_path / name) | {"tokens_per_second": 0} for name in ("a", "repeat", "branch"))
    assert others == [first, first]


def test_the_evaluation_before_a_change_of_options_outlives_a_signal(run, tmp_path):
    planned = {"base": SMALL, "max_steps": 6, "eval_interval": 5}
    planned["earlier_options"] = "[{until_step: 4, eval_interval: 4}]"
    run("a", **planned)
    for number, code in ((9, -9), (15, 143)):
        edit = f"before(evaluation, 'evaluate', lambda *_: (g.folder.saver.wait(), send({number})))"
        run(f"b{number}", **planned, edit=edit, code=code)
        run.command("--resume", f"--logdir=b{number}")
        assert_same_run(tmp_path / "a", tmp_path / f"b{number}")

"""--sweep, and the tables and figures that come of it."""

import csv
import json
import math
import os
import shlex
import shutil
import signal
import statistics
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from helpers import ANY, TINY, Runner, assert_same_run, flags, records, saved, summary, wait_for

import train
from utils import lock
from utils.commands import ranking, sweep
from utils.commands.grid import Cell
from utils.commands.runs import by_seed, read_run, read_runs
from utils.config.options import Args

MODEL = """
import os, time
from pathlib import Path
from torch import nn
from utils import g
from utils.run import signals

class Mine(nn.Module):
    def __init__(self, vocab_size, width=8, fails=False, note=""):
        super().__init__()
        self.embedding, self.head, self.fails = nn.Embedding(vocab_size, width), nn.Linear(width, vocab_size), fails

    def forward(self, tokens):
        step = g.state.step if hasattr(g, "state") else 0
        assert not (self.fails and step == 3), "out of luck"
        while step == 6 and Path("wait").exists() and not signals.pending():
            Path(f"waiting-{os.getpid()}").touch()
            time.sleep(0.01)
        return 1.0 * self.head(self.embedding(tokens))
"""
MINE = ANY | {"model": "mine.py:Mine", "check_model": False, "max_new_tokens": 0, "max_eval_steps": 1}
SMALL = TINY | {"n_layer": 1, "max_eval_steps": 1, "max_new_tokens": 0}
BY_LENGTH = "scale_loss(type('', (), {{'get': lambda *_: g.options.max_steps if {} else 1}})())"
TWO_CORES = "torch.set_num_threads(2)"


def cells(folder):
    return {path.name: summary(path)["fingerprint"] for path in folder.glob("*=*")}


def launches(folder):
    return {path.parent.name: path.read_text() for path in folder.glob("*/launches.jsonl")}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Two widths by three rates, of which the last diverges, by two seeds."""
    run = Runner(tmp_path_factory.mktemp("sweep"))
    (run.folder / "mine.py").write_text(MODEL)
    grid = "{model_args.width: [8, 16], lr: [0.01, 0.04, 1e4], seed: [1, 2]}"
    options = {"optim": "adam", "model_args": "{note: x}", "threads": None, "table": "t.csv"}
    run.out = run("s", base=MINE | options, sweep=grid, edit=TWO_CORES).out
    return run


def cell(width, lr, seed):
    return f"s/model_args.width={width},lr={lr},seed={seed}"


def test_a_cell_is_the_run_that_its_options_give_alone(swept):
    swept("alone", base=MINE, optim="adam", model_args="{width: 16}", lr=0.04, seed=2)
    assert_same_run(swept.folder / "alone", swept.folder / cell(16, 0.04, 2))
    assert saved(swept.folder / cell(16, 0.04, 2))["options"]["model_args"] == {"note": "x", "width": 16}
    assert len(set(cells(swept.folder / "s").values())) == 12 and "2 at a time" in swept.out


def test_the_table_has_a_row_for_each_run_and_the_paired_difference(swept):
    with open(swept.folder / "t.csv", newline="") as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert [row["status"] for row in rows.values()] == ["finished"] * 8 + ["diverged"] * 4
    first, other = ([summary(swept.folder / cell(8, lr, seed)) for seed in (1, 2)] for lr in (0.01, 0.04))
    gains = [b["valid_bits_per_byte"] - a["valid_bits_per_byte"] for a, b in zip(first, other, strict=True)]
    mean, error = statistics.fmean(gains), abs(gains[0] - gains[1]) / 2
    row = rows[cell(8, 0.04, 1)]
    assert (float(row["paired difference"]), float(row["standard error"])) == pytest.approx((mean, error))
    assert [int(row[name]) for name in ("parameters", "FLOPs")] == [other[0]["parameters"], other[0]["flops"]]
    assert (row["model_args.width"], float(row["final bits per byte"])) == ("8", other[0]["valid_bits_per_byte"])
    assert rows[cell(8, 0.01, 2)]["paired difference"] == "baseline"
    assert rows[cell(8, "1e4", 2)]["paired difference"] == ""
    assert f"{mean:.4f} ± {error:.4f}" in " ".join(swept.out.split())

    out = swept.command("--compare", cell(8, 0.04, 1), "s").out  # the first that is named is the baseline
    assert f"{-mean:.4f} ± {error:.4f}" in " ".join(out.split())


def test_a_users_text_stays_text_in_a_table(tmp_path):
    rows = [{"run": "=cmd()", "a_b": "x|*y*\n<z> _w_", "n": -1.5}]
    for name in ("t.csv", "t.md"):
        ranking.write_table(tmp_path / name, rows, ["a_b"])
    assert (tmp_path / "t.csv").read_text() == 'run,a_b,n\n\'=cmd(),"x|*y*\n<z> _w_",-1.5\n'
    header, _, row = (tmp_path / "t.md").read_text().splitlines()
    assert (header, row) == ("| run | a_b | n |", r"| =cmd() | x\|\*y\* \<z\> \_w\_ | -1.5000 |")


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """The axes and the legend's labels of a --plot."""

    def draw(*words):
        figures = []
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
        assert train.main(["--plot", *map(str, words), f"--logdir={tmp_path}"]) == 0
        return figures[0].axes[0], [text.get_text() for text in figures[0].legends[0].get_texts()]

    return draw


def test_a_line_has_a_gap_for_a_killed_seed_and_keeps_to_one_text(run, tmp_path, drawn):
    kill = "in_step(2, lambda: (g.options.max_steps, g.options.seed) == (3, 2) and send(9))"
    run("s", base=SMALL, sweep="{max_steps: [1, 3], seed: [1, 2]}", edit=kill, code=1)
    for x in ("step", "max_steps"):
        line, gap = drawn(tmp_path / "s", f"--plot_x={x}")[0].lines[:2]
        assert list(gap.get_xdata()) == [3] and list(line.get_xdata()) == [1, 3] and math.isnan(line.get_ydata()[1])

    for name, lr in (("a1", 0.01), ("b1", 0.01), ("b2", 0.02)):
        (tmp_path / "text.txt").write_text(f"{name[0]} line of text\n" * 300)
        run(name, base=SMALL, data="text.txt", max_steps=1, lr=lr)
    ax, _ = drawn(tmp_path / "a1", tmp_path / "b1", tmp_path / "b2", "--plot_x=lr")
    assert [list(line.get_xdata()) for line in ax.lines[:2]] == [[0.01], [0.01, 0.02]]


def test_figures(swept, monkeypatch, capsys, drawn):
    monkeypatch.chdir(swept.folder)
    assert train.main(["--plot", "s", "--plot_x=lr", "--plot_file=f.svg"]) == 0
    assert ElementTree.parse("f.svg").getroot().tag.endswith("svg")
    assert train.main(["--plot", cell(8, 0.01, 1)]) == 0 and Path("plot.png").read_bytes().startswith(b"\x89PNG")
    assert train.main(["--plot", "s", "--plot_y=valid_los"]) == 2 and "valid_loss" in capsys.readouterr().err

    ax, labels = drawn("s", "--plot_x=lr", "--plot_y=valid_accuracy")
    assert labels == ["model_args.width=8", "model_args.width=16", "diverged or unfinished"]
    means = [statistics.fmean(summary(Path(cell(8, lr, n)))["valid_accuracy"] for n in (1, 2)) for lr in (0.01, 0.04)]
    line, gap = ax.lines[:2]
    assert line.get_xydata().tolist()[:2] == [[0.01, pytest.approx(means[0])], [0.04, pytest.approx(means[1])]]
    assert list(gap.get_xdata()) == [1e4] and ax.get_xscale() == "log"

    ax, _ = drawn(cell(8, 0.01, 1), cell(8, 0.01, 2), "--plot_x=seed")
    scores = [[n, summary(Path(cell(8, 0.01, n)))["valid_bits_per_byte"]] for n in (1, 2)]
    assert ax.lines[0].get_xydata().tolist() == scores
    ax, _ = drawn("s", "--plot_x=optim")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["adam"]

    ax, labels = drawn(cell(8, 0.01, 1), cell(16, 0.01, 1), "--plot_x=flops", "--plot_y=grad_norm")
    assert labels == ["model_args.width=8", "model_args.width=16"]
    wide = Path(cell(16, 0.01, 1))
    assert ax.lines[1].get_xydata()[-1].tolist() == [summary(wide)["flops"], records(wide)[-1]["grad_norm"]]


def test_a_larger_grid_runs_only_the_new_cells_and_never_shows_other_options_or_code(run, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    run("s", base=MINE, sweep="{lr: [0.01]}")
    before = launches(tmp_path / "s")
    again = "--logdir=s", "--resume", "--sweep={lr: [1e-2], model_args: {fails: [true]}}"
    assert "add --model=" in run.command(*again, code=2).err
    assert "holds a sweep. Add --resume" in run("s", code=2).err
    assert "--lr: the grid sets that" in run.command("--logdir=s", "--resume", "--lr=0.5", code=2).err
    assert "holds a run with --max_steps=" in run("s", base=MINE, sweep="{lr: [0.01]}", max_steps=9, code=2).err

    grid = "--sweep={model_args: [{fails: true}, null], lr: [1e-2], seed: [1111, 2]}"
    grown = run.command("--logdir=s", "--resume", "--model=mine.py:Mine", grid, code=1)
    assert grown.out.count("AssertionError: out of luck") == 2 and "2 cell(s) failed" in grown.err
    assert "2 failed" in grown.out and "2 finished" in grown.out
    assert len(launches(tmp_path / "s")) == 4 and before.items() <= launches(tmp_path / "s").items()

    stored = (tmp_path / "s/.sweep.json").read_text()
    (tmp_path / "mine.py").write_text(MODEL.replace("1.0 *", "2.0 *"))
    assert "lr=0.01: mine.py changed after it began" in run("s", base=MINE, sweep="{lr: [0.01]}", code=2).err
    assert json.loads((tmp_path / "s/.sweep.json").read_text()) == json.loads(stored)


def test_a_cell_of_other_code_or_data_is_not_compared_with_or_branched_from(run, tmp_path):
    model, text = tmp_path / "mine.py", tmp_path / "text.txt"
    model.write_text(MODEL)
    text.write_text("a line of text\n" * 300)
    base = MINE | {"scheduler": "wsd", "data": "text.txt", "max_steps": None}
    run("s", base=base, sweep="{max_steps: [10, 12]}")
    model.write_text(MODEL + "# an edit that the first steps need not show\n")
    run("s", base=base, sweep="{max_steps: [20]}")
    assert len(records(tmp_path / "s/max_steps=20")) == 20
    text.write_text("another line\n" * 300)
    assert "mine.py, the data changed after" in run("s", base=base, sweep="{max_steps: [10, 30]}", code=2).err


def test_other_data_or_weights_to_start_from_are_noticed_in_a_sweep_between_two_and_behind_a_branch(run, tmp_path):
    (tmp_path / "text.txt").write_text("a line of text\n" * 300)
    run("first", base=SMALL, stop_at_step=2)
    weights = saved(tmp_path / "first")["model"]
    torch.save(weights, tmp_path / "base.pt")
    torch.save({name: 2 * x for name, x in weights.items()}, tmp_path / "later.pt")
    options = {"base": SMALL, "init_from": "base.pt", "scheduler": "wsd", "max_steps": None}
    run("s", sweep="{max_steps: [10, 12]}", **options)
    assert records(tmp_path / "s/max_steps=12")[0]["step"] == 8
    assert {each.options["init_from"] for each in read_runs([tmp_path / "s"])} == {str(tmp_path / "base.pt")}

    replace = "os.replace('later.pt', 'base.pt'), open('text.txt', 'w').write('other text' * 300)"
    edit = f"torch.set_num_threads(1); after_step(1, lambda: ({replace}))"
    given = {"base": SMALL, "init_from": "base.pt", "data": "text.txt", "max_steps": 1}
    out = run("t", sweep="{seed: [1, 2]}", edit=edit, code=1, **given).out
    assert "seed=1 finished" in out and "the data, the weights of --init_from changed after the sweep began" in out
    refused = run("s", sweep="{max_steps: [12, 30]}", code=2, **options)
    assert "max_steps=12: the weights of --init_from changed" in refused.err


def test_a_file_that_is_first_imported_in_training_is_kept_and_checked_too(run, tmp_path):
    late = "        if step == 2:\n            import late\n        return 1.0 *"
    (tmp_path / "mine.py").write_text(MODEL.replace("        return 1.0 *", late))
    (tmp_path / "late.py").write_text("")
    edit = "torch.set_num_threads(1); in_step(4, lambda: open('late.py', 'w').write('EDITED = 1'))"
    run("s", base=MINE, sweep="{seed: [1, 2]}", edit=edit)
    assert (tmp_path / "s/seed=2/code/late.py").read_text() == ""
    assert "late.py changed after it began" in run("s", base=MINE, sweep="{seed: [1, 3]}", code=2).err

    kill = "in_step(1, lambda: g.options.seed == 4 and send(9))"  # before the import
    run("s", base=MINE, sweep="{seed: [3, 4]}", edit=kill, code=1)
    for seeds, sizes in (((1, 2, 3), [2, 1]), ((3, 4), [2])):
        assert [len(group) for group in by_seed(read_runs(tmp_path / f"s/seed={n}" for n in seeds))] == sizes


@pytest.mark.parametrize(
    "dying",
    ["before(train.run, 'check_and_report', DIE)", "before(provenance, 'write_launch', DIE)"],
    ids=["in its check", "between its first files"],
)
def test_a_cell_that_dies_at_once_is_reported_and_the_rest_are_compared(run, tmp_path, dying):
    die = "lambda *_: g.options.seed == 1 and not os.path.exists('died') and (os.mkdir('died'), send(9))"
    edit = f"from utils.run import provenance\n{dying.replace('DIE', die)}"
    ended = run("s", base=SMALL, sweep="{seed: [1, 2]}", max_steps=1, table="t.csv", edit=edit, code=1)
    assert "1 cell(s) failed: seed=1" in ended.err and "exit code -9" in ended.out
    assert (tmp_path / "t.csv").read_text().count("\n") == 2
    assert [each.folder.name for each in read_runs([tmp_path / "s"])] == ["seed=2"]


def test_a_finished_cell_keeps_its_result_if_its_check_dies(run, tmp_path):
    run("s", sweep="{seed: [1]}", max_steps=1)
    run("s", sweep="{seed: [1]}", max_steps=1, table="t.csv", edit="train.data_setup = lambda: send(9)", code=1)
    assert "finished" in (tmp_path / "t.csv").read_text()


def test_a_fork_gets_a_signal_that_comes_as_it_begins(run):
    edit = """
from utils.commands import forks
from utils.run import signals
with signals.deferred():
    for _ in range(10):
        process = forks.Fork(time.sleep, 20, {}).process
        process.terminate()
        process.join()
        assert process.exitcode == 128 + signal.SIGTERM
os._exit(7)
"""
    run.command(edit=edit, code=7)


def test_a_sweep_that_is_killed_while_it_checks_is_resumed_and_names_its_code_again(run, tmp_path):
    (tmp_path / "mine.py").write_text(MODEL)
    kill = "train.setup = lambda: os.kill(os.getppid(), 9) or time.sleep(60)"
    run("s", base=MINE | {"model": None}, sweep="{model: [mine.py:Mine]}", edit=kill, code=-9)
    assert "--model: the grid sets that" in run.command("--logdir=s", "--resume", "--model=b.py:B", code=2).err
    advice = run.command("--logdir=s", "--resume", code=2).err.rpartition(" add ")[2]
    assert "Mine finished" in run.command("--logdir=s", "--resume", *shlex.split(advice)).out


def test_a_script_that_has_used_threads_can_sweep_and_a_dead_cell_takes_its_processes_along(run, tmp_path):
    edit = """
torch.set_num_threads(2)
torch.ones(1000, 1000).sum()
def die():
    if g.options.seed == 1 and not os.fork():
        open("child", "w").write(str(os.getpid()))
        time.sleep(600)
    while g.options.seed == 1:
        if os.path.exists("child") and os.path.getsize("child"):
            os._exit(0)
    torch.ones(1000, 1000).sum()
in_step(1, die)
"""
    out = run("s", base=SMALL, sweep="{seed: [1, 2]}", max_steps=1, threads=2, edit=edit, code=1).out
    assert "seed=1 failed" in out and "seed=2 finished" in out
    wait_for(lambda: not is_alive((tmp_path / "child").read_text()), seconds=10)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--sweep={d_model: [16, 24], model: [gpt], n_head: [8]}"], "d_model=24,model=gpt,n_head=8: --model: gpt("),
        (["--sweep={lr: [0.1, fast]}"], "--lr=fast: expected"),
        (["--sweep={learning_rate: [0.1]}"], "another trainer's name"),
        (["--sweep={lr: [0.01, 1e-2]}"], "are the same run"),
        (["--sweep={lr: 0.1}"], "options with lists of values"),
        (["--sweep={lr.x: [1]}"], "fields only of"),
        (["--sweep={logdir: [a, b]}"], "cannot differ"),
        ([f"--sweep={dict.fromkeys(('seed', 'lr'), list(range(40)))}"], "at most 1,000"),
        (["--sweep={seed: [1]}", "--eval"], "--eval: that is for a single run"),
        (["--sweep={seed: [1]}", "--table=t.xlsx"], "ends in .csv or .md"),
        (["--sweep={seed: [1]}", "--plot_x=speed"], "expected an option"),
        (["--table=t.csv"], "belongs to --compare or --sweep"),
    ],
)
def test_a_bad_cell_is_refused_before_any_trains(run, tmp_path, words, message):
    assert message in run.command(*flags(**ANY, logdir="s"), *words, code=2).err
    assert not (tmp_path / "s").exists()


def test_a_killed_sweep_leaves_no_process_and_goes_on_with_the_code_that_it_began_with(run, tmp_path):
    model, wait = tmp_path / "mine.py", tmp_path / "wait"
    model.write_text(MODEL)
    argv = flags(**MINE, sweep="{seed: [1, 2, 3]}", save_interval=4)
    run.command(*argv, "--logdir=straight", edit=TWO_CORES)

    def waiting_cells(*words):
        for path in tmp_path.glob("waiting-*"):
            path.unlink()
        started = run.start([*words, "--logdir=s"], TWO_CORES)
        wait_for(lambda: len(list(tmp_path.glob("waiting-*"))) == 2)
        return started, [path.name.partition("-")[2] for path in tmp_path.glob("waiting-*")]

    wait.touch()
    started, pids = waiting_cells(*argv)
    started.process.kill()
    wait_for(lambda: not any(map(is_alive, pids)), seconds=10)

    started, _ = waiting_cells("--resume", "--model=mine.py:Mine")
    model.write_text(MODEL.replace("1.0 *", "2.0 *"))  # before the third cell starts
    wait.unlink()
    started.wait()
    assert cells(tmp_path / "s") == cells(tmp_path / "straight")

    model.write_text(MODEL)
    shutil.rmtree(tmp_path / "s")
    wait.touch()
    started, _ = waiting_cells(*argv)
    os.kill(started.process.pid, signal.SIGINT)
    started.wait(code=130)
    ends = [summary(path) for path in (tmp_path / "s").glob("*=*")]
    assert [(end["status"], end["step"]) for end in ends] == [("interrupted", 7)] * 2


def test_commands_with_one_folder_share_out_the_cells(run, tmp_path):
    argv = flags(**SMALL, sweep="{seed: [1, 2, 3, 4]}", logdir="s")
    (tmp_path / "s/seed=4").mkdir(parents=True)
    with lock.held(tmp_path / "s/seed=4/.lock"):
        # No step is taken before each command has a cell.
        meet = "in_step(1, lambda: [time.sleep(0.01) for _ in iter(lambda: len(glob('s/*/metrics.jsonl')) > 1, True)])"
        edit = f"from glob import glob\ntorch.set_num_threads(1)\n{meet}"
        outs = [started.wait().out for started in [run.start(argv, edit) for _ in range(2)]]
    assert all("seed=4 live in another process" in out and "that have not begun: " in out for out in outs)
    assert [text.count("\n") for text in launches(tmp_path / "s").values()] == [1, 1, 1]


def test_lengths_under_wsd_share_their_steps_and_end_on_the_bits_of_separate_runs(run, tmp_path):
    base = SMALL | {"scheduler": "wsd", "max_steps": None, "eval_interval": 4, "ema": 0.9, "keep": 2}
    kill = "in_step(18, lambda: os.kill(os.getppid(), 9) or time.sleep(60))"
    assert run("s", base=base, sweep="{max_steps: [20, 10]}", stop_at_step=0).out.count("=20 paused") == 1
    shutil.rmtree(tmp_path / "s")
    timing = "step = train.train_step; train.train_step = lambda: step() | {'mine': torch.tensor(time.perf_counter())}"
    run("s", base=base, sweep="{max_steps: [20, 10]}", edit=f"{kill}; {timing}", code=-9)
    run.command("--logdir=s", "--resume", "--sweep={max_steps: [20, 10, 30]}", "--table=t.csv")
    logged = [[line["step"] for line in records(tmp_path / f"s/max_steps={n}")] for n in (10, 20, 30)]
    assert [(steps[0], steps[-1]) for steps in logged] == [(1, 10), (8, 20), (16, 30)]
    for n in (20, 30):
        run(f"alone{n}", base=base, max_steps=n)
        ours, alone = (summary(tmp_path / name) for name in (f"s/max_steps={n}", f"alone{n}"))
        assert ours | {"tokens_per_second": 0} == alone | {"tokens_per_second": 0}
    assert (tmp_path / "t.csv").read_text().startswith("run,max_steps,steps,")
    assert list(read_run(tmp_path / "s/max_steps=30").steps) == list(range(1, 31))


@pytest.mark.parametrize(
    ("changes", "edit"),
    [
        ({"warmup_steps": None}, ""),
        ({}, BY_LENGTH.format("g.state.step > 2")),
        ({}, BY_LENGTH.format("g.state.step == 1")),
        ({}, BY_LENGTH.format(True) + "; before(watch, 'note_loss', lambda *_: g.folder.log({'step': g.state.step}))"),
    ],
    ids=["the default warm-up", "an edit of later steps", "a ramp from zero", "two lines a step"],
)
def test_lengths_share_nothing_if_their_first_steps_differ(run, tmp_path, changes, edit):
    run("s", base=SMALL, scheduler="wsd", sweep="{max_steps: [10, 20]}", edit=edit, **changes)
    assert records(tmp_path / "s/max_steps=20")[0]["step"] == 1


def test_a_config_may_hold_the_grid_or_be_an_axis(run, tmp_path):
    (tmp_path / "a.yaml").write_text("lr: 0.5\nseed: 3\nsweep:\n  lr: [0.01]\n")
    run("s", base=SMALL, config="a.yaml", max_steps=1)
    run("t", base=SMALL, sweep="{config: [a.yaml]}", max_steps=1)
    options = [saved(tmp_path / name)["options"] for name in ("s/lr=0.01", "t/config=a.yaml")]
    assert [(each["lr"], each["seed"]) for each in options] == [(0.01, 3), (0.5, 3)]


def test_each_gpu_gets_one_cell_at_a_time(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_initialized", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert [slot["CUDA_VISIBLE_DEVICES"] for slot in sweep._slots([Cell(Path("a"), Args(threads=1))])] == ["3", "5"]
    assert sweep._slots([Cell(Path("a"), Args(threads=1, device="cuda:1"))]) == [{}]

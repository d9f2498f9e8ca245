"""--compare: where two runs part, and how two checkpoints differ."""

import json
import math
import re
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from helpers import OLD_LAMB, OLD_XL, ROOT, TINY, Runner, records, saved

from utils import g
from utils.commands import compare, plot, ranking, states
from utils.commands.runs import by_seed, read_run, read_runs
from utils.config.options import Args
from utils.errors import Refusal
from utils.run import checkpoint

# Byte 1 is not in the text, so the losses are slow to show this.
ONE_ULP = """
def nudge():
    weight = g.state.model.vocabulary.tables[0].data[1, :1]
    weight.copy_(weight.nextafter(weight + 1))
after_step(3, nudge)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = Runner(tmp_path_factory.mktemp("compare"))
    for name, edit in (("a", ""), ("nudged", ONE_ULP)):
        run(name, base=TINY | OLD_XL | OLD_LAMB, edit=edit, max_steps=8, save_interval=2, keep=0)
        log = run.folder / name / "metrics.jsonl"  # as an earlier release wrote it, in which a difference hides longer
        edit_lines(log, lambda line: {key: line[key] for key in line if key != "grad_checksum"})
    return run.folder


@pytest.fixture
def compared(trained, tmp_path, monkeypatch, capsys):
    """compared("a", "b") is the output. At first, b is a copy of a."""
    for name, source in (("a", "a"), ("b", "a"), ("nudged", "nudged")):
        shutil.copytree(trained / source, tmp_path / name, ignore=shutil.ignore_patterns("code"))
    monkeypatch.chdir(tmp_path)

    def output(*names):
        monkeypatch.setattr(g, "options", Args(compare=names), raising=False)
        compare.compare(None)
        return capsys.readouterr().out

    return output


def edit_state(run, step, change):
    state = saved(Path(run), step)
    del state["checksum"]
    change(state)
    checkpoint.write(state, Path(run, f"checkpoint-{step}/state.pt"))


def edit_lines(name, change):
    lines = [json.loads(line) for line in Path(name).read_text().splitlines()]
    Path(name).write_text("".join(json.dumps(change(line)) + "\n" for line in lines))


def edit_json(name, without=(), **changes):
    content = json.loads(Path(name).read_text()) | changes
    Path(name).write_text(json.dumps({key: value for key, value in content.items() if key not in without}))


def test_a_checkpoint_shows_one_ulp_that_the_logs_hide(compared):
    assert records(Path("a"))[:4] == records(Path("nudged"))[:4]
    edit_lines("nudged/metrics.jsonl", lambda line: line | {"loss": 1.0} if "split" in line else line)
    out = compared("a", "nudged")
    assert out.splitlines()[1] == "the runs part after step 2 and at or before step 4, in checkpoint-4:"
    assert "they also differ at step " in out and "agree" not in out
    x, y = (saved(Path(name), 4)["model"] for name in ("a", "nudged"))
    distance = (x["vocabulary.tables.0"] - y["vocabulary.tables.0"]).abs()
    assert out.count("  model.") == 1
    assert f"model.vocabulary.tables.0: 1 of {distance.numel():,} elements, by up to {distance.max():.3g}\n" in out


def test_runs_with_equal_logs_do_not_agree_if_one_early_checkpoint_differs(compared):
    def change(state):
        state["optimizer"]["state"][1]["exp_avg"].view(-1)[:2].add_(1)
        state["mems"].view(-1)[-1:].add_(2)
        state["extra"].update(seen=3)
        state.update(cursor=9)

    edit_state("b", 2, change)
    assert compared("a", "b").splitlines()[1:6] == [
        "the runs part at or before step 2, in checkpoint-2:",
        "  cursor: 2 | 9",
        "  mems: 1 of 4,608 elements, by up to 2",
        "  optimizer.r_r_bias.exp_avg: 2 of 16 elements, by up to 1",
        "  extra.seen: None | 3",
    ]


def test_two_runs_show_their_options_code_and_the_evaluation_at_which_they_part(compared):
    Path("b/launches.jsonl").write_text("damaged\n")  # which must not stop a comparison
    out = compared("a", "b")
    assert "agree on all 8 steps" in out and "(equal)" in out and "code: the same" in out
    edit_lines("b/metrics.jsonl", lambda line: line | {"loss": 1.0} if "split" in line else line)
    Path("b/config.yaml").write_text(Path("a/config.yaml").read_text().replace("\nlr: 0.01", "\nlr: 0.03"))
    Path("b/code").mkdir()
    Path("b/code/mine.py").write_text("# an edit\n")
    out = compared("a", "b")
    assert "part at step 8, in the evaluation on valid: " in out and "lr: 0.01 | 0.03" in out and "+# an edit" in out


def test_a_steps_line_comes_before_its_checkpoint_and_its_evaluation_after(compared):
    edit_state("b", 8, lambda state: state.update(cursor=9))
    edit_lines("b/metrics.jsonl", lambda line: line | {"loss": 1.0} if "split" in line else line)
    assert "the runs part after step 6 and at or before step 8" in compared("a", "b")
    edit_lines("b/metrics.jsonl", lambda line: line | {"loss": 1.0} if line["step"] == 8 else line)
    out = compared("a", "b")
    assert "the runs part at step 8: loss" in out and "also differ after step 6 and at or before step 8" in out


def test_damaged_and_missing_checkpoints_are_passed_over(compared, said):
    Path("nudged/checkpoint-4/state.pt").write_bytes(b"PK")
    Path("a/checkpoint-6/state.pt").unlink()
    assert "part after step 2 and at or before step 8, in checkpoint-8" in compared("a", "nudged")
    assert "checkpoint-4 is passed over" in said.text
    shutil.rmtree("a/checkpoint-8")
    assert "part after step 2 and at or before step 8, in their fingerprints" in compared("a", "nudged")


def test_two_checkpoints_are_compared_in_a_few_lines(compared):
    shutil.copy("b/checkpoint-4/state.pt", "mine.bin")
    assert "state: the same" in compared("a/checkpoint-4", "mine.bin")
    assert "model.vocabulary.tables.0: 1 of" in compared("a/checkpoint-4/state.pt", "nudged/checkpoint-4")

    def another_model(state):
        weights = state["model"]
        weights |= {"r_w_bias": weights["r_w_bias"].half(), "r_r_bias": torch.zeros(3), "z": torch.zeros(2)}

    edit_state("b", 8, another_model)
    out = compared("a/checkpoint-2", "b/checkpoint-8")
    assert "step: 2 | 8" in out and len(out.splitlines()) < 35
    assert "r_w_bias: float32 [2, 8] | float16 [2, 8]" in out and "r_r_bias: float32 [2, 8] | float32 [3]" in out
    assert "model.z: None | float32 [2]" in out

    old = ROOT / "tests/fixtures/format1"
    assert "more in model" in compared(old / "relora-4bit/checkpoint-3", old / "word-adam-fp16/checkpoint-3")


def test_what_is_neither_runs_nor_two_checkpoints_is_refused(compared):
    for names in (["a", "b/checkpoint-2"], ["a/checkpoint-2"], ["a/checkpoint-2"] * 3):
        with pytest.raises(Refusal, match="either runs, or exactly two checkpoints"):
            compared(*names)
    for name, cause in (("b/checkpoint-3", "does not exist"), ("b/config.yaml", "is no samebits checkpoint")):
        with pytest.raises(Refusal, match=f"{name} .*{cause}.*Check the path"):
            compared("a/checkpoint-2", name)


def test_elements_differ_by_their_bits_in_every_piece():
    x = torch.zeros(2**18 + 2, dtype=torch.bfloat16)
    x[1] = torch.nan
    y = x.clone()
    y[0], y[-1] = 0.5, -0.0
    assert states._difference(x, y) == "2 of 262,146 elements, by up to 0.5"


def test_what_only_a_newer_release_records_is_no_difference(compared):
    edit_json("a/environment.json", without=("script", "variables"))
    edit_lines("b/metrics.jsonl", lambda line: line | {"grad_checksum": "0123abcd"})
    edit_json("b/environment.json", script="train.py", variables="MKL_CBWR=AUTO")
    out = compared("a", "b")
    assert "agree on all 8 steps" in out and "environment: the same" in out

    edit_lines("a/metrics.jsonl", lambda line: line | {"grad_checksum": "ffffffff"} if line["step"] == 3 else line)
    edit_json("a/environment.json", script="train.py", variables="none")
    out = compared("a", "b")
    assert "part at step 3: grad_checksum: ffffffff | 0123abcd" in out
    assert "environment:\n  variables: none | MKL_CBWR=AUTO\ncode" in out


def test_a_run_that_went_on_with_other_bits_is_named_and_still_grouped(compared):
    assert "exact" not in compared("a", "b")
    launch = json.loads(Path("b/launches.jsonl").read_text())
    with open("b/launches.jsonl", "a") as file:
        file.write(json.dumps(launch | {"step": 4, "exact": False, "code": [], "code_folder": None}) + "\n")
    config = re.sub(r"(?m)^(seed|allow_other_bits): .*\n", "", Path("b/config.yaml").read_text())
    Path("b/config.yaml").write_text("seed: 77\nallow_other_bits: true\n" + config)
    edit_json("nudged/summary.json", exact=False)

    sentence = "b is not exact: it went on with other bits after step 4, under --allow_other_bits"
    assert sentence in compared("a", "b")
    out = compared("a", "b", "nudged")
    assert sentence in out and "nudged is not exact" in out and "\na, b " in out
    last_column = re.findall(r"(?m)^(\w+)  .* (exact|yes|no)$", out)
    assert dict(last_column) == {"run": "exact", "a": "yes", "b": "no", "nudged": "no"}


def logged(name, losses, status="finished", bytes_per_token=1, text_bytes=1200, digest="", **options):
    """A copy of the run a, with these options, and with these validation losses at steps 4 and 8."""
    shutil.copytree("a", name, ignore=shutil.ignore_patterns("checkpoint-*", "runs"))
    given, mark, comments = Path("a/config.yaml").read_text().partition("\n# Format")
    given = re.sub(rf"(?m)^({'|'.join(options)}): .*\n", "", given)
    given += "".join(f"{option}: {value}\n" for option, value in options.items())
    Path(name, "config.yaml").write_text(given + mark + re.sub(r"# tokenizer: .*\n", "", comments))
    edit_lines(f"{name}/launches.jsonl", lambda line: line | {"data": {"valid": f"{digest}{bytes_per_token}"}})
    lines = records(Path("a"))
    for step, loss in zip((4, 8), losses, strict=False):
        scores = {"loss": loss, "bits_per_byte": loss and loss / math.log(2) / bytes_per_token}
        lines.append({"step": step, "split": "valid", "targets": text_bytes // bytes_per_token - 1} | scores)
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    edit_json(f"{name}/summary.json", status=status)
    return name


def tables(out):
    """Each table's rows, by their first cell."""
    found = [[re.split(r"  +", line) for line in part.splitlines() if "  " in line] for part in out.split("\n\n")]
    return [{row[0]: dict(zip(header, row, strict=True)) for row in rows} for header, *rows in found]


def test_runs_are_ranked_by_final_bits_per_byte_and_only_if_they_ended_well(compared):
    names = [
        logged("diverged", [0.1, None], "diverged", lr=9),
        logged("killed", [0.2], lr=8),
        logged("paused", [0.3, 0.2], "paused", lr=7),
        logged("worsened", [0.4, 3.0], lr=6),
        logged("bytes", [2.5, 2.0]),
        logged("pieces", [5.0, 4.5], bytes_per_token=3, tokenizer="bpe"),
    ]
    Path("killed/summary.json").unlink()
    (rows,) = tables(compared(*names))
    assert list(rows) == ["pieces", "bytes", "worsened", "diverged", "killed", "paused"]
    assert [row["status"] for row in rows.values()][2:] == ["finished", "diverged", "unfinished", "paused"]
    assert [row["final bits per byte"] for row in rows.values()] == ["2.1640", "2.8854", "4.3281", "-", "-", "-"]
    assert (rows["worsened"]["best bits per byte"], rows["worsened"]["at step"]) == ("0.5771", "4")


def test_only_runs_that_scored_the_same_text_share_a_table(compared):
    names = [
        logged("bytes", [2.0, 2.0]),
        logged("edited", [1.0, 1.0], text_bytes=1203, digest="edited"),
        logged("other", [1.0, 1.0], digest="other", valid_data="/other.txt"),
        logged("moved", [3.0, 3.0], data="/moved"),
        logged("words", [1.0, 1.0], bytes_per_token=5, tokenizer="word"),
        logged("start", [1.0, 1.0], max_eval_steps=2),
    ]
    out = compared(*names)
    assert [list(rows) for rows in tables(out)] == [["bytes", "moved"], ["edited"], ["other"], ["words"], ["start"]]
    assert out.count("not comparable") == 4


@pytest.fixture
def drawn(compared, monkeypatch):
    """The figure of a --plot, and its legend's labels."""

    def draw(*names):
        figures = []
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
        plot.draw(read_runs(names), Args(), Path())
        return figures[0], [text.get_text() for text in figures[0].legends[0].get_texts()]

    return draw


def test_runs_that_differ_only_in_seed_get_a_mean_a_deviation_and_a_band(compared, drawn):
    names = [logged(f"s{seed}", [3.0, seed**2], seed=seed) for seed in (1, 2, 3)]
    others = [logged("faster", [3.0, 2.0], seed=4, lr=0.04), logged("again", [3.0, 1.0], seed=1)]
    others += [logged("edited", [3.0, 2.0], seed=5), logged("paused", [3.0], "paused", seed=6)]
    edit_json("edited/environment.json", code={"train.py": "another"})
    bits = [loss / math.log(2) for loss in (1, 4, 9)]
    mean, deviation = statistics.mean(bits), statistics.stdev(bits)
    _, seeds = tables(compared(*names, *others))
    assert sorted(seeds) == ["again", "edited", "faster", "paused", "s1, s2, s3"]
    row = seeds["s1, s2, s3"]
    assert (row["mean final bits per byte"], row["standard deviation"]) == (f"{mean:.4f}", f"± {deviation:.4f}")
    assert len(tables(compared("s1", "again", "faster"))) == 1

    band = drawn(*names)[0].axes[1].collections[0].get_paths()[0].vertices
    assert sorted({y for x, y in band if x == 8}) == pytest.approx([mean - deviation, mean + deviation])


def test_a_plot_marks_skips_forks_resumes_and_restarts(drawn):
    launch = json.loads(Path("a/launches.jsonl").read_text())
    fork = {"step": 2, "parent": {"path": "/parent", "step": 2, "weights_only": False}}
    logged("marked", [3.0, 2.0], relora_steps=4, seed=2)
    Path("marked/launches.jsonl").write_text(f"{json.dumps(launch | fork)}\n{json.dumps(launch | {'step': 5})}\n")
    edit_lines("marked/metrics.jsonl", lambda line: line | {"skipped": line["step"] == 3})
    wanted = {"skipped step": [3], "fork": [2], "resume": [5], "ReLoRA restart": [4, 8]}
    assert plot.marks(read_run("marked")) == wanted and drawn("a", "marked")[1][2:] == list(wanted)

    shutil.copy("marked/launches.jsonl", logged("forked", [3.0, 2.0], seed=2))
    assert len(by_seed(read_runs([logged("straight", [3.0, 2.0], seed=1), "forked"]))) == 2


def test_a_diverged_seed_is_not_averaged_away(compared, drawn):
    names = [logged(f"good{seed}", [3.0, 2.0], seed=seed) for seed in (1, 2)]
    names += [logged("lucky", [2.0, 1.0], seed=1, lr=9), logged("lost", [1.0, None], "diverged", seed=2, lr=9)]
    _, seeds = tables(compared(*names))
    results = [(name, row["status"], row["mean final bits per byte"]) for name, row in seeds.items()]
    assert results == [("good1, good2", "2 finished", "2.8854"), ("lucky, lost", "1 finished, 1 diverged", "-")]

    figure, labels = drawn(*names, logged("words", [1.0, 1.0], bytes_per_token=5, tokenizer="word"))
    assert labels[1:] == [
        "lucky, lr=9, tokenizer=none [validation set 1]",
        "lost, lr=9, tokenizer=none [validation set 1] (diverged)",
        "lr=0.01, tokenizer=word [validation set 2]",
    ]
    assert figure.axes[1].get_title() == "validation loss (bits per byte)"


def test_a_stored_run_shows_the_defaults_of_its_time():
    stored = read_run(ROOT / "tests/fixtures/format1/byte-lamb")
    assert stored.options["eval_rows"] == 0 and ranking.best_step(stored) == 3


def test_a_plot_neither_averages_the_surviving_seeds_nor_moves_one_that_stopped_early(compared):
    names = [logged("one", [3.0, 2.0], seed=1), logged("two", [3.0, 2.0], seed=2)]
    lost = logged("lost", [3.0, None], "diverged", seed=3)
    assert len(plot._unbroken_seeds(dict.fromkeys(read_runs([*names, lost])))) == 3

    runs = read_runs([*names, lost])
    steps = {run: {"step": {last: last}} for run, last in zip(runs, (5, 20, 3), strict=True)}
    assert list(plot._ends(steps, "step").values()) == [5, 20, 20]


def test_state_outside_the_fingerprint_is_named(compared):
    edit_state("b", 4, lambda state: state.update(random=2 * state["random"]))  # as on two workers
    assert "outside the fingerprint" not in compared("a", "b")
    edit_state("b", 4, lambda state: state["plateau"].update(since_best=7))
    out = compared("a", "b")
    assert "the runs agree" in out and "outside the fingerprint, checkpoint-4" in out and "plateau.since_best" in out

"""The manual is true: its `sh` and `python` blocks run, its `diff` blocks apply, and its flags exist."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    FORKED_LAUNCHES,
    FROM_THE_COPY,
    ROOT,
    TINY,
    assert_same_run,
    flags,
    free_port,
    records,
    saved_steps,
    summary,
    wait_for,
)

from docs.make_flags import reference
from utils.config import spellings, yamlfile
from utils.config.parse import make_parser
from utils.run.checkpoint import FORMAT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def checkout(tmp_path):
    for name in ("utils", "data", "docs"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("train.py", "globals.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "bin").mkdir()
    path = os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
    return {"cwd": tmp_path, "env": os.environ | {"PATH": path, "PYTHONPATH": "", "OMP_NUM_THREADS": "1"}, "text": True}


def shell(script, checkout):
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True, **checkout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_flag_reference_is_the_parsers():
    assert (ROOT / "docs/flags.md").read_text() == reference(), "run: python -m docs.make_flags > docs/flags.md"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_flags_and_links_exist(page):
    text = page.read_text()
    of_others = {
        "--no_NAME",
        "--NAME",
    }
    named = set(re.findall(r"(?<=`)--\w+\b(?!\*)", text)) - of_others  # not those with a wildcard
    assert named <= {"--help", *make_parser(spellings.KNOWN)._option_string_actions}
    for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", text):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], anchor


def test_the_quick_commands_run(run, checkout):
    """As a reader meets them: the README's demonstration makes the runs that the other pages use."""
    kill, portable = blocks("README.md", "sh")
    shown = shell(kill.replace("--config=sprint", "--config=sprint --max_eval_steps=2") + portable, checkout)
    first, second, portable = re.findall(r"^fingerprint (\w+)", shown, re.MULTILINE)
    assert f"# fingerprint {portable}\n" in (ROOT / "README.md").read_text()
    assert first == second and "resuming from" in (checkout["cwd"] / "out/killed/train.log").read_text()

    one_thread = "torch.set_num_threads(1)\n"  # as the shell's runs had
    for block in (block for page in PAGES[1:] for block in blocks(page, "sh")):
        python, script, *argv = shlex.split(block.replace("\\\n", ""), comments=True)
        assert (python, script) == ("python", "train.py")
        sooner = ["--max_eval_steps=1"] if "--config=sprint" in argv else []
        run.command(*argv, *sooner, edit=one_thread + FORKED_LAUNCHES)
    for block in blocks("docs/using.md", "python") + blocks("docs/python.md", "python"):
        run.command(edit=f"{one_thread}exec({block!r}, {{}})\nraise SystemExit")


def test_the_public_names_exist(run):
    cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/python.md").read_text(), re.MULTILINE)
    names = []
    for cell in cells:  # in `a.b`, `.c`, the second stands for a.c
        first, *others = re.findall(r"`([\w.]+)", cell)
        names += [first, *(first.rpartition(".")[0] + name if name[0] == "." else name for name in others)]
    edit = f"""
import utils.run.exports, utils.testing, utils.util
g.args = train.parse_args({flags(**TINY | {"max_steps": 1})})
train.main_loop()
state, model, tokenizer, batch = g.state, g.state.model, g.corpus.tokenizer, g.corpus.train_batch(g.options, 0)
{", ".join(names)}
os._exit(7)
"""
    assert len(names) > 30
    run.command(edit=edit, code=7)


def test_the_worked_edits_apply_and_resume_exactly(run, checkout):
    folder = checkout["cwd"]
    for block in blocks("docs/changing.md", "diff"):
        for name, body in re.findall(r"^--- (\S+)\n((?:(?!--- ).*\n)+)", block, re.MULTILINE):
            old, new = ("".join(line[1:] for line in body.splitlines(True) if line[0] != sign) for sign in "+-")
            source = (folder / name).read_text()
            assert source.count(old) == 1, old
            (folder / name).write_text(source.replace(old, new))
    options = flags(**TINY | {"check_model": True}, noise=0.01)
    edit = f"{FROM_THE_COPY}{FORKED_LAUNCHES}"
    assert "resume is exact" in run.command(*options, "--verify_resume", edit=edit).out
    run.command(*options, "--logdir=a", edit=edit)
    assert records(folder / "a")[-1].keys() >= {"weight_norm", "smooth_loss", "z_loss"}
    assert records(folder / "a")[0]["tokens"] == 6 * 8  # the length warm-up


def test_the_manuals_own_model_trains_with_no_edit(run, tmp_path):
    (tmp_path / "mine.py").write_text(blocks("docs/own.md", "python")[0])
    run.command("--model=mine.py:Mine", f"--data={ROOT / 'data'}", "--max_steps=5", "--logdir=a")
    assert summary(tmp_path / "a")["status"] == "finished"


@pytest.fixture
def slurm(checkout):
    """The manual's script as job.sh, on loopback, and a stand-in for scontrol."""
    folder = checkout["cwd"]
    (script,) = (block for block in blocks("docs/scaling.md", "bash") if "#SBATCH" in block)
    loopback = f"--master_addr=127.0.0.1 --master_port={free_port()} --nproc_per_node=1"
    (folder / "job.sh").write_text(script.replace("--standalone --nproc_per_node=4", loopback))
    (folder / "bin/scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    (folder / "bin/scontrol").chmod(0o755)
    checkout["env"]["SLURM_JOB_ID"] = "7"
    return folder


SLOW_TORCHRUN = """#!/bin/bash
trap 'sleep 0.2; echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT > saved; exit' TERM
touch started
while kill -0 $PPID; do sleep 0.05; done
"""


def test_the_slurm_script_waits_for_a_save_when_it_is_cancelled(slurm, checkout):
    (slurm / "bin/torchrun").write_text(SLOW_TORCHRUN)
    (slurm / "bin/torchrun").chmod(0o755)
    with subprocess.Popen(["bash", "job.sh"], **checkout) as job:
        wait_for((slurm / "started").exists)
        job.terminate()
    script = (slurm / "job.sh").read_text()
    notice = int(re.search(r"USR1@(\d+)", script)[1])
    assert 30 < int((slurm / "saved").read_text()) < notice
    assert not (slurm / "requeued").exists()
    assert re.search(r"#SBATCH.* --cpus-per-task=\d", script)


WAITS_FOR_SIGNAL = """\
    while state.step == 2 and not run.signals.pending():
        Path("waiting").touch()
        __import__("time").sleep(0.01)
"""


def test_the_slurm_script_saves_requeues_and_ignores_later_edits(run, slurm, checkout):
    folder = checkout["cwd"]
    job = TINY | {"data": str(ROOT / "data"), "max_steps": 6}
    (folder / "big.yaml").write_text(yamlfile.dump(job, {}, FORMAT))
    source, anchor = (folder / "train.py").read_text(), "    loss, norm, mems = forward_backward(batches)\n"
    (folder / "train.py").write_text(source.replace(anchor, anchor + WAITS_FOR_SIGNAL))

    logdir = folder / "out/big"
    with subprocess.Popen(["bash", "job.sh"], **checkout) as first:
        wait_for((folder / "waiting").exists)
        first.send_signal(signal.SIGUSR1)
    assert (folder / "requeued").read_text() == "requeue 7\n"
    assert summary(logdir)["status"] == "interrupted" and saved_steps(logdir) == [3]

    for name in ("train.py", "big.yaml"):
        (folder / name).write_text("a later edit, half done")
    shell("bash job.sh", checkout)
    run("straight", base=job)
    assert_same_run(folder / "straight", logdir)


def test_each_published_recipe_says_how_to_score_it(run, tmp_path):
    run("RUN")
    for name in ("wt103_base", "wt103_lamb", "enwik8_base"):
        (command,) = re.findall(r"python train.py .*", (ROOT / f"utils/config/presets/{name}.yaml").read_text())
        run.command(*shlex.split(command)[2:], f"--logdir={name}")
        assert summary(tmp_path / name)["test_loss"] != summary(tmp_path / "RUN")["test_loss"]

"""Several processes on loopback."""

import re

import pytest
import torch
from helpers import PRELUDE, TINY, assert_same_run, flags, free_port, records, saved, saved_steps, summary

EXACT = {"exact_reduce": True, "micro_batch_size": 1, "eval_interval": 3, "max_steps": 6}


# DDP's buckets hold 25 MB each, so the tiny model would have only one.
SMALL_BUCKETS = """
import functools
from torch.nn.parallel import DistributedDataParallel as DDP

DDP.__init__ = functools.partialmethod(DDP.__init__, bucket_cap_mb=0.005)
in_step(4, lambda: print("buckets:", g.reducer.model._get_ddp_logging_data()["bucket_sizes"], flush=True))
"""


def test_three_workers_resume_exactly_with_several_buckets_though_one_sees_no_rare_token(run, tmp_path):
    (tmp_path / "text").write_text("a b " * 400 + " ".join(f"rare{i % 50}" for i in range(600)))
    adaptive = {"data": "text", "tokenizer": "word", "cutoffs": "2,20", "div_val": 2, "batch_size": 3, "shuffle": 0}
    run.resumes_exactly([2], workers=3, edit=SMALL_BUCKETS, max_steps=4, max_new_tokens=0, max_eval_steps=1, **adaptive)
    (sizes,) = re.findall("buckets: (.*)", run.processes[0].out)
    assert len(sizes.split(",")) > 2


def test_workers_only_divide_the_rows(run, tmp_path):
    """Four rows at a time: the workers get four and two. Then three workers, one of them idle."""
    settings = {"micro_batch_size": 4, "optim": "sgd", "lr": 0.1, "max_steps": 4, "resume": True}
    run("a", **settings)
    run("b", workers=2, stop_at_step=2, **settings)
    assert "workers 2 → 3" in run("b", workers=3, allow_other_bits=True, **settings).out
    one, several = records(tmp_path / "a"), records(tmp_path / "b")
    assert [r["tokens"] for r in one] == [r["tokens"] for r in several]
    for key in ("loss", "grad_norm"):
        assert [r[key] for r in several] == pytest.approx([r[key] for r in one], rel=1e-4)
    torch.testing.assert_close(saved(tmp_path / "a")["mems"], saved(tmp_path / "b")["mems"], atol=1e-4, rtol=0)


def test_resume_derives_the_accumulation_anew(run, tmp_path):
    settings = {"batch_size": None, "micro_batch_size": 2, "gradient_accumulation_steps": 2, "resume": True}
    run("a", stop_at_step=1, **settings)
    assert "gradient_accumulation_steps 2 → 1" in run("a", workers=2, stop_at_step=2, **settings).out
    run.command("--logdir=a", "--resume", "--stop_at_step=3")
    assert records(tmp_path / "a")[-1]["tokens"] == 3 * 4 * 16


ADAPTIVE = {"tokenizer": "word", "cutoffs": "100,130", "div_val": 2, "optim": "adam"}
OVERFLOWING = {"fp16": True, "static_loss_scale": 2e6, "dynamic_loss_scale": True}


def test_exact_reduce_survives_losing_and_gaining_workers(run, tmp_path):
    """Five rows, so that the workers' shares are unequal. test_own_code.py has an idle worker."""
    settings = EXACT | ADAPTIVE | OVERFLOWING | {"batch_size": 5}
    run("a", **settings)
    for workers, stop in ((1, 1), (3, 4), (2, None)):
        run("b", workers=workers, stop_at_step=stop, resume=True, **settings)
    assert_same_run(tmp_path / "a", tmp_path / "b")
    on_three_workers = records(tmp_path / "b")[1:4]
    assert {record["skipped"] for record in on_three_workers} == {False, True}


def test_exact_reduce_skips_what_is_out_of_its_range(run, tmp_path):
    run("a", edit="scale_loss({2: 1e4, 3: 1e12, 4: float('nan')})", **EXACT | {"max_steps": 5})
    assert [record["skipped"] for record in records(tmp_path / "a")] == [False, False, True, True, False]
    assert records(tmp_path / "a")[1]["grad_norm"] > 1e3


@pytest.mark.parametrize("exact", [False, True])
def test_all_workers_agree_on_a_skip_and_a_signal_that_only_one_sees(run, tmp_path, exact):
    edit = "if os.environ['RANK'] == '1': scale_loss({2: float('inf')}); in_step(4, lambda: send(15))"
    run("a", workers=2, code=143, edit=edit, exact_reduce=exact)
    assert [record["skipped"] for record in records(tmp_path / "a")] == [False, True, False, False]
    assert saved_steps(tmp_path / "a") == [4]


@pytest.mark.parametrize(("rank", "exact"), [(0, True), (1, False)])
def test_one_workers_error_ends_all(run, rank, exact):
    edit = f"if os.environ['RANK'] == '{rank}': in_step(3, lambda: 1 / 0)"
    run("a", workers=2, code=1, edit=edit, exact_reduce=exact)
    failed, other = run.processes[rank].err, run.processes[1 - rank].err
    assert failed.rstrip().endswith("ZeroDivisionError: division by zero")
    assert f"worker {1 - rank} lost another worker" in other and "Traceback" not in other


SHUTDOWN_WAITS_AS_IN_NCCL = """
import sys
from utils.errors import Failure
from utils.run import distributed

def fail():
    raise {error}("the disk is full")

def main(argv, main=train.main):  # as the interpreter calls it; multiprocessing has no excepthook
    try:
        return main(argv)
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 7

if os.environ["RANK"] == "0":
    torch.distributed.destroy_process_group = lambda: time.sleep(500)
    distributed._SECONDS_TO_LEAVE = 0.1
    in_step(3, fail)
    train.main = main
"""


@pytest.mark.parametrize("error", ["Failure", "OSError"])
def test_an_error_ends_all_even_if_the_shutdown_waits_for_the_others(run, error):
    assert "the disk is full" in run("a", workers=2, code=1, edit=SHUTDOWN_WAITS_AS_IN_NCCL.format(error=error)).err
    assert "lost another worker" in run.processes[1].err


def test_all_workers_share_a_refusal_and_one_cold_cache(run, tmp_path):
    run("a", workers=2, bpe=True, cache_dir="cold", stop_at_step=1)
    assert len(list(tmp_path.glob("cold/tokens-*"))) == 1
    assert "already holds a run" in run("a", workers=2, code=2).err


# torchrun's own agent, in a process that has the code imported already. Its workers are forks of that.
AGENT = """
from torch.distributed.run import main as torchrun

def agent(argv, main=train.main):
    train.main = main
    torchrun(["--local-addr=127.0.0.1", "--start-method=fork", "--run-path", *argv])

train.main = agent
"""

ONE_DIES_AND_ONE_HANGS = """
def fail():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    g.folder.saver.wait()
    g.workers.max([0])
    if g.workers.is_main:
        time.sleep(500)  # as in NCCL, so that its agent sees no failure
    send(9)

rank = os.environ["RANK"]
is_first_attempt = not os.path.exists(f"restarts{rank}")
with open(f"restarts{rank}", "w") as file:
    file.write(os.environ["TORCHELASTIC_RESTART_COUNT"])
if is_first_attempt:
    in_step(3, fail)
assert train.main() == 0
"""


def test_a_worker_killed_on_one_of_two_machines_costs_no_bit(run, tmp_path):
    (tmp_path / "dying.py").write_text(PRELUDE + ONE_DIES_AND_ONE_HANGS)
    launcher = "--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"
    settings = {"max_steps": 4, "resume": True, "save_interval": 2}
    run("a", workers=2, **settings)
    argv = [*launcher, str(tmp_path / "dying.py"), *flags(**TINY | settings, logdir="b")]
    for agent in [run.start(argv, AGENT) for _ in range(2)]:
        agent.wait()
    assert {path.read_text() for path in tmp_path.glob("restarts?")} == {"0", "1"}  # the agents count differently
    assert_same_run(tmp_path / "a", tmp_path / "b")
    assert saved(tmp_path / "b")["resumes"] == [2] and summary(tmp_path / "b")["status"] == "finished"


@pytest.mark.cuda(gpus=2)
@pytest.mark.parametrize("exact", [False, True])
def test_two_gpus_resume_exactly(run, exact):
    run.resumes_exactly([5], workers=2, device="cuda", exact_reduce=exact)

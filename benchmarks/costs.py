"""What the promise costs: a save's pause, the time and precision of --exact_reduce, and the loop itself."""

import argparse
import copy
import os
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest import mock

import torch
import torch.nn.functional as F

import train
from utils import g
from utils.optim import schedules
from utils.run.gradients import Reducer
from utils.run.metrics import Record
from utils.run.reducers import ExactReducer

from .common import ROOT, start_run, table

TABLES = "saving", "reduce", "loop"


def saving_table(folder: Path, rounds: int) -> None:
    start_run("--n_layer=15", "--d_model=512", "--n_head=8", "--batch_size=2", f"--logdir={folder}/run", "--keep=2")
    times: dict[str, list[float]] = {"samebits": [], "torch.save and fsync": []}
    run = train.run.Folder()
    with run.opened():
        for _ in range(rounds):
            train.train_step()
            began = time.perf_counter()
            run.save(g.state.state_dict())
            times["samebits"].append(time.perf_counter() - began)
            run.saver.wait()

            began = time.perf_counter()
            with open(folder / "plain.pt", "wb") as file:
                torch.save({"model": g.state.model.state_dict(), "optimizer": g.state.optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
            times["torch.save and fsync"].append(time.perf_counter() - began)
            (folder / "plain.pt").unlink()
    plain = median(times["torch.save and fsync"])
    rows = [[name, f"{t[0]:.3f}", f"{median(t):.3f}", f"{median(t) / plain:.2f}"] for name, t in times.items()]
    size = sum(p.numel() for p in g.state.model.parameters())
    table(
        f"Seconds that a save of {size / 1e6:.0f}M parameters pauses training.", ["", "first", "median", "ratio"], rows
    )


def gradient(reducer: Reducer) -> tuple[float, torch.Tensor]:
    g.reducer, began = reducer, time.perf_counter()
    train.forward_backward([g.corpus.train_batch(g.options, g.state.cursor)])
    return time.perf_counter() - began, torch.cat([grad.flatten() for grad in reducer.grads()]).double()


def reduce_table(rounds: int) -> None:
    rows = []
    for flags in ("--micro_batch_size=8", "--micro_batch_size=2", "--micro_batch_size=8 --d_model=512 --tgt_len=256"):
        start_run(*flags.split())
        for _ in range(3):
            train.train_step()
        reducers = Reducer(g.state), ExactReducer(g.state)
        times = [[gradient(reducer)[0] for reducer in reducers] for _ in range(2 * rounds)]
        plain, exact = (gradient(reducer)[1] for reducer in reducers)
        cost = median(t for _, t in times) / median(t for t, _ in times)
        rows.append([flags, f"{cost:.2f}", f"{(exact - plain).norm() / plain.norm():.1e}"])
    header = ["batch of 16 rows", "time, relative to floats", "relative difference of the gradient"]
    table("--exact_reduce on one worker: forward, backward and sum.", header, rows)


def _loop_seconds(flags: list[str], folder: Path, steps: int) -> tuple[float, float]:
    """Of a step in main_loop, with its checks and its log, and of a bare one. They take turns at every step."""
    quiet = "--eval_interval=0", "--log_interval=0", f"--logdir={folder}"
    start_run(*flags, *quiet, "--device=cpu", "--optim=adamw", f"--max_steps={steps}")
    o, model = g.options, copy.deepcopy(g.state.model.network)
    optimizer = torch.optim.AdamW(model.parameters(), o.lr, weight_decay=o.wd, fused=True)
    text = torch.cat([g.corpus.train_batch(o, i).inputs for i in range(steps)], dim=1).flatten()
    bare_spans = []
    train_step = train.train_step

    def bare_step_and_ours() -> Record:
        began = time.perf_counter()
        rows = text[torch.randint(len(text) - o.tgt_len, (o.batch_size, 1)) + torch.arange(o.tgt_len + 1)]
        optimizer.param_groups[0]["lr"] = schedules.learning_rate(o, g.state.step, steps)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), o.clip)
        optimizer.step()
        loss.item()
        bare_spans.append((began, time.perf_counter()))
        return train_step()

    with mock.patch.object(train, "train_step", bare_step_and_ours):
        train.main_loop(new=False)
    ours = [next_began - ended for (_, ended), (next_began, _) in pairwise(bare_spans)]
    return median(ours), median(ended - began for began, ended in bare_spans)


def loop_table(folder: Path, rounds: int) -> None:
    rows = []
    for steps, flags in ((200, []), (40, ["--model_args={layers: 4, width: 256}", "--tgt_len=128"])):
        ours, bare = _loop_seconds(
            [f"--model={ROOT}/docs/examples/gpt.py:GPT", *flags], folder / str(steps), steps * rounds
        )
        rows.append([" ".join(flags) or "none", f"{1e3 * ours:.1f}", f"{1e3 * bare:.1f}", f"{ours / bare - 1:+.1%}"])
    table("A step of the example GPT with AdamW.", ["options", "samebits, ms", "a bare loop, ms", "excess"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to test (default: the temporary one)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if "saving" in args.tables:
            saving_table(Path(folder), args.rounds)
        if "reduce" in args.tables:
            reduce_table(args.rounds)
        if "loop" in args.tables:
            loop_table(Path(folder), args.rounds)


if __name__ == "__main__":
    main()

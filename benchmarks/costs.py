"""What the promise costs: a save's pause, and the time and precision of --exact_reduce."""

import argparse
import os
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import train
from utils import g
from utils.run.gradients import ExactReducer, Reducer

from .common import start_run, table


def saving_table(folder: Path, rounds: int) -> None:
    start_run("--n_layer=15", "--d_model=512", "--n_head=8", "--batch_size=2", f"--logdir={folder}/run", "--keep=2")
    times: dict[str, list[float]] = {"samebits": [], "torch.save and fsync": []}
    with train.launch.running(None) as run:
        for _ in range(rounds):
            train.train_step()
            began = time.perf_counter()
            run.save()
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to test (default: the temporary one)")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        saving_table(Path(folder), args.rounds)
    reduce_table(args.rounds)


if __name__ == "__main__":
    main()

"""Kill runs at random moments with SIGKILL, resume them, and compare them with the run that never stopped."""

import argparse
import random
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from utils.run import checkpoint
from utils.run.saver import SCRATCH

from .common import ROOT, command, summary, table, timed

# Large weights and a tiny batch, saved at every step, so that much of the time goes to saving.
FLAGS = "--n_layer=2 --d_model=192 --tgt_len=16 --batch_size=4 --dropout=0.1 --threads=1 --device=cpu --max_steps=150"
FLAGS += " --save_interval=1 --eval_interval=10 --max_eval_steps=4 --max_new_tokens=5 --resume"


def launch(logdir: Path) -> list[str]:
    return command(*FLAGS.split(), f"--data={ROOT / 'data'}", f"--logdir={logdir}", f"--cache_dir={logdir}.cache")


def outcome(logdir: Path) -> tuple[object, ...]:
    board = EventAccumulator(str(next(logdir.glob("runs/*"))), {"scalars": 0}, purge_orphaned_data=False).Reload()
    points = [(event.step, event.value) for tag in ("train/loss", "valid/loss") for event in board.Scalars(tag)]
    return summary(logdir)["fingerprint"], (logdir / "metrics.jsonl").read_text(), points


def soak(logdir: Path, kills: int, seed: int) -> Counter[str]:
    """One run, killed up to `kills` times."""
    rng, newest = random.Random(seed), 0
    moments: Counter[str] = Counter()
    while moments.total() < kills:
        with subprocess.Popen(launch(logdir), stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            early = rng.random() < 0.15
            next((line for line in process.stdout if ("tokenizer" if early else "folder is") in line), None)
            time.sleep(rng.uniform(0, 0.1 if early else 0.6))
            process.kill()
        if process.returncode == 0:
            return moments
        found = checkpoint.newest_good(logdir)
        if process.returncode != -9 or (found[1]["step"] if found else 0) < newest or found and found[2]:
            raise SystemExit(f"{logdir}: the run failed, or a checkpoint was lost or damaged")
        newest = found[1]["step"] if found else 0
        moments["while starting" if early else "during a save" if (logdir / SCRATCH).exists() else "elsewhere"] += 1
    timed(launch(logdir))
    return moments


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--at_once", type=int, default=2, help="runs side by side")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(args.at_once) as pool:
        folder = Path(name)
        timed(launch(folder / "straight"))
        moments: Counter[str] = Counter()
        runs: list[Path] = []
        while (left := args.kills - moments.total()) > 0:
            new = [folder / f"run{len(runs) + i}" for i in range(min(left, args.at_once))]
            for counts in pool.map(soak, new, [left // len(new)] * len(new), range(len(runs), len(runs) + len(new))):
                moments += counts
            runs += new
        differing = sum(outcome(run) != outcome(folder / "straight") for run in runs)
    rows = [[f"kills {when}", n] for when, n in moments.most_common()]
    table("SIGKILL at random moments.", ["", "count"], [*rows, ["runs", len(runs)], ["runs that differ", differing]])
    raise SystemExit(bool(differing))


if __name__ == "__main__":
    main()

"""What --portable costs: the time and memory of a step, and the loss of --config=sprint over seeds."""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any

import torch

from .common import ROOT, Contender, command, summary, table, timed

_SMALL = {"vocab_size": 256, "n_layer": 4, "d_model": 256, "tgt_len": 128, "batch_size": 8, "dropout": 0}
_GPT = {"model": f"{ROOT}/docs/examples/gpt.py:GPT", "model_args": "{layers: 4, width: 256}"}
SHAPES: dict[str, dict[str, Any]] = {
    "Transformer-XL": _SMALL,
    "Transformer-XL, d_model 1024": _SMALL | {"d_model": 1024, "n_head": 16},
    "llama": _SMALL | {"model": "llama", "optim": "adamw"},
    "the example GPT": {"vocab_size": 256, "tgt_len": 128, "batch_size": 8, "dropout": 0, "optim": "adamw"} | _GPT,
}


def step_table(device: str, rounds: int) -> None:
    rows = []
    for name, shape in SHAPES.items():
        sides = [
            Contender(sys.executable, "benchmarks.stepper", "ours", shape, device, flags, torch.get_num_threads())
            for flags in ([], ["--portable"])
        ]
        plain, portable = zip(*([side.round() for side in sides] for _ in range(rounds)), strict=True)
        for side in sides:
            side.close()
        before, after = (median(result["seconds"] for result in side) for side in (plain, portable))
        memory = portable[-1]["memory"] / plain[-1]["memory"]
        rows.append([name, f"{1000 * before:.0f}", f"{1000 * after:.0f}", f"{after / before:.2f}", f"{memory:.2f}"])
    table("A training step.", ["", "plain, ms", "portable, ms", "ratio", "ratio of peak memory"], rows)


def loss_table(data: str, device: str, seeds: int) -> None:
    results: dict[str, list[tuple[float, float]]] = {"--no_portable": [], "--portable": []}
    for seed in range(1, seeds + 1):
        for flag, runs in results.items():
            with tempfile.TemporaryDirectory() as folder:
                flags = "--config=sprint", f"--data={data}", f"--device={device}", f"--seed={seed}", flag
                seconds, _ = timed(command(*flags, f"--logdir={folder}"))
                runs.append((summary(Path(folder))["valid_loss"], seconds))
    rows = []
    for flag, runs in results.items():
        losses, times = zip(*runs, strict=True)
        extremes = f"{min(losses):.3f} to {max(losses):.3f}"
        rows.append([flag, f"{mean(losses):.3f} ± {stdev(losses):.3f}", extremes, f"{median(times):.1f}"])
    table(f"--config=sprint, with {seeds} seeds.", ["", "validation loss", "range", "seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="Tiny Shakespeare, for the losses (default: leave them out)")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seeds", type=int, default=8)
    args = parser.parse_args()
    step_table(args.device, args.rounds)
    if args.data:
        loss_table(str(Path(args.data).resolve()), args.device, args.seeds)


if __name__ == "__main__":
    main()

"""The GPT's best rate by width, the GPT beside Llama, a sweep beside a shell loop, and what branching saves."""

import argparse
import json
import math
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from torch.utils.flop_counter import FlopCounterMode

import train
from utils import g

from .common import command, start_run, summary, table, timed

GPT = "--model=gpt", "--optim=muon"
LLAMA = "--model=llama", "--optim=adamw"
ONE_EVALUATION = "--eval_interval=0", "--max_new_tokens=0"
ADAMW = {"lr": [0.0005, 0.001, 0.002, 0.004, 0.008], "adam_beta2": [0.95, 0.999]}
ROUNDS = 3


def swept(grid: dict[str, list[Any]], *flags: str) -> tuple[float, dict[str, dict[str, Any]]]:
    """The seconds, and each cell's summary, with the number of steps in its own log."""
    with tempfile.TemporaryDirectory() as name:
        seconds, _ = timed(command(f"--sweep={json.dumps(grid)}", f"--logdir={name}", *flags))
        cells = {}
        for cell in Path(name).glob("*=*"):
            steps = sum('"split"' not in line for line in (cell / "metrics.jsonl").read_text().splitlines())
            cells[cell.name] = summary(cell) | {"logged": steps}
        return seconds, cells


def looped(runs: list[list[str]]) -> tuple[float, list[str]]:
    """The seconds for one process after another, and their fingerprints."""
    with tempfile.TemporaryDirectory() as name:
        ended = [timed(command(*flags, f"--logdir={name}/{i}")) for i, flags in enumerate(runs)]
    return sum(seconds for seconds, _ in ended), [printed.split()[-1] for _, printed in ended]


def best_rates(corpus: Path, steps: int, widths: list[int], rates: list[float]) -> None:
    flags = *GPT, *ONE_EVALUATION, f"--data={corpus}", "--n_layer=2", f"--max_steps={steps}"
    _, cells = swept({"d_model": widths, "lr": rates}, *flags)
    rows = []
    for width in widths:
        scores = {lr: cells[f"d_model={width},lr={lr}"]["valid_bits_per_byte"] for lr in rates}
        rows.append([width, *(f"{score:.3f}" for score in scores.values()), min(scores, key=scores.__getitem__)])
    table(f"Bits per byte of {' '.join(flags)}, by --lr.", ["d_model", *map(str, rates), "best rate"], rows)


def widths(corpora: list[Path]) -> None:
    best_rates(corpora[0], 200, [64, 128, 256, 512], [0.0075, 0.015, 0.03, 0.06, 0.12])


def default_length(corpora: list[Path]) -> None:
    best_rates(corpora[0], 1500, [64, 128, 256], [0.0075, 0.015, 0.03, 0.06])


def flops_of_step(*flags: str) -> int:
    """With the optimizer's, which summary.json leaves out."""
    start_run(*flags)
    train.train_step()
    with FlopCounterMode(display=False) as counter:
        g.state.optimizer.step()
    return (g.state.about.flops_per_batch or 0) + counter.get_total_flops()


def llama(corpora: list[Path]) -> None:
    steps, rows = 400, []
    for corpus in corpora:
        flags = f"--data={corpus}", *ONE_EVALUATION
        flops = steps * flops_of_step(*GPT, *flags)
        llama_steps = math.ceil(flops / flops_of_step(*LLAMA, *flags))
        _, ours = swept({"seed": [1, 2]}, *GPT, *flags, f"--max_steps={steps}")
        _, theirs = swept(ADAMW, *LLAMA, *flags, f"--max_steps={llama_steps}", "--seed=1")
        score, best = min((cell["valid_bits_per_byte"], name) for name, cell in theirs.items())
        scores = ", ".join(f"{ours[name]['valid_bits_per_byte']:.3f}" for name in sorted(ours))
        rows.append([corpus.name, f"{flops:.3g}", steps, scores, llama_steps, f"{score:.3f}", best])
    header = ["corpus", "FLOPs", "gpt's steps", "its bits per byte", "llama's steps", "its best", "with"]
    table("The GPT at its default rate, and Llama with the best of ten settings of AdamW.", header, rows)


def speed(corpora: list[Path]) -> None:
    flags = ["--config=sprint", f"--data={corpora[0]}"]
    grid: dict[str, list[Any]] = {"lr": [0.02, 0.03, 0.055, 0.08], "seed": [1, 2, 3]}
    runs = [[*flags, f"--lr={lr}", f"--seed={seed}"] for lr in grid["lr"] for seed in grid["seed"]]
    timed(command(*flags, "--prepare"))
    loop, sweep = zip(*((looped(runs)[0], swept(grid, *flags)[0]) for _ in range(ROUNDS)), strict=True)
    rows = [
        [
            name,
            f"{median(seconds):.1f} ({min(seconds):.1f} to {max(seconds):.1f})",
            f"{median(loop) / median(seconds):.2f}",
        ]
        for name, seconds in (("a shell loop", loop), ("--sweep", sweep))
    ]
    table("12 runs of --config=sprint.", ["by", "seconds", "times sooner"], rows)


def lengths(corpora: list[Path]) -> None:
    flags = ["--config=sprint", f"--data={corpora[0]}", "--scheduler=wsd", "--threads=1"]
    budgets = [200, 400, 800, 1600]
    apart, together = [], []
    for _ in range(ROUNDS):
        seconds, fingerprints = looped([[*flags, f"--max_steps={n}"] for n in budgets])
        apart.append(seconds)
        seconds, cells = swept({"max_steps": budgets}, *flags)
        together.append(seconds)
    equal = sum(cells[f"max_steps={n}"]["fingerprint"] == alone for n, alone in zip(budgets, fingerprints, strict=True))
    steps = sum(cell["logged"] for cell in cells.values()) / sum(budgets)
    row = [f"{steps:.1%}", f"{median(together) / median(apart):.1%}", f"{equal} of {len(budgets)}"]
    table(f"A sweep of {budgets} steps, beside separate runs.", ["steps", "time", "equal fingerprints"], [row])


def main() -> None:
    tables = {table.__name__: table for table in (widths, default_length, llama, speed, lengths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path, help="only the table llama uses more than the first")
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    args = parser.parse_args()
    for name in args.tables:
        tables[name]([corpus.resolve() for corpus in args.corpora])


if __name__ == "__main__":
    main()

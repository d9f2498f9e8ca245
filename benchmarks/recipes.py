"""Losses, not times: what the defaults and each choice of sprint and laptop are worth, and --lr=auto beside a sweep."""

import argparse
import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import mean

import train
from utils import g
from utils.run import evaluation
from utils.run.metrics import Record

from .common import start_run, table

SMALL = "--n_layer=2", "--d_model=64", "--max_steps=500"
SWEEPS = {"adam": 0.004, "lamb": 0.02}  # the middle of seven rates, each twice the last
CHANGES = (
    "--token_shift=0",
    "--no_qk_norm",
    "--activation=relu",
    "--no_not_tied",
    "--attn_type=0",
    "--optim=adamw --lr=0.005",
    "--zero_init",
    "--n_layer=6",
    "--n_layer=6 --zero_init",
)
LAPTOP_CHANGES = (
    "--seed=2",
    "--seed=3",
    "--copy_len=0",
    "--bigram_rows=0",
    "--copy_len=0 --bigram_rows=0",
    "--tokenizer=byte --vocab_size=none",
    "--adam_beta1=0.9",
    "--eta_min=0 --ema=none",
    "--max_steps=750",
    "--max_steps=750 --eta_min=0 --ema=none",
)
FORMER = "--init_std=0.02 --lr=0.01 --adam_beta1=0.9 --adam_beta2=0.999 --lamb_floor=0 --clip=0.25 --scheduler=cosine"
FORMER += " --shuffle=0 --no_init_by_name"
WIDE = "--d_model=512 --n_head=8 --max_steps=200"
DEFAULT_CHANGES = (
    *("", "--seed=2", "--seed=3", FORMER),
    *("--token_shift=2", "--token_shift=2 --lamb_floor=0", "--lamb_floor=0"),
    *(WIDE, f"{WIDE} {FORMER}"),
)


def trained(flags: list[str]) -> Record:
    """A run's last evaluation."""
    start_run("--threads=1", "--device=cpu", *flags)
    for _ in range(train.run.progress()[1]):
        train.train_step()
    record = evaluation.evaluate("valid")
    assert record
    return record


def result(flags: list[str]) -> tuple[float, float]:
    """A run's validation loss, and its rate."""
    return trained(flags)["loss"], g.options.lr


def rate_table(pool: ProcessPoolExecutor, corpora: list[Path]) -> None:
    rows = []
    for corpus in corpora:
        for optim, middle in SWEEPS.items():
            rates = ["auto", *(middle * 2**i for i in range(-3, 4))]
            runs = [[*SMALL, f"--data={corpus}", f"--optim={optim}", f"--lr={lr}"] for lr in rates]
            (loss, lr), *sweep = pool.map(result, runs)
            best, best_lr = min(sweep)
            rows.append([corpus.name, optim, lr, f"{loss:.3f}", best_lr, f"{best:.3f}", f"{loss / best - 1:+.1%}"])
    header = ["corpus", "optimizer", "auto rate", "its loss", "best of 7 rates", "its loss", "excess"]
    table(f"--lr=auto with {' '.join(SMALL)}.", header, rows)


def sprint_table(pool: ProcessPoolExecutor, corpora: list[Path]) -> None:
    rows = []
    for change in ("", *CHANGES, "--max_steps=1850"):
        seeds = 1 if "max_steps" in change else 2
        row = [change or "none"]
        for corpus in corpora:
            runs = [["--config=sprint", f"--data={corpus}", f"--seed={i + 1}", *change.split()] for i in range(seeds)]
            row.append(f"{mean(loss for loss, _ in pool.map(result, runs)):.3f}")
        rows.append(row)
    table("Validation loss of --config=sprint, changed.", ["change", *(corpus.name for corpus in corpora)], rows)


def laptop_table(pool: ProcessPoolExecutor, corpora: list[Path]) -> None:
    rows = []
    for change in ("", *LAPTOP_CHANGES):
        runs = [["--config=laptop", f"--data={corpus}", "--seed=1", *change.split()] for corpus in corpora]
        rows.append([change or "none", *(f"{r['bits_per_byte'] * math.log(2):.3f}" for r in pool.map(trained, runs))])
    table("Validation nats per byte of --config=laptop, changed.", ["change", *(c.name for c in corpora)], rows)


def defaults_table(pool: ProcessPoolExecutor, corpora: list[Path]) -> None:
    rows = []
    for change in DEFAULT_CHANGES:
        runs = [[f"--data={corpus}", "--seed=1", *change.split()] for corpus in corpora]
        label = change.replace(FORMER, "the former defaults") or "none"
        rows.append([label, *(f"{loss:.3f}" for loss, _ in pool.map(result, runs))])
    table("Validation loss of the defaults, changed.", ["change", *(corpus.name for corpus in corpora)], rows)


def main() -> None:
    tables = {"defaults": defaults_table, "rates": rate_table, "sprint": sprint_table, "laptop": laptop_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--at_once", type=int, default=2, help="runs side by side, on one thread each")
    args = parser.parse_args()
    with ProcessPoolExecutor(args.at_once, multiprocessing.get_context("spawn")) as pool:
        for name in args.tables:
            tables[name](pool, args.corpora)


if __name__ == "__main__":
    main()

"""Token shards, shuffled and mixed: starts, memory and the speed of batches, by the corpus's size. Linux only."""

import argparse
import json
import shutil
import struct
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np

from utils.build import load_data
from utils.config.resolve import resolve
from utils.run import checkpoint
from utils.text import shards

from .common import table
from .data import measured

WEIGHTS = {"web": 6, "books": 3, "code": 1}
SHARD = 10**8  # tokens, as in llm.c's FineWeb
VOCABULARY = 50_257
SHAPES = (32, 1024, 1), (32, 1024, 16), (8, 1024, 1), (16, 64, 16), (16, 64, 1)  # batch_size, tgt_len, shuffle


def write_shard(path: Path, tokens: int) -> None:
    """In llm.c's format. After its first ids the file is a hole, which reads as zeros and takes no disk."""
    with open(path, "wb") as file:
        file.write(struct.pack("<3i", 20240520, 1, tokens).ljust(1024, b"\0"))
        file.write(np.random.default_rng(0).integers(0, VOCABULARY, min(tokens, 4096), np.uint16).tobytes())
        file.truncate(1024 + 2 * tokens)


def write_mix(folder: Path, megabytes: int) -> dict[str, int]:
    """Three sources, each as large as its weight."""
    for name, weight in WEIGHTS.items():
        (folder / name).mkdir(parents=True)
        tokens = megabytes * 10**6 // 2 * weight // sum(WEIGHTS.values())
        write_shard(folder / name / "val_0.bin", 4096)
        for number, start in enumerate(range(0, tokens, SHARD)):
            write_shard(folder / name / f"train_{number}.bin", min(SHARD, tokens - start))
    return {str(folder / name): weight for name, weight in WEIGHTS.items()}


def start_table(folder: Path, mixes: dict[int, dict[str, int]], rounds: int) -> None:
    results = defaultdict(list)
    run, state = folder / "run", folder / "run/checkpoint-1/state.pt"
    for number in range(rounds + 1):
        for size, mix in mixes.items():
            flags = f"--mix={json.dumps(mix)}", f"--vocab_size={VOCABULARY}", f"--cache_dir={folder}/cache"
            kind = "warm start" if number else "first start"
            results[kind, size].append(measured(*flags, "--d_model=16", f"--logdir={run}", "--stop_at_step=1"))
            saved = checkpoint.snapshot(checkpoint.read(state))
            del saved["checksum"]
            checkpoint.write(saved | {"cursor": size * 440}, state)  # 90% of an epoch, in batches of 16 x 64
            resume = "--resume", "--allow_other_bits", f"--logdir={run}", "--stop_at_step=2"  # its batch is another
            results["late resume", size].append(measured(*resume))
            shutil.rmtree(run)
    rows = []
    for kind in ("first start", "warm start", "late resume"):
        medians = [[median(values) for values in zip(*results[kind, size], strict=True)] for size in mixes]
        rows.append([kind, *(f"{seconds:.2f} s, {peak / 1e9:.2f} GB" for seconds, peak in medians)])
    table("A process that takes one step, and its peak anonymous memory.", ["", *(f"{n:,} MB" for n in mixes)], rows)


def tokens_per_second(o: argparse.Namespace) -> float:
    shards._opened.cache_clear()  # so that opening the files is timed too
    data = load_data(o)
    late = data.batches_per_epoch(o) * 9 // 10
    began = time.perf_counter()
    for batch in range(late, late + 1000):
        data.train_batch(o, batch)
    return 1000 * o.batch_size * o.tgt_len / (time.perf_counter() - began)


def batch_table(folder: Path, mixes: dict[int, dict[str, int]], rounds: int) -> None:
    speeds = defaultdict(list)
    for number in range(rounds):
        for size, mix in mixes.items():
            for rows, length, shuffle in SHAPES:
                given = argparse.Namespace(mix=mix, vocab_size=VOCABULARY, cache_dir=folder / "cache", seed=number)
                vars(given).update(batch_size=rows, tgt_len=length, shuffle=shuffle)
                o = resolve(given, workers=1)
                tokens_per_second(o)  # brings these batches into the page cache, which may have dropped them
                speeds[rows, length, shuffle, size].append(tokens_per_second(o))
    lines = [[*shape, *(f"{median(speeds[*shape, size]) / 1e6:.1f}" for size in mixes)] for shape in SHAPES]
    header = ["rows", "tgt_len", "shuffle", *(f"{size:,} MB" for size in mixes)]
    table("Millions of tokens a second, in 1,000 mixed batches from the page cache.", header, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", nargs="+", type=int, default=[1, 1000, 10_000])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mixes = {size: write_mix(folder / str(size), size) for size in args.megabytes}
        start_table(folder, mixes, args.rounds)
        batch_table(folder, mixes, args.rounds)


if __name__ == "__main__":
    main()

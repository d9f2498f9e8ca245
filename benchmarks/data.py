"""Preparing large corpora: time, memory, warm starts, and word tokenization beside a per-line loop. Linux only."""

import argparse
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import torch

from utils.build import load_data
from utils.config.resolve import resolve
from utils.run import checkpoint

from .common import command, table, timed


def write_corpus(path: Path, megabytes: int, line_breaks: bool) -> Path:
    """Made-up words, 250,000 of them, as frequent as Zipf's law says. A line has about 60, like a paragraph."""
    rng = np.random.default_rng(0)
    letters = "".join(rng.choice(list("eeettaaooiinnsshrdlucmfwypvbgk"), 3_000_000))
    words = np.array([letters[12 * i : 12 * i + 2 + int(np.log(i + 1) * 0.6)] for i in range(250_000)], object)
    words[3] = "\n" if line_breaks else "the"
    with open(path, "w") as file:
        while file.tell() < megabytes * 10**6:
            file.write(" ".join(words[(len(words) ** rng.random(200_000)).astype(int) - 1]) + " ")
    return path


def anonymous_memory(pid: int | str) -> int:
    """Of a process and its children, with shared pages counted once."""
    with suppress(OSError, IndexError):
        own = 1024 * int(re.findall(r"Pss_Anon:\s*(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[0])
        return own + sum(map(anonymous_memory, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    return 0


def measured(*flags: str) -> tuple[float, int]:
    """A whole process's seconds, and its peak anonymous memory."""
    began, peak = time.perf_counter(), 0
    with subprocess.Popen(command(*flags), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, anonymous_memory(process.pid))
            time.sleep(0.05)
    if process.returncode:
        raise SystemExit("train.py failed; its error is above")
    return time.perf_counter() - began, peak


def prepare(text: Path, tokenizer: str, cache: Path) -> tuple[float, int]:
    return measured("--prepare", f"--data={text}", f"--tokenizer={tokenizer}", f"--cache_dir={cache}")


def preparation_table(folder: Path, sizes: list[int]) -> None:
    rows = []
    for line_breaks in (True, False):
        texts = [write_corpus(folder / f"{size}.txt", size, line_breaks) for size in sizes]
        for tokenizer in ("byte", "word", "bpe"):
            row = [tokenizer, "yes" if line_breaks else "none"]
            for text in texts:
                seconds, peak = prepare(text, tokenizer, folder / "cache")
                row += [f"{seconds:.1f}", f"{peak / 1e9:.2f}"]
                shutil.rmtree(folder / "cache")
            rows.append(row)
    header = [f"{size} MB: {what}" for size in sizes for what in ("seconds", "GB")]
    table("--prepare: whole process, and peak anonymous memory.", ["tokenizer", "line breaks", *header], rows)


def start_table(folder: Path, size: int, rounds: int) -> None:
    times: dict[tuple[str, int], list[float]] = {(kind, n): [] for kind in ("warm start", "resume") for n in (1, size)}
    write_corpus(folder / "1.txt", 1, line_breaks=False)
    for _ in range(rounds + 1):  # the first fills the cache
        for n in (1, size):
            run = folder / "run"
            flags = f"--data={folder}/{n}.txt", f"--cache_dir={folder}/cache", f"--logdir={run}", "--epochs=1"
            times["warm start", n].append(timed(command(*flags, "--stop_at_step=1"))[0])
            saved = checkpoint.snapshot(checkpoint.read(run / "checkpoint-1/state.pt"))
            del saved["checksum"]
            checkpoint.write(saved | {"cursor": n * 900}, run / "checkpoint-1/state.pt")  # 90% of the way through
            resume = "--resume", "--allow_other_bits", "--stop_at_step=2"  # its batch is another
            times["resume", n].append(timed(command(*flags, *resume))[0])
            shutil.rmtree(run)
    rows = [[kind, *(f"{median(times[kind, n][1:]):.2f}" for n in (1, size))] for kind in ("warm start", "resume")]
    table(
        "Seconds for a process that takes one step. The resume is 90% into the corpus.",
        ["", "1 MB", f"{size} MB"],
        rows,
    )


def per_line(path: Path) -> torch.Tensor:
    """Count in one pass, and build a tensor for each line in another."""
    counts: Counter[str] = Counter()
    with open(path) as file:
        for line in file:
            counts.update(line.split() + ["<eos>"])
        ids = {word: i for i, (word, _) in enumerate(counts.most_common())}
        file.seek(0)
        return torch.cat([torch.LongTensor([ids[word] for word in line.split() + ["<eos>"]]) for line in file])


def word_table(folder: Path, size: int, rounds: int) -> None:
    text = write_corpus(folder / "words.txt", size, line_breaks=True)
    o = resolve(argparse.Namespace(data=text, tokenizer="word", cache_dir=folder / "cold"), workers=1)
    contenders = {"samebits": lambda: load_data(o), "a per-line loop": lambda: per_line(text)}
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            began = time.perf_counter()
            work()
            speeds[name].append(size / (time.perf_counter() - began))
        shutil.rmtree(folder / "cold")
    rows = [[name, f"{median(s):.1f}", f"{median(speeds['samebits']) / median(s):.1f}"] for name, s in speeds.items()]
    table(f"Word tokenization of {size} MB, counting included.", ["", "MB/s", "samebits' lead"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=["prepare", "words"], default=["prepare", "words"])
    parser.add_argument("--megabytes", nargs="+", type=int, default=[100, 1000])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if "prepare" in args.tables:
            preparation_table(Path(folder), args.megabytes)
            start_table(Path(folder), args.megabytes[-1], args.rounds)
        if "words" in args.tables:
            word_table(Path(folder), args.megabytes[0], args.rounds)


if __name__ == "__main__":
    main()

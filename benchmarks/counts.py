"""What a step asks of a GPU, beside NVIDIA's Transformer-XL. These are counts, not times, and need no GPU."""

import argparse
import json
import sys
from pathlib import Path

from .common import table, timed

SHAPES = {
    "wt103_lamb": ["--dataset=none", "--vocab_size=267735"],
    "enwik8_base": ["--vocab_size=256"],
}
# The same counter on NVIDIA's eager model with float16 weights: forward and backward, without clipping or optimizer.
COLUMNS = "launches", "traffic_gb", "kept_gb", "matmul_tflop", "unaligned_tflop", "host_waits"
NVIDIA = {"wt103_lamb": (11762, 369, 3.94, 26.2, 0.11, 32), "enwik8_base": (898, 75, 5.52, 4.5, 0, 0)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "counter", type=Path, help=f"takes train.py's flags, and ends with JSON of {', '.join(COLUMNS)}"
    )
    args = parser.parse_args()
    rows = []
    for name, flags in SHAPES.items():
        _, printed = timed([sys.executable, str(args.counter.resolve()), f"--config={name}", "--bf16", *flags])
        counts = json.loads(printed.splitlines()[-1])
        rows.append([name, "samebits", *(f"{counts[column]:,}" for column in COLUMNS)])
        rows.append([name, "NVIDIA's, as recorded", *(f"{count:,}" for count in NVIDIA[name])])
    header = ["launches", "traffic, GB", "kept for backward, GB", "matmul TFLOP", "of it unaligned", "host waits"]
    table("One step on CUDA: counts, not times.", ["shape", "code", *header], rows)


if __name__ == "__main__":
    main()

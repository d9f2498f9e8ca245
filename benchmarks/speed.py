"""Speed: a step beside the peers', the time to a loss beside nanoGPT's recipe, and steadiness over a long run."""

import argparse
import math
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import torch

from utils.run import onednn

from .common import ROOT, Contender, command, proc_status, start_run, summary, table, timed
from .stepper import precision_of

# Each needs an environment of its own. litgpt's huggingface_hub is too old for our transformers, which it would import.
PEERS = {"transfo_xl": ["transformers==4.35.2"], "litgpt": ["litgpt==0.5.13", "transformers==4.57.6"]}
Entries = dict[str, tuple[str, list[str]]]  # label -> who in stepper.py, and the flags


def shape(vocab: int, d_model: int, d_inner: int, length: int, batch: int, **more: Any) -> dict[str, Any]:
    sizes = {"vocab_size": vocab, "d_model": d_model, "d_inner": d_inner, "tgt_len": length, "batch_size": batch}
    return {"n_layer": 4, "d_head": 64, "n_head": d_model // 64, **sizes, **more}


SHAPES = {
    "char": shape(256, 256, 1024, 128, 16),
    "bpe": shape(50257, 256, 1024, 128, 8),
    "long": shape(256, 512, 2048, 512, 2),
    "base": shape(267735, 512, 2048, 192, 32, n_layer=16, cutoffs=[19997, 39997, 199997]),  # NVIDIA's
}
GPT_SHAPES = {
    "1M": shape(256, 128, 512, 128, 16, n_head=4, d_head=32),
    "30M": shape(4096, 512, 1536, 256, 4, n_layer=8),
}


def gpt_flop(s: dict[str, Any]) -> float:
    """Per token, with two queries for each key."""
    D, F, T = s["d_model"], s["d_inner"], s["tgt_len"]
    return s["n_layer"] * (18 * D * (D + F) + 12 * D * (T + 1) / 2) + 6 * D * s["vocab_size"]


def xl_flop(s: dict[str, Any]) -> float:
    """Per token, with mem_len = tgt_len. Of an adaptive softmax, only the head is counted."""
    D, A, F, T = s["d_model"], s["n_head"] * s["d_head"], s["d_inner"], s["tgt_len"]
    M, V = T, s.get("cutoffs", [s["vocab_size"]])[0]
    return s["n_layer"] * (6 * (4 * D * A + 2 * D * F) + 8 * D * A * M / T + 18 * A * (M + (T + 1) / 2)) + 6 * D * V


def matmul_speed(device: str, dtype: torch.dtype) -> float:
    a, out = torch.randn(2, 2048, 2048, device=device, dtype=dtype)
    repeats = 100 if device == "cuda" else 1
    for _ in range(2):  # the first wakes the threads
        torch.get_device_module(device).synchronize()
        began = time.perf_counter()
        for _ in range(repeats):
            torch.mm(a, a, out=out)
        torch.get_device_module(device).synchronize()
    return repeats * 2 * 2048**3 / (time.perf_counter() - began)


def python_for(who: str) -> str:
    """A peer's environment is made at its first use, and finds torch in ours."""
    if who not in PEERS:
        return sys.executable
    folder = ROOT / ".venv-peer" / f"{who}-{torch.__version__}"
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (packages / "torch.pth").write_text(f"{Path(torch.__file__).parents[1]}\n")  # after its own packages
        subprocess.run([python, "-m", "pip", "install", "-q", "--no-warn-conflicts", *PEERS[who]], check=True)
        (folder / "ready").touch()
    return str(python)


def has_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


def race(name: str, s: dict[str, Any], flop: float, entries: Entries, args: argparse.Namespace) -> None:
    """Print the table of one shape. The contenders take turns, and the lead is that of the first."""
    precision = ["--bf16" if has_bfloat16() else "--fp16", "--tf32"] if args.device == "cuda" else []
    dtype = precision_of(precision)
    contenders = {
        label: Contender(python_for(who), "benchmarks.stepper", who, s, args.device, precision + flags, args.threads)
        for label, (who, flags) in entries.items()
        if who == "ours" or not args.no_peer
    }
    results: dict[str, list[tuple[float, float, float]]] = {label: [] for label in contenders}
    readings = []
    for _ in range(args.rounds):
        for label, contender in contenders.items():
            before, result = matmul_speed(args.device, dtype), contender.round()
            readings.append(max(before, matmul_speed(args.device, dtype)))
            speed = s["batch_size"] * s["tgt_len"] / result["seconds"]
            results[label].append((speed, speed * flop / readings[-1], result["memory"]))
    rows = []
    ours = median(speed for speed, _, _ in results["samebits"])
    for label, contender in contenders.items():
        contender.close()
        speeds, shares, memories = zip(*results[label], strict=True)
        speed, memory = median(speeds), max(memories) / 1e9
        rows.append([label, f"{speed:,.0f}", f"{median(shares):.0%}", f"{memory:.2f}", f"{ours / speed:.2f}"])
    title = f"A full step of {name} in {dtype}. The matmul ran at {median(readings) / 1e9:,.0f} GFLOP/s."
    table(title, ["trainer", "tokens/s", "share of matmul speed", "peak GB", "samebits' lead"], rows)


def our_entries(flags: list[str], variants: list[str]) -> Entries:
    return {"samebits": ("ours", flags)} | {f"samebits --{each}": ("ours", [*flags, f"--{each}"]) for each in variants}


def step_table(args: argparse.Namespace) -> None:
    variants = args.variants or (["no_deterministic", "compile"] if args.device == "cuda" else ["no_onednn"])
    entries = our_entries(["--dropout=0.1"], variants)
    entries["transformers 4.35.2"] = "transfo_xl", []
    for name in args.shapes or [name for name in SHAPES if name != "base" or args.device == "cuda"]:
        race(f"Transformer-XL, {name},", SHAPES[name], xl_flop(SHAPES[name]), entries, args)


def gpt_table(args: argparse.Namespace) -> None:
    variants = args.variants or ["compile", "no_deterministic" if args.device == "cuda" else "no_onednn"]
    entries = our_entries(["--model=gpt", "--optim=adamw"], variants)
    for label, who in (("litgpt", "litgpt"), ("transformers' Llama", "llama")):
        entries |= {label: (who, []), f"{label}, compiled": (who, ["--compile"])}
    for name, s in GPT_SHAPES.items():
        race(f"the GPT, {name},", s, gpt_flop(s), entries, args)


def sprint(data: Path, seed: int, preset: str) -> tuple[float, float]:
    """Seconds, and validation nats per byte."""
    with tempfile.TemporaryDirectory() as folder:
        places = f"--logdir={folder}/run", f"--cache_dir={folder}/cache", f"--data={data}"
        seconds, _ = timed(command(*f"--config={preset}".split(), "--device=cpu", f"--seed={seed}", *places))
        return seconds, summary(Path(folder) / "run")["valid_bits_per_byte"] * math.log(2)


def sprint_table(args: argparse.Namespace) -> None:
    """Three rounds, in which the recipes take turns. Ours have another seed in each."""
    ours: dict[str, list[tuple[float, float]]] = {"laptop": [], "laptop --no_onednn": [], "sprint": []}
    theirs = []
    for seed in (1, 2, 3):
        for preset, runs in ours.items():
            runs.append(sprint(args.data.resolve(), seed, preset))
        seconds, out = timed([sys.executable, "-m", "benchmarks.nanogpt", str(args.data.resolve())])
        theirs.append((seconds, float(out.split()[-1])))
    rows = []
    recipes = {f"--config={preset}": runs for preset, runs in ours.items()} | {"nanoGPT's CPU recipe": theirs}
    for label, runs in recipes.items():
        times, losses = zip(*runs, strict=True)
        listed = ", ".join(f"{loss:.4f}" for loss in dict.fromkeys(losses))
        spread = f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})"
        rows.append([label, listed, spread, f"{median(times) / median(seconds for seconds, _ in theirs):.2f}"])
    table("Time to a loss: whole process, cold cache.", ["recipe", "nats per byte", "seconds", "share of time"], rows)


def steady_table(args: argparse.Namespace) -> None:
    import train

    rows = []
    data = [f"--data={args.data}"] if args.data else []
    start_run(*data, *args.steady_flags, f"--max_steps={args.steady_steps}", f"--device={args.device}")
    for fifth in range(1, 6):
        times, speeds = [], []
        for step in range(args.steady_steps // 5):
            began = time.perf_counter()
            train.train_step()
            times.append(time.perf_counter() - began)
            if step % (args.steady_steps // 25) == 0:
                speeds.append(matmul_speed(args.device, torch.float32))
        cost = median(times) * median(speeds) / 1e9
        rows.append(
            [fifth * len(times), f"{1e3 * median(times):.1f}", f"{cost:.2f}", f"{proc_status('VmRSS') / 1e9:.3f}"]
        )
    table("A long run, in fifths.", ["up to step", "ms per step", "time × matmul speed, GFLOP", "resident GB"], rows)


def main() -> None:
    tables = {"step": step_table, "gpt": gpt_table, "sprint": sprint_table, "steady": steady_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), help="default: step, and with --data all")
    parser.add_argument(
        "--data", type=Path, help="a folder with train.txt and valid.txt: Tiny Shakespeare, split 90/10"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES))
    parser.add_argument("--variants", nargs="+", help="flags to time too, such as compile")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--steady_steps", type=int, default=15000, help="ten times a default run")
    parser.add_argument("--steady_flags", nargs="*", default=[], help="for train.py, such as --steady_flags=--bpe")
    parser.add_argument("--no_peer", action="store_true")
    args = parser.parse_args()
    if "sprint" in (args.tables or []) and not args.data:
        parser.error("the sprint table needs --data")
    torch.set_num_threads(args.threads)
    onednn.use(args.device == "cpu")  # shares are of the fastest matmul
    for name in args.tables or (tables if args.data else ["step"]):
        tables[name](args)


if __name__ == "__main__":
    main()

"""For the first user with a GPU: kills and resumes, the speed table and the CUDA tests, as a report to paste.

A part that fails or runs out of time is reported, and the next one runs.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from utils.run import environment

from .common import ROOT, command, summary
from .speed import has_bfloat16

STEPS = 150
SHORT = [f"--data={ROOT / 'data'}", "--tokenizer=word", "--adaptive", "--d_model=64", "--tgt_len=16"]
# Attention over several tiles, whose sums could come in any order. The text is Python's standard library.
LONG = ["--d_model=256", "--tgt_len=512", "--mem_len=512", "--max_eval_steps=2"]
RUN = [
    "--n_layer=2",
    "--batch_size=4",
    "--micro_batch_size=2",
    "--dropout=0.1",
    "--dropatt=0.1",
    f"--max_steps={STEPS}",
    "--save_interval=10",
    "--keep=0",
    "--eval_interval=50",
    "--max_new_tokens=0",
]
TAIL = 25  # lines of a failure's output


class Failed(Exception):
    pass


@contextmanager
def _started(argv: list[str], output: Path) -> Iterator[subprocess.Popen[bytes]]:
    """In a process group of its own, so that nothing of it is left to disturb the next part."""
    with open(output, "wb") as file:
        process = subprocess.Popen(argv, stdout=file, stderr=file, cwd=ROOT, start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _tail(output: Path) -> str:
    return "\n".join(output.read_text(errors="replace").splitlines()[-TAIL:])


def run(argv: list[str], folder: Path, deadline: float) -> str:
    """What the command printed, if it succeeds in time."""
    output = folder / "output"
    with _started(argv, output) as process:
        try:
            code = process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            raise Failed(f"out of time; --minutes gives more\n{_tail(output)}") from None
    if code:
        raise Failed(f"exit code {code}\n{_tail(output)}")
    return output.read_text(errors="replace")


def kill_and_resume(flags: list[str], folder: Path, deadline: float) -> str:
    def train(name: str) -> list[str]:
        return command(*RUN, *flags, f"--cache_dir={folder}/cache", f"--logdir={folder / name}", "--resume")

    run(train("straight"), folder, deadline)
    with _started(train("killed"), folder / "output") as victim:
        while victim.poll() is None and time.monotonic() < deadline and not (folder / "killed/checkpoint-20").exists():
            time.sleep(0.01)
    saved = [int(path.name.removeprefix("checkpoint-")) for path in folder.glob("killed/checkpoint-*")]
    if not saved:
        raise Failed(f"the run to be killed saved nothing\n{_tail(folder / 'output')}")
    if max(saved) == STEPS:
        raise Failed("the run was over before the kill")
    if "resuming from" not in run(train("killed"), folder, deadline):
        raise Failed("the killed run began anew")

    straight, resumed = (summary(folder / name)["fingerprint"] for name in ("straight", "killed"))
    if straight != resumed:
        raise Failed(f"the fingerprints differ: {straight} and {resumed}")
    return f"resumed from step {max(saved)}, to the same fingerprint"


def install_peer(folder: Path, deadline: float) -> str:
    run([sys.executable, "-c", "from benchmarks.speed import python_for; python_for('transfo_xl')"], folder, deadline)
    return "installed"


def speed(device: str, shape: str, folder: Path, deadline: float) -> str:
    argv = [sys.executable, "-m", "benchmarks.speed", f"--device={device}", f"--shapes={shape}", "--rounds=3"]
    argv.append("--variants=no_deterministic")
    try:
        return run(argv, folder, deadline)
    except Failed as failure:
        if time.monotonic() > deadline:
            raise
        raise Failed(f"{failure}\n\nWithout the peer:\n{run([*argv, '--no_peer'], folder, deadline)}") from None


def tests(selection: list[str], folder: Path, deadline: float) -> str:
    workers = min(8, os.cpu_count() or 1)
    argv = [sys.executable, "-m", "pytest", *selection, "-n", str(workers), "-q", "-rfE", "--tb=line"]
    return run([*argv, f"--basetemp={folder}/tests"], folder, deadline).splitlines()[-1]


def parts(device: str) -> dict[str, tuple[float, Callable[[Path, float], str]]]:
    """Each with the share of the time by which it must end. What one leaves over goes to the later ones."""
    on_cuda = device == "cuda"
    resumes = {"float32": ["--no_bf16", *SHORT], "float16": ["--fp16", *SHORT]}
    if not on_cuda or has_bfloat16():
        resumes["bfloat16"] = ["--bf16", *SHORT]
    if on_cuda and has_bfloat16():  # the cards that lack one lack the other
        resumes["TF32"] = ["--tf32", *SHORT]
        resumes["bfloat16, T = M = 512"] = ["--bf16", *LONG]
        resumes["bfloat16, T = M = 512, rotary"] = ["--bf16", *LONG, "--attn_type=4"]

    found: dict[str, tuple[float, Callable[[Path, float], str]]] = {}
    for i, (name, flags) in enumerate(resumes.items()):
        found[f"kill and resume in {name}"] = 0.15 + 0.05 * i, partial(kill_and_resume, [f"--device={device}", *flags])
    found["tests of CUDA's forms"] = 0.5, partial(tests, ["tests/test_cuda.py", "-k", "not nvidia"])
    found["transformers 4.35.2, the peer"] = 0.55, install_peer
    if on_cuda:
        found["speed on base"] = 0.7, partial(speed, device, "base")
    found["speed on long"] = 0.8, partial(speed, device, "long")
    found["tests of each feature on CUDA"] = 1.0, partial(tests, ["-m", "cuda", "--ignore=tests/test_cuda.py"])
    return found


def _machine(device: str) -> str:
    commit = environment.provenance()["git_commit"] or "unknown"
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"samebits {commit[:7]} on {environment.hardware(torch.device(device))}, {os.cpu_count()} cores, {software}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--minutes", type=float, default=10, help="for all parts together (default 10)")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. Install a CUDA build of it, or give --device=cpu.")

    print(f"## {_machine(args.device)}", flush=True)
    began, failed = time.monotonic(), []
    for name, (share, part) in parts(args.device).items():
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"\n**{name}**: {part(Path(folder), began + share * 60 * args.minutes).strip()}", flush=True)
            except Exception as failure:  # the report goes on, whatever it is
                cause, _, output = str(failure).partition("\n")
                print(f"\n**{name}**: FAILED, {cause}" + (f"\n\n```\n{output}\n```" if output else ""), flush=True)
                failed.append(name)
    verdict = f"Failed: {', '.join(failed)}" if failed else "Every part passed"
    print(f"\n{verdict}. It took {(time.monotonic() - began) / 60:.1f} minutes.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())

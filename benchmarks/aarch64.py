"""Begin --portable runs here, finish them on an emulated ARM machine, and compare them with runs that stayed here.

It needs Debian or Ubuntu on x86, with: apt install qemu-user-static mmdebstrap
The first call downloads Debian's Python for arm64, and the aarch64 wheels of torch and the other requirements.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distributions, version
from pathlib import Path

from packaging.requirements import Requirement

from .common import ROOT, summary, table

_QEMU = "qemu-aarch64-static"
_CPU = "neoverse-n1"  # as in Graviton2. qemu's default has pointer authentication, which it emulates very slowly.
_PYTHONS = {"bookworm": "3.11", "trixie": "3.13"}  # of Debian's releases
_PLATFORMS = ["manylinux2014_aarch64", *(f"manylinux_2_{glibc}_aarch64" for glibc in range(17, 37))]
_STEPS, _STEPS_HERE = 8, 3
_COMMON = f"--data={ROOT / 'data'} --device=cpu --tgt_len=16 --batch_size=4 --warmup_steps=2 --max_new_tokens=20"
_RUNS = {
    "Transformer-XL, LAMB": ["--n_layer=2", "--d_model=32", "--dropout=0.1", "--dropatt=0.1"],
    "sprint, Muon": ["--config=sprint"],
    "GPT, AdamW": [f"--model={ROOT}/docs/examples/gpt.py:GPT", "--model_args={width: 32}", "--optim=adamw"],
    "LSTM, SGD": [f"--model={ROOT}/docs/examples/lstm.py:LSTM", "--model_args={width: 32}", "--optim=sgd"],
    "llama, Adagrad": ["--model=llama", "--n_layer=2", "--d_model=32", "--dropatt=0.1", "--optim=adagrad"],
}


def install(folder: Path, debian: str, torch: str) -> list[str]:
    """Returns the command that runs the emulated Python. Nothing is installed outside the folder."""
    system, packages = folder / debian, folder / f"{debian}-torch-{torch}"
    folder.mkdir(parents=True, exist_ok=True)
    if not system.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _unpack_debian(debian, Path(scratch, "system"))
            Path(scratch, "system").rename(system)
    if not packages.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _unpack_wheels(_PYTHONS[debian], torch, Path(scratch, "packages"))
            Path(scratch, "packages").rename(packages)
    python = system / "usr" / "bin" / f"python{_PYTHONS[debian]}"
    return [_QEMU, "-cpu", _CPU, "-L", str(system), "-E", f"PYTHONPATH={packages}", str(python)]


def _unpack_debian(release: str, target: Path) -> None:
    wanted = "--variant=extract", "--architectures=arm64", "--include=python3,libstdc++6,libgomp1"
    subprocess.run(["mmdebstrap", *wanted, release, target], check=True)
    if not (target / "lib").exists():
        (target / "lib").symlink_to("usr/lib")


def _unpack_wheels(python: str, torch: str, target: Path) -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", f"--target={target}"]
    pip += ["--no-compile", f"--python-version={python}", *(f"--platform={name}" for name in _PLATFORMS)]
    subprocess.run([*pip, "--no-deps", f"torch=={torch}"], check=True)

    # pip would choose torch's own requirements for x86, which are other ones.
    (installed,) = distributions(name="torch", path=[str(target)])
    arm = {"platform_machine": "aarch64", "python_version": python, "extra": ""}
    needs = [Requirement(line) for line in installed.requires or ()]
    wanted = [str(need).partition(";")[0] for need in needs if not need.marker or need.marker.evaluate(arm)]
    pins = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if "==" in line]
    wanted += [pin for pin in pins if not pin.startswith("torch==")]
    subprocess.run([*pip, *wanted, f"transformers=={version('transformers')}"], check=True)


def train(python: list[str], flags: list[str], logdir: Path, stop: int | None = None) -> str:
    """Returns what it printed."""
    argv = [*python, str(ROOT / "train.py"), *_COMMON.split(), f"--max_steps={_STEPS}", *flags]
    argv += [f"--logdir={logdir}", "--resume", *([f"--stop_at_step={stop}"] if stop else [])]
    done = subprocess.run(argv, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(argv)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def outcome(logdir: Path, printed: str) -> tuple[str, str, str]:
    """The fingerprint, every logged number, and the sample."""
    sample = printed.partition("a sample:")[2].partition("fingerprint")[0]
    return summary(logdir)["fingerprint"], (logdir / "metrics.jsonl").read_text(), sample


def compare(flags: list[str], arm: list[str], steps_here: int) -> tuple[str, str, bool]:
    """The fingerprints of a run that stays here and of one that moves, and whether all else is equal too."""
    with tempfile.TemporaryDirectory() as folder:
        stays, moves = Path(folder, "stays"), Path(folder, "moves")
        expected = outcome(stays, train([sys.executable], flags, stays))
        if steps_here:
            train([sys.executable], flags, moves, stop=steps_here)
        found = outcome(moves, train(arm, flags, moves))
        last_launch = json.loads((moves / "launches.jsonl").read_text().splitlines()[-1])
    if last_launch["step"] != steps_here:
        raise SystemExit(f"the emulated launch began at step {last_launch['step']}, and not at {steps_here}")
    return expected[0], found[0], expected == found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=ROOT / "out" / "aarch64", help="for the downloads")
    parser.add_argument("--debian", choices=_PYTHONS, default="trixie", help="its release decides Python's version")
    # Later wheels need gigabytes of CUDA libraries, and 2.13.0 crashes on import under qemu 7.2.
    parser.add_argument("--torch", default="2.10.0", help="its version on the emulated machine")
    args = parser.parse_args()
    if not (shutil.which(_QEMU) and shutil.which("mmdebstrap")):
        parser.error("qemu or mmdebstrap is missing. Run: apt install qemu-user-static mmdebstrap")
    arm = install(args.folder.resolve(), args.debian, args.torch)
    describe = "import platform, torch; print(platform.machine(), platform.python_version(), torch.__version__)"
    machine, python, torch = subprocess.check_output([*arm, "-c", describe], text=True).split()

    first = next(iter(_RUNS))
    cases = [(name, "--portable", _STEPS_HERE) for name in _RUNS]
    cases += [(first, "--portable", 0), (first, "--no_portable", _STEPS_HERE)]  # from the seed on, and a control
    rows, is_as_promised = [], True
    for name, arithmetic, steps_here in cases:
        stayed, moved, is_equal = compare([*_RUNS[name], arithmetic], arm, steps_here)
        rows.append([name, arithmetic, _STEPS - steps_here, stayed, moved, "equal" if is_equal else "different"])
        is_as_promised &= is_equal == (arithmetic == "--portable")
    header = ["run", "", f"steps on {machine}", "stayed", "moved", "with the losses and the sample"]
    table(f"Runs of {_STEPS} steps, finished on {machine} with Python {python} and torch {torch}.", header, rows)
    return 0 if is_as_promised else 1


if __name__ == "__main__":
    sys.exit(main())

"""The time to reach a step whose checkpoint is gone, beside the time to train to it from the same checkpoint."""

import argparse
import shutil
import tempfile
from pathlib import Path
from statistics import median

from .common import command, table, timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a folder of several text files")
    parser.add_argument("--steps", type=int, default=400, help="from the checkpoint to the step that is wanted")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    kept, wanted = 100, 100 + args.steps
    with tempfile.TemporaryDirectory() as folder:
        paused, run, new = (Path(folder) / name for name in ("paused", "run", "new"))
        options = "--config=sprint", f"--data={args.data}", f"--max_steps={wanted + 10}", "--eval_interval=0"
        timed(command(*options, f"--logdir={paused}", f"--stop_at_step={kept}"))
        shutil.copytree(paused, run)
        timed(command("--resume", f"--logdir={run}"))
        sides = {
            "--resume": command("--resume", f"--logdir={new}", f"--stop_at_step={wanted}"),
            "--branch_from": command(
                f"--branch_from={run}", f"--at_step={wanted}", f"--logdir={new}", f"--stop_at_step={wanted}"
            ),
            "--inspect": command(f"--inspect={run}", f"--at_step={wanted}"),
        }
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(args.rounds):
            for name, argv in sides.items():
                shutil.rmtree(new, ignore_errors=True)
                if name == "--resume":
                    shutil.copytree(paused, new)
                seconds[name].append(timed(argv)[0])
    plain = median(seconds["--resume"])
    rows = [
        [name, f"{median(times):.1f} ({min(times):.1f} to {max(times):.1f})", f"{median(times) / plain:.2f}"]
        for name, times in seconds.items()
    ]
    table(f"Whole processes, from step {kept} to step {wanted}.", ["command", "seconds", "ratio"], rows)


if __name__ == "__main__":
    main()

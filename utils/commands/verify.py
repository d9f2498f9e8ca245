"""--verify_resume: does the code as it is now, with these options, resume bit for bit?"""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

from .. import g
from ..config import yamlfile
from ..config.parse import recorded
from ..errors import Failure, Refusal
from ..run import checkpoint, environment
from .compare import read_run

log = logging.getLogger("samebits")
STEPS = 6  # --stop_at_step sets another number


def script() -> list[str]:
    """This very program, which may be a user's wrapper around train.py."""
    if any(word.replace("-", "_").startswith("__verify_resume") for word in sys.argv[1:]):
        return [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
    return [sys.executable, str(environment.ROOT / "train.py")]


def run(config: Path, logdir: Path, stop: int) -> None:
    flags = [f"--config={config}", f"--logdir={logdir}", f"--stop_at_step={stop}"]
    flags += ["--resume", "--local", "--save_interval=1", "--keep=0", "--max_eval_steps=1"]
    flags += ["--trust_remote_code"] * g.options.trust_remote_code
    done = subprocess.run([*script(), *flags], capture_output=True, text=True, errors="replace")
    if done.returncode:
        message = done.stderr.strip().removeprefix("error: ")
        raise Refusal(message) if done.returncode == 2 else Failure(f"the trial run failed:\n{message}")


def entries(logdir: Path, step: int) -> dict[str, str]:
    saved = checkpoint.read(logdir / f"checkpoint-{step}" / "state.pt")
    parts = checkpoint.trained_parts(saved) | {key: saved[key] for key in ("guard", "plateau", "random", "tokens")}
    return {name: checkpoint.digest(leaf) for name, leaf in checkpoint.leaves(parts)}


def verify_resume() -> int:
    with tempfile.TemporaryDirectory(prefix="samebits-verify-") as scratch:
        config, straight, broken = (Path(scratch) / name for name in ("config.yaml", "straight", "interrupted"))
        given = {name: value for name, value in recorded(g.args).items() if value is not None}
        config.write_text(yamlfile.dump(given, {}), encoding="utf-8")
        run(config, straight, g.options.stop_at_step or STEPS)
        steps = max(checkpoint.in_folder(straight))
        if steps < 2:
            raise Refusal("--verify_resume needs a run of two steps or more. Raise the budget.")
        log.info(f"ran {steps} steps straight; now stopping after step {steps // 2}, and resuming in a new process")
        for stop in (steps // 2, steps):
            run(straight / "config.yaml", broken, stop)  # that one has the tuned values

        logs = read_run(str(straight)).steps, read_run(str(broken)).steps
        for step in range(1, steps + 1):
            names = list(environment.differences(entries(straight, step), entries(broken, step)))
            names += [f"the logged {name}" for name in environment.differences(logs[0][step], logs[1][step])]
            if names:
                cause = "something is not saved: add it with g.state.keep(name, value)"
                if step <= steps // 2:
                    cause = "that is before the interruption: look for a clock or an unseeded generator"
                more = f" and {len(names) - 3} more" * (len(names) > 3)
                log.error(f"the runs differ first at step {step}, in {', '.join(names[:3])}{more}; {cause}")
                return 1
    log.info(f"resume is exact: the whole state is equal after each of {steps} steps")
    return 0

"""The commands that a launch prints: for going on after a pause or a divergence, and for looking into a spike."""

import itertools
import json
import shlex
import sys
from pathlib import Path
from typing import Any

from .. import g
from ..config import stretches
from ..config.flags import STRETCHED, names
from ..config.kinds import is_model_file
from ..config.resolve import default_rate
from ..ownership import START
from . import record

_LOWER = 4  # a run that diverged with unchanged options goes on at a rate this many times lower


def command(*flags: str) -> str:
    """As this launch was started, with the flags that a run's folder does not pass on."""
    name = Path(sys.argv[0]).name
    if g.workers.size > 1:
        script = ["torchrun", f"--nproc_per_node={g.workers.size}", sys.argv[0]]
    elif name == "samebits":
        script = [name]
    else:
        script = ["python", sys.argv[0] if name == "train.py" else "train.py"]
    if is_model_file(g.options.model):
        flags = *flags, f"--model={g.options.model}"
    if g.options.trust_remote_code:
        flags = *flags, "--trust_remote_code"
    return shlex.join([*script, *flags])


def how_to_inspect(step: int) -> str:
    """To follow a message about a spike. Steps that a script takes by hand have no folder to look them up in."""
    logdir = getattr(g, "logdir", None)
    return f"\n  To see its batch: {command(f'--inspect={logdir}', f'--at_step={step}')}" if logdir else ""


def diagnosis(logdir: Path) -> str:
    health, step = g.state.health, g.state.step
    if health.has_diverged:
        finding = f"the run has diverged: its loss is {health.recent[-1]:.4g} at step {step}"
    else:
        finding = f"the loss has risen from {health.lowest:.4g} to {health.recent[-1]:.4g} at step {step}"
    return f"{finding}. {roll_back(logdir)}"


def roll_back(logdir: Path) -> str:
    """Name the last healthy checkpoint, with a command that goes on from it in a new folder."""
    first = record.first_with_parent(record.read(logdir))
    step = g.state.health.checkpoint or (first["step"] if first else 0)
    places = logdir / f"checkpoint-{step}", logdir / START
    healthy = next((place for place in places if place.exists()), None)
    flags = [f"--config={logdir / 'config.yaml'}"]
    if healthy:
        flags.append(f"--load_state_fn={healthy}")
    flags += [f"--logdir={_new_logdir(logdir, step)}", "--resume"]
    flags += [f"--{name}={as_typed(value)}" for name, value in _safer_options(step).items()]
    found = f"The last healthy checkpoint is {healthy}, and it is kept" if healthy else "No checkpoint is healthy"
    return f"{found}. To go on: {command(*flags)}"


def _new_logdir(logdir: Path, step: int) -> Path:
    stem = Path("out/run") if logdir.name in ("", "..") else logdir
    endings = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
    folders = (Path(f"{stem}-from-{step}{ending}") for ending in endings)
    return next(folder for folder in folders if not folder.exists())


def _safer_options(step: int) -> dict[str, Any]:
    """Undo what resumes have changed since that step. If none of them raised the rate, lower it."""
    o, given = g.options, g.state.about["options"]
    then = stretches.in_force(given, step - 1)
    risky = [name for name in names("Optimizer", "Model", "Device") if name in STRETCHED]
    safer = {name: then[name] for name in risky if then[name] != given[name]}
    lr = default_rate(o) if then["lr"] is None else then["lr"]
    if lr >= o.lr:
        lr = float(f"{min(o.lr / _LOWER, default_rate(o)):.3g}")
    safer["lr"] = lr
    if then["eta_min"] > lr:
        safer["eta_min"] = lr
    return safer


def as_typed(value: Any) -> str:
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)

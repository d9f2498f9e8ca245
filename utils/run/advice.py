"""What a launch says when it ends or goes wrong, with the command that goes on from there."""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

from .. import g
from ..config import stretches
from ..config.code import flags_for_code
from ..config.flags import STRETCHED, names
from ..config.resolve import default_rate
from ..errors import log
from ..optim.guard import LossTooHigh, SpikeError
from ..ownership import START
from . import environment, record
from .options import options_change

_RATE_DIVISOR = 4  # for the learning rate of a run that diverged, unless a resume had raised it


def command(*flags: str) -> str:
    """A command that starts as this launch did. It adds the flags that run code, which a folder never passes on."""
    module = vars(sys.modules["__main__"]).get("__spec__")
    script = ["-m", module.name] if module else [sys.argv[0]]
    if g.workers.size > 1:
        script = ["torchrun", f"--nproc_per_node={g.workers.size}", *script]
    elif Path(sys.argv[0]).name == "samebits":
        script = ["samebits"]
    elif environment.script():
        script = ["python", *script]
    else:  # a notebook, or a program such as pytest
        script = ["python", "train.py"]
    flags = *flags, *flags_for_code(g.given)
    if g.options.trust_remote_code:
        flags = *flags, "--trust_remote_code"
    return shlex.join([*script, *flags])


def how_to_inspect(step: int) -> str:
    """A line for a message about a spike. Empty for a script's own train_step(), which has no folder."""
    if not g.logdir:
        return ""
    return "\n  To see its batch: " + command(f"--inspect={g.logdir}", f"--at_step={step}")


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
    first_step = first["step"] if first else 0
    step = g.state.health.checkpoint or first_step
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
    folder, number = Path(f"{stem}-from-{step}"), 1
    while folder.exists():
        number += 1
        folder = Path(f"{stem}-from-{step}-{number}")
    return folder


def _safer_options(step: int) -> dict[str, Any]:
    """Undo what resumes have changed since that step. If none of them raised the rate, lower it."""
    o, given = g.options, g.state.about.given
    then = stretches.in_force(given, step - 1)
    risky = [name for name in names("Optimizer", "Model", "Device") if name in STRETCHED]
    safer = {name: then[name] for name in risky if then[name] != given[name]}
    lr = default_rate(o) if then["lr"] is None else then["lr"]
    if lr >= o.lr:
        lr = float(f"{min(o.lr / _RATE_DIVISOR, default_rate(o)):.3g}")
    safer["lr"] = lr
    if then["eta_min"] > lr:
        safer["eta_min"] = lr
    return safer


def as_typed(value: Any) -> str:
    """An option's value as it is written on the command line."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)


def report_status(status: str, saved_in: Path) -> None:
    plateau = g.state.plateau
    if status == "early_stopped":
        best = f"the valid loss {plateau.best_loss or 0:.4f} of step {plateau.best_step}"
        log.info(f"stopping early: {plateau.since_best} evaluation(s) have not beaten {best}")
    log.info(f"{status} at step {g.state.step}, saved in {saved_in}")


def spike_message(spike: SpikeError, logdir: Path) -> str:
    if g.state.health.has_diverged:
        return f"{spike}; {diagnosis(logdir)}"
    by_watchdog = isinstance(spike, LossTooHigh)
    remedy = "--loss_watchdog_threshold=none" if by_watchdog else g.state.guard.remedy(g.options)
    was_not_taken = g.options.spike_action == "stop" and not by_watchdog
    inspect = how_to_inspect(g.state.step + 1 if was_not_taken else g.state.step)
    return f"{spike}{inspect}\n  To go on: {command('--resume', f'--logdir={logdir}', remedy)}"


def say_how_to_go_on(status: str, logdir: Path) -> None:
    health = g.state.health
    if options_change():
        log.info(how_to_change_options())
        return
    had_better_checkpoint = health.has_risen and health.checkpoint is not None
    fails_later = status == "diverged"  # Folder.fail_if_diverged() then gives the same message
    if (health.has_diverged or had_better_checkpoint) and not fails_later:
        log.warning(diagnosis(logdir))
    if status in ("paused", "interrupted") and not health.has_diverged:
        log.info(f"to go on: {command('--resume', f'--logdir={logdir}')}")


def how_to_change_options() -> str:
    return (
        f"--earlier_options changes the options at step {g.state.step}, so the run must be set up anew. Call "
        "save_state(), give that file as g.args.load_state_fn, call setup(), and repeat the script's changes"
    )

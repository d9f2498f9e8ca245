"""What a launch says and writes at its end: its status, how to go on, and summary.json."""

from pathlib import Path
from typing import Any

from .. import g
from ..errors import log
from ..files import write_text
from ..optim.guard import SpikeError
from . import advice, watch
from .metrics import to_json
from .options import options_change


def report_status(status: str, saved_in: Path) -> None:
    plateau = g.state.plateau
    if status == "early_stopped":
        best = f"the valid loss {plateau.best_loss or 0:.4f} of step {plateau.best_step}"
        log.info(f"stopping early: {plateau.since_best} evaluation(s) have not beaten {best}")
    log.info(f"{status} at step {g.state.step}, saved in {saved_in}")


def spike_message(spike: SpikeError, logdir: Path) -> str:
    if g.state.health.has_diverged:
        return f"{spike}; {advice.diagnosis(logdir)}"
    by_watchdog = isinstance(spike, watch.LossTooHigh)
    remedy = "--loss_watchdog_threshold=none" if by_watchdog else g.state.guard.remedy(g.options)
    was_not_taken = g.options.spike_action == "stop" and not by_watchdog
    inspect = advice.how_to_inspect(g.state.step + 1 if was_not_taken else g.state.step)
    return f"{spike}{inspect}\n  To go on: {advice.command('--resume', f'--logdir={logdir}', remedy)}"


def say_how_to_go_on(status: str, logdir: Path) -> None:
    health = g.state.health
    if options_change():
        log.info(watch.how_to_change_options())
        return
    had_better_checkpoint = health.has_risen and health.checkpoint is not None
    fails_later = status == "diverged"  # Folder.fail_if_diverged() then gives the same message
    if (health.has_diverged or had_better_checkpoint) and not fails_later:
        log.warning(advice.diagnosis(logdir))
    if status in ("paused", "interrupted") and not health.has_diverged:
        log.info(f"to go on: {advice.command('--resume', f'--logdir={logdir}')}")


def flattened(summary: dict[str, Any]) -> dict[str, Any]:
    """Turn the records "valid" and "test" into valid_loss and so on. One from an earlier step is dropped."""
    summary = dict(summary)
    for split in ("valid", "test"):
        scores = summary.pop(split, None)
        if scores and scores["step"] == summary["step"]:
            summary |= {f"{split}_{name}": value for name, value in scores.items() if name not in ("step", "split")}
    return summary


def write_summary(logdir: Path, summary: dict[str, Any]) -> None:
    if g.workers.is_main:
        write_text(logdir / "summary.json", to_json(flattened(summary), indent=1) + "\n")
    log.info(f"fingerprint {summary['fingerprint']}")

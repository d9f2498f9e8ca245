"""--verify_resume: does the code as it is now, with these options, resume bit for bit?

It runs a miniature of the run twice, straight and interrupted. Budget, epochs and intervals are scaled down, so that
a few steps pass through all that a long run does.
"""

import logging
import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import g
from ..config import yamlfile
from ..config.flags import names as flag_names
from ..config.kinds import is_model_file
from ..config.parse import Options, recorded
from ..errors import Failure, Refusal
from ..run import checkpoint, environment
from .compare import Run, read_run

log = logging.getLogger("samebits")
STEPS = 24  # --stop_at_step sets another number

_States = dict[int, dict[str, str]]  # step -> entries()


def script() -> list[str]:
    """This very program, which may be a user's wrapper around train.py."""
    if any(word.replace("-", "_").startswith("__verify_resume") for word in sys.argv[1:]):
        return [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]]
    return [sys.executable, str(environment.ROOT / "train.py")]


def _miniature(o: Namespace, steps: int) -> Options:
    """The options that change. Each interval comes round several times, and an epoch ends halfway."""
    interval = max(1, steps // 6)
    limits = {name: interval for name in vars(o) if name.endswith(("_interval", "_every"))}  # a user's flags too
    limits |= {"warmup_steps": interval, "relora_steps": 2 * interval, "max_new_tokens": 8, "shuffle": interval}
    limits |= {"relora_warmup_steps": interval // 2, "relora_anneal_steps": interval // 2}
    changes: Options = {
        name: min(getattr(o, name), most) for name, most in limits.items() if type(getattr(o, name)) is int
    }

    changes["max_steps"] = steps
    changes["earlier_options"] = None
    changes |= dict.fromkeys(flag_names("Weights & Biases"))
    if not o.mix:  # which has no epoch to end
        changes["max_epoch_batches"] = min(o.max_epoch_batches or steps, max(1, steps // 2))
    changes["max_eval_steps"] = 2  # the second segment has memory
    changes.setdefault("max_new_tokens", 8)
    if o.warmup_tokens:
        changes |= {"warmup_tokens": None, "warmup_steps": interval}
    if o.epochs:
        changes["epochs"] = max(o.epochs, steps)
    return changes


def run(config: Path, logdir: Path, stop: int, states: _States | None = None) -> None:
    """One launch, in a new interpreter. With `states`, each checkpoint but the last goes there, and off the disk."""
    flags = [f"--config={config}", f"--logdir={logdir}", f"--stop_at_step={stop}"]
    flags += ["--resume", "--local", "--save_interval=1", "--keep=0"]
    if g.options.trust_remote_code:
        flags.append("--trust_remote_code")
    if is_model_file(g.options.model):
        flags.append(f"--model={g.options.model}")
    # Each launch has a hash seed of its own, so that a dependence on the order of a set shows.
    variables = os.environ | {"PYTHONHASHSEED": str(2 * stop + (logdir.name == "straight"))}
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([*script(), *flags], stdout=subprocess.DEVNULL, stderr=errors, env=variables)
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                if states is not None:
                    _collect(logdir, states)
        finally:
            process.kill()
            process.wait()
        errors.seek(0)
        message = errors.read().decode(errors="replace").strip().removeprefix("error: ")
    if process.returncode:
        raise Refusal(message) if process.returncode == 2 else Failure(f"the trial run failed:\n{message}")


def _collect(logdir: Path, states: _States) -> None:
    folders = checkpoint.in_folder(logdir)
    for step, folder in folders.items():
        if step not in states:
            states[step] = entries(logdir, step)
        if step < max(folders) - 1:  # a launch that is starting may still read the newest
            shutil.rmtree(folder)


def entries(logdir: Path, step: int) -> dict[str, str]:
    """The hash of each part of a checkpoint's state."""
    saved = checkpoint.read(logdir / f"checkpoint-{step}" / "state.pt")
    parts = checkpoint.trained_parts(saved) | {key: saved[key] for key in ("guard", "plateau", "random", "tokens")}
    parts["optimizer"]["param_groups"] = saved["optimizer"]["param_groups"]
    return {name: checkpoint.digest(leaf) for name, leaf in checkpoint.leaves(parts)}


def _logged(run: Run, step: int) -> dict[str, Any]:
    evaluations = {split: record for (at, split), record in run.evaluations.items() if at == step}
    return run.steps.get(step, {}) | evaluations


def verify_resume() -> int:
    o = g.options
    planned = o.stop_at_step or STEPS
    changes = _miniature(o, planned)
    states: tuple[_States, _States] = {}, {}
    with tempfile.TemporaryDirectory(prefix="samebits-verify-") as scratch:
        config, straight, broken = (Path(scratch) / name for name in ("config.yaml", "straight", "interrupted"))
        given = {name: value for name, value in (recorded(g.args) | changes).items() if value is not None}
        config.write_text(yamlfile.dump(given, {}), encoding="utf-8")
        run(config, straight, planned, states[0])
        steps = max(states[0])
        if steps < 2:
            raise Refusal("--verify_resume needs a run of two steps or more. Raise the budget.")
        stops = sorted({min(3, steps // 2), steps // 2})  # between two evaluations; and on one, at an epoch's end
        listed = " and ".join(map(str, stops))
        log.info(f"ran {steps} steps straight; now stopping after step {listed}, and resuming in new processes")
        for stop in (*stops, steps):
            run(straight / "config.yaml", broken, stop, states[1])  # that config has the tuned values
        runs = read_run(str(straight)), read_run(str(broken))

    for step in range(1, steps + 1):
        logged = environment.differences(_logged(runs[0], step), _logged(runs[1], step))
        names = list(environment.differences(states[0][step], states[1].get(step, {})))
        names += [f"the logged {name}" for name in logged]
        if names:
            log.error(_explain(step, names, logged, stops[0]))
            return 1
    log.info(f"resume is exact: the whole state and the log are equal after each of {steps} steps")
    _report_coverage(runs[0], steps, stops)
    return 0


def _explain(step: int, names: list[str], logged: dict[str, tuple[Any, Any]], first_stop: int) -> str:
    shown = ", ".join(names[:3])
    if len(names) > 3:
        shown += f" and {len(names) - 3} more"
    for name in ("loss", "valid.loss", "test.loss"):
        if name in logged:
            shown += " ({} {} | {})".format(name.replace(".", " "), *logged[name])
    if step <= first_stop:
        cause = "that is before the interruption: look for a clock, an unseeded generator or the order of a set"
    else:
        cause = "something is not saved: add it with g.state.keep(name, value), or to the model as a buffer"
    return f"the runs differ first at step {step}, in {shown}; {cause}"


def _report_coverage(trial: Run, steps: int, stops: list[int]) -> None:
    o = g.options
    scaled = [f"{name}={trial.options[name]}" for name in _miniature(o, steps) if trial.options.get(name)]
    log.info(f"covered: a save at every step and {len(trial.evaluations)} evaluation(s), with {', '.join(scaled)}")
    gaps = [
        (True, f"what first happens after step {steps} (--stop_at_step=N checks N steps)"),
        (True, f"what is lost only by a stop at another step than {' or '.join(map(str, stops))}"),
        (True, "several workers"),
        (True, "the text of samples"),
        (not trial.evaluations, "evaluation, for want of validation text"),
        (not any(record["skipped"] for record in trial.steps.values()), "skipped steps"),
        (o.reduce_lr_on_plateau or o.increase_batch_on_plateau, "plateaus, unless one happened to occur"),
        (o.fp16, "the growth of the loss scale"),
    ]
    log.info("not covered: " + "; ".join(gap for applies, gap in gaps if applies))

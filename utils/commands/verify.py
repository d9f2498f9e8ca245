"""--verify_resume: does the code as it is now, with these options, resume bit for bit?

It runs a miniature of the run twice, straight and interrupted. Budget, epochs and intervals are scaled down, so that
a few steps pass through all that a long run does.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from .. import g
from ..config import yamlfile
from ..config.code import flags_for_code, is_code
from ..config.flags import names as flag_names
from ..config.options import Options
from ..errors import Failure, Refusal
from ..run import checkpoint, environment
from ..run.console import log
from ..text.sources import listed
from .runs import Run, read_run
from .states import hashes, others, trained

STEPS = 24  # --stop_at_step sets another number

_States = dict[int, dict[str, str]]  # step -> the hash of each entry


def script() -> list[str]:
    """The command that started this process, without its flags. It may be a user's wrapper around train.py."""
    flags = sys.argv[1:]
    if any(word.replace("-", "_").startswith("__verify_resume") for word in flags):
        return [sys.executable, *sys.orig_argv[1 : -len(flags)]]
    return [sys.executable, str(environment.ROOT / "train.py")]


def _miniature(o: Namespace, steps: int) -> Options:
    """The options that shrink the run to `steps`. Each interval recurs several times, and an epoch ends halfway."""
    interval = max(1, steps // 6)
    limits = {name: interval for name in vars(o) if name.endswith(("_interval", "_every"))}  # a user's flags too
    limits |= {"warmup_steps": interval, "relora_steps": 2 * interval, "max_new_tokens": 8, "shuffle": interval}
    limits |= {"relora_warmup_steps": interval // 2, "relora_anneal_steps": interval // 2}
    counts = {name: value for name, value in vars(o).items() if type(value) is int}  # and not a bool
    changes: Options = {name: min(counts[name], limit) for name, limit in limits.items() if name in counts}

    changes["max_steps"] = steps
    changes["earlier_options"] = None
    changes |= dict.fromkeys(flag_names("Weights & Biases"))
    if not (o.mix or is_code(o.data)):  # those have no epochs
        changes["max_epoch_batches"] = min(o.max_epoch_batches or steps, max(1, steps // 2))
    changes["max_eval_steps"] = 2  # the second segment is the first that uses memory
    changes.setdefault("max_new_tokens", 8)
    if o.warmup_tokens:
        changes |= {"warmup_tokens": None, "warmup_steps": interval}
    if o.epochs:
        changes["epochs"] = max(o.epochs, steps)
    return changes


def run(config: Path, logdir: Path, stop: int, states: _States) -> None:
    """Train up to step `stop` in a new interpreter. Collect each checkpoint's hashes in `states`."""
    flags = [f"--config={config}", f"--logdir={logdir}", f"--stop_at_step={stop}"]
    flags += ["--resume", "--local", "--save_interval=1", "--keep=0"]
    flags.append("--allow_other_bits")  # the comparison here says more than a refusal would
    if g.options.trust_remote_code:
        flags.append("--trust_remote_code")
    flags += flags_for_code(g.given)
    # A different hash seed for each launch exposes code that depends on the order of a set.
    hash_seed = 2 * stop + 1 if logdir.name == "straight" else 2 * stop
    variables = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen([*script(), *flags], stdout=subprocess.DEVNULL, stderr=errors, env=variables)
        try:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0.2)
                _collect(logdir, states, has_ended=process.returncode is not None)
        finally:
            process.kill()
            process.wait()
        errors.seek(0)
        message = errors.read().decode(errors="replace")
    message = f"\n{message}".split("\nerror: ", 1)[-1].strip()  # warnings may come before it
    if process.returncode == 2:
        raise Refusal(message)
    if process.returncode:
        raise Failure(f"the trial run failed:\n{message}")


def _collect(logdir: Path, states: _States, has_ended: bool) -> None:
    """Hash the new checkpoints, and delete the old ones, since a checkpoint for every step could fill the disk."""
    folders = checkpoint.in_folder(logdir)
    for step, folder in folders.items():
        is_final = has_ended or step < max(folders)  # a step may be saved before its evaluation, and again after it
        if is_final and step not in states:
            saved = checkpoint.read(folder / "state.pt")
            states[step] = hashes(trained(saved) | others(saved))
        if step < max(folders) - 1:  # a launch that is starting may still read the newest
            shutil.rmtree(folder)


def _logged(run: Run, step: int) -> dict[str, Any]:
    evaluations = {split: record for (at, split), record in run.evaluations.items() if at == step}
    return run.steps.get(step, {}) | evaluations


def verify_resume(train: ModuleType) -> None:
    o = g.options
    planned = o.stop_at_step or STEPS
    options = g.given | _miniature(o, planned)
    options = {name: value for name, value in options.items() if value is not None}
    straight_states: _States = {}
    resumed_states: _States = {}
    with tempfile.TemporaryDirectory(prefix="samebits-verify-") as name:
        scratch = Path(name)
        (scratch / "config.yaml").write_text(yamlfile.dump(options, {}, checkpoint.FORMAT), encoding="utf-8")
        run(scratch / "config.yaml", scratch / "straight", planned, straight_states)
        steps = max(straight_states)
        if steps < 2:
            raise Refusal("--verify_resume needs a run of two steps or more. Raise the budget.")

        # By default, the first stop is between two evaluations. The second is on one, and at the end of an epoch.
        stops = sorted({min(3, steps // 2), steps // 2})
        both = " and ".join(map(str, stops))
        log.info(f"ran {steps} steps straight; now stopping after step {both}, and resuming in new processes")
        tuned_config = scratch / "straight" / "config.yaml"  # with a number in place of each `auto`
        for stop in (*stops, steps):
            run(tuned_config, scratch / "interrupted", stop, resumed_states)
        straight = read_run(str(scratch / "straight"))
        resumed = read_run(str(scratch / "interrupted"))

    for step in range(1, steps + 1):
        in_state = environment.differences(straight_states[step], resumed_states.get(step, {}))
        in_log = environment.differences(_logged(straight, step), _logged(resumed, step))
        if in_state or in_log:
            raise Failure(_explain(step, list(in_state), in_log, stops[0]))
    log.info(f"resume is exact: the whole state and the log are equal after each of {steps} steps")
    _report_coverage(straight, steps, stops)


def _explain(step: int, in_state: list[str], in_log: dict[str, tuple[Any, Any]], first_stop: int) -> str:
    shown = listed(in_state + [f"the logged {name}" for name in in_log], most=3)
    for name in ("loss", "valid.loss", "test.loss"):
        if name in in_log:
            straight, resumed = in_log[name]
            shown += f" ({name.replace('.', ' ')} {straight} | {resumed})"
    if step <= first_stop:
        cause = "that is before the interruption: look for a clock, an unseeded generator or the order of a set"
    else:
        cause = "something is not saved: add it with g.state.keep(name, value), or to the model as a buffer"
    return f"the runs differ first at step {step}, in {shown}; {cause}"


def _report_coverage(trial: Run, steps: int, stops: list[int]) -> None:
    o = g.options
    scaled = [f"{name}={trial.options[name]}" for name in _miniature(o, steps) if trial.options.get(name)]
    log.info(f"covered: a save at every step and {len(trial.evaluations)} evaluation(s), with {', '.join(scaled)}")
    log.info(
        f"not covered: what first happens after step {steps} (--stop_at_step=N checks N steps); what is lost only by "
        f"a stop at another step than {' or '.join(map(str, stops))}; several workers; the text of samples; and any "
        "skipped step, plateau or growth of the loss scale that did not occur"
    )

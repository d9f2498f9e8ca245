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
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from .. import g
from ..config import yamlfile
from ..config.code import flags_for_code, is_code
from ..config.flags import names as flag_names
from ..config.options import Options
from ..errors import Failure, Refusal, log
from ..run import checkpoint, environment
from ..run.logged import read_lines
from ..text.sources import listed
from .states import entries

STEPS = 24  # --stop_at_step sets another number

_Results = defaultdict[int, Options]  # step -> the hash of each entry of the state, and each logged value


def verify_resume(train: ModuleType) -> None:
    planned = g.options.stop_at_step or STEPS
    scaled = _miniature(g.options, planned)
    options = {name: value for name, value in (g.given | scaled).items() if value is not None}
    straight: _Results = defaultdict(dict)
    resumed: _Results = defaultdict(dict)
    with tempfile.TemporaryDirectory(prefix="samebits-verify-") as name:
        scratch = Path(name)
        (scratch / "config.yaml").write_text(yamlfile.dump(options, {}, checkpoint.FORMAT), encoding="utf-8")
        _launch(scratch / "config.yaml", scratch / "straight", planned, straight)
        if (steps := max(straight, default=0)) < 2:
            raise Refusal("--verify_resume needs a run of two steps or more. Raise the budget.")
        # By default, the first stop is between two evaluations. The second is on one, and at the end of an epoch.
        stops = sorted({min(3, steps // 2), steps // 2})
        log.info(f"ran {steps} steps straight; now stopping after the steps {stops}, and resuming in new processes")
        for stop in (*stops, steps):  # this config has a number in place of each `auto`
            _launch(scratch / "straight/config.yaml", scratch / "interrupted", stop, resumed)
        for folder, results in (("straight", straight), ("interrupted", resumed)):
            for line in read_lines(scratch / folder):
                results[line["step"]] |= {f"the logged {line['split']} {name}": line[name] for name in line}

    for step in range(1, steps + 1):
        ours, theirs = straight[step], resumed[step]
        if names := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            cause = "something is not saved: add it with g.state.keep(name, value), or to the model as a buffer"
            if step <= stops[0]:
                cause = "that is before the interruption: look for a clock, an unseeded generator or the order of a set"
            raise Failure(f"the runs differ first at step {step}, in {listed(names, most=3)}; {cause}")
    log.info(f"resume is exact: the whole state and the log are equal after each of {steps} steps")
    settings = ", ".join(f"{name}={value}" for name, value in scaled.items() if value)
    log.info(f"covered: a save at every step, and the evaluations, with {settings}")
    log.info(
        f"not covered: what first happens after step {steps} (--stop_at_step=N checks N steps); what is lost only by "
        f"a stop at another step than {' or '.join(map(str, stops))}; several workers; the text of samples; and any "
        "skipped step, plateau or growth of the loss scale that did not occur"
    )


def _miniature(o: Namespace, steps: int) -> Options:
    """The options that shrink the run to `steps`. Each interval recurs several times, and an epoch ends halfway."""
    interval = max(1, steps // 6)
    limits = {name: interval for name in vars(o) if name.endswith(("_interval", "_every"))}  # a user's flags too
    limits |= {"warmup_steps": interval, "relora_steps": 2 * interval, "max_new_tokens": 8, "shuffle": interval}
    limits |= {"relora_warmup_steps": interval // 2, "relora_anneal_steps": interval // 2}
    changes: Options = {"max_steps": steps, "max_new_tokens": 8}
    changes["max_eval_steps"] = 2  # the second segment is the first that uses memory
    changes |= dict.fromkeys(["earlier_options", *flag_names("Weights & Biases")])
    for name, limit in limits.items():
        if type(vars(o).get(name)) is int:  # and not a bool
            changes[name] = min(vars(o)[name], limit)
    if not (o.mix or is_code(o.data)):  # those have no epochs
        changes["max_epoch_batches"] = min(o.max_epoch_batches or steps, max(1, steps // 2))
    if o.warmup_tokens:
        changes |= {"warmup_tokens": None, "warmup_steps": interval}
    if o.epochs:
        changes["epochs"] = max(o.epochs, steps)
    return changes


def script() -> list[str]:
    """The command that started this process, without its flags. It may be a user's wrapper around train.py."""
    flags = sys.argv[1:]
    if any(word.replace("-", "_").startswith("__verify_resume") for word in flags):
        return [sys.executable, *sys.orig_argv[1 : -len(flags)]]
    return [sys.executable, str(environment.ROOT / "train.py")]


def _launch(config: Path, logdir: Path, stop: int, results: _Results) -> None:
    """Train up to step `stop` in a new interpreter, and add each checkpoint's hashes to `results`."""
    flags = [f"--config={config}", f"--logdir={logdir}", f"--stop_at_step={stop}", *flags_for_code(g.given)]
    flags += ["--resume", "--local", "--save_interval=1", "--keep=0"]
    flags.append("--allow_other_bits")  # the comparison here says more than a refusal would
    if g.options.trust_remote_code:
        flags.append("--trust_remote_code")
    # A different hash seed for each launch exposes code that depends on the order of a set.
    variables = os.environ | {"PYTHONHASHSEED": str(2 * stop + (logdir.name == "straight"))}
    with open(logdir.with_suffix(".err"), "wb") as errors:
        process = subprocess.Popen([*script(), *flags], stdout=subprocess.DEVNULL, stderr=errors, env=variables)
    try:
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
            _collect(logdir, results, has_ended=process.returncode is not None)
    finally:
        process.kill()
        process.wait()
    message = f"\n{logdir.with_suffix('.err').read_text(errors='replace')}".split("\nerror: ", 1)[-1].strip()
    if process.returncode:
        raise Refusal(message) if process.returncode == 2 else Failure(f"the trial run failed:\n{message}")


def _collect(logdir: Path, results: _Results, has_ended: bool) -> None:
    """Hash the new checkpoints, and delete the old ones, since a checkpoint for every step could fill the disk."""
    folders = checkpoint.in_folder(logdir)
    for step, folder in folders.items():
        is_final = has_ended or step < max(folders)  # a step may be saved before its evaluation, and again after it
        if is_final and step not in results:
            state = entries(checkpoint.read(folder / "state.pt"))
            results[step] = {name: checkpoint.digest(leaf) for name, leaf in state.items()}
        if step < max(folders) - 1:  # a launch that is starting may still read the newest
            shutil.rmtree(folder)

"""The options that --branch_from, --replay and --inspect inherit from the run that they name."""

import itertools
import os
from argparse import Namespace

from ..config.flags import FLAGS, REVISITS, STRETCHED
from ..config.given import overridden_by, without_overridden_stretches
from ..config.inheritance import Use, pass_on
from ..config.options import Options
from ..errors import Refusal
from .history import History


def options_of_named_run(args: Namespace, given: Options, noted: Options) -> Options:
    """The run's latest options, under the rules of a resume. The extra key `overridden` lists the given ones.

    `noted` is empty, unless --resume has found in --logdir the config.yaml of a branch that was killed before
    its first step.
    """
    flag = next((name for name in REVISITS if getattr(args, name)), "branch_from")
    if given.get("init_from"):
        raise Refusal(f"--init_from and --{flag} both give weights: give one of them")
    name = getattr(args, flag) or noted["branch_from"]
    history = History(name)
    latest = history.launches[-1].saved
    options = pass_on(latest, Use.RESUME, given, history.folder).options
    options |= {"init_from": None, "wandb_name": None, "earlier_options": _earlier_options(history)}
    # The same accumulation steps would give another micro-batch size, and other bits, on another number of workers.
    if options["gradient_accumulation_steps"]:
        options |= {key: latest["resolved"][key] for key in ("batch_size", "micro_batch_size")}
        options["gradient_accumulation_steps"] = None
    if noted.get("branch_from") == os.path.abspath(name):
        options = noted
    if "gradient_accumulation_steps" in given:
        options["micro_batch_size"] = None

    overridden = overridden_by(given, options)
    if "earlier_options" in given:  # by --config=RUN/config.yaml, where only a changed value is an override
        overridden = {key for key in overridden if key in given and given[key] != latest["options"].get(key)}
    return without_overridden_stretches(given, options) | {"overridden": sorted(overridden)}


def _earlier_options(history: History) -> list[Options] | None:
    """The run's --earlier_options, plus the changes that resumes made in the first release, which lacked the flag."""
    recorded = history.launches[-1].saved["options"]["earlier_options"] or []
    unrecorded = []
    for before, after in itertools.pairwise(history.before_record):
        was, now = before.saved["options"], after.saved["options"]
        changed = {name: was[name] for name in STRETCHED if was[name] != now[name]}
        micro_batch_size = before.saved["resolved"]["micro_batch_size"]
        if micro_batch_size != after.saved["resolved"]["micro_batch_size"]:
            changed["micro_batch_size"] = micro_batch_size
        precedes_record = all(after.step < entry["until_step"] for entry in recorded)
        if changed and precedes_record:
            unrecorded.append({"until_step": after.step} | changed)
    return FLAGS["earlier_options"].kind(unrecorded + recorded)

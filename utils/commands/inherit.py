"""The options that --branch_from, --replay and --inspect take over from the run that they name."""

import itertools
import os
from argparse import Namespace

from ..config import parse
from ..config.flags import FLAGS, REVISITS, STRETCHED
from ..config.inheritance import Use, pass_on
from ..config.parse import Options
from ..errors import Refusal
from .history import History


def options_of_named_run(args: Namespace, given: Options, noted: Options) -> Options:
    """Its latest, under the rules of a resume. The result also has `overridden`: the names of those that are given.

    `noted` is the config.yaml that --resume has found in --logdir, of a launch that was killed before it began.
    """
    flag = next((name for name in REVISITS if getattr(args, name)), "branch_from")
    if given.get("init_from"):
        raise Refusal(f"--init_from and --{flag} both give weights: give one of them")
    name = getattr(args, flag) or noted["branch_from"]
    history = History(name)
    latest = history.launches[-1].saved
    options = pass_on(latest, Use.RESUME, given, history.folder).options
    options |= {"init_from": None, "wandb_name": None, "earlier_options": _all_stretches(history)}
    # Only the micro-batch says how a step is divided on any number of workers.
    if options["gradient_accumulation_steps"]:
        options |= {key: latest["resolved"][key] for key in ("batch_size", "micro_batch_size")}
        options["gradient_accumulation_steps"] = None
    if noted.get("branch_from") == os.path.abspath(name):
        options = noted
    if "gradient_accumulation_steps" in given:
        options["micro_batch_size"] = None

    overridden = parse.overridden_by(given, options)
    if "earlier_options" in given:  # as a run's config.yaml does, which tells the run's story once more
        overridden = {key for key in overridden if key in given and given[key] != latest["options"].get(key)}
    return parse.without_overridden_stretches(given, options) | {"overridden": sorted(overridden)}


def _all_stretches(history: History) -> list[Options] | None:
    """--earlier_options, with the changes that the first release's resumes made."""
    own = history.launches[-1].saved["options"]["earlier_options"] or []
    earlier = []
    for before, after in itertools.pairwise(history.before_record):
        was, now = before.saved, after.saved
        changed = {name: was["options"][name] for name in STRETCHED if was["options"][name] != now["options"][name]}
        if was["resolved"]["micro_batch_size"] != now["resolved"]["micro_batch_size"]:
            changed["micro_batch_size"] = was["resolved"]["micro_batch_size"]
        if changed and all(after.step < stretch["until_step"] for stretch in own):
            earlier.append({"until_step": after.step} | changed)
    return FLAGS["earlier_options"].kind(earlier + own)

"""What the user gave."""

import logging
import os
from pathlib import Path

from ..ownership import START
from . import kinds, parse, stretches, weights
from .flags import DATA
from .options import Options, _absolute, give_model_again, merge


def read_given(argv: list[str], problems: list[str]) -> Options:
    flags, keys = parse.read(argv, problems)
    config = flags.get("config")
    if config and _names_code_in_a_run(flags, keys):
        problems.append(give_model_again(keys["model"], config))
    if config and _repeats_run_of_reader_1(flags, keys):
        keys["reader_version"] = 1
        if keys.get("base_model") and "base_model" not in flags:
            keys["legacy_layers"] = True
        logging.getLogger("samebits").warning(
            f"{config} comes from a run with --reader_version=1, so the data is read as it was then. "
            "For other data, add --reader_version=2"
        )
    return merge(_adjusted_for_flags(keys, flags), flags)


def overridden_by(flags: Options, options: Options) -> set[str]:
    """Which of a run's options the flags replace. A --mix with the same weights on new paths has only moved."""
    overridden = set(merge(flags))
    if "gradient_accumulation_steps" in flags:
        overridden.add("micro_batch_size")
    if flags.get("mix") and options.get("mix"):
        has_moved = _absolute(flags["mix"]).keys() != _absolute(options["mix"]).keys()
        if has_moved and weights.shares(flags["mix"]) == weights.shares(options["mix"]):
            overridden.remove("mix")
    return overridden


def without_overridden_stretches(flags: Options, options: Options) -> Options:
    """A run's options, without the entries of --earlier_options that would keep the flags from holding throughout."""
    if not options.get("earlier_options"):
        return dict(options)
    overridden = overridden_by(flags, options)
    if flags.get("mix") and "mix" not in overridden:
        options = stretches.with_paths_of(flags["mix"], options)
    earlier = stretches.without(options["earlier_options"], overridden)
    return options | {"earlier_options": earlier or None}


def _adjusted_for_flags(keys: Options, flags: Options) -> Options:
    """A run's config.yaml also has the state that it began from, and what resumes changed. Flags override those too."""
    keys = without_overridden_stretches(flags, keys)
    if flags.keys() & {"export", "merge_lora"}:  # the precision of training must not round the export
        keys = {name: value for name, value in keys.items() if name not in ("fp16", "bf16")}
    names_other_weights = flags.keys() & {"init_from", "load_state_fn", "eval", "generate", "export", "merge_lora"}
    for name in ("init_from", "load_state_fn"):
        if Path(keys.get(name) or "").name == START:
            beside = Path(flags["config"]).with_name(START)
            if names_other_weights:
                del keys[name]
            elif beside.exists():  # the folder may have moved
                keys[name] = str(beside)
    return keys


def _names_code_in_a_run(flags: Options, keys: Options) -> bool:
    """Whether a model's file would be run only because a run's own config.yaml names it."""
    if "model" in flags or not kinds.is_model_file(str(keys.get("model"))):
        return False
    folder = Path(flags["config"]).parent
    return any((folder / name).exists() for name in (".samebits", "metrics.jsonl", "environment.json"))


def _repeats_run_of_reader_1(flags: Options, keys: Options) -> bool:
    """Whether --config is the config.yaml of a run from before --reader_version, and the data is still that run's.

    Every run's config.yaml ends with the derived options, as comments. A newer run has reader_version among them.
    """
    config = Path(flags["config"])
    if not config.is_file() or "reader_version" in flags or keys.get("mix"):
        return False
    is_same_path = os.path.abspath(flags.get("data") or "") == keys.get("data")
    has_other_data = flags.keys() & set(DATA) and not ("data" in flags and is_same_path)
    text = config.read_bytes()
    return b"\n# Derived:" in text and b"reader_version" not in text and not has_other_data

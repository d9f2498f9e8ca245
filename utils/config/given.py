"""How flags override a config, also one that a run wrote, with its first state and its earlier options."""

from pathlib import Path

from ..ownership import START
from . import stretches, weights
from .code import flags_for_code, give_again, is_code
from .inheritance import code_to_run
from .options import Options, absolute, merge


def flags_over_config(flags: Options, keys: Options, problems: list[str]) -> Options:
    merged = merge(_adjusted_for_flags(keys, flags), flags)
    unnamed = flags_for_code(merged, [name for name in code_to_run(merged) if name not in flags])
    folder = Path(flags["config"]).parent
    if unnamed and any((folder / name).exists() for name in (".samebits", "metrics.jsonl", "environment.json")):
        problems.append(give_again(unnamed, flags["config"]))
    return merged


def overridden_by(flags: Options, options: Options) -> set[str]:
    """Which of a run's options the flags replace. A --mix with the same weights on new paths has only moved."""
    overridden = set(merge(flags))
    if "gradient_accumulation_steps" in flags:
        overridden.add("micro_batch_size")
    if flags.get("mix") and options.get("mix"):
        has_moved = absolute(flags["mix"]).keys() != absolute(options["mix"]).keys()
        if has_moved and weights.shares(flags["mix"]) == weights.shares(options["mix"]):
            overridden.remove("mix")
    if is_code(flags.get("scheduler")) and is_code(options.get("scheduler")):  # it is only named again
        overridden.remove("scheduler")
    return overridden


def without_overridden_stretches(flags: Options, options: Options) -> Options:
    """A run's options, without the entries of --earlier_options that would keep the flags from holding throughout."""
    if not options.get("earlier_options"):
        return dict(options)
    overridden = overridden_by(flags, options)
    if flags.get("mix") and "mix" not in overridden:
        options = stretches.with_paths_of(flags, options)
    earlier = stretches.without(options["earlier_options"], overridden)
    return options | {"earlier_options": earlier or None}


def _adjusted_for_flags(keys: Options, flags: Options) -> Options:
    """A run's config.yaml also has the state that it began from, and what resumes changed. Flags override those too."""
    keys = without_overridden_stretches(flags, keys)
    if flags.keys() & {"export", "merge_lora"}:  # the precision of training must not round the export
        keys = {name: value for name, value in keys.items() if name not in ("fp16", "bf16")}
    if flags.get("mix") and keys.get("shuffle") == 0:  # the rows of a mix have to move
        del keys["shuffle"]
    names_other_weights = flags.keys() & {"init_from", "load_state_fn", "eval", "generate", "export", "merge_lora"}
    for name in ("init_from", "load_state_fn"):
        if Path(keys.get(name) or "").name == START:
            beside = Path(flags["config"]).with_name(START)
            if names_other_weights:
                del keys[name]
            elif beside.exists():  # the folder may have moved
                keys[name] = str(beside)
    return keys

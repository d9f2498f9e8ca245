"""Reading --config, and how flags override it or a stored run, with the run's first state and earlier options."""

from pathlib import Path

from ..errors import Refusal, log
from ..ownership import START, is_our_config
from . import credentials, kinds, stretches, weights
from .code import flags_for_code, give_again, is_code
from .flags import DATA, FLAGS
from .inheritance import code_to_run
from .options import Args, Options, absolute, merge
from .parse import MAX_OPTIONS, converted, is_empty
from .yamlfile import shown
from .yamlreader import PRESETS, read_config


def _is_by_user(config: str) -> bool:
    is_preset = config in PRESETS and not Path(config).is_file()
    return not (is_preset or is_our_config(Path(config)))


def read_keys(flags: Options, problems: list[str]) -> Options:
    """The options of --config."""
    config = flags["config"]
    job = read_config(config, keep_empty=True)
    if len(job) > MAX_OPTIONS:
        raise Refusal(f"{config} is too large: a config has at most {MAX_OPTIONS} options. Check the path.")
    credentials.refuse_secrets(job.items())
    empty = [key for key, value in job.items() if is_empty(key, value)]
    keys = {key: value for key, value in job.items() if value is not None and key not in empty}
    if not keys:
        problems.append(f"{config} holds no options. Write one `option: value` on each line, or leave out --config")
    if "base_model" in flags | job:  # axolotl's jobs leave what they do not use empty
        empty = [key for key in empty if key in DATA or (key in FLAGS and FLAGS[key].kind is kinds.path)]
    if _is_by_user(config):
        missing = [shown(key) for key in empty if key not in flags]
        problems += [f"`{key}` is empty in {config}: give it a value, or remove the line" for key in missing]
    if "config" in keys:
        problems.append(f"{config} names another config: copy that one's options into it")

    # axolotl's jobs turn LoRA off with an empty `adapter:`, and leave its settings in.
    has_empty_adapter = "adapter" in job and "adapter" not in keys
    idle = [key for key in keys if key.startswith("lora_")]
    if has_empty_adapter and idle and not (flags.get("adapter") or "lora_model_dir" in keys):
        log.warning(f"`adapter` is empty, so every weight is trained, and these have no effect: {', '.join(idle)}")
        keys = {key: value for key, value in keys.items() if key not in idle}
    return converted(keys, config, problems)


def flags_over_config(flags: Options, keys: Options, problems: list[str]) -> Args:
    config = Path(flags["config"])
    kept = without_overridden_stretches(flags, keys)
    if flags.keys() & {"export", "merge_lora"}:  # the precision of training must not round the export
        kept = {name: value for name, value in kept.items() if name not in ("fp16", "bf16")}
    if flags.get("mix") and kept.get("shuffle") == 0:  # the rows of a mix have to move
        del kept["shuffle"]
    for name in ("init_from", "load_state_fn"):
        if Path(kept.get(name) or "").name == START:  # a run's config.yaml names the state that it began from
            if flags.keys() & {"init_from", "load_state_fn", "eval", "generate", "export", "merge_lora"}:
                del kept[name]
            elif config.with_name(START).exists():  # the folder may have moved
                kept[name] = str(config.with_name(START))

    args = Args(**merge(kept, flags))
    args.adopted = {} if _is_by_user(flags["config"]) else keys
    args.from_config = vars(args).keys() - flags.keys()
    unnamed = flags_for_code(vars(args), [name for name in code_to_run(vars(args)) if name not in flags])
    if unnamed and any((config.parent / name).exists() for name in (".samebits", "metrics.jsonl", "environment.json")):
        problems.append(give_again(unnamed, flags["config"]))
    return args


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
    return options | {"earlier_options": stretches.without(options["earlier_options"], overridden) or None}

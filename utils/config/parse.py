"""From the command line to a Namespace: defaults < a checkpoint's options < --config < flags."""

import argparse
import difflib
import glob
import logging
import os
import shlex
import textwrap
from pathlib import Path
from typing import Any, NoReturn

from .. import hub
from ..errors import Refusal
from ..ownership import START
from . import kinds, limits, spellings, stretches, usage, weights
from .flags import ALTERNATIVES, DATA, FEATURES, FLAGS, GROUPS, ONE_LAUNCH, REVISITS, Flag
from .yamlfile import MAX_OPTIONS, read_config, shown

Options = dict[str, Any]
SWITCHES = kinds.switch, kinds.switch_or_auto, kinds.switch_or_count
_MAX_LISTED = 10  # problems in one message
_DESCRIPTION = f"""\
Train a language model that resumes bit for bit.

Examples (once installed, `samebits` does what `python train.py` does):
{textwrap.indent(usage.EXAMPLES, "  ")}
Each flag is also a key in the YAML of --config. --no_NAME turns a switch off,
--NAME=none unsets an option, and _ and - are the same."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{shown(message, 200)}. See --help.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if sum(word.startswith("-") for word in args or ()) > MAX_OPTIONS:  # argparse's time is quadratic in them
            self.error(f"there are over {MAX_OPTIONS} flags: give each option once")
        return super().parse_known_args(args, namespace)


def make_parser() -> Parser:
    """The parser only collects text. convert() checks the values, so that all problems are reported together."""
    parser = Parser(
        usage="%(prog)s [--data=PATH] [--option=VALUE ...]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,  # or its line would come before the most used flags
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    most_used = parser.add_argument_group("Most used (all the others follow, by topic)")
    for name in usage.MOST_USED:
        _add_flag(most_used, FLAGS[name])
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if flag.name not in usage.MOST_USED:
                _add_flag(group, flag)
    for name in spellings.KNOWN:
        parser.add_argument(f"--{name}", nargs="?", const=True, help=argparse.SUPPRESS)
        parser.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
    return parser


def _add_flag(group: argparse._ArgumentGroup, flag: Flag) -> None:
    name = flag.name
    text = flag.described.replace("%", "%%")
    if flag.kind in SWITCHES:
        group.add_argument(f"--{name}", nargs="?", const=True, metavar="on|off", help=text)
        group.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)
    elif name in ("compare", "plot"):
        group.add_argument(f"--{name}", nargs="+", metavar="RUN", help=text)
    else:
        group.add_argument(f"--{name}", metavar="X", help=text)


def unknown(name: str, where: str) -> str:
    nearest = difflib.get_close_matches(shown(name), [*FLAGS, *spellings.RENAMED], n=1)
    where = shown(where.replace(name, shown(name)), 400)
    hint = f"did you mean --{nearest[0]}?" if nearest else "--help lists the options"
    return f"unknown {where}: {hint}"


def convert(values: Options, problems: list[str]) -> Options:
    """Each option converted by its flag's kind. A bad one is left out, and described in `problems`."""
    converted = {}
    for name, value in values.items():
        flag = FLAGS[name]
        try:
            limits.check_size(value)
        except ValueError as expected:
            problems.append(f"--{name} is too large: expected {expected}")
            continue
        is_text = flag.kind in (kinds.string, kinds.long_string)
        says_none = not is_text and str(value) in ("", "none", "None")
        is_unset = flag.default is None and (value is None or says_none)
        try:
            converted[name] = None if is_unset else flag.kind(value)
        except ValueError as expected:
            problems.append(f"--{name}={shown(value)}: expected {expected}")
    return converted


def read_given(argv: list[str], problems: list[str]) -> Options:
    """What the user gave: the flags, over the options of --config."""
    notices: list[str] = []
    flags = _read_flags(argv, problems, notices)
    keys = _read_keys(flags, problems, notices) if flags.get("config") else {}  # those of the config
    for source in (flags, keys):
        has_init_from = flags.get("init_from") or keys.get("init_from")
        if _names_adapter_as_base(source) and not has_init_from:
            source["init_from"] = source.pop("base_model")
            notices.append(f"{source['init_from']} is a peft adapter, so it is taken as --init_from, on its own base")
    for notice in notices:
        logging.getLogger("samebits").warning(notice)
    keys = convert({key: value for key, value in keys.items() if key in FLAGS}, problems)
    return merge(_adjusted_for_flags(keys, flags), flags)


def _read_flags(argv: list[str], problems: list[str], notices: list[str]) -> Options:
    words = [_with_underscores(word) for word in argv]
    parsed, rest = make_parser().parse_known_args(words)
    unknown_flags = [word.partition("=")[0] for word in rest if word.startswith("-")]
    problems += [unknown(word.lstrip("-"), f"flag {word}") for word in unknown_flags]
    if rest and not unknown_flags:
        problems.append(f"{rest[0]!r} follows no flag: write --data=PATH, and put a glob or a text in quotes")
    for name in REVISITS:
        if getattr(parsed, name, None) == "":  # as from a shell variable that is not set
            problems.append(f"--{name} is empty: name a run's folder")
    notices += _repeated_data(words)
    return convert(spellings.translate(vars(parsed), problems, notices), problems)


def _with_underscores(word: str) -> str:
    """--n-layer=2 -> --n_layer=2. A word with a space before any = is a value, such as a prompt."""
    name, equals, value = word.partition("=")
    if not name.startswith("--") or " " in name:
        return word
    return "--" + name[2:].replace("-", "_") + equals + value


def _read_keys(flags: Options, problems: list[str], notices: list[str]) -> Options:
    """The options in --config, under our names, but not yet converted."""
    config = flags["config"]
    keys = spellings.translate(_read_job(flags, notices), problems, notices)
    problems += [unknown(key, f"key {key!r} in {config}") for key in keys if key not in FLAGS]
    if "config" in keys:
        problems.append(f"{config} names another config: copy that one's options into it")
    if _names_code_in_a_run(flags, keys):
        problems.append(give_model_again(keys["model"], config))
    if _repeats_run_of_reader_1(flags, keys):
        keys["reader_version"] = 1
        if keys.get("base_model") and "base_model" not in flags:
            keys["legacy_layers"] = True
        notices.append(
            f"{config} comes from a run with --reader_version=1, so the data is read as it was then. "
            "For other data, add --reader_version=2"
        )
    return keys


def _read_job(flags: Options, notices: list[str]) -> Options:
    """The keys of --config. axolotl's jobs turn LoRA off with an empty `adapter:`, and leave its settings in."""
    job = read_config(flags["config"], keep_empty=True)
    keys = {key: value for key, value in job.items() if value is not None}
    has_empty_adapter = "adapter" in job and job["adapter"] is None
    if not has_empty_adapter or flags.get("adapter") or "lora_model_dir" in keys:
        return keys
    idle = [key for key in keys if key.startswith(FEATURES["adapter"])]
    if idle:
        notices.append(f"`adapter` is empty, so every weight is trained, and these have no effect: {', '.join(idle)}")
    return {key: value for key, value in keys.items() if key not in idle}


def _names_adapter_as_base(options: Options) -> bool:
    folder = Path(str(options.get("base_model")))
    return hub.is_adapter(folder) and not hub.weight_files(folder)


def _repeated_data(words: list[str]) -> list[str]:
    """A repeated flag's last value wins, so that scripts can override. Warn where a user may expect them to add up."""
    named = [word.partition("=")[0] for word in words]
    remedies = {
        "--data": "To train on several, give --mix='{A: 1, B: 1}', or one folder or glob",
        "--valid_data": "To score several, give one folder or glob",
        "--datasets": "Give one list of all",
        "--mix": "Give one mapping of all sources",
    }
    repeated = [flag for flag in remedies if named.count(flag) > 1]
    return [f"{flag} is given more than once, and only the last is used. {remedies[flag]}" for flag in repeated]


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


def give_model_again(model: str, source: object) -> str:
    flag = shlex.quote(f"--model={model}")
    return f"{source} needs a model in a Python file, which is run only if you name it. If you trust it, add {flag}"


def merge(*sources: Options) -> Options:
    """Later sources win."""
    merged: Options = {}
    for source in sources:
        for names in ALTERNATIVES:
            if any(_is_set(source.get(name)) for name in names):
                merged |= {name: FLAGS[name].default for name in names}
        for name, prefix in FEATURES.items():
            if name in source and source[name] is None:
                merged |= {other: FLAGS[other].default for other in merged if other.startswith(prefix)}
        merged |= source
    return merged


def _is_set(value: Any) -> bool:
    return value not in (None, "") and value is not False  # 0 equals False, but is a value


def defaults() -> Options:
    return {name: flag.default for name, flag in FLAGS.items()}


def recorded(args: argparse.Namespace) -> Options:
    """The options that describe a run, as config.yaml and checkpoints keep them: with absolute paths."""
    values = {name: getattr(args, name, flag.default) for name, flag in FLAGS.items() if name not in ONE_LAUNCH}
    values = convert(values, problems=[])
    for name, value in values.items():
        if value and FLAGS[name].kind is kinds.path:
            values[name] = unless_on_the_hub(value) if name in ("tokenizer", "base_model") else os.path.abspath(value)
    if values.get("mix"):
        values["mix"] = _absolute(values["mix"])
    for stretch in values.get("earlier_options") or ():
        if "mix" in stretch:
            stretch["mix"] = _absolute(stretch["mix"])
    for entry in values.get("datasets") or ():
        entry["path"] = unless_on_the_hub(entry["path"])
    if kinds.is_model_file(values.get("model", "")):
        values["model"] = os.path.abspath(values["model"])
    return values


def _absolute(mix: weights.Weights) -> weights.Weights:
    return {os.path.abspath(source): weight for source, weight in mix.items()}


def unless_on_the_hub(name: str) -> str:
    """The absolute path, unless this is a hub name or a built-in tokenizer's."""
    is_local = name not in ("byte", "word", "bpe") and (os.path.exists(name) or glob.glob(name))
    return os.path.abspath(name) if is_local else name


def refuse(problems: list[str]) -> None:
    listed = [shown(problem, 800) for problem in problems[:_MAX_LISTED]]
    if len(problems) > _MAX_LISTED:
        listed.append(f"and {len(problems) - _MAX_LISTED} more")
    if len(problems) == 1:
        raise Refusal(listed[0])
    if problems:
        bullets = "".join(f"\n  - {problem}" for problem in listed)
        raise Refusal(f"{len(problems)} problems with the options:{bullets}")

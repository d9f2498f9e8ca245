"""Reading the command line, and the config that it names."""

import argparse
from typing import NoReturn

from ..errors import Refusal, log
from . import credentials, kinds
from .flags import DATA, FEATURES, FLAGS, Flag
from .options import Options, convert
from .yamlfile import shown

MAX_OPTIONS = 500  # in a config or on a command line. argparse's time is quadratic in them.
# A repeated flag's last value wins, so that scripts can override. A user may expect these to add up, so they cannot.
_ONLY_ONCE = {
    "data": "To train on several, give --mix='{A: 1, B: 1}', or one folder or glob",
    "valid_data": "To score several, give one folder or glob",
    **dict.fromkeys(("mix", "model_config", "special_tokens"), "Give one mapping of all"),
    **dict.fromkeys(("model_args", "optim_args", "data_args", "sweep"), "Give one mapping of all"),
    **dict.fromkeys(("datasets", "param_groups", "skip_steps", "tasks", "compare", "plot"), "Give one list of all"),
    **dict.fromkeys(("lora_target_modules", "lora_modules_to_save", "add_tokens"), "Give one list of all"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{shown(message, 200)}. See --help.")


def make_parser(others: tuple[str, ...] = ()) -> Parser:
    """It only collects text, so that convert() can report all problems together. `others` are other trainers' flags."""
    parser = Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for flag in (*FLAGS.values(), *(Flag(name, kinds.switch, None, "") for name in others)):
        _add_flag(parser, flag)
    return parser


def _add_flag(group: argparse._ActionsContainer, flag: Flag) -> None:
    text = flag.described.replace("%", "%%")
    if flag.kind in (kinds.switch, kinds.switch_or_auto, kinds.switch_or_count):
        group.add_argument(f"--{flag.name}", nargs="?", const=True, metavar="on|off", help=text)
        group.add_argument(f"--no_{flag.name}", dest=flag.name, action="store_false", help=argparse.SUPPRESS)
    elif flag.name in ("compare", "plot"):
        group.add_argument(f"--{flag.name}", nargs="+", metavar="RUN", help=text)
    else:
        group.add_argument(f"--{flag.name}", metavar="X", help=text)


def read_flags(argv: list[str], problems: list[str]) -> Options:
    words = [_with_underscores(word) for word in argv]
    credentials.refuse_secrets(credentials.in_flags(words))
    if "--help" in words or "-h" in words:
        from . import usage

        usage.show_and_exit(_add_flag)
    if sum(word.startswith("-") for word in words) > MAX_OPTIONS:
        raise Refusal(f"there are over {MAX_OPTIONS} flags: give each option once. See --help.")
    parsed, rest = make_parser().parse_known_args(words)
    if rest:
        from . import spellings

        parsed, rest = make_parser(spellings.KNOWN).parse_known_args(words)
        unknown_flags = [word.partition("=")[0] for word in rest if word.startswith("-")]
        problems += [spellings.unknown(word.lstrip("-"), f"flag {word}") for word in unknown_flags]
        if rest and not unknown_flags:
            problems.append(f"{rest[0]!r} follows no flag: write --data=PATH, and put a glob or a text in quotes")
    for name, remedy in _ONLY_ONCE.items():
        if sum(word.partition("=")[0] == f"--{name}" for word in words) > 1:
            problems.append(f"--{name} is given more than once. {remedy}")
    flags = {}
    for name, value in vars(parsed).items():
        is_text = name in FLAGS and FLAGS[name].kind is kinds.string
        if _is_empty(name, value):
            problems.append(f"--{name} is empty, as from a variable that is not set: give a value, or leave it out")
        else:
            flags[name] = None if is_text and value == "none" else value  # in a config, a text stays a text
    return converted(flags, "the flags", problems)


def _is_empty(name: str, value: object) -> bool:
    """An empty prompt is a prompt: it asks for a sample from a document's start."""
    return name != "generate" and isinstance(value, str) and not value.strip()


def _with_underscores(word: str) -> str:
    """--n-layer=2 -> --n_layer=2. A word with a space before any = is a value, such as a prompt."""
    name, equals, value = word.partition("=")
    if not name.startswith("--") or " " in name:
        return word
    return "--" + name[2:].replace("-", "_") + equals + value


def read_keys(flags: Options, problems: list[str]) -> Options:
    """The options of --config."""
    from .yamlreader import is_by_user, read_config

    config = flags["config"]
    job = read_config(config, keep_empty=True)
    if len(job) > MAX_OPTIONS:
        raise Refusal(f"{config} is too large: a config has at most {MAX_OPTIONS} options. Check the path.")
    credentials.refuse_secrets(job.items())
    empty = [key for key, value in job.items() if _is_empty(key, value)]
    keys = {key: value for key, value in job.items() if value is not None and key not in empty}
    if not keys:
        problems.append(f"{config} holds no options. Write one `option: value` on each line, or leave out --config")
    if "base_model" in flags | job:  # axolotl's jobs leave what they do not use empty
        empty = [key for key in empty if key in DATA or (key in FLAGS and FLAGS[key].kind is kinds.path)]
    if is_by_user(config):
        missing = [shown(key) for key in empty if key not in flags]
        problems += [f"`{key}` is empty in {config}: give it a value, or remove the line" for key in missing]
    if "config" in keys:
        problems.append(f"{config} names another config: copy that one's options into it")

    # axolotl's jobs turn LoRA off with an empty `adapter:`, and leave its settings in.
    has_empty_adapter = "adapter" in job and "adapter" not in keys
    idle = [key for key in keys if key.startswith(FEATURES["adapter"])]
    if has_empty_adapter and idle and not (flags.get("adapter") or "lora_model_dir" in keys):
        log.warning(f"`adapter` is empty, so every weight is trained, and these have no effect: {', '.join(idle)}")
        keys = {key: value for key, value in keys.items() if key not in idle}
    return converted(keys, config, problems)


def converted(given: Options, source: str, problems: list[str]) -> Options:
    """If a name or a value is not ours, the options are translated from other trainers' spellings first."""
    has_layer_names = "lora_target_modules" in given  # peft's `all-linear` would pass for one
    if given.keys() <= FLAGS.keys() and not has_layer_names:
        not_ours: list[str] = []
        values = convert(given, not_ours)
        if not not_ours:
            return values
    from . import spellings

    ours = spellings.translate(given, problems)
    problems += [spellings.unknown(key, f"key {key!r} in {source}") for key in ours if key not in FLAGS]
    return convert({key: value for key, value in ours.items() if key in FLAGS}, problems)

"""Reading the command line. given.py reads the config that it names."""

import argparse
from typing import NoReturn

from ..errors import Refusal
from . import __version__, credentials, kinds
from .flags import FLAGS
from .options import Options, convert
from .yamlfile import shown

MAX_OPTIONS = 500  # in a config or on a command line. argparse's time is quadratic in them.
# A repeated flag's last value wins, so that scripts can override. A user may expect these to add up, so they cannot.
_ONLY_ONCE = ["data", "valid_data", "mix", "datasets", "model_args", "optim_args", "data_args", "model_config", "sweep"]
_ONLY_ONCE += ["param_groups", "skip_steps", "tasks", "compare", "plot"]
_ONLY_ONCE += ["lora_target_modules", "lora_modules_to_save", "add_tokens", "special_tokens"]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{shown(message, 200)}. See --help.")


def make_parser(others: tuple[str, ...] = ()) -> Parser:
    """It only collects text, so that convert() can report all problems together. `others` are other trainers' flags."""
    parser = Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"samebits {__version__}")
    for name in (*FLAGS, *others):
        if name in others or FLAGS[name].is_switch:
            parser.add_argument(f"--{name}", nargs="?", const=True)
            parser.add_argument(f"--no_{name}", dest=name, action="store_false")
        else:
            parser.add_argument(f"--{name}", nargs="+" if name in ("compare", "plot") else None)
    return parser


def read_flags(argv: list[str], problems: list[str]) -> Options:
    words = [_with_underscores(word) for word in argv]
    credentials.refuse_secrets(credentials.in_flags(words))
    typed = [word.partition("=")[0] for word in words if word.startswith("-")]
    if "--help" in words or "-h" in words:
        from .usage import show_and_exit

        show_and_exit()
    if len(typed) > MAX_OPTIONS:
        raise Refusal(f"there are over {MAX_OPTIONS} flags: give each option once. See --help.")
    parsed, rest = make_parser().parse_known_args(words)
    if rest:
        from . import spellings

        parsed, rest = make_parser(spellings.KNOWN).parse_known_args(words)
        unknown_flags = [word.partition("=")[0] for word in rest if word.startswith("-")]
        problems += [spellings.unknown(word.lstrip("-"), f"flag {shown(word)}") for word in unknown_flags]
        if rest and not unknown_flags:
            problems.append(f"{rest[0]!r} follows no flag: write --data=PATH, and put a glob or a text in quotes")
    for name in _ONLY_ONCE:
        if typed.count(f"--{name}") > 1:
            remedy = "one folder or glob, or a --mix" if name.endswith("data") else "one list or mapping of all"
            problems.append(f"--{name} is given more than once: give {remedy}")
    flags = {}
    for name, value in vars(parsed).items():
        is_text = name in FLAGS and FLAGS[name].kind is kinds.string
        if is_empty(name, value):
            problems.append(f"--{name} is empty, as from a variable that is not set: give a value, or leave it out")
        else:
            flags[name] = None if is_text and value == "none" else value  # in a config, a text stays a text
    return converted(flags, "the flags", problems)


def is_empty(name: str, value: object) -> bool:
    """An empty prompt is a prompt: it asks for a sample from a document's start."""
    return name != "generate" and isinstance(value, str) and not value.strip()


def _with_underscores(word: str) -> str:
    """--n-layer=2 -> --n_layer=2. A word with a space before any = is a value, such as a prompt."""
    name, equals, value = word.partition("=")
    if not name.startswith("--") or " " in name:
        return word
    return "--" + name[2:].replace("-", "_") + equals + value


def converted(given: Options, source: str, problems: list[str]) -> Options:
    """If a name or a value is not ours, the options are translated from other trainers' spellings first."""
    if given.keys() <= FLAGS.keys() - {"lora_target_modules"}:  # peft's `all-linear` would pass for a layer's name
        not_ours: list[str] = []
        values = convert(given, not_ours)
        if not not_ours:
            return values
    from . import spellings

    ours = spellings.translate(given, problems)
    problems += [spellings.unknown(key, f"key {shown(key)!r} in {source}") for key in ours if key not in FLAGS]
    return convert({key: value for key, value in ours.items() if key in FLAGS}, problems)

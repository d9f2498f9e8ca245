"""Reading the command line, and the config that it names."""

import argparse
import difflib
import logging
import textwrap
from pathlib import Path
from typing import Any, NoReturn

from .. import hub
from ..errors import Refusal
from . import kinds, spellings, usage
from .flags import FEATURES, FLAGS, GROUPS, REVISITS, Flag
from .options import Options, convert
from .yamlfile import MAX_OPTIONS, read_config, shown

SWITCHES = kinds.switch, kinds.switch_or_auto, kinds.switch_or_count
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


def read(argv: list[str], problems: list[str]) -> tuple[Options, Options]:
    """The flags, and the options of --config."""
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
    return flags, keys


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

"""Reading the command line, and the config that it names."""

import argparse
import logging
import textwrap
from pathlib import Path
from typing import NoReturn

from .. import hub
from ..errors import Refusal
from . import kinds
from .flags import FEATURES, FLAGS, GROUPS, REVISITS, Flag
from .options import Options, convert
from .yamlfile import read_config, shown

MAX_OPTIONS = 500  # in a config or on a command line. argparse's time is quadratic in them.

EXAMPLES = """\
python train.py --config=laptop  # a small model, in a minute on a CPU
python train.py --data=my_text.txt --tokenizer=bpe --logdir=out/mine
python train.py --logdir=out/mine --resume  # after any interruption
python train.py --init_from=out/mine --generate "Once upon a time"
python train.py --init_from=out/mine --eval --data=other_text.txt
python train.py --model=llama --n_layer=4 --d_model=256 --optim=muon
python train.py --base_model=HuggingFaceTB/SmolLM2-135M --adapter=lora
"""
_DESCRIPTION = f"""\
Train a language model that resumes bit for bit.

Examples (once installed, `samebits` does what `python train.py` does):
{textwrap.indent(EXAMPLES, "  ")}
Each flag is also a key in the YAML of --config. --no_NAME turns a switch off,
--NAME=none unsets an option, and _ and - are the same."""
_MOST_USED = (
    *("config", "data", "tokenizer", "logdir", "resume"),
    *("model", "n_layer", "d_model", "tgt_len"),
    *("batch_size", "optim", "lr", "max_steps", "bf16"),
    *("init_from", "generate", "eval", "export", "base_model", "adapter"),
)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{shown(message, 200)}. See --help.")


def make_parser(others: tuple[str, ...] = ()) -> Parser:
    """The parser only collects text. convert() checks the values, so that all problems are reported together.

    `others` are other trainers' flags, which --help does not show.
    """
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
    for name in _MOST_USED:
        _add_flag(most_used, FLAGS[name])
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            if flag.name not in _MOST_USED:
                _add_flag(group, flag)
    for name in others:
        _add_switch(most_used, name, argparse.SUPPRESS)
    return parser


def _add_flag(group: argparse._ArgumentGroup, flag: Flag) -> None:
    text = flag.described.replace("%", "%%")
    if flag.kind in (kinds.switch, kinds.switch_or_auto, kinds.switch_or_count):
        _add_switch(group, flag.name, text)
    elif flag.name in ("compare", "plot"):
        group.add_argument(f"--{flag.name}", nargs="+", metavar="RUN", help=text)
    else:
        group.add_argument(f"--{flag.name}", metavar="X", help=text)


def _add_switch(group: argparse._ArgumentGroup, name: str, text: str) -> None:
    group.add_argument(f"--{name}", nargs="?", const=True, metavar="on|off", help=text)
    group.add_argument(f"--no_{name}", dest=name, action="store_false", help=argparse.SUPPRESS)


def read(argv: list[str], problems: list[str]) -> tuple[Options, Options]:
    """The flags, and the options of --config."""
    notices: list[str] = []
    flags = _read_flags(argv, problems, notices)
    keys = _read_keys(flags, problems, notices) if flags.get("config") else {}
    for source in (flags, keys):
        has_init_from = flags.get("init_from") or keys.get("init_from")
        base = Path(str(source.get("base_model")))
        if hub.is_adapter(base) and not hub.weight_files(base) and not has_init_from:
            source["init_from"] = source.pop("base_model")
            notices.append(f"{source['init_from']} is a peft adapter, so it is taken as --init_from, on its own base")
    for notice in notices:
        logging.getLogger("samebits").warning(notice)
    return flags, keys


def _read_flags(argv: list[str], problems: list[str], notices: list[str]) -> Options:
    words = [_with_underscores(word) for word in argv]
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
    for name in REVISITS:
        if vars(parsed).get(name) == "":  # as from a shell variable that is not set
            problems.append(f"--{name} is empty: name a run's folder")
    notices += _repeated_data(words)
    return _converted(vars(parsed), "the flags", problems, notices)


def _with_underscores(word: str) -> str:
    """--n-layer=2 -> --n_layer=2. A word with a space before any = is a value, such as a prompt."""
    name, equals, value = word.partition("=")
    if not name.startswith("--") or " " in name:
        return word
    return "--" + name[2:].replace("-", "_") + equals + value


def _read_keys(flags: Options, problems: list[str], notices: list[str]) -> Options:
    config = flags["config"]
    job = read_config(config, keep_empty=True)
    if len(job) > MAX_OPTIONS:
        raise Refusal(f"{config} is too large: a config has at most {MAX_OPTIONS} options. Check the path.")
    keys = {key: value for key, value in job.items() if value is not None}
    if "config" in keys:
        problems.append(f"{config} names another config: copy that one's options into it")

    # axolotl's jobs turn LoRA off with an empty `adapter:`, and leave its settings in.
    has_empty_adapter = "adapter" in job and job["adapter"] is None
    idle = [key for key in keys if key.startswith(FEATURES["adapter"])]
    if has_empty_adapter and idle and not (flags.get("adapter") or "lora_model_dir" in keys):
        notices.append(f"`adapter` is empty, so every weight is trained, and these have no effect: {', '.join(idle)}")
        keys = {key: value for key, value in keys.items() if key not in idle}
    return _converted(keys, config, problems, notices)


def _converted(given: Options, source: str, problems: list[str], notices: list[str]) -> Options:
    """If a name or a value is not ours, the options are translated from other trainers' spellings first."""
    has_layer_names = "lora_target_modules" in given  # peft's `all-linear` would pass for one
    if given.keys() <= FLAGS.keys() and not has_layer_names:
        not_ours: list[str] = []
        converted = convert(given, not_ours)
        if not not_ours:
            return converted
    from . import spellings

    ours = spellings.translate(given, problems, notices)
    problems += [spellings.unknown(key, f"key {key!r} in {source}") for key in ours if key not in FLAGS]
    return convert({key: value for key, value in ours.items() if key in FLAGS}, problems)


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

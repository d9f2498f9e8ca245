"""--help: examples, the flags that most users need, and then all others by topic."""

import argparse
import textwrap
from typing import NoReturn

from .flags import FLAGS, GROUPS

EXAMPLES = """\
python train.py --config=laptop  # a small model, in 15 s on a CPU
python train.py --data=my_text.txt --tokenizer=bpe --logdir=out/mine
python train.py --logdir=out/mine --resume  # after any interruption
python train.py --init_from=out/mine --generate "Once upon a time"
python train.py --init_from=out/mine --eval --data=other_text.txt
python train.py --model=gpt --optim=muon --sweep='{d_model: [64, 128]}'
python train.py --base_model=HuggingFaceTB/SmolLM2-135M --adapter=lora
"""
_DESCRIPTION = f"""\
Train a language model that resumes bit for bit.

Examples (once installed, `samebits` does what `python train.py` does):
{textwrap.indent(EXAMPLES, "  ")}
Each flag is also a key in the YAML of --config. --no_NAME turns a switch off,
--NAME=none unsets an option, and _ and - are the same.
--version prints the version."""
_MOST_USED = (
    *("config", "data", "tokenizer", "logdir", "resume"),
    *("model", "n_layer", "d_model", "tgt_len"),
    *("batch_size", "optim", "lr", "max_steps", "bf16"),
    *("init_from", "generate", "eval", "export", "base_model", "adapter"),
)


def show_and_exit() -> NoReturn:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--data=PATH] [--option=VALUE ...]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,  # or its line would come before the most used flags
    )
    groups = {"Most used (all the others follow, by topic)": [FLAGS[name] for name in _MOST_USED]}
    groups |= {title: [flag for flag in flags if flag.name not in _MOST_USED] for title, flags in GROUPS.items()}
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            value = "[on|off]" if flag.is_switch else "X"
            group.add_argument(f"--{flag.name}", metavar=value, help=flag.described.replace("%", "%%"))
    parser.print_help()
    parser.exit()

"""Print flags.md from the parser's own tables: python -m docs.make_flags > docs/flags.md"""

import textwrap

from utils.config import kinds, parse, spellings, structures, usage, yamlreader
from utils.config.flags import FLAGS, GROUPS

HEAD = f"""\
# Flags

<!-- Written by make_flags.py from utils/config. Edit those. -->

```bash
{usage.EXAMPLES}```

`--help` opens with the flags that most runs need, and `--version` prints the version. Every flag is also a key in the
YAML file of `--config`. Flags override that file, which overrides a resumed checkpoint, which overrides the defaults.

- `_` and `-` are the same, and a count may be written as `1.8e9`. Lists are comma-separated.
- `--no_NAME` or `--NAME=false` turns a switch off, and `none` unsets an option.
- An empty value is refused, and so is a second `--data` or other list. Of other repeated flags, the last counts.
- An option that can have no effect is refused, unless it comes from a preset or the run has it already.
- A flag for the run's length replaces a config's or a checkpoint's. Of several, the first to be reached ends the run.
- `--batch_size` = `--micro_batch_size` × `--gradient_accumulation_steps` × workers (one, with `--portable`). What is
  left out is derived.

The exit code is 0 if a run finished or paused, 2 if it was refused and nothing was changed, and 128 + N if it saved
after signal N. It is 1 if the run failed, diverged or was stopped by a guard, or if `--replay` found a difference.
"""

_RENAMED = ", ".join(f"{theirs}\0→\0{ours}" for theirs, ours in spellings.RENAMED.items())  # \0 is no place to wrap
OTHER_TRAINERS = f"""\
Keys of the original Transformer-XL and of axolotl work as flags and in a config. Those that only choose kernels or
caches get a notice. Those for what is not offered, such as sharding or RL, are refused with the reason, unless their
value turns them off. [spellings.py](../utils/config/spellings.py) lists all keys and values. These are renamed:
{_RENAMED}."""

LIMITS = f"""\
A value beyond its limit is refused at the start, unless a resumed run has it already. So is a model or a step that
plainly cannot fit in memory, though that check counts only the largest tensors. Sizes are {kinds.size.described}, rates
{kinds.multiplier.described}, and `--n_layer` {FLAGS["n_layer"].kind.described}. A text or a path has up to
{kinds.MAX_TEXT:,} characters, a list {kinds.MAX_ITEMS:,} items, a sweep {structures.MAX_CELLS:,} runs, and a config
{parse.MAX_OPTIONS} options, {yamlreader.MAX_DEPTH} levels and {yamlreader.MAX_SIZE:,} bytes with its aliases written
out. Any other limit is as far above real use, and its refusal names it."""


def reference() -> str:
    text = HEAD
    for title, flags in GROUPS.items():
        text += f"\n## {title}\n\n| Flag | Meaning |\n|---|---|\n"
        text += "".join(f"| `--{flag.name}` | {flag.described.replace('<', '&lt;')} |\n" for flag in flags)
    for title, paragraph in (("Other trainers' keys", OTHER_TRAINERS), ("Limits", LIMITS)):
        text += f"\n## {title}\n\n{textwrap.fill(paragraph, 120, break_on_hyphens=False)}\n".replace("\0", " ")
    return text


if __name__ == "__main__":
    print(reference(), end="")

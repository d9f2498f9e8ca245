"""Print flags.md from the parser's own tables: python -m docs.make_flags > docs/flags.md"""

from utils.config import spellings
from utils.config.flags import GROUPS

HEAD = """\
# Flags

<!-- Written by make_flags.py from utils/config. Edit those. -->

Later sources win: defaults, a checkpoint's options (on resume), `--config`, flags. Every flag is also a YAML key.

- `_` and `-` are the same, and there are no abbreviations.
- Counts take `1.8e9`, lists are comma-separated, and `none` unsets an option.
- `--no_NAME` or `--NAME=false` turns a switch off.
- Giving one of `--max_steps`, `--max_tokens` and `--epochs` replaces the budget of an earlier source.
- `--batch_size` = `--micro_batch_size` × `--gradient_accumulation_steps` × workers. What is left out is derived.

| Exit code | Meaning |
|---|---|
| 0 | Finished or paused |
| 1 | Failed while running, or stopped by the spike guard |
| 2 | Refused: bad options, input or checkpoint. Nothing was changed |
| 128 + N | Saved after signal N |

| Preset for `--config` | What it is |
|---|---|
| `sprint` | A small model that learns in seconds on a CPU; see [benchmarks](benchmarks.md) |
| `wt103_base` | The Transformer-XL paper's 151M-parameter WikiText-103 model. Not reproduced here |
| `wt103_lamb` | NVIDIA's WikiText-103 recipe with LAMB. Not reproduced here |
| `enwik8_base` | The paper's 41M-parameter enwik8 model. Not reproduced here |
"""


def section(title: str, header: str, rows: list[tuple[str, str]]) -> str:
    return f"\n## {title}\n\n| Flag | {header} |\n|---|---|\n" + "".join(f"| `--{a}` | {b} |\n" for a, b in rows)


def reference() -> str:
    text = HEAD
    for title, flags in GROUPS.items():
        text += section(title, "Meaning", [(flag.name, flag.described.replace("<", "&lt;")) for flag in flags])
    renamed = [(name, f"`--{ours}`") for name, ours in spellings.RENAMED.items()]
    for (name, value), means in spellings.MEANS.items():
        ours = " ".join(f"`--{key}={item}`" for key, item in means.items())
        renamed.append((f"{name}={value.replace('_1', '-1')}", ours))
    text += section("Spellings of the original Transformer-XL and of axolotl", "Stands for", renamed)
    text += section("Accepted, without effect", "Because", [*spellings.NOTICES.items(), *spellings.ALWAYS.items()])
    refused = [(f"{name}={value}", why) for (name, value), why in spellings.REFUSED_VALUES.items()]
    return text + section("Refused", "Because", [*spellings.NOT_OFFERED.items(), *refused])


if __name__ == "__main__":
    print(reference(), end="")

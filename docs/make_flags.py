"""Print flags.md from the parser's own tables: python -m docs.make_flags > docs/flags.md"""

from utils.config import kinds, limits, parse, spellings, structures, usage, yamlreader
from utils.config.flags import FLAGS, GROUPS
from utils.config.kinds import short_number

HEAD = f"""\
# Flags

<!-- Written by make_flags.py from utils/config. Edit those. -->

`--help` opens with these examples and the flags that most runs need. This page lists all flags by topic.

```bash
{usage.EXAMPLES}```

Every flag is also a key in the YAML file of `--config`. Flags override that file, which overrides the options of a
resumed checkpoint, which override the defaults.

- `_` and `-` are the same, and flags cannot be abbreviated.
- A count may be written as `1.8e9`. Lists are comma-separated, and `none` unsets an option.
- An empty value is refused, and so is a second `--data` or other list. Of other repeated flags, the last counts.
- An option that can have no effect is refused, unless it comes from a preset or the run has it already.
- `--no_NAME` or `--NAME=false` turns a switch off.
- `--max_steps`, `--max_tokens`, `--tokens_per_parameter` and `--epochs` each set the run's length. A flag among them
  replaces all four in a config or a checkpoint. If several are given together, the first to be reached ends the run.
- `--batch_size` = `--micro_batch_size` × `--gradient_accumulation_steps` × workers. What is left out is derived.
  With `--portable`, the workers count as one.

| Exit code | Meaning |
|---|---|
| 0 | Finished or paused |
| 1 | Failed while running, diverged, stopped by the spike guard or loss watchdog, or `--replay` found a difference |
| 2 | Refused: bad options, input or checkpoint. Nothing was changed |
| 128 + N | Saved after signal N |

| Preset for `--config` | What it is |
|---|---|
| `sprint` | A small model that learns in seconds on a CPU; see [benchmarks](benchmarks.md) |
| `laptop` | A larger one, with BPE, that learns in a quarter of a minute |
| `wt103_base` | The Transformer-XL paper's 151M-parameter WikiText-103 model. Not reproduced here |
| `wt103_lamb` | NVIDIA's WikiText-103 recipe with LAMB. Not reproduced here |
| `enwik8_base` | The paper's 41M-parameter enwik8 model. Not reproduced here |

The published results of the last three need [their authors' evaluation](using.md#the-published-recipes).
"""

_LIMITS = """
## Limits

A value beyond its limit is refused at the start, from Python as from the command line. A run that already has
such a value can still be resumed.

Within the limits, a model or a training step that plainly cannot fit in memory is refused before step 1. That check
counts only the largest tensors, and none of an evaluation's. A run that runs out of memory later ends with exit code 1,
and names the flags to lower. On a CPU, the system may kill it first.

| What | Limit |
|---|---|
"""
# What spellings._rewrite() does
REWRITTEN = {
    "lora_target_linear": "`--lora_target_modules=none`",
    "float16": "`--fp16`",
    "bfloat16": "`--bf16`",
    "warmup_steps=0.1": "`--warmup_ratio=0.1`",
    "chat_template=gemma3": "`--chat_template=tokenizer_default --template_family=gemma3`, as for any name we lack",
    "use_wandb=false": "`--wandb_project=none`",
    "plugins": "Nothing, for those of Liger, Cut Cross Entropy and kernels. Others are refused",
}


def section(title: str, header: str, rows: list[tuple[str, str]]) -> str:
    table = "".join(f"| `--{name}` | {text} |\n" for name, text in rows)
    return f"\n## {title}\n\n| Flag | {header} |\n|---|---|\n{table}"


def _limits() -> str:
    limited: dict[str, list[str]] = {}
    for name, flag in FLAGS.items():
        if isinstance(flag.kind, kinds.Limited):
            limited.setdefault(flag.kind.described, []).append(f"`--{name}`")
    rows = {", ".join(names): limit for limit, names in limited.items()}
    rows |= {
        "Any other whole number": "below 2^63",
        "Any other number": "finite",
        "`--lr` times a group's `lr_scale`; a group's `wd`": kinds.multiplier.described,
        "A rate times its weight decay, or divided by 1 - `--adam_beta1`": f"at most {short_number(limits.MAX_UPDATE)}",
        "`--vocab_size` for BPE": f"at most {short_number(limits.MAX_BPE_SIZE)}",
        "`--max_new_tokens`, except with `--generate`": f"at most {short_number(limits.MAX_SAMPLE)}",
        "A memory length, with an `auto` batch size": f"at most {short_number(limits.MAX_TUNED_MEMORY)}",
        "N in `--device=cuda:N`": f"at most {limits.MAX_CUDA_INDEX}",
        "A path": f"{kinds.MAX_TEXT:,} bytes, and {kinds.MAX_FILE_NAME} for each name in it",
        "A text, except for the prompt of `--generate`": f"{kinds.MAX_TEXT:,} characters",
        "A comma-separated list, or `--skip_steps` with its ranges written out": f"{kinds.MAX_ITEMS:,} items",
        "YAML, in a file or a flag": (
            f"{yamlreader.MAX_SIZE:,} bytes, and {yamlreader.MAX_DEPTH} levels of nesting. An alias counts as a copy, "
            f"and each key or value as its text and {yamlreader.VALUE_SIZE} bytes"
        ),
        "A config or a command line": f"{parse.MAX_OPTIONS} options",
        "The grid of `--sweep`": f"{structures.MAX_CELLS:,} combinations",
    }
    return _LIMITS + "".join(f"| {what} | {limit} |\n" for what, limit in rows.items())


def reference() -> str:
    text = HEAD
    for title, flags in GROUPS.items():
        text += section(title, "Meaning", [(flag.name, flag.described.replace("<", "&lt;")) for flag in flags])
    text += _limits()
    renamed = [(name, f"`--{ours}`") for name, ours in spellings.RENAMED.items()]
    for (name, value), means in spellings.MEANS.items():
        ours = " ".join(f"`--{key}={str(item).lower()}`" for key, item in means.items())
        renamed.append((f"{name}={value.replace('_1', '-1')}", ours or "Nothing: samebits always does so"))
    renamed += REWRITTEN.items()
    text += section("Spellings of the original Transformer-XL and of axolotl", "Stands for", renamed)

    idle = [("`, `--".join(keys), f"they affect only {what}") for what, keys in spellings.WITHOUT_EFFECT.items()]
    accepted = [*spellings.NOTICES.items(), *spellings.ALWAYS.items(), *idle]
    text += section("Accepted, without effect", "Because", accepted)
    text += (
        "\nA name with `*` stands for all keys that it matches. A refused key is accepted if its value turns it off.\n"
    )

    refused = [("`, `--".join(names), reason) for reason, names in spellings.REFUSED.items()]
    refused += [(f"{name}={value}", why) for (name, value), why in spellings.REFUSED_VALUES.items()]
    return text + section("Refused", "Because", refused)


if __name__ == "__main__":
    print(reference(), end="")

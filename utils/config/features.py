"""What checks.py says of fine-tuning, --mix, --portable, and the commands that recompute steps."""

import os
from argparse import Namespace
from collections.abc import Iterator

from .flags import FLAGS, PORTABLE_VERSION, REVISITS
from .options import only_uses_model

# The keys in --datasets that --reader_version=1 understands.
_READER_1_KEYS = {"path", "type", "split", "name", "revision", "data_files", "ds_type"}
_READER_1_KEYS |= {"field_messages", "message_field_role", "message_field_content"}


def conflicts(o: Namespace) -> Iterator[str]:
    if revisits := [name for name in REVISITS if getattr(o, name)]:
        yield from _revisit_conflicts(o, revisits[0])
    if o.portable:
        yield from _portable_conflicts(o)
    if o.mix:
        yield from _mix_conflicts(o)
    yield from _fine_tuning_conflicts(o)


def _mix_conflicts(o: Namespace) -> Iterator[str]:
    if o.valid_data:
        yield "each source of --mix has its own validation split: leave out --valid_data"
    if o.max_epoch_batches:
        yield "the sources of --mix have no epoch in common: leave out --max_epoch_batches"
    if o.shuffle == 0:
        yield "--mix reassigns rows to sources every --shuffle batches: give 1 or more"
    if o.reader_version == 1:
        yield "--mix needs the present reader: leave out --reader_version"


def _portable_conflicts(o: Namespace) -> Iterator[str]:
    machine_dependent = ["tf32", "compile", "load_in_8bit", "load_in_4bit"]
    if not (o.export or o.merge_lora):  # in an export, these two only choose the dtype of the files
        machine_dependent = ["fp16", "bf16", *machine_dependent]
    uncovered = [f"--{name}" for name in machine_dependent if getattr(o, name)]
    if o.optim == "adamw_8bit" and not only_uses_model(o):
        uncovered.append("--optim=adamw_8bit")
    if o.device == "mps":  # it has no float64
        uncovered.append("--device=mps")
    sizes = "batch_size", "micro_batch_size", "eval_batch_size"
    timed = [f"--{name}=auto" for name in sizes if getattr(o, name) == "auto"]
    if uncovered:
        yield (
            f"--portable computes in float32 with its own operations, and cannot cover {', '.join(uncovered)}: "
            "turn that off or, unless this is a resume, give --no_portable"
        )
    if timed:
        yield f"--portable cannot have {', '.join(timed)}, which is found by timing this machine: give a number"
    if (o.portable_version or 0) > PORTABLE_VERSION:
        yield (
            f"this release has version {PORTABLE_VERSION} of the portable arithmetic, and not "
            f"--portable_version={o.portable_version}: upgrade samebits"
        )


def _revisit_conflicts(o: Namespace, revisit: str) -> Iterator[str]:
    unused = ["load_state_fn"]
    if not o.branch_from:
        unused += ["resume", "stop_at_step", "stop_after_minutes", "profile"]
    if o.inspect:
        unused.append("save_state_fn")
    if given := [f"--{name}" for name in unused if getattr(o, name) is not FLAGS[name].default]:
        yield f"{', '.join(given)} does not go with --{revisit}: leave it out. --at_step names the step"


def _fine_tuning_conflicts(o: Namespace) -> Iterator[str]:
    quantised = o.load_in_8bit or o.load_in_4bit
    if o.relora_steps and not o.adapter:
        yield "ReLoRA (--relora_steps) restarts an adapter: add --adapter=lora"
    if o.relora_steps and o.scheduler == "one_cycle":
        yield "ReLoRA does not go with one_cycle: use --scheduler=cosine"
    if o.relora_steps and o.ema:
        yield "--ema cannot average adapters across ReLoRA's restarts: give one of them"
    if o.load_in_8bit and o.load_in_4bit:
        yield "--load_in_8bit and --load_in_4bit exclude each other: give one of them"
    if o.adapter == "qlora" and o.load_in_8bit:
        yield "qlora is 4-bit: replace --load_in_8bit with --load_in_4bit"
    if o.adapter == "qlora" and not (o.load_in_4bit or o.merge_lora):
        yield "qlora needs a 4-bit base: add --load_in_4bit"
    if quantised and not o.adapter:
        yield "a quantised base cannot learn: add --adapter=lora, or load it whole"
    if o.merge_lora and quantised:
        yield (
            "--merge_lora cannot merge into a quantised load: add --no_load_in_8bit --no_load_in_4bit, or use --export"
        )
    if o.merge_lora and not o.adapter:
        yield "--merge_lora needs a run with an adapter: name it with --init_from"
    if o.datasets and o.eval_tgt_len != o.tgt_len:
        yield "chats are scored whole: leave out --eval_tgt_len"
    if o.chat_template and o.chat_template_jinja:
        yield "--chat_template and --chat_template_jinja both give the template: give one of them"
    too_new = [f"--{name}" for name in ("train_on_inputs", "eot_tokens", "parse_special_tokens") if getattr(o, name)]
    too_new += sorted({key for entry in o.datasets or () for key in entry} - _READER_1_KEYS)
    if too_new and o.reader_version == 1:
        yield f"--reader_version=1 cannot follow {', '.join(too_new)}: start a new run with --reader_version=2"


def idle_in_fine_tuning(o: Namespace) -> dict[str, str]:
    """Each option that can have no effect on this run -> why. It is refused only where a user chooses it."""
    idle = {"compile": "a pretrained model is not compiled"}
    if os.path.isdir(o.base_model):
        idle["model_revision"] = "a folder has no revisions"
    if not o.datasets:
        idle |= dict.fromkeys(("val_set_size", "eot_tokens"), "without --dataset=chat, the data is plain text")
    elif o.shuffle and not o.mix:
        idle["shuffle"] = "chats are always shuffled"
    return idle

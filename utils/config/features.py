"""The conflicts of fine-tuning, --mix, --portable, and the commands that recompute steps. checks.py has the rest."""

from argparse import Namespace
from collections.abc import Iterator

from .flags import FLAGS, PORTABLE_VERSION, REVISITS, TUNABLE
from .options import only_uses_model

# The options that --reader_version=1 does not understand, and the keys in --datasets that it does.
_AFTER_READER_1 = "mix", "train_on_inputs", "eot_tokens", "parse_special_tokens"
_READER_1_KEYS = {"path", "type", "split", "name", "revision", "data_files", "ds_type"}
_READER_1_KEYS |= {"field_messages", "message_field_role", "message_field_content"}


def conflicts(o: Namespace) -> Iterator[str]:
    if revisits := [name for name in REVISITS if getattr(o, name)]:
        unused = ["load_state_fn", "save_state_fn"] if o.inspect else ["load_state_fn"]
        if not o.branch_from:
            unused += ["resume", "stop_at_step", "stop_after_minutes", "profile"]
        if given := [f"--{name}" for name in unused if getattr(o, name) is not FLAGS[name].default]:
            yield f"{', '.join(given)} does not go with --{revisits[0]}: leave it out. --at_step names the step"
    if o.mix and o.shuffle == 0:
        yield "--mix reassigns rows to sources every --shuffle batches: give 1 or more"
    if o.reader_version == 1:
        too_new = [f"--{name}" for name in _AFTER_READER_1 if getattr(o, name)]
        too_new += sorted({key for entry in o.datasets or () for key in entry} - _READER_1_KEYS)
        if too_new:
            yield f"--reader_version=1 cannot follow {', '.join(too_new)}: start a new run with --reader_version=2"
    if o.portable:
        yield from _portable_conflicts(o)
    yield from _fine_tuning_conflicts(o)


def _portable_conflicts(o: Namespace) -> Iterator[str]:
    machine_dependent = ["tf32", "compile", "load_in_8bit", "load_in_4bit"]
    if not (o.export or o.merge_lora):  # in an export, these two only choose the dtype of the files
        machine_dependent = ["fp16", "bf16", *machine_dependent]
    uncovered = [f"--{name}" for name in machine_dependent if getattr(o, name)]
    uncovered += [f"--{name}=auto" for name in TUNABLE if name != "lr" and getattr(o, name) == "auto"]  # by timing
    if o.optim == "adamw_8bit" and not only_uses_model(o):
        uncovered.append("--optim=adamw_8bit")
    if o.device == "mps":  # it has no float64
        uncovered.append("--device=mps")
    if uncovered:
        remedy = "change that or, unless this is a resume, give --no_portable"
        yield f"--portable cannot cover {', '.join(uncovered)}, whose results depend on the machine: {remedy}"
    if (o.portable_version or 0) > PORTABLE_VERSION:
        yield f"--portable_version={o.portable_version} is beyond this release's {PORTABLE_VERSION}: upgrade samebits"


def _fine_tuning_conflicts(o: Namespace) -> Iterator[str]:
    quantised = o.load_in_8bit or o.load_in_4bit
    if o.relora_steps and not o.adapter:
        yield "ReLoRA (--relora_steps) restarts an adapter: add --adapter=lora"
    if o.relora_steps and o.scheduler == "one_cycle":
        yield "ReLoRA does not go with one_cycle: use --scheduler=cosine"
    if o.relora_steps and o.ema:
        yield "--ema cannot average adapters across ReLoRA's restarts: give one of them"
    if o.adapter == "qlora" and not (o.load_in_4bit or o.merge_lora):
        yield "qlora is 4-bit, and needs a 4-bit base: give --load_in_4bit, and no --load_in_8bit"
    if quantised and not o.adapter:
        yield "a quantised base cannot learn: add --adapter=lora, or load it whole"
    if o.merge_lora and quantised:
        yield "--merge_lora cannot take a quantised load: add --no_load_in_8bit --no_load_in_4bit, or use --export"
    if o.merge_lora and not o.adapter:
        yield "--merge_lora needs a run with an adapter: name it with --init_from"
    if o.datasets and o.eval_tgt_len != o.tgt_len:
        yield "chats are scored whole: leave out --eval_tgt_len"

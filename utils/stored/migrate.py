"""Earlier formats -> the present one. It happens in memory: a stored file never changes."""

import os
import re
from pathlib import Path

from ..config.code import is_code
from ..config.flags import DATA, FORMAT, LAMBS
from ..config.options import Options, merge
from ..errors import log


def migrate(saved: Options) -> Options:
    """A checkpoint, or an export's options.json. The first release's lack `health`, and two flags."""
    implied = as_first_release(saved["resolved"])
    options = {key: with_old_defaults(implied | saved[key], saved["format"]) for key in ("options", "resolved")}
    health = {"health": saved.get("health", {})} if "step" in saved else {}
    return saved | options | health | {"format": FORMAT}


def as_first_release(options: Options) -> Options:
    return {"reader_version": 1, "legacy_layers": bool(options.get("base_model"))}


def with_old_defaults(options: Options, version: int) -> Options:
    """The options of a run of that format. Those that it left out get the values that they had then."""
    migrated = later = options | _old_defaults(options, version)
    then = dict(options)
    stretches: list[Options] = []
    for stretch in reversed(options.get("earlier_options") or ()):  # each has what differs from the one after it
        then |= stretch
        filled = then | _old_defaults(then, version)
        differing = {name: value for name, value in filled.items() if name in stretch or value != later.get(name)}
        stretches.insert(0, differing)
        later = filled
    return migrated | {"earlier_options": stretches} if stretches else migrated


def _old_defaults(options: Options, version: int) -> Options:
    """CHANGELOG.md lists these for users."""
    old = _before_format_3(options) if version < 3 else {}
    if version < 4:
        then = {"bf16": False, "onednn": False, "fp16_chunk": 0, "nvls": True}
        old |= {name: value for name, value in then.items() if options.get(name) is None}
        if options.get("attn_type") == 4:  # rotary attention did not read this option
            old["fused_attention"] = False
    return old


def _before_format_3(options: Options) -> Options:
    old: Options = {"eval_rows": 0, "clip": 0.25, "scheduler": "cosine", "decay_all": True, "init_by_name": False}
    is_pretrained = bool(options.get("base_model"))
    optim = options.get("optim") or ("adamw" if is_pretrained else "lamb")
    if optim == "lamb":
        old |= {"lr": 0.01, "adam_beta1": 0.9, "adam_beta2": 0.999}
    if optim in LAMBS:
        old["lamb_floor"] = 0.0
    if optim == "muon":
        old["muon_matrices"] = "all"
    if is_code(options.get("model")):
        old |= {"pass_targets": False, "keep_eval_mode": False}
    has_other_warmup = options.get("warmup_tokens") is not None or options.get("warmup_ratio") is not None
    old["warmup_steps"] = None if has_other_warmup or options.get("scheduler") == "one_cycle" else 50
    if not options.get("mix"):
        old["shuffle"] = 0
    if options.get("tokenizer") not in (None, "byte", "word", "bpe"):
        old["eos_token"] = "guess"
    if is_pretrained:
        old |= {"sample_packing": False, "allow_drops": True}
    if options.get("adapter"):
        old["lora_modules_to_save"] = []
    old = {name: value for name, value in old.items() if options.get(name) is None}
    if options.get("init_std") in (None, 0.02):  # every run recorded it, whether or not its model read it
        old["init_std"] = None if is_pretrained or is_code(options.get("model")) else 0.02
    return old


def format_of(config: bytes) -> int:
    """Of the run that wrote this config.yaml. Formats 1 and 2 did not say. Any other file counts as the latest."""
    config = b"\n".join(config.splitlines())
    stated = re.search(rb"\n# Format (\d{1,9})", config)
    version = int(stated[1]) if stated else 2
    is_set_up = not config.rstrip().endswith(b"# Derived:")
    has_inherited_all = is_set_up or b"\ninit_from:" not in config
    is_by_run = b"\n# Derived:" in config
    return version if is_by_run and has_inherited_all else FORMAT


def implied_by_config(flags: Options, keys: Options) -> Options:
    """What --config leaves unsaid, if it is the config.yaml of an earlier format's run."""
    config = Path(flags["config"])
    text = config.read_bytes()
    version = format_of(text)
    if version >= FORMAT:
        return {}
    implied = _old_defaults(merge(keys, flags), version)
    if "earlier_options" in keys:
        implied["earlier_options"] = with_old_defaults(keys, version)["earlier_options"]
    is_first_release = version < 3 and b"reader_version" not in text and not keys.get("mix")
    is_same_path = "data" in flags and os.path.abspath(flags["data"] or "") == keys.get("data")
    has_other_data = flags.keys() & set(DATA) and not is_same_path
    if not is_first_release or has_other_data or "reader_version" in flags:
        return implied
    log.info(f"{config} comes from a run with --reader_version=1, so the data is read as it was then")
    return implied | as_first_release({} if "base_model" in flags else keys)

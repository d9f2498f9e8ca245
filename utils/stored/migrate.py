"""Earlier formats -> format 3. It happens in memory: a stored file never changes."""

import os
from pathlib import Path

from ..config.code import is_code
from ..config.flags import DATA, LAMBS
from ..config.options import Options, merge
from ..errors import log


def migrate(saved: Options) -> Options:
    """A checkpoint, or an export's options.json. The first release's lack `health`, and two flags."""
    implied = as_first_release(saved["resolved"])
    options = {key: with_old_defaults(implied | saved[key]) for key in ("options", "resolved")}
    health = {"health": saved.get("health", {})} if "step" in saved else {}
    return saved | options | health | {"format": 3}


def as_first_release(options: Options) -> Options:
    return {"reader_version": 1, "legacy_layers": bool(options.get("base_model"))}


def with_old_defaults(options: Options) -> Options:
    """The options of a run from before format 3. Those that it left out get the values that they had then."""
    migrated = later = options | _old_defaults(options)
    then = dict(options)
    stretches: list[Options] = []
    for stretch in reversed(options.get("earlier_options") or ()):  # each has what differs from the one after it
        then |= stretch
        filled = then | _old_defaults(then)
        differing = {name: value for name, value in filled.items() if name in stretch or value != later.get(name)}
        stretches.insert(0, differing)
        later = filled
    return migrated | {"earlier_options": stretches} if stretches else migrated


def _old_defaults(options: Options) -> Options:
    """CHANGELOG.md lists these for users."""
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


def has_old_defaults(config: bytes) -> bool:
    """Whether a run wrote this config.yaml before format 3, and had taken over all that it inherits."""
    is_set_up = not config.rstrip().endswith(b"# Derived:")
    knows_its_model = is_set_up or b"\ninit_from:" not in config
    return b"\n# Derived:" in config and b"\n# Format " not in config and knows_its_model


def implied_by_config(flags: Options, keys: Options) -> Options:
    """What --config leaves unsaid, if it is the config.yaml of an earlier format's run."""
    config = Path(flags["config"])
    text = config.read_bytes()
    if not has_old_defaults(text):
        return {}
    old = _old_defaults(merge(keys, flags))
    implied = {name: value for name, value in with_old_defaults(keys).items() if name == "earlier_options"} | old
    is_first_release = b"reader_version" not in text and not keys.get("mix")
    is_same_path = "data" in flags and os.path.abspath(flags["data"] or "") == keys.get("data")
    has_other_data = flags.keys() & set(DATA) and not is_same_path
    if not is_first_release or has_other_data or "reader_version" in flags:
        return implied
    log.info(f"{config} comes from a run with --reader_version=1, so the data is read as it was then")
    return implied | as_first_release({} if "base_model" in flags else keys)

"""Earlier formats -> format 3. It happens in memory: a stored file never changes."""

import os
from pathlib import Path

from ..config.flags import DATA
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
    return options | {name: value for name, value in _old_defaults(options).items() if options.get(name) is None}


def _old_defaults(options: Options) -> Options:
    """CHANGELOG.md lists these for users."""
    return {"eval_rows": 0}


def implied_by_config(flags: Options, keys: Options) -> Options:
    """What --config leaves unsaid, if it is the config.yaml of an earlier format's run.

    Every run's config.yaml ends with the derived options, as comments. Since format 3, it also names its format.
    """
    config = Path(flags["config"])
    text = config.read_bytes()
    if b"\n# Derived:" not in text or b"\n# Format " in text:
        return {}
    implied = {name: value for name, value in _old_defaults(merge(keys, flags)).items() if name not in keys}
    is_first_release = b"reader_version" not in text and not keys.get("mix")
    is_same_path = "data" in flags and os.path.abspath(flags["data"] or "") == keys.get("data")
    has_other_data = flags.keys() & set(DATA) and not is_same_path
    if not is_first_release or has_other_data or "reader_version" in flags:
        return implied
    log.info(f"{config} comes from a run with --reader_version=1, so the data is read as it was then")
    return implied | as_first_release({} if "base_model" in flags else keys)

"""Format 1 -> format 2. It happens in memory: a stored file never changes."""

import os
from pathlib import Path

from ..config.flags import DATA
from ..config.options import Options
from ..errors import log


def migrate(saved: Options) -> Options:
    """A checkpoint, or an export's options.json. The first release's lack `health`, and the two flags below."""
    implied = as_first_release(saved["resolved"])
    options = {key: implied | saved[key] for key in ("options", "resolved")}
    health = {"health": saved.get("health", {})} if "step" in saved else {}
    return saved | options | health | {"format": 2}


def as_first_release(options: Options) -> Options:
    return {"reader_version": 1, "legacy_layers": bool(options.get("base_model"))}


def implied_by_config(flags: Options, keys: Options) -> Options:
    """The two flags again, if --config is the config.yaml of a first release's run, and the data is still that run's.

    Every run's config.yaml ends with the derived options, as comments. A newer run has reader_version among them.
    """
    config = Path(flags["config"])
    text = config.read_bytes()
    if b"\n# Derived:" not in text or b"reader_version" in text or "reader_version" in flags or keys.get("mix"):
        return {}
    is_same_path = "data" in flags and os.path.abspath(flags["data"] or "") == keys.get("data")
    if flags.keys() & set(DATA) and not is_same_path:
        return {}
    log.warning(
        f"{config} comes from a run with --reader_version=1, so the data is read as it was then. "
        "For other data, add --reader_version=2"
    )
    return as_first_release({} if "base_model" in flags else keys)

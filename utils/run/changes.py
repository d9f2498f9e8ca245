"""What a launch says if it goes on with a run: which options have changed, and what else may change its bits."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import g
from ..config.flags import SHAPE
from ..config.options import recorded
from ..errors import log
from ..imports import ROOT
from . import code, environment


def report_changes(run: dict[str, Any]) -> None:
    if g.origin.continues:
        _report_changed_options(g.origin.saved)
        _report_changed_conditions(g.origin.saved)
    else:
        log.info(f"{g.args.logdir} has no checkpoint yet, so its run starts again from step 0")
        _report_changed_options(run)


def _report_changed_options(saved: dict[str, Any]) -> None:
    for name, new in recorded(g.options).items():
        old = saved["resolved"].get(name, new)
        if old != new and name not in (*SHAPE, "bpe", "earlier_options"):
            log.info(f"changed: {name} {old} → {new}")
    added = set(g.options.skip_steps or ()) - set(saved["options"].get("skip_steps") or ())
    if added and min(added) <= g.state.step:
        log.warning(f"--skip_steps: step {min(added)} is taken already. To leave it out, go back with --branch_from")


def _report_changed_conditions(saved: dict[str, Any]) -> None:
    o = g.options
    was = saved["environment"] | {"micro_batch_size": saved["resolved"]["micro_batch_size"]}
    now = g.state.about.environment | {"micro_batch_size": o.micro_batch_size}
    changes = environment.differences(code.without(was), code.without(now))
    if o.portable:
        harmless = []
        for name in sorted(changes.keys() & environment.HARMLESS_IF_PORTABLE):
            old, new = changes.pop(name)
            harmless.append(f"{name} {old} → {new}")
        if harmless:
            log.info(f"--portable keeps the bits the same despite: {'; '.join(harmless)}")
    if o.exact_reduce and "workers" in changes:
        old, new = changes.pop("workers")
        log.info(f"changed: workers {old} → {new}, which --exact_reduce makes harmless")
    named = [f"{name} {old} → {new}" for name, (old, new) in changes.items()]
    edited = _edited(was, now)
    named += [f"{name} was edited" for name in edited[:10]]
    if len(edited) > 10:
        named.append(f"so were {len(edited) - 10} more files")
    if named:
        log.warning(f"the bits may differ from an unbroken run's: {'; '.join(named)}")


def _edited(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The files in which two environments differ. One that the new launch is yet to import is read from the disk."""
    hashes = dict(now["code"])
    for name in was["code"].keys() - hashes.keys():
        path = Path(was.get("code_paths", {}).get(name, ROOT / name))
        with suppress(OSError):
            if path.is_file():
                hashes[name] = code.short_hash(path.read_bytes())
    return sorted(name for name in was["code"] | hashes if was["code"].get(name) != hashes.get(name))

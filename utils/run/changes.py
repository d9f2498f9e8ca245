"""What has changed since the state that a launch goes on from: the options, and the conditions of its bits."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import g
from ..config import stretches
from ..config.flags import SHAPE, STRETCHED, names
from ..config.inheritance import Use
from ..config.options import recorded
from ..errors import log
from ..imports import ROOT, read_source
from . import code, environment


def report_changes(run: dict[str, Any]) -> None:
    if g.origin.continues:
        _report_changed_options(g.origin.saved)
        is_new_run = g.origin.use not in (Use.RESUME, Use.NEXT_STRETCH)  # a resume measures instead: see proof.py
        if is_new_run and (named := conditions(g.origin.saved["environment"])):
            log.info(f"the bits may differ from those of the run that this one comes from: {'; '.join(named)}")
    else:
        log.info(f"{g.args.logdir} has no checkpoint yet, so its run starts again from step 0")
        _report_changed_options(run)


def _report_changed_options(saved: dict[str, Any]) -> None:
    for name, new in recorded(g.options).items():
        old = saved["resolved"].get(name, new)
        if old != new and name not in (*SHAPE, "bpe", "earlier_options"):
            log.info(f"changed: {name} {old} → {new}")


def new_options() -> set[str]:
    """Those in which this resume differs from the last launch, and that may change a step."""
    run, step = g.origin.described or {}, g.state.step
    now = g.state.about.given | {"micro_batch_size": g.options.micro_batch_size}
    was, now = (stretches.with_paths_of(now, options) for options in (run["options"], now))
    changed = {name for name in STRETCHED if now[name] != was[name]}
    spelt_out = {name for name in changed if was[name] is None and now[name] == run["resolved"][name]}
    if stretches.ahead(was, step) != stretches.ahead(now, step):
        changed.add("earlier_options")
    if _has_new_device():
        changed.add("device")
    return changed - spelt_out - set(names("Sampling and scoring"))


def _has_new_device() -> bool:
    saved = g.origin.saved
    return g.origin.continues and bool(g.options.device) and saved["environment"]["device"] != g.device.type


def conditions(then: dict[str, Any], harmless_too: bool = False) -> list[str]:
    """Each way in which this launch's machine, variables, script or code differ from the environment `then`."""
    o, now = g.options, g.state.about.environment
    left_out = {"threads"}  # an option: a resume restores it, or the user changes it on purpose
    if _has_new_device():
        left_out |= {"device", "hardware", "variables"}
    if o.portable and not harmless_too:
        left_out |= environment.HARMLESS_IF_PORTABLE
    if o.exact_reduce and not harmless_too:
        left_out.add("workers")
    changed = environment.changes(then, now)
    named = [f"{name} {old} → {new}" for name, (old, new) in changed.items() if name not in left_out]

    edited = edited_files(then, now) if "code" in then else []
    if "script" not in then:  # an earlier release's run. This one has other source, and is tested to keep its bits.
        edited = [name for name in edited if name in then.get("code_paths", {})]
    named += [f"{name} was edited" for name in edited[:10]]
    if len(edited) > 10:
        named.append(f"so were {len(edited) - 10} more files")
    return named


def edited_files(was: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The files in which two environments differ. One that the new launch is yet to import is read from the disk."""
    hashes = dict(now["code"])
    for name in was["code"].keys() - hashes.keys():
        path = Path(was.get("code_paths", {}).get(name, ROOT / name))
        with suppress(OSError):
            if path.is_file():
                hashes[name] = code.short_hash(read_source(path))
    return sorted(name for name in was["code"] | hashes if was["code"].get(name) != hashes.get(name))

"""The options that a launch trains with, and those that it records.

They are g.args, unless --earlier_options says that the run had others at this step: see config/stretches.py.
"""

from argparse import Namespace

from .. import g
from ..config import stretches
from ..config.flags import STRETCHED, TUNABLE
from ..config.options import Options, recorded
from ..config.resolve import resolve
from . import origin
from .origin import Origin


def resolve_launch(args: Namespace, workers: int, source: Origin | None) -> Namespace:
    """If the options change at a later step, the result has that step as `options_until`, and pauses there."""
    before = origin.run_so_far(args, source)

    def resolve_with(**changes: object) -> Namespace:
        changed = Namespace(**vars(args) | changes)
        if before:
            return resolve(changed, workers, before, resuming=True, source=origin.name_of(args, source))
        if source and source.described:
            return resolve(changed, workers, source.saved, source=source.path)
        return resolve(changed, workers)

    o = resolve_with()
    if origin.only_uses_model(args):
        o.earlier_options = None
        return o

    given = recorded(args)
    saved = origin.saved_state(source)
    step, batches = (saved["step"], saved["cursor"]) if saved else (0, 0)
    is_resumed = origin.is_resumed(args, source)
    if before:
        was = dict(before["options"])
        if not isinstance(was["micro_batch_size"], int):  # the bits depend on it, whether given or derived
            was["micro_batch_size"] = before["resolved"]["micro_batch_size"]
        now = given | {"micro_batch_size": o.micro_batch_size}
        given["earlier_options"] = stretches.after_launch(was, now, step, is_resumed, batches)

    def resolve_until(until: int) -> Namespace:
        in_force = stretches.in_force(given, until - 1)
        then = {name: value for name, value in in_force.items() if name in STRETCHED}
        if then["micro_batch_size"] != given["micro_batch_size"]:
            then["gradient_accumulation_steps"] = None
        stop = until if o.stop_at_step is None else min(o.stop_at_step, until)
        return resolve_with(**then, stop_at_step=stop, options_until=until)

    # Only the first is used now. The others are resolved so that a bad one is refused now, and not after hours.
    ahead = [resolve_until(stretch["until_step"]) for stretch in stretches.ahead(given, step)]
    if ahead:
        o = ahead[0]
    o.earlier_options = given["earlier_options"]
    if before and is_resumed:
        o.init_from = before["options"]["init_from"]
    return o


def options_change_at(o: Namespace, step: int) -> bool:
    """Whether --earlier_options changes the options after this step, so that the run must be set up anew."""
    return step == getattr(o, "options_until", None)


def given_options(resumed: bool) -> Options:
    """What checkpoints and config.yaml record: g.args, and the values that a repeat could not derive again."""
    o, given = g.options, recorded(g.args)
    given |= {name: getattr(o, name) for name in TUNABLE if given[name] == "auto"}
    given |= {name: recorded(o)[name] for name in ("earlier_options", "init_from")}  # a resume inherits these
    given["portable_version"] = o.portable_version  # a later release may have another default

    batch_was_tuned = g.args.batch_size == "auto"
    if batch_was_tuned and o.mix and given["shuffle"] is None:  # the tuned size would derive another --shuffle
        given["shuffle"] = o.shuffle

    micro_batch_changes = any("micro_batch_size" in stretch for stretch in o.earlier_options or ())
    workers_may_have_changed = resumed and given["gradient_accumulation_steps"]
    if batch_was_tuned or micro_batch_changes or workers_may_have_changed:
        given["batch_size"] = o.batch_size
        has_earlier_micro_batch = micro_batch_changes and o.options_until
        if not has_earlier_micro_batch:
            given["micro_batch_size"] = o.micro_batch_size
    return given

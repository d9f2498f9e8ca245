"""The options that a launch trains with: those of g.args, or those that its run had at this step."""

from argparse import Namespace

from ..config import stretches
from ..config.flags import STRETCHED
from ..config.parse import recorded
from ..config.resolve import resolve
from . import origin
from .origin import Origin


def resolve_launch(args: Namespace, workers: int, source: Origin | None) -> Namespace:
    """If the options change at a later step, the result has that as `options_until`, and pauses there."""
    before = origin.run_so_far(args, source)

    def resolved(**changes: object) -> Namespace:
        changed = Namespace(**vars(args) | changes)
        if before:
            return resolve(changed, workers, before, resuming=True, source=origin.name_of(args, source))
        if source and source.described:
            return resolve(changed, workers, source.saved, source=source.path)
        return resolve(changed, workers)

    o = resolved()
    if origin.only_uses_model(args):
        o.earlier_options = None
        return o

    given, step = recorded(args), source.saved["step"] if source and source.continues else 0
    is_resumed = origin.is_resumed(args, source)
    if before:
        was = dict(before["options"])
        if not isinstance(was["micro_batch_size"], int):  # the bits depend on it, whether it was given or derived
            was["micro_batch_size"] = before["resolved"]["micro_batch_size"]
        now = given | {"micro_batch_size": o.micro_batch_size}
        batches = source.saved["cursor"] if source and source.continues else 0
        given["earlier_options"] = stretches.after_launch(was, now, step, is_resumed, batches)

    def resolved_until(until: int) -> Namespace:
        then = {name: value for name, value in stretches.in_force(given, until - 1).items() if name in STRETCHED}
        if then["micro_batch_size"] != given["micro_batch_size"]:
            then["gradient_accumulation_steps"] = None
        stop = until if o.stop_at_step is None else min(o.stop_at_step, until)
        return resolved(**then, stop_at_step=stop, options_until=until)

    # All are resolved, so that a later one is not refused only after hours.
    if ahead := [resolved_until(stretch["until_step"]) for stretch in stretches.ahead(given, step)]:
        o = ahead[0]
    o.earlier_options = given["earlier_options"]
    if before and is_resumed:
        o.init_from = before["options"]["init_from"]
    return o

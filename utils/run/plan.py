"""The options that a launch trains with: those of g.args, or those that its run had at this step."""

from argparse import Namespace

from ..config import stretches
from ..config.flags import STRETCHED
from ..config.parse import recorded
from ..config.resolve import resolve
from . import origin
from .origin import Origin


def resolve_launch(args: Namespace, workers: int, source: Origin | None) -> Namespace:
    """If the options change at a later step, the result pauses there, and the loop then sets the run up again."""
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
        if given["gradient_accumulation_steps"] not in (None, before["options"]["gradient_accumulation_steps"]):
            given["micro_batch_size"] = o.micro_batch_size  # which has changed with it
        given["earlier_options"] = stretches.after_launch(before["options"], given, step, is_resumed)

    for stretch in reversed(stretches.ahead(given, step)):  # each is checked now, and the nearest is what remains
        then = stretches.in_force(given, stretch["until_step"] - 1)
        o = resolved(**{name: then[name] for name in STRETCHED})
        if o.stop_at_step is None or o.stop_at_step > stretch["until_step"]:
            o.stop_at_step = stretch["until_step"]
    o.earlier_options = given["earlier_options"]
    if before and is_resumed:
        o.init_from = before["options"]["init_from"]
    return o

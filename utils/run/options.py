"""The options of a launch: defaults < a checkpoint's options < --config < flags, and then all that is derived.

If --earlier_options says that the run had others at this step, those hold: see config/stretches.py.
"""

import functools
import os
import sys
from argparse import Namespace
from pathlib import Path

import torch

from .. import build, g, imports
from ..config import budget, checks, inheritance, parse, stretches
from ..config.code import CODE, is_code, is_same_code, objects_in
from ..config.flags import FLAGS, STRETCHED, TUNABLE
from ..config.inheritance import Use
from ..config.options import Args, Options, defaults, merge, only_uses_model, recorded, refuse
from ..config.resolve import resolve
from ..errors import Refusal
from ..model.edits import is_edited
from . import compute, device, record, workers
from .origin import Origin


def parse_args(argv: list[str] | None = None) -> Args:
    """What the user gave: the flags, over the options of --config. Any other option reads as its default."""
    if imports.loading:
        raise Refusal("it starts a run as it is imported. Put that under `if __name__ == '__main__':`")
    problems: list[str] = []
    args = args_of(parse.read_flags(sys.argv[1:] if argv is None else argv, problems), problems)
    if problems:  # report with them whatever else is wrong
        resolve(args, workers.launched(args.local)[1], problems=problems)
    if args.resume and args.logdir and not only_uses_model(args):
        return _over_killed_launch(args)
    return args


def args_of(flags: Options, problems: list[str]) -> Args:
    args = _over_config(flags, problems) if flags.get("config") else Args(**merge(flags))
    if args.eval and "batch_size" in flags and "eval_rows" not in flags:  # a config's are for training
        args.eval_rows = 0
    return args


def _over_config(flags: Options, problems: list[str]) -> Args:
    from ..config.given import flags_over_config, read_keys

    keys = read_keys(flags, problems)
    if os.path.isfile(flags["config"]):  # and not a preset
        from ..stored.migrate import implied_by_config

        keys |= implied_by_config(flags, keys)
    return flags_over_config(flags, keys, problems)


def _over_killed_launch(args: Args) -> Args:
    """If the last launch in --logdir was killed before its first step, its options count as given again."""
    from ..config.given import without_overridden_stretches

    earlier = record.options_before_steps(Path(args.logdir))
    if args.branch_from and os.path.abspath(args.branch_from) != earlier.get("branch_from"):
        return args
    inheritance.check_code_is_named({"options": earlier}, Use.RESUME, vars(args), args.logdir)
    again = Args(**merge(without_overridden_stretches(vars(args), earlier), vars(args)))
    again.adopted = earlier | args.adopted
    return again


def resolve_options(args: Args, origin: Origin) -> tuple[Namespace, Options]:
    """The options for the next step, and the run's options as config.yaml records them.

    After this, they change only where the device or the data decide, and where tuning replaces `auto`.
    """
    if origin.use is not Use.NEXT_STRETCH:
        imports.promised.clear()
    tied_to, given = origin.described, vars(args)
    if tied_to and origin.use is Use.NEXT_STRETCH:  # the run's options already include the flags
        given = given | tied_to["options"]
    if tied_to:
        inheritance.check_code_is_named(tied_to, origin.use, given, origin.path)
    if tied_to and origin.use not in (None, Use.NEXT_STRETCH):
        args.inherited = inheritance.inherited(tied_to, origin.use, given, origin.path)
    merged = Namespace(**merge(defaults(), args.inherited, given))

    def resolve_with(changes: Options) -> Namespace:
        changed = Namespace(**vars(merged) | changes)
        return resolve(changed, g.workers.size, tied_to, resuming=bool(origin.run), source=origin.path)

    o = resolve_with({})
    given = recorded(merged) | {"earlier_options": stretches.with_absolute_paths(o.earlier_options)}
    if o.fp16 and given["bf16"] is None:  # as a stored run has it, whose resume may give --fp16 again
        given["bf16"] = False
    if only_uses_model(args):
        o.earlier_options = None
    else:
        refuse_idle(checks.without_effect(o), args, origin)
        given |= _history(given, o, origin)
        for then in _stretches_ahead(given, origin):
            o = resolve_with(then)
        o.earlier_options, o.init_from = given["earlier_options"], given["init_from"]

    for name in ("save_state_fn", "token_losses"):
        if path := getattr(o, name):
            from . import outputs

            g.workers.on_main(functools.partial(outputs.check, Path(path), f"--{name}={path}", o))
    o.objects = objects_in(vars(args))
    named = {imports.package_of(given[name].rpartition(":")[0]) for name in CODE if is_code(given[name])}
    imports.forget_named_files(keep=named.__contains__)  # in a notebook, an earlier run's are no part of this one
    build.pin_downloads(o, merged)
    o.autograd = o.autograd or is_edited("plain_loss")
    return o, given


def refuse_idle(reasons: dict[str, str], args: Args, origin: Origin) -> None:
    """Refuse those of these options that the user has chosen for this launch. The remedy also overrides a config.

    A value from a preset, or that the run has already, is not the user's choice. So every stored run still opens.
    """
    given, stored = recorded(args), origin.run["options"] if origin.run else {}
    problems = []
    for name, reason in reasons.items():
        if name in vars(args) and given[name] not in (FLAGS[name].default, stored.get(name), args.adopted.get(name)):
            problems.append(f"--{name}: {reason}. Leave it out, or give {FLAGS[name].unset}")
    refuse(problems)


def _history(given: Options, o: Namespace, origin: Origin) -> Options:
    """The options that say how the run came about, now that this launch may have changed some."""
    if not origin.run:
        return {}
    was = dict(origin.run["options"])
    if not isinstance(was["micro_batch_size"], int):  # the bits depend on it, whether given or derived
        was["micro_batch_size"] = origin.run["resolved"]["micro_batch_size"]
    now = given | {"micro_batch_size": o.micro_batch_size}
    is_resumed = origin.use is Use.RESUME
    if is_resumed and is_code(was["scheduler"]) and not is_same_code(was["scheduler"], now["scheduler"]):
        raise Refusal(f"a resume keeps --scheduler={was['scheduler']}. Give that, or --branch_from this run.")
    batches = origin.saved["cursor"] if origin.continues else 0
    earlier_options = stretches.after_launch(was, now, origin.step, is_resumed, batches)
    return {"earlier_options": earlier_options, "init_from": (was if is_resumed else now)["init_from"]}


def _stretches_ahead(given: Options, origin: Origin) -> list[Options]:
    """What each has in place of the latest options, with the next one last.

    Only that one is used. A launch resolves the others too, so that a bad one is refused now, and not after hours.
    """
    ahead = []
    for in_force in stretches.going_back(given, origin.step):
        then = {name: in_force[name] for name in STRETCHED} | {"earlier_options": None}
        if then["micro_batch_size"] != given["micro_batch_size"]:
            then["gradient_accumulation_steps"] = None
        ahead.append(then)
    return ahead[-1:] if origin.use is Use.NEXT_STRETCH else ahead


def choose_device(o: Namespace, origin: Origin) -> torch.device:
    """It also settles the options that depend on the device, such as --bf16=auto."""
    was_on = origin.saved["environment"]["device"] if origin.continues else None
    chosen = device.choose(o, g.workers.local_rank, g.workers.size, was_on)
    vars(o).update(device.settings(o, chosen))
    return chosen


def options_to_record(until: int | None) -> Options:
    """g.given, with the values that a repeat could not derive again."""
    o, given = g.options, dict(g.given)
    given |= {name: getattr(o, name) for name in TUNABLE if given[name] == "auto"}
    given["portable_version"] = o.portable_version  # a later release may have another default

    batch_was_tuned = g.given["batch_size"] == "auto"
    if batch_was_tuned and o.mix and given["shuffle"] is None:  # the tuned size would derive another --shuffle
        given["shuffle"] = o.shuffle

    micro_batch_changes = any("micro_batch_size" in stretch for stretch in o.earlier_options or ())
    workers_may_have_changed = g.origin.continues and given["gradient_accumulation_steps"]
    if batch_was_tuned or micro_batch_changes or workers_may_have_changed:
        given["batch_size"] = o.batch_size
        has_earlier_micro_batch = micro_batch_changes and until
        if not has_earlier_micro_batch:
            given["micro_batch_size"] = o.micro_batch_size
    return given


def options_change() -> bool:
    """Whether --earlier_options changes the options after this step, so that the run must be set up anew."""
    return g.state.step == g.state.about.until


def progress() -> tuple[int, int]:
    """(done, total), in the unit that the learning-rate schedule counts."""
    state, o = g.state, g.options
    size = compute.size().non_embedding_parameters if o.tokens_per_parameter else 0
    return budget.progress(o, state.step, state.cursor, g.corpus.batches_per_epoch(o), state.tokens, size)

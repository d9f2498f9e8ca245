"""The steps of setup(), from g.args to g.state. Callers edit g.args at any time, so each start looks again."""

import logging
import weakref
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .. import arithmetic, g, hub
from ..config.flags import FLAGS, TUNABLE, names
from ..config.inheritance import sources_of
from ..config.parse import defaults, recorded
from ..config.resolve import fit_intervals, fit_vocabulary
from ..errors import Refusal
from ..interfaces import Data
from ..lazy import ema, tuning
from ..model import contract
from ..model.build import load_state_dict_file
from ..model.loss_edit import plain_loss_is_edited
from ..optim import schedules
from ..text.corpus import load_corpus
from ..text.tokenizers import Tokenizer, from_state
from . import checkpoint, console, device, environment, memory, origin, outputs, plan, randomness, reports, workers
from . import state as state_module
from .gradients import make_reducer
from .metrics import Record
from .origin import Origin
from .reports import check_same_data, check_workers_agree, report_changes
from .state import MakeState, State, new_state

log = logging.getLogger("samebits")
loaded: list[Any] = []  # the options that g.corpus was made from
_built: weakref.WeakSet[State] = weakref.WeakSet()  # the last g.state that was made here, and not by a caller
_args_at_setup: dict[str, Any] = {}
_ASSIGNED = Path("g.state")  # the name of an Origin that is no file

MakeData = Callable[[Namespace, Tokenizer | None, bool], Data]


class Makers(NamedTuple):
    """train.py's make_data and make_state. Commands are handed them, so that an edit there holds for them too."""

    data: MakeData = load_corpus
    state: MakeState = new_state


UNEDITED = Makers()
_UNPATCHED = new_state, state_module.build_model, state_module.build_optimizer


def join_workers() -> None:
    g.workers = workers.join(g.args.local)
    g.logger = console.setup(speaks=g.workers.is_main, to_stderr=g.args.generate is not None)
    g.logdir = None


def resolve_options() -> Origin | None:
    """Set g.options and g.device. Returns what the run starts from.

    After this, g.options changes only where the data decides (the vocabulary's size, intervals that are given
    per epoch) and where tuning replaces `auto`.
    """
    vars(g.args).update(defaults() | vars(g.args))
    if not hasattr(g, "workers"):
        join_workers()
    source = origin.find(g.args)
    if g.args.branch_from and not (hasattr(g.args, "revisit") or origin.is_resumed(g.args, source)):
        raise Refusal("--branch_from is a command: call train.main([...]) with it, in place of main_loop() or setup()")
    if not (source and source.continues) and not origin.only_uses_model(g.args):
        source = _assigned_state() or source

    o = plan.resolve_launch(g.args, g.workers.size, source)
    if any(getattr(o, name) for name in outputs.FILE_FLAGS):
        g.workers.on_main(lambda: outputs.check_named(o))
    was_on = source.saved["environment"]["device"] if source and source.continues else None
    g.device = device.choose(o, g.workers.local_rank, g.workers.size, was_on)
    vars(o).update(device.settings(o, g.device))
    if o.base_model and not (o.compare or o.plot):
        _, o.model_revision = hub.download(o)  # a branch may move, so the run holds on to its commit
        if g.args.tgt_len is None:
            from ..finetune.base import fit_context

            fit_context(o, eval_too=g.args.eval_tgt_len is None)
    if o.datasets and not (o.compare or o.plot or o.export or o.merge_lora) and o.generate is None:
        from ..finetune.conversations import at_commit

        o.datasets = [at_commit(entry) for entry in o.datasets]
    o.autograd = o.autograd or plain_loss_is_edited()
    g.options = o
    return source


def _assigned_state() -> Origin | None:
    """After `g.state = load_state(path)`, the run goes on from that, unless a new --init_from is given."""
    state = getattr(g, "state", None)
    if state is None or state in _built or not state.about.get("data"):
        return None
    if recorded(g.args)["init_from"] not in (None, state.about["options"]["init_from"]):
        return None
    return Origin(_ASSIGNED, checkpoint.snapshot(state.state_dict()), continues=True)


def check_still_set_up() -> None:
    """Before steps on what setup() has left: a script may have replaced a part that the others still refer to."""
    if g.reducer.state is not g.state:
        raise Refusal("g.state was replaced after setup(). Call setup() again, which goes on from it.")
    if getattr(g.options, "portable", False):  # a script's own Namespace may lack it
        arithmetic.check_portable()
    if g.state.step == getattr(g.options, "options_until", None):
        raise Refusal(options_change_here())
    if g.state.model is not g.reducer.built_for and set(g.state.model.parameters()).isdisjoint(g.reducer.params):
        raise Refusal(
            "g.state.model was replaced after setup(), so its gradients would not be cleared or clipped. Make it in "
            "make_state(), or follow it with g.reducer = train.make_reducer(g.state)."
        )


def options_change_here() -> str:
    return (
        f"--earlier_options changes the options at step {g.state.step}, so the run must be set up anew. Call "
        "save_state(), give that file as g.args.load_state_fn, call setup(), and repeat the script's changes"
    )


def warn_of_late_args() -> None:
    if changed := [name for name, value in _args_at_setup.items() if getattr(g.args, name) != value]:
        log.warning(f"g.args.{changed[0]} was changed after setup(), to no effect. Change it before setup()")


def saved_tokenizer(source: Origin | None) -> Tokenizer | None:
    saved = source.saved["tokenizer"] if source and source.described else None  # an adapter may have none
    return from_state(saved) if saved else None


def load_data(source: Origin | None, again: bool, make: MakeData = load_corpus) -> None:
    """Set g.corpus: `again`, or if the options now call for another one."""
    o, tokenizer = g.options, saved_tokenizer(source)
    # --eval scores all of a text without splits, unless it is the text that the model was trained on.
    trained_on_it = source and source.described and origin.same_data(g.args, source.saved["options"])
    to_score = o.eval and not trained_on_it
    # Of the paths in trained_on, --eval scores only what was held out, and skipped files stop no resume.
    o.trained_on = []
    if origin.run_so_far(g.args, source):
        o.trained_on = sorted(sources_of(vars(o)))  # wherever they are now
    elif o.eval and source and source.described:
        o.trained_on = sorted(sources_of(source.saved["options"]))
        if source.saved["options"]["mix"] and sources_of(vars(o)).issubset(o.trained_on):
            to_score = False
    wanted = [getattr(o, name) for name in (*names("Data", "Chats"), "base_model", "max_epoch_batches")]
    wanted.append(to_score)
    wanted.append(tokenizer.digest if tokenizer else None)
    wanted.append(o.tgt_len if o.datasets else None)  # chats are dropped and packed by it
    if again or wanted != loaded:
        is_patched = load_corpus is not UNEDITED.data  # by a script, to plug in its own
        if is_patched:
            log.info("a script has replaced load_corpus, so that is used in make_data's place")
        g.corpus = (load_corpus if is_patched else make)(o, tokenizer, to_score)
        if o.max_epoch_batches:
            from ..text.short_epochs import with_short_epochs

            g.corpus = with_short_epochs(g.corpus)
        loaded[:] = wanted
        for line in g.corpus.describe():
            log.info(line)
        if o.eval and source and source.saved.get("data"):
            reports.warn_of_scoring_training_data(source.saved["data"], g.corpus.identity())
    fit_vocabulary(o, g.corpus.tokenizer.size)


def check_and_set_up_device(source: Origin | None) -> None:
    """Refuse what can be refused before there is a model, and set up the device."""
    o = g.options
    if before := origin.run_so_far(g.args, source):
        check_same_data(before["data"], g.corpus.identity())
    if o.batch_size != "auto":
        g.corpus.batches_per_epoch(o)  # refuses too little text
    if o.relora_steps:
        hub.check_name(o.logdir or "", "--relora_steps")
    memory.check_fits(o, g.device)
    set_up_device(source)
    if source and source.path is _ASSIGNED:
        log.info("g.state is rebuilt as from a checkpoint, without hooks. Add those before main_loop(new=False)")
    elif hasattr(g, "state"):
        log.info(f"the run is set up anew, in place of the g.state at step {g.state.step} and of any changes to it")
    if _state_is_patched():
        log.info("a script has replaced new_state or a function that it calls, so that is used in make_state's place")


def set_up_device(source: Origin | None) -> None:
    reports.report_source(source)
    device.warn(Namespace(**recorded(g.args)), g.device)
    device.configure(g.options, g.device)


def _restore(source: Origin | None) -> None:
    """Seed the generators, and put into a new g.state what the run starts from."""
    state, o = g.state, g.options
    _built.clear()
    _built.add(state)
    randomness.seed(g.device, o.seed)
    if source is None:
        return
    only_used = origin.only_uses_model(o)
    if source.continues:
        state.load_state_dict(source.saved)
    elif source.described:
        state.load_model(source.saved, complete=only_used)
    else:
        load_state_dict_file(state.model, source.saved["model"], source.path, complete=only_used)
    if only_used and "extra" in source.saved:  # an edit of the evaluation may need what it has kept
        state.load_extra(source.saved)
    if o.ema or (source.described and source.saved["resolved"]["ema"]):
        ema.follow_options(state, source)


def build(source: Origin | None, tokenizer: Tokenizer, make: MakeState = new_state) -> None:
    """Set g.state: new, or from the source."""
    g.state = unless_patched(make)(g.options, g.device, g.workers, tokenizer)
    if arithmetic.is_portable():
        arithmetic.check_portable()  # a model's file may have turned on the flushing of subnormal numbers
    _restore(source)


def unless_patched(make: MakeState) -> MakeState:
    """A script may also plug in its model or optimizer by replacing new_state, or a function that it calls."""
    return new_state if _state_is_patched() else make


def _state_is_patched() -> bool:
    return (new_state, state_module.build_model, state_module.build_optimizer) != _UNPATCHED


def tune(build: Callable[[], None], train_step: Callable[[], Record]) -> dict[str, Any]:
    """Returns what was tuned."""
    if not any(getattr(g.options, name) == "auto" for name in TUNABLE):
        return {}

    def build_checked() -> None:
        build()
        _check_model()

    return tuning.tune(build_checked, train_step)


def _check_model() -> None:
    if _state_is_patched() and not contract.has_states(g.state.model):  # training alone needs only forward()
        log.warning("the script's model has no states(), so it is not checked, and evaluating or sampling will fail")
    elif g.options.check_model:
        contract.check(g.state.model, g.options, g.device)


def check_and_report(source: Origin | None, tuned: dict[str, Any]) -> None:
    """The last checks that can refuse the run. Then note in the state, and say, what it is made of."""
    state = g.state
    resumed = source.saved if source and source.continues else None
    _check_model()
    fit_intervals(g.options, g.corpus.batches_per_epoch(g.options))  # only now is the batch size tuned
    g.origin = source
    _args_at_setup.update({name: getattr(g.args, name) for name in FLAGS if name != "logdir"})  # the loop reads that
    state.about = {
        "options": given_options(resumed is not None),
        "data": g.corpus.identity(),
        "environment": environment.describe(g.device, g.workers.size),
        "resumes": [*resumed["resumes"], state.step] if resumed else [],
        "tuned": tuned,
    }
    check_workers_agree()
    if resumed:
        report_changes(resumed)
    elif before := origin.run_so_far(g.args, source):
        log.info(f"{g.args.logdir} has no checkpoint yet, so its run starts again from step 0")
        reports.report_changed_options(before)
    elif g.args.resume:
        log.info(f"{g.args.logdir} holds no steps to go on from, so the run starts")
    report()


def start_training(train_step: Callable[[], dict[str, Any]]) -> Origin | None:
    """train.setup(), for a loop that is written without train.py."""
    source = resolve_options()
    load_data(source, again=False)
    check_and_set_up_device(source)
    tuned = tune(lambda: build(source, g.corpus.tokenizer), train_step)
    build(source, g.corpus.tokenizer)
    g.reducer = make_reducer(g.state)
    check_and_report(source, tuned)
    return source


def start_using(source: Origin | None, tokenizer: Tokenizer, make: MakeState = new_state) -> None:
    """Set g.state for a command that uses the model and does not train it."""
    memory.check_fits(g.options, g.device)
    set_up_device(source)
    build(source, tokenizer, make)
    g.state.about = {"options": recorded(g.args), "environment": environment.describe(g.device, g.workers.size)}
    g.state.model.eval()
    if g.options.check_model:
        contract.check_lengths(g.state.model, g.options, g.device)
    reports.report_kept_state(source)


def given_options(resumed: bool) -> dict[str, Any]:
    """g.args, with each `auto` as it was tuned."""
    o, given = g.options, recorded(g.args)
    given |= {name: getattr(o, name) for name in TUNABLE if given[name] == "auto"}
    given |= {name: recorded(o)[name] for name in ("earlier_options", "init_from")}  # a resume has its run's
    given["portable_version"] = o.portable_version  # so that config.yaml repeats the run in a later release, too
    if o.mix and given["shuffle"] is None and g.args.batch_size == "auto":  # the tuned size would derive another
        given["shuffle"] = o.shuffle
    has_changed_micro_batch = any("micro_batch_size" in stretch for stretch in o.earlier_options or ())
    if g.args.batch_size == "auto" or has_changed_micro_batch or (resumed and given["gradient_accumulation_steps"]):
        given["batch_size"] = o.batch_size
        if not (has_changed_micro_batch and getattr(o, "options_until", None)):  # or the latest one is still to come
            given["micro_batch_size"] = o.micro_batch_size
    return given


def progress() -> tuple[int, int]:
    """(done, total), as the schedule counts."""
    state, o = g.state, g.options
    return schedules.progress(o, state.step, state.cursor, g.corpus.batches_per_epoch(o), state.tokens)


def report() -> None:
    reports.report_run(total=progress()[1])

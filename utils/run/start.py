"""The steps of setup(), from g.args to g.state. A script may edit g.args at any time, so each call reads it anew."""

import logging
from argparse import Namespace
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import arithmetic, g, hub, randomness
from ..build import load_data as load_corpus
from ..build import pin_downloads, tokenizer_from_state
from ..config.flags import TUNABLE, names
from ..config.inheritance import sources_of
from ..config.options import defaults, recorded
from ..config.resolve import fit_intervals, fit_vocabulary
from ..errors import Refusal
from ..lazy import ema, tuning
from ..model import contract
from ..model.edits import plain_loss_is_edited
from ..model.weights import load_state_dict_file
from ..optim import schedules
from ..text.interface import Data
from ..text.tokenizers import Tokenizer
from . import console, device, environment, memory, origin, outputs, plan, reports, scripts, workers
from . import state as state_module
from .gradients import make_reducer
from .metrics import Record
from .origin import Origin
from .plan import given_options
from .reports import check_workers_agree, report_changes
from .scripts import check_still_set_up, warn_of_late_args  # noqa: F401 (train.py calls them here)
from .state import MakeState, new_state

log = logging.getLogger("samebits")
loaded: list[Any] = []  # the options that g.corpus was made from

_MakeData = Callable[[Namespace, Tokenizer | None, bool, dict[str, Any] | None], Data]


class Makers(NamedTuple):
    """train.py's make_data and make_state. Commands are handed them, so that an edit there holds for them too."""

    data: _MakeData = load_corpus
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
    source = _find_source()
    o = plan.resolve_launch(g.args, g.workers.size, source)
    if any(getattr(o, name) for name in outputs.FILE_FLAGS):
        g.workers.on_main(lambda: outputs.check_named(o))
    saved = origin.saved_state(source)
    was_on = saved["environment"]["device"] if saved else None
    g.device = device.choose(o, g.workers.local_rank, g.workers.size, was_on)
    vars(o).update(device.settings(o, g.device))
    pin_downloads(o, g.args)
    o.autograd = o.autograd or plain_loss_is_edited()
    g.options = o
    return source


def _find_source() -> Origin | None:
    source = origin.find(g.args)
    if g.args.branch_from and not (origin.revisit_of(g.args) or origin.is_resumed(g.args, source)):
        raise Refusal("--branch_from is a command: call train.main([...]) with it, in place of main_loop() or setup()")
    if origin.saved_state(source) or origin.only_uses_model(g.args):
        return source
    return scripts.assigned_state() or source


def saved_tokenizer(source: Origin | None) -> Tokenizer | None:
    saved = source.saved["tokenizer"] if source and source.described else None  # an adapter may have none
    return tokenizer_from_state(saved) if saved else None


def load_data(source: Origin | None, again: bool, make: _MakeData = load_corpus) -> None:
    """Set g.corpus. Without `again`, the present one stays if it was made from the same options."""
    o, tokenizer = g.options, saved_tokenizer(source)
    run = source.described if o.eval and source else origin.run_so_far(g.args, source)
    to_score = _scores_whole_text(source)
    wanted = [getattr(o, name) for name in (*names("Data", "Chats"), "base_model", "max_epoch_batches")]
    wanted += [to_score, run and run.get("data")]
    wanted.append(tokenizer.digest if tokenizer else None)
    wanted.append(o.tgt_len if o.datasets else None)  # it decides which chats are dropped, and how they are packed
    if again or wanted != loaded:
        if load_corpus is not UNEDITED.data:
            log.info("a script has replaced load_corpus, so that is used in make_data's place")
            make = load_corpus
        g.corpus = make(o, tokenizer, to_score, run)
        loaded[:] = wanted
        for line in g.corpus.describe():
            log.info(line)
    fit_vocabulary(o, g.corpus.tokenizer.size)


def _scores_whole_text(source: Origin | None) -> bool:
    """--eval scores all of a text that has no splits, unless the model was trained on that text."""
    if not g.options.eval:
        return False
    if not (source and source.described):
        return True
    trained = source.saved["options"]
    is_part_of_its_mix = trained["mix"] and sources_of(vars(g.options)).issubset(sources_of(trained))
    return not (origin.same_data(g.args, trained) or is_part_of_its_mix)


def check_and_set_up_device(source: Origin | None) -> None:
    """Refuse what can be refused before there is a model, and set up the device."""
    o = g.options
    if o.batch_size != "auto":
        g.corpus.batches_per_epoch(o)  # refuses too little text
    if o.relora_steps:
        hub.check_name(o.logdir or "", "--relora_steps")
    memory.check_fits(o, g.device)
    set_up_device(source)
    if source and source.path is scripts.ASSIGNED:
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
    if only_used and "extra" in source.saved:  # an edited evaluation may read what state.keep() has kept
        state.load_extra(source.saved)
    had_ema = source.described and source.saved["resolved"]["ema"]
    if o.ema or had_ema:
        ema.follow_options(state, source)


def build(source: Origin | None, tokenizer: Tokenizer, make: MakeState = new_state) -> None:
    """Set g.state: make a new one, and load the source into it."""
    g.state = unless_patched(make)(g.options, g.device, g.workers, tokenizer)
    if arithmetic.is_portable():
        arithmetic.check_portable()  # a model's file may have turned on the flushing of subnormal numbers
    scripts.note_built_state()
    _restore(source)


def unless_patched(make: MakeState) -> MakeState:
    """A script may also plug in its model or optimizer by replacing new_state, or a function that it calls."""
    return new_state if _state_is_patched() else make


def _state_is_patched() -> bool:
    return (new_state, state_module.build_model, state_module.build_optimizer) != _UNPATCHED


def tune(build: Callable[[], None], train_step: Callable[[], Record]) -> dict[str, Any]:
    """Replace each `auto` in g.options by a value. Returns those values."""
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
    """Make the last checks that can refuse the run. Then fill in g.state.about, and print what will be trained."""
    state = g.state
    resumed = origin.saved_state(source)
    _check_model()
    fit_intervals(g.options, g.corpus.batches_per_epoch(g.options))  # only now is the batch size tuned
    g.origin = source
    scripts.note_args()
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


def progress() -> tuple[int, int]:
    """(done, total), in the unit that the learning-rate schedule counts."""
    state, o = g.state, g.options
    return schedules.progress(o, state.step, state.cursor, g.corpus.batches_per_epoch(o), state.tokens)


def report() -> None:
    reports.report_run(total=progress()[1])

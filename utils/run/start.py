"""The parts of setup() that load, check and report."""

from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from .. import arithmetic, build, g
from ..config import stretches
from ..config.code import is_code
from ..config.flags import TUNABLE, WARMUPS
from ..config.inheritance import Use, names_same_data, sources_of
from ..config.options import only_uses_model
from ..config.resolve import fit_intervals, fit_shuffle, fit_vocabulary
from ..errors import Refusal, log
from ..model import contract
from ..model.edits import is_edited
from ..model.vocabulary import Logits
from ..model.weights import load_state_dict_file, load_weights
from ..optim.schedules import warmup_length
from ..text.interface import Data
from ..text.tokenizers import Tokenizer
from . import checkpoint, compute, device, ema, environment, memory, onednn, reports
from .checkpoint import Saved
from .metrics import Record
from .options import options_to_record, progress, refuse_idle
from .origin import Origin

if TYPE_CHECKING:
    from train import State


def saved_tokenizer(origin: Origin) -> Tokenizer | None:
    saved = origin.saved.get("tokenizer")  # an adapter or a weights file may have none
    return build.tokenizer_from_state(saved) if saved else None


def load_data(o: Namespace, origin: Origin) -> Data:
    run = origin.described if origin.run or o.eval else None
    if not run and (earlier := _repeated_run(o)):
        with suppress(Refusal):
            data = build.load_data(o, saved_tokenizer(origin), run=earlier)
            if data.identity()["splits"] == earlier["data"]["splits"]:
                return data
    return build.load_data(o, saved_tokenizer(origin), _scores_whole_text(o, origin), run)


def _repeated_run(o: Namespace) -> Saved | None:
    """The run that --config repeats, if it is of an earlier format. Its files were chosen by an earlier rule."""
    config = Path(o.config or "")
    if config.name != "config.yaml" or o.data != g.args.adopted.get("data"):
        return None
    from ..stored.migrate import format_of

    newest = format_of(config.read_bytes()) < 3 and next(checkpoint.all_good(config.parent), None)
    return {key: newest[key] for key in ("options", "data")} if newest else None


def _scores_whole_text(o: Namespace, origin: Origin) -> bool:
    """--eval scores all of a text that has no splits, unless the model was trained on that text."""
    if not (o.eval and origin.described):
        return o.eval
    trained = origin.described["options"]
    is_part_of_its_mix = trained["mix"] and sources_of(vars(o)).issubset(sources_of(trained))
    return not (names_same_data(g.given, trained) or is_part_of_its_mix)


def fit_to_data(o: Namespace, data: Data) -> None:
    for line in data.describe() if g.origin.use is not Use.NEXT_STRETCH else ():
        log.info(line)
    if g.origin.run:
        from ..text.resuming import check_same_data

        check_same_data(g.origin.run["data"], data.identity())
    fit_vocabulary(o, data.tokenizer.size)


def set_up_device() -> None:
    """First refuse what can be refused before there is a model."""
    o = g.options
    if o.batch_size != "auto" and not only_uses_model(o):
        g.corpus.batches_per_epoch(o)  # refuses too little text
    memory.check_fits(o, g.device)
    reports.report_origin(g.origin)
    device.report(Namespace(**g.given), g.device)
    device.configure(o, g.device)


def take_weights(state: "State", origin: Origin) -> None:
    """For a new run, or for a command that only uses the model."""
    saved, is_only_used = origin.saved, only_uses_model(state.about.options)
    if "resolved" not in saved:
        load_state_dict_file(state.model, saved["model"], origin.path, complete=is_only_used)
    else:
        state.model.expect(saved)
        load_weights(state.model, saved.get("eval_weights") or saved["model"], complete=is_only_used)
    if is_only_used:  # an edited evaluation may read what state.keep() has kept
        state.load_kept(saved.get("extra", {}))
    ema.choose_weights(state, saved, origin.path)


def tune(build_state: Callable[[], None], train_step: Callable[[], Record]) -> dict[str, Any]:
    """Replace each `auto` in g.options by a value. Returns those values."""
    if not any(getattr(g.options, name) == "auto" for name in TUNABLE):
        return {}
    from . import tuning

    def build_checked() -> None:
        build_state()
        check_parts()

    return tuning.tune(build_checked, train_step)


def check_model(as_trained: bool) -> None:
    """A model that is only used need not be causal, nor one whose task hides its targets from the inputs."""
    o = g.options
    if o.portable:
        arithmetic.check_portable()  # a model's file may have turned on the flushing of subnormal numbers
    if o.check_model and g.origin.use is not Use.NEXT_STRETCH:
        must_be_causal = as_trained and getattr(g.corpus, "shows_targets", True)
        check = contract.check if must_be_causal else contract.check_lengths
        check(g.state.model, o, g.device)


def check_parts() -> None:
    """The model, and the optimizer. A run that goes on has passed the checks of a new one, or is older than they."""
    model, o = g.state.model, g.options
    repeats_older_run = g.args.adopted.get("init_by_name") is False  # by its config.yaml
    is_new = o.check_model and not (g.origin.run or repeats_older_run)
    if is_new:
        contract.check_types(model)
        checkpoint.snapshot({name: x for name, x in model.state_dict().items() if not torch.is_tensor(x)}, "model")
    check_model(as_trained=True)
    if o.check_model and not g.origin.run and is_code(o.optim):
        from . import optimizer_trial

        optimizer_trial.check(model.network, g.state.optimizer, o)


def _idle_in_this_run() -> dict[str, str]:
    """As checks.without_effect(), for what shows only once the data and the state are there."""
    state, o = g.state, g.options
    _, total = progress()
    idle: dict[str, str] = {}
    is_cut_short = total == o.max_steps  # as a trial of a long recipe is
    after_warmup = total - warmup_length(o, total)
    if after_warmup < 0 and not is_cut_short:
        idle |= dict.fromkeys(WARMUPS, f"the run would end within its warm-up, after {total:,} step(s)")
    if o.scheduler == "wsd" and 0 < after_warmup < int(o.decay_fraction * total):
        idle |= dict.fromkeys((*WARMUPS, "decay_fraction"), "the decay would begin before the warm-up ends")
    skipped_before = g.origin.run["options"]["skip_steps"] if g.origin.run else None
    if new_skips := set(o.skip_steps or ()).difference(skipped_before or ()):
        if min(new_skips) <= state.step:
            idle["skip_steps"] = f"step {min(new_skips)} is taken already, and only --branch_from goes back"
        elif max(new_skips) > total:
            idle["skip_steps"] = f"it names step {max(new_skips)}, and the run has {total}"
    if o.tokens_per_parameter and not compute.size().non_embedding_parameters:
        idle["tokens_per_parameter"] = "the model has no parameter outside its embeddings"
    if not g.corpus.can_score("valid"):
        need_scores = "valid_data", "early_stop", "reduce_lr_on_plateau", "increase_batch_on_plateau"
        idle |= dict.fromkeys(need_scores, "there is too little validation text to evaluate on")
    if hasattr(state.optimizer, "by_shape") and not state.optimizer.by_shape:
        idle["optim"] = "Muon finds no matrix in the model's layers, and would be --optim=adamw"
    if o.lr == 0 and any(group["lr"] for group in state.optimizer.param_groups):
        idle["lr"] = "a group has a rate of its own, which the schedule scales by its share of --lr"
    return idle


def _check_edit_of_loss() -> None:
    model = g.state.model
    edited = list(filter(is_edited, ("plain_loss", "logits_loss")))
    ours = "logits_loss" if type(model.vocabulary) is Logits else "plain_loss"
    used = "its own" if model.has_own_loss else ours
    if edited and used not in edited:
        raise Refusal(f"{edited[0]} is edited, to no effect: this model's loss is {used}. Edit that, or undo the edit.")


def check_and_report(tuned: dict[str, Any]) -> None:
    """Make the last checks that can refuse the run. Then fill in g.state.about, and print what will be trained."""
    o, about, step = g.options, g.state.about, g.state.step
    if onednn.is_on:  # again, since many a model's file sets torch's precision as it is imported
        onednn.use(True)
    check_parts()
    if is_code(o.scheduler):
        from ..optim.own import check_schedule

        check_schedule(o, total=progress()[1])
    fit_intervals(o, g.corpus.batches_per_epoch(o))  # only now is the batch size tuned
    if g.given["shuffle"] is None and not g.origin.run:
        fit_shuffle(o, g.corpus.batches_per_epoch(o))
    ahead = stretches.ahead(g.given, step)
    if not ahead:  # or these are not the options that were given
        refuse_idle(_idle_in_this_run(), g.args, g.origin)
    if not g.origin.run:
        _check_edit_of_loss()
    about.until = ahead[0]["until_step"] if ahead else None
    about.given, about.args, about.tuned = options_to_record(about.until), dict(vars(g.args)), tuned
    about.data = g.corpus.identity()
    about.flops_per_batch = compute.flops_per_batch(n_steps=progress()[1])
    if g.origin.use is Use.NEXT_STRETCH:  # the same launch goes on, with the same code
        about.environment |= environment.machine(g.device, g.workers.size)
    else:
        about.environment = environment.describe(g.device, g.workers.size)
        about.resumes = [*about.resumes, step] if g.origin.continues else []
    about.environment["versions"] = environment.libraries_named_in(o) | about.environment["versions"]
    g.workers.check_agree(step=step, data=about.data["splits"], seed=o.seed)
    if g.origin.run:
        from .proof import report_changes

        report_changes(g.origin.run)
    elif g.args.resume:
        log.info(f"{g.args.logdir} holds no steps to go on from, so the run starts")
    if g.origin.use is Use.NEXT_STRETCH:
        g.origin = Origin(g.origin.path, {"step": step}, continues=True, use=Use.NEXT_STRETCH)  # frees its copy
    else:
        reports.report_run()

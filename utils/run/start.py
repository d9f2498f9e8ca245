"""From g.args to g.options, g.corpus and g.state. Callers edit g.args at any time, so each start looks again."""

import logging
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from .. import g
from ..config import checks
from ..config.flags import SHAPE, names
from ..config.parse import defaults, recorded
from ..config.resolve import fit_vocabulary, resolve
from ..errors import Refusal
from ..model.build import load_weights
from ..model.original import from_original
from ..optim import schedules
from ..text.corpus import load_corpus
from ..text.tokenizers import Tokenizer, from_state
from . import checkpoint, device, environment, memory, origin, randomness, tuning
from .gradients import make_reducer
from .origin import Origin
from .state import new_state

log = logging.getLogger("samebits")
loaded: list[Any] = []  # the options that g.corpus was made from


def resolve_options() -> Origin | None:
    """Set g.options and g.device. Returns what the run starts from."""
    vars(g.args).update(defaults() | vars(g.args))
    source = origin.find(g.args)
    saved = source.described if source else None
    o = g.options = resolve(g.args, g.workers.size, saved, resuming=bool(source and source.continues))
    if source and saved:
        origin.check_fits(o, source, None if source.continues else SHAPE)
        if source.continues:
            o.threads = o.threads or saved["resolved"]["threads"]  # CPU bits change with it
    g.device = device.choose(o, g.workers.local_rank, g.workers.size)
    return source


def saved_tokenizer(source: Origin | None) -> Tokenizer | None:
    return from_state(source.saved["tokenizer"]) if source and source.described else None


def load_data(source: Origin | None, again: bool) -> None:
    """Set g.corpus: `again`, or if the options now call for another one."""
    o, tokenizer = g.options, saved_tokenizer(source)
    # --eval scores all of a text without splits, unless it is the text that the model was trained on.
    to_score = o.eval and not (source and source.described and origin.same_data(g.args, source.saved["options"]))
    wanted = [to_score, tokenizer and tokenizer.digest, o.base_model, o.datasets and o.tgt_len]
    wanted += [getattr(o, name) for name in names("Data", "Chats")]
    if again or wanted != loaded:
        g.corpus = load_corpus(o, tokenizer, to_score)
        loaded[:] = wanted
        for line in g.corpus.describe():
            log.info(line)
    fit_vocabulary(o, g.corpus.tokenizer.size)


def build(source: Origin | None, tokenizer: Tokenizer) -> None:
    """Set g.state: new, or from the source."""
    o = g.options
    state = g.state = new_state(o, g.device, g.workers, tokenizer)
    randomness.seed(g.device, o.seed)
    if source and source.continues:
        state.load_state_dict(source.saved)
    elif source and source.described:
        state.load_model(source.saved, complete=origin.only_uses_model(o))
    elif source and o.base_model:
        raise Refusal(f"--init_from={source.path} is no samebits checkpoint. Name its folder as --base_model instead.")
    elif source:
        weights = from_original(source.saved["model"], state.model.config)
        lacks_layers = not any(name.startswith(f"layers.{o.n_layer - 1}.") for name in weights)
        load_weights(state.model, weights, complete=lacks_layers or origin.only_uses_model(o))


def start_using(source: Origin | None, tokenizer: Tokenizer) -> None:
    """Set g.state for a command that uses the model and does not train it."""
    o = g.options
    o.lr = 0.0 if o.lr == "auto" else o.lr
    set_up_device(source)
    build(source, tokenizer)
    g.state.about = {"options": recorded(g.args), "environment": environment.describe(g.device, g.workers.size)}
    g.state.model.eval()


def set_up_device(source: Origin | None) -> None:
    for problem in source.damaged.values() if source else ():
        log.warning(f"{problem}; passing over it")
    if source:
        log.info(f"{'resuming' if source.continues else 'weights'} from {source.path}")
    if g.options.trust_remote_code:
        log.warning(f"--trust_remote_code: code from {g.options.base_model} runs with all your rights")
    device.adapt(g.options, g.device)
    device.configure(g.options, g.device)


def start_training(train_step: Callable[[], dict[str, Any]]) -> Origin | None:
    """Set g.state and g.reducer, after every check that can refuse the run. Nothing is written yet."""
    source = resolve_options()
    resumed = source.saved if source and source.continues else None
    load_data(source, again=False)
    o = g.options
    if resumed:
        check_same_data(resumed["data"], g.corpus.identity())
    memory.check_fits(o, g.device)
    set_up_device(source)
    if source and resumed and o.resume and (o.init_from or o.load_state_fn) and source.path.name == "state.pt":
        log.info(f"--{'init_from' if o.init_from else 'load_state_fn'} is passed over once --logdir has a checkpoint")

    tuned = tuning.tune(lambda: build(source, g.corpus.tokenizer), train_step)
    g.corpus.batches_per_epoch(o)
    build(source, g.corpus.tokenizer)
    state = g.state
    g.reducer = make_reducer(state)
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
    report()
    return source


def given_options(resumed: bool) -> dict[str, Any]:
    """g.args, with each `auto` as it was tuned."""
    o, given = g.options, recorded(g.args)
    for name in ("lr", "batch_size", "micro_batch_size", "eval_batch_size"):
        if given[name] == "auto":
            given[name] = getattr(o, name)
    if g.args.batch_size == "auto" or resumed and given["gradient_accumulation_steps"]:
        given |= {"batch_size": o.batch_size, "micro_batch_size": o.micro_batch_size}
    return given


def check_same_data(old: dict[str, Any], new: dict[str, Any]) -> None:
    splits = [name for name in {**old["splits"], **new["splits"]} if old["splits"].get(name) != new["splits"].get(name)]
    if splits:
        files = [
            f"{name} was {'added' if was is None else 'removed' if now is None else 'edited'}"
            for name, (was, now) in environment.differences(old["files"], new["files"]).items()
        ]
        more = f" and {len(files) - 5} more" * (len(files) > 5)
        cause = "; ".join(files[:5]) + more or "the files are read differently"
        raise Refusal(
            f"the data has changed since the checkpoint, in {', '.join(splits)} ({cause}). "
            "Restore it, or start a new run on it with --init_from."
        )


def check_workers_agree() -> None:
    mine = {"step": g.state.step, "data": checkpoint.digest(g.corpus.identity()["splits"]), "seed": g.options.seed}
    for rank, theirs in enumerate(all_of := g.workers.gather(mine, everywhere=True)):
        if differing := environment.differences(all_of[0], theirs):
            raise Refusal(
                f"workers 0 and {rank} start with different {' and '.join(differing)}. "
                "Give all machines the same command, the same data, and a --logdir that they share."
            )


def report_changes(saved: dict[str, Any]) -> None:
    for name, (old, new) in environment.differences(saved["resolved"], recorded(g.options)).items():
        if name.partition(".")[0] in saved["resolved"] and name not in (*SHAPE, "bpe"):
            log.info(f"changed: {name} {old} → {new}")
    was = saved["environment"] | {"micro_batch_size": saved["resolved"]["micro_batch_size"]}
    now = g.state.about["environment"] | {"micro_batch_size": g.options.micro_batch_size}
    changes = environment.differences(was, now)
    if g.options.exact_reduce and "workers" in changes:
        log.info("changed: workers {} → {}, which --exact_reduce makes harmless".format(*changes.pop("workers")))
    if changes:
        named = [f"{k[5:]} was edited" if k.startswith("code.") else f"{k} {a} → {b}" for k, (a, b) in changes.items()]
        log.warning(f"the bits may differ from an unbroken run's: {'; '.join(named)}")


def progress() -> tuple[int, int]:
    return schedules.progress(g.options, g.state.step, g.state.cursor, g.corpus.batches_per_epoch(g.options))


def report() -> None:
    o: Namespace = g.options
    about, total = g.state.about, progress()[1]
    derived = {k: v for k, v in recorded(o).items() if v != about["options"][k] and v not in ([], False)}
    log.info("derived: " + ", ".join(f"{name}={value}" for name, value in derived.items()))
    log.info(g.corpus.describe_epoch(o))
    sizes = [(p.numel(), p.requires_grad) for p in g.state.model.parameters()]
    trained = sum(n for n, learns in sizes if learns)
    log.info(
        f"{trained:,} parameters to train, for {total:,} steps, on {g.workers.size} x {g.device.type} "
        f"({about['environment']['hardware']}); memory in use: {memory.peak(g.device) / 1e9:.2f} "
        f"of {memory.capacity(g.device) / 1e9:.1f} GB"
    )
    for caution in checks.cautions(o, total, schedules.warmup_length(o, total), g.workers.size):
        log.warning(caution)
    if not g.corpus.can_score("valid") and o.val_set_size != 0:
        log.warning("there is too little validation text, so nothing is evaluated; --valid_data names some")

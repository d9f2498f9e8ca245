"""Train a language model. However the run is interrupted, it ends with the bits of the run that never stopped.

    python train.py --data=my_text.txt --logdir=out/mine
    python train.py --logdir=out/mine --resume

setup() makes the data, the model and the optimizer. main_loop(), train_step() and forward_backward() are the
algorithm, and utils/interfaces.py says what they need of data and models. docs/changing.md maps the rest.

    the loss        plain_loss in utils/model/loss.py, or logits_loss there for a --model
    the data order  Corpus.train_batch in utils/text/batches.py. --mix and chats each have their own train_batch
    the optimizer   build_optimizer in utils/optim/optimizers.py; its learning rate is in schedules.py
    the model       utils/model/xl.py, or a file of your own with --model=FILE.py:NAME
"""

import gc
import math
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING or not __package__:  # run from a checkout
    from utils import arithmetic, errors, g
    from utils.build import build_model, load_data
    from utils.config import options, resolve
    from utils.config.given import read_given
    from utils.lazy import ema, relora
    from utils.model.interface import Mems
    from utils.optim import groups, guard, precision, schedules
    from utils.optim.optimizers import build_optimizer
    from utils.randomness import keyed
    from utils.run import advice, commands, console, evaluation, folder, launch, origin, signals, start, workers
    from utils.run.gradients import make_reducer
    from utils.run.metrics import Record
    from utils.run.state import State, save_state
    from utils.run.state import load_state as read_state
    from utils.run.tally import Tally
    from utils.text.batches import Batch
    from utils.text.interface import Data
    from utils.text.tokenizers import Tokenizer
else:  # installed, as samebits.train
    from .utils import arithmetic, errors, g
    from .utils.build import build_model, load_data
    from .utils.config import options, resolve
    from .utils.config.given import read_given
    from .utils.lazy import ema, relora
    from .utils.model.interface import Mems
    from .utils.optim import groups, guard, precision, schedules
    from .utils.optim.optimizers import build_optimizer
    from .utils.randomness import keyed
    from .utils.run import advice, commands, console, evaluation, folder, launch, origin, signals, start, workers
    from .utils.run.gradients import make_reducer
    from .utils.run.metrics import Record
    from .utils.run.state import State, save_state
    from .utils.run.state import load_state as read_state
    from .utils.run.tally import Tally
    from .utils.text.batches import Batch
    from .utils.text.interface import Data
    from .utils.text.tokenizers import Tokenizer

__all__ = ["data_setup", "load_state", "logging_setup", "main", "main_loop", "parse_args", "save_state", "setup"]


def make_data(o: Namespace, tokenizer: Tokenizer | None, to_score: bool, run: dict | None) -> Data:
    """Files -> tokens -> batches. `tokenizer` is a checkpoint's. `to_score` makes it all validation text."""
    return load_data(o, tokenizer, to_score, run)


def make_state(o: Namespace, device: torch.device, workers: workers.Workers, tokenizer: Tokenizer) -> State:
    """Model and optimizer before step 1. --eval, --generate and --export get their model here too."""
    with keyed(device, o.seed, "initialisation"):
        model = build_model(o, device, tokenizer)
    optimizer = build_optimizer(model, o)
    return State(model, optimizer, precision.LossScale.initial(o), o, device, workers, tokenizer)


def setup() -> None:
    """Leave a whole run in g, new or loaded, so that train_step() can be called. The run has no folder yet."""
    g.origin = start.resolve_options()  # sets g.options and g.device, and finds the checkpoint to start from, if any
    start.load_data(g.origin, again=False, make=make_data)  # sets g.corpus, or keeps that of data_setup()
    start.check_and_set_up_device(g.origin)  # threads, deterministic kernels, and the arithmetic of --portable

    def build() -> None:  # sets g.state, and loads the checkpoint into it
        start.build(g.origin, g.corpus.tokenizer, make=make_state)

    tuned = start.tune(build, train_step)  # each `auto` option, on a state that is then thrown away
    build()
    g.reducer = make_reducer(g.state)  # sums the gradients over micro-batches and workers
    start.check_and_report(g.origin, tuned)


def forward_backward(batches: list[Batch]) -> tuple[float, float, dict[int, Mems]]:
    """Leave in .grad the gradient of the mean loss over all workers' targets, and of any extra losses.

    Returns that loss, the gradient's norm, and this worker's next mems. g.state does not change.
    """
    state, o = g.state, g.options
    n_targets = sum(batch.n_targets for batch in batches)
    n_micro = math.ceil(o.batch_size / o.micro_batch_size)
    my_rows = g.workers.share(o.batch_size, o.micro_batch_size)  # this worker's micro-batches -> their rows
    mems = dict(state.mems)  # micro-batch -> what the model remembers of its rows
    tally = Tally(len(batches) * n_micro, g.device)

    g.reducer.start()
    for segment, batch in enumerate(batches):
        for i, rows in my_rows.items():
            micro = batch.rows(rows)
            index = segment * n_micro + i
            is_last = segment == len(batches) - 1 and i == max(my_rows)
            # Dropout's masks depend on the step and the micro-batch, not on the worker or on earlier draws.
            with keyed(g.device, o.seed, state.step, index), g.reducer.micro_batch(is_last):
                with precision.autocast(o, g.device):
                    loss, mems[i], extra = g.reducer.losses(micro, None if batch.first else mems.get(i))
                extra = {name: mean * micro.n_targets for name, mean in extra.items()}  # summed, as the loss is
                objective = loss + sum(extra.values()) if extra else loss
                (objective * (state.loss_scale.value / n_targets)).backward()
            tally.add(index, loss, extra)
    grad_norm = g.reducer.finish()

    mean, extra_means, norm = tally.collect(g.workers, n_targets, grad_norm)
    g.reducer.extra_losses = extra_means  # for the step's record; not returned, to keep the signature
    if not math.isfinite(mean):  # so that the guard skips the step
        norm = math.nan
    return mean, norm, mems


def train_step() -> Record:
    """Batch, forward, backward, guard, update. Returns the step's line for metrics.jsonl."""
    state, o = g.state, g.options
    step = state.step + 1
    start.check_still_set_up()
    # One batch, until --increase_batch_on_plateau makes a step read several consecutive segments of each row.
    batches = [g.corpus.train_batch(o, state.cursor + i) for i in range(state.plateau.segments)]
    loss, norm, mems = forward_backward(batches)

    overflow = math.isfinite(loss) and not math.isfinite(norm) and state.loss_scale.can_fall(o)
    told_to_skip = step in (o.skip_steps or ())
    spike = not (overflow or told_to_skip) and state.guard.is_spike(o, norm)
    if spike and o.spike_action == "stop":
        raise guard.SpikeError(f"step {step} is a spike, and was not taken: {state.guard.explain(o, norm)}")

    lr = schedules.learning_rate(o, *start.progress())
    lr = state.plateau.scale(o, lr) * schedules.relora_factor(o, state.step)
    groups.set_rate(state.optimizer, lr, o)
    if told_to_skip:
        g.logger.info(f"step {step} skipped, as --skip_steps says")
    elif overflow:
        g.logger.info(f"step {step} skipped: float16 overflowed at loss scale {state.loss_scale.value:g}")
    elif spike:
        g.logger.warning(f"step {step} skipped: {state.guard.explain(o, norm)}{advice.how_to_inspect(step)}")
    else:
        if 0 < o.clip < norm:
            g.reducer.multiply(o.clip / norm)
        state.optimizer.step()
        if o.ema:
            ema.update(state)

    # Whether or not the weights moved, the run moves on.
    state.loss_scale.update(o, overflow)
    if told_to_skip:
        state.guard.streak.clear()  # or the spikes before it would stop the run
    elif not overflow:
        state.guard.record(o, norm)
    state.mems = mems if math.isfinite(loss) else {}
    state.step += 1
    state.cursor += len(batches)
    state.tokens += sum(batch.n_targets for batch in batches)
    skipped = told_to_skip or overflow or spike
    record = {"step": state.step, "tokens": state.tokens, "loss": loss, "lr": lr, "grad_norm": norm, "skipped": skipped}
    return record | g.reducer.extra_losses


def reason_to_end(events: launch.Events) -> str:
    """The run's status in summary.json, or "" if it goes on."""
    state, o = g.state, g.options
    done, total = start.progress()
    at_stop = o.stop_at_step is not None and state.step >= o.stop_at_step
    if events.signal:
        return "interrupted"
    if done >= total:
        return "finished"
    if state.plateau.stops(o):
        return "early_stopped"
    return "paused" if at_stop or events.time_is_up else ""


def should_save(events: launch.Events) -> bool:
    state, o = g.state, g.options
    on_schedule = o.save_interval > 0 and state.step > 0 and state.step % o.save_interval == 0
    is_best = state.plateau.best_step == state.step
    has_new_auto_values = state.step == 0 and bool(state.about["tuned"])  # a resume must not search for them again
    return on_schedule or is_best or has_new_auto_values or events.time_to_save or events.has_attachments


def main_loop(new: bool = True) -> list[float]:
    """Train until there is a reason to end. Returns the losses of this call's steps.

    With new=False, it trains the run that setup() has left in g, with whatever a script has done to it since.
    """
    if new:
        setup()
    else:
        start.check_still_set_up()
        start.warn_of_late_args()
    state, o = g.state, g.options
    losses = []
    with launch.running(g.origin, by_script=not new) as run:  # saves at the end, also if the guard stops the run
        while True:
            if evaluation.is_due():
                run.scores["valid"] = evaluation.run_scheduled()
            events = run.agree_on_events()  # an all-reduce, because only one worker may get a signal
            run.status = reason_to_end(events)
            if run.status:
                break
            run.watch_loss()  # stops the run if it stays above --loss_watchdog_threshold
            if should_save(events):
                run.save()

            began = time.perf_counter()
            record = train_step()
            losses.append(record["loss"])
            run.log(record, time.perf_counter() - began)
            if o.relora_steps and relora.is_due():
                relora.restart(run.saver)
            if record["skipped"] and len(state.guard.streak) >= o.spike_limit:
                raise guard.SpikeError(f"{len(state.guard.streak)} spikes in a row, up to step {state.step}")
    # When a run is repeated from its config.yaml, the loop ends wherever a resume had changed the options.
    if new and run.options_change:  # so set it up with the next options, and go on
        with run.as_resumed():
            losses += main_loop()
    return losses


def train() -> None:
    """What the command line does around the loop: the last evaluation, summary.json and the fingerprint."""
    g.launch = None  # becomes main_loop's `run`
    with folder.claimed(must_be_unused=True):
        data_setup()
        try:
            main_loop()
            if g.launch and g.launch.status != "paused":
                evaluation.run_final(g.launch.scores)
        finally:
            if g.launch:
                g.launch.conclude()
    if g.launch:
        g.launch.fail_if_diverged()


def parse_args(argv: list[str] | None = None) -> Namespace:
    """defaults < a checkpoint's options < --config < flags. What is left as None is derived when it is used."""
    problems: list[str] = []
    given = read_given(sys.argv[1:] if argv is None else argv, problems)
    args = Namespace(**options.merge(options.defaults(), given))
    if problems:  # report with them whatever else is wrong
        _, n_workers = workers.launched(args.local)
        resolve.resolve(args, n_workers, problems=problems)
    return Namespace(**options.merge(options.defaults(), origin.inherited_options(args, given), given))


def logging_setup() -> None:
    """Meet the other workers, and set g.logger. The run's folder is made once nothing can refuse the run."""
    start.join_workers()


def data_setup() -> None:
    """Check the options, and set g.corpus. setup() does so too, unless it is done already."""
    start.load_data(start.resolve_options(), again=True, make=make_data)


def load_state(path: str | Path, model: str | None = None) -> State:
    """The state in a file. Assign it to g.state, and main_loop() goes on from it."""
    model = model or getattr(vars(g).get("args"), "model", None)  # a model's file is run only if the caller names it
    return read_state(path, model, start.unless_patched(make_state))  # a script may have replaced new_state instead


def main(argv: list[str] | None = None) -> int:
    """The command line. Returns the exit code: 0 done or paused, 1 failed, 2 refused, 128 + N after signal N."""
    rank, _ = workers.launched(local=False)
    log = console.setup(speaks=rank == 0)
    vars(g).pop("state", None)  # only the options say what a command starts from
    try:
        with signals.handled(signals.leave), arithmetic.restored():  # --portable ends with this call
            g.args = parse_args(argv)
            logging_setup()
            makers, loop = start.Makers(make_data, make_state), commands.Loop(setup, main_loop, train)
            command = commands.chosen(g.args, makers, loop) or train
            code = command() or 0
    except errors.Refusal as error:
        log.error(error)
        code = 2
    except (errors.Failure, guard.SpikeError) as error:
        log.error(error)
        code = 1
    except signals.Interrupted as signal:
        log.info(f"left on {signal}")
        code = 128 + signal.number
    workers.leave(code)
    gc.freeze()  # or the exit spends half a second collecting torch's modules
    return code


if __name__ == "__main__":
    sys.exit(main())

"""Train a language model. However the run is interrupted, it ends with the bits of the run that never stopped.

    python train.py --data=my_text.txt --logdir=out/mine
    python train.py --logdir=out/mine --resume

The algorithm is here: main_loop, train_step, forward_backward. docs/changing.md maps the rest.
"""

import gc
import math
import sys
import time
from argparse import Namespace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING or not __package__:  # run from a checkout
    from utils import errors, g
    from utils.config import parse, resolve
    from utils.optim import guard, precision, schedules
    from utils.run import commands, console, evaluation, folder, launch, origin, relora, signals, start, workers
    from utils.run.metrics import Record
    from utils.run.randomness import keyed
    from utils.run.state import load_state, save_state
    from utils.text.batches import Batch
else:  # installed, as samebits.train
    from .utils import errors, g
    from .utils.config import parse, resolve
    from .utils.optim import guard, precision, schedules
    from .utils.run import commands, console, evaluation, folder, launch, origin, relora, signals, start, workers
    from .utils.run.metrics import Record
    from .utils.run.randomness import keyed
    from .utils.run.state import load_state, save_state
    from .utils.text.batches import Batch

__all__ = ["data_setup", "load_state", "logging_setup", "main", "main_loop", "parse_args", "save_state"]


def parse_args(argv: list[str] | None = None) -> Namespace:
    """defaults < a checkpoint's options < --config < flags. What is left as None is derived when it is used."""
    problems: list[str] = []
    given = parse.read_given(sys.argv[1:] if argv is None else argv, problems)
    args = Namespace(**parse.merge(parse.defaults(), given))
    if problems:  # report with them whatever else is wrong
        resolve.resolve(args, workers.launched(args.local)[1], problems=problems)
    return Namespace(**parse.merge(parse.defaults(), origin.inherited_options(args, given), given))


def logging_setup() -> None:
    """Meet the other workers, and set g.logger. The run's folder is made once nothing can refuse the run."""
    g.workers = workers.join(g.args.local)
    g.logger = console.setup(speaks=g.workers.is_main, to_stderr=g.args.generate is not None)
    g.logdir = None


def data_setup() -> None:
    """Check the options, and set g.corpus, tokenizing it if the cache does not have it."""
    start.load_data(start.resolve_options(), again=True)


def forward_backward(batches: list[Batch]) -> tuple[float, float, dict[int, Tensor | None]]:
    """Leave in .grad the gradient of the mean loss over all workers' targets.

    Returns that loss, the gradient's norm, and this worker's next mems. g.state does not change.
    """
    state, o = g.state, g.options
    n_targets = sum(batch.n_targets for batch in batches)
    n_micro = math.ceil(o.batch_size / o.micro_batch_size)
    mine = g.workers.share(o.batch_size, o.micro_batch_size)  # micro-batch -> its rows
    losses = torch.zeros(len(batches) * n_micro, device=g.device)  # a place for every worker's micro-batches
    mems = dict(state.mems)  # micro-batch -> [n_layer, rows, mem_len, d_model]

    g.reducer.start()
    for segment, batch in enumerate(batches):
        for i, rows in mine.items():
            micro, index = batch.rows(rows), segment * n_micro + i
            last = segment == len(batches) - 1 and i == max(mine)
            with keyed(g.device, o.seed, state.step, index), g.reducer.micro_batch(last):
                with precision.autocast(o, g.device):
                    mem = None if batch.first else mems.get(i)
                    loss, mems[i] = g.reducer.model(micro.inputs, micro.targets, mem, *micro.layout)
                (loss * (state.loss_scale.value / n_targets)).backward()
            losses[index] = loss.detach()
    grad_norm = g.reducer.finish()

    *summed, norm = torch.cat([losses, grad_norm[None]]).tolist()  # the step's one wait for the GPU
    *summed, norm = g.workers.sum([*summed, norm if g.workers.is_main else 0.0])
    mean = float(torch.tensor(sum(summed) / n_targets, dtype=torch.float32))
    return mean, norm if math.isfinite(mean) else math.nan, mems


def train_step() -> Record:
    """Batch, forward, backward, guard, update. Returns the step's line for metrics.jsonl."""
    state, o = g.state, g.options
    batches = [g.corpus.train_batch(o, state.cursor + i) for i in range(state.plateau.segments)]
    loss, norm, mems = forward_backward(batches)

    overflow = math.isfinite(loss) and not math.isfinite(norm) and state.loss_scale.can_fall(o)
    spike = not overflow and state.guard.is_spike(o, norm)
    if spike and o.spike_action == "stop":
        raise guard.SpikeError(f"step {state.step + 1} is a spike, and was not taken: {state.guard.explain(o, norm)}")

    lr = state.plateau.scale(o, schedules.learning_rate(o, *start.progress())) * schedules.relora_factor(o, state.step)
    for group in state.optimizer.param_groups:
        group["lr"] = lr
    if overflow:
        g.logger.info(f"step {state.step + 1} skipped: float16 overflowed at loss scale {state.loss_scale.value:g}")
    elif spike:
        g.logger.warning(f"step {state.step + 1} skipped: {state.guard.explain(o, norm)}")
    else:
        if 0 < o.clip < norm:
            g.reducer.multiply(o.clip / norm)
        state.optimizer.step()

    # Whether or not the weights moved, the run moves on.
    state.loss_scale.update(o, overflow)
    if not overflow:
        state.guard.record(o, norm)
    state.mems = mems if math.isfinite(loss) else {}
    state.step += 1
    state.cursor += len(batches)
    state.tokens += sum(batch.n_targets for batch in batches)
    skipped = overflow or spike
    return {"step": state.step, "tokens": state.tokens, "loss": loss, "lr": lr, "grad_norm": norm, "skipped": skipped}


def main_loop() -> list[float]:
    """Train until the budget ends or the run is told to pause. Returns the losses of this call's steps."""
    source = start.start_training(train_step)  # sets g.state: new, unless g.args say to load one
    state, o = g.state, g.options
    losses = []
    with launch.running(source) as run:
        while True:
            if evaluation.is_due():
                evaluation.run_scheduled()
            if run.is_over():
                break
            if run.save_is_due:
                run.save()

            began = time.perf_counter()
            record = train_step()
            losses.append(record["loss"])
            run.log(record, time.perf_counter() - began)
            if relora.is_due():
                relora.restart(run.saver)
            if record["skipped"] and len(state.guard.streak) >= o.spike_limit:
                raise guard.SpikeError(f"{len(state.guard.streak)} spikes in a row, up to step {state.step}")
    return losses


def train() -> None:
    with folder.claimed(must_be_unused=True):
        data_setup()
        try:
            main_loop()
            if g.summary["status"] != "paused":
                commands.final_evaluation()
        finally:
            commands.conclude()


def main(argv: list[str] | None = None) -> int:
    """The command line. Returns the exit code: 0 done or paused, 1 failed, 2 refused, 128 + N after signal N."""
    log = console.setup(speaks=workers.launched(local=False)[0] == 0)
    try:
        with signals.handled(signals.leave):
            g.args = parse_args(argv)
            logging_setup()
            command = commands.chosen(g.args) or train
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
    workers.leave()
    gc.freeze()  # or the exit spends half a second collecting torch's modules
    return code


if __name__ == "__main__":
    sys.exit(main())

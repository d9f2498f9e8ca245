"""Train a language model. However the run is interrupted, it ends with the bits of the run that never stopped.

    python train.py --data=my_text.txt --logdir=out/mine
    python train.py --logdir=out/mine --resume

From top to bottom: the state and its checkpoint, the set-up, one step, the loop. docs/changing.md maps the rest.
A model, a loss, an optimizer, a schedule or a task can be a file of your own: see docs/own.md.
`g` (globals.py) holds the live run: g.options, g.corpus, g.state.

A checkpoint is State.state_dict(). main_loop() saves it between steps, as LOGDIR/checkpoint-STEP/state.pt.
On --resume, options_setup() reads the newest one into g.origin, and make_state() loads it.

A resume is exact because a step depends on nothing but that state, the options and the data: the batch follows from
the cursor, the learning rate from the progress, and dropout from the seed and the step, and all kernels are
deterministic. It also checks that: its first steps must equal those that the last launch computed, or it stops.
"""

import math
import sys
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch  # noqa: F401 (for your edits)

if TYPE_CHECKING or not __package__:  # run from a checkout
    from utils import build, commands, g, optim, run, text
    from utils import model as models
else:  # installed, as samebits.train
    from .utils import build, commands, g, optim, run, text
    from .utils import model as models

parse_args = run.parse_args


@dataclass(eq=False, repr=False)
class State(run.Keeper):
    """All that affects a later step. state.keep(name, initial) adds a part of your own."""

    model: models.LanguageModel
    optimizer: optim.AnyOptimizer
    loss_scale: optim.LossScale
    about: run.About  # options, device, workers, tokenizer, and the hashes of data and code
    step: int = 0
    tokens: int = 0  # targets so far
    cursor: int = 0  # batches so far. A batch is a function of its number, so this is the whole data iterator.
    evaluated: int = 0  # the step of the last scheduled evaluation
    mems: dict[int, models.Mems] = field(default_factory=dict)  # micro-batch -> the model's memory of its rows
    guard: optim.Guard = field(default_factory=optim.Guard)  # recent gradient norms, by which it knows a spike
    plateau: optim.Plateau = field(default_factory=optim.Plateau)  # the best validation loss, and the remedies taken
    health: run.Health = field(default_factory=run.Health)  # recent losses, by which it knows a divergence

    def state_dict(self) -> dict[str, Any]:
        """The checkpoint, and not a copy. All workers call this, and the first one gets everyone's parts."""
        return {
            "model": self.model.state_dict(),
            "base": self.model.base_digest,  # stands for the frozen weights of a pretrained model
            "eval_weights": run.eval_weights(self),  # None, unless the optimizer is schedule-free
            "optimizer": self.optimizer.state_dict(),
            "random": run.gather_generators(self.about),  # Python's, NumPy's and torch's
            "mems": run.gather_mems(self.mems, self.about),
            "extra": self.kept(),
            **{name: getattr(self, name) for name in ("step", "tokens", "cursor", "evaluated")},
            **{name: asdict(getattr(self, name)) for name in ("loss_scale", "guard", "plateau", "health")},
            **self.about.state_dict(),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.model.expect(saved)
        models.load_weights(self.model, saved["model"], complete=True)
        optim.load_optimizer(self.optimizer, run.snapshot(saved["optimizer"]))
        run.set_generators(saved["random"], self.about)
        if saved["mems"] is not None:
            self.mems = run.scatter_mems(self.model.fit_memory(saved["mems"]), self.about)
        self.load_kept(saved["extra"])
        for name in ("step", "tokens", "cursor", "evaluated"):
            setattr(self, name, saved[name])
        for name in ("loss_scale", "guard", "plateau", "health"):
            vars(getattr(self, name)).update(run.snapshot(saved[name]))
        self.about.load_state_dict(saved)
        run.forget_what_options_outdate(self, saved["resolved"])  # such as the loss scale, if --fp16 is new


def save_state(state: State, path: str | Path) -> None:
    """For scripts: write the state to one file, atomically. Under torchrun, every worker calls this."""
    run.write_state(state.state_dict(), Path(path), state.about)


def load_state(path: str | Path, model: Any = None, optim: Any = None) -> State:
    """Assign the result to g.state, and main_loop() goes on from it. Name a model or optimizer of your own again."""
    about, origin = run.read_state(Path(path), model=model, optim=optim)
    with run.own_generators(about):
        return make_state(about, origin)


def make_data(o: Namespace, origin: run.Origin) -> text.Data:
    """Files -> tokens -> batches. A checkpoint brings its own tokenizer and list of files."""
    return run.load_data(o, origin)


def make_state(about: run.About, origin: run.Origin) -> State:
    """New, or as the origin has it. --eval, --generate and --export get their model here too."""
    o, device = about.options, about.device
    with run.keyed(device, o.seed, "initialisation"):
        model = build.build_model(o, device, about.tokenizer)  # utils/model/xl.py, unless --model names another
    optimizer = optim.build_optimizer(model, o)  # LAMB, unless --optim names another
    optim.note_settings(optimizer, o)
    state = State(model, optimizer, optim.LossScale.initial(o), about)  # the loss scale is 1, unless --fp16
    run.seed(device, o.seed)
    if origin.continues:  # --resume, --load_state_fn, --branch_from
        state.load_state_dict(origin.saved)
    elif origin.saved:  # --init_from
        run.take_weights(state, origin)
    return state


def logging_setup() -> None:
    g.workers = run.join_workers(g.args.local)
    g.logger = run.make_logger(speaks=g.workers.is_main, to_stderr=g.args.generate is not None)
    g.logdir = None  # until nothing can refuse the run


def options_setup(origin: run.Origin | None = None) -> None:
    if not hasattr(g, "workers"):
        logging_setup()
    g.origin = origin or run.find_origin(g.args)  # the checkpoint or the weights to start from, if any
    g.options, g.given = run.resolve_options(g.args, g.origin)  # defaults < a checkpoint's < --config < flags
    g.device = run.choose_device(g.options, g.origin)


def data_setup(origin: run.Origin | None = None) -> None:
    options_setup(origin)
    g.corpus = make_data(g.options, g.origin)
    run.fit_to_data(g.options, g.corpus)  # the vocabulary's size


def setup(origin: run.Origin | None = None) -> None:
    """Leave a whole run in g, so that train_step() can be called. The run has no folder yet."""

    def build_state() -> None:
        g.state = make_state(run.About(g.options, g.device, g.workers, g.corpus.tokenizer), g.origin)

    data_setup(origin)
    run.set_up_device()  # threads, deterministic kernels, and the arithmetic of --portable
    tuned = run.tune(build_state, train_step)  # each `auto` option, on a state that is then thrown away
    build_state()
    g.reducer = run.make_reducer(g.state)  # sums the gradients over micro-batches and workers
    run.check_and_report(tuned)


def forward_backward(batches: list[text.Batch]) -> tuple[float, float, dict[int, models.Mems]]:
    """Leave in .grad the gradient of the mean loss over all workers' targets, and of any extra losses.

    Returns that loss, the gradient's norm, and this worker's next mems. g.state does not change.
    """
    state, o = g.state, g.options
    n_targets = max(1, sum(batch.n_targets for batch in batches))  # all but those of -100
    mems = dict(state.mems)
    for micro in g.reducer.start(batches):  # this worker's micro-batches
        # Dropout's masks depend on the step and the micro-batch, not on the worker or on earlier draws.
        with run.keyed(g.device, o.seed, state.step, micro.number), g.reducer.summing(micro):
            with models.autocast(o, g.device):
                past = None if micro.batch.first else mems.get(micro.place)
                loss, mems[micro.place], extra = g.reducer.losses(micro, past)  # each summed over the targets
            objective = sum(extra.values(), loss)
            (objective * (state.loss_scale.value / n_targets)).backward()
        g.reducer.tally(micro, loss, extra)
    mean, norm = g.reducer.finish(n_targets)  # which also divides the loss scale out
    return mean, norm, mems


def train_step() -> run.Record:
    """Batch, forward, backward, guard, update. Returns the step's line for metrics.jsonl."""
    state, o = g.state, g.options
    run.check_still_set_up()
    # One batch, until --increase_batch_on_plateau makes a step read several consecutive segments of each row.
    batches = [g.corpus.train_batch(o, state.cursor + i) for i in range(state.plateau.segments)]
    loss, norm, mems = forward_backward(batches)

    overflow = math.isfinite(loss) and not math.isfinite(norm) and state.loss_scale.can_fall(o)
    n_targets = sum(batch.n_targets for batch in batches)
    skipped = run.judge_step(norm, overflow, n_targets)  # a spike, an overflow, no target, or --skip_steps
    lr = optim.learning_rate(o, *run.progress())
    lr = state.plateau.scale(o, lr) * optim.relora_factor(o, state.step)
    optim.set_rate(state.optimizer, lr, o)
    if not skipped:
        if 0 < o.clip < norm:
            g.reducer.multiply(o.clip / norm)
        state.optimizer.step()
        if o.ema:
            run.update_average(state)

    # Whether or not the weights moved, the run moves on.
    state.loss_scale.update(o, overflow)
    state.mems = mems if math.isfinite(loss) else {}
    state.step += 1
    state.cursor += len(batches)
    state.tokens += n_targets
    loss = loss if n_targets else math.nan
    record = {"step": state.step, "tokens": state.tokens, "loss": loss, "lr": lr, "grad_norm": norm, "skipped": skipped}
    return record | {"grad_checksum": g.reducer.checksum} | g.reducer.extra_losses


def reason_to_end(events: run.Events) -> str:
    """The run's status in summary.json, or "" if it goes on."""
    state, o = g.state, g.options
    done, total = run.progress()
    is_at_stop = o.stop_at_step is not None and state.step >= o.stop_at_step
    if events.signal:
        return "interrupted"
    if run.options_change():  # a script must call setup() again itself
        return "paused"
    if done >= total:
        return "finished"
    if state.plateau.stops(o):
        return "early_stopped"
    return "paused" if is_at_stop or events.time_is_up else ""


def main_loop(new: bool = True, folder: run.Folder | None = None) -> list[float]:
    """Train until there is a reason to end. Returns the losses of this call's steps.

    With new=False, it trains the run that setup() has left in g, with whatever has been done to it since.
    --replay passes a folder that compares each result with the run's, and writes nothing.
    """
    folder = folder or run.Folder(by_script=not new)
    losses = []
    with ExitStack() as stack:
        if new:
            stack.enter_context(run.caller_left_alone())
            setup()
        stack.enter_context(folder.opened())  # which also saves if the spike guard stops the run
        while True:
            state, o = g.state, g.options
            if folder.evaluation_is_due():
                run.evaluate_on_schedule(folder)
            if run.options_change() and not folder.by_script:  # --earlier_options: a repeat of a run that changed here
                del state  # to free its memory
                setup(folder.next_origin())
                continue
            events = folder.poll()  # signals and clocks, as all workers agree on them
            folder.status = reason_to_end(events)
            if folder.status:
                folder.finish(state.state_dict())  # the last save
                # One more step is computed and thrown away. The next resume must get its bits.
                if not folder.takes_spare_step:
                    break
            run.stop_if_loss_is_too_high()
            is_on_schedule = o.save_interval > 0 and state.step > 0 and state.step % o.save_interval == 0
            if is_on_schedule or events.must_save or state.plateau.best_step == state.step:
                folder.save(state.state_dict())  # written in the background

            record = train_step()
            losses.append(record["loss"])
            folder.log_step(record)  # state.health sees the loss. A resume compares it with the last launch's.
            if folder.takes_spare_step:
                losses.pop()
                break
            if o.relora_steps and state.step % o.relora_steps == 0:  # ReLoRA merges the adapter, and draws another
                with run.keyed(g.device, o.seed, "restart", state.step):
                    state.model.restart(state.step, state.optimizer, folder.attach)
            run.stop_after_too_many_spikes(record)
    return losses


def train(origin: run.Origin | None = None) -> None:
    """What the command line does around the loop: the last evaluation, summary.json and the fingerprint."""
    folder = run.Folder()
    with run.claimed(must_be_unused=True):  # makes and locks --logdir
        setup(origin)
        try:
            main_loop(new=False, folder=folder)
            if folder.status != "paused":
                run.evaluate_at_end(folder)
        finally:
            folder.conclude()
    folder.fail_if_diverged()


def main(argv: list[str] | None = None) -> int:
    """The command line. Returns the exit code: 0 done or paused, 1 failed, 2 refused, 128 + N after signal N."""
    with run.exit_code() as outcome:
        g.args = parse_args(argv)
        logging_setup()
        command = commands.chosen(g.args, sys.modules[__name__]) or train  # --eval and the rest call this file
        command()
    return outcome.code


if __name__ == "__main__":
    sys.exit(main())

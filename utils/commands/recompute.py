"""Recomputes the state after any step of a run with train.py's own loop, and checks it against the run's log."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from tqdm import tqdm

from .. import g
from ..config import stretches
from ..config.flags import STRETCHED
from ..config.options import Options, recorded
from ..optim.guard import SpikeError
from ..ownership import START
from ..run import checkpoint, start
from ..run.commands import Loop
from ..run.origin import Origin, Revisit
from .checker import Checker, Differs
from .differences import Differences
from .history import History, PastLaunch, step_of

log = logging.getLogger("samebits")

# The options that are taken from each past launch. All others, such as the path of the data, come from g.args.
_PER_LAUNCH = *STRETCHED, "gradient_accumulation_steps"
_NO_FOLDER = {"logdir": None, "resume": False, "stop_at_step": None, "stop_after_minutes": None, "save_state_fn": None}


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the loop's messages, which the run's train.log has already."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def check_options(history: History) -> None:
    """Refuse bad options in g.args now, rather than after the steps have been recomputed."""
    args = g.args
    g.args = Namespace(**vars(args), revisit=Revisit(history.folder, None, history.launches[-1].saved))
    try:
        start.resolve_options()
    finally:
        g.args = args


def last_step(history: History) -> int:
    """The first worker decides, since a run that is still training may show each worker another last step."""
    return g.workers.on_main(lambda: history.last_step)


def free_state() -> None:
    for name in ("state", "reducer", "origin"):
        vars(g).pop(name, None)


class Recomputation:
    """Sets up the run in g from `source`. go_to() then takes it forward. All workers do both.

    The `overrides` replace the run's options in every step.
    """

    def __init__(self, history: History, loop: Loop, source: Origin | None, overrides: Options | None = None) -> None:
        self.history = history
        self.checker = Checker(history)
        self.differences = Differences(history, overrides or {})
        self._loop = loop
        self._args = g.args
        self._overrides = overrides or {}
        self._source_name = "its start"
        if source and source.continues and source.path.name != START:
            self._source_name = str(source.path.parent)
        self._set_up(source)

    def _options_of(self, launch: PastLaunch) -> Options:
        past = stretches.with_paths_of(recorded(self._args)["mix"], launch.saved["options"])
        earlier = stretches.without(past["earlier_options"], set(self._overrides))
        options = {name: past[name] for name in _PER_LAUNCH}
        return options | self._overrides | {"earlier_options": earlier or None}

    def _set_up(self, source: Origin | None) -> None:
        """Load `source` into g, with the options that the run had for its next step."""
        self._launch = self.history.launch_after(step_of(source))
        revisit = Revisit(self.history.folder, source, self._launch.saved, self.checker)
        g.args = Namespace(**vars(self._args) | self._options_of(self._launch) | _NO_FOLDER, revisit=revisit)
        free_state()
        with _quietly():
            self._loop.setup()
        g.metrics, g.summary = self.checker.logs, {}
        self.differences.note(self._launch)

    def copy_state(self) -> Origin:
        """A copy of g.state for the next setup(), as if it had been saved and loaded."""
        saved = checkpoint.snapshot(g.state.state_dict())
        # Only the first worker's state_dict() has all workers' memory and generators.
        by_worker = g.workers.gather({key: saved[key] for key in ("mems", "random")}, everywhere=True)
        return Origin(self.history.folder, saved | by_worker[0], continues=True)

    def _has_other_options(self, launch: PastLaunch) -> bool:
        ours, theirs = self._launch.saved["resolved"], launch.saved["resolved"]
        return any(ours[name] != theirs[name] for name in (*STRETCHED, "earlier_options"))

    def follow_options(self) -> None:
        """Set up again if a resume changed the options at this step."""
        launch = self.history.launch_after(g.state.step)
        if self._has_other_options(launch) or g.state.step == g.options.options_until:
            self._set_up(self.copy_state())
        self.differences.note(launch)

    def announce(self, step: int) -> None:
        """Say which steps will be recomputed, and warn of those that cannot be checked."""
        folder = self.history.folder
        steps = range(g.state.step + 1, step + 1)
        if steps:
            log.info(f"computing steps {steps[0]} to {step} of {folder} again, from {self._source_name}")
        taken = [at for at in steps if at <= self.history.last_step]
        unlogged = [at for at in taken if (at, "train") not in self.history.logged]
        if unlogged:
            log.warning(
                f"{folder / 'metrics.jsonl'} has no line in UTF-8 JSON for {len(unlogged):,} of them, the first being "
                f"step {unlogged[0]}, so those are not checked"
            )

    def go_to(self, step: int, watched: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """Take the steps up to `step`, inside `watched()`. Raises Differs at the first that differs from the log."""
        hidden = None if g.workers.is_main else True
        with tqdm(initial=g.state.step, total=step, unit="step", disable=hidden, leave=False, delay=0.5) as bar:
            self.checker.bar = bar
            try:
                while g.state.step < step:
                    self.follow_options()
                    with watched():
                        self._take_steps(until=self._next_pause(step))
            except Differs as error:
                raise self.explained(error) from None

    def _next_pause(self, step: int) -> int:
        """The next step at which the options may change, or `step` if that comes first."""
        pauses = [launch.step for launch in self.history.launches]
        pauses.append(g.options.options_until or step)  # see run/plan.py
        return min(pause for pause in (*pauses, step) if pause > g.state.step)

    def _take_steps(self, until: int) -> None:
        """One call of main_loop(). It ends before `until` if the spike guard stopped the run there."""
        began = g.state.step
        g.options.stop_at_step = until

        # If a signal interrupted the evaluation at `until`, the next launch did it, with its own options.
        following = self.history.launch_after(until)
        was_put_off = following.step == until and not following.had_evaluated
        self.checker.no_evaluation_at = until if was_put_off and self._has_other_options(following) else None

        eval_interval = g.options.eval_interval
        try:
            with _quietly(), suppress(SpikeError):
                self._loop.main_loop(new=False)
        finally:
            g.options.eval_interval = eval_interval
        self.checker.compare_state()
        if g.state.step == began:
            raise Differs(began + 1, "the run took it, and now ends or stops before it")

    def explained(self, error: Differs) -> Differs:
        """The error, with its likely causes added."""
        return Differs(error.step, f"{error.finding}. {self.differences.causes(error.step)}")


def given_overrides(history: History) -> Options:
    """The options from the command line that differ from those of at least one launch of the run."""
    now = recorded(g.args)
    past = [stretches.with_paths_of(now["mix"], launch.saved["options"]) for launch in history.launches]
    names = set(g.args.overridden) & set(_PER_LAUNCH)
    if "micro_batch_size" in names:
        names.add("gradient_accumulation_steps")
    differing = [name for name in sorted(names) if any(then[name] != now[name] for then in past)]
    return {name: now[name] for name in differing}

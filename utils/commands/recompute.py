"""The state after any step of a run, computed again by train.py's own loop, and checked against the run's log."""

import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from tqdm import tqdm

from .. import g
from ..config import stretches
from ..config.flags import STRETCHED
from ..config.parse import Options, recorded
from ..optim.guard import SpikeError
from ..ownership import START
from ..run import checkpoint, start
from ..run.commands import Loop
from ..run.origin import Origin, Revisit
from .checking import Checker, Differs
from .differences import Differences
from .history import History, PastLaunch, step_of

log = logging.getLogger("samebits")

# The options that differ from launch to launch. All else, such as where the data lies, is as g.args has it.
_PER_LAUNCH = *STRETCHED, "gradient_accumulation_steps"
_NO_FOLDER = {"logdir": None, "resume": False, "stop_at_step": None, "stop_after_minutes": None, "save_state_fn": None}


@contextmanager
def _quietly() -> Iterator[None]:
    """The run has said it all before, in its train.log."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


def check_options(history: History) -> None:
    """Refuse what is wrong with g.args now, and not after the steps have been computed."""
    args = g.args
    g.args = Namespace(**vars(args), revisit=Revisit(history.folder, None, history.launches[-1].saved))
    try:
        start.resolve_options()
    finally:
        g.args = args


def last_step(history: History) -> int:
    """A live run may have gone on between one worker's look and another's."""
    return g.workers.on_main(lambda: history.last_step)


class Recomputation:
    """Sets up the run in g from `source`. go_to() then takes it forward. All workers do both.

    The `overrides` replace the run's options in every step.
    """

    def __init__(self, history: History, loop: Loop, source: Origin | None, overrides: Options | None = None) -> None:
        self.history, self.checker = history, Checker(history)
        self.differences = Differences(history, overrides or {})
        self._loop, self._args, self._overrides = loop, g.args, overrides or {}
        self._source = "its start"
        if source and source.continues and source.path.name != START:
            self._source = str(source.path.parent)
        self._set_up(source)

    def _options_of(self, launch: PastLaunch) -> Options:
        past = stretches.with_paths_of(recorded(self._args)["mix"], launch.saved["options"])
        earlier = stretches.without(past["earlier_options"], set(self._overrides))
        return {name: past[name] for name in _PER_LAUNCH} | self._overrides | {"earlier_options": earlier or None}

    def _set_up(self, source: Origin | None) -> None:
        """As the launch did that took the step after the source's."""
        self._launch = self.history.launch_after(step_of(source))
        revisit = Revisit(self.history.folder, source, self._launch.saved, self.checker)
        g.args = Namespace(**vars(self._args) | self._options_of(self._launch) | _NO_FOLDER, revisit=revisit)
        self.leave_state()
        with _quietly():
            self._loop.setup()
        self.checker.take_over_logs()
        self.differences.note(self._launch)

    def leave_state(self) -> None:
        """Free its memory."""
        for name in ("state", "reducer", "origin"):
            vars(g).pop(name, None)

    def as_origin(self) -> Origin:
        """A copy of g.state for a next setup(), as if it had been saved and read."""
        saved = checkpoint.snapshot(g.state.state_dict())
        of_first_worker = g.workers.gather({key: saved[key] for key in ("mems", "random")}, everywhere=True)[0]
        return Origin(self.history.folder, saved | of_first_worker, continues=True)

    def _has_other_options(self, launch: PastLaunch) -> bool:
        ours, theirs = self._launch.saved["resolved"], launch.saved["resolved"]
        return any(ours[name] != theirs[name] for name in (*STRETCHED, "earlier_options"))

    def follow_options(self) -> None:
        """Set up anew if a resume changed the options at this step."""
        launch = self.history.launch_after(g.state.step)
        if self._has_other_options(launch) or g.state.step == getattr(g.options, "options_until", None):
            self._set_up(self.as_origin())
        self.differences.note(launch)

    def announce(self, step: int) -> None:
        steps, folder = range(g.state.step + 1, step + 1), self.history.folder
        if steps:
            log.info(f"computing steps {steps[0]} to {step} of {folder} again, from {self._source}")
        taken = (at for at in steps if at <= self.history.last_step)
        if unlogged := [at for at in taken if (at, "train") not in self.history.logged]:
            log.warning(
                f"{folder / 'metrics.jsonl'} has no line in UTF-8 JSON for {len(unlogged):,} of them, the first being "
                f"step {unlogged[0]}, so those are not checked"
            )

    def go_to(self, step: int, watched: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        """Raises Differs at the first step that is not as it was logged. The steps are taken inside `watched()`."""
        hidden = None if g.workers.is_main else True
        with tqdm(initial=g.state.step, total=step, unit="step", disable=hidden, leave=False, delay=0.5) as bar:
            self.checker.bar = bar
            try:
                while g.state.step < step:
                    self.follow_options()
                    with watched():
                        self._take_steps(self._next_launch_before(step))
            except Differs as error:
                raise self.explained(error) from None

    def _next_launch_before(self, step: int) -> int:
        pauses = [launch.step for launch in self.history.launches]
        pauses.append(getattr(g.options, "options_until", step))  # see run/plan.py
        return min(pause for pause in (*pauses, step) if pause > g.state.step)

    def _take_steps(self, until: int) -> None:
        """One call of the loop. It may end sooner, where the guard stopped the run."""
        began = g.state.step
        g.options.stop_at_step = until
        following = self.history.launch_after(until)
        # A signal may have cut an evaluation short, so that the next launch did it, with its own options.
        next_evaluates = following.step == until and not following.had_evaluated and self._has_other_options(following)
        with (
            _quietly(),
            self.checker.without_evaluation_at(until if next_evaluates else None),
            suppress(SpikeError),
        ):
            self._loop.main_loop(new=False)
        self.checker.compare_state()
        if g.state.step == began:
            raise Differs(began + 1, "the run took it, and now ends or stops before it")

    def explained(self, error: Differs) -> Differs:
        return Differs(error.step, f"{error.finding}. {self.differences.causes(error.step)}")


def given_overrides(history: History) -> Options:
    """The given options in which some launch of the run differs."""
    now = recorded(g.args)
    past = [stretches.with_paths_of(now["mix"], launch.saved["options"]) for launch in history.launches]
    names = set(g.args.overridden) & set(_PER_LAUNCH)
    if "micro_batch_size" in names:
        names.add("gradient_accumulation_steps")
    return {name: now[name] for name in sorted(names) if any(options[name] != now[name] for options in past)}

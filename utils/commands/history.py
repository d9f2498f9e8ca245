"""Reads a run's past from its folder: the options of each launch, the logged results, and the saved states.

A launch is one start or resume of the run. Nothing here writes, or holds the whole log.
"""

from functools import cached_property
from pathlib import Path

from .. import g, ownership
from ..config import stretches
from ..config.flags import STRETCHED
from ..config.given import overridden_by, without_overridden_stretches
from ..config.inheritance import Use, check_code_is_named, inherited
from ..config.options import Args, Options, merge, recorded
from ..errors import Refusal
from ..run import checkpoint, record
from ..run.console import log
from ..run.logged import read_lines
from ..run.origin import Origin, weights_at

# The options that are the run's own while its steps are recomputed. Others, such as the data's path, may be given.
OF_THE_STEPS = *STRETCHED, "gradient_accumulation_steps"


class History:
    def __init__(self, name: str) -> None:
        self.folder = folder = Path(name)
        _check_is_run(folder)
        self.launches = record.read(folder)
        if not self.launches:
            raise Refusal(f"{folder} has neither {ownership.RECORD} nor a checkpoint. Name a run that has trained.")
        self.latest = record.as_saved(self.launches[-1])
        self._parent = (record.first_with_parent(self.launches) or {}).get("parent")  # of start-state.pt

    def options(self, given: Options) -> Options:
        """The run's latest options, under the rules of a resume. Their --earlier_options has all that came before."""
        check_code_is_named(self.latest, Use.RESUME, given, self.folder)
        options = inherited(self.latest, Use.RESUME, given, self.folder) | {"init_from": None, "wandb_name": None}
        # The same accumulation steps would give another micro-batch size on another number of workers. The run's stays.
        if options["gradient_accumulation_steps"]:
            options |= {"batch_size": self.latest["resolved"]["batch_size"], "gradient_accumulation_steps": None}
        return options

    def args_under(self, given: Options) -> Args:
        """The run's options under the given ones, which then hold in every step."""
        if given.get("init_from"):
            raise Refusal(f"--init_from and {self.folder} both give weights: give one of them")
        options = self.options(given)
        if "gradient_accumulation_steps" in given:
            options["micro_batch_size"] = None
        args = Args(**merge(without_overridden_stretches(given, options), given))
        args.adopted = options
        return args

    def overrides(self, given: Options) -> Options:
        """The given options that differ from those of at least one of the run's steps."""
        now = recorded(self.args_under(given))
        was = stretches.with_paths_of(now, self.options(given))
        once_changed = {name for stretch in was["earlier_options"] or () for name in stretch}
        if "earlier_options" in given:  # by --config=RUN/config.yaml, where only a changed value is an override
            once_changed, was = set(), stretches.with_paths_of(now, self.latest["options"])
        names = sorted(overridden_by(given, was).intersection(OF_THE_STEPS))
        return {name: now[name] for name in names if now[name] != was[name] or name in once_changed}

    def launch_after(self, step: int) -> record.Entry:
        """The launch that took the step after this one.

        The latest one wins: a launch that resumed from an older checkpoint has redone the steps after it.
        """
        return next((launch for launch in reversed(self.launches) if launch["step"] <= step), self.launches[0])

    def is_recorded(self, step: int) -> bool:
        """Whether the step's options and initial weights are known."""
        launch = self.launch_after(step - 1)
        has_lost_weights = step == 1 and launch["options"]["init_from"] and not self._parent
        return not (has_lost_weights or launch.get("guessed"))

    @cached_property
    def last_step(self) -> int:
        """The first worker decides, since a run that is still training may show each worker another last step."""

        def find() -> int:
            logged = max((line["step"] for line in read_lines(self.folder)), default=0)
            return max(logged, *checkpoint.in_folder(self.folder), self.launches[-1]["step"])

        return g.workers.on_main(find)

    @cached_property
    def data(self) -> Options:
        """The hashes of the splits and, unless there is no checkpoint, the list of files."""
        return next(checkpoint.all_good(self.folder), self.latest)["data"]

    @cached_property
    def beginning(self) -> Origin:
        """What the run began with or, if that is gone, its oldest checkpoint."""
        try:
            return self._initial_state()
        except Refusal as error:
            oldest = next(filter(None, map(self.checkpoint_at, checkpoint.in_folder(self.folder))), None)
            if oldest is None:
                raise
            log.warning(f"{error}; so the steps before {oldest.path.parent} cannot be computed again")
            return oldest

    def _initial_state(self) -> Origin:
        if self._parent:
            path = self.folder / ownership.START
            return Origin(path, checkpoint.read(path), continues=not self._parent["weights_only"])
        first_logged = next((line["step"] for line in read_lines(self.folder) if line["split"] == "train"), 1)
        if first_logged > 1:
            raise Refusal(f"{self.folder} began at step {first_logged - 1}, with a state that it has not kept")
        weights = self.launch_after(0)["options"]["init_from"]
        return weights_at(Path(weights)) if weights else Origin(self.folder / ownership.RECORD)

    def checkpoint_at(self, step: int) -> Origin | None:
        """None if it is missing or damaged. A run that is still training may delete one at any time."""
        folder = checkpoint.in_folder(self.folder).get(step)
        if folder is None:
            return None
        try:
            return Origin(folder / "state.pt", checkpoint.read(folder / "state.pt"), continues=True)
        except checkpoint.Damaged as error:
            log.warning(f"{error}; passing over it")
            return None

    def nearest_to(self, step: int) -> Origin:
        """The latest saved state at or before the step. If there is none, the earliest state of all."""
        earlier = [saved for saved in checkpoint.in_folder(self.folder) if saved <= step]
        return next(filter(None, map(self.checkpoint_at, reversed(earlier))), None) or self.beginning

    def steps_with_fingerprints(self) -> list[int]:
        return [*checkpoint.in_folder(self.folder), record.read_summary(self.folder).get("step", 0)]

    def fingerprint_at(self, step: int) -> str | None:
        if kept := self.checkpoint_at(step):
            return checkpoint.fingerprint(kept.saved)
        summary = record.read_summary(self.folder)
        return summary.get("fingerprint") if summary.get("step") == step else None

    def check_has_state(self, step: int, flag: str) -> None:
        if step > self.last_step:
            raise Refusal(f"{flag}: {self.folder} has only come to step {self.last_step}. Give a lower --at_step.")
        has_earlier_checkpoint = any(saved <= step for saved in checkpoint.in_folder(self.folder))
        if has_earlier_checkpoint or step >= (first := self.beginning.step):
            return
        remedy = "Give a later step"
        if self._parent and self._parent["path"]:
            remedy += f", or go to its parent, {self._parent['path']}"
        raise Refusal(f"{flag}: the earliest state of {self.folder} is that after step {first}. {remedy}.")


def _check_is_run(folder: Path) -> None:
    if ownership.is_run(folder):
        return
    if part := ownership.part_of_run(folder):
        raise Refusal(f"{folder} is a part of a run. Name the run's folder, {part.parent}, and a step with --at_step.")
    problem = "is not a run's folder" if folder.exists() else "does not exist"
    raise Refusal(f"{folder} {problem}. Name the --logdir of a run.")

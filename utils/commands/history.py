"""Reads a run's past from its folder: the options of each launch, and the saved states.

A launch is one start or resume of the run. Nothing here writes, or holds the whole log.
"""

from functools import cached_property
from pathlib import Path
from types import ModuleType

from .. import g, ownership
from ..config.flags import STRETCHED
from ..config.given import without_overridden_stretches
from ..config.inheritance import Use, check_code_is_named, inherited
from ..config.options import Args, Options, merge
from ..errors import Refusal, log
from ..run import checkpoint, record
from ..run.logged import read_lines
from ..run.origin import Origin, weights_at


class History:
    def __init__(self, train: ModuleType, name: str) -> None:
        """This also puts the run's options under those of g.args, which then hold in every step."""
        self.folder = folder = Path(name)
        self.launches, given = record.read(folder), vars(g.args)
        if not self.launches:
            problem = "is not the folder of a run that has trained" if folder.exists() else "does not exist"
            raise Refusal(f"{folder} {problem}. Name the --logdir of a run, and a step with --at_step.")
        if given.get("init_from"):
            raise Refusal(f"--init_from and {folder} both give weights: give one of them")
        self.latest = record.as_saved(self.launches[-1])
        self.parent = (record.first_with_parent(self.launches) or {}).get("parent")  # of start-state.pt

        # The given options that differ from the run's in some step. A flag also replaces a config's earlier values.
        was = self.latest["options"]
        varied = {name for stretch in was["earlier_options"] or () for name in stretch} - g.args.from_config
        self.changed = {name for name in given if name in STRETCHED and (given[name] != was[name] or name in varied)}
        check_code_is_named(self.latest, Use.RESUME, given, folder)
        # The run's latest options, under the rules of a resume. Their --earlier_options has all that came before.
        self.options = inherited(self.latest, Use.RESUME, given, folder) | {"init_from": None, "wandb_name": None}
        # The same accumulation steps would give another micro-batch size on another number of workers. The run's stays.
        if self.options["gradient_accumulation_steps"]:
            self.options |= {"batch_size": self.latest["resolved"]["batch_size"], "gradient_accumulation_steps": None}
        adopted = self.options | ({"micro_batch_size": None} if "gradient_accumulation_steps" in given else {})
        g.args = Args(**merge(without_overridden_stretches(given, adopted), given))
        g.args.adopted = adopted
        train.options_setup(Origin(folder, run=self.latest))  # to refuse bad ones now

    def launch_after(self, step: int) -> record.Entry:
        """The launch that took the next step. One that resumed from an older checkpoint has redone those after it."""
        return next((launch for launch in reversed(self.launches) if launch["step"] <= step), self.launches[0])

    @cached_property
    def last_step(self) -> int:
        """The first worker decides, since a run that is still training may show each worker another last step."""
        logged = max((line["step"] for line in read_lines(self.folder)), default=0)
        return g.workers.on_main(lambda: max(logged, *checkpoint.in_folder(self.folder), self.launches[-1]["step"]))

    @cached_property
    def data(self) -> Options:
        """The hashes of the splits and, unless there is no checkpoint, the list of files."""
        return next(checkpoint.all_good(self.folder), self.latest)["data"]

    @cached_property
    def beginning(self) -> Origin:
        """What the run began with or, if that is gone, its oldest checkpoint."""
        try:
            if self.parent:
                path = self.folder / ownership.START
                return Origin(path, checkpoint.read(path), continues=not self.parent["weights_only"])
            first = next((line["step"] for line in read_lines(self.folder) if line["split"] == "train"), 1)
            if first > 1:
                raise Refusal(f"{self.folder} began at step {first - 1}, with a state that it has not kept")
            weights = self.launch_after(0)["options"]["init_from"]
            return weights_at(Path(weights)) if weights else Origin(self.folder / ownership.RECORD)
        except Refusal as error:
            oldest = next(filter(None, map(self.checkpoint_at, checkpoint.in_folder(self.folder))), None)
            if oldest is None:
                raise
            log.warning(f"{error}; so the steps before {oldest.path.parent} cannot be computed again")
            return oldest

    def checkpoint_at(self, step: int) -> Origin | None:
        """None if it is missing or damaged. A run that is still training may delete one at any time."""
        try:
            if folder := checkpoint.in_folder(self.folder).get(step):
                return Origin(folder / "state.pt", checkpoint.read(folder / "state.pt"), continues=True)
        except checkpoint.Damaged as error:
            log.warning(f"{error}; passing over it")
        return None

    def nearest_to(self, step: int) -> Origin:
        """The latest saved state at or before the step. If there is none, the earliest state of all."""
        earlier = [saved for saved in checkpoint.in_folder(self.folder) if saved <= step]
        return next(filter(None, map(self.checkpoint_at, reversed(earlier))), None) or self.beginning

    def fingerprint_at(self, step: int) -> str | None:
        if kept := self.checkpoint_at(step):
            return checkpoint.fingerprint(kept.saved)
        summary = record.read_summary(self.folder)
        return summary.get("fingerprint") if summary.get("step") == step else None

    def check_has_state(self, step: int) -> None:
        if step > self.last_step:
            raise Refusal(f"{self.folder} has only come to step {self.last_step}. Give a lower --at_step.")
        if step < min(checkpoint.in_folder(self.folder), default=step + 1) and step < (first := self.beginning.step):
            other = f", or go to its parent, {self.parent['path']}" if self.parent and self.parent["path"] else ""
            raise Refusal(f"the earliest state of {self.folder} is that after step {first}. Give a later step{other}.")

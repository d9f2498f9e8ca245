"""A launch's first changes to the run's folder. A resume holds them, and all later ones, until it has proved itself."""

import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .. import g, ownership
from ..config.inheritance import Use
from ..errors import Failure, Refusal
from ..files import atomic, write_text
from ..ownership import RECORD, RUN_MARK, START
from . import checkpoint, console, provenance, record
from .gradients import checksum
from .metrics import Metrics, Record
from .options import progress
from .origin import Origin

if TYPE_CHECKING:
    from .proof import Proof


class Kind(enum.StrEnum):
    """What g.state is, compared with the run that the folder holds."""

    NEW = "a new run"
    RESTART = "the folder's run, from its start again"
    RESUME = "the folder's run, from one of its checkpoints"
    UNSAVED = "the folder's run, from a script's state that is not saved there"


def prepare(logdir: Path) -> None:
    """Mark the folder as a run's, start train.log, and clear away what a killed launch was writing."""
    (logdir / RUN_MARK).touch()
    console.log_to(ownership.place_for(logdir / "train.log"))
    ownership.remove_leftovers(logdir)


def check_start_is_unchanged(origin: Origin) -> None:
    """A script that edits the weights `if g.state.step == 0` would now have done so twice."""
    if checkpoint.digest(g.state.model.state_dict()) != checkpoint.digest(origin.saved["model"]):
        raise Refusal(
            f"the script has changed the weights of {origin.path}, which has its changes from the first launch. "
            "Make them only `if not (g.origin and g.origin.continues)`, or give another --logdir."
        )


def make_room(logdir: Path, origin: Origin, is_resume: bool) -> Kind:
    """It changes nothing for a resume."""
    if not record.has_begun(logdir):
        return Kind.NEW
    if not is_resume:
        from .aside import set_aside

        is_other_run = set_aside(logdir, origin)
        if is_other_run:
            return Kind.NEW

    if origin.is_in(logdir) and origin.path.name != START:
        return Kind.RESUME
    is_from_start = origin.is_in(logdir) or not origin.saved
    return Kind.RESTART if is_from_start and g.state.step == origin.saved.get("step", 0) else Kind.UNSAVED


def resumes(logdir: Path, origin: Origin) -> bool:
    """A script may name another folder after setup(), and another launch may have used this one since."""
    if not g.options.resume:
        return False
    checkpoints = checkpoint.in_folder(logdir)
    if not origin.saved:
        looked_here = Path(g.options.logdir).resolve() == logdir.resolve()
        return looked_here and not checkpoints and g.state.step == 0
    later = {path for step, path in checkpoints.items() if step > g.state.step}
    return origin.is_in(logdir) and later <= origin.damaged.keys()


class Launch:
    """One call of main_loop(). All workers have one, and call its methods together."""

    def __init__(self, logdir: Path, by_script: bool) -> None:
        state, origin = g.state, g.origin
        self._logdir, self._origin, self._by_script = logdir, origin, by_script
        self._step, self._evaluated = state.step, state.evaluated
        self._resumes = g.workers.on_main(lambda: resumes(logdir, origin))
        with _writing_to(logdir):
            self.kind = Kind(g.workers.on_main(lambda: make_room(logdir, origin, self._resumes).value))
        if self.kind is Kind.NEW:
            state.health.checkpoint = None  # that checkpoint is in the parent's folder
        if self.kind is Kind.RESTART and by_script and origin.saved:
            g.workers.on_main(lambda: check_start_is_unchanged(origin))
        has_start = self.kind is Kind.NEW and (bool(origin.saved) or by_script or state.step > 0)
        self._start_state = state.state_dict() if has_start else None

        self.metrics = Metrics(logdir if g.workers.is_main else None)
        self.final_scores: dict[str, Record] = {}  # of a run that had finished already. They are not computed again.
        self._held: list[Callable[[], None]] | None = []
        self._old_log = b""  # if it had to be rewound before the verdict
        self.proof: Proof | None = None  # until it has its verdict
        if self._resumes and origin.use is Use.RESUME and g.workers.on_main(lambda: record.has_steps(logdir)):
            from . import proof

            self.proof = proof.Proof(logdir)

    @property
    def is_untested(self) -> bool:
        """Whether it is a resume that has taken no step. It must leave the evidence to the next one."""
        return self.proof is not None and g.state.step == self._step

    def write(self, function: Callable[..., None], *args: Any) -> None:
        """Call a function that changes the folder: now, or at release()."""
        if self._held is None:
            function(*args)
        else:
            self._held.append(functools.partial(function, *args))

    def check(self, result: Record, described: dict[str, Any] | None = None) -> None:
        """Before a step or an evaluation is logged. Raises Refusal if it is not the last launch's."""
        if not self.proof:
            return
        try:
            self.proof.check(result, described)
        except Refusal:
            del g.state, g.reducer  # a script must not go on from the step that was refused
            if self._old_log:  # or the next resume would have nothing to differ from
                with atomic(self.metrics.lines) as file:
                    file.write(self._old_log)
            raise
        if self.proof.is_pending:
            return
        if self._held is None and not self.proof.is_exact and g.workers.is_main:  # the launch has its line already
            *earlier, last = record.read(self._logdir)
            record.write(self._logdir, [*earlier, last | {"exact": False}])
        self.release()
        self.proof = None

    def release(self) -> None:
        """Record the launch, and do the writes that are held. Before a verdict, they are of steps that agreed."""
        held, self._held = self._held, None
        if held is None:
            return
        if g.workers.is_main:
            with _writing_to(self._logdir):
                self._record()
        self._start_state = None
        self.final_scores = g.workers.on_main(lambda: self.final_scores)
        for write in held:
            write()

    def _record(self) -> None:
        logdir, origin, state, proof = self._logdir, self._origin, g.state, self.proof
        was_copied_here = not (ownership.is_marked(logdir) or (logdir / RECORD).exists())
        if was_copied_here and self.kind is not Kind.NEW:
            ownership.set_aside(logdir, copy=ownership.descriptions(logdir))
        for damaged in origin.damaged if self._resumes else ():
            ownership.set_aside_damaged(damaged)
        prepare(logdir)
        if self._start_state:
            checkpoint.write(checkpoint.snapshot(self._start_state), logdir / START)
        if "curve" in state.about.tuned:
            write_text(logdir / "lr_range_test.json", state.about.tuned["curve"])
        done, total = progress()
        began_at_end = state.step == self._step and (done >= total or state.plateau.stops(g.options))
        summary = record.read_summary(logdir)
        if began_at_end and summary.get("step") == state.step and proof and not proof.new_options:
            self.final_scores = _final_scores(summary)
        if not self.final_scores:
            ownership.remove(logdir, "summary.json")

        # These go before the launch's line comes, or after a kill the next resume would take them for this launch's.
        if proof and proof.is_pending and self.metrics.lines.exists():
            self._old_log = self.metrics.lines.read_bytes()
        if not self.final_scores:
            self.metrics.rewind(self._step, self._evaluated)
        if not proof or proof.new_options or not proof.is_exact:
            ownership.remove_next_step(logdir, self._step)
        began = {
            "step": self._step,
            "evaluated": self._evaluated,
            "parent": provenance.parent_of(origin, self._by_script) if self._start_state else None,
            "exact": not proof or proof.is_exact,
        }
        provenance.write_launch(logdir, began, fresh=self.kind in (Kind.NEW, Kind.RESTART))


def _final_scores(summary: dict[str, Any]) -> dict[str, Record]:
    """Split -> its record, from summary.json. Empty unless that has every split."""
    scores = {}
    for split in filter(g.corpus.can_score, ("valid", "test")):
        own = {key.removeprefix(f"{split}_"): value for key, value in summary.items() if key.startswith(f"{split}_")}
        if "loss" not in own:
            return {}
        scores[split] = {"step": summary["step"], "split": split} | own
    return scores


@contextmanager
def _writing_to(logdir: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(f"{logdir} cannot be written: {error}. {checkpoint.remedy(error, logdir)}") from None


def describe_step(line: Record) -> dict[str, Any]:
    """next-step.json, for the checkpoint before this step: a resume from there must get the same."""
    state = g.state
    grads = {name: p.grad for name, p in state.model.network.named_parameters()}
    tensors = {} if line["skipped"] else {f"the gradient of {name}": grad for name, grad in grads.items()}
    tensors |= dict(checkpoint.leaves(checkpoint.trained_parts(state.state_dict())))
    checksums = {name: int(checksum([x])) for name, x in tensors.items() if isinstance(x, Tensor)}
    return {"line": line, "evaluated": state.evaluated, "tensors": checksums}

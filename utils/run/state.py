"""The parts of train.py's State that are not the algorithm's: what describes the run, and what workers each hold."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from .. import g, randomness
from ..build import tokenizer_from_state
from ..config.inheritance import saved_options
from ..config.options import Options, recorded
from ..config.weights import shares
from ..errors import Refusal
from ..model.interface import Mems, map_mems
from ..optim.guard import LossScale
from ..text.tokenizers import Tokenizer
from . import checkpoint, device, ema
from .checkpoint import Saved
from .compute import Size
from .origin import Origin
from .workers import Workers

if TYPE_CHECKING:
    from train import State

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class About:
    """What a state was made with. check_and_report() fills in the fields that have a default."""

    options: Namespace
    device: torch.device
    workers: Workers
    tokenizer: Tokenizer
    given: Options = field(default_factory=dict)  # the options before any was derived, as config.yaml has them
    data: dict[str, Any] = field(default_factory=dict)  # the hashes of splits and files
    environment: dict[str, Any] = field(default_factory=dict)  # versions, hardware, and the hashes of the code
    resumes: list[int] = field(default_factory=list)  # the steps at which the run was resumed
    # These hold for one setup(), and are not saved.
    args: Options = field(default_factory=dict)  # g.args as it was then
    tuned: dict[str, Any] = field(default_factory=dict)
    size: Size | None = None  # see compute.size()
    flops_per_batch: int | None = None  # if they can be counted
    until: int | None = None  # the step after which --earlier_options changes an option
    generators: dict[str, Any] | None = None  # the run's, while the process has its caller's

    def state_dict(self) -> Saved:
        return {
            "format": checkpoint.FORMAT,
            "tokenizer": self.tokenizer.state_dict(),
            "options": self.given,
            "resolved": recorded(self.options),
            "data": self.data,
            "environment": self.environment,
            "resumes": self.resumes,
        }

    def load_state_dict(self, saved: Saved) -> None:
        self.given, self.data = saved["options"], saved["data"]
        self.environment, self.resumes = saved["environment"], saved["resumes"]


@dataclass(eq=False, repr=False)
class Keeper:
    """Any attribute that an edit adds to the state is saved and restored too. keep() is the easy way to add one."""

    _loaded: set[str] = field(default_factory=set, init=False)  # the attributes that keep() has yet to restore

    def keep(self, name: str, initial: T) -> T:
        """Make `state.<name>` a part of the state, and return it: `initial`, or what a checkpoint had there.

        It may be a number, text, a tensor, lists and dicts of those, or an object with state_dict().
        """
        if name in {own.name for own in fields(self)} or hasattr(type(self), name):
            raise Refusal(f"the state already has a part called {name!r}: choose another name")
        value = vars(self).get(name, initial)
        if name in self._loaded:
            from .kept import restore

            self._loaded.remove(name)
            value = restore(value, like=initial)
        setattr(self, name, value)
        return value

    def kept(self) -> dict[str, Any]:
        own = {own.name for own in fields(self)}
        added = {name: value for name, value in vars(self).items() if name not in own}
        return {name: value.state_dict() if hasattr(value, "state_dict") else value for name, value in added.items()}

    def load_kept(self, kept: dict[str, Any]) -> None:
        vars(self).update(checkpoint.snapshot(kept))
        self._loaded = set(kept)


@contextmanager
def own_generators(about: About) -> Iterator[None]:
    """What the generators come to inside stays with the state, and the caller gets its own back."""
    with randomness.keyed(about.device):
        yield
        about.generators = randomness.get_state(about.device)


def gather_generators(about: About) -> list[dict[str, Any]]:
    return about.workers.gather(about.generators or randomness.get_state(about.device))


def set_generators(by_worker: list[dict[str, Any]], about: About) -> None:
    randomness.set_state(about.device, by_worker[about.workers.rank % len(by_worker)])


def gather_mems(mems: dict[int, Mems], about: About) -> Mems:
    """Those of all rows, joined, so that a resume may divide the rows among other workers."""

    def join_rows(*parts: Tensor) -> Tensor:
        return torch.cat([part.cpu() for part in parts], dim=1)

    mine = [mems[place] for place in sorted(mems) if mems[place] is not None]
    parts = [part for of_worker in about.workers.gather(mine) for part in of_worker]
    return map_mems(join_rows, *parts) if parts else None


def scatter_mems(mems: Mems, about: About) -> dict[int, Mems]:
    def take(rows: slice) -> Mems:
        return map_mems(lambda mem: mem[:, rows].contiguous().to(about.device, copy=True), mems)

    o = about.options
    return {place: take(rows) for place, rows in about.workers.share(o.batch_size, o.micro_batch_size).items()}


def forget_what_options_outdate(state: "State", was: Options) -> None:
    """After loading a state that was saved with the options `was`."""
    o = state.about.options
    if shares(o.mix) != shares(was["mix"]):  # the losses so far were of other data
        state.plateau.forget_best()
        state.health.forget_losses()
    if any(getattr(o, name) != was[name] for name in ("fp16", "static_loss_scale", "dynamic_loss_scale")):
        state.loss_scale = LossScale.initial(o)
    if not o.ema:
        ema.drop_average(state)


def write_state(saved: Saved, path: Path, about: About) -> None:
    from . import outputs

    if about.workers.on_main(path.exists):
        about.workers.on_main(lambda: outputs.check(path, f"saving to {path}", about.options))
    if about.workers.is_main:
        checkpoint.write(checkpoint.snapshot(saved), path)
    about.workers.sum([0])  # a barrier: no worker goes on before the file is there


def read_state(path: Path, **code: Any) -> tuple[About, Origin]:
    """For one process, with the options that it was saved with. A user's code is run only if the caller names it."""
    saved = checkpoint.read(path)
    given = vars(g.args) if hasattr(g, "args") else {}
    o = saved_options(saved, path, **{name: value or given.get(name) for name, value in code.items()})
    if (o.device or "").startswith("cuda") and not torch.cuda.is_available():
        o.device = None
    about = About(o, device.choose(o, 0, 1), Workers(), tokenizer_from_state(saved["tokenizer"]))
    return about, Origin(path, saved, continues=True)

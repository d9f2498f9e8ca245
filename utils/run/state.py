"""The one state: all that affects a later step, and its form in a checkpoint."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import randomness
from ..build import build_model, tokenizer_from_state
from ..config.inheritance import saved_options
from ..config.options import recorded
from ..config.weights import shares
from ..errors import Refusal
from ..model.interface import LanguageModel, Mems, map_mems
from ..model.weights import load_weights
from ..optim.groups import AnyOptimizer, note_settings
from ..optim.guard import Guard
from ..optim.optimizers import build_optimizer, load_optimizer
from ..optim.plateau import Plateau
from ..optim.precision import LossScale
from ..text.tokenizers import Tokenizer
from . import checkpoint, device, kept, outputs
from .checkpoint import Saved
from .health import Health
from .workers import Workers

T = TypeVar("T")
ABOUT = "options", "data", "environment", "resumes"


@dataclass(eq=False, repr=False)
class State:
    """Any attribute that an edit adds is saved and restored too. keep() is the easy way to add one."""

    model: LanguageModel
    optimizer: AnyOptimizer
    loss_scale: LossScale
    options: Namespace
    device: torch.device
    workers: Workers
    tokenizer: Tokenizer
    step: int = 0
    tokens: int = 0  # targets so far
    cursor: int = 0  # batches so far
    evaluated: int = 0  # the step of the last scheduled evaluation
    mems: dict[int, Mems] = field(default_factory=dict)  # of this worker's micro-batches
    guard: Guard = field(default_factory=Guard)
    plateau: Plateau = field(default_factory=Plateau)
    about: dict[str, Any] = field(default_factory=dict)  # given options, data, environment, resumes
    health: Health = field(default_factory=Health)  # whether it has diverged
    _loaded: set[str] = field(default_factory=set, init=False)  # added attributes that keep() has yet to restore

    def __post_init__(self) -> None:
        note_settings(self.optimizer, self.options)

    def keep(self, name: str, initial: T) -> T:
        """Make `state.<name>` a part of the state, and return it: `initial`, or what a checkpoint had there.

        It may be a number, text, a tensor, lists and dicts of those, or an object with state_dict().
        """
        if name in {f.name for f in fields(self)} or hasattr(State, name):
            raise Refusal(f"the state already has a part called {name!r}: choose another name")
        value = vars(self).get(name, initial)
        if name in self._loaded:
            self._loaded.remove(name)
            value = kept.restore(value, like=initial)
        setattr(self, name, value)
        return value

    def state_dict(self) -> Saved:
        """Not a copy. All workers must call it, and only the first gets every worker's mems and generators."""
        own = {f.name for f in fields(self)}
        added = {name: value for name, value in vars(self).items() if name not in own}
        my_mems = [mems for _, mems in sorted(self.mems.items()) if mems is not None]
        by_worker = self.workers.gather((my_mems, randomness.get_state(self.device)))
        all_mems = [mems for worker_mems, _ in by_worker for mems in worker_mems]
        return {
            "format": checkpoint.FORMAT,
            "step": self.step,
            "tokens": self.tokens,
            "cursor": self.cursor,
            "evaluated": self.evaluated,
            "model": self.model.state_dict(),
            "base": self.model.base_digest,
            "optimizer": self.optimizer.state_dict(),
            "loss_scale": asdict(self.loss_scale),
            "mems": map_mems(_join_rows, *all_mems) if all_mems else None,
            "guard": asdict(self.guard),
            "plateau": asdict(self.plateau),
            "health": asdict(self.health),
            "random": [generators for _, generators in by_worker],
            "extra": {name: kept.plain(value) for name, value in added.items()},
            "tokenizer": self.tokenizer.state_dict(),
            "resolved": recorded(self.options),
            **{key: self.about.get(key) for key in ABOUT},
        }

    def load_model(self, saved: Saved, complete: bool) -> None:
        self.model.expect(saved)
        load_weights(self.model, saved["model"], complete)

    def load_extra(self, saved: Saved) -> None:
        """Load the attributes that edits have added."""
        vars(self).update(checkpoint.snapshot(saved["extra"]))
        self._loaded = set(saved["extra"])

    def load_state_dict(self, saved: Saved) -> None:
        o = self.options
        self.load_model(saved, complete=True)
        self.load_extra(saved)
        load_optimizer(self.optimizer, checkpoint.snapshot(saved["optimizer"]))
        for name in ("step", "tokens", "cursor", "evaluated"):
            setattr(self, name, saved[name])
        self.guard = Guard(**saved["guard"])
        self.plateau = Plateau(**saved["plateau"])
        self.health = Health(**saved.get("health", {}))
        if shares(o.mix) != shares(saved["resolved"].get("mix")):  # the losses so far were of other data
            self.plateau.forget_best()
            self.health.forget_losses()
        scaling = "fp16", "static_loss_scale", "dynamic_loss_scale"
        if all(getattr(o, name) == saved["resolved"][name] for name in scaling):
            self.loss_scale = LossScale(**saved["loss_scale"])
        if saved["mems"] is not None:
            mems = self.model.fit_memory(saved["mems"])
            for i, rows in self.workers.share(o.batch_size, o.micro_batch_size).items():
                self.mems[i] = _take_rows(mems, rows, self.device)
        self.about = {key: saved[key] for key in ABOUT}
        randomness.set_state(self.device, saved["random"][self.workers.rank % len(saved["random"])])


def _join_rows(*parts: Tensor) -> Tensor:
    return torch.cat([part.cpu() for part in parts], dim=1)


def _take_rows(mems: Mems, rows: slice, on: torch.device) -> Mems:
    return map_mems(lambda mem: mem[:, rows].contiguous().to(on, copy=True), mems)


MakeState = Callable[[Namespace, torch.device, Workers, Tokenizer], State]


def new_state(o: Namespace, on: torch.device, workers: Workers, tokenizer: Tokenizer) -> State:
    """train.make_state as it is before any edit, for callers that do not go through train.py."""
    with randomness.keyed(on, o.seed, "initialisation"):
        model = build_model(o, on, tokenizer)
    return State(model, build_optimizer(model, o), LossScale.initial(o), o, on, workers, tokenizer)


def save_state(state: State, path: str | Path) -> None:
    """Write the state to one file, atomically. Under torchrun, every worker calls this."""
    state.workers.on_main(lambda: outputs.check_spares_inputs(Path(path), f"saving to {path}", state.options))
    saved = state.state_dict()
    if state.workers.is_main:
        checkpoint.write(checkpoint.snapshot(saved), Path(path))
    state.workers.sum([0])  # a barrier: no worker goes on before the file is there


def load_state(path: str | Path, model: str | None = None, make: MakeState = new_state) -> State:
    """The state in a file, whole, for one process, built from the options that it was saved with.

    The global random generators are restored with it. A model from a file must be named again, as FILE.py:NAME.
    """
    saved = checkpoint.read(Path(path))
    o = saved_options(saved, model, path)
    if (o.device or "").startswith("cuda") and not torch.cuda.is_available():
        o.device = None
    state = make(o, device.choose(o, 0, 1), Workers(), tokenizer_from_state(saved["tokenizer"]))
    state.load_state_dict(saved)
    return state

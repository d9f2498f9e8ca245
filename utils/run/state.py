"""The one state: all that affects a later step, and its form in a checkpoint."""

from argparse import Namespace
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..config.parse import defaults, recorded
from ..errors import Refusal
from ..model.build import build_model, load_weights
from ..optim.guard import Guard
from ..optim.optimizers import build_optimizer, load_optimizer
from ..optim.plateau import Plateau
from ..optim.precision import LossScale
from ..text.tokenizers import Tokenizer, from_state
from . import checkpoint, device, randomness
from .checkpoint import Saved
from .workers import Workers

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class State:
    """Any attribute that an edit adds is saved and restored too. keep() is the easy way to add one."""

    model: Any
    optimizer: Any
    loss_scale: LossScale
    options: Namespace
    device: torch.device
    workers: Workers
    tokenizer: Tokenizer
    step: int = 0
    tokens: int = 0  # targets so far
    cursor: int = 0  # batches so far
    evaluated: int = 0  # the step of the last scheduled evaluation
    mems: dict[int, Tensor | None] = field(default_factory=dict)  # this worker's micro-batches' [L, rows, M, D]
    guard: Guard = field(default_factory=Guard)
    plateau: Plateau = field(default_factory=Plateau)
    about: dict[str, Any] = field(default_factory=dict)  # given options, data, environment, resumes

    def keep(self, name: str, initial: T) -> T:
        """Make `state.<name>` a part of the state, and return it: `initial`, or what a checkpoint had there.

        It may be a number, text, a tensor, lists and dicts of those, or an object with state_dict().
        """
        if name in {f.name for f in fields(self)} or hasattr(State, name):
            raise Refusal(f"the state already has a part called {name!r}: choose another name")
        value = vars(self).get(name, initial)
        if hasattr(initial, "load_state_dict") and isinstance(value, dict):
            initial.load_state_dict(value)
            value = initial
        elif isinstance(initial, Tensor):
            value = value.to(initial.device)
        setattr(self, name, value)
        return value

    def state_dict(self) -> Saved:
        """Not a copy. All workers must call it; the first one gets the whole."""
        own = {f.name for f in fields(self)}
        extra = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in vars(self).items() if k not in own}
        mine = [mem for _, mem in sorted(self.mems.items()) if mem is not None]
        parts = self.workers.gather((mine, randomness.get_state(self.device)))
        mems = [mem.cpu() for part, _ in parts for mem in part]
        return {
            "format": checkpoint.FORMAT,
            "step": self.step,
            "tokens": self.tokens,
            "cursor": self.cursor,
            "evaluated": self.evaluated,
            "model": self.model.state_dict(),
            "base": self.model.base.digest if self.options.base_model else None,
            "optimizer": self.optimizer.state_dict(),
            "loss_scale": asdict(self.loss_scale),
            "mems": torch.cat(mems, dim=1) if mems else None,
            "guard": asdict(self.guard),
            "plateau": asdict(self.plateau),
            "random": [generators for _, generators in parts],
            "extra": extra,
            "tokenizer": self.tokenizer.state_dict(),
            "resolved": recorded(self.options),
            **{key: self.about.get(key) for key in ABOUT},
        }

    def load_model(self, saved: Saved, complete: bool) -> None:
        if self.options.base_model:
            self.model.expect(saved)
        load_weights(self.model, saved["model"], complete)

    def load_state_dict(self, saved: Saved) -> None:
        o = self.options
        self.load_model(saved, complete=True)
        load_optimizer(self.optimizer, checkpoint.snapshot(saved["optimizer"]))
        vars(self).update({name: saved[name] for name in ("step", "tokens", "cursor", "evaluated")})
        self.guard, self.plateau = Guard(**saved["guard"]), Plateau(**saved["plateau"])
        scaling = "fp16", "static_loss_scale", "dynamic_loss_scale"
        if all(getattr(o, name) == saved["resolved"][name] for name in scaling):
            self.loss_scale = LossScale(**saved["loss_scale"])
        if saved["mems"] is not None and o.mem_len:
            for i, rows in self.workers.share(o.batch_size, o.micro_batch_size).items():
                self.mems[i] = saved["mems"][:, rows, -o.mem_len :].contiguous().to(self.device, copy=True)
        vars(self).update(checkpoint.snapshot(saved["extra"]))
        self.about = {key: saved[key] for key in ABOUT}
        randomness.set_state(self.device, saved["random"][self.workers.rank % len(saved["random"])])


ABOUT = "options", "data", "environment", "resumes"


def new_state(o: Namespace, on: torch.device, workers: Workers, tokenizer: Tokenizer) -> State:
    with randomness.keyed(on, o.seed, "initialisation"):
        model = build_model(o, on, tokenizer)
    return State(model, build_optimizer(model, o), LossScale.initial(o), o, on, workers, tokenizer)


def save_state(state: State, path: str | Path) -> None:
    """Write the state to one file, atomically. Under torchrun, every worker calls this."""
    saved = state.state_dict()
    if state.workers.is_main:
        checkpoint.write(checkpoint.snapshot(saved), Path(path))
    state.workers.sum([0])  # no worker goes on before the file is there


def load_state(path: str | Path) -> State:
    """The state in a file, whole, for one process, built from the options that it was saved with.

    The global random generators are restored with it. To train on from it, set g.args.load_state_fn.
    """
    saved = checkpoint.read(Path(path))
    o = Namespace(**{**defaults(), **saved["resolved"]})
    o.device = None if (o.device or "").startswith("cuda") and not torch.cuda.is_available() else o.device
    state = new_state(o, device.choose(o, 0, 1), Workers(), from_state(saved["tokenizer"]))
    state.load_state_dict(saved)
    return state

"""What a launch starts from: nothing, a whole state to go on from, or weights alone.

A launch is one start of a run: the first, or a resume.
"""

import os
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from .. import g
from ..config.flags import REVISITS
from ..config.inheritance import Use
from ..config.options import only_uses_model, recorded
from ..errors import Refusal
from ..ownership import RECORD, START
from . import checkpoint, record
from .checkpoint import Damaged, Saved

ASSIGNED = Path("g.state")  # the path of a state that a script has assigned, and that is no file


class Origin(NamedTuple):
    path: Path = Path()
    saved: Saved = {}  # a checkpoint's content. An export has options, weights and tokenizer; a weights file, "model".
    continues: bool = False  # whether the whole state is taken, and not only the weights
    run: Saved | None = None  # the options and data of the run that goes on, which may be newer than `saved`
    use: Use | None = None  # which of the saved options the launch inherits
    damaged: dict[Path, str] = {}  # newer checkpoints that were passed over -> what is wrong with each

    @property
    def step(self) -> int:
        return self.saved["step"] if self.continues else 0

    @property
    def described(self) -> Saved | None:
        """The options that the launch is tied to, if any: those of the run that goes on, or else of the weights."""
        return self.run or (self.saved if "resolved" in self.saved else None)

    def is_in(self, logdir: Path) -> bool:
        """Whether it is this folder's start-state.pt, or a checkpoint in it that the run goes on from."""
        if not (self.saved and self.path.is_file()):
            return False
        if self.path.name == START:
            return self.path.parent.resolve() == logdir.resolve()
        return self.continues and self.path.parent.parent.resolve() == logdir.resolve()


def find_origin(args: Namespace) -> Origin:
    """In this order: the run in --logdir, --load_state_fn, a state that a script has assigned, --init_from."""
    in_logdir = find_in_logdir(args)
    for flag in REVISITS:
        if getattr(args, flag) and not (in_logdir and flag == "branch_from"):  # a branch is resumed like any run
            raise Refusal(f"--{flag} is a command: call train.main([...]) with it, in place of main_loop() or setup()")
    try:
        origin = in_logdir or _named(args)
    except Damaged as error:
        raise Refusal(f"{error}. Check the path, or name another checkpoint.") from None
    if origin.continues or only_uses_model(args):
        return origin
    return _assigned(args) or origin


def find_in_logdir(args: Namespace) -> Origin | None:
    if not args.logdir:
        return None
    logdir = Path(os.path.expanduser(args.logdir))
    if not only_uses_model(args):
        return _resumed(logdir) if args.resume else None
    names_weights = args.init_from or args.load_state_fn
    if (args.resume or not names_weights) and (found := checkpoint.newest_good(logdir)):
        path, saved, damaged = found
        return Origin(path, saved, use=Use.MODEL, damaged=damaged)
    return None


def _resumed(logdir: Path) -> Origin | None:
    found = checkpoint.newest_good(logdir)
    launches = record.read(logdir)
    if found:
        path, saved, damaged = found
        return Origin(path, saved, True, _run_so_far(saved, launches), Use.RESUME, damaged)

    # The run was killed before its first checkpoint.
    first = record.first_with_parent(launches)
    try:
        saved = checkpoint.read(logdir / START) if first else {}
    except Damaged as error:
        raise Refusal(f"{logdir} has no checkpoint, and {error}. Restore it, or start in another --logdir.") from None
    if first and not first["parent"]["weights_only"]:
        return Origin(logdir / START, saved, True, _run_so_far(saved, launches), Use.RESUME)
    if launches and record.has_steps(logdir):
        run = record.as_saved(launches[-1])
        run["resolved"]["vocab_size"] = run["options"]["vocab_size"]  # the tokenizer is learnt again, as it was then
        return Origin(logdir / (START if first else RECORD), saved, run=run, use=Use.RESUME)
    return Origin(logdir / START, saved) if first else None  # without a step, any option may still change


def _run_so_far(saved: Saved, launches: list[record.Entry]) -> Saved:
    """The last launch may have been killed before it saved. Then launches.jsonl has newer options than `saved`."""
    if not launches or max(saved["resumes"], default=0) > launches[-1]["step"]:  # the checkpoint was copied here
        return saved
    last = record.as_saved(launches[-1])
    resolved = last["resolved"] if saved["step"] == last["step"] else saved["resolved"]
    return saved | {"options": last["options"], "resolved": resolved}


def _named(args: Namespace) -> Origin:
    trains = not only_uses_model(args)
    if args.load_state_fn:
        path = Path(os.path.expanduser(args.load_state_fn))
        path = path / "state.pt" if path.is_dir() else path
        saved = checkpoint.read(path)
        return Origin(path, saved, continues=True, run=saved) if trains else Origin(path, saved, use=Use.SHAPE)
    if args.init_from:
        return weights_at(Path(os.path.expanduser(args.init_from)))._replace(use=Use.NEW_RUN if trains else Use.MODEL)
    return Origin()


def weights_at(path: Path) -> Origin:
    from .init_from import find_weights

    path, saved, damaged = find_weights(path)
    return Origin(path, saved, damaged=damaged)


def _assigned(args: Namespace) -> Origin | None:
    """After `g.state = load_state(path)`, the run goes on from that, unless a new --init_from is given."""
    has_whole_state = hasattr(g, "state") and g.state.about.data
    if not has_whole_state or (hasattr(g, "reducer") and g.reducer.state is g.state):  # the last setup() made it
        return None
    if recorded(args)["init_from"] not in (None, g.state.about.given["init_from"]):
        return None
    return copy_of_state(ASSIGNED)._replace(use=Use.NEW_RUN if args.init_from else None)  # as the run began


def copy_of_state(path: Path) -> Origin:
    """g.state, as if it had been saved and loaded. All workers call this."""
    saved = checkpoint.snapshot(g.state.state_dict())
    # Only the first worker's state_dict() has all workers' memory and generators.
    saved |= g.workers.gather({key: saved[key] for key in ("mems", "random")}, everywhere=True)[0]
    return Origin(path, saved, continues=True, run=saved)


def release_state(path: Path) -> Origin:
    """Free g.state's memory, and return a copy from which setup() goes on with the next of --earlier_options."""
    origin = copy_of_state(path)._replace(use=Use.NEXT_STRETCH)
    del g.state, g.reducer
    return origin

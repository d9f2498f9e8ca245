"""What a launch starts from: nothing, a whole state to go on from, or weights alone.

A launch is one start of a run: the first, or a resume.
"""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load
from torch import Tensor

from .. import hub
from ..build import read_adapter
from ..config import inheritance
from ..config.flags import LAYOUT, REVISITS, SHAPE
from ..config.inheritance import OF_BASE, VIA_EXPORT, Use, pass_on  # noqa: F401 (scripts import the first two from here)
from ..config.options import Options
from ..errors import Refusal
from ..ownership import RECORD, START, is_run
from . import checkpoint, exports, record
from .checkpoint import Damaged, Saved
from .health import Health


class Origin(NamedTuple):
    path: Path
    saved: Saved  # a checkpoint's content. An export has options, weights and tokenizer; a weights file, only "model".
    continues: bool  # whether the whole state is taken, and not only the weights
    damaged: dict[Path, str] = {}  # newer checkpoints that were passed over -> what is wrong with each

    @property
    def described(self) -> Saved | None:
        """`saved`, if it has the options that the weights were trained with."""
        return self.saved if "resolved" in self.saved else None


class Revisit(NamedTuple):
    """How --branch_from, --replay and --inspect make setup() and main_loop() work on a past step of another run.

    They put it into args.revisit.
    """

    folder: Path  # of that run
    source: Origin | None  # what find() then returns
    launch: Saved | None = None  # what run_so_far() then returns. None for a branch, which is a new run.
    checker: Any = None  # what launch.running() then yields, so that the loop compares and writes nothing


def revisit_of(args: Namespace) -> Revisit | None:
    return getattr(args, "revisit", None)


def saved_state(source: Origin | None) -> Saved | None:
    """The whole state that a launch goes on from. None if it starts from weights alone, or from nothing."""
    return source.saved if source and source.continues else None


def only_uses_model(args: Namespace) -> bool:
    return bool(args.eval or args.export or args.generate is not None or args.merge_lora)


def find(args: Namespace) -> Origin | None:
    """In this order: the run in --logdir, a command's past step, --load_state_fn, --init_from."""
    trains = not only_uses_model(args)
    names_weights = args.init_from or args.load_state_fn
    looks_in_logdir = args.resume or not (trains or names_weights)
    if args.logdir and looks_in_logdir and (found := checkpoint.newest_good(_logdir(args))):
        path, saved, damaged = found
        return Origin(path, saved, trains, damaged)
    if launches := _launches(args):
        return _start_of(_logdir(args), launches)
    if revisit := revisit_of(args):
        return revisit.source
    try:
        if args.load_state_fn:
            path = Path(args.load_state_fn).expanduser()
            path = path / "state.pt" if path.is_dir() else path
            return Origin(path, checkpoint.read(path), trains)
        return weights_at(Path(args.init_from).expanduser()) if args.init_from else None
    except Damaged as error:
        raise Refusal(f"{error}. Check the path, or name another checkpoint.") from None


def _logdir(args: Namespace) -> Path:
    return Path(args.logdir).expanduser()


def _resumes(args: Namespace) -> bool:
    return bool(args.resume and args.logdir) and not only_uses_model(args)


def _launches(args: Namespace) -> list[record.Entry]:
    """The launches of the run that --resume goes on with."""
    if _resumes(args) and record.has_begun(_logdir(args)):
        return record.read(_logdir(args))
    return []


def _start_of(logdir: Path, launches: list[record.Entry]) -> Origin | None:
    """For a run that was killed before its first checkpoint: its start-state.pt, if it began from one."""
    first = record.first_with_parent(launches)
    if first is None:
        return None
    continues = not first["parent"]["weights_only"]
    try:
        return Origin(logdir / START, checkpoint.read(logdir / START), continues)
    except Damaged as error:
        raise Refusal(f"{logdir} has no checkpoint, and {error}. Restore it, or start in another --logdir.") from None


def is_in(source: Origin | None, logdir: Path) -> bool:
    """Whether the source is this folder's start-state.pt, or a checkpoint in it that the run goes on from."""
    if not (source and source.path.is_file()):
        return False
    if source.path.name == START:
        return source.path.parent.resolve() == logdir.resolve()
    return source.continues and source.path.parent.parent.resolve() == logdir.resolve()


def is_resumed(args: Namespace, source: Origin | None) -> bool:
    """Whether --resume has found a run in --logdir, with or without a checkpoint."""
    if source is None:
        return bool(_launches(args))
    return _resumes(args) and is_in(source, _logdir(args))


def run_so_far(args: Namespace, source: Origin | None) -> Saved | None:
    """The options and data of the run that this launch goes on with, as a checkpoint has them. None for a new run.

    The last launch may have been killed before it saved. Then launches.jsonl has newer options than the checkpoint.
    """
    revisit = revisit_of(args)
    if revisit and revisit.launch:
        return revisit.launch
    saved = saved_state(source)
    launches = _launches(args) if is_resumed(args, source) else []
    if not launches:
        return saved
    last = record.as_saved(launches[-1])
    if saved is None:
        if not record.has_steps(_logdir(args)):  # it ran out of memory, say, and any option may still change
            return None
        last["resolved"]["vocab_size"] = last["options"]["vocab_size"]  # the tokenizer is learnt again, as it was then
        return last
    if saved["step"] > last["step"]:  # the last launch wrote this checkpoint
        return saved
    if saved["step"] < last["step"]:  # the checkpoint that the last launch went on from is damaged
        return saved | {"options": last["options"]}
    return saved | {"options": last["options"], "resolved": last["resolved"]}


def name_of(args: Namespace, source: Origin | None) -> Path:
    """The file that run_so_far() has its options from, for messages."""
    if source:
        return source.path
    if revisit := revisit_of(args):
        return revisit.folder / RECORD
    return Path(args.logdir) / RECORD


def read_summary(logdir: Path) -> dict[str, Any]:
    try:
        summary = json.loads((logdir / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) and is_run(logdir) else {}


def _best_step(logdir: Path, newest: Saved) -> int | None:
    """The step with the lowest validation loss or, in a run that diverged without one, the last healthy step."""
    plateau = newest["plateau"]
    if plateau["best_step"] is None:
        health = Health(**newest.get("health", {}))
        return health.checkpoint if health.has_diverged else None

    # The final evaluation is not in the checkpoint, because a longer run would not have had it at this step.
    summary = read_summary(logdir)
    is_final = summary.get("step") == newest["step"] and summary.get("status") != "evaluated"
    final_loss = summary.get("valid_loss")
    if is_final and isinstance(final_loss, float) and final_loss < plateau["best_loss"]:
        return newest["step"]
    return plateau["best_step"]


def weights_at(path: Path) -> Origin:
    """A run's folder (its best checkpoint), a checkpoint, an export, a peft adapter, or a state dict."""
    folder = path.parent if path.stem in ("adapter_model", "adapter_config") else path
    if hub.is_adapter(folder):
        return Origin(folder, read_adapter(folder), False)
    if exports.is_export(path):
        return Origin(path, exports.read(path), False)
    if path.is_dir() and not (path / "state.pt").exists():
        return _best_of_run(path)
    return _weights_in_file(path / "state.pt" if path.is_dir() else path)


def _best_of_run(logdir: Path) -> Origin:
    if (logdir / "config.json").exists():
        remedy = "Give it as --base_model instead"
        if hub.is_adapter(logdir / "adapter"):
            remedy += f", or go on with its adapter by --init_from={logdir / 'adapter'}"
        raise Refusal(f"--init_from={logdir} is a model for transformers. {remedy}.")
    found = checkpoint.newest_good(logdir)
    if not found:
        raise Refusal(f"--init_from={logdir} holds no checkpoint. Name a run's folder, a checkpoint or an export.")
    newest, saved, damaged = found
    best_step = _best_step(logdir, saved)
    if best_step is not None:
        best = logdir / f"checkpoint-{best_step}" / "state.pt"
        try:
            return Origin(best, checkpoint.read(best), False, damaged)
        except Damaged as error:
            damaged[best.parent] = str(error)
    return Origin(newest, saved, False, damaged)


def _weights_in_file(path: Path) -> Origin:
    if not path.exists():
        raise Damaged(f"--init_from={path} does not exist")
    try:
        content: Any = load(path.read_bytes()) if path.suffix == ".safetensors" else checkpoint.load(path)
    except Exception as error:  # torch and safetensors raise many kinds
        raise Refusal(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). Pickled objects are never "
            "loaded: where the model's class exists, write torch.save(model.state_dict(), ...)."
        ) from None
    values = content.values() if isinstance(content, dict) else ()
    if values and all(isinstance(value, Tensor) for value in values):  # a state dict, and not a checkpoint
        return Origin(path, {"model": content}, False)
    return Origin(path, checkpoint.read(path), False)


def inherited_options(args: Namespace, given: Options) -> Options:
    """The saved options that the command line builds on. --load_state_fn brings none."""
    source = find(Namespace(**vars(args) | {"load_state_fn": None}))
    if not is_resumed(args, source):
        noted = _last_options(args)
        if noted.get("branch_from") or any(getattr(args, name, None) for name in REVISITS):
            from ..commands import inherit

            return inherit.options_of_named_run(args, given, noted)
    if before := run_so_far(args, source):
        return pass_on(before, Use.RESUME, given, name_of(args, source)).options
    if options := _last_options(args):  # the run has taken no step yet
        inheritance.check_model_is_named(options, given, args.logdir)
        return options
    if source is None or not source.described:
        return {}
    use = Use.MODEL if only_uses_model(args) else Use.NEW_RUN
    return pass_on(source.saved, use, given, source.path).options


def _last_options(args: Namespace) -> Options:
    return record.last_options(_logdir(args)) if _resumes(args) else {}


def same_data(args: Namespace, saved: Options) -> bool:
    return inheritance.names_same_data(vars(args), saved)


def check_fits(args: Namespace, origin: Origin, frozen: tuple[str, ...] | None = None) -> None:
    """Refuse the options that the saved weights, or the saved state, cannot take."""
    inheritance.refuse_changes(origin.saved, frozen or (*SHAPE, *LAYOUT), vars(args), origin.path)

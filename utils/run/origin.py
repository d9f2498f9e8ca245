"""What a launch starts from: nothing, a state to go on with, or weights."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load
from torch import Tensor

from .. import hub
from ..config import inheritance
from ..config.flags import LAYOUT, REVISITS, SHAPE
from ..config.inheritance import OF_BASE, VIA_EXPORT, Use, pass_on  # noqa: F401 (the first two are public here)
from ..config.parse import Options
from ..errors import Refusal
from ..ownership import RECORD, START, is_run
from . import checkpoint, exports, record
from .checkpoint import Damaged, Saved
from .health import Health


class Origin(NamedTuple):
    path: Path
    saved: Saved  # a checkpoint; an export has its options, weights and tokenizer; a weights file has "model" only
    continues: bool  # whether the whole state is taken
    damaged: dict[Path, str] = {}  # newer checkpoints that were passed over

    @property
    def described(self) -> Saved | None:
        return self.saved if "resolved" in self.saved else None


class Revisit(NamedTuple):
    """How a command makes setup() and main_loop() work on a past step of another folder's run.

    It goes into args.revisit. Then find() gives `source`, run_so_far() gives `launch`, and launch.running() `checker`.
    """

    folder: Path
    source: Origin | None
    launch: Saved | None = None  # the options and data of the launch to repeat. A branch has its own.
    checker: Any = None  # stands in for the Launch, so that the loop writes nothing


def only_uses_model(args: Namespace) -> bool:
    return bool(args.eval or args.export or args.generate is not None or args.merge_lora)


def find(args: Namespace) -> Origin | None:
    using = only_uses_model(args)
    names_weights = args.init_from or args.load_state_fn
    looks_in_logdir = args.resume or (using and not names_weights)
    if args.logdir and looks_in_logdir and (found := checkpoint.newest_good(Path(args.logdir).expanduser())):
        path, saved, damaged = found
        return Origin(path, saved, not using, damaged)
    if launches := _launches(args):
        return _start_of(Path(args.logdir).expanduser(), launches)
    if hasattr(args, "revisit"):
        return args.revisit.source
    try:
        if args.load_state_fn:
            path = Path(args.load_state_fn).expanduser()
            path = path / "state.pt" if path.is_dir() else path
            return Origin(path, checkpoint.read(path), not using)
        return weights_at(Path(args.init_from).expanduser()) if args.init_from else None
    except Damaged as error:
        raise Refusal(f"{error}. Check the path, or name another checkpoint.") from None


def _resumes(args: Namespace) -> bool:
    return bool(args.resume and args.logdir) and not only_uses_model(args)


def _launches(args: Namespace) -> list[record.Entry]:
    """Of the run that --resume goes on with."""
    if not _resumes(args):
        return []
    logdir = Path(args.logdir).expanduser()
    return record.read(logdir) if record.has_begun(logdir) else []


def _start_of(logdir: Path, launches: list[record.Entry]) -> Origin | None:
    first = record.first_with_parent(launches)
    if first is None:
        return None
    try:
        return Origin(logdir / START, checkpoint.read(logdir / START), not first["parent"]["weights_only"])
    except Damaged as error:
        raise Refusal(f"{logdir} has no checkpoint, and {error}. Restore it, or start in another --logdir.") from None


def is_in(source: Origin | None, logdir: Path) -> bool:
    """Whether it is this folder's start, or one of its checkpoints that the run goes on from."""
    if not (source and source.path.is_file()):
        return False
    if source.path.name == START:
        return source.path.parent.resolve() == logdir.resolve()
    return source.continues and source.path.parent.parent.resolve() == logdir.resolve()


def is_resumed(args: Namespace, source: Origin | None) -> bool:
    """Whether --resume has found a run in --logdir, with or without a checkpoint."""
    if source is None:
        return bool(_launches(args))
    return _resumes(args) and is_in(source, Path(args.logdir).expanduser())


def run_so_far(args: Namespace, source: Origin | None) -> Saved | None:
    """The options and data of the run that this launch goes on with, as a checkpoint has them. None for a new run.

    The last launch may have been killed before it saved. Then the record is newer than the checkpoint.
    """
    if hasattr(args, "revisit") and args.revisit.launch:
        return args.revisit.launch
    saved = source.saved if source and source.continues else None
    launches = _launches(args) if is_resumed(args, source) else []
    if not launches:
        return saved
    last = record.as_saved(launches[-1])
    if saved is None and not record.has_steps(Path(args.logdir).expanduser()):
        return None  # as after running out of memory: no step is tied to the options yet
    if saved is None:
        last["resolved"]["vocab_size"] = last["options"]["vocab_size"]  # the tokenizer is learnt again, as it was then
        return last
    if saved["step"] > last["step"]:
        return saved
    if saved["step"] < last["step"]:  # the checkpoint that the launch went on from is damaged
        return saved | {"options": last["options"]}
    return saved | {"options": last["options"], "resolved": last["resolved"]}


def name_of(args: Namespace, source: Origin | None) -> Path:
    """For messages about what run_so_far() has given."""
    if source:
        return source.path
    return (args.revisit.folder if hasattr(args, "revisit") else Path(args.logdir)) / RECORD


def read_summary(logdir: Path) -> dict[str, Any]:
    try:
        summary = json.loads((logdir / "summary.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) and is_run(logdir) else {}


def _best_step(logdir: Path, newest: Saved) -> int | None:
    """The final evaluation is in the summary alone, because a run that is extended later would not have had it."""
    plateau, summary = newest["plateau"], read_summary(logdir)
    is_final = summary.get("step") == newest["step"] and summary.get("status") != "evaluated"
    final_loss = summary.get("valid_loss") if is_final else None
    if plateau["best_step"] is None:
        health = Health(**newest.get("health", {}))
        return health.checkpoint if health.has_diverged else None
    if isinstance(final_loss, float) and final_loss < plateau["best_loss"]:
        return newest["step"]
    return plateau["best_step"]


def weights_at(path: Path) -> Origin:
    """A run's folder (its best checkpoint), a checkpoint, an export, a peft adapter, or the original's state dict."""
    folder = path.parent if path.stem in ("adapter_model", "adapter_config") else path
    if hub.is_adapter(folder):
        from ..finetune import peft_folder

        return Origin(folder, peft_folder.read(folder), False)
    if exports.is_export(path):
        return Origin(path, exports.read(path), False)
    if path.is_dir() and not (path / "state.pt").exists():
        if (path / "config.json").exists():
            remedy = "Give it as --base_model instead"
            if hub.is_adapter(path / "adapter"):
                remedy += f", or go on with its adapter by --init_from={path / 'adapter'}"
            raise Refusal(f"--init_from={path} is a model for transformers. {remedy}.")
        if not (found := checkpoint.newest_good(path)):
            raise Refusal(f"--init_from={path} holds no checkpoint. Name a run's folder, a checkpoint or an export.")
        newest, saved, damaged = found
        best_step = _best_step(path, saved)
        best = path / f"checkpoint-{best_step}"
        try:
            if best_step is not None:
                return Origin(best / "state.pt", checkpoint.read(best / "state.pt"), False, damaged)
        except Damaged as error:
            damaged[best] = str(error)
        return Origin(newest, saved, False, damaged)
    path = path / "state.pt" if path.is_dir() else path
    if not path.exists():
        raise Damaged(f"--init_from={path} does not exist")
    try:
        content: Any = load(path.read_bytes()) if path.suffix == ".safetensors" else checkpoint.load(path)
    except Exception as error:  # each library has its own
        raise Refusal(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). Pickled objects are never "
            "loaded: where the model's class exists, write torch.save(model.state_dict(), ...)."
        ) from None
    if isinstance(content, dict) and content and all(isinstance(value, Tensor) for value in content.values()):
        return Origin(path, {"model": content}, False)
    return Origin(path, checkpoint.read(path), False)


def inherited_options(args: Namespace, given: Options) -> Options:
    """The saved options that the command line builds on. --load_state_fn brings none."""
    origin = find(Namespace(**{**vars(args), "load_state_fn": None}))
    if not is_resumed(args, origin):
        noted = record.last_options(Path(args.logdir).expanduser()) if _resumes(args) else {}
        if noted.get("branch_from") or any(getattr(args, name, None) for name in REVISITS):
            from ..commands import inherit

            return inherit.options_of_named_run(args, given, noted)
    if before := run_so_far(args, origin):
        return pass_on(before, Use.RESUME, given, name_of(args, origin)).options
    if _resumes(args) and (options := record.last_options(Path(args.logdir).expanduser())):
        inheritance.check_model_is_named(options, given, args.logdir)
        return options
    if origin is None or not origin.described:
        return {}
    use = Use.MODEL if only_uses_model(args) else Use.NEW_RUN
    return pass_on(origin.saved, use, given, origin.path).options


def same_data(args: Namespace, saved: Options) -> bool:
    return inheritance.names_same_data(vars(args), saved)


def check_fits(args: Namespace, origin: Origin, frozen: tuple[str, ...] | None = None) -> None:
    """Refuse the options that the saved weights, or the saved state, cannot take."""
    inheritance.refuse_changes(origin.saved, frozen or (*SHAPE, *LAYOUT), vars(args), origin.path)

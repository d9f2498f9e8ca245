"""What a launch starts from: nothing, a state to go on with, or weights."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from ..config import inheritance
from ..config.flags import LAYOUT, SHAPE
from ..config.inheritance import OF_BASE, VIA_EXPORT, Use, pass_on  # noqa: F401 (the first two are public here)
from ..config.parse import Options
from ..errors import Refusal
from . import checkpoint, exports
from .checkpoint import Damaged, Saved


class Origin(NamedTuple):
    path: Path
    saved: Saved  # a checkpoint; an export has its options, weights and tokenizer; a weights file has "model" only
    continues: bool  # whether the whole state is taken
    damaged: dict[Path, str] = {}  # newer checkpoints that were passed over

    @property
    def described(self) -> Saved | None:
        return self.saved if "resolved" in self.saved else None


def only_uses_model(args: Namespace) -> bool:
    return bool(args.eval or args.export or args.generate is not None or args.merge_lora)


def find(args: Namespace) -> Origin | None:
    using = only_uses_model(args)
    names_weights = args.init_from or args.load_state_fn
    looks_in_logdir = args.resume or (using and not names_weights)
    if args.logdir and looks_in_logdir and (found := checkpoint.newest_good(Path(args.logdir).expanduser())):
        path, saved, damaged = found
        return Origin(path, saved, not using, damaged)
    try:
        if args.load_state_fn:
            path = Path(args.load_state_fn).expanduser()
            path = path / "state.pt" if path.is_dir() else path
            return Origin(path, checkpoint.read(path), not using)
        return weights_at(Path(args.init_from).expanduser()) if args.init_from else None
    except Damaged as error:
        raise Refusal(f"{error}. Check the path, or name another checkpoint.") from None


def weights_at(path: Path) -> Origin:
    """A run's folder (its best checkpoint), a checkpoint, an export, or the original's state dict."""
    if exports.is_export(path):
        return Origin(path, exports.read(path), False)
    if path.is_dir() and not (path / "state.pt").exists():
        if (path / "config.json").exists():
            raise Refusal(f"--init_from={path} is a model for transformers. Give it as --base_model instead.")
        if not (found := checkpoint.newest_good(path)):
            raise Refusal(f"--init_from={path} holds no checkpoint. Name a run's folder, a checkpoint or an export.")
        newest, saved, damaged = found
        best = path / f"checkpoint-{saved['plateau']['best_step']}"
        try:
            if saved["plateau"]["best_step"] is not None:
                return Origin(best / "state.pt", checkpoint.read(best / "state.pt"), False, damaged)
        except Damaged as error:
            damaged[best] = str(error)
        return Origin(newest, saved, False, damaged)
    path = path / "state.pt" if path.is_dir() else path
    if not path.exists():
        raise Damaged(f"--init_from={path} does not exist")
    try:
        content: Any = load_file(path) if path.suffix == ".safetensors" else checkpoint.load(path)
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
    if origin is None or not origin.described:
        return {}
    use = Use.RESUME if origin.continues else Use.NEW_RUN
    if only_uses_model(args):
        use = Use.MODEL
    return pass_on(origin.saved, use, given, origin.path).options


def same_data(args: Namespace, saved: Options) -> bool:
    return inheritance.names_same_data(vars(args), saved)


def check_fits(args: Namespace, origin: Origin, frozen: tuple[str, ...] | None = None) -> None:
    """Refuse the options that the saved weights, or the saved state, cannot take."""
    inheritance.refuse_changes(origin.saved, frozen or (*SHAPE, *LAYOUT), vars(args), origin.path)

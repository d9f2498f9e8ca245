"""What a launch starts from: nothing, a state to go on with, or weights."""

from argparse import Namespace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file
from torch import Tensor

from ..config.flags import ALTERNATIVES, FLAGS, LAYOUT, SHAPE, names
from ..config.parse import Options, recorded, refuse
from ..errors import Refusal
from . import checkpoint, exports
from .checkpoint import Damaged, Saved

OF_BASE = "base_model", "model_revision", "load_in_8bit", "load_in_4bit", "chat_template"  # --init_from keeps these

VIA_EXPORT = "To start from the tuned model as a whole, --export it, and give that folder as --base_model."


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
    in_its_folder = args.logdir and (args.resume or using and not (args.init_from or args.load_state_fn))
    if in_its_folder and (found := checkpoint.newest_good(Path(args.logdir).expanduser())):
        return Origin(found[0], found[1], not using, found[2])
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


def same_data(args: Namespace, saved: Options) -> bool:
    return all(recorded(args)[name] == saved[name] for name in ("data", "datasets"))


def inherited_options(args: Namespace, given: Options) -> Options:
    """The saved options that the command line builds on. --load_state_fn brings none."""
    origin = find(Namespace(**{**vars(args), "load_state_fn": None}))
    if origin is None or not origin.described:
        return {}
    saved = {name: value for name, value in origin.saved["options"].items() if name in FLAGS}
    if saved.get("adapter") and given.get("adapter", True) is None:
        raise Refusal(f"--adapter cannot be taken off {origin.path}. {VIA_EXPORT}")
    if origin.continues:
        return saved
    check_fits(Namespace(**given), origin, SHAPE)
    if not only_uses_model(args):
        return {name: saved[name] for name in (*names("Model"), *SHAPE, *OF_BASE) if name in saved}
    # Using the model: as in training, but on today's device, on the whole text, and on other data if that is given.
    left_out = [*names("Device"), "init_from", "max_eval_steps", "max_new_tokens"]
    if given.keys() & {"data", "datasets"} and not same_data(Namespace(**given), saved):
        left_out += ["valid_data", "dataset", "encoding", "text_field", "val_set_size"]
    if "batch_size" in given:
        left_out += ["micro_batch_size", "eval_batch_size"]
    saved["batch_size"], saved["gradient_accumulation_steps"] = origin.saved["resolved"]["batch_size"], None
    return {name: value for name, value in saved.items() if name not in left_out}


def check_fits(args: Namespace, origin: Origin, frozen: tuple[str, ...] | None = None) -> None:
    """Refuse the options that the saved weights, or the saved state, cannot take."""
    now, was, was_given = recorded(args), origin.saved["resolved"], origin.saved["options"]
    now["tokenizer"] = "bpe" if now["bpe"] else now["tokenizer"]
    present = {*vars(args), *(name for group in ALTERNATIVES if set(group) & set(vars(args)) for name in group)}
    frozen = frozen or (*SHAPE, *LAYOUT)
    changed = [n for n in frozen if n in present and n in was and now[n] not in (None, was[n], was_given[n])]
    if now["base_model"] and not was["base_model"]:
        changed.append("base_model")
    if now["adaptive"] and not was["adaptive"]:
        changed.append("adaptive")
    remedy = "leave it out" + ", or start a new run with --init_from" * all(name in LAYOUT for name in changed)
    remedy += f". {VIA_EXPORT}" if was["base_model"] and "adapter" in changed else ""
    refuse([f"--{n} cannot change ({was[n]} → {now[n]}): {origin.path} is tied to it; {remedy}" for n in changed])

"""The weights that --init_from names."""

from pathlib import Path
from typing import Any

from safetensors.torch import load
from torch import Tensor

from .. import build, hub
from ..errors import Refusal
from . import checkpoint, exports, record
from .checkpoint import Damaged, Saved
from .health import Health

Found = tuple[Path, Saved, dict[Path, str]]  # as from checkpoint.newest_good()


def find_weights(path: Path) -> Found:
    """A run's folder (its best checkpoint), a checkpoint, an export, a peft adapter, or a state dict."""
    folder = path.parent if path.stem in ("adapter_model", "adapter_config") else path
    if hub.is_adapter(folder):
        return folder, build.read_adapter(folder), {}
    if exports.is_export(path):
        return path, exports.read(path), {}
    if path.is_dir() and not (path / "state.pt").exists():
        return _best_of_run(path)
    return _weights_in_file(path / "state.pt" if path.is_dir() else path)


def _best_of_run(logdir: Path) -> Found:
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
            return best, checkpoint.read(best), damaged
        except Damaged as error:
            damaged[best.parent] = str(error)
    return newest, saved, damaged


def _best_step(logdir: Path, newest: Saved) -> int | None:
    """The step with the lowest validation loss or, in a run that diverged without one, the last healthy step."""
    plateau = newest["plateau"]
    if plateau["best_step"] is None:
        health = Health(**newest["health"])
        return health.checkpoint if health.has_diverged else None

    # The final evaluation is not in the checkpoint, because a longer run would not have had it at this step.
    summary = record.read_summary(logdir)
    is_final = summary.get("step") == newest["step"] and summary.get("status") != "evaluated"
    final_loss = summary.get("valid_loss")
    if is_final and isinstance(final_loss, float) and final_loss < plateau["best_loss"]:
        return newest["step"]
    return plateau["best_step"]


def _weights_in_file(path: Path) -> Found:
    if not path.exists():
        raise Damaged(f"--init_from={path} does not exist")
    try:
        content: Any = load(path.read_bytes()) if path.suffix == ".safetensors" else checkpoint.load(path)
    except Exception as error:  # torch and safetensors raise many kinds
        raise Refusal(
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}). Pickled objects are never "
            "loaded: where the model's class exists, write torch.save(model.state_dict(), ...)."
        ) from None
    items = content.items() if isinstance(content, dict) else ()
    is_state_dict = items and all(isinstance(x, Tensor) or str(name).endswith("_extra_state") for name, x in items)
    if is_state_dict:  # and not a checkpoint
        return path, {"model": content}, {}
    return path, checkpoint.read(path), {}

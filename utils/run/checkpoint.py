"""Checkpoint files: plain data and tensors under a checksum. Writing, checking and finding them."""

import errno
import hashlib
import os
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..config.flags import FORMAT
from ..config.inheritance import with_present_flags
from ..errors import Failure, Refusal, located
from ..files import atomic
from ..ownership import CHECKPOINT

Saved = dict[str, Any]


class Damaged(Refusal):
    """The file is not what was written."""


class NotFinite(Failure):
    """The state holds inf or nan, and is not worth saving."""


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """(dotted name, tensor or plain value) for all that nested dicts and lists hold, in a fixed order."""
    if isinstance(value, dict) and value:
        for key in sorted(value, key=str):
            yield from leaves(value[key], f"{name}.{key}" if name else str(key))
    elif isinstance(value, list | tuple) and any(isinstance(v, dict | list | tuple | torch.Tensor) for v in value):
        for i, item in enumerate(value):
            yield from leaves(item, f"{name}.{i}")
    elif isinstance(value, dict):  # an empty Counter, say, must hash like an empty dict
        yield name, {}
    elif isinstance(value, list | tuple):
        yield name, [_python_number(item) for item in value]
    else:
        yield name, _python_number(value)


def _python_number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def digest(value: Any) -> str:
    hashed = hashlib.sha256()
    for name, leaf in leaves(value):
        if isinstance(leaf, torch.Tensor):
            hashed.update(ascii((name, str(leaf.dtype), list(leaf.shape))).encode())
            hashed.update(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        else:
            hashed.update(ascii((name, leaf)).encode())
    return hashed.hexdigest()


def trained_parts(saved: Saved) -> Saved:
    """What the fingerprint covers. Of the optimizer, that is the moments and step counts, and not the settings."""
    steps = [group.get("step") for group in saved["optimizer"]["param_groups"]]
    parts = {key: saved[key] for key in ("model", "loss_scale", "step", "cursor", "mems", "extra")}
    return parts | {"optimizer": {"state": saved["optimizer"]["state"], "step": steps}}


def fingerprint(saved: Saved) -> str:
    return digest(trained_parts(saved))[:16]


def snapshot(value: Any, name: str = "state") -> Any:
    """A copy on the CPU that training cannot change, made of what torch.load(weights_only=True) accepts."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        copy = {snapshot(key, name): snapshot(item, f"{name}.{key}") for key, item in value.items()}
        return type(value)(copy) if type(value) in (Counter, OrderedDict) else copy  # torch loads these two as well
    if isinstance(value, list | tuple):
        items = [snapshot(item, name) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str, torch.dtype):
        return value
    raise Refusal(
        f"{name} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "Use numbers, text, lists, dicts and tensors, or give it state_dict() and load_state_dict()."
    )


def check_finite(saved: Saved) -> None:
    for name, leaf in leaves({key: saved[key] for key in ("model", "optimizer", "mems")}):
        is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point() and leaf.numel()
        if is_float and not all(bound.isfinite() for bound in leaf.aminmax()):
            raise NotFinite(
                f"the state at step {saved['step']} was not saved: {name} is not finite. "
                "Earlier checkpoints are untouched"
            )


def write(saved: Saved, path: Path) -> None:
    check_finite(saved)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            torch.save({**saved, "checksum": digest(saved)}, file)
    except (OSError, RuntimeError) as error:
        cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch wraps it
        raise Failure(
            f"step {saved['step']} could not be saved: {cause}. Earlier checkpoints are whole. {remedy(cause, path)}"
        ) from None


def remedy(error: BaseException, path: Path) -> str:
    """What to tell the user after an error in writing a run's file."""
    if getattr(error, "errno", None) in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EISDIR):
        return f"Make {path} writable, then resume."
    return f"Free some disk space for {path}, then resume."


def load(path: Path) -> Any:
    """Whatever plain data the file holds. Tensors are memory-mapped, and so read only when they are used."""
    with open(path, "rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        if is_zip and os.fspath(path).isprintable():  # torch maps a file by its name, which must be UTF-8
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return torch.load(file, map_location="cpu", weights_only=True)


def _is_damage(path: Path, error: Exception) -> bool:
    """Whether the file's content caused this error in loading it, and not a lack of memory or a failing disk."""
    of_content = pickle.UnpicklingError, LookupError, TypeError, AttributeError
    if isinstance(error, of_content) or "PytorchStreamReader" in str(error):
        return True
    with open(path, "rb") as file:
        while file.read(2**24):  # a failing disk raises OSError here, which read() reports as such
            pass
        try:
            return zipfile.ZipFile(file).testzip() is not None  # each part has a CRC
        except Exception:  # a damaged file can fail in any way
            return True


@lru_cache(maxsize=16)
def verify(path: Path, stamp: tuple[int, ...]) -> None:
    """Raise unless the file is intact. Cached, because a script may set a run up several times.

    `stamp` is only a part of the cache's key: it changes when the file does.
    """
    try:
        saved = load(path)
        version, checksum = saved["format"], saved.pop("checksum", None)
        intact = checksum == digest(saved)
        as_earlier = (digest(saved | {"format": n}) for n in range(1, FORMAT))
        only_version_is_damaged = not intact and checksum in as_earlier
    except Exception as error:
        if _is_damage(path, error):
            raise Damaged(f"{path} is damaged, or is no samebits checkpoint ({type(error).__name__})") from None
        raise Refusal(
            f"{path} looks whole, but cannot be loaded now ({located(error)}). Try again; if that fails too, move its "
            "folder away, and the checkpoint before it is used."
        ) from None
    if isinstance(version, int) and version > FORMAT and not only_version_is_damaged:
        raise Refusal(f"{path} has format {version}, and this samebits reads up to format {FORMAT}. Upgrade samebits.")
    if not intact:
        raise Damaged(f"{path} is damaged: its checksum does not match")


def read(path: Path) -> Saved:
    try:
        stat = os.stat(path)
        verify(path, (stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns))
        return in_present_format(load(path))
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{path} does not exist") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}. Check its permissions and its disk.") from None


def in_present_format(saved: Saved) -> Saved:
    """Also for an export's options.json."""
    if saved["format"] < FORMAT:
        from ..stored.migrate import migrate

        saved = migrate(saved)
    return with_present_flags(saved)


def in_folder(logdir: Path) -> dict[int, Path]:
    """step -> checkpoint folder, oldest first."""
    folders = [path for path in logdir.glob("checkpoint-*") if CHECKPOINT.fullmatch(path.name) and path.is_dir()]
    return dict(sorted((int(folder.name.partition("-")[2]), folder) for folder in folders))


def all_good(logdir: Path) -> Iterator[Saved]:
    """Oldest first."""
    for folder in in_folder(logdir).values():
        with suppress(Damaged):
            yield read(folder / "state.pt")


def newest_good(logdir: Path) -> tuple[Path, Saved, dict[Path, str]] | None:
    """The file, its content, and what is wrong with each newer one. None if the folder has no checkpoint."""
    damaged: dict[Path, str] = {}
    for folder in reversed(in_folder(logdir).values()):
        try:
            return folder / "state.pt", read(folder / "state.pt"), damaged
        except Damaged as error:
            damaged[folder] = str(error)
    if damaged:
        found = "; ".join(damaged.values())
        raise Refusal(f"no good checkpoint in {logdir}: {found}. Restore one, or start in another --logdir.")
    return None

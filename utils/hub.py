"""Finding a pretrained model's files, in a folder or on the Hugging Face hub."""

import functools
import logging
import os
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType

from .errors import Refusal, require

SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
WEIGHTS = "model*.safetensors", "pytorch_model*.bin"  # transformers opens the second kind with weights_only=True

# On CUDA, transformers would download kernels and run them. It reads this whenever it loads a model, so it holds
# whoever imports transformers, and whenever: peft, a user's model file, or a script before it imports train.py.
os.environ.setdefault("USE_HUB_KERNELS", "0")


def import_transformers(purpose: str = "--base_model") -> ModuleType:
    """Without its progress bars and advice, which would bury our own lines."""
    transformers = require("transformers", "hf", purpose)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.ERROR)
    return transformers


@functools.cache
def import_bitsandbytes(part: str, purpose: str) -> ModuleType:
    """With `kernels` hidden. On a CPU with AVX-512 BF16, the import would download a kernel that we never call."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing that
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # importing it now fails
    try:
        return require(f"bitsandbytes.{part}", "hf", purpose)
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


def check_name(path: Path | str, what: str) -> None:
    """The libraries under transformers pass paths on as UTF-8."""
    try:
        str(path).encode()
    except UnicodeEncodeError:
        raise Refusal(
            f"{what}: transformers cannot use {path}, whose name is not UTF-8. Name another folder."
        ) from None


def weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in WEIGHTS)), [])


def is_adapter(folder: Path) -> bool:
    return os.path.isfile(folder / "adapter_config.json")


def locate(o: Namespace) -> Path:
    """download(), which also sets o.model_revision to the commit."""
    folder, o.model_revision = download(o)
    return folder


def download(o: Namespace) -> tuple[Path, str | None]:
    """The folder of --base_model, and its commit if it is from the hub."""
    folder, revision = Path(o.base_model), o.model_revision
    check_name(folder, "--base_model")
    if not folder.is_dir():
        snapshot = require("huggingface_hub", "hf", "--base_model").snapshot_download
        if not sys.stderr.isatty():
            require("huggingface_hub.utils", "hf", "--base_model").disable_progress_bars()
        try:
            for weights in WEIGHTS:
                wanted = {"allow_patterns": [*SMALL_FILES, weights], "ignore_patterns": ["*/*"]}
                folder = Path(snapshot(o.base_model, revision=revision, **wanted))
                revision = folder.name
                if weight_files(folder):
                    break
        except Exception as error:  # the hub, the network and the disk each have their own
            raise Refusal(
                f"--base_model={o.base_model} is no folder, and the hub says: {first_line(error)} "
                "Check the name, --model_revision and the connection; a gated model needs HF_TOKEN."
            ) from None
    if is_adapter(folder) and not weight_files(folder):
        raise Refusal(f"--base_model={o.base_model} is a peft adapter. Give --init_from={folder} in its place.")
    if not ((folder / "config.json").exists() and weight_files(folder)):
        raise Refusal(
            f"--base_model={o.base_model} lacks config.json or model.safetensors. Name a folder that "
            "save_pretrained or --export wrote; a run's folder goes to --init_from."
        )
    return folder, revision


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def unreadable(o: Namespace, error: Exception) -> Refusal:
    remedy = (
        "If you trust its code, add --trust_remote_code" if "trust_remote_code" in str(error) else "Check its files"
    )
    return Refusal(f"--base_model={o.base_model} cannot be loaded: {first_line(error)} {remedy}.")

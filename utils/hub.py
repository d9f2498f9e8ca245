"""Finding a pretrained model's files, in a folder or on the Hugging Face hub."""

import functools
import logging
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from .errors import Refusal, located, require

UNNAMED = "(unnamed)"  # the --base_model of an adapter that does not name its base
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
WEIGHTS = "model*.safetensors", "pytorch_model*.bin"  # transformers opens the second kind with weights_only=True


def import_transformers(purpose: str = "--base_model") -> ModuleType:
    """Without its progress bars and advice, which would bury our own lines."""
    transformers = require("transformers", "hf", purpose)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity(logging.ERROR)
    return transformers


@functools.cache
def import_bitsandbytes(part: str, purpose: str) -> ModuleType:
    """With the `kernels` package hidden, or a CPU with AVX-512 BF16 would download a kernel that we never call."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing that
    kernels = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]  # importing it now fails
    try:
        return require(f"bitsandbytes.{part}", "hf", purpose)
    finally:
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels


@contextmanager
def refusing(problem: str, remedy: str) -> Iterator[None]:
    """Any error becomes a refusal: the libraries, the network and a model's own code each raise their own kinds."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"{problem}: {located(error).rstrip('.')}. {remedy}.") from error


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def check_name(path: Path | str, what: str) -> None:
    """The libraries under transformers pass paths on as UTF-8. Python keeps any other byte as a surrogate."""
    if re.search("[\ud800-\udfff]", str(path)):
        raise Refusal(f"{what}: transformers cannot use {path}, whose name is not UTF-8. Name another folder.")


def weight_files(folder: Path) -> list[Path]:
    for pattern in WEIGHTS:
        if files := sorted(folder.glob(pattern)):
            return files
    return []


def is_adapter(folder: Path) -> bool:
    return os.path.isfile(folder / "adapter_config.json")


def download(o: Namespace) -> tuple[Path, str | None]:
    """The folder of --base_model, and its commit if it is from the hub."""
    if o.base_model == UNNAMED:
        raise Refusal("the adapter does not name its base. Give it as --init_from, and the base as --base_model.")
    folder, revision = Path(o.base_model), o.model_revision
    check_name(folder, "--base_model")
    if not folder.is_dir():
        folder = _fetch(o.base_model, revision)
        revision = folder.name
    if is_adapter(folder) and not weight_files(folder):
        raise Refusal(f"--base_model={o.base_model} is a peft adapter. Give --init_from={folder} in its place.")
    if not ((folder / "config.json").exists() and weight_files(folder)):
        raise Refusal(
            f"--base_model={o.base_model} lacks config.json or model.safetensors. Name a folder that "
            "save_pretrained or --export wrote; a run's folder goes to --init_from."
        )
    return folder, revision


def _fetch(name: str, revision: str | None) -> Path:
    """A model's folder in the hub's cache, named after its commit. Pickled weights only if it has no others."""
    snapshot = require("huggingface_hub", "hf", "--base_model").snapshot_download
    if not sys.stderr.isatty():
        require("huggingface_hub.utils", "hf", "--base_model").disable_progress_bars()
    remedy = "Check the name, --model_revision and the connection; a gated model needs HF_TOKEN"
    with refusing(f"--base_model={name} is no folder, and the hub says", remedy):
        for weights in WEIGHTS:
            wanted = [*_SMALL_FILES, weights]
            folder = Path(snapshot(name, revision=revision, allow_patterns=wanted, ignore_patterns=["*/*"]))
            revision = folder.name
            if weight_files(folder):
                break
    return folder


def load(auto_class: str, folder: Path, o: Namespace, **settings: Any) -> Any:
    """from_pretrained() of one of transformers' classes, such as AutoConfig."""
    loader = getattr(import_transformers(), auto_class)
    remedy = "Check its files or, if it has custom code that you trust, add --trust_remote_code"
    with refusing(f"--base_model={o.base_model} cannot be loaded", remedy):
        return loader.from_pretrained(folder, trust_remote_code=o.trust_remote_code, **settings)

"""Which of the imported Python files are not a library's."""

import functools
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]  # the folder of train.py

# Modules that libraries generate in temporary folders or caches, and libraries that may be built from a checkout.
_OF_LIBRARIES = "torch", "triton", "numpy", "transformers", "transformers_modules", "_remote_module_non_scriptable"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.cache
def source_file(name: str) -> Path | None:
    """The path of samebits' or a user's file. None for the standard library, an installed one, or no file at all."""
    # Judged by the name, without asking the disk: there are thousands. samebits itself may be in site-packages.
    is_installed = any(folder in name.removeprefix(_OURS) for folder in ("site-packages", "dist-packages"))
    if is_installed or name.startswith(_STANDARD_LIBRARY) or not name.endswith(".py"):
        return None
    return Path(name).resolve()


def user_modules() -> dict[str, Path]:
    """Module name -> file, for all that is imported by now and is no library."""
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _OF_LIBRARIES:
            continue
        file = getattr(module, "__dict__", {}).get("__file__")  # getattr would make a lazy module import
        path = source_file(file) if isinstance(file, str) else None
        if path and path.is_file():
            found[name] = path
    return found

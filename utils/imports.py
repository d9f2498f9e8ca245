"""Which of the imported Python files are not a library's."""

import functools
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]  # the folder of train.py

# Modules that libraries generate in temporary folders or caches, and libraries that may be built from a checkout.
_OF_LIBRARIES = "torch", "triton", "numpy", "transformers", "transformers_modules", "_remote_module_non_scriptable"


@functools.cache
def source_file(name: str) -> Path | None:
    """The path of samebits' or a user's file. None for the standard library, an installed one, or no file at all."""
    path = Path(name).resolve()
    is_ours = path.parent == ROOT or path.is_relative_to(ROOT / "utils")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_standard = path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())
    if path.suffix == ".py" and (is_ours or not (is_installed or is_standard)):
        return path
    return None


def user_modules() -> dict[str, Path]:
    """Module name -> file, for all that is imported by now and is no library."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")  # getattr would wake a lazy module
        if isinstance(file, str) and name.partition(".")[0] not in _OF_LIBRARIES:
            path = source_file(file)
            if path and path.is_file():
                found[name] = path
    return found

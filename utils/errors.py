"""The logger, and the two kinds of error that the command line reports without a traceback."""

import importlib
import logging
import shlex
import sysconfig
import traceback
from importlib import metadata
from pathlib import Path
from types import ModuleType

log = logging.getLogger("samebits")


class Refusal(ValueError):
    """Bad options, input or checkpoint (exit code 2). The message gives the cause and the remedy."""


class Failure(RuntimeError):
    """A run could not go on, for a reason outside the code, such as a full disk (exit code 1)."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Refusal(f"{purpose} needs {module} ({error}). {how_to_install(extra)}") from None


def how_to_install(extra: str) -> str:
    """The name samebits is not ours on PyPI, so pip is never asked for it."""
    installed = next(iter(metadata.distributions(name="samebits")), None)
    if __package__ == "utils" or not installed:
        return f"In the samebits checkout, run: pip install '.[{extra}]'"
    requirements = (line.partition(";") for line in installed.requires or ())
    packages = [package.strip() for package, _, marker in requirements if marker.endswith(f'extra == "{extra}"')]
    return f"Run: pip install {shlex.join(packages)}"


def located(error: Exception) -> str:
    """The error on one line, with the last place in its traceback that is in the user's own code."""
    not_users = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent), "<"
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if not frame.filename.startswith(not_users)]
    place = f" ({users[-1].filename}, line {users[-1].lineno})" if users else ""
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message}{place}"

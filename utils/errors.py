"""The two kinds of error that the command line reports without a traceback."""

import importlib
from types import ModuleType


class Refusal(ValueError):
    """Bad options, input or checkpoint (exit code 2). The message gives the cause and the remedy."""


class Failure(RuntimeError):
    """A run could not go on, for a reason outside the code, such as a full disk (exit code 1)."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Refusal(
            f"{purpose} needs {module} ({error}). In the samebits checkout, run: pip install '.[{extra}]'"
        ) from None

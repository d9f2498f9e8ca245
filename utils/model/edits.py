"""Whether the user has edited the plain loss or attention. If so, its fast equivalent must not run in its place."""

import ast
import hashlib
from typing import Any

from ..imports import SOURCE
from . import attention, loss

# _digest() of the functions that the tests show equal to their fast twins, and of logits_loss.
_PLAIN_LOSS = "87a211d11dc49295"
_RELATIVE_ATTENTION = "f5ecada3fe8f5b80"
_LOGITS_LOSS = "c9801497cd377361"


def plain_loss_is_edited() -> bool:
    """Judged by its code. A trial on some inputs would miss an edit that acts only on rare tokens or late steps."""
    return _digest(loss.plain_loss) != _PLAIN_LOSS


def logits_loss_is_edited() -> bool:
    return _digest(loss.logits_loss) != _LOGITS_LOSS


def relative_attention_is_edited() -> bool:
    return _digest(attention.relative_attention) != _RELATIVE_ATTENTION


def _digest(function: Any) -> str | None:
    """Of the function's body, without comments and docstring. None if it is no `def` in a file."""
    source = getattr(function, "__globals__", {}).get(SOURCE, "")  # the file may have been edited since
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.lineno == function.__code__.co_firstlineno:
            body = node.body[1:] if ast.get_docstring(node) else node.body
            return hashlib.sha256("\n".join(map(ast.unparse, body)).encode()).hexdigest()[:16]
    return None

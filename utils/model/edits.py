"""Whether the user has edited the plain loss or attention. If so, its fast equivalent must not run in its place."""

import ast
import functools
import hashlib

from ..imports import SOURCE
from . import attention, loss

# _digest() of the functions that the tests show equal to their fast twins, and of logits_loss.
_UNEDITED = {
    "plain_loss": (loss, "87a211d11dc49295"),
    "logits_loss": (loss, "c9801497cd377361"),
    "relative_attention": (attention, "f5ecada3fe8f5b80"),
}


def is_edited(name: str) -> bool:
    """Judged by its code. A trial on some inputs would miss an edit that acts only on rare tokens or late steps."""
    module, digest = _UNEDITED[name]
    function = getattr(module, name)
    source = getattr(function, "__globals__", {}).get(SOURCE)  # the file may have been edited since
    return not source or _digest(source, function.__code__.co_firstlineno) != digest


@functools.cache
def _digest(source: bytes, line: int) -> str | None:
    """Of the body of the `def` on that line, without comments and docstring."""
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef) and node.lineno == line:
            body = node.body[1:] if ast.get_docstring(node) else node.body
            return hashlib.sha256("\n".join(map(ast.unparse, body)).encode()).hexdigest()[:16]
    return None

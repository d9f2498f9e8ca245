"""chunked_loss is a fast twin of plain_loss. Once plain_loss is edited, it is not, and must give way."""

import ast
import hashlib
import inspect
import textwrap

from . import loss

_UNEDITED = "87a211d11dc49295"  # _digest() of the plain_loss that the tests show equal to chunked_loss


def plain_loss_is_edited() -> bool:
    """Judged by its code. A trial on some inputs would miss an edit that acts only on rare tokens or late steps."""
    return _digest() != _UNEDITED


def _digest() -> str | None:
    """Of plain_loss's body, without comments and docstring. None if something else has taken its place."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(loss.plain_loss.__code__))).body
    except (AttributeError, OSError, SyntaxError, ValueError):
        return None
    if not isinstance(function, ast.FunctionDef):
        return None
    body = function.body[1:] if ast.get_docstring(function) else function.body
    return hashlib.sha256("\n".join(map(ast.unparse, body)).encode()).hexdigest()[:16]

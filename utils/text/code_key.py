"""A hash of the code that turns files into tokens. The cache's keys include it, so an edit tokenizes anew."""

import functools
import hashlib
import itertools
import os
import re
import sys
from pathlib import Path

from ..imports import ROOT, source_file, sources, user_modules

# Parts of samebits that no token depends on. Neither they nor their imports are hashed.
_UNRELATED = "train.py", "globals.py", "utils/text/batches.py", "utils/config/", "utils/model/", "utils/run/"
_UNRELATED_PATHS = tuple(f"{ROOT}/{part}" for part in _UNRELATED)
_IMPORT = re.compile(r"^ *(?:from (?P<dots>\.*)(?P<module>[\w.]*) )?import (?P<names>\([^)]*\)|[^#\n]+)", re.MULTILINE)


def code_key(*modules: str) -> str:
    """A hash of these modules' source, and of all that it imports, inside functions too. Libraries are left out."""
    todo = [source_file(vars(sys.modules[name]).get("__file__", "")) for name in modules]
    imported = user_modules()
    found: dict[Path, bytes] = {}
    while todo:
        related = {path for path in todo if path and not str(path).startswith(_UNRELATED_PATHS)}
        new = sources(related - found.keys(), imported)
        found |= new
        todo = [file for path, source in new.items() for file in _imported_by(path, source)]
    return hashlib.sha256(b"".join(sorted(hashlib.sha256(source).digest() for source in found.values()))).hexdigest()


@functools.cache
def _imported_by(path: Path, source: bytes) -> list[Path | None]:
    """The files are found by name, since most are not imported yet."""
    files = set()
    for dots, module, names in _IMPORT.findall(source.decode(errors="replace")):
        if not dots and (module or names).partition(".")[0] in sys.stdlib_module_names:
            continue
        folders = [str(path.parents[len(dots) - 1])] if dots else [folder or "." for folder in sys.path]
        only_pass_names_on = dots and path.is_relative_to(ROOT / "utils")  # our own __init__.py files
        endings = [".py"] if only_pass_names_on else [".py", "/__init__.py"]
        for name in (module, *(f"{module}.{name}" for name in re.findall(r"[\w.]+", names))):
            files |= {f"{folder}/{name.replace('.', '/')}{end}" for folder, end in itertools.product(folders, endings)}
    return [source_file(file) for file in filter(os.path.isfile, files)]

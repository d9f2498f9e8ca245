"""A hash of the code that turns files into tokens. The cache's keys include it, so an edit tokenizes anew."""

import hashlib
import itertools
import os
import re
import sys
from pathlib import Path

from ..imports import ROOT, source_file, user_modules

# Parts of samebits that no token depends on. Neither they nor their imports are hashed.
_UNRELATED = "train.py", "globals.py", "utils/text/batches.py", "utils/config/", "utils/model/", "utils/run/"
_UNRELATED_PATHS = tuple(f"{ROOT}/{part}" for part in _UNRELATED)
_IMPORT = re.compile(r"^ *(?:from (?P<dots>\.*)(?P<module>[\w.]*) )?import (?P<names>\([^)]*\)|[^#\n]+)", re.MULTILINE)
_known: dict[Path, tuple[object, tuple[bytes, list[Path | None]]]] = {}


def code_key(*modules: str) -> str:
    """A hash of these modules' source, and of all that it imports, inside functions too. Libraries are left out."""
    todo = [source_file(vars(sys.modules[name]).get("__file__", "")) for name in modules]
    specs = {path: sys.modules[name].__spec__ for name, path in user_modules().items()}
    hashes = {}
    while todo:
        path = todo.pop()
        if path and path not in hashes and not str(path).startswith(_UNRELATED_PATHS):
            hashes[path], imported = _as_imported(path, specs.get(path))
            todo += imported
    return hashlib.sha256(b"".join(sorted(hashes.values()))).hexdigest()


def _as_imported(path: Path, spec: object) -> tuple[bytes, list[Path | None]]:
    """An edit during a process takes effect only with a reload, which gives the module a new spec."""
    if path not in _known or _known[path][0] is not spec:
        _known[path] = spec, _read(path)
    return _known[path][1]


def _read(path: Path) -> tuple[bytes, list[Path | None]]:
    """A file's hash, and the files that it imports. They are found by name, since most are not imported yet."""
    source = path.read_bytes()
    files = set()
    for dots, module, names in _IMPORT.findall(source.decode(errors="replace")):
        if not dots and (module or names).partition(".")[0] in sys.stdlib_module_names:
            continue
        folders = [str(path.parents[len(dots) - 1])] if dots else [folder or "." for folder in sys.path]
        only_pass_names_on = dots and path.is_relative_to(ROOT / "utils")  # our own __init__.py files
        endings = [".py"] if only_pass_names_on else [".py", "/__init__.py"]
        for name in (module, *(f"{module}.{name}" for name in re.findall(r"[\w.]+", names))):
            files |= {f"{folder}/{name.replace('.', '/')}{end}" for folder, end in itertools.product(folders, endings)}
    return hashlib.sha256(source).digest(), [source_file(file) for file in filter(os.path.isfile, files)]

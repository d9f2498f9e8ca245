"""The code that a run is made of: samebits' own files, and each file of the user's that it imports."""

import hashlib
from pathlib import Path
from typing import Any

from ..imports import NAMED_FILE, ROOT, sources, user_modules


def own_files() -> list[Path]:
    return sorted([ROOT / "train.py", ROOT / "globals.py", *ROOT.glob("utils/**/*.py"), *ROOT.glob("utils/**/*.yaml")])


def named_files() -> dict[str, Path]:
    """Name in a run's code/ -> file. The names keep the packages' layout, so that the copies can be imported."""
    files = {str(path).removeprefix(f"{ROOT}/"): path for path in own_files()}
    ours = set(files.values())
    for module, path in user_modules().items():
        if path in ours:
            continue
        name = _name_of_copy(module, path)
        while files.setdefault(name, path) != path:  # such as a script of the user's that is called train.py too
            name = f"user/{name}"
    return files


def _name_of_copy(module: str, path: Path) -> str:
    """The module a.b, in /home/me/a/b.py, is copied to a/b.py."""
    if path.is_relative_to(ROOT):
        return path.relative_to(ROOT).as_posix()
    if module.startswith(NAMED_FILE):
        module = module.partition(".")[2]
    depth = 1 + module.count(".")
    if path.name == "__init__.py":
        depth += 1
    return "/".join(path.parts[-depth:])


def _contents(files: dict[str, Path]) -> dict[str, bytes]:
    """Name -> what this process runs. A preset is read anew by each run."""
    python = sources({path for path in files.values() if path.suffix == ".py"})
    return {name: python[path] if path in python else path.read_bytes() for name, path in files.items()}


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def note(environment: dict[str, Any]) -> list[str]:
    """Add the files that the environment does not list yet, and return their names."""
    hashes = environment.setdefault("code", {})
    paths = environment.setdefault("code_paths", {})
    new = {name: path for name, path in named_files().items() if name not in hashes}
    hashes |= {name: short_hash(content) for name, content in _contents(new).items()}
    paths |= {name: str(path) for name, path in new.items() if not path.is_relative_to(ROOT)}
    return list(new)


def copy(folder: Path, files: dict[str, Path] | None = None) -> None:
    """Copy into the folder the files that it lacks."""
    for name, content in _contents(files or named_files()).items():
        target = folder / name
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)


def latest_copy(folders: list[Path], name: str) -> Path | None:
    return next((folder / name for folder in reversed(folders) if (folder / name).is_file()), None)


def unlike_copies(folders: list[Path], more: dict[str, Path]) -> dict[str, Path]:
    """Which of the run's files, and of `more`, differ from their latest copy. `folders` has the oldest first."""
    files = {name: path for name, path in more.items() if path.is_file()} | named_files()
    unlike = {}
    for name, content in _contents(files).items():
        copied = latest_copy(folders, name)
        if not (copied and copied.read_bytes() == content):
            unlike[name] = files[name]
    return unlike


def without(environment: dict[str, Any]) -> dict[str, Any]:
    """The environment without what note() has added."""
    return {key: value for key, value in environment.items() if key not in ("code", "code_paths")}

"""Which of the imported Python files are not a library's, and the source that each had when it was imported."""

import functools
import itertools
import os
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .errors import Refusal

ROOT = Path(__file__).resolve().parents[1]  # the folder of train.py
SOURCE = "__samebits_source__"  # in a module: the bytes that it was run from
NAMED_FILE = "_samebits_"  # a FILE.py that an option names is imported as a package whose name begins so

# Modules that libraries generate in temporary folders or caches, and libraries that may be built from a checkout.
_OF_LIBRARIES = "torch", "triton", "numpy", "transformers", "transformers_modules", "_remote_module_non_scriptable"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
loading: list[str] = []  # the file or module of the user's that an option is importing
promised: dict[Path, bytes] = {}  # files that were hashed or copied before they were imported, in this launch
pinned: dict[Path, bytes] = {}  # in a sweep's cell: the source that each file had when the sweep began


def read_source(path: Path) -> bytes:
    return pinned[path] if path in pinned else path.read_bytes()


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
    for name in itertools.filterfalse(_is_library, list(sys.modules)):
        names = getattr(sys.modules.get(name), "__dict__", {})  # any other getattr would make a lazy module import
        path = source_file(names["__file__"]) if isinstance(names.get("__file__"), str) else None
        if path and (SOURCE in names or path.is_file()):
            found[name] = path
    return found


@functools.cache
def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _OF_LIBRARIES


def package_of(file: str) -> str:
    return f"{NAMED_FILE}{zlib.crc32(os.fsencode(os.path.abspath(file))):08x}"


def forget_named_files(keep: Callable[[str], bool]) -> None:
    """Those packages that are not to be kept, with the neighbours that they have imported."""
    for name in list(sys.modules):  # a copy: another thread may be importing, as the saver's does
        if name.startswith(NAMED_FILE) and not keep(name.partition(".")[0]):
            del sys.modules[name]


def sources(paths: set[Path], modules: dict[str, Path] | None = None) -> dict[Path, bytes]:
    """The source that runs, whatever the disk has by now. If a file is yet to be imported, it will run this source.

    `modules` is user_modules(), which takes a while.
    """
    modules = modules or user_modules()
    found = {}
    for name, path in sorted(modules.items(), key=lambda item: item[0] == "__main__"):  # of two, the last one counts
        if path in paths:
            found[path] = _source_of(sys.modules[name], path)
    for path in paths - found.keys() - promised.keys():
        promised[path] = read_source(path)
    return {path: found[path] if path in found else promised[path] for path in paths}


def _source_of(module: ModuleType, path: Path) -> bytes:
    """The source that it was imported from. Or its file, if that is unknown or a notebook has patched the module."""
    kept = vars(module).get(SOURCE)
    is_edited = path.is_file() and path.stat().st_ctime > _start_of_process()
    if is_edited and (source := path.read_bytes()) != kept:
        from .stale import runs

        if kept is None and not runs(module, source):
            raise Refusal(
                f"{path} is not the code that was imported: it was edited before samebits could read it, so a run "
                "cannot record its code. Start Python again, or importlib.reload() the module."
            )
        if kept is None or not runs(module, kept):  # as after %autoreload
            vars(module)[SOURCE] = source
    elif kept is None:
        vars(module)[SOURCE] = path.read_bytes()
    return vars(module)[SOURCE]


@functools.cache
def _start_of_process() -> float:
    """0 if the system does not tell. Linux rounds it down to a tick, so this is the end of that tick."""
    with suppress(OSError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19]) + 1
        return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
    return 0


class _Loader(SourceFileLoader):
    """Reads the file once, runs that source, and leaves it in the module."""

    @functools.cached_property
    def source(self) -> bytes:
        path = Path(self.path).resolve()
        return promised.pop(path) if path in promised else read_source(path)

    def get_data(self, path: str) -> bytes:
        return self.source if path == self.path else super().get_data(path)

    def path_stats(self, path: str) -> dict[str, int]:
        """A .pyc is used if it has these numbers. The time, in seconds, would hide a second edit within one."""
        return {"mtime": zlib.crc32(self.source), "size": len(self.source)}

    def get_code(self, fullname: str) -> CodeType | None:
        code = super().get_code(fullname)  # after a SyntaxError, a reloaded module still has its old source
        if fullname in sys.modules:
            vars(sys.modules[fullname])[SOURCE] = self.source
        return code


class _SourceFinder:
    """Finds what Python would, and has _Loader run it unless it is a library's."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if type(spec.loader) is SourceFileLoader and not _is_library(name) and source_file(spec.loader.path):
                    spec.loader = _Loader(name, spec.loader.path)
                return spec
        return None


def keep_sources() -> None:
    """Of the modules that are imported already, and of all later ones."""
    sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__name__ != "_SourceFinder"]  # a reload's
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _SourceFinder())
    for name, path in user_modules().items():
        with suppress(Refusal, OSError):  # a run will refuse it, unless it is reloaded first
            _source_of(sys.modules[name], path)

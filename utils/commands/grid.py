"""The cells of a sweep: each one's options and folder, and the record from which the sweep goes on."""

import itertools
import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .. import lock, ownership
from ..config import parse
from ..config.code import CODE, give_again, is_code
from ..config.flags import BUDGETS, COMMANDS, FLAGS, NO_RESULT, OF_REPORTS, ONE_LAUNCH
from ..config.options import Args, Options, merge, recorded, refuse
from ..errors import Refusal
from ..files import read_json, write_text
from ..ownership import SWEEP
from ..run import checkpoint, record
from ..run.advice import as_typed
from ..run.claim import LOCK
from ..run.options import args_of

# Of the options that hold for one launch, these reach each cell.
_PASSED_ON = "trust_remote_code", "stop_at_step", "profile", "local"
_OF_A_SWEEP = *_PASSED_ON, *OF_REPORTS, "sweep", "config", "logdir", "resume", "stop_after_minutes"
_LONGEST_VALUE, _LONGEST_NAME = 40, 200  # in a folder's name


class Cell(NamedTuple):
    folder: Path
    args: Args

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def identity(self) -> Options:
        """The options that its results depend on, unless they have their defaults."""
        options = recorded(self.args).items()
        return {name: value for name, value in options if name not in NO_RESULT and value != FLAGS[name].default}


def given_to(args: Args, logdir: Path) -> tuple[Options, Options]:
    """The flags and the grid. As in a run, --resume inherits those that it does not give."""
    flags = {name: value for name, value in vars(args).items() if name not in args.from_config}
    if others := [f"--{name}" for name in ONE_LAUNCH if name not in _OF_A_SWEEP and getattr(args, name)]:
        raise Refusal(f"{', '.join(others)}: that is for a single run, and not for a sweep. Leave it out.")
    stored = _read(logdir) if args.resume else {}
    if not (args.sweep or stored):
        raise Refusal(f"{logdir} holds a sweep. Add --resume to go on with it, or give another --logdir.")
    if not args.sweep and (axes := [f"--{name}" for name in flags if name in stored["grid"]]):
        raise Refusal(f"{', '.join(axes)}: the grid sets that. Leave it out, or give --sweep again.")
    return merge(stored.get("flags", {}), flags), args.sweep or stored["grid"]


def cells_of(flags: Options, grid: Options, launch: Args, logdir: Path) -> list[Cell]:
    """Every combination, with the last axis changing fastest. `launch` is what this command has given itself."""
    for axis in grid:
        if axis in (*ONE_LAUNCH, *COMMANDS) and axis != "config":
            raise Refusal(f"--sweep: {axis} holds for a whole command, and cannot differ between its runs.")
    cells, problems = [], list[str]()
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        args = args_of(_flags_at(point, flags, problems), problems)
        refuse(list(dict.fromkeys(problems)))
        _check_code_is_named(args, launch, grid)
        for name in set(ONE_LAUNCH) - {"config"}:
            vars(args).pop(name, None)
        vars(args).update({name: getattr(launch, name) for name in _PASSED_ON})
        args.threads = args.threads or 1
        cells.append(Cell(logdir / _name(point, grid), args))
    return cells


def _flags_at(point: Options, flags: Options, problems: list[str]) -> Options:
    options = {axis: value for axis, value in point.items() if "." not in axis}
    converted = parse.converted(options, "--sweep", problems)
    if not problems and (others := sorted(options.keys() - FLAGS.keys())):
        problems.append(f"--sweep: {', '.join(others)} is another trainer's name. Give ours, as --help has it")
    flags = merge(flags, converted)
    for axis in point.keys() - options.keys():  # such as model_args.width, beside the fields that are given
        name, _, field = axis.partition(".")
        fields = (getattr(args_of(flags, []), name) or {}) | {field: point[axis]}
        flags |= parse.converted({name: fields}, "--sweep", problems)
    return flags


def _check_code_is_named(cell: Args, launch: Args, grid: Options) -> None:
    """Code never runs because the sweep's record names it."""
    again = set()
    for name in CODE:
        value = getattr(cell, name)
        is_from_grid = name in grid or ("config" in grid and name in cell.from_config)
        is_named = launch.sweep if is_from_grid else getattr(launch, name) == value
        if is_code(value) and not is_named:
            again.add(f"--sweep={json.dumps(grid)}" if is_from_grid else f"--{name}={value}")
    if again:
        raise Refusal(give_again(sorted(again), launch.logdir))


def _name(point: Options, grid: Options) -> str:
    """Such as lr=0.01,seed=2. A hash stands for a value that would be too long, or like another."""

    def plain(value: Any) -> str:
        return re.sub(r"[^\w.+-]+", "_", os.path.basename(as_typed(value).rstrip("/")), flags=re.ASCII).strip("_")

    def hashed(value: Any) -> str:
        return f"{zlib.crc32(ascii(value).encode()):08x}"

    def shown(axis: str) -> str:
        text = plain(point[axis])
        is_clear = len(text) <= _LONGEST_VALUE and [plain(value) for value in grid[axis]].count(text) == 1
        return text if is_clear else hashed(point[axis])

    name = ",".join(f"{axis}={shown(axis)}" for axis in point)
    return name if len(name) <= _LONGEST_NAME else hashed(point)


def _read(logdir: Path) -> dict[str, Any]:
    path = logdir / SWEEP
    stored = read_json(path)
    is_whole = all(isinstance(stored.get(key), dict) for key in ("flags", "grid", "cells"))
    if path.exists() and not is_whole:
        raise Refusal(f"{path} is not a sweep's record as samebits writes it. Restore it, or give another --logdir.")
    return stored


def recorded_cells(logdir: Path) -> dict[str, Options]:
    """Folder's name -> identity, for all cells so far. Those of the latest grid come first, in its order."""
    return _read(logdir).get("cells", {})


def all_but_length(identity: Options) -> str:
    return json.dumps({name: value for name, value in identity.items() if name not in BUDGETS}, sort_keys=True)


def other_lengths(cell: Cell) -> list[Path]:
    """The folders of the cells that differ from this one only in length."""
    logdir, own = cell.folder.parent, all_but_length(cell.identity)
    others = {name: identity for name, identity in recorded_cells(logdir).items() if name != cell.name}
    return [logdir / name for name, identity in others.items() if all_but_length(identity) == own]


def placed(cells: list[Cell], logdir: Path) -> list[Cell]:
    """Each cell under the name that the same run has in the folder already, if it is there."""
    known = recorded_cells(logdir)
    folders = {json.dumps(identity, sort_keys=True): logdir / name for name, identity in known.items()}
    found: dict[str, Cell] = {}
    for cell in cells:
        key = json.dumps(cell.identity, sort_keys=True)
        if key in found:
            raise Refusal(f"--sweep: {found[key].name} and {cell.name} are the same run. Give each value once.")
        if key not in folders and record.has_begun(cell.folder):
            raise Refusal(_is_taken(cell.folder, known.get(cell.name), cell.identity))
        found[key] = cell._replace(folder=folders.get(key, cell.folder))
    if len({cell.name for cell in found.values()}) < len(found):
        raise Refusal(f"two cells would get the same folder in {logdir}. Give another --logdir.")
    return list(found.values())


def _is_taken(folder: Path, was: Options | None, now: Options) -> str:
    if was is None:
        return f"{folder} holds a run that this sweep has not started. Give another --logdir."
    changed = [name for name in was | now if was.get(name) != now.get(name)]
    then = ", ".join(f"--{name}={as_typed(was.get(name, FLAGS[name].default))}" for name in changed)
    return f"{folder} was run with {then}. Keep that, add the option to --sweep, or give another --logdir."


def write_record(logdir: Path, flags: Options, grid: Options, cells: list[Cell]) -> None:
    """The earlier cells stay in it. Other machines may be writing too."""
    kept = {name: value for name, value in recorded(Args(**flags)).items() if name in flags}
    kept.pop("allow_other_bits", None)  # or no later edit would be noticed
    if config := flags.get("config"):
        kept["config"] = os.path.abspath(config) if os.path.isfile(config) else config
    try:
        logdir.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(lock.Busy), lock.held(logdir / LOCK):
                identities = {cell.name: cell.identity for cell in placed(cells, logdir)}
                earlier = {name: each for name, each in recorded_cells(logdir).items() if name not in identities}
                stored = {"format": checkpoint.FORMAT, "flags": kept, "grid": grid, "cells": identities | earlier}
                return write_text(logdir / SWEEP, json.dumps(stored, indent=1) + "\n")
            time.sleep(0.1)
    except OSError as error:
        raise Refusal(f"the sweep's folder cannot be written: {error}. Give another --logdir.") from None


@contextmanager
def noted(logdir: Path, flags: Options, grid: Options) -> Iterator[None]:
    """Record a new sweep at once, so that --resume knows it however early it dies. A refusal undoes that."""
    made = [path for path in (logdir / SWEEP, logdir / LOCK, logdir, *logdir.parents) if not path.exists()]
    if logdir / SWEEP in made:
        write_record(logdir, flags, grid, [])
    try:
        yield
    except Refusal:
        if not recorded_cells(logdir):
            ownership.take_back(made)
        raise

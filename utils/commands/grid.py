"""The cells of a sweep: each one's options and folder, and the record from which the sweep goes on."""

import itertools
import json
import os
import re
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import lock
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


class Cell:
    def __init__(self, folder: Path, args: Args) -> None:
        self.folder, self.args = folder, args
        options = {name: value for name, value in recorded(args).items() if name not in NO_RESULT}
        # What its results depend on, as the record has it.
        self.identity = json.loads(json.dumps({k: value for k, value in options.items() if value != FLAGS[k].default}))


def all_but_length(identity: Options) -> Options:
    return {name: value for name, value in identity.items() if name not in BUDGETS}


def recorded_cells(logdir: Path) -> dict[str, Options]:
    """Folder's name -> identity, for all cells so far. Those of the latest grid come first, in its order."""
    path = logdir / SWEEP
    stored = read_json(path)
    if path.exists() and not all(isinstance(stored.get(key), dict) for key in ("flags", "grid", "cells")):
        raise Refusal(f"{path} is not a sweep's record as samebits writes it. Restore it, or give another --logdir.")
    return stored.get("cells", {})


class Grid:
    """Every combination, with the last axis changing fastest. As in a run, --resume inherits the flags and axes."""

    def __init__(self, launch: Args, logdir: Path) -> None:
        self._launch, self._logdir = launch, logdir
        known = recorded_cells(logdir)
        stored = read_json(logdir / SWEEP) if launch.resume else {}
        if not (launch.sweep or stored):
            raise Refusal(f"{logdir} holds a sweep. Add --resume to go on with it, or give another --logdir.")
        given = {name: value for name, value in vars(launch).items() if name not in launch.from_config}
        self._flags, self._axes = merge(stored.get("flags", {}), given), launch.sweep or stored["grid"]
        for name in (*ONE_LAUNCH, *COMMANDS):
            if name not in _OF_A_SWEEP and getattr(launch, name):
                raise Refusal(f"--{name}: that is for a single run, and not for a sweep. Leave it out.")
            if name in self._axes and name != "config":
                raise Refusal(f"--sweep: {name} holds for a whole command, and cannot differ between its runs.")
        if not launch.sweep and (axes := given.keys() & self._axes):
            raise Refusal(f"--{min(axes)}: the grid sets that. Leave it out, or give --sweep again.")

        self.cells: list[Cell] = []
        for values in itertools.product(*self._axes.values()):
            point = dict(zip(self._axes, values, strict=True))
            self._place(Cell(logdir / self._name(point), self._args_at(point)), known)

    def _args_at(self, point: Options) -> Args:
        problems: list[str] = []
        options = {axis: value for axis, value in point.items() if "." not in axis}
        flags = merge(self._flags, parse.converted(options, "--sweep", problems))
        if not problems and (others := options.keys() - FLAGS.keys()):
            problems.append(f"--sweep: {min(others)} is another trainer's name. Give ours, as --help has it")
        for axis in point.keys() - options.keys():  # such as model_args.width, beside the fields that are given
            name, _, field = axis.partition(".")
            fields = (getattr(args_of(flags, []), name) or {}) | {field: point[axis]}
            flags |= parse.converted({name: fields}, "--sweep", problems)
        args = args_of(flags, problems)
        refuse(list(dict.fromkeys(problems)))

        again = set()  # code never runs because the sweep's record names it
        for name in (name for name in CODE if is_code(getattr(args, name))):
            if name in point or ("config" in point and name in args.from_config):
                if not self._launch.sweep:
                    again.add(f"--sweep={json.dumps(self._axes)}")
            elif getattr(self._launch, name) != getattr(args, name):
                again.add(f"--{name}={getattr(args, name)}")
        if again:
            raise Refusal(give_again(sorted(again), self._logdir))
        for name in set(ONE_LAUNCH) - {"config"}:
            vars(args).pop(name, None)
        vars(args).update({name: getattr(self._launch, name) for name in _PASSED_ON}, threads=args.threads or 1)
        return args

    def _name(self, point: Options) -> str:
        """Such as lr=0.01,seed=2. A hash stands for a value that would be too long, or like another."""
        parts = []
        for axis, value in point.items():
            text, texts = _plain(value), list(map(_plain, self._axes[axis]))
            parts.append(f"{axis}={text if len(text) <= _LONGEST_VALUE and texts.count(text) == 1 else _hash(value)}")
        name = ",".join(parts)
        return name if len(name) <= _LONGEST_NAME else _hash(point)

    def _place(self, cell: Cell, known: dict[str, Options]) -> None:
        """If the same run is in the folder already, it keeps its name."""
        if same := [name for name, identity in known.items() if identity == cell.identity]:
            cell.folder = self._logdir / same[0]
        self._check_is_own(cell, known)
        for other in self.cells:
            if other.identity == cell.identity:
                raise Refusal(f"--sweep: {other.folder} and {cell.folder} are the same run. Give each value once.")
            if other.folder.name == cell.folder.name:
                raise Refusal(f"two cells would get the folder {cell.folder}. Give another --logdir.")
        self.cells.append(cell)

    def _check_is_own(self, cell: Cell, known: dict[str, Options]) -> None:
        was = known.get(cell.folder.name, {})
        if was != cell.identity and record.has_begun(cell.folder):
            changed = [name for name in was | cell.identity if was.get(name) != cell.identity.get(name)]
            its = " ".join(f"--{name}={as_typed(was.get(name, FLAGS[name].default))}" for name in changed)
            raise Refusal(
                f"{cell.folder} holds a run with {its if was else 'another origin'}. Keep its options, "
                "add what differs to --sweep, or give another --logdir."
            )

    def write_record(self, cells: list[Cell]) -> None:
        """The earlier cells stay in it. Other machines may be writing too."""
        flags = {name: value for name, value in recorded(Args(**self._flags)).items() if name in self._flags}
        flags.pop("allow_other_bits", None)  # or no later edit would be noticed
        if config := self._flags.get("config"):
            flags["config"] = os.path.abspath(config) if os.path.isfile(config) else config
        new = {cell.folder.name: cell.identity for cell in cells}
        try:
            self._logdir.mkdir(parents=True, exist_ok=True)
            while True:
                with suppress(lock.Busy), lock.held(self._logdir / LOCK):
                    known = recorded_cells(self._logdir)
                    for cell in cells:  # another command may have begun one of that name since they were placed
                        self._check_is_own(cell, known)
                    earlier = {name: each for name, each in known.items() if name not in new}
                    stored = {"format": checkpoint.FORMAT, "flags": flags, "grid": self._axes, "cells": new | earlier}
                    return write_text(self._logdir / SWEEP, json.dumps(stored, indent=1) + "\n")
                time.sleep(0.1)
        except OSError as error:
            raise Refusal(f"the sweep's folder cannot be written: {error}. Give another --logdir.") from None


def _plain(value: Any) -> str:
    return re.sub(r"[^\w.+-]+", "_", os.path.basename(as_typed(value).rstrip("/")), flags=re.ASCII).strip("_")


def _hash(value: Any) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"

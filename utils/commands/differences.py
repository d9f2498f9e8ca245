"""Explains why a recomputed step may differ from the run's: other code, machine, workers or options."""

import difflib
from pathlib import Path

from .. import g
from ..config.options import Options
from ..run import advice, code, environment, provenance
from ..run.record import Entry
from ..text.sources import listed
from .history import History

_MAX_DIFF = 40  # lines


def file_diff(old: Path, new: Path) -> list[str]:
    """The lines of a unified diff. A missing file counts as empty."""

    def lines(path: Path) -> list[str]:
        return path.read_text(encoding="utf-8", errors="replace").splitlines() if path.is_file() else []

    return list(difflib.unified_diff(lines(old), lines(new), str(old), str(new), n=1, lineterm=""))


class Differences:
    def __init__(self, history: History, overrides: Options) -> None:
        self._history = history
        self._options = " ".join(f"--{name}={advice.as_typed(value)}" for name, value in overrides.items())
        self._machine: dict[str, None] = {}  # used as an ordered set
        self._edits: dict[str, tuple[Path, Path]] = {}  # name -> the run's copy, and the present file
        self._compared_code: list[list[Path]] = []
        self._needed_workers: int | None = None

    def note(self, launch: Entry) -> None:
        """Compare this process with a past launch. Call it once g.state is set up for that launch's steps."""
        self._note_machine(launch["environment"])
        launches = self._history.launches
        copies = provenance.code_copies(self._history.folder, launches[: launches.index(launch) + 1])
        if copies[0].is_dir() and copies not in self._compared_code:
            self._compared_code.append(copies)
            for name, path in code.unlike_copies(copies, {}).items():
                copy = code.latest_copy(copies, name) or copies[0] / name  # a new file has no copy
                self._edits.setdefault(name, (copy, path))

    def _note_machine(self, was: Options) -> None:
        for name, (old, new) in environment.changes(was, g.state.about.environment).items():
            if g.options.portable and name in environment.HARMLESS_IF_PORTABLE:
                continue
            if name == "threads" and any(name in stretch for stretch in g.options.earlier_options or ()):
                continue  # a launch records only its first number
            if name == "workers" and g.options.exact_reduce:
                continue
            if name == "workers":
                self._needed_workers = old
            self._machine[f"{name} {old} → {new}"] = None

    def _findings(self) -> dict[str, str]:
        code = listed(sorted(self._edits), most=5) if self._compared_code else "unknown, as the run has no code/"
        return {"code": code, "machine": ", ".join(self._machine), "options": self._options}

    def report(self) -> list[str]:
        """A line each for code, machine and options, and a diff of the code if that is short."""
        lines = [
            f"{kind}: differs from the run's in {finding}" if finding else f"{kind}: the same"
            for kind, finding in self._findings().items()
        ]
        diff = [f"  {text}" for name in sorted(self._edits) for text in file_diff(*self._edits[name])]
        return lines + diff if len(diff) <= _MAX_DIFF else lines

    def causes(self, step: int) -> str:
        """Why that step may differ, each cause with its remedy."""
        causes = [f"It differs in its {kind}: {finding}" for kind, finding in self._findings().items() if finding]
        if self._edits:
            causes.append(f"The run's code is in {' and '.join(map(str, self._compared_code[-1]))}")
        if n := self._needed_workers:
            launcher = f"torchrun --nproc_per_node={n}" if n > 1 else "python"
            causes.append(f"Without --exact_reduce, the workers matter: for that step, start with {launcher}")
        if not self._history.is_recorded(step):
            causes.append("The run is older than launches.jsonl, so the options or weights of that step are a guess")
        if not g.options.deterministic or g.device.type == "mps":
            causes.append("The run is not deterministic")
        if not causes:
            causes.append(
                f"Code and machine are those of {self._history.folder}: look for a clock, an unseeded generator, "
                "state that a resume has lost, or a script's changes"
            )
        return ". ".join(causes) + "."

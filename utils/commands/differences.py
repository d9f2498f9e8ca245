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
            if name != "workers":
                self._machine[f"{name} {old} → {new}"] = None
            elif not g.options.exact_reduce:
                self._needed_workers = old

    def _edited_files(self) -> str:
        if not self._compared_code:
            return "unknown, as the run has no code/"
        return listed(sorted(self._edits), most=5)

    def report(self) -> list[str]:
        """A line each for code, machine and options, and a diff of the code if that is short."""

        def line(kind: str, finding: str, same: str = "the same") -> str:
            return f"{kind}: differs from the run's in {finding}" if finding else f"{kind}: {same}"

        lines = [line("code", self._edited_files())]
        diff = [text for name in sorted(self._edits) for text in file_diff(*self._edits[name])]
        if len(diff) <= _MAX_DIFF:
            lines += [f"  {text}" for text in diff]

        machine = list(self._machine)
        if self._needed_workers:
            machine.append(f"workers {self._needed_workers} → {g.workers.size}")
        same = "the same, as far as --portable needs" if g.options.portable else "the same"
        lines.append(line("machine", ", ".join(machine), same))
        lines.append(line("options", self._options))
        return lines

    def causes(self, step: int) -> str:
        """Why that step may differ, each cause with its remedy."""
        causes = []
        if not self._history.is_recorded(step):
            causes.append("The run is older than launches.jsonl, so the options or weights of that step are a guess")
        if self._options:
            causes.append(f"The run did not have {self._options}")
        if self._needed_workers:
            n = self._needed_workers
            launcher = f"torchrun --nproc_per_node={n}" if n > 1 else "python"
            causes.append(
                f"The run had {n} worker(s) and no --exact_reduce, so its bits depend on that number: "
                f"start this command with {launcher}"
            )
            worker_counts = {launch["workers"] for launch in self._history.launches}
            if len(worker_counts) > 1:
                causes.append("A resume changed the number of workers, so that reproduces only some of the steps")
        if self._machine:
            causes.append(f"The machine is not the run's: {', '.join(self._machine)}")
        if self._edits:
            copies = " and ".join(map(str, self._compared_code[-1]))
            causes.append(f"The code differs in {self._edited_files()}; the run's is in {copies}")
        if not g.options.deterministic or g.device.type == "mps":
            causes.append("The run is not deterministic")
        if not causes:
            causes.append(
                f"Code and machine are those of {self._history.folder}: look for a clock, an unseeded generator, "
                "state that a resume has lost, or a script's changes"
            )
        return ". ".join(causes) + "."

"""How this process differs from the launches whose steps it computes again: in code, machine, workers and options."""

import difflib
from pathlib import Path

from .. import g
from ..config.parse import Options
from ..run import advice, code, environment
from ..text.sources import listed
from .history import History, PastLaunch

_MAX_DIFF = 40  # lines


class Differences:
    def __init__(self, history: History, overrides: Options) -> None:
        self._history = history
        self._options = [f"--{name}={advice.as_typed(value)}" for name, value in overrides.items()]
        self._launch = history.launches[0]
        self._machine: dict[str, None] = {}  # a set, in order
        self._edits: dict[str, tuple[Path | None, Path]] = {}  # name -> the run's copy, and the present file
        self._compared_code: list[list[Path]] = []
        self._needed_workers: int | None = None

    def note(self, launch: PastLaunch) -> None:
        """Once g.state is set up for its steps."""
        self._launch = launch
        then, now = launch.environment, code.without(g.state.about["environment"])
        changes = environment.differences(then, now) if then else {}
        if g.options.portable:
            changes = {name: pair for name, pair in changes.items() if name not in environment.HARMLESS_IF_PORTABLE}
        if "workers" in changes:
            workers, _ = changes.pop("workers")
            self._needed_workers = self._needed_workers if g.options.exact_reduce else workers
        self._machine |= dict.fromkeys(f"{name} {old} → {new}" for name, (old, new) in changes.items())

        if launch.code not in self._compared_code and launch.code[0].is_dir():
            self._compared_code.append(launch.code)
            for name, path in code.unlike_copies(launch.code, {}).items():
                copies = [folder / name for folder in launch.code if (folder / name).is_file()]
                self._edits.setdefault(name, (copies[-1] if copies else None, path))

    def _findings(self) -> dict[str, str]:
        """Of each kind, what differs, or ""."""
        machine = list(self._machine)
        if self._needed_workers:
            machine.append(f"workers {self._needed_workers} → {g.workers.size}")
        edited = listed(sorted(self._edits), most=5) if self._compared_code else "unknown, as the run has no code/"
        return {"code": edited, "machine": ", ".join(machine), "options": " ".join(self._options)}

    def report(self) -> list[str]:
        lines = []
        for kind, finding in self._findings().items():
            same = "the same, as far as --portable needs" if kind == "machine" and g.options.portable else "the same"
            lines.append(f"{kind}: differs from the run's in {finding}" if finding else f"{kind}: {same}")
            if kind == "code":
                lines += [f"  {line}" for line in self._diff()]
        return lines

    def _diff(self) -> list[str]:
        def lines(path: Path | None) -> list[str]:
            return path.read_text(encoding="utf-8", errors="replace").splitlines() if path else []

        diff: list[str] = []
        for name, (copy, path) in sorted(self._edits.items()):
            diff += difflib.unified_diff(lines(copy), lines(path), str(copy or name), str(path), n=1, lineterm="")
        return diff if len(diff) <= _MAX_DIFF else []

    def causes(self, step: int) -> str:
        """Why that step may differ, each with its remedy."""
        found, folder, causes = self._findings(), self._history.folder, []
        if not self._history.is_recorded(step):
            causes.append("The run is older than launches.jsonl, so the options or weights of that step are a guess")
        if found["options"]:
            causes.append(f"The run did not have {found['options']}")
        if self._needed_workers:
            n = self._needed_workers
            launcher = f"torchrun --nproc_per_node={n}" if n > 1 else "python"
            causes.append(
                f"The run had {n} worker(s) and no --exact_reduce, so its bits depend on that number: "
                f"start this command with {launcher}"
            )
            if len({launch.environment.get("workers") for launch in self._history.launches}) > 1:
                causes.append("That gives only the steps of that launch, since its others had another number")
        if self._machine:
            causes.append(f"The machine is not the run's: {', '.join(self._machine)}")
        if self._edits:
            copies = " and ".join(map(str, self._launch.code))
            causes.append(f"The code differs in {found['code']}; the run's is in {copies}")
        if not g.options.deterministic or g.device.type == "mps":
            causes.append("The run is not deterministic")
        if not causes:
            causes.append(
                f"Code and machine are those of {folder}: look for a clock, an unseeded generator, state that a "
                "resume has lost, or a script's changes"
            )
        return ". ".join(causes) + "."

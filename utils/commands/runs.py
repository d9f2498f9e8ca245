"""Reads runs for --compare and --plot, finds what differs between them, and groups their seeds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..config.flags import names as flag_names
from ..config.options import defaults
from ..config.yamlreader import WITH_FIELDS
from ..errors import Refusal
from ..files import read_json
from ..ownership import RECORD, is_run
from ..run import record
from ..run.code import short_hash
from ..run.console import log
from ..run.metrics import Record, read_records
from ..stored.migrate import format_of, with_old_defaults
from .grid import recorded_cells

# The options in which the seeds of one experiment may differ
FREE_AMONG_SEEDS = "seed", "allow_other_bits", *flag_names("Weights & Biases")
ENDED_WELL = "finished", "early_stopped", "evaluated"


class Run(NamedTuple):
    folder: Path
    options: dict[str, Any]  # given and derived
    steps: dict[int, Record]
    evaluations: dict[tuple[int, str], Record]  # by step and split
    launches: list[dict[str, Any]]  # the lines of launches.jsonl
    fork: dict[str, Any]  # if it branched from another run's whole state: that run's `path`, and their last `step`
    derived: set[str]  # the options that no one chose
    has_failed: bool = False  # as only the sweep that ran it knows

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name)

    def valid(self, measure: str) -> dict[int, float]:
        """Step -> the validation split's "loss" or "bits_per_byte", where that is finite."""
        scores = {step: line.get(measure) for (step, split), line in self.evaluations.items() if split == "valid"}
        return {step: score for step, score in scores.items() if score is not None}

    @property
    def status(self) -> str:
        """Without a summary.json, the run is still training, or was killed."""
        return "failed" if self.has_failed else self.json("summary.json").get("status", "unfinished")

    @property
    def last_step(self) -> int:
        return max([*self.steps, *(step for step, _ in self.evaluations)], default=0)

    @property
    def inexact_steps(self) -> list[int]:
        """The steps from which a resume went on with other bits, under --allow_other_bits."""
        return sorted({launch["step"] for launch in self.launches if launch.get("exact") is False})

    @property
    def is_exact(self) -> bool:
        return not self.inexact_steps and self.json("summary.json").get("exact", True)


def read_run(name: str) -> Run:
    folder = Path(name)
    try:
        options, derived = _read_options(folder / "config.yaml")
        lines = [line for _, line in read_records(folder / "metrics.jsonl")]
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise Refusal(
            f"{name} is not a run's folder ({error}). Name one that has config.yaml and metrics.jsonl."
        ) from None
    try:
        launches = record.read(folder)
    except Refusal:
        log.warning(f"{folder / RECORD} cannot be read, so the run's forks and resumes may not be shown in full")
        launches = []

    steps: dict[int, Record] = {}
    for line in lines:
        if "split" not in line:  # an edit may log a second line for a step
            steps[line["step"]] = steps.get(line["step"], {}) | line
    evaluations = {(line["step"], line["split"]): line for line in lines if "split" in line}
    parent = (record.first_with_parent(launches) or {}).get("parent")
    fork = parent if parent and parent["path"] and not parent["weights_only"] else {}
    if fork:  # the fork is reported, so its state file need not show as a differing option
        options.pop("load_state_fn", None)
    return Run(folder, options, steps, evaluations, launches, fork, derived)


def has_results(cell: Path) -> bool:
    """Whether read_run() can read it. A run that is starting writes this file after metrics.jsonl."""
    return (cell / "config.yaml").exists()


def read_runs(names: Sequence[str | Path]) -> list[Run]:
    """A sweep's folder stands for its cells. A run that is named twice keeps its first place."""
    folders: dict[Path, Path] = {}
    for path in map(Path, names):
        cells = [path / name for name in recorded_cells(path) if has_results(path / name)]
        for folder in cells or [path]:
            folders.setdefault(folder.resolve(), folder)
    return [_with_common_steps(read_run(str(folder))) for folder in folders.values()]


def _with_common_steps(run: Run) -> Run:
    """A cell that has branched from a shorter one shares that one's log up to there."""
    sweep, parent = run.folder.absolute().parent, Path(run.fork.get("path", "")).name
    if not (run.fork and {run.folder.name, parent} <= recorded_cells(sweep).keys() and is_run(sweep / parent)):
        return run
    shorter = _with_common_steps(read_run(str(sweep / parent)))
    steps = {step: line for step, line in shorter.steps.items() if step <= run.fork["step"]}
    evaluations = {key: line for key, line in shorter.evaluations.items() if key[0] <= run.fork["step"]}
    options = run.options | {name: value for name, value in shorter.options.items() if name == "init_from"}
    return run._replace(options=options, steps=steps | run.steps, evaluations=evaluations | run.evaluations, fork={})


def _read_options(config: Path) -> tuple[dict[str, Any], set[str]]:
    """Also returns the names of the derived ones."""
    given, _, comments = config.read_text(encoding="utf-8").partition("\n# Derived:\n")
    chosen = yaml.safe_load(given)
    derived = yaml.safe_load("\n".join(line[2:] for line in comments.splitlines())) or {}
    options = chosen | derived
    options = with_old_defaults(options, format_of(config.read_bytes()))
    options = {name: value for name, value in options.items() if value is not None}
    for flag, default in defaults().items():  # a run of an older release lacks the newer flags
        if default is not None and default is not False:
            options.setdefault(flag, default)
    return options, derived.keys() - chosen.keys()


def settings(run: Run) -> dict[str, Any]:
    """Its options, with an entry for each field, such as model_args.width, and with the switches that are off."""
    found: dict[str, Any] = {name: False for name, default in defaults().items() if default is False} | run.options
    del found["allow_other_bits"]  # what came of it is shown as `exact`
    for name in WITH_FIELDS:
        found |= {f"{name}.{field}": value for field, value in (found.pop(name, None) or {}).items()}
    return found


def what_differs(runs: list[Run]) -> dict[Path, dict[str, Any]]:
    """For each run's folder, the settings in which not all agree, and `code` if a file has several versions."""
    found = [settings(run) for run in runs]
    environments = [run.json("environment.json") for run in runs]
    hashes = [each.get("imported_later", {}).get("code", {}) | each.get("code", {}) for each in environments]
    files = sorted({name for each in hashes for name in each})
    edited = [name for name in files if len({each[name] for each in hashes if name in each}) > 1]
    for each, own in zip(found, hashes, strict=True):
        versions = "".join(own.get(name, "") for name in edited)
        each["code"] = f"v{short_hash(versions.encode())[:6]}" if versions else None

    def combinations(names: list[str]) -> int:
        return len({repr([each.get(name) for name in names]) for each in found})

    differing = [name for name in dict.fromkeys(name for each in found for name in each) if combinations([name]) > 1]
    given = {name for each, run in zip(found, runs, strict=True) for name in each.keys() - run.derived}
    chosen = [name for name in differing if name in given]
    # A derived option says nothing new if it follows the chosen ones, as --d_inner follows --d_model.
    names = [name for name in differing if name in chosen or combinations([*chosen, name]) > combinations(chosen)]
    rows = [{name: relative(each.get(name)) for name in names} for each in found]
    return {run.folder: row for run, row in zip(runs, rows, strict=True)}


def relative(value: Any) -> Any:
    """A run records absolute paths."""
    return value.removeprefix(f"{Path.cwd()}/") if isinstance(value, str) else value


def lineage(run: Run) -> dict[str, Any]:
    """What its results depend on beside its last options."""
    launches = run.launches
    return {
        "options before a fork": launches[-1]["options"].get("earlier_options") if launches else None,
        "fork": run.fork.get("step"),
        "data": launches[-1]["data"] if launches else None,
        "code": run.json("environment.json").get("code"),
        "edits": [(launch["step"], launch["code"]) for launch in launches if launch["step"] and launch["code"]],
    }


def all_but_seed(run: Run) -> dict[str, Any]:
    """What two runs must share to count as two seeds of one experiment."""
    options = {name: value for name, value in run.options.items() if name not in FREE_AMONG_SEEDS}
    return lineage(run) | {"options": options}


def by_seed(runs: list[Run]) -> list[list[Run]]:
    """Group the runs that differ only in seed. Each run is in exactly one group, and a group has no seed twice."""
    groups: list[tuple[Any, list[Run]]] = []
    differing = what_differs(runs)
    for run in runs:
        will_go_on = run.status in ("unfinished", "paused", "interrupted")
        own = all_but_seed(run), differing[run.folder].get("code"), will_go_on
        for theirs, group in groups:
            seeds = [other.options.get("seed") for other in group]
            if theirs == own and run.options.get("seed") not in seeds:
                group.append(run)
                break
        else:
            groups.append((own, [run]))
    return [group for _, group in groups]

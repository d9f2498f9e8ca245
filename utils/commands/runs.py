"""Runs as --compare and --plot see them: their options and curves, their forks, and their groups of seeds."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ..config.flags import names as flag_names
from ..config.parse import defaults
from ..errors import Refusal
from ..run.metrics import Record, read_records
from ..run.record import first_with_parent
from ..run.record import read as read_launches


class Run(NamedTuple):
    folder: Path
    options: dict[str, Any]  # given and derived
    steps: dict[int, Record]
    valid: dict[int, float]
    evaluations: dict[tuple[int, str], Record] = {}  # by step and split

    def json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError):
            return {}


def read_run(name: str) -> Run:
    folder = Path(name)
    try:
        given, _, derived = (folder / "config.yaml").read_text(encoding="utf-8").partition("\n# Derived:\n")
        options = yaml.safe_load("\n".join(line[2:] for line in derived.splitlines())) or {}
        options = yaml.safe_load(given) | options
        for flag, default in defaults().items():  # of flags that are younger than the run
            if default is not None and default is not False:
                options.setdefault(flag, default)
        records = [record for _, record in read_records(folder / "metrics.jsonl")]
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise Refusal(
            f"{name} is not a run's folder ({error}). Name one that has config.yaml and metrics.jsonl."
        ) from None
    steps = {record["step"]: record for record in records if "split" not in record}
    valid = {r["step"]: r["loss"] for r in records if r.get("split") == "valid" and r["loss"] is not None}
    evaluations = {(record["step"], record["split"]): record for record in records if "split" in record}
    run = Run(folder, options, steps, valid, evaluations)
    if fork_of(run):  # which says more
        options.pop("load_state_fn", None)
    return run


def _launches(run: Run) -> list[dict[str, Any]]:
    try:
        return read_launches(run.folder)
    except Refusal:  # the curves are worth comparing all the same
        return []


class Fork(NamedTuple):
    parent: str
    step: int  # the last one that the two share


def fork_of(run: Run) -> Fork | None:
    """Where the run went on from another's whole state, if it did."""
    first = first_with_parent(_launches(run))
    if first is None or first["parent"]["weights_only"] or not first["parent"]["path"]:
        return None
    return Fork(first["parent"]["path"], first["parent"]["step"])


def _all_but_seed(run: Run) -> dict[str, Any]:
    ignored = "seed", *flag_names("Weights & Biases")
    launches, fork = _launches(run), fork_of(run)
    return {
        "options": {name: value for name, value in run.options.items() if name not in ignored},
        "options before a fork": launches[-1]["options"].get("earlier_options") if launches else None,
        "fork": fork and fork.step,
        "data": launches[-1]["data"] if launches else None,
        "code": run.json("environment.json").get("code"),
        "edits": [(launch["step"], launch["code"]) for launch in launches if launch["step"] and launch["code"]],
        "has ended": run.json("summary.json").get("status") in ("finished", "early_stopped", "diverged"),
    }


def by_seed(runs: list[Run]) -> list[list[Run]]:
    """Every run once. Those that differ only in their seeds share a list."""
    groups: list[tuple[Any, list[Run]]] = []
    for run in runs:
        own, seed = _all_but_seed(run), run.options.get("seed")
        for theirs, group in groups:
            if theirs == own and all(other.options.get("seed") != seed for other in group):  # a repeat is no sample
                group.append(run)
                break
        else:
            groups.append((own, [run]))
    return [group for _, group in groups]

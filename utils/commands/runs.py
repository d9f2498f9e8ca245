"""Reads runs for --compare and --plot, finds what differs between them, and groups them."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import yaml

from ..config import flags
from ..config.options import Options, defaults
from ..config.weights import shares
from ..config.yamlreader import WITH_FIELDS
from ..errors import Refusal, log
from ..files import read_json
from ..ownership import RECORD, is_run
from ..run import record
from ..run.code import short_hash
from ..run.logged import read_lines
from ..run.metrics import Record
from ..stored.migrate import format_of, with_old_defaults
from .grid import recorded_cells

Item = TypeVar("Item")
FREE_AMONG_SEEDS = "seed", "allow_other_bits", *flags.names("Weights & Biases")


class Run:
    differs: Options  # its settings in which not all runs of read_runs() agree
    validation_set: int  # from 1. Those of read_runs() whose scores can be compared have the same.

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            (folder / "metrics.jsonl").stat()
            self.options, self.derived = _read_options(folder / "config.yaml")
        except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
            remedy = "Name one that has config.yaml and metrics.jsonl"
            raise Refusal(f"{folder} is not a run's folder ({error}). {remedy}.") from None
        try:
            self.launches = record.read(folder)
        except Refusal:
            log.warning(f"{folder / RECORD} cannot be read, so the run's forks and resumes may not be shown in full")
            self.launches = []
        self.lines: dict[tuple[int, str], Record] = {}  # by step and split, in the order of the log
        for line in read_lines(folder):  # an edit may log a second line for a step
            self.lines.setdefault((line["step"], line["split"]), {}).update(line)
        self.summary, self.environment = read_json(folder / "summary.json"), read_json(folder / "environment.json")
        self.status = self.summary.get("status", "unfinished")  # it is still training, or was killed
        self.has_ended_well = self.status in ("finished", "early_stopped", "evaluated")

        parent = (record.first_with_parent(self.launches) or {}).get("parent")
        # If it has branched from another run's whole state: that run's `path`, and their last common `step`.
        self.fork = parent if parent and parent["path"] and not parent["weights_only"] else {}
        if self.fork:  # that is reported, so its state file need not show as a differing option
            self.options.pop("load_state_fn", None)

    @cached_property
    def steps(self) -> dict[int, Record]:
        return {step: line for (step, split), line in self.lines.items() if split == "train"}

    @cached_property
    def last_step(self) -> int:
        return max((step for step, _ in self.lines), default=0)

    def valid(self, measure: str) -> dict[int, float]:
        """Step -> the validation split's "loss" or "bits_per_byte", where that is finite."""
        scores = {step: line.get(measure) for (step, split), line in self.lines.items() if split == "valid"}
        return {step: score for step, score in scores.items() if score is not None}

    @cached_property
    def settings(self) -> Options:
        """Its options, with an entry for each field, such as model_args.width, and with the switches that are off."""
        found: Options = {name: False for name, default in defaults().items() if default is False} | self.options
        del found["allow_other_bits"]  # what came of it is shown as `exact`
        found["attn_type"] = flags.FLAGS["attn_type"].spelt(found["attn_type"])
        for name in WITH_FIELDS:
            found |= {f"{name}.{field}": value for field, value in (found.pop(name, None) or {}).items()}
        here = f"{Path.cwd()}/"
        return {name: value.removeprefix(here) if isinstance(value, str) else value for name, value in found.items()}

    @property
    def lineage(self) -> list[Any]:
        """What its results depend on beside its last options."""
        last = [(launch["options"].get("earlier_options"), launch["data"]) for launch in self.launches[-1:]]
        edits = [(launch["step"], launch["code"]) for launch in self.launches if launch["step"] and launch["code"]]
        return [last, edits, self.fork.get("step"), self.environment.get("code"), self.differs.get("code")]


def _read_options(config: Path) -> tuple[Options, set[str]]:
    """Also returns the names of the derived ones."""
    given, _, comments = config.read_text(encoding="utf-8").partition("\n# Derived:\n")
    chosen = yaml.safe_load(given)
    derived = yaml.safe_load("\n".join(line[2:] for line in comments.splitlines())) or {}
    stored = with_old_defaults(chosen | derived, format_of(config.read_bytes()))
    options = {name: value for name, value in stored.items() if value is not None}
    for flag, default in defaults().items():  # a run of an older release lacks the newer flags
        if default is not None and default is not False:
            options.setdefault(flag, default)
    return options, derived.keys() - chosen.keys()


def read_run(name: str | Path) -> Run:
    """A sweep's cell that has branched from a shorter one shares that one's log up to there."""
    run = Run(Path(name))
    sweep, parent = run.folder.absolute().parent, Path(run.fork.get("path", "")).name
    if run.fork and {run.folder.name, parent} <= recorded_cells(sweep).keys() and is_run(sweep / parent):
        shorter = read_run(sweep / parent)
        run.lines = {place: line for place, line in shorter.lines.items() if place[0] <= run.fork["step"]} | run.lines
        run.options |= {name: value for name, value in shorter.options.items() if name == "init_from"}
        run.fork = {}
    return run


def begun(cells: Iterable[Path]) -> list[Path]:
    """Those that can be read. A run that is starting writes config.yaml after metrics.jsonl."""
    return [cell for cell in cells if (cell / "config.yaml").exists()]


def read_runs(names: Iterable[str | Path]) -> list[Run]:
    """A sweep's folder stands for its cells. A run that is named twice keeps its first place."""
    folders: dict[Path, Path] = {}
    for path in map(Path, names):
        for folder in begun(path / name for name in recorded_cells(path)) or [path]:
            folders.setdefault(folder.resolve(), folder)
    runs = [read_run(folder) for folder in folders.values()]
    _note_what_differs(runs)
    numbers: dict[str, int] = {}  # something that was scored -> its validation set
    for run in runs:
        scored = list(map(repr, _scored(run)))
        new = max(numbers.values(), default=0) + 1 if scored else 1  # one that has no score yet joins the first
        run.validation_set = min((numbers[each] for each in scored if each in numbers), default=new)
        numbers = dict.fromkeys(scored, run.validation_set) | numbers
    return runs


def _note_what_differs(runs: list[Run]) -> None:
    """If a source file has several versions, `code` counts as a setting."""
    environments = [run.environment for run in runs]
    hashes = [each.get("imported_later", {}).get("code", {}) | each.get("code", {}) for each in environments]
    files = sorted({name for each in hashes for name in each})
    edited = [name for name in files if len({each[name] for each in hashes if name in each}) > 1]
    for run, own in zip(runs, hashes, strict=True):
        versions = "".join(own.get(name, "") for name in edited)
        run.settings["code"] = f"v{short_hash(versions.encode())[:6]}" if versions else None

    def combinations(names: list[str]) -> int:
        return len({repr([run.settings.get(name) for name in names]) for run in runs})

    every_name = dict.fromkeys(name for run in runs for name in run.settings)
    differing = [name for name in every_name if combinations([name]) > 1]
    chosen = [name for name in differing if any(name in run.settings and name not in run.derived for run in runs)]
    # A derived option says nothing new if it follows the chosen ones, as --d_inner follows --d_model.
    names = [name for name in differing if name in chosen or combinations([*chosen, name]) > combinations(chosen)]
    for run in runs:
        run.differs = {name: run.settings.get(name) for name in names}


def _scored(run: Run) -> list[tuple[Any, ...]]:
    """What the run's last validation scored: these tokens and, if it can be told apart from them, this text."""
    o, last = run.options, max(run.valid("loss"), default=None)
    if last is None:
        return []
    splits = [f"valid/{name}" for name in shares(o.get("mix"))] or ["valid"]
    lines = [line for (step, split), line in run.lines.items() if step == last and split in splits]
    paths = o.get("valid_data") or [o.get(name) for name in flags.DATA]
    digests = [launch["data"].get(line["split"]) for launch in run.launches[-1:] for line in lines]
    subset = o.get("max_eval_steps") and (o.get("eval_rows") or o.get("batch_size"), o.get("eval_tgt_len"))
    tokens = digests or (paths, o.get("vocab_size")), shares(o.get("mix")), [line["targets"] for line in lines], subset
    if not all(line.get("bits_per_byte") for line in lines):
        has_own_loss = any("cross_entropy" in line or "perplexity" not in line for line in lines)
        return [(tokens, o.get("model")) if has_own_loss else tokens]
    if o.get("tokenizer") == "word":  # which scores a whole rare word as one <unk>
        return [tokens]
    # A whole split's bytes per token count its first token too, which is no target.
    bits = [(line.get("cross_entropy") or line["loss"]) / math.log(2) for line in lines]
    sizes = [round((line["targets"] + 1) * n / line["bits_per_byte"]) for line, n in zip(lines, bits, strict=True)]
    return [tokens, (paths, sizes, subset)]


def measure_of(runs: list[Run]) -> str:
    """Bits per byte do not depend on the tokenizer. Chats and token files have only the loss per token."""
    return "bits_per_byte" if all(run.valid("bits_per_byte") or not run.valid("loss") for run in runs) else "loss"


def grouped(items: list[Item], same: Callable[[Item], Any], different: Callable[[Item], Any] = id) -> list[list[Item]]:
    """Within a group, all agree in one thing, and no two in the other."""
    groups, repeats = defaultdict(list), Counter[tuple[str, str]]()
    for item in items:
        key, own = json.dumps(same(item), sort_keys=True, default=str), repr(different(item))
        repeats[key, own] += 1
        groups[key, repeats[key, own]].append(item)
    return list(groups.values())


def by_seed(runs: list[Run], also_same: Callable[[Run], Any] = lambda run: None) -> list[list[Run]]:
    """Group the runs that differ only in seed."""

    def experiment(run: Run) -> Any:
        options = {name: value for name, value in run.options.items() if name not in FREE_AMONG_SEEDS}
        return options, run.lineage, also_same(run)

    return grouped(runs, experiment, lambda run: run.options.get("seed"))

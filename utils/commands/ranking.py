"""The tables of --compare: which runs' scores can be compared, and which of those is best."""

import math
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from ..config.flags import DATA
from ..config.weights import shares
from ..run.console import show, show_table
from .runs import ENDED_WELL, FREE_AMONG_SEEDS, Run, by_seed, what_differs
from .table import Row, shown, write

MEASURES = {"bits_per_byte": "bits per byte", "loss": "valid loss"}


def _scored(run: Run) -> list[tuple[Any, ...]]:
    """What the run's last validation scored: these tokens and, if it can be told apart from them, this text."""
    o, last = run.options, max(run.valid("loss"), default=None)
    splits = [f"valid/{name}" for name in shares(o.get("mix"))] or ["valid"]
    lines = [line for (step, split), line in run.evaluations.items() if step == last and split in splits]
    paths = o.get("valid_data") or [o.get(name) for name in DATA]
    digests = [launch["data"].get(line["split"]) for launch in run.launches[-1:] for line in lines]
    subset = o.get("max_eval_steps") and (o.get("eval_rows") or o.get("batch_size"), o.get("eval_tgt_len"))
    tokens = digests or (paths, o.get("vocab_size")), shares(o.get("mix")), [line["targets"] for line in lines], subset
    has_own_loss = any("cross_entropy" in line or "perplexity" not in line for line in lines)
    if has_own_loss and not all(line.get("bits_per_byte") for line in lines):  # it is ranked by its own objective
        return [(*tokens, o.get("model"))]
    keeps_text = o.get("tokenizer") != "word"  # which scores a whole rare word as one <unk>
    if not (keeps_text and all(line.get("bits_per_byte") for line in lines)):
        return [tokens]
    # A whole split's bytes per token count its first token too, which is no target.
    bits = [(line.get("cross_entropy") or line["loss"]) / math.log(2) for line in lines]
    sizes = [round((line["targets"] + 1) * n / line["bits_per_byte"]) for line, n in zip(lines, bits, strict=True)]
    return [tokens, (paths, sizes, subset)]


def by_validation(runs: list[Run]) -> list[list[Run]]:
    """Group the runs whose scores can be compared. One that has no score yet joins the first group."""
    groups: list[tuple[list[Any], list[Run]]] = []
    for run in sorted(runs, key=lambda run: not run.valid("loss")):
        own = _scored(run)
        for theirs, group in groups:
            if not run.valid("loss") or any(scored in theirs for scored in own):
                theirs += own
                group.append(run)
                break
        else:
            groups.append((own, [run]))
    return [group for _, group in groups]


def measure_of(runs: list[Run]) -> str:
    """Bits per byte do not depend on the tokenizer. Chats and token files have only the loss per token."""
    return "bits_per_byte" if all(run.valid("bits_per_byte") or not run.valid("loss") for run in runs) else "loss"


def final(run: Run, measure: str) -> float:
    """inf unless the run has ended well, so that no other run ranks above one that has."""
    return run.valid(measure).get(run.last_step, math.inf) if run.status in ENDED_WELL else math.inf


def best_step(run: Run) -> int | None:
    """The loss of a --mix is a weighted mean, so only the evaluations since the weights last changed count."""
    losses = run.valid("loss")
    mix_changes = [entry["until_step"] for entry in run.options.get("earlier_options") or () if "mix" in entry]
    comparable = [step for step in losses if step > max(mix_changes, default=-1)]
    return min(comparable or losses, key=losses.__getitem__, default=None)


def _finite(score: float) -> float | None:
    return score if math.isfinite(score) else None


def _results(run: Run, measure: str) -> Row:
    row: Row = {"steps": run.last_step, "status": run.status}
    row |= {f"final {MEASURES[name]}": _finite(final(run, name)) for name in (measure, "loss")}
    best, summary = best_step(run), run.json("summary.json")
    row[f"best {MEASURES[measure]}"] = None if best is None else run.valid(measure).get(best)
    return row | {"at step": best, "parameters": summary.get("parameters"), "FLOPs": summary.get("flops")}


def _over_seeds(group: list[Run], baseline: list[Run], measure: str) -> Row:
    """If a seed has no final score, its group has no mean: that of the others would flatter it.

    The difference is paired: runs of one seed share their data order, and so a part of their noise.
    """

    def mean_and_deviation(scores: list[float]) -> tuple[float | None, float | None]:
        if not (scores and all(map(math.isfinite, scores))):
            return None, None
        return statistics.fmean(scores), statistics.stdev(scores) if len(scores) > 1 else None

    ours, theirs = ({run.options.get("seed"): final(run, measure) for run in runs} for runs in (group, baseline))
    mean, deviation = mean_and_deviation(list(ours.values()))
    row: Row = {"n": len(group), f"mean final {MEASURES[measure]}": mean, "standard deviation": deviation}
    is_paired = group is not baseline and ours.keys() == theirs.keys()
    difference, spread = mean_and_deviation([ours[seed] - theirs[seed] for seed in ours] if is_paired else [])
    return row | {
        "paired difference": "baseline" if group is baseline else difference,
        "standard error": spread and spread / math.sqrt(len(group)),
    }


def _about_seeds(group: list[Run], differing: Row) -> Row:
    folders = ", ".join(str(run.folder) for run in group)
    if len(folders) > 40 and len(group) > 1:
        folders = f"{group[0].folder} and {len(group) - 1} more"
    return {
        "runs that differ only in seed": folders,
        **{name: value for name, value in differing.items() if name not in FREE_AMONG_SEEDS},
        "steps": ", ".join(map(str, sorted({run.last_step for run in group}))),
        "status": ", ".join(f"{n} {status}" for status, n in Counter(run.status for run in group).items()),
    }


def _show(rows: list[Row], options: list[str]) -> None:
    def cell(column: str, value: Any) -> str:
        text = shown(column, value, column in options)
        return f"± {text}" if column.startswith("standard ") and value is not None else text

    show_table([list(rows[0]), *([cell(*item) for item in row.items()] for row in rows)])


def tabulate(runs: list[Run], file: str | None) -> None:
    """Best first, among the runs that have scored the same text. The first of those that is named is the baseline."""
    differing = what_differs(runs)
    options, seeds, texts = list(differing[runs[0].folder]), by_seed(runs), by_validation(runs)
    every_row = []
    for number, alike in enumerate(texts, 1):
        if number > 1:
            show("\nnot comparable with those above, since other text or tokens were scored, or another loss:")
        measure = measure_of(alike)
        rows = {}
        for run in sorted(alike, key=lambda run: final(run, measure)):
            rows[run.folder] = {"run": str(run.folder)} | differing[run.folder] | _results(run, measure)
            if not all(each.is_exact for each in alike):
                rows[run.folder]["exact"] = "yes" if run.is_exact else "no"
        _show(list(rows.values()), options)

        groups = [group for group in seeds if group[0].folder in rows]
        if any(len(group) > 1 for group in groups):
            joint_rows = []
            for group in sorted(groups, key=lambda group: statistics.fmean(final(run, measure) for run in group)):
                joint = _over_seeds(group, groups[0], measure)
                joint_rows.append(_about_seeds(group, differing[group[0].folder]) | joint)
                rows |= {run.folder: rows[run.folder] | joint for run in group if run.folder in rows}
            show("")
            _show(joint_rows, options)
        every_row += [row | {"validation set": number} if len(texts) > 1 else row for row in rows.values()]
    if file:
        write(Path(file), every_row, options)

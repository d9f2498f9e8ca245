"""The tables of --compare: which runs' scores can be compared, and which of those is best."""

import math
import statistics
from collections import Counter
from typing import Any

from ..config.flags import DATA
from ..config.weights import shares
from ..run.console import show, show_table
from .runs import ENDED_WELL, FREE_AMONG_SEEDS, Run, by_seed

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


def _shown(score: float) -> str:
    return f"{score:.4f}" if math.isfinite(score) else "-"


def _differing_options(runs: list[Run]) -> list[str]:
    names = dict.fromkeys(name for run in runs for name in run.options)
    return [name for name in names if any(run.options.get(name) != runs[0].options.get(name) for run in runs)]


def _table_of_runs(runs: list[Run], names: list[str], measure: str) -> list[list[str]]:
    measures = list(dict.fromkeys([measure, "loss"]))
    finals = [f"final {MEASURES[name]}" for name in measures]
    rows = [["run", *names, "steps", "status", *finals, f"best {MEASURES[measure]}", "at step", "exact"]]
    for run in sorted(runs, key=lambda run: final(run, measure)):
        row = [str(run.folder), *(str(run.options.get(name, "-")) for name in names), str(run.last_step), run.status]
        row += [_shown(final(run, name)) for name in measures]
        best = best_step(run)
        row += ["-", "-"] if best is None else [_shown(run.valid(measure).get(best, math.inf)), str(best)]
        rows.append([*row, "yes" if run.is_exact else "no"])
    return [row[:-1] for row in rows] if all(run.is_exact for run in runs) else rows


def _table_of_seeds(groups: list[list[Run]], names: list[str], measure: str) -> list[list[str]]:
    """If a seed has no final score, its group has no mean: that of the others would flatter it."""

    def mean(group: list[Run]) -> float:
        return statistics.fmean(final(run, measure) for run in group)

    results = "steps", "status", "n", f"mean final {MEASURES[measure]}", "standard deviation"
    rows = [["runs that differ only in seed", *names, *results]]
    for group in sorted(groups, key=mean):
        row = [", ".join(str(run.folder) for run in group), *(str(group[0].options.get(name, "-")) for name in names)]
        row.append(", ".join(map(str, sorted({run.last_step for run in group}))))
        row.append(", ".join(f"{n} {status}" for status, n in Counter(run.status for run in group).items()))
        has_spread = len(group) > 1 and math.isfinite(mean(group))
        deviation = statistics.stdev(final(run, measure) for run in group) if has_spread else math.nan
        rows.append([*row, str(len(group)), _shown(mean(group)), _shown(deviation)])
    return rows


def tabulate(runs: list[Run]) -> None:
    """Best first, among the runs that have scored the same text."""
    names, seeds = _differing_options(runs), by_seed(runs)
    for i, alike in enumerate(by_validation(runs)):
        if i > 0:
            show("\nnot comparable with those above, since other text or tokens were scored, or another loss:")
        measure = measure_of(alike)
        show_table(_table_of_runs(alike, names, measure))
        groups = [group for group in seeds if group[0] in alike]
        if any(len(group) > 1 for group in groups):
            show("")
            show_table(_table_of_seeds(groups, [name for name in names if name not in FREE_AMONG_SEEDS], measure))

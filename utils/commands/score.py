"""--eval: score a text with a trained model, or run --tasks on it."""

import json
import os
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .. import g, ownership
from ..config.inheritance import names_same_data, sources_of
from ..config.options import data_paths, recorded
from ..errors import Failure, Refusal
from ..files import append_line
from ..run import checkpoint, console, ending, evaluation, outputs, provenance, room, tuning
from ..run.claim import claimed
from ..run.console import log
from ..run.metrics import Metrics, to_json
from ..text.batches import IGNORE
from . import tasks
from .using import check_has_model, load_data, load_model, load_tokenizer


def score(train: ModuleType) -> None:
    o, origin = g.options, g.origin
    # With --logdir=RUN, the scores are added to that run. Otherwise they get a folder of their own.
    in_its_run = bool(origin.saved and o.logdir and _lies_in_run(origin.path, Path(o.logdir)))
    check_has_model("--eval", may_be_base=True)
    if o.wandb_project:
        log.info("--wandb_project mirrors only training, so it has no effect here")
    if o.token_losses and _would_be_read_as_data(Path(o.token_losses).resolve()):
        raise Refusal(f"--token_losses={o.token_losses} would lie among the data. Name a file in --logdir.")
    task_index = tasks.find_tasks(o) if o.tasks else None
    with claimed(must_be_unused=not in_its_run) as logdir:
        splits = _load(train)
        saved = origin.saved if "step" in origin.saved else g.state.state_dict()
        g.state.step = saved["step"]
        results = tasks.run_tasks(task_index) if task_index else None  # first, so that a bad task leaves no folder

        metrics = Metrics(logdir if g.workers.is_main and not in_its_run else None)
        if metrics.logdir:
            room.prepare(logdir)
            ownership.remove(logdir, "summary.json")  # it would describe an earlier evaluation
            provenance.write_without_record(logdir)
        elif g.workers.is_main:
            console.log_to(ownership.place_for(logdir / "train.log"))
        summary = {"status": "evaluated", "step": saved["step"], "tokens": saved["tokens"], "tokens_per_second": 0.0}
        summary["fingerprint"] = checkpoint.fingerprint(saved)
        for split in splits:
            details: list[Any] | None = [] if o.token_losses and split == splits[0] else None
            summary[split] = evaluation.evaluate(split, top5=True, details=details)
            metrics.write(summary[split])
            if details is not None:
                write_token_losses(details, Path(o.token_losses))
        metrics.close()

        if results:
            summary["tasks"] = results
            outputs.write_report(ownership.place_for(logdir / "tasks.json"), to_json(results, indent=1))
        if in_its_run:
            _add_to_run(logdir, ending.flattened(summary))
        else:
            ending.write_summary(logdir, summary)


def _load(train: ModuleType) -> list[str]:
    """Set g.state, and return the splits to score. With --tasks, there are none unless the flags ask for a text."""
    o = g.options
    if o.tasks and not (_names_new_text() or o.token_losses):
        if o.eval_batch_size == "auto":  # tuning it would need a text
            o.eval_batch_size = 1
        load_model(train, load_tokenizer())
        return []

    load_data(train)
    splits = [split for split in ("valid", "test") if g.corpus.can_score(split)]
    if not splits:
        raise Refusal("there is nothing to score: no validation split, or under 2 tokens. Give --valid_data.")
    load_model(train, g.corpus.tokenizer)
    tuning.tune_evaluation()
    return splits


def _names_new_text() -> bool:
    """Whether the options name a text, other than the one that they inherit from the checkpoint."""
    if not g.origin.described:
        return bool(sources_of(g.given) or g.given["valid_data"])
    trained = g.origin.described["options"]
    return not names_same_data(g.given, trained) or g.given["valid_data"] != trained["valid_data"]


def _would_be_read_as_data(path: Path) -> bool:
    o = g.options
    if path.suffix != ".jsonl" or (o.logdir and path.is_relative_to(Path(o.logdir).resolve())):
        return False
    return any(place.match(str(Path(data).resolve())) for _, data in data_paths(o) for place in (path, *path.parents))


def _lies_in_run(path: Path, logdir: Path) -> bool:
    parents = [*Path(os.path.abspath(path)).parents, *path.resolve().parents]  # a checkpoint may be a symlink
    return ownership.is_run(logdir) and any(map(logdir.samefile, parents))


def _add_to_run(logdir: Path, summary: dict[str, Any]) -> None:
    """Append to evaluations.jsonl. The run's summary.json and metrics.jsonl are about its training, and stay."""
    if g.workers.is_main:
        path = logdir / "evaluations.jsonl"
        options = {name: value for name, value in recorded(g.options).items() if value is not None}
        try:
            append_line(path, to_json(summary | {"options": options}))
        except OSError as error:
            raise Failure(f"{path} cannot be written: {error.strerror}. The scores are above.") from None
        log.info(f"added the scores to {path}")
    log.info(f"fingerprint {summary['fingerprint']}")


def write_token_losses(details: list[Any], path: Path) -> None:
    """Write each token's loss in the order of the text. The first token has none."""
    splits: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))  # several for --mix
    for of_worker in g.workers.gather(details):  # the workers have the rows in their order
        for split, first_row, targets, losses in of_worker:
            for row, real in enumerate(targets != IGNORE):
                splits[split][first_row + row].append((targets[row][real], losses[row][real]))
    if not g.workers.is_main:
        return
    segments = [segment for rows in splits.values() for row in rows.values() for segment in row]
    ids = torch.cat([ids for ids, _ in segments])
    losses = torch.cat([losses for _, losses in segments])
    with outputs.writing(path) as file:
        if path.suffix == ".npy":
            np.save(file, losses.numpy())
        else:
            for token, loss in zip(ids.tolist(), losses.tolist(), strict=True):
                line = {"id": token, "text": g.state.about.tokenizer.decode([token]), "loss": loss}
                file.write(json.dumps(line).encode() + b"\n")

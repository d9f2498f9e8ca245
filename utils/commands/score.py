"""--eval: score a text with a trained model, or run --tasks on it."""

import json
import os
from argparse import Namespace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .. import g, ownership
from ..config.inheritance import names_same_data, sources_of
from ..config.options import data_paths, recorded
from ..errors import Failure, Refusal, log, require
from ..files import append_line
from ..run import checkpoint, console, evaluation, launch, outputs, provenance, record, tuning
from ..run.claim import claimed
from ..run.metrics import Metrics, to_json
from ..text.batches import IGNORE
from .using import check_has_model, load_data, load_model, load_tokenizer


def score(train: ModuleType) -> None:
    o, origin = g.options, g.origin
    # With --logdir=RUN, the scores are added to that run. Otherwise they get a folder of their own.
    parents = [*Path(os.path.abspath(origin.path)).parents, *origin.path.resolve().parents]  # it may be a symlink
    has_run = origin.saved and o.logdir and ownership.is_run(Path(o.logdir))
    in_its_run = has_run and any(map(Path(o.logdir).samefile, parents))
    check_has_model("--eval", may_be_base=True)
    if o.wandb_project:
        log.info("--wandb_project mirrors only training, so it has no effect here")
    if o.token_losses and _would_be_read_as_data(Path(o.token_losses).resolve()):
        raise Refusal(f"--token_losses={o.token_losses} would lie among the data. Name a file in --logdir.")
    manager = _find_tasks(o) if o.tasks else None
    with claimed(must_be_unused=not in_its_run) as logdir:
        splits = _load(train)
        saved = origin.saved if "step" in origin.saved else g.state.state_dict()
        g.state.step = saved["step"]
        summary = {"status": "evaluated", "step": saved["step"], "tokens": saved["tokens"], "tokens_per_second": 0.0}
        summary["fingerprint"] = checkpoint.fingerprint(saved)
        if manager:  # first, so that a bad task leaves no folder
            from .harness import run_tasks

            summary["tasks"] = run_tasks(manager)

        metrics = Metrics(logdir if g.workers.is_main and not in_its_run else None)
        if metrics.logdir:
            launch.prepare(logdir)
            ownership.remove(logdir, "summary.json")  # it would describe an earlier evaluation
            provenance.write_without_record(logdir)
        elif g.workers.is_main:
            console.log_to(ownership.place_for(logdir / "train.log"))
        for split in splits:
            details: list[Any] | None = [] if o.token_losses and split == splits[0] else None
            summary[split] = evaluation.evaluate(split, top5=True, details=details)
            metrics.write(summary[split])
            if details is not None:
                _write_token_losses(details, Path(o.token_losses))
        metrics.close()

        if manager:
            outputs.write_report(ownership.place_for(logdir / "tasks.json"), to_json(summary["tasks"], indent=1))
        if in_its_run:
            _add_to_run(logdir, record.flattened(summary))
        else:
            record.write_summary(logdir, summary)


def _find_tasks(o: Namespace) -> Any:
    """A TaskManager that has all of --tasks. The built-in tasks take seconds to index, so --tasks_dir comes first."""
    if g.workers.size > 1:
        raise Refusal("--tasks runs in one process. Start it with python, not torchrun.")
    if o.tasks_dir and not Path(o.tasks_dir).is_dir():
        raise Refusal(f"--tasks_dir={o.tasks_dir} is not a folder. Name the folder that has the tasks' .yaml files.")
    lm_eval_tasks = require("lm_eval.tasks", "tasks", "--tasks")
    manager = lm_eval_tasks.TaskManager(include_path=o.tasks_dir, include_defaults=False)
    if not set(o.tasks) <= set(manager.all_subtasks):
        manager = lm_eval_tasks.TaskManager(include_path=o.tasks_dir)
    for name in o.tasks:
        if name not in manager.all_tasks:
            raise Refusal(
                f"--tasks: there is no task {name}. `lm-eval ls tasks` lists the harness's. One of your own "
                "needs a valid .yaml file in --tasks_dir, with that name as its `task`."
            )
    return manager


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


def _write_token_losses(details: list[Any], path: Path) -> None:
    """Write each token's loss in the order of the text. The first token has none."""
    details = [entry for of_worker in g.workers.gather(details) for entry in of_worker]
    if not g.workers.is_main:
        return
    splits, segments = list(dict.fromkeys(split for split, *_ in details)), []  # several for --mix
    for split, first_row, targets, scores in details:
        for row, real in enumerate(targets != IGNORE):
            segments.append(((splits.index(split), first_row + row), targets[row][real], scores[row][real]))
    segments.sort(key=lambda segment: segment[0])
    ids, losses = torch.cat([ids for _, ids, _ in segments]), torch.cat([losses for *_, losses in segments])
    with outputs.writing(path) as file:
        if path.suffix == ".npy":
            np.save(file, losses.numpy())
        else:
            for token, loss in zip(ids.tolist(), losses.tolist(), strict=True):
                line = {"id": token, "text": g.state.about.tokenizer.decode([token]), "loss": loss}
                file.write(json.dumps(line).encode() + b"\n")

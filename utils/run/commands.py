"""What the command line does after training, and instead of it."""

import json
import logging
import os
import shutil
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from .. import g
from ..config.resolve import fit_vocabulary
from ..errors import Refusal
from ..files import atomic, settle
from ..text.batches import IGNORE
from ..text.corpus import base_tokenizer
from ..text.sources import RUN_MARK
from ..text.tokenizers import Bytes, Ids
from . import checkpoint, compare, console, evaluation, exports, folder, plot, start, tuning, verify
from .metrics import Metrics

log = logging.getLogger("samebits")


def chosen(args: Namespace) -> Callable[[], int | None] | None:
    commands: dict[str, Callable[[], int | None]] = {
        "prepare": prepare,
        "eval": score,
        "generate": generate,
        "export": export,
        "merge_lora": export,
        "verify_resume": verify.verify_resume,
        "compare": compare.compare,
        "plot": plot.plot,
    }
    name = next((name for name in commands if getattr(args, name) not in (None, False)), None)
    if name and name not in ("prepare", "eval") and g.workers.size > 1:
        raise Refusal(f"--{name} runs in one process. Start it with python, not torchrun.")
    if name:
        start.resolve_options()  # refuses two commands at once, among the rest
    return commands[name] if name else None


def final_evaluation() -> None:
    """It feeds no plateau and picks no best checkpoint: a run that is extended later would not have had it."""
    for split in ("valid", "test"):
        if g.corpus.can_score(split) and g.summary.get(split, {}).get("step") != g.state.step:
            g.summary[split] = evaluation.evaluate(split)
            if split == "test" or g.state.evaluated != g.state.step:
                g.metrics.write(g.summary[split])
    g.metrics.close()
    if text := evaluation.sample():
        log.info(f"a sample:\n{text}\n")


def conclude() -> None:
    """Write summary.json and say the fingerprint, if the run got as far as having one."""
    summary = vars(g).pop("summary", {})
    if "status" in summary:
        for split in ("valid", "test"):
            record = summary.pop(split, {})
            if record.get("step") == summary["step"]:
                summary |= {f"{split}_{k}": v for k, v in record.items() if k not in ("step", "split")}
        folder.write_summary(summary)
        log.info(f"fingerprint {summary['fingerprint']}")
        g.summary = {}


def prepare() -> None:
    start.load_data(start.resolve_options(), again=True)
    if g.options.batch_size != "auto":
        log.info(g.corpus.describe_epoch(g.options))
    log.info(f"the training text begins:\n{g.corpus.preview()}")


def do_without_checkpoint() -> None:
    o = g.options
    if o.resume:
        raise Refusal(f"{o.logdir} has no checkpoint to use. Check --logdir.")
    log.warning(f"no checkpoint, so this is {o.base_model or 'an untrained model'} as it is; --init_from names a run")


def score() -> None:
    source = start.resolve_options()
    in_its_run = bool(source and g.args.logdir and Path(g.args.logdir).resolve() in source.path.resolve().parents)
    if source is None:
        do_without_checkpoint()
    with folder.claimed(must_be_unused=not in_its_run):
        start.load_data(source, again=True)
        if not (splits := [split for split in ("valid", "test") if g.corpus.can_score(split)]):
            raise Refusal("there is nothing to score: no validation split, or under 2 tokens. Give --valid_data.")
        start.start_using(source, g.corpus.tokenizer)
        tuning.tune_evaluation()
        saved = source.saved if source and "step" in source.saved else g.state.state_dict()
        g.state.step = saved["step"]
        g.metrics = Metrics(g.logdir if g.workers.is_main and not in_its_run else None)
        if g.workers.is_main and g.logdir:
            console.log_to(g.logdir / "train.log") if in_its_run else folder.begin(g.logdir, fresh=True)
        summary = {"status": "evaluated", "step": saved["step"], "tokens": saved["tokens"], "tokens_per_second": 0.0}
        summary["fingerprint"] = checkpoint.fingerprint(saved)
        for split in splits:
            details: list[Any] | None = [] if g.options.token_losses and split == splits[0] else None
            summary[split] = evaluation.evaluate(split, accuracy=True, details=details)
            g.metrics.write(summary[split])
            if details is not None:
                write_token_losses(details, Path(g.options.token_losses))
        g.metrics.close()
        g.summary = summary
        conclude()


def write_token_losses(details: list[Any], path: Path) -> None:
    """In the text's order, from its second token on."""
    by_row: dict[int, list[Any]] = {}
    for first_row, targets, losses in (item for part in g.workers.gather(details) for item in part):
        for row, real in enumerate(targets != IGNORE):
            by_row.setdefault(first_row + row, []).append((targets[row][real], losses[row][real]))
    if not g.workers.is_main:
        return
    ids, losses = (torch.cat([pair[i] for row in sorted(by_row) for pair in by_row[row]]) for i in (0, 1))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic(path) as file:
            if path.suffix == ".npy":
                np.save(file, losses.numpy())
            else:
                decode = g.state.tokenizer.decode
                rows = (
                    {"id": i, "text": decode([i]), "loss": x}
                    for i, x in zip(ids.tolist(), losses.tolist(), strict=True)
                )
                file.writelines(json.dumps(row).encode() + b"\n" for row in rows)
    except OSError as error:
        raise Refusal(f"--token_losses={path} cannot be written: {error.strerror}. Name another file.") from None
    log.info(f"wrote {len(losses):,} losses to {path}")


def load_model(flag: str) -> None:
    """Set g.state from --init_from alone: the data may be gone."""
    source, o = start.resolve_options(), g.options
    if source is None and not (o.base_model and flag == "--generate"):
        raise Refusal(f"{flag} needs a trained model. Add --init_from=RUN.")
    tokenizer = start.saved_tokenizer(source) or (Ids(str(o.vocab_size).encode()) if o.vocab_size else Bytes())
    if source is None:
        do_without_checkpoint()
    if o.base_model:
        tokenizer = base_tokenizer(o, tokenizer)
    fit_vocabulary(o, tokenizer.size)
    start.start_using(source, tokenizer)


def generate() -> None:
    """The text goes to standard output, and all else to standard error."""
    load_model("--generate")
    o, tokenizer = g.options, g.state.tokenizer
    prompt = tokenizer.encode_prompt(o.generate)
    if unknown := prompt.count(-1 if tokenizer.unknown is None else tokenizer.unknown):
        log.warning(f"{unknown} of the prompt's tokens are outside the vocabulary, and are read as <unk>")
    console.show("" if tokenizer.stops else o.generate, end="")
    for text in evaluation.continuation(prompt, 500 if o.max_new_tokens is None else o.max_new_tokens):
        console.show(text, end="")
    console.show("")


def export() -> None:
    o = g.options
    flag, run = "--export" if o.export else "--merge_lora", Path(o.logdir or o.init_from or o.load_state_fn or ".")
    target = Path(o.export or (run.parent if run.is_file() else run) / "merged")
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise Refusal(f"{flag}: {target} is not empty. Name a new folder with --export.")
    load_model(flag)
    scratch = target.absolute().with_name(f".{target.absolute().name}.{os.getpid()}.partial")
    try:
        scratch.mkdir(parents=True)
        (scratch / RUN_MARK).touch()
        exports.write(g.state, scratch)
        settle(scratch)
        scratch.replace(target)
    except (OSError, SafetensorError) as error:
        raise Refusal(f"{flag}: {target} cannot be written: {error}. Name another folder.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    log.info(f"exported to {target}")

"""Scoring a split, and sampling. Neither changes a bit of training."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from .. import arithmetic, g, randomness
from ..config.code import is_code
from ..errors import Failure, log
from ..model import sampling
from ..model.interface import Mems, Scored, autocast
from ..model.loss import rows_per_chunk
from ..model.vocabulary import send
from ..text.batches import IGNORE, Batch
from . import ema, signals
from .folder import Folder
from .metrics import Record
from .options import options_change
from .undo import optimizer_in_eval


@contextmanager
def observing() -> Iterator[None]:
    """Inside, the model is in evaluation mode, and nothing that it does to itself or to the generators lasts."""
    model, o = g.state.model, g.options
    with ExitStack() as stack:
        stack.enter_context(model.snapshot().visited())
        stack.callback(model.train, model.training)
        model.eval()
        stack.enter_context(optimizer_in_eval(g.state))
        stack.enter_context(ema.applied(g.state))
        if o.compile:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # shapes vary here
        with torch.no_grad(), randomness.keyed(g.device, o.seed, "observing"), autocast(o, g.device):
            yield


def score(batch: Batch, mems: Mems, top5: bool, as_in_training: bool = False) -> Scored:
    """As `states`, [3, rows, T] on the CPU: each target's cross-entropy, and whether it is in the top 1 and top 5."""
    model = g.state.model
    mem_len = g.options.mem_len if as_in_training else g.options.eval_mem_len
    h, mems, means = model.states_to_score(batch, mems, mem_len)
    real = (batch.targets != IGNORE).flatten().nonzero()[:, 0]
    chunks = real.split(rows_per_chunk(g.options.vocab_size, h)) if len(real) else ()  # the logits are large
    scores = torch.zeros(3, batch.targets.numel(), device=g.device)
    for where in chunks:
        targets = batch.targets.flatten()[where]
        where = send(where, g.device)
        x = h.flatten(0, 1)[where]
        if top5:
            log_probs = model.vocabulary.log_probs(x)
            targets = send(targets, g.device)[:, None]
            hits = log_probs.topk(min(5, log_probs.size(1))).indices == targets
            scores[:, where] = torch.stack([-log_probs.gather(1, targets)[:, 0], hits[:, 0], hits.any(1)])
        else:
            scores[:2, where] = torch.stack(model.vocabulary.scores(x, targets))
    return Scored(scores.view(3, *batch.targets.shape).cpu(), mems, means)


def _is_interrupted() -> bool:
    """Whether any worker has had a signal. All workers call this.

    An evaluation before a change of options is finished, because a resume would have only the later options.
    """
    return not options_change() and bool(g.workers.max([signals.pending()])[0])


class _Scores(NamedTuple):
    means: dict[str, float]  # over the targets: loss and accuracy, a model's metrics, and top5 if it was asked for
    n_targets: int
    bytes_per_target: float | None


def evaluate(split: str, top5: bool = False, details: list[Any] | None = None) -> Record | None:
    """The split's metrics, or None if a signal came first. `details` collects (split, first row, targets, losses).

    For --mix, they are the weighted mean of the sources', whose own records are under "parts".
    """
    weights = g.corpus.parts(split) if hasattr(g.corpus, "parts") else {}
    parts, records = {}, []
    for part in weights or [split]:
        if (scores := _score_split(part, top5, details)) is None:
            return None
        parts[part] = scores
        records.append(_report(part, scores))
    if not weights:
        return records[0]
    return _report(split, _weighted_mean(parts, weights), "the sources' weighted mean") | {"parts": records}


def _batches(split: str) -> Iterator[Batch]:
    yield from itertools.islice(g.corpus.eval_batches(g.options, split), g.options.max_eval_steps or None)


def _score_split(split: str, top5: bool, details: list[Any] | None) -> _Scores | None:
    workers, model = g.workers, g.state.model
    totals = torch.zeros(3, 1, dtype=torch.float64)  # becomes [3, rows], so that no sum depends on the workers
    own: list[tuple[Any, str, float, int]] = []  # the model's own means, as workers.pool() takes them
    n_targets = 0
    mems: dict[int, Mems] = {}
    with observing():
        batches = tqdm(_batches(split), split, disable=None if workers.is_main else True, leave=False, delay=2)
        for number, batch in enumerate(batches):
            if _is_interrupted():
                return None
            n_targets += batch.n_targets
            sums = totals.new_zeros(3, len(batch.inputs))
            for i, rows in workers.share(len(batch.inputs), g.options.eval_batch_size).items():
                if model.has_own_loss:  # it may draw masks, which are then the same in every run and on any worker
                    randomness.seed(g.device, "evaluation", number, i)
                part = batch.rows(rows)
                scores, mems[i], means = score(part, None if batch.first else mems.get(i), top5)
                sums[:, rows] = scores.double().sum(-1)
                if n := part.n_targets:
                    own += [((number, i), name, float(mean) * n, n) for name, mean in means.items()]
                if details is not None:
                    details.append((split, rows.start, part.targets, scores[0]))
            totals = totals + sums
    loss, in_top1, in_top5 = (arithmetic.total(workers.sum(row)) / (n_targets or math.nan) for row in totals.tolist())
    all_means = {"loss": loss, "accuracy": in_top1}
    if top5 and model.predicts_targets:
        all_means |= {"top1": in_top1, "top5": in_top5}
    if model.has_own_loss and model.predicts_targets:
        all_means["cross_entropy"] = loss
    all_means |= {name: total / n for name, (total, n) in workers.pool(own).items()}
    return _Scores(all_means, n_targets, g.corpus.bytes_per_token(split, n_targets, _batches(split)))


def _weighted_mean(parts: dict[str, _Scores], weights: dict[str, float]) -> _Scores:
    """The weights are shares of the targets, so bits per byte are the mean target's bits over its bytes."""
    weighted = [(weight, parts[part]) for part, weight in weights.items() if weight]
    names = [name for name in weighted[0][1].means if all(name in part.means for _, part in weighted)]
    means = {name: arithmetic.total(weight * part.means[name] for weight, part in weighted) for name in names}
    sizes = [weight * part.bytes_per_target for weight, part in weighted if part.bytes_per_target]
    size = arithmetic.total(sizes) if len(sizes) == len(weighted) else None
    return _Scores(means, sum(part.n_targets for part in parts.values()), size)


def _report(split: str, scores: _Scores, *notes: str) -> Record:
    means = scores.means
    record = {"step": g.state.step, "split": split, "loss": means["loss"], "targets": scores.n_targets}
    line = f"step {g.state.step} | {split} loss {means['loss']:.4f}"
    if g.state.model.predicts_targets:
        nats = means.get("cross_entropy", means["loss"])
        record["perplexity"] = math.inf if nats > 700 else arithmetic.exp(nats)  # exp() overflows at 710
        line += f" | perplexity {record['perplexity']:.5g}"
        if scores.bytes_per_target:
            record["bits_per_byte"] = nats / math.log(2) / scores.bytes_per_target
            line += f" | bits per byte {record['bits_per_byte']:.4f}"
    record |= means
    line += f" | accuracy {means['accuracy']:.2%}"
    if "top5" in means:
        line += f" | top-5 accuracy {means['top5']:.2%}"
    for name, mean in means.items():
        if name not in ("loss", "accuracy", "top1", "top5"):
            line += f" | {name} {mean:.4g}"
    line += f" | {scores.n_targets:,} targets"
    if g.options.max_eval_steps:
        line += f" within --max_eval_steps={g.options.max_eval_steps}"
    if g.options.ema:
        line += " | averaged weights"
    log.info(" | ".join([line, *notes]))
    return record


def continuation(prompt: list[int], length: int) -> Iterator[int]:
    """The model's tokens after the prompt, as they come, until it ends its document or its answer."""
    tokenizer = g.state.about.tokenizer
    final = tokenizer.final_tokens
    with observing():
        ids = sampling.generate(g.state.model, prompt or [tokenizer.separator], length, g.options)
        yield from itertools.takewhile(lambda token: token not in final and not signals.pending(), ids)


def sample() -> str | None:
    """A short sample, on the first worker."""
    writes_text = g.state.model.predicts_targets and not is_code(g.options.data)
    usual = 100 if writes_text else 0
    length = usual if g.options.max_new_tokens is None else g.options.max_new_tokens
    if not (length and g.workers.is_main):
        return None
    prompt = g.corpus.prompt()
    ids = itertools.chain(prompt, continuation(prompt, length))  # the prompt may end inside a character
    try:
        return "".join(sampling.stream([], ids, g.state.about.tokenizer.decode))
    except Failure:  # the model has diverged, as its loss shows
        return None


def evaluate_on_schedule(folder: Folder) -> None:
    """If a signal interrupts it, it stays due, so that it runs again on resume."""
    state = g.state
    if not (state.evaluated or options_change()):  # the first may run out of memory, which must lose no step
        folder.save(state.state_dict())
    record = evaluate("valid")
    text = sample() if record and math.isfinite(record["loss"]) else None
    if record is None or _is_interrupted():
        return
    state.evaluated = state.step
    folder.log(record)
    g.summary["valid"] = record
    if text:
        folder.log_text("valid/sample", text)
    if decision := state.plateau.observe(g.options, state.step, record["loss"]):
        log.info(decision)


def evaluate_at_end(folder: Folder) -> None:
    """Score each split that has no score for this step, and show a sample.

    These scores count towards no plateau and no best checkpoint. A longer run would not evaluate at this step, and
    this run must equal that one if it is resumed with a larger budget.
    """
    state, scores = g.state, g.summary
    for split in ("valid", "test"):
        is_scored = scores.get(split) and scores[split]["step"] == state.step
        if g.corpus.can_score(split) and not is_scored:
            scores[split] = evaluate(split)
            is_logged = split == "valid" and state.evaluated == state.step  # by an earlier launch
            if not is_logged:
                folder.log(scores[split])
    if text := sample():
        log.info(f"a sample:\n{text}\n")

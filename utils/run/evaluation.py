"""Scoring a split, and sampling. Neither changes a bit of training."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from .. import arithmetic, g, randomness
from ..errors import Failure, log
from ..model import sampling
from ..model.interface import Mems, autocast
from ..model.loss import rows_per_chunk
from ..model.vocabulary import send
from ..text.batches import IGNORE, Batch
from . import ema, signals
from .folder import Folder
from .metrics import Record
from .options import options_change


@contextmanager
def observing() -> Iterator[None]:
    """Inside, the model is in evaluation mode, and nothing that it does to itself or to the generators lasts."""
    model, o = g.state.model, g.options
    with ExitStack() as stack:
        stack.enter_context(model.snapshot().visited())
        stack.callback(model.train, model.training)
        model.eval()
        stack.enter_context(ema.applied(g.state))
        if o.compile:
            stack.enter_context(torch.compiler.set_stance("force_eager"))  # shapes vary here
        with torch.no_grad(), randomness.keyed(g.device, o.seed, "observing"), autocast(o, g.device):
            yield


def score(batch: Batch, mems: Mems, accuracy: bool, as_in_training: bool = False) -> tuple[Tensor, Mems]:
    """[3, rows, T] on the CPU: each target's loss, and whether it is in the top 1 and the top 5. And the next mems."""
    model = g.state.model
    mem_len = g.options.mem_len if as_in_training else g.options.eval_mem_len
    h, mems = model.states_to_score(batch, mems, mem_len)
    real = (batch.targets != IGNORE).flatten().nonzero()[:, 0]
    chunks = real.split(rows_per_chunk(g.options.vocab_size, h)) if len(real) else ()  # the logits are large
    scores = torch.zeros(3, batch.targets.numel(), device=g.device)
    for where in chunks:
        targets = batch.targets.flatten()[where]
        where = send(where, g.device)
        x = h.flatten(0, 1)[where]
        if accuracy:
            log_probs = model.vocabulary.log_probs(x)
            targets = send(targets, g.device)[:, None]
            hits = log_probs.topk(min(5, log_probs.size(1))).indices == targets
            scores[:, where] = torch.stack([-log_probs.gather(1, targets)[:, 0], hits[:, 0], hits.any(1)])
        else:
            scores[0, where] = model.vocabulary.token_losses(x, targets)
    return scores.view(3, *batch.targets.shape).cpu(), mems


def _is_interrupted() -> bool:
    """Whether any worker has had a signal. All workers call this.

    An evaluation before a change of options is finished, because a resume would have only the later options.
    """
    return not options_change() and bool(g.workers.max([signals.pending()])[0])


class _Scores(NamedTuple):
    means: dict[str, float]  # over the targets: the loss, and top1 and top5 if they were asked for
    n_targets: int
    bytes_per_target: float | None


def evaluate(split: str, accuracy: bool = False, details: list[Any] | None = None) -> Record | None:
    """The split's metrics, or None if a signal came first. `details` collects (split, first row, targets, losses).

    For --mix, they are the weighted mean of the sources', whose own records are under "parts".
    """
    weights = g.corpus.parts(split) if hasattr(g.corpus, "parts") else {}
    parts, records = {}, []
    for part in weights or [split]:
        scores = _score_split(part, accuracy, details)
        if scores is None:
            return None
        parts[part] = scores
        records.append(_report(part, scores))
    if not weights:
        return records[0]
    return _report(split, _weighted_mean(parts, weights), "the sources' weighted mean") | {"parts": records}


def _batches(split: str) -> Iterator[Batch]:
    yield from itertools.islice(g.corpus.eval_batches(g.options, split), g.options.max_eval_steps or None)


def _score_split(split: str, accuracy: bool, details: list[Any] | None) -> _Scores | None:
    workers = g.workers
    totals = torch.zeros(3, 1, dtype=torch.float64)  # becomes [3, rows], so that no sum depends on the workers
    n_targets = 0
    mems: dict[int, Mems] = {}
    with observing():
        for batch in tqdm(_batches(split), split, disable=None if workers.is_main else True, leave=False, delay=2):
            if _is_interrupted():
                return None
            n_targets += batch.n_targets
            sums = totals.new_zeros(3, len(batch.inputs))
            for i, rows in workers.share(len(batch.inputs), g.options.eval_batch_size).items():
                scores, mems[i] = score(batch.rows(rows), mems.get(i), accuracy)
                sums[:, rows] = scores.double().sum(-1)
                if details is not None:
                    details.append((split, rows.start, batch.targets[rows], scores[0]))
            totals = totals + sums
    loss, top1, top5 = (arithmetic.total(workers.sum(by_row)) / (n_targets or math.nan) for by_row in totals.tolist())
    means = {"loss": loss, "top1": top1, "top5": top5} if accuracy else {"loss": loss}
    return _Scores(means, n_targets, g.corpus.bytes_per_token(split, n_targets, _batches(split)))


def _weighted_mean(parts: dict[str, _Scores], weights: dict[str, float]) -> _Scores:
    """The weights are shares of the targets, so bits per byte are the mean target's bits over its bytes."""
    weighted = [(weight, parts[part]) for part, weight in weights.items() if weight]
    _, first = weighted[0]
    means = {name: arithmetic.total(weight * part.means[name] for weight, part in weighted) for name in first.means}
    sizes = [weight * part.bytes_per_target for weight, part in weighted if part.bytes_per_target]
    size = arithmetic.total(sizes) if len(sizes) == len(weighted) else None
    return _Scores(means, sum(part.n_targets for part in parts.values()), size)


def _report(split: str, scores: _Scores, *notes: str) -> Record:
    loss = scores.means["loss"]
    record = {"step": g.state.step, "split": split, "loss": loss, "targets": scores.n_targets}
    record["perplexity"] = math.inf if loss > 700 else arithmetic.exp(loss)  # exp() overflows at 710
    line = f"step {g.state.step} | {split} loss {loss:.4f} | perplexity {record['perplexity']:.5g}"
    if scores.bytes_per_target:
        record["bits_per_byte"] = loss / math.log(2) / scores.bytes_per_target
        line += f" | bits per byte {record['bits_per_byte']:.4f}"
    record |= scores.means
    if "top1" in record:
        line += f" | top-1 accuracy {record['top1']:.2%} | top-5 accuracy {record['top5']:.2%}"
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
    length = 100 if g.options.max_new_tokens is None else g.options.max_new_tokens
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

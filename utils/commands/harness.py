"""--tasks: lm-evaluation-harness on the model in g.state, with the conventions of the harness's `hf` back end."""

import copy
import os
from argparse import Namespace
from typing import Any, NamedTuple

import torch
from lm_eval import evaluator
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from .. import g
from ..errors import Failure, Refusal, located, log
from ..finetune.template import BaseTokenizer
from ..model import sampling
from ..run import evaluation
from ..run.console import show_table
from ..text.batches import IGNORE, Batch
from ..text.vocabularies import HubTokenizer

_Score = tuple[float, bool]  # a continuation's log-probability, and whether greedy decoding gives it


class _Row(NamedTuple):
    request: int  # its index
    ids: list[int]
    n_scored: int  # how many of the last ids are scored


def run_tasks(manager: Any) -> dict[str, dict[str, float | None]]:
    """Task -> metric -> value. The harness's keys are "metric,filter", where the filter may be "none"."""
    with evaluation.observing():
        model, tasks = HarnessModel(), list(g.options.tasks)
        try:
            found = evaluator.simple_evaluate(model, tasks=tasks, task_manager=manager, log_samples=False)
        except (Refusal, Failure):
            raise
        except Exception as error:  # a task's file, data and code can raise any type
            raise Refusal(f"--tasks: the harness fails with {located(error)}. Check the task and its data.") from None

    results, rows = {}, [["task", "metric", "value", "standard error"]]
    for task, values in found["results"].items():
        metrics = {key.removesuffix(",none"): x for key, x in values.items() if not isinstance(x, str | dict)}
        results[task] = {"sample_len": None} | metrics  # first, because ownership.py recognises the file by it
        for name, value in metrics.items():
            metric, comma, filter_ = name.partition(",")
            if name != "sample_len" and not metric.endswith("_stderr") and value is not None:
                spread = metrics.get(f"{metric}_stderr{comma}{filter_}")
                rows.append([task, name, f"{value:.4f}", "-" if spread is None else f"{spread:.4f}"])
    show_table(rows)
    return results


class HarnessModel(TemplateLM):
    def __init__(self) -> None:
        super().__init__()
        model, o, tokenizer = g.state.model, g.options, g.state.about.tokenizer
        self._prefix = (tokenizer.separator, *tokenizer.opening)[-1]  # what precedes a document's text in training
        self._backend = None
        if isinstance(tokenizer, BaseTokenizer):
            # In a task's text, as in transformers, a string such as "<s>" stands for that special token.
            self._backend = copy.deepcopy(tokenizer.model)
            self._backend.encode_special_tokens = False
            if bos := tokenizer.about["special"].get("bos_token"):
                self._prefix = self._backend.token_to_id(bos)

        # A model with memory reads a text of any length, in segments. One without sees a window of it.
        _, mems = model.states(torch.tensor([[self._prefix]]), None, o.eval_mem_len)
        self._window = (model.context or o.max_positions or o.eval_tgt_len) if mems is None else None
        if self._window:
            log.info(f"the model sees {self._window:,} tokens at a time")

    @property
    def eot_token_id(self) -> int:
        return g.state.about.tokenizer.separator

    @property
    def prefix_token_id(self) -> int:
        return self._prefix

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if self._backend is None:
            return g.state.about.tokenizer.encode_prompt(string)
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._backend.id_to_token(self._prefix))
        return self._backend.encode(string, add_special_tokens=add_special_tokens).ids

    def _decode(self, ids: list[int]) -> str:
        tokenizer = g.state.about.tokenizer
        if isinstance(tokenizer, HubTokenizer):
            return tokenizer.model.decode(ids, skip_special_tokens=True)
        return tokenizer.decode(ids)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[_Score]:
        """A context and its continuation are tokenized as one text, as in training, so a token may span both.

        The score then begins at that token, for all continuations of that context, so that they remain comparable.
        """
        pairs = [request.args for request in requests]
        wholes = [self.tok_encode(context + continuation) for context, continuation in pairs]
        # White space at the end of a context belongs to the continuation's first word.
        alone = {context: self.tok_encode(context.rstrip()) or [self._prefix] for context in dict(pairs)}
        unscored: dict[str, Any] = dict(alone)
        for (context, continuation), whole in zip(pairs, wholes, strict=True):
            if whole == alone[context][: len(whole)]:
                raise Refusal(f"--tasks: the answer {continuation!r} has no token to score. Take it out of the task.")
            unscored[context] = os.path.commonprefix([unscored[context], whole])
        contexts = [unscored[context] for context, _ in pairs]
        tokens = [(None, context, whole[len(context) :]) for context, whole in zip(contexts, wholes, strict=True)]
        return self._loglikelihood_tokens(tokens)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        # The `hf` back end scores a BOS too, after another. That is followed for a pretrained model, to be comparable.
        opening = [] if self._backend else list(g.state.about.tokenizer.opening)
        pairs: list[Any] = [(None, opening, self.tok_encode(request.args[0])[len(opening) :]) for request in requests]
        return [log_prob for log_prob, _ in self._loglikelihood_tokens(pairs)]

    def _loglikelihood_tokens(self, requests: list[tuple[Any, list[int], list[int]]], **_: Any) -> list[_Score]:
        """Each request is its text, its context's tokens and its continuation's."""
        o, rows = g.options, []
        for i, (_text, context, continuation) in enumerate(requests):
            context = context or [self._prefix]
            window = self._window or len(context) + len(continuation)
            for start in range(0, len(continuation), window):  # in parts, each with as much context as fits
                stop = min(start + window, len(continuation))
                rows.append(_Row(i, (context + continuation[:stop])[-(window + 1) :], stop - start))
        rows.sort(key=lambda row: -len(row.ids))  # so that a batch has little padding
        scores, start = [(0.0, True)] * len(requests), 0
        with tqdm(total=len(rows), desc="scoring", disable=None, leave=False, delay=1) as bar:
            while start < len(rows):  # a pass gets no more tokens than one of --eval does, unless one row has more
                length = len(rows[start].ids) if self._window else o.eval_tgt_len
                batch = rows[start : start + max(1, o.eval_batch_size * o.eval_tgt_len // length)]
                for row, (log_prob, is_greedy) in zip(batch, self._score(batch), strict=True):
                    so_far, was_greedy = scores[row.request]
                    scores[row.request] = so_far + log_prob, was_greedy and is_greedy
                start += len(batch)
                bar.update(len(batch))
        return scores

    def _score(self, rows: list[_Row]) -> list[_Score]:
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True, padding_value=self.eot_token_id)
        targets = torch.full_like(ids[:, 1:], IGNORE)
        for i, row in enumerate(rows):
            end = len(row.ids) - 1
            targets[i, end - row.n_scored : end] = torch.tensor(row.ids[-row.n_scored :])

        length = self._window or g.options.eval_tgt_len
        totals = torch.zeros(3, len(rows), dtype=torch.float64)  # loss, top-1 hits and top-5 hits
        mems = None
        for inputs, segment_targets in zip(ids[:, :-1].split(length, 1), targets.split(length, 1), strict=True):
            scores, mems, _ = evaluation.score(Batch(inputs, segment_targets, first=mems is None), mems, top5=True)
            totals += scores.double().sum(-1)
        losses, hits, _ = totals.tolist()
        return [(-loss, n == row.n_scored) for row, loss, n in zip(rows, losses, hits, strict=True)]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        shown = tqdm(requests, "generating", disable=None, leave=False, delay=1)
        return [self._generate(g.options.seed + i, *request.args) for i, request in enumerate(shown)]

    def _generate(self, seed: int, context: str, given: dict[str, Any]) -> str:
        settings = dict(normalize_gen_kwargs(given))
        until = [end for end in settings.pop("until") if end]
        length, do_sample = settings.pop("max_gen_toks"), settings.pop("do_sample")
        chosen = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
        if unknown := settings.keys() - chosen.keys():
            raise Refusal(f"--tasks: generation with {min(unknown)} is not offered. Take it out of the task's file.")
        chosen |= settings if do_sample else {"temperature": 0}
        chosen |= {"seed": seed, "eval_tgt_len": self._window or g.options.eval_tgt_len}
        prompt = self.tok_encode(context) or [self._prefix]
        if self._window and self._window > length:
            prompt = prompt[-(self._window - length) :]  # leave room for the answer

        ids, text = list[int](), ""
        for token in sampling.generate(g.state.model, prompt, length, Namespace(**vars(g.options) | chosen)):
            if token in g.state.about.tokenizer.final_tokens:
                break
            ids.append(token)
            text = self._decode(ids)
            if any(end in text for end in until):
                break
        for end in until:
            text = text.partition(end)[0]
        return text

"""Generating text, a token at a time."""

from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..errors import log
from .interface import LanguageModel


def choose(logits: Tensor, o: Namespace, generator: torch.Generator) -> int:
    if o.temperature == 0:
        return int(logits.argmax())
    logits, ids = logits.double().sort(descending=True, stable=True)
    probs = ((logits[: o.top_k or None] - logits[0]) / o.temperature).softmax(-1)
    probs = probs * (probs.cumsum(0) - probs < o.top_p)
    return int(ids[torch.multinomial(probs, 1, generator=generator)])


def generate(model: LanguageModel, prompt: list[int], length: int, o: Namespace) -> Iterator[int]:
    generator = torch.Generator().manual_seed(o.seed)
    window = o.eval_mem_len or 0  # the positions that a token sees, as in evaluation
    if not o.same_length:
        window += o.eval_tgt_len
    read = model.reader(window)
    ids = prompt
    for _ in range(length):
        log_probs = read(ids).float().cpu()
        if not log_probs.max().isfinite():
            log.warning("the model's output is not finite, so the text ends here. Train it with a lower --lr")
            return
        ids = [choose(log_probs, o, generator)]
        yield ids[0]


def stream(prompt: list[int], ids: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The text that the ids add to the prompt. A token is decoded with a few before it, since it may
    owe them a space, or finish a character that they began."""
    shown, waiting = prompt[-8:], []
    for token in ids:
        waiting.append(token)
        text = decode(shown + waiting)
        if not text.endswith("\ufffd") or len(waiting) > 8:
            yield text[len(decode(shown)) :]
            shown, waiting = (shown + waiting)[-8:], []
    yield decode(shown + waiting)[len(decode(shown)) :]

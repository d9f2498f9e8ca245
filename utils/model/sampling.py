"""Generating text, a token at a time."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ..errors import Failure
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
            raise Failure("the model's output is not finite, so it cannot generate. Train it with a lower --lr.")
        ids = [choose(log_probs, o, generator)]
        yield ids[0]


def stream(prompt: list[int], ids: Iterable[int], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The text that the ids add to the prompt, in whole characters.

    Tokens are decoded after a few earlier ones, since they may owe those a space. The earlier ones begin where a
    character does: a byte-fallback decoder turns a whole run of bytes into U+FFFD if one of them is out of place.
    """
    shown = deque([prompt], maxlen=8)  # groups of tokens, each of which is whole characters

    def added_by(tokens: list[int]) -> str:
        earlier = [token for group in shown for token in group]
        before, after = decode(earlier), decode(earlier + tokens)
        return after.removeprefix(before) if after.startswith(before) else decode(tokens)

    waiting: list[int] = []
    for token in ids:
        waiting.append(token)
        text = added_by(waiting)
        if not text.endswith("\ufffd"):
            yield text
            shown.append(waiting)
            waiting = []
    yield added_by(waiting)

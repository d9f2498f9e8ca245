"""All that the loop knows of models. Shapes: B rows, T tokens, V tokens in the vocabulary."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import Refusal
from ..text.batches import Batch
from ..text.tokenizers import Tokenizer
from .snapshot import Snapshot
from .vocabulary import Logits, Vocabulary

# What a model remembers of the rows' last segment: None, a tensor with the rows on dimension 1,
# or nested tuples, lists and dicts of those.
Mems = Any
# attach(name, write) has write() fill a folder of that name in the next checkpoint.
Attach = Callable[[str, Callable[[Path], None]], None]
OF_A_STEP = "step", "tokens", "loss", "lr", "grad_norm", "grad_checksum", "skipped", "split"  # names in the log


def autocast(o: Namespace, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.float16 if o.fp16 else torch.bfloat16, enabled=bool(o.fp16 or o.bf16))


class Output(NamedTuple):
    loss: Tensor  # summed over the targets
    mems: Mems  # for the same rows' next segment
    extra: dict[str, Tensor]  # more losses to optimise and log, each a mean over the micro-batch


class Scored(NamedTuple):
    states: Tensor
    mems: Mems
    means: dict[str, Tensor]  # a user's model's own "loss" and its metrics, each over the batch's targets


class LanguageModel(nn.Module):
    """A subclass writes states(), which returns the logits. All else has a default.

    To spare the memory of all logits, states() may return hidden states, and a `vocabulary` of its own score them.
    """

    context: int | None = None  # the longest input that it takes, if that is known
    takes_any_length = False  # if so, trying it on a short input is enough
    gets_targets = False  # whether a user's forward is given them
    has_own_loss = False  # in place of cross-entropy
    predicts_targets = True  # False if it has its own loss, and its logits can see the targets
    base_digest: str | None = None  # the hash of the pretrained weights that state_dict() leaves out
    _extra: dict[str, Tensor] | None = None  # a dict while losses() runs

    def __init__(self) -> None:
        super().__init__()
        self.vocabulary: Logits | Vocabulary = Logits()  # turns states into losses and log-probabilities

    def states(self, tokens: Tensor, mems: Mems, mem_len: Any) -> tuple[Tensor, Mems]:
        """tokens [B, T] on the CPU -> logits [B, T, V], and the next mems. mem_len, if not None, limits those."""
        raise NotImplementedError

    def forward(self, tokens: Tensor, targets: Tensor, mems: Mems = None) -> tuple[Tensor, Mems]:
        """The summed loss, and the next mems."""
        h, mems = self.states(tokens, mems, None)
        return self.vocabulary.loss(h.flatten(0, 1), targets.flatten()), mems

    def add_loss(self, name: str, value: Tensor) -> None:
        """During a forward pass: also optimise and log this mean over the micro-batch."""
        if name in OF_A_STEP:
            raise Refusal(f"an extra loss cannot be called {name!r}, because the log uses that name. Choose another.")
        if self._extra is not None:
            self._extra[name] = self._extra.get(name, 0) + value.float().reshape(())

    def losses(self, batch: Batch, mems: Mems) -> Output:
        """What the loop calls for each micro-batch."""
        extra = self._extra = {}
        try:
            loss, mems = self(batch.inputs, batch.targets, mems, *batch.layout)
        finally:
            self._extra = None
        return Output(loss, mems, extra)

    def states_to_score(self, batch: Batch, mems: Mems, mem_len: Any) -> Scored:
        """What evaluation calls. Only the states where the batch has targets are read."""
        return Scored(*self.states(batch.inputs, mems, mem_len, *batch.layout), {})

    def reader(self, window: int) -> Callable[[list[int]], Tensor]:
        """For generation: a function that reads more of one text, and gives the next token's log-probabilities."""
        segment: list[int] = []
        mems = None  # from before the segment
        has_memory = True  # until the model shows otherwise. Without, the segment slides along the text.

        def read(ids: list[int]) -> Tensor:
            nonlocal segment, mems, has_memory
            segment += ids
            while len(segment) > window:
                if has_memory:
                    _, mems = self.states(torch.tensor([segment[:window]]), mems, None)
                    has_memory = mems is not None
                segment = segment[window:] if has_memory else segment[-window:]
            h, _ = self.states(torch.tensor([segment]), mems, None)
            return self.vocabulary.log_probs(h[:, -1])[0]

        return read

    @property
    def network(self) -> nn.Module:
        """The module in which parameters have the names that users know: for a wrapper, what it wraps."""
        return self

    def blocks(self) -> list[nn.Module]:
        """The layers between the embedding and the output. --compile compiles them, and Muon takes their matrices."""
        return [member for module in self.modules() if isinstance(module, nn.ModuleList) for member in module]

    def embeddings(self) -> set[nn.Parameter]:
        """The tables of tokens and positions, and the output layer. Scaling laws leave them out of a model's size."""
        tables = [module for module in self.modules() if isinstance(module, nn.Embedding | Vocabulary)]
        return {p for table in tables for p in table.parameters()}

    def snapshot(self) -> Snapshot:
        return Snapshot(self, is_pretrained=bool(self.base_digest))

    def fit_memory(self, mems: Mems) -> Mems:
        """A checkpoint's mems, as far as today's options keep them."""
        return mems

    def expect(self, saved: dict[str, Any]) -> None:
        """Get ready to load this checkpoint's weights, or refuse it."""

    def describe(self) -> None:
        """Log what its user should know before it trains."""

    def restart(self, step: int, optimizer: Any, attach: Attach) -> None:
        """For --relora_steps: merge the adapter, begin a new one, and prune the optimizer's moments."""
        raise NotImplementedError

    def export(self, folder: Path, tokenizer: Tokenizer) -> None:
        saved = self.state_dict()
        # Copies, because safetensors refuses tied weights.
        weights = {name: x.to("cpu", copy=True).contiguous() for name, x in saved.items() if isinstance(x, Tensor)}
        save_file(weights, folder / "model.safetensors")


def map_mems(function: Callable[..., Tensor], *mems: Mems) -> Mems:
    """Apply a function to each tensor, or to the tensors in the same place of several mems."""
    first = mems[0]
    if isinstance(first, dict):
        return {key: map_mems(function, *(one[key] for one in mems)) for key in first}
    if isinstance(first, list | tuple):
        items = [map_mems(function, *parts) for parts in zip(*mems, strict=True)]
        return items if isinstance(first, list) else tuple(items)
    return None if first is None else function(*mems)

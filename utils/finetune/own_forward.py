"""The model's own forward: for one that alters its logits or adds to its loss, and for generation."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from .architecture import body_of, without_cross_entropy


def logits_at(
    net: Any, tokens: Tensor, positions: Tensor | None, places: Tensor, with_extra_loss: bool
) -> tuple[Tensor, Tensor | None]:
    """Logits [N, V] at these places of the flattened tokens, and what the model adds to its loss there.

    The output layer and the routers' balance see only those places. That spares memory, and keeps padding out of the
    loss, as an attention mask would, which cannot go with packed rows.
    """
    has_picked = False

    def pick_states(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        nonlocal has_picked
        has_picked = inputs[0].shape[:-1] == tokens.shape
        return (inputs[0].flatten(0, 1).index_select(0, places)[None],) if has_picked else None

    def pick_routes(_: Any, inputs: Any, output: Any) -> None:
        if routes := output.get("router_logits"):
            output["router_logits"] = tuple(x.flatten(0, -2).index_select(0, places) for x in routes)

    arguments = {} if positions is None else {"position_ids": positions}
    with ExitStack() as stack:
        if (head := net.get_output_embeddings()) is not None:
            stack.enter_context(head.register_forward_pre_hook(pick_states))
        if with_extra_loss:
            stack.enter_context(body_of(net).register_forward_hook(pick_routes))
            stack.enter_context(without_cross_entropy(net))
            arguments["labels"] = tokens  # never read
        output = net(tokens, use_cache=False, **arguments)
    logits = output.logits.flatten(0, 1)
    return logits if has_picked else logits.index_select(0, places), output.loss if with_extra_loss else None


def reader(net: Any, context: int, short_length: float, device: torch.device) -> Callable[[list[int]], Tensor]:
    """More tokens -> the next one's log-probabilities. When the context is full, its last half is read anew."""
    text: list[int] = []
    cache = None
    takes = inspect.signature(net.forward).parameters
    key = next((name for name in ("cache", "past_key_values", "cache_params") if name in takes), None)
    settings = {"use_cache": True} | ({"logits_to_keep": 1} if "logits_to_keep" in takes else {})

    def read(ids: list[int]) -> Tensor:
        nonlocal text, cache
        if len(text) <= short_length < len(text) + len(ids):  # all positions change
            cache = None
        text += ids
        if len(text) > context:
            text = text[-(context // 2) :]
            cache = None
        unread = torch.tensor([text if cache is None else ids], device=device)
        output = net(unread, **settings, **({key: cache} if key else {}))
        cache = output.get(key)
        return output.logits[0, -1].float().log_softmax(-1)

    return read

"""How a pretrained model differs from a Llama, and how to compute its logits if it does.

A few probing forward passes find that out. None depends on how large the weights are, so what they find at step 0
holds throughout the run.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Architecture(NamedTuple):
    has_plain_head: bool  # the logits are the output layer applied to the hidden states, with no cap or scale
    extra_loss: str | None  # the name under which we log what the model adds to the cross-entropy, if anything
    takes_packed_rows: bool  # it keeps samples apart where the positions restart
    rescales_above: float  # LongRoPE: an input with more tokens than this has all its positions rescaled


def body_of(net: Any) -> Any:
    """The model without its output layer."""
    return net.get_decoder() if net.base_model is net else net.base_model


def towers(net: Any) -> set[nn.Module]:
    """The modules of a multimodal model that text never passes through, such as its vision encoder."""
    if net.config.get_text_config() is net.config:
        return set()
    text = {*net.get_decoder().modules(), net.get_output_embeddings()}
    return {module for module in net.modules() if text.isdisjoint(module.modules())}


def examine(net: Any, tokens: Tensor, longest_row: int) -> Architecture:
    """tokens: [1, 4], on the model's device. The model is in evaluation mode."""
    config = net.config.get_text_config()
    with torch.no_grad():
        has_plain_head = _has_plain_head(net, tokens)
        extra_loss = _extra_loss(net, tokens)
    # From these lengths on, Llama 4 chunks and scales its attention by a token's index in the row, not its position.
    limits = [getattr(config, name, None) or math.inf for name in ("attention_chunk_size", "floor_scale")]
    takes_packed_rows = longest_row < min(limits) and _keeps_samples_apart(net, tokens)
    return Architecture(has_plain_head, extra_loss, takes_packed_rows, _long_rope_threshold(config))


def logits_at(
    net: Any, tokens: Tensor, positions: Tensor | None, indices: Tensor, with_extra_loss: bool
) -> tuple[Tensor, Tensor | None]:
    """By the model's own forward: logits [N, V] at these indices of the flattened tokens, and its extra loss there.

    Hooks let the output layer and the load-balancing loss see only those tokens. That saves memory, and keeps padding
    out of that loss. An attention mask would do so too, but transformers ignores packing when it is given one.
    """
    has_picked = False

    def pick_states(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        nonlocal has_picked
        has_picked = inputs[0].shape[:-1] == tokens.shape
        return (inputs[0].flatten(0, 1).index_select(0, indices)[None],) if has_picked else None

    def pick_router_logits(_: Any, inputs: Any, output: Any) -> None:
        if by_layer := output.get("router_logits"):
            output["router_logits"] = tuple(x.flatten(0, -2).index_select(0, indices) for x in by_layer)

    head = net.get_output_embeddings()
    arguments = {} if positions is None else {"position_ids": positions}
    with ExitStack() as stack:
        if head is not None:
            stack.enter_context(head.register_forward_pre_hook(pick_states))
        if with_extra_loss:
            stack.enter_context(body_of(net).register_forward_hook(pick_router_logits))
            stack.enter_context(_without_cross_entropy(net))
            arguments["labels"] = tokens  # never read, but without labels the model computes no loss
        output = net(tokens, use_cache=False, **arguments)
    logits = output.logits.flatten(0, 1)
    if not has_picked:
        logits = logits.index_select(0, indices)
    return logits, output.loss if with_extra_loss else None


def _has_plain_head(net: Any, tokens: Tensor) -> bool:
    """The output layer is made to return extreme logits, which any cap, scale or mask would alter."""
    head = net.get_output_embeddings()
    if type(head) is not nn.Linear:
        return False
    calls = []

    def plant_extremes(_: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        planted = torch.linspace(-1e4, 1e4, logits.numel(), device=logits.device)
        planted = planted.view_as(logits).to(logits.dtype)
        calls.append((inputs[0], planted.clone()))
        return planted

    with head.register_forward_hook(plant_extremes):
        logits = net(tokens, use_cache=False).logits
    if len(calls) != 1 or body_of(net) is net:
        return False
    states, planted = calls[0]
    return _are_close(logits, planted) and _are_close(states, body_of(net)(tokens, use_cache=False)[0])


def _are_close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=1e-5, atol=1e-6)


@contextmanager
def _without_cross_entropy(net: Any) -> Iterator[list[Tensor]]:
    """Replace the model's cross-entropy by zero, so that its loss is only what it adds. Yields a zero per call."""
    zeros = []

    def zero(*args: Any, **kwargs: Any) -> Tensor:
        zeros.append(torch.zeros((), device=net.device))
        return zeros[-1]

    original = net.loss_function
    net.loss_function = zero
    try:
        yield zeros
    finally:
        net.loss_function = original


def _extra_loss(net: Any, tokens: Tensor) -> str | None:
    with _without_cross_entropy(net) as zeros:
        output = net(tokens, labels=tokens, use_cache=False)
    if not zeros or output.loss == 0:  # older models do not call loss_function, and add nothing
        return None
    return "router_loss" if isinstance(output.get("aux_loss"), Tensor) else "extra_loss"


def _keeps_samples_apart(net: Any, tokens: Tensor) -> bool:
    """Of two packed samples, the second must get the logits that it has alone, and not depend on the first."""
    embedded = []

    def track(_: Any, inputs: Any, x: Tensor) -> Tensor:
        embedded.append(x.detach().requires_grad_())
        return embedded[-1].clone()  # some models change it in place

    positions = torch.tensor([[0, 1, 0, 1]], device=tokens.device)
    try:
        with torch.enable_grad(), net.get_input_embeddings().register_forward_hook(track):
            logits = net(tokens, position_ids=positions, use_cache=False).logits
            (gradient,) = torch.autograd.grad(logits[0, 2:, 0].sum(), embedded[0])
        with torch.no_grad():
            alone = net(tokens[:, 2:], use_cache=False).logits.float()
    except (TypeError, RuntimeError, IndexError):  # it takes no positions, or never calls its embedding layer
        return False
    tolerance = 0.05 if torch.is_autocast_enabled(tokens.device.type) else 0.002
    is_as_alone = (logits[:, 2:].detach() - alone).norm() <= tolerance * alone.norm()
    return bool(is_as_alone) and not gradient[0, :2].any()


def _long_rope_threshold(config: Any) -> float:
    """Dynamic NTK scaling depends on the length too, but only beyond the context, where we never go."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    long_ropes = [scheme for scheme in (rope, *by_layer_type) if scheme.get("rope_type") == "longrope"]
    return min((scheme["original_max_position_embeddings"] for scheme in long_ropes), default=math.inf)

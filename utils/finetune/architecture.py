"""How a pretrained model differs from a Llama, and how to compute its logits if it does.

A few probing forward passes find that out. None depends on how large the weights are, so what they find at step 0
holds throughout the run.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Architecture:
    def __init__(self, net: Any, tokens: Tensor, longest_row: int) -> None:
        """tokens: [1, 4], on the model's device. The model is in evaluation mode."""
        with torch.no_grad():
            self.has_plain_head = type(net.get_output_embeddings()) is nn.Linear and _has_plain_head(net, tokens)
            self.extra_loss = _extra_loss(net, tokens)

        # From these lengths on, Llama 4 chunks and scales attention by a token's index in the row, not its position.
        config = net.config.get_text_config()
        limits = [getattr(config, name, None) or math.inf for name in ("attention_chunk_size", "floor_scale")]
        self.takes_packed_rows = longest_row < min(limits) and _keeps_samples_apart(net, tokens)

        # LongRoPE rescales all positions of a longer input. Dynamic NTK does so only beyond the context.
        rope = getattr(config, "rope_parameters", None) or {}
        schemes = [scheme for scheme in (rope, *rope.values()) if isinstance(scheme, dict)]  # one, or one a layer type
        lengths = [s["original_max_position_embeddings"] for s in schemes if s.get("rope_type") == "longrope"]
        self.rescales_above = min(lengths, default=math.inf)


def body_of(net: Any) -> Any:
    """The model without its output layer."""
    return net.get_decoder() if net.base_model is net else net.base_model


def towers(net: Any) -> set[nn.Module]:
    """The modules of a multimodal model that text never passes through, such as its vision encoder."""
    if net.config.get_text_config() is net.config:
        return set()
    text = {*net.get_decoder().modules(), net.get_output_embeddings()}
    return {module for module in net.modules() if text.isdisjoint(module.modules())}


def logits_at(net: Any, inputs: dict[str, Any], indices: Tensor, with_extra_loss: bool) -> tuple[Tensor, Any]:
    """By the model's own forward: logits [N, V] at these indices of the flattened tokens, and its extra loss there.

    Hooks let the output layer and the load-balancing loss see only those tokens. That saves memory, and keeps padding
    out of that loss. An attention mask would do so too, but transformers ignores packing when it is given one.
    """
    tokens = inputs["input_ids"]

    def pick_states(_: Any, args: tuple[Tensor, ...]) -> Tensor | None:
        return args[0].flatten(0, 1).index_select(0, indices)[None] if args[0].shape[:-1] == tokens.shape else None

    def pick_router_logits(_: Any, args: Any, output: Any) -> None:
        if by_layer := output.get("router_logits"):
            output["router_logits"] = tuple(x.flatten(0, -2).index_select(0, indices) for x in by_layer)

    with net.get_output_embeddings().register_forward_pre_hook(pick_states):
        if with_extra_loss:
            with body_of(net).register_forward_hook(pick_router_logits), _without_cross_entropy(net):
                output = net(**inputs, labels=tokens)  # they are never read, but without them it computes no loss
        else:
            output = net(**inputs)
    logits = output.logits.flatten(0, 1)
    is_picked = len(logits) == len(indices)  # not so if the model has not called its output layer on the states
    return logits if is_picked else logits.index_select(0, indices), output.get("loss")


def _has_plain_head(net: Any, tokens: Tensor) -> bool:
    """Whether the logits are the output layer's. It is made to return extremes, which any cap or scale would alter."""
    calls = []

    def plant_extremes(_: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        planted = torch.linspace(-1e4, 1e4, logits.numel(), device=logits.device)
        planted = planted.view_as(logits).to(logits.dtype)
        calls.append((inputs[0], planted.clone()))
        return planted

    with net.get_output_embeddings().register_forward_hook(plant_extremes):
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
    """The name under which we log what the model adds to the cross-entropy, if anything."""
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

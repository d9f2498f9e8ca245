"""What a pretrained model does beyond a Llama, found by trial. No trial depends on the size of its weights,
so what holds at step 0 holds throughout the run."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Architecture(NamedTuple):
    has_plain_head: bool  # the logits are the output layer's product with the body's states, and nothing more
    extra_loss: str | None  # our name for what its loss adds to the cross-entropy
    takes_packed_rows: bool  # it keeps samples apart where the positions restart
    short_length: float  # in longer inputs it encodes all positions otherwise, as LongRoPE does


def body_of(net: Any) -> Any:
    return net.get_decoder() if net.base_model is net else net.base_model


def examine(net: Any, tokens: Tensor, longest_row: int) -> Architecture:
    """tokens: [1, 4], on the model's device. The model is in evaluation mode."""
    config = net.config.get_text_config()
    # Llama 4 cuts its attention into chunks, and sharpens it, by the place in the row and not by the position.
    goes_by_place = min(getattr(config, name, None) or math.inf for name in ("attention_chunk_size", "floor_scale"))
    with torch.no_grad():
        has_plain_head, extra_loss = _has_plain_head(net, tokens), _extra_loss(net, tokens)
    takes_packed_rows = longest_row < goes_by_place and _keeps_samples_apart(net, tokens)
    return Architecture(has_plain_head, extra_loss, takes_packed_rows, _short_length(config))


def _has_plain_head(net: Any, tokens: Tensor) -> bool:
    """The output layer is made to return extreme logits, which any cap, scale or mask would alter."""
    head = net.get_output_embeddings()
    if type(head) is not torch.nn.Linear:
        return False
    calls = []

    def extreme(_: Any, inputs: tuple[Tensor, ...], logits: Tensor) -> Tensor:
        planted = torch.linspace(-1e4, 1e4, logits.numel(), device=logits.device).view_as(logits).to(logits.dtype)
        calls.append((inputs[0], planted.clone()))
        return planted

    with head.register_forward_hook(extreme):
        logits = net(tokens, use_cache=False).logits
    if len(calls) != 1 or body_of(net) is net:
        return False
    ((states, planted),) = calls
    return _are_equal(logits, planted) and _are_equal(states, body_of(net)(tokens, use_cache=False)[0])


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=1e-5, atol=1e-6)


@contextmanager
def without_cross_entropy(net: Any) -> Iterator[list[Tensor]]:
    """Inside, the model's loss is only what it adds to that, weighted as it likes. Gives the zeros in its place."""
    zeros = []

    def zero(*args: Any, **kwargs: Any) -> Tensor:
        zeros.append(torch.zeros((), device=net.device))
        return zeros[-1]

    own, net.loss_function = net.loss_function, zero
    try:
        yield zeros
    finally:
        net.loss_function = own


def _extra_loss(net: Any, tokens: Tensor) -> str | None:
    with without_cross_entropy(net) as zeros:
        output = net(tokens, labels=tokens, use_cache=False)
    if not zeros or output.loss == 0:  # older models compute the cross-entropy in place, and add nothing
        return None
    return "router_loss" if isinstance(output.get("aux_loss"), Tensor) else "extra_loss"


def _keeps_samples_apart(net: Any, tokens: Tensor) -> bool:
    """Then the second of two packed samples has a gradient of exactly zero for the first one's embeddings."""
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
    except (TypeError, RuntimeError, IndexError):  # it takes no positions, or looks its embeddings up otherwise
        return False
    rounding = 0.05 if torch.is_autocast_enabled(tokens.device.type) else 0.002
    counts_from_zero = (logits[:, 2:].detach() - alone).norm() <= rounding * alone.norm()
    return bool(counts_from_zero) and not gradient[0, :2].any()


def _short_length(config: Any) -> float:
    """Dynamic NTK scaling depends on the length too, but only beyond the context, where we never go."""
    rope = getattr(config, "rope_parameters", None) or {}
    schemes = [rope, *(scheme for scheme in rope.values() if isinstance(scheme, dict))]  # or one for each kind of layer
    long_ropes = [scheme for scheme in schemes if scheme.get("rope_type") == "longrope"]
    return min((scheme["original_max_position_embeddings"] for scheme in long_ropes), default=math.inf)

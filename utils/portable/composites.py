"""Functions for which torch chooses a kernel by the device, before the mode sees anything.

Each is written once for all devices, in ordinary torch: autograd differentiates it, and the mode covers its parts.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import check_normalised
from .rules import refuse


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not (train and p):
        return x
    scale = 1 / (1 - p) if p < 1 else 0.0
    return x * torch.empty_like(x).bernoulli_(1 - p).mul_(scale)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:  # several heads of queries share a head of keys and values
        k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), dim=-3) for x in (k, v))
    scores = (q * (1 / math.sqrt(q.size(-1)) if scale is None else scale)) @ k.mT
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if mask is None:
        return _dropout(scores.softmax(-1), dropout_p, train=True) @ v

    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    sees_nothing = scores.detach().amax(-1, keepdim=True) == -math.inf  # such a query gets 0, as in torch, not nan
    weights = scores.masked_fill(sees_nothing, 0.0).softmax(-1)
    return (_dropout(weights, dropout_p, train=True) @ v).masked_fill(sees_nothing, 0.0)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    check_normalised(x, shape, weight)
    mean_square = (x * x).mean(list(range(-len(shape), 0)), keepdim=True)
    y = x * (mean_square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return y if weight is None else y * weight


def _lstm(
    x: Tensor,
    state: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    per_layer = 4 if has_biases else 2
    if len(params) != layers * per_layer:
        refuse("an LSTM that is bidirectional or has proj_size")
    x = x.transpose(0, 1) if batch_first else x  # [T, B, width]
    last_h, last_c = [], []
    for layer, (h, c) in enumerate(zip(*state, strict=True)):
        w_input, w_hidden, *biases = params[layer * per_layer : (layer + 1) * per_layer]
        x = _dropout(x, dropout, train and layer > 0)
        outputs = []
        for from_input in F.linear(x, w_input, biases[0] + biases[1] if biases else None):
            gates = from_input + F.linear(h, w_hidden)
            write, forget, _, read = gates.sigmoid().chunk(4, dim=1)
            c = forget * c + write * gates.chunk(4, dim=1)[2].tanh()
            h = read * c.tanh()
            outputs.append(h)
        x = torch.stack(outputs)
        last_h.append(h)
        last_c.append(c)
    return x.transpose(0, 1) if batch_first else x, torch.stack(last_h), torch.stack(last_c)


@contextmanager
def applied() -> Iterator[None]:
    """Inside, these take the place of torch's own, in the whole process."""
    ours: dict[str, Any] = {
        "dropout": _dropout,
        "scaled_dot_product_attention": _attention,
        "rms_norm": _rms_norm,
        "lstm.input": _lstm,
    }
    for name in ("rnn_tanh.input", "rnn_tanh.data", "rnn_relu.input", "rnn_relu.data"):  # these choose by device too
        ours[name] = lambda *args: refuse("nn.RNN")
    with torch.library._scoped_library("aten", "IMPL") as library, ExitStack() as undo:
        # torch's RNNs would hand their weights to cuDNN, and its Transformer layers evaluate in a single kernel.
        backends: Any = torch.backends
        undo.callback(setattr, backends.cudnn, "enabled", backends.cudnn.enabled)
        undo.callback(backends.mha.set_fastpath_enabled, backends.mha.get_fastpath_enabled())
        backends.cudnn.enabled = False
        backends.mha.set_fastpath_enabled(False)
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
            for name, function in ours.items():
                library.impl(name, function, "CompositeImplicitAutograd")
        yield

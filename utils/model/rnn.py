"""torch's recurrent layers, where oneDNN or cuDNN would get them wrong."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def mend_rnns(net: nn.Module, o: Namespace) -> None:
    for module in net.modules():
        if isinstance(module, nn.RNNBase):
            module.forward = functools.partial(_forward, module, module.forward, o)


def _forward(rnn: nn.RNNBase, forward: Callable[..., Any], o: Namespace, /, *args: Any, **kwargs: Any) -> Any:
    if next(rnn.parameters()).is_cuda:
        return _on_cudnn(rnn, forward, o, *args, **kwargs)
    if not (isinstance(rnn, nn.LSTM) and (o.fp16 or o.bf16)):
        return forward(*args, **kwargs)
    # Under autocast, torch sends an LSTM to oneDNN even on CPUs for which that has no half-precision kernel.
    enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        return forward(*args, **kwargs)
    finally:
        torch.backends.mkldnn.enabled = enabled


def _on_cudnn(rnn: nn.RNNBase, forward: Callable[..., Any], o: Namespace, /, *args: Any, **kwargs: Any) -> Any:
    if rnn.training and rnn.dropout:
        # cuDNN's dropout has a state of its own, which a recomputation does not restore. Setting the generator's
        # state makes the next RNN seed it anew from that generator, which is restored.
        torch.cuda.set_rng_state(torch.cuda.get_rng_state())
    if not o.bf16:
        return forward(*args, **kwargs)
    # Autocast runs cuDNN's RNNs in float16 whatever its own type. Without a loss scale, small gradients would vanish.
    dtype = next(rnn.parameters()).dtype
    args, kwargs = tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))
    with torch.autocast("cuda", enabled=False):
        return forward(*args, **kwargs)

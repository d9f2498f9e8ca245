"""Any nn.Module from tokens to logits, as a LanguageModel. docs/models.md has the contract."""

import functools
import inspect
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import Refusal, log
from . import contract
from .interface import LanguageModel, Mems, autocast, map_mems
from .recompute import mend_transformers, recomputed
from .vocabulary import send

_LISTS = nn.ModuleList | nn.ModuleDict
_LAYERS = nn.Linear | nn.Conv1d | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase


class UserModel(LanguageModel):
    def __init__(self, net: nn.Module, o: Namespace) -> None:
        super().__init__()
        self.net = net
        self._options = o
        self._takes_mems = "mems" in inspect.signature(net.forward).parameters
        self._has_memory = self._takes_mems and o.mem_len != 0
        self._warn_once = functools.cache(log.warning)
        _check_parameters(net)
        for module in net.modules():
            if isinstance(module, nn.LSTM) and (o.fp16 or o.bf16):
                module.forward = functools.partial(_without_onednn, module.forward)  # type: ignore[method-assign]
        if o.gradient_checkpointing:
            self.checkpoint_blocks()
            mend_transformers(net, is_pretrained=False)
        self.train()

    @property
    def network(self) -> nn.Module:
        return self.net

    def states(self, tokens: Tensor, mems: Mems, mem_len: int | None) -> tuple[Tensor, Mems]:
        tokens = send(tokens.contiguous(), next(self.net.parameters()).device)
        returned = self.run(tokens, mems)
        output = dict(returned) if isinstance(returned, Mapping) else {"logits": returned}

        logits = output.pop("logits", None)
        expected = [*tokens.shape, self._options.vocab_size]
        if not (isinstance(logits, Tensor) and list(logits.shape) == expected and logits.is_floating_point()):
            raise Refusal(
                f"for tokens {list(tokens.shape)}, the model's logits are {_described(logits)}. Let forward return "
                f"[rows, tokens, vocab_size] = {expected}, or a dict with that as `logits`."
            )
        for name, value in _checked_losses(output.pop("losses", None)).items():
            self.add_loss(name, value)
        mems = output.pop("mems", None) if self._takes_mems else None
        mems = map_mems(lambda mem: _carried(mem, len(tokens)), mems)
        for name in output:
            self._warn_once(f"the model's `{name}` is not used: only logits and losses are, and mems if it takes them")
        keeps_memory = self._has_memory and mem_len != 0
        return logits, (mems if keeps_memory else None)

    def run(self, tokens: Tensor, mems: Mems) -> Any:
        return self.net(tokens, mems=mems) if self._takes_mems else self.net(tokens)

    def fit_memory(self, mems: Mems) -> Mems:
        return mems if self._has_memory else None

    def blocks(self) -> list[nn.Module]:
        """Whatever their names: the largest modules with matrices that hold neither an embedding nor the output's."""
        tables = {module.weight for module in self.net.modules() if isinstance(module, nn.Embedding)}
        found = _blocks_in(self.net, outside={*tables, self._output_weight()})
        return list(dict.fromkeys(found))  # a shared layer once

    def _output_weight(self) -> Any:
        """The matrix nearest to the logits in autograd's graph that has a row for each token, or more for padding."""
        o, precision = self._options, autocast(self._options, next(self.parameters()).device)
        with contract.on_trial(self), torch.enable_grad():
            logits, _ = contract.try_states(self, o, precision, torch.zeros(1, 1, dtype=torch.long), None)
        nodes, seen = deque([logits.grad_fn]), set()
        while nodes:
            node = nodes.popleft()
            if node is None or node in seen:
                continue
            seen.add(node)
            p = getattr(node, "variable", None)
            if p is not None and p.dim() > 1 and max(p.shape) >= o.vocab_size:
                return p
            nodes.extend(child for child, _ in node.next_functions)
        return None

    def checkpoint_blocks(self) -> None:
        if not (blocks := self.blocks()):
            raise Refusal("--gradient_checkpointing: the model has no layer to recompute. Leave it out.")
        for block in blocks:
            block.forward = functools.partial(recomputed, block, block.forward)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under the user's own names, so that their class loads a checkpoint's or an export's weights as they are."""
        return self.net.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.net.load_state_dict(*args, **kwargs)


def _check_parameters(net: nn.Module) -> None:
    if not any(p.requires_grad for p in net.parameters()):
        raise Refusal("the model has no parameter to train. Keep its layers in attributes or in an nn.ModuleList.")
    for name, module in net.named_modules():
        if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
            raise Refusal(f"the model's {name} is lazy, so the optimizer cannot know its size. Give it its sizes.")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
            raise Refusal(f"the model's {name} has sparse gradients, which cannot be clipped. Leave out sparse=True.")


def _blocks_in(parent: nn.Module, outside: set[Any]) -> Iterator[nn.Module]:
    """Go down through lists of layers, and through modules that hold a parameter which is `outside` all blocks."""
    is_listed = isinstance(parent, _LISTS | nn.Sequential)
    for child in parent.children():
        is_list = isinstance(child, _LISTS) or (isinstance(child, nn.Sequential) and not is_listed)
        has_layer = any(isinstance(module, _LAYERS) for module in child.modules())
        has_matrix = any(p.dim() > 1 for p in child.parameters())
        if is_list or not outside.isdisjoint(child.parameters()):
            yield from _blocks_in(child, outside)
        elif has_layer or (is_listed and has_matrix):  # elsewhere, a bare matrix is a table of positions
            yield child


def _without_onednn(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Under autocast, torch sends an LSTM to oneDNN even on CPUs for which that has no half-precision kernel."""
    enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        return forward(*args, **kwargs)
    finally:
        torch.backends.mkldnn.enabled = enabled


def _described(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{list(value.shape)} of {value.dtype}"
    return "missing" if value is None else f"a {type(value).__name__}"


def _checked_losses(losses: Any) -> Mapping[str, Tensor]:
    remedy = "Return them as a dict of name -> mean, each a tensor with one number"
    if not isinstance(losses, Mapping | None):
        raise Refusal(f"the model's losses are {_described(losses)}. {remedy}.")
    for name, value in (losses or {}).items():
        if not (isinstance(name, str) and isinstance(value, Tensor) and value.numel() == 1):
            raise Refusal(f"the model's loss {name!r} is {_described(value)}. {remedy}.")
    return losses or {}


def _carried(mem: Any, rows: int) -> Tensor:
    """A copy laid out as a checkpoint will return it, because rounding can depend on the layout."""
    if not (isinstance(mem, Tensor) and mem.dim() > 1 and mem.size(1) == rows):
        raise Refusal(
            f"for {rows} row(s), one of the model's mems is {_described(mem)}. Return tensors with the rows on "
            "dimension 1, as an LSTM does: mem[None] makes one of [rows, ...]."
        )
    return mem.detach().clone(memory_format=torch.contiguous_format)

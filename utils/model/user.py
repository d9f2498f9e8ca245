"""--model=FILE.py:NAME: any nn.Module from tokens to logits, as a LanguageModel. docs/models.md has the contract."""

import functools
import importlib.util
import inspect
import logging
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import Refusal, located
from ..interfaces import LanguageModel, Mems, map_mems
from .contract import probing
from .vocabulary import send

log = logging.getLogger("samebits")

_LISTS = nn.ModuleList | nn.ModuleDict
_LAYERS = nn.Linear | nn.Conv1d | nn.MultiheadAttention | nn.RNNBase | nn.RNNCellBase


def from_file(o: Namespace) -> nn.Module:
    """NAME(vocab_size=V, **model_args)."""
    file, _, name = o.model.rpartition(":")
    try:
        source = Path(file).read_bytes()
    except OSError as error:
        raise Refusal(f"--model: {file} cannot be read: {error.strerror}. Check the path.") from None
    arguments = o.model_args or {}
    if "vocab_size" in arguments:
        raise Refusal("--model_args: vocab_size comes from the tokenizer. Leave it out.")

    try:
        module = _run(Path(file).absolute(), source)
    except Exception as error:
        raise Refusal(f"--model: {file} cannot be imported: {located(error)}. Mend the file.") from error
    if not callable(make := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise Refusal(f"--model: {file} has no class or function {name}. It has: {', '.join(defined) or 'none'}.")
    try:
        net = make(vocab_size=o.vocab_size, **arguments)
    except Exception as error:
        call = ", ".join(f"{key}={value!r}" for key, value in {"vocab_size": o.vocab_size, **arguments}.items())
        raise Refusal(f"--model: {name}({call}) fails: {located(error)}. Check it and --model_args.") from error
    if not isinstance(net, nn.Module):
        raise Refusal(f"--model: {name}() returns a {type(net).__name__}. Return a torch.nn.Module.")
    return net


@functools.cache
def _run(file: Path, source: bytes) -> ModuleType:
    """Import the file, anew if it was edited. It may import its neighbours, with or without a leading dot."""
    name = "_samebits_model"
    for earlier in [key for key in sys.modules if key.partition(".")[0] == name]:
        del sys.modules[earlier]
    for folder in (file.parent, Path.cwd()):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
    spec = importlib.util.spec_from_file_location(name, file, submodule_search_locations=[str(file.parent)])
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(source, file, "exec"), vars(module))  # a .pyc would hide a second edit within one second
    return module


class UserModel(LanguageModel):
    def __init__(self, net: nn.Module, o: Namespace) -> None:
        super().__init__()
        self.net = net
        self._vocab_size = o.vocab_size
        self._takes_mems = "mems" in inspect.signature(net.forward).parameters
        self._has_memory = self._takes_mems and o.mem_len != 0
        self._unused: set[str] = set()  # what forward returns in vain, and has been warned of
        if not any(p.requires_grad for p in net.parameters()):
            raise Refusal("the model has no parameter to train. Keep its layers in attributes or in an nn.ModuleList.")
        for module in net.modules():
            if isinstance(module, nn.LSTM) and (o.fp16 or o.bf16):
                module.forward = functools.partial(_without_onednn, module.forward)  # type: ignore[method-assign]
        if o.gradient_checkpointing:
            self.checkpoint_blocks()
        self.train()

    @property
    def network(self) -> nn.Module:
        return self.net

    def states(self, tokens: Tensor, mems: Mems, mem_len: int | None) -> tuple[Tensor, Mems]:
        tokens = send(tokens.contiguous(), next(self.net.parameters()).device)
        returned = self.run(tokens, mems)
        output = dict(returned) if isinstance(returned, Mapping) else {"logits": returned}

        logits = output.pop("logits", None)
        expected = [*tokens.shape, self._vocab_size]
        if not (isinstance(logits, Tensor) and list(logits.shape) == expected and logits.is_floating_point()):
            raise Refusal(
                f"for tokens {list(tokens.shape)}, the model's logits are {_described(logits)}. Let forward return "
                f"[rows, tokens, vocab_size] = {expected}, or a dict with that as `logits`."
            )
        for name, value in _checked_losses(output.pop("losses", None)).items():
            self.add_loss(name, value)
        mems = output.pop("mems", None) if self._takes_mems else None
        mems = map_mems(lambda mem: _carried(mem, len(tokens)), mems)
        for name in sorted(output.keys() - self._unused):
            self._unused.add(name)
            log.warning(f"the model's `{name}` is not used: only logits, losses and, if forward takes them, mems are")
        return logits, mems if self._has_memory and mem_len != 0 else None

    def run(self, tokens: Tensor, mems: Mems) -> Any:
        return self.net(tokens, mems=mems) if self._takes_mems else self.net(tokens)

    def fit_memory(self, mems: Mems) -> Mems:
        return mems if self._has_memory else None

    def blocks(self) -> list[nn.Module]:
        """Whatever their names: the largest modules with matrices that hold neither an embedding nor the output's."""
        ends = {module.weight for module in self.net.modules() if isinstance(module, nn.Embedding)}
        ends.add(self._output_weight())

        def within(parent: nn.Module) -> Iterator[nn.Module]:
            in_stack = isinstance(parent, _LISTS | nn.Sequential)
            for child in parent.children():
                is_stack = isinstance(child, _LISTS) or (isinstance(child, nn.Sequential) and not in_stack)
                has_layer = any(isinstance(module, _LAYERS) for module in child.modules())
                has_matrix = any(p.dim() > 1 for p in child.parameters())
                if is_stack or not ends.isdisjoint(child.parameters()):
                    yield from within(child)
                elif has_layer or (in_stack and has_matrix):  # elsewhere, a bare matrix is a table of positions
                    yield child

        return list(dict.fromkeys(within(self.net)))  # a shared layer once

    def _output_weight(self) -> Any:
        """The matrix with a row for each token that is nearest to the logits, in autograd's graph."""
        with probing(self), torch.enable_grad():
            self.eval()
            logits, _ = self.states(torch.zeros(1, 1, dtype=torch.long), None, None)
        nodes, seen = deque([logits.grad_fn]), set()
        while nodes:
            node = nodes.popleft()
            if node is None or node in seen:
                continue
            seen.add(node)
            p = getattr(node, "variable", None)
            if p is not None and p.dim() == 2 and self._vocab_size in p.shape:
                return p
            nodes.extend(child for child, _ in node.next_functions)
        return None

    def checkpoint_blocks(self) -> None:
        if not (blocks := self.blocks()):
            raise Refusal("--gradient_checkpointing: the model has no layer to recompute. Leave it out.")
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Under the user's own names, so that their class loads a checkpoint's or an export's weights as they are."""
        return self.net.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.net.load_state_dict(*args, **kwargs)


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

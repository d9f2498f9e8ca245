"""Is this a language model? A few small forward passes tell before step 1, and leave the model as it was."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import arithmetic
from ..errors import Refusal, located
from ..randomness import keyed
from ..text.batches import IGNORE, Batch
from .interface import LanguageModel, Mems, Scored, autocast, map_mems

_LENGTH = 16  # of the rows on which causality is checked
_LONG_ENOUGH = 4096  # to try a model that is meant to take any length


def check(model: LanguageModel, o: Namespace, device: torch.device) -> None:
    check_lengths(model, o, device)
    if model.predicts_targets and (mode := mode_that_looks_ahead(model, o, device)):
        raise Refusal(
            f"in {mode}, the model's logits depend on later tokens, or on other rows, so it would learn to copy its "
            "targets. Give attention a causal mask (is_causal=True), pad convolutions on the left only, and look for "
            "BatchNorm, or a layer that lacks batch_first=True. Experts with a capacity limit, or that choose their "
            "tokens, do this too. If it is intended, add --no_check_model."
        )


def check_types(model: LanguageModel) -> None:
    for name, p in model.network.named_parameters():
        if p.requires_grad and p.dtype != torch.float32:
            raise Refusal(
                f"the model's {name} is {p.dtype}, and only float32 is trained. Make it that, or torch.view_as_real() "
                "of that. In 16 bits, small updates would be lost; --bf16 gives the speed without that."
            )


def check_lengths(model: LanguageModel, o: Namespace, device: torch.device) -> None:
    if model.context is not None:  # it has already refused longer inputs
        return
    train_length, eval_length = o.tgt_len, o.eval_tgt_len
    if model.takes_any_length:  # an option may far exceed the text, and what fits in memory
        train_length = min(train_length, _LONG_ENOUGH)
        eval_length = min(eval_length, 2 * train_length)
    with on_trial(model), torch.no_grad(), autocast(o, device):
        mems = None
        for length in (train_length, eval_length, 1):  # an evaluation's last segment and a prompt can be short
            mems = try_states(model, o, torch.randint(o.vocab_size, (1, length)), mems).mems


def mode_that_looks_ahead(model: LanguageModel, o: Namespace, device: torch.device) -> str | None:
    """In which the logits can see later tokens. None if the model is causal."""
    with on_trial(model), torch.no_grad():
        if _looks_ahead(model, o, device):
            return "evaluation"
        model.train()  # BatchNorm, for one, sees the future in training only
        with _NoDropout():
            return "training" if _looks_ahead(model, o, device) else None


class _NoDropout(TorchFunctionMode):
    """In a mixture of experts, dropout's masks shift with the routing of other tokens, though it is causal."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is nn.functional.dropout else func(*args, **kwargs or {})


def _looks_ahead(model: LanguageModel, o: Namespace, device: torch.device) -> bool:
    # A mixture of experts rounds differently when other tokens are routed differently. That does not break causality.
    # Nor does --portable, where a large value at a masked position coarsens the rounding of the others.
    tolerance = 1e-2 if o.tf32 or arithmetic.is_portable() else 1e-4
    with autocast(o, device):
        influence = _influence(model, o)
    if influence > tolerance and (o.fp16 or o.bf16):
        try:
            influence = _influence(model, o)  # in float32
        except Refusal:  # it runs in half precision only
            tolerance = 0.1
    return influence > tolerance


def _influence(model: LanguageModel, o: Namespace) -> float:
    """Change the ends of some rows. How far do the other positions move, relative to those ends?"""
    T = min(o.tgt_len, _LENGTH)
    first_changed = [1, T // 2 + 1, T, T - 1]  # for each row: nearly all of it, half, nothing, its last token
    is_changed = torch.arange(T) >= torch.tensor(first_changed)[:, None]
    tokens = torch.randint(o.vocab_size, is_changed.shape)
    changed = (tokens + is_changed) % o.vocab_size
    targets = tokens if model.gets_targets else None  # with them, the model may take another path

    influence, mems = 0.0, None
    for _ in range(2):  # the second time with memory, which shifts the mask
        first, second = (try_states(model, o, each, mems, targets) for each in (tokens, changed))
        direction = torch.randn(first.states.size(-1)).to(first.states.device)
        moved = (_projected(second.states, direction) - _projected(first.states, direction)).abs()
        influence = max(influence, float(moved[~is_changed].max() / moved.max().clamp(min=1e-30)))
        if (mems := first.mems) is None:
            break
    return influence


def _projected(h: Tensor, direction: Tensor) -> Tensor:
    """[rows, T, width] -> one number for each position, on the CPU. Masked logits, such as -inf, are left out."""
    return torch.tensor((torch.where(h.abs() < 1e4, h, 0) * direction).sum(-1).tolist())


@contextmanager
def on_trial(model: LanguageModel) -> Iterator[None]:
    """Inside, the model is in evaluation mode, and nothing that it does to itself lasts.

    Weights of zero are random meanwhile, because a branch whose output starts at zero would hide what it sees.
    """
    weights = {p: p.data for p in model.parameters() if p.requires_grad}
    is_compiled = any(module._compiled_call_impl for module in model.modules())
    with _undone(model), torch.compiler.set_stance("force_eager") if is_compiled else nullcontext():
        try:
            for p in weights:  # even a forward pass may change them, as nn.Embedding(max_norm=1) does
                p.data = torch.where(p.any(), p.data, 0.02 * torch.randn_like(p))
            model.eval()
            yield
        finally:
            for p, data in weights.items():
                p.data = data


@contextmanager
def _undone(model: LanguageModel) -> Iterator[None]:
    """Afterwards, the model's buffers and attributes are as before, and so are the generators."""
    with keyed(next(model.parameters()).device, "trial"), model.snapshot().visited():
        yield


def try_states(model: LanguageModel, o: Namespace, tokens: Tensor, mems: Mems = None, targets: Any = None) -> Scored:
    mems = map_mems(torch.clone, mems)
    with attempt(model, tokens):
        if targets is None:
            return Scored(*model.states(tokens, mems, o.mem_len), {})
        return model.states_to_score(Batch(tokens, targets, mems is None), mems, o.mem_len)


@contextmanager
def attempt(model: LanguageModel, tokens: Tensor) -> Iterator[None]:
    """Around a forward pass on trial. All have the same draws and buffers, so only their inputs make a difference."""
    shapes = _saved_shapes(model)
    try:
        with _undone(model):
            yield
            changed = _saved_shapes(model) - shapes
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(
            f"the model fails on tokens {list(tokens.shape)}: {located(error)}. Mend it: it must take any number of "
            "rows, of --tgt_len and of --eval_tgt_len tokens, and its own mems in plain tuples, lists and dicts. It "
            f"must leave out the targets that are {IGNORE}, and run without targets, as in sampling."
        ) from error
    if changed:
        name, shape = min(changed)
        raise Refusal(
            f"a forward pass adds {name} to the model's state_dict, or resizes it, so a new model could not load a "
            f"checkpoint. Register it with persistent=False if it is a cache, or else in __init__ as {list(shape)}."
        )


def _saved_shapes(model: nn.Module) -> set[tuple[str, torch.Size]]:
    return {(name, value.shape) for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def graph(model: LanguageModel, o: Namespace) -> Iterator[Any]:
    """The nodes of autograd's graph for one token, those nearest to the output first."""
    with on_trial(model), torch.enable_grad(), autocast(o, next(model.parameters()).device):
        output = try_states(model, o, torch.zeros(1, 1, dtype=torch.long)).states
    nodes, seen = deque([output.grad_fn]), set()
    while nodes:
        node = nodes.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            nodes.extend(child for child, _ in node.next_functions)

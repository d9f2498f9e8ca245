"""Is this a language model? A few small forward passes tell before step 1, and leave the model as it was."""

from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import arithmetic
from ..errors import Refusal, located
from ..randomness import keyed
from ..text.batches import Batch
from .interface import LanguageModel, Mems, autocast, map_mems

_LENGTH = 16  # of the rows on which causality is checked
_LONG_ENOUGH = 4096  # to try a model that is meant to take any length
_HOW_TO_SKIP = (
    "Experts with a capacity limit, or that choose their tokens, do this too. If it is intended, add --no_check_model."
)


def check(model: LanguageModel, o: Namespace, device: torch.device) -> None:
    check_lengths(model, o, device)
    if model.predicts_targets and (problem := leak(model, o, device)):
        raise Refusal(problem)


def check_types(model: LanguageModel) -> None:
    for name, p in model.network.named_parameters():
        if p.requires_grad and p.dtype != torch.float32:
            raise Refusal(
                f"the model's {name} is {p.dtype}, and only float32 is trained. Make it that, or torch.view_as_real() "
                "of that. In 16 bits, small updates would be lost; --bf16 gives the speed without that."
            )


def leak(model: LanguageModel, o: Namespace, device: torch.device) -> str | None:
    """How the model's logits can see later tokens, with the remedy. None if it is causal."""
    with on_trial(model), torch.no_grad():
        in_evaluation = _leak_in_this_mode(model, o, device)
        model.train()  # BatchNorm, for one, sees the future in training only
        with _NoDropout():
            return in_evaluation or _leak_in_this_mode(model, o, device)


class _NoDropout(TorchFunctionMode):
    """In a mixture of experts, dropout's masks shift with the routing of other tokens, though it is causal."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is nn.functional.dropout else func(*args, **kwargs or {})


def check_lengths(model: LanguageModel, o: Namespace, device: torch.device) -> None:
    if model.context is None:  # a model that knows its context has already refused longer inputs
        train_length, eval_length = o.tgt_len, o.eval_tgt_len
        if model.takes_any_length:  # an option may far exceed the text, and what fits in memory
            train_length = min(train_length, _LONG_ENOUGH)
            eval_length = min(eval_length, 2 * train_length)
        with on_trial(model), torch.no_grad():
            mems = None
            for length in (train_length, eval_length, 1):  # an evaluation's last segment and a prompt can be short
                _, mems = try_states(model, o, autocast(o, device), torch.randint(o.vocab_size, (1, length)), mems)


@contextmanager
def on_trial(model: LanguageModel) -> Iterator[None]:
    """Inside, the model is in evaluation mode, and nothing that it does to itself lasts.

    Weights of zero are random meanwhile, because a branch whose output starts at zero would hide what it sees.
    """
    weights = {p: p.data for p in model.parameters() if p.requires_grad}
    with _undone(model):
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
    """Inside, the model runs uncompiled. Afterwards it is as before, and so are the generators."""
    with ExitStack() as stack:
        stack.enter_context(keyed(next(model.parameters()).device, "trial"))
        if any(module._compiled_call_impl for module in model.modules()):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(model.snapshot().visited())
        yield


def try_states(
    model: LanguageModel, o: Namespace, precision: torch.autocast, tokens: Tensor, mems: Mems, targets: Any = None
) -> tuple[Tensor, Mems]:
    given = f"tokens {list(tokens.shape)}"
    if mems is not None:
        given += " and its own mems, in plain tuples, lists and dicts"
    if model.gets_targets and targets is None:
        given += ", without targets, as in sampling"
    remedy = "Mend it: it must take any number of rows, of --tgt_len and of --eval_tgt_len tokens"
    with attempt(model, given, remedy), precision:
        if targets is None:
            return model.states(tokens, map_mems(torch.clone, mems), o.mem_len)
        return model.states_to_score(Batch(tokens, targets, mems is None), map_mems(torch.clone, mems), o.mem_len)[:2]


@contextmanager
def attempt(model: LanguageModel, given: str, remedy: str) -> Iterator[None]:
    """Around a forward pass. Each has the same random draws and buffers, so that only its input makes a difference."""
    shapes = _saved_shapes(model)
    try:
        with _undone(model):
            yield
            changed = _saved_shapes(model) - shapes
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"the model fails on {given}: {located(error)}. {remedy}.") from error
    if changed:
        name, shape = min(changed)
        raise Refusal(
            f"a forward pass adds {name} to the model's state_dict, or resizes it, so a new model could not load a "
            f"checkpoint. Register it with persistent=False if it is a cache, or else in __init__ as {list(shape)}."
        )


def graph(model: LanguageModel, o: Namespace) -> Iterator[Any]:
    """The nodes of autograd's graph for one token, those nearest to the output first."""
    precision = autocast(o, next(model.parameters()).device)
    with on_trial(model), torch.enable_grad():
        output, _ = try_states(model, o, precision, torch.zeros(1, 1, dtype=torch.long), None)
    nodes, seen = deque([output.grad_fn]), set()
    while nodes:
        node = nodes.popleft()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            nodes.extend(child for child, _ in node.next_functions)


def _saved_shapes(model: nn.Module) -> set[tuple[str, torch.Size]]:
    return {(name, value.shape) for name, value in model.state_dict().items() if isinstance(value, Tensor)}


def _leak_in_this_mode(model: LanguageModel, o: Namespace, device: torch.device) -> str | None:
    # A mixture of experts rounds differently when other tokens are routed differently. That does not break causality.
    # Nor does --portable, where a large value at a masked position coarsens the rounding of the others.
    tolerance = 1e-2 if o.tf32 or arithmetic.is_portable() else 1e-4
    of_later_tokens, of_other_rows = _influences(model, o, autocast(o, device))
    if max(of_later_tokens, of_other_rows) > tolerance and (o.fp16 or o.bf16):
        try:
            of_later_tokens, of_other_rows = _influences(model, o, torch.autocast(device.type, enabled=False))
        except Refusal:  # it runs in half precision only
            tolerance = 0.1

    mode = "training" if model.training else "evaluation"
    if of_other_rows > tolerance:
        return (
            f"in {mode}, the model's logits for one row depend on other rows, which hold later tokens of the text. "
            f"Look for a layer that takes [tokens, rows] and lacks batch_first=True, or for BatchNorm. {_HOW_TO_SKIP}"
        )
    if of_later_tokens > tolerance:
        return (
            f"in {mode}, the model's logits depend on later tokens, so it would learn to copy its targets. Give "
            f"attention a causal mask (is_causal=True), and pad convolutions on the left only. {_HOW_TO_SKIP}"
        )
    return None


def _influences(model: LanguageModel, o: Namespace, precision: torch.autocast) -> tuple[float, float]:
    """Change the ends of some rows. How far do earlier positions move, and an untouched row, relative to those ends?"""
    T = min(o.tgt_len, _LENGTH)
    first_changed = [1, T // 2 + 1, T, T - 1]  # for each row: nearly all of it, half, nothing, its last token
    untouched_row = first_changed.index(T)
    is_changed = torch.arange(T) >= torch.tensor(first_changed)[:, None]
    tokens = torch.randint(o.vocab_size, is_changed.shape)
    changed = (tokens + is_changed) % o.vocab_size
    targets = tokens if model.gets_targets else None  # with them, the model may take another path

    of_later_tokens, of_other_rows, mems = 0.0, 0.0, None
    for _ in range(2):  # the second time with memory, which shifts the mask
        h, next_mems = try_states(model, o, precision, tokens, mems, targets)
        h_changed, _ = try_states(model, o, precision, changed, mems, targets)
        direction = torch.randn(h.size(-1)).to(h.device)
        moved = (_projected(h_changed, direction) - _projected(h, direction)).abs()
        moved /= moved.max().clamp(min=1e-30)
        of_later_tokens = max(of_later_tokens, float(moved[~is_changed].max()))
        of_other_rows = max(of_other_rows, float(moved[untouched_row].max()))
        if (mems := next_mems) is None:
            break
    return of_later_tokens, of_other_rows


def _projected(h: Tensor, direction: Tensor) -> Tensor:
    """[rows, T, width] -> one number for each position, on the CPU. Masked logits, such as -inf, are left out."""
    return torch.tensor((torch.where(h.abs() < 1e4, h, 0) * direction).sum(-1).tolist())

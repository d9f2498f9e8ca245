"""Is this a language model? A few small forward passes tell before step 1, and change no bit."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..errors import Refusal, located
from ..interfaces import LanguageModel, Mems, map_mems
from ..optim.precision import autocast
from ..run.randomness import keyed

_LENGTH = 16  # of the rows in which a look ahead is sought
_ESCAPE = "If that is intended, add --no_check_model."


def check(model: LanguageModel, o: Namespace, device: torch.device) -> None:
    if not hasattr(model, "states"):
        raise Refusal(f"{type(model).__name__} is no LanguageModel. Give it as --model=FILE.py:NAME, which wraps it.")
    with probing(model), torch.no_grad(), _without_zeros(model):
        model.eval()
        if getattr(model, "context", None) is None:
            mems = None
            for length in (o.tgt_len, o.eval_tgt_len, 1):  # an evaluation's last segment and a prompt can be short
                _, mems = _states(model, o, autocast(o, device), torch.randint(o.vocab_size, (1, length)), mems)
        _check_causal(model, o, device)

        model.train()  # BatchNorm, for one, sees the future in training only
        for module in model.modules():
            if isinstance(module, nn.Dropout):  # in a mixture of experts, its masks would shift with the routing
                module.eval()
        _check_causal(model, o, device)


@contextmanager
def probing(model: nn.Module) -> Iterator[None]:
    """Inside, the model runs uncompiled, on copies of its buffers. Afterwards it and the generators are as before."""
    modes = {module: module.training for module in model.modules()}
    buffers = [(module, name, b) for module in modes for name, b in module.named_buffers(recurse=False)]
    with ExitStack() as stack:
        stack.enter_context(keyed(next(model.parameters()).device, "probing"))
        if any(module._compiled_call_impl for module in modes):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        try:
            for module, name, buffer in buffers:
                setattr(module, name, buffer.clone())
            yield
        finally:
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
            for module, training in modes.items():
                module.training = training


@contextmanager
def _without_zeros(model: nn.Module) -> Iterator[None]:
    """A branch whose output matrix starts at zero would hide what it sees."""
    zeros = {p: p.data for p in model.parameters() if p.requires_grad and not p.any()}
    try:
        for p in zeros:
            p.data = 0.02 * torch.randn_like(p)
        yield
    finally:
        for p, data in zeros.items():
            p.data = data


def _states(
    model: LanguageModel, o: Namespace, precision: torch.autocast, tokens: Tensor, mems: Mems
) -> tuple[Tensor, Mems]:
    """Each call has the same random draws and buffers, so that only the tokens can make a difference."""
    try:
        with probing(model), precision:
            return model.states(tokens, map_mems(torch.clone, mems), o.mem_len)
    except Refusal:
        raise
    except Exception as error:
        given = f"tokens {list(tokens.shape)}" + ("" if mems is None else " and its own mems")
        raise Refusal(
            f"the model fails on {given}: {located(error)}. It must take any number of rows, and from 1 to "
            f"{max(o.tgt_len, o.eval_tgt_len)} tokens (--tgt_len, --eval_tgt_len). Mend it, or lower those."
        ) from error


def _check_causal(model: LanguageModel, o: Namespace, device: torch.device) -> None:
    # A mixture of experts rounds differently when other tokens are routed differently. That is no look ahead.
    tolerance = 1e-2 if o.tf32 else 1e-4
    later, other_rows = _influences(model, o, autocast(o, device))
    if max(later, other_rows) > tolerance and (o.fp16 or o.bf16):
        try:
            later, other_rows = _influences(model, o, torch.autocast(device.type, enabled=False))
        except Refusal:  # it runs in half precision only
            tolerance = 0.1

    mode = "training" if model.training else "evaluation"
    if other_rows > tolerance:
        raise Refusal(
            f"in {mode}, the model's logits for one row depend on other rows, which hold later tokens of the text. "
            f"Look for a layer that takes [tokens, rows] and lacks batch_first=True, or for BatchNorm. {_ESCAPE}"
        )
    if later > tolerance:
        raise Refusal(
            f"in {mode}, the model's logits depend on later tokens, so it would learn to copy its targets. Give "
            f"attention a causal mask (is_causal=True), and pad convolutions on the left only. {_ESCAPE}"
        )


def _influences(model: LanguageModel, o: Namespace, precision: torch.autocast) -> tuple[float, float]:
    """Change the ends of some rows. How far do earlier positions move, and another row, relative to those ends?"""
    T = min(o.tgt_len, _LENGTH)
    starts = torch.tensor([[1], [T // 2 + 1], [T], [T - 1]])  # where each row's change starts. One row has none.
    is_changed = torch.arange(T) >= starts
    tokens = torch.randint(o.vocab_size, (len(starts), T))
    changed = (tokens + is_changed) % o.vocab_size

    later, other_rows, mems = 0.0, 0.0, None
    for _ in range(2):  # the second time with memory, which shifts the mask
        h, next_mems = _states(model, o, precision, tokens, mems)
        h_changed, _ = _states(model, o, precision, changed, mems)
        direction = torch.randn(h.size(-1)).to(h.device)  # one number for each position is enough to compare
        before, after = (torch.tensor((x * direction).sum(-1).tolist()) for x in (h, h_changed))
        moved = (after - before).abs()  # [rows, T]
        moved /= moved.max().clamp(min=1e-30)
        later = max(later, float(moved[~is_changed].max()))
        other_rows = max(other_rows, float(moved[2].max()))
        if (mems := next_mems) is None:
            break
    return later, other_rows

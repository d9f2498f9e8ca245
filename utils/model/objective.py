"""What a user's model does with the targets. A few forward passes tell, and leave the model as it was."""

from argparse import Namespace

import torch
from torch import Tensor

from ..config.code import is_code
from ..errors import Refusal
from ..text.batches import IGNORE, Batch
from . import contract
from .interface import autocast
from .user import UserModel

_ROWS, _LENGTH = 4, 64


def examine(model: UserModel, o: Namespace, device: torch.device) -> None:
    """Set the model's gets_targets, has_own_loss and predicts_targets."""
    precision = autocast(o, device)
    with contract.on_trial(model):
        tokens, *targets = torch.randint(o.vocab_size, (3, _ROWS, min(o.tgt_len, _LENGTH)))
    if _gives_only_cross_entropy(model, o, tokens, targets[0]):
        model.gets_targets = False  # as in nanochat: without them it gives logits, which evaluations need too
        return

    losses = []
    for each in targets:
        if not is_code(o.data):  # the last rows of a text's evaluation are padded
            each[-1, -1] = IGNORE
        given = f"tokens {list(tokens.shape)} and their targets, of which {IGNORE} marks those to leave out"
        with contract.on_trial(model), contract.attempt(model, given), torch.enable_grad(), precision:
            losses.append(model.train().states_to_score(Batch(tokens, each, True), None, None).means.get("loss"))
    first, second = losses
    if first is None or second is None:
        return
    if not first.requires_grad:
        raise Refusal("the model's loss has no gradient. Compute it from the logits, without detach() or no_grad().")
    model.has_own_loss = True
    reads_targets = not torch.equal(first.nan_to_num(), second.nan_to_num())
    model.predicts_targets = reads_targets or not contract.leak(model, o, device)


def _gives_only_cross_entropy(model: UserModel, o: Namespace, tokens: Tensor, targets: Tensor) -> bool:
    """Whether the targets make it return a bare loss, in place of its logits. Any other bare loss is refused."""
    precision = autocast(o, next(model.parameters()).device)
    with contract.on_trial(model), torch.no_grad():
        model.train()
        with contract.attempt(model, f"tokens {list(tokens.shape)} and their targets"), precision:
            bare = model.run(tokens, targets, None)
        if not (isinstance(bare, Tensor) and bare.numel() == 1):
            return False
        logits, _ = contract.try_states(model, o, precision, tokens, None)
        cross_entropy, _ = model.vocabulary.scores(logits.flatten(0, 1), targets.flatten())
    if not torch.isclose(bare.float(), cross_entropy.mean(), rtol=1e-2 if o.fp16 or o.bf16 else 1e-5):
        raise Refusal("given targets, the model returns only its loss. Return {'logits': logits, 'loss': loss}.")
    return True

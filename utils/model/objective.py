"""What a user's model does with the targets. A few forward passes tell, and leave the model as it was."""

from argparse import Namespace

import torch
from torch import Tensor

from ..config.code import is_code
from ..errors import Refusal
from ..text.batches import IGNORE
from . import contract
from .interface import autocast
from .user import UserModel

_ROWS, _LENGTH = 4, 64


def examine(model: UserModel, o: Namespace, device: torch.device) -> None:
    """Set the model's gets_targets, has_own_loss and predicts_targets."""
    with contract.on_trial(model), torch.no_grad(), autocast(o, device):
        tokens, *targets = torch.randint(o.vocab_size, (3, _ROWS, min(o.tgt_len, _LENGTH)))
        is_plain = _gives_only_cross_entropy(model.train(), o, tokens, targets[0])
    if is_plain:
        model.gets_targets = False  # as in nanochat: without them it gives logits, which evaluations need too
        return

    def logits_and_loss(targets: Tensor) -> tuple[Tensor, Tensor | None]:
        if not is_code(o.data):  # the last rows of a text's evaluation are padded
            targets[-1, -1] = IGNORE
        with contract.on_trial(model), torch.enable_grad(), autocast(o, device):
            logits, _, means = contract.try_states(model.train(), o, tokens, None, targets)
        return logits.detach().nan_to_num(), means.get("loss")

    (logits, loss), (other_logits, other_loss) = map(logits_and_loss, targets)
    logits_read_targets = not torch.equal(logits, other_logits)
    if loss is None or other_loss is None:
        if logits_read_targets:
            raise Refusal("the model's logits depend on its targets, so it would copy them. Use those only in a loss.")
        return
    if not loss.requires_grad:
        raise Refusal("the model's loss has no gradient. Compute it from the logits, without detach() or no_grad().")
    model.has_own_loss = True
    if logits_read_targets:  # it denoises them
        model.predicts_targets = False
    elif torch.equal(loss.nan_to_num(), other_loss.nan_to_num()):  # it has targets of its own, and may look ahead
        model.predicts_targets = not contract.mode_that_looks_ahead(model, o, device)


def _gives_only_cross_entropy(model: UserModel, o: Namespace, tokens: Tensor, targets: Tensor) -> bool:
    """Whether the targets make it return a loss, or (logits, loss), and no dict. Any other such loss is refused."""
    with contract.attempt(model, tokens):
        bare = model.run(tokens, targets, None)
    bare = bare[-1] if isinstance(bare, tuple) else bare
    if not (isinstance(bare, Tensor) and bare.numel() == 1):
        return False
    logits = contract.try_states(model, o, tokens).states
    cross_entropy, _ = model.vocabulary.scores(logits.flatten(0, 1), targets.flatten())
    if not torch.isclose(bare.float(), cross_entropy.mean(), rtol=1e-2 if o.fp16 or o.bf16 else 1e-5):
        raise Refusal("given targets, the model returns a loss and no dict. Return {'logits': logits, 'loss': loss}.")
    return True

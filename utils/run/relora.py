"""ReLoRA (Lialin et al. 2023): updates of low rank, one after another, add up to one of high rank."""

import logging

from .. import g, randomness
from ..finetune.adapters import factors
from ..finetune.pretrained import Pretrained
from ..finetune.pruning import prune_moments
from ..text.tokenizers import BaseTokenizer
from .saver import Saver

log = logging.getLogger("samebits")


def is_due() -> bool:
    return bool(g.options.relora_steps) and g.state.step % g.options.relora_steps == 0


def restart(saver: Saver) -> None:
    """Merge, redraw and prune. This step's checkpoint gets the adapter before the merge, and the model after it."""
    state, o = g.state, g.options
    model, tokenizer = state.model, state.tokenizer
    assert isinstance(model, Pretrained) and isinstance(tokenizer, BaseTokenizer)
    saver.attach(state, "adapter", model.write_adapter)
    with randomness.keyed(g.device, o.seed, "restart", state.step):
        model.merge()
        saver.attach(state, "relora", lambda folder: model.write_merged(folder, tokenizer))
    params = [p for layer in model.adapted.values() for p in factors(layer)]
    prune_moments(state.optimizer, params, o.relora_prune_ratio)
    log.info(f"step {state.step}: ReLoRA merged the adapter, began a new one, and pruned {o.relora_prune_ratio:.0%}")

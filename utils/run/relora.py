"""ReLoRA (Lialin et al. 2023): updates of low rank, one after another, add up to one of high rank."""

import logging

from .. import g, randomness
from .saver import Saver

log = logging.getLogger("samebits")


def is_due() -> bool:
    return bool(g.options.relora_steps) and g.state.step % g.options.relora_steps == 0


def restart(saver: Saver) -> None:
    """Merge, redraw and prune. This step's checkpoint gets the adapter before the merge, and the model after it."""
    state, o = g.state, g.options
    with randomness.keyed(g.device, o.seed, "restart", state.step):
        state.model.restart(state.optimizer, lambda name, write: saver.attach(state, name, write))
    log.info(f"step {state.step}: ReLoRA merged the adapter, began a new one, and pruned {o.relora_prune_ratio:.0%}")

"""ReLoRA (Lialin et al. 2023): updates of low rank, one after another, add up to one of high rank."""

from .. import g, randomness
from ..text.tokenizers import BaseTokenizer
from .console import log
from .folder import Folder


def restart_relora(folder: Folder) -> None:
    """Merge, redraw and prune. This step's checkpoint gets the adapter before the merge, and the model after it."""
    from ..finetune.adapters import factors
    from ..finetune.pretrained import Pretrained
    from ..finetune.pruning import prune_moments

    state, o = g.state, g.options
    model, tokenizer = state.model, state.about.tokenizer
    assert isinstance(model, Pretrained) and isinstance(tokenizer, BaseTokenizer)
    folder.attach("adapter", model.write_adapter)
    with randomness.keyed(g.device, o.seed, "restart", state.step):
        model.merge()
        folder.attach("relora", lambda path: model.write_merged(path, tokenizer))
    params = [p for layer in model.adapted.values() for p in factors(layer)]
    prune_moments(state.optimizer, params, o.relora_prune_ratio)
    log.info(f"step {state.step}: ReLoRA merged the adapter, began a new one, and pruned {o.relora_prune_ratio:.0%}")

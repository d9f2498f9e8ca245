"""What a launch says at its start: where it comes from, what was derived, and what differs from its checkpoint."""

import math

from .. import g, gpu, memory
from ..config import stretches
from ..config.flags import STRETCH_END
from ..config.inheritance import Use
from ..config.options import recorded
from ..errors import log
from ..model.config import RELATIVE
from ..model.edits import is_edited
from ..model.vocabulary import Logits
from ..model.xl import TransformerXL
from ..optim import schedules
from . import compute
from .health import Health
from .options import progress
from .origin import ASSIGNED, Origin


def report_origin(origin: Origin) -> None:
    if origin.use is Use.NEXT_STRETCH:
        return
    for problem in origin.damaged.values():
        log.warning(f"{problem}; passing over it")
    if origin.path is ASSIGNED:
        log.info("g.state is rebuilt as from a checkpoint, without hooks. Add those before main_loop(new=False)")
    elif hasattr(g, "state"):
        log.info(f"the run is set up anew, in place of the g.state at step {g.state.step} and of any changes to it")
    if origin.continues and not origin.path.is_dir():  # --branch_from has named its parent's folder already
        log.info(f"resuming from {origin.path}")
    elif origin.saved and not origin.continues:
        log.info(f"weights from {origin.path}")
        if Health(**origin.saved.get("health", {})).has_diverged:
            log.warning("the run had diverged by then. --init_from=RUN takes its best checkpoint, or last healthy one")
    if origin.use is Use.RESUME and (g.args.init_from or g.args.load_state_fn):
        flag = "--init_from" if g.args.init_from else "--load_state_fn"
        log.info(f"{flag} is passed over, since --logdir holds a run. In another --logdir, it starts a new one")
    if g.options.trust_remote_code:
        log.warning(f"--trust_remote_code: code from {g.options.base_model} runs with all your rights")


def report_run() -> None:
    state, o = g.state, g.options
    _, total = progress()
    given = state.about.given
    derived = {name: value for name, value in recorded(o).items() if value != given[name] and value not in ([], False)}
    log.info("derived: " + ", ".join(f"{name}={value}" for name, value in derived.items()))
    if ahead := stretches.ahead(given, state.step):
        stretch = ahead[0]
        values = {name: "its default" if value is None else value for name, value in stretch.items()}
        earlier = ", ".join(f"{name}={value}" for name, value in values.items() if name not in STRETCH_END)
        log.info(f"until step {stretch['until_step']}, the run has its earlier options: {earlier}")
    log.info(g.corpus.describe_epoch(o))
    trained, inner = compute.size()
    log.info(
        f"{trained:,} parameters to train, for {total:,} steps, on {g.workers.size} x {g.device.type} "
        f"({state.about.environment['hardware']}); memory in use: {memory.peak(g.device) / 1e9:.2f} "
        f"of {memory.capacity(g.device) / 1e9:.1f} GB"
    )
    flops = state.about.flops_per_batch
    log.info(f"{inner:,} of them lie outside the embeddings" + (f"; a batch takes {flops:.3g} FLOPs" if flops else ""))
    if o.portable:
        log.info(
            f"--portable: version {o.portable_version} of the arithmetic, in micro-batches of {o.micro_batch_size} "
            "row(s) on any number of workers. It covers torch, and not NumPy or Python's math in code of your own"
        )
    if hasattr(state.optimizer, "describe"):
        log.info(state.optimizer.describe())
    state.model.describe()
    _report_consequences(total)


def _report_consequences(total: int) -> None:
    """What follows from the options and from edits, and may not be plain from them."""
    state, o = g.state, g.options
    if (warmup := schedules.warmup_length(o, total)) > total:
        log.info(f"the run ends within its warm-up of {warmup:,} steps, so the rate stays below --lr")
    if (idle := g.workers.size - math.ceil(o.batch_size / o.micro_batch_size)) > 0:
        log.info(f"{idle} of {g.workers.size} workers get no micro-batch; a lower --micro_batch_size gives them one")
    if is_edited("plain_loss") and type(state.model.vocabulary) is not Logits:
        log.info("plain_loss is edited and may differ from the chunked loss, so training uses it (--autograd)")
    is_relative = isinstance(state.model, TransformerXL) and o.attn_type == RELATIVE
    if is_relative and is_edited("relative_attention") and gpu.is_used(g.reducer.params[0]):
        log.info("relative_attention is edited, so it runs in place of the fused one (--no_fused_attention)")
    if not g.corpus.can_score("valid") and o.val_set_size != 0:
        remedy = "put a file named valid in a source" if o.mix else "--valid_data names some"
        log.warning(f"there is too little validation text, so nothing is evaluated; {remedy}")

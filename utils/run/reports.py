"""What a launch says at its start: where it comes from, what was derived, and what differs from its checkpoint."""

from .. import g, gpu, memory
from ..config import stretches
from ..config.cautions import cautions
from ..config.flags import STRETCH_END
from ..config.inheritance import Use
from ..config.options import recorded
from ..errors import log
from ..model.config import RELATIVE
from ..model.edits import logits_loss_is_edited, plain_loss_is_edited, relative_attention_is_edited
from ..model.vocabulary import Logits
from ..model.xl import TransformerXL
from ..optim import groups, schedules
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
    trained = sum(p.numel() for p in state.model.parameters() if p.requires_grad)
    log.info(
        f"{trained:,} parameters to train, for {total:,} steps, on {g.workers.size} x {g.device.type} "
        f"({state.about.environment['hardware']}); memory in use: {memory.peak(g.device) / 1e9:.2f} "
        f"of {memory.capacity(g.device) / 1e9:.1f} GB"
    )
    if o.portable:
        log.info(
            f"--portable: version {o.portable_version} of the arithmetic, in micro-batches of {o.micro_batch_size} "
            "row(s) on any number of workers. It covers torch, and not NumPy or Python's math in code of your own"
        )
    for line in groups.describe(state.optimizer, o):
        log.info(line)
    state.model.describe()


def report_cautions() -> None:
    o = g.options
    _, total = progress()
    warmup = schedules.warmup_length(o, total)
    for caution in (*_edit_notices(), *cautions(o, total, warmup, g.workers.size)):
        log.warning(caution)
    if not g.corpus.can_score("valid") and o.val_set_size != 0:
        remedy = "put a file named valid in a source" if o.mix else "--valid_data names some"
        log.warning(f"there is too little validation text, so nothing is evaluated; {remedy}")


def _edit_notices() -> list[str]:
    """Where an edit of the code, or a user's model, does not have the effect that its author would expect."""
    state, o = g.state, g.options
    notices = []
    has_own_logits = type(state.model.vocabulary) is Logits
    if logits_loss_is_edited() and not has_own_logits:
        notices.append("logits_loss is edited, to no effect: it is for models from --model. Edit plain_loss")
    if plain_loss_is_edited() and has_own_logits:
        notices.append("plain_loss is edited, to no effect: this model computes its own logits. Edit logits_loss")
    elif plain_loss_is_edited():
        notices.append("plain_loss is edited and may differ from the chunked loss, so training uses it (--autograd)")
    is_relative = isinstance(state.model, TransformerXL) and o.attn_type == RELATIVE
    if is_relative and relative_attention_is_edited() and gpu.is_used(g.reducer.params[0]):
        notices.append("relative_attention is edited, so it runs in place of the fused one (--no_fused_attention)")
    if hasattr(state.optimizer, "by_shape") and not state.optimizer.by_shape:
        notices.append("Muon finds no matrix in the model's layers, so it is AdamW. Put them in nn.Linear")
    if o.lr == 0 and any(group["lr"] for group in state.optimizer.param_groups):
        notices.append("a group's own rate has no effect with --lr=0, because the schedule scales it by lr / --lr")
    if o.exact_reduce and g.workers.size > 1 and g.reducer.buffer_names:
        notices.append("if training changes the model's buffers, the bits depend on the number of workers")
    return notices

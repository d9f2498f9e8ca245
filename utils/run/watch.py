"""Reasons not to take a step: the spike guard, the loss watchdog, and a script that has left g at odds with itself."""

import math

from .. import arithmetic, g, randomness
from ..config.flags import FLAGS
from ..errors import Refusal, log
from ..optim.guard import LossTooHigh, SpikeError
from . import advice, device
from .metrics import Record
from .options import options_change


def judge_step(norm: float, overflow: bool, n_targets: int) -> bool:
    """Let the guard see the gradient's norm. Returns whether the update is skipped, and says why."""
    o, guard, step = g.options, g.state.guard, g.state.step + 1
    if step in (o.skip_steps or ()):
        log.info(f"step {step} skipped, as --skip_steps says")
        guard.streak.clear()  # or the spikes before it would stop the run
        return True
    if not n_targets:
        log.info(f"step {step} skipped: it has no target")
        return True
    if overflow:
        log.info(f"step {step} skipped: float16 overflowed at loss scale {g.state.loss_scale.value:g}")
        return True

    is_spike = guard.is_spike(o, norm)
    if is_spike and o.spike_action == "stop":
        raise SpikeError(f"step {step} is a spike, and was not taken: {guard.explain(o, norm)}")
    if is_spike:
        log.warning(f"step {step} skipped: {guard.explain(o, norm)}{advice.how_to_inspect(step)}")
    guard.record(o, norm)
    return is_spike


def has_too_many_spikes() -> bool:
    return len(g.state.guard.streak) >= g.options.spike_limit


def stop_after_too_many_spikes(record: Record) -> None:
    """Unless the run that is being repeated was resumed here, with other options."""
    if record["skipped"] and has_too_many_spikes() and not options_change():
        raise SpikeError(f"{len(g.state.guard.streak)} spikes in a row, up to step {g.state.step}")


def _is_too_high(loss: float) -> bool:
    threshold = g.options.loss_watchdog_threshold
    return threshold is not None and not loss <= threshold  # true for nan, too


def note_loss(record: Record, follows_save: bool) -> None:
    """Update g.state.health. A step that --skip_steps leaves out does not alarm the watchdog."""
    health, o, step, loss = g.state.health, g.options, record["step"], record["loss"]
    had_no_target = math.isnan(loss) and record["grad_norm"] == 0  # beside any other nan, the norm is nan too
    if had_no_target:
        return
    health.observe(step, loss, o.vocab_size, follows_save)
    is_alarming = _is_too_high(loss) and step not in (o.skip_steps or ())
    health.too_high = health.too_high + 1 if is_alarming else 0


def stop_if_loss_is_too_high() -> None:
    """This comes before a step, so a resume stops here again unless it has a higher threshold."""
    health, o = g.state.health, g.options
    if health.too_high >= o.loss_watchdog_patience and health.recent and _is_too_high(health.recent[-1]):
        raise LossTooHigh(
            f"the loss has been above --loss_watchdog_threshold={o.loss_watchdog_threshold:g} for "
            f"{health.too_high} steps, up to step {g.state.step}"
        )


def check_still_set_up() -> None:
    """Refuse a step if a script has replaced one part of g, and the others still refer to the old one."""
    if not hasattr(g, "state"):
        raise Refusal("no run is set up. Call setup() first.")
    if g.reducer.state is not g.state:
        raise Refusal("g.state was replaced after setup(). Call setup() again, which goes on from it.")
    if generators := g.state.about.generators:  # a script goes on with a run that had handed the process back
        device.configure(g.options, g.device)
        randomness.set_state(g.device, generators)
        g.state.about.generators = None
    if g.options.portable:
        arithmetic.check_portable()
    if options_change():
        raise Refusal(advice.how_to_change_options())
    model = g.state.model
    if model is not g.reducer.built_for and set(model.parameters()).isdisjoint(g.reducer.params):
        raise Refusal(
            "g.state.model was replaced after setup(), so its gradients would not be cleared or clipped. Make it in "
            "make_state()."
        )


def check_args_are_unchanged() -> None:
    """main_loop() reads --logdir, which may therefore change after setup()."""
    for name, value in vars(g.args).items():
        if name in FLAGS and name != "logdir" and value != g.state.about.args.get(name, FLAGS[name].default):
            raise Refusal(f"g.args.{name} was changed after setup(), to no effect. Change it before setup().")

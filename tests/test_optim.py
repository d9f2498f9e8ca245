import math

import numpy as np
import pytest
import torch
from helpers import needs_cuda, options

from utils.config import budget
from utils.optim import guard, schedules
from utils.optim.guard import Guard
from utils.optim.lamb import Lamb
from utils.optim.muon import SOFTMAX_RATE, Muon
from utils.optim.plateau import Plateau


def problem():
    """Weights with a norm above 10, an ordinary one and zero; gradients large, small, and zero for one tensor."""
    rng = np.random.default_rng(0)
    weights = [5 * rng.normal(size=(6, 5)), 0.1 * rng.normal(size=7), np.zeros(3), rng.normal(size=2)]
    return weights, [[size * rng.normal(size=w.shape) * (len(w) != 2) for w in weights] for size in (3, 0.01, 1, 0.1)]


def follow(make, weights, steps, device="cpu"):
    params = [torch.tensor(w, dtype=torch.float32, device=device, requires_grad=True) for w in weights]
    optimizer = make(params)
    for grads in steps:
        for p, grad in zip(params, grads, strict=True):
            p.grad = torch.tensor(grad, dtype=torch.float32, device=device)
        optimizer.step()
    return [p.detach().cpu().double() for p in params]


@pytest.mark.parametrize("decay", [0.0, 0.1])
@pytest.mark.parametrize("apex", [False, True])
def test_lamb_follows_its_definition_in_float64(apex, decay):
    weights, steps = problem()
    found = follow(lambda params: Lamb(params, 0.01, weight_decay=decay, apex=apex), weights, steps)
    m, v = [0] * 4, [0] * 4
    for t, grads in enumerate(steps, 1):
        clip = max(1, math.sqrt(sum((grad**2).sum() for grad in grads))) if apex else 1
        for i, grad in enumerate(grads):
            m[i] = 0.9 * m[i] + 0.1 * grad / clip
            v[i] = 0.999 * v[i] + 0.001 * (grad / clip) ** 2
            first, second = (m[i] / (1 - 0.9**t), v[i] / (1 - 0.999**t)) if apex else (m[i], v[i])
            direction = first / (np.sqrt(second) + 1e-6) + decay * weights[i]
            w, d = np.linalg.norm(weights[i]), np.linalg.norm(direction)
            trust = 1 if w == 0 or d == 0 or apex and not decay else (w if apex else min(w, 10)) / d
            weights[i] = weights[i] - 0.01 * trust * direction
    torch.testing.assert_close(found, [torch.tensor(w) for w in weights], atol=1e-6, rtol=1e-6)


@needs_cuda
@pytest.mark.parametrize("decay", [0.0, 0.1])
def test_fused_lamb_equals_apex(decay):
    apex = pytest.importorskip("apex.optimizers")
    ours = follow(lambda params: Lamb(params, 0.01, weight_decay=decay, apex=True), *problem(), "cuda")
    theirs = follow(lambda params: apex.FusedLAMB(params, 0.01, weight_decay=decay), *problem(), "cuda")
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("shape", [(12, 8), (8, 12)])
def test_muon_equals_torchs_on_matrices_and_adamw_on_the_rest(shape):
    rng = np.random.default_rng(0)
    weights, steps = [rng.normal(size=shape)], [[rng.normal(size=shape)] for _ in range(3)]
    ours = follow(lambda ps: Muon(ps, 0.1, 0.9, weight_decay=0.1), weights, steps)
    theirs = follow(lambda ps: torch.optim.Muon(ps, 0.1, 0.1, momentum=0.9), weights, steps)
    torch.testing.assert_close(ours, theirs, atol=0.01, rtol=0)  # torch iterates in bfloat16; a step is about 0.03
    ours = follow(lambda ps: Muon(ps, 0.1, weight_decay=0.1, for_adam={ps[0]: SOFTMAX_RATE}), weights, steps)
    theirs = follow(lambda ps: torch.optim.AdamW(ps, 0.1 * SOFTMAX_RATE, (0.9, 0.95), weight_decay=0.1), weights, steps)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("scheduler", "expected"),
    [
        ("constant", [0.1, 1, 1, 1, 1]),
        ("cosine", [0.1, 1, 1, 0.6, 0.2 + 0.4 * (1 + math.cos(0.9 * math.pi))]),
        ("linear", [0.1, 1, 1, 0.6, 0.28]),
        ("wsd", [0.1, 1, 1, 1, 0.2 + 0.8 * 10 / 22]),
        ("inv_sqrt", [0.1, 1, (10 / 11) ** 0.5, (10 / 61) ** 0.5, (10 / 101) ** 0.5]),
    ],
)
def test_schedules(scheduler, expected):
    o = options(scheduler=scheduler, lr=1.0, eta_min=0.2, warmup_steps=10)
    assert [schedules.learning_rate(o, done, 110) for done in (0, 9, 10, 60, 100)] == pytest.approx(expected)


def test_one_cycle_rises_for_three_tenths_of_the_run():
    rates = [schedules.learning_rate(options(scheduler="one_cycle", lr=1.0), done, 100) for done in range(100)]
    assert rates[0] == pytest.approx(1 / 25) and rates[30] == 1 and rates[-1] < 0.001
    assert rates[:31] == sorted(rates[:31]) and rates[30:] == sorted(rates[30:], reverse=True)


def test_the_first_budget_reached_ends_the_run():
    def total(**budgets):
        return budget.progress(options(batch_size=2, tgt_len=5, **budgets), 0, 0, batches_per_epoch=10)[1]

    assert total(max_tokens=31) == 4
    assert total(max_tokens=1000, max_steps=7) == 7
    assert total(epochs=0.3, max_steps=7) == 3
    assert schedules.warmup_length(options(batch_size=2, tgt_len=5, warmup_tokens=21), 100) == 3


def test_the_loss_scale_halves_and_grows(monkeypatch):
    monkeypatch.setattr(guard, "GROWTH_INTERVAL", 2)
    o = options(fp16=True)
    scale, seen = guard.LossScale.initial(o), []
    for overflow in (False, True, False, False):
        scale.update(o, overflow)
        seen.append(scale.value)
    assert seen == [65536, 32768, 32768, 65536]
    assert not guard.LossScale(1.0).can_fall(o)
    assert not guard.LossScale(8.0).can_fall(options(fp16=True, static_loss_scale=8))


def spikes(norms, **changes):
    o, guard, found = options(**changes), Guard(), []
    for i, norm in enumerate(norms):
        found += [i] * guard.is_spike(o, norm)
        guard.record(o, norm)
    return found


def test_the_guard():
    assert spikes([1, 2, 1.9, math.nan], spike_threshold=2) == [1, 3]
    assert spikes([1e30, math.inf]) == [1]
    assert spikes([1.0] * 9 + [50] + [1.0] * 5, spike_threshold="auto") == [9]
    assert spikes([1.03**i for i in range(300)], spike_threshold="auto") == []


def test_auto_follows_a_lasting_change_before_the_limit():
    norms = [1.0] * 20 + [30.0] * 20 + [500.0]
    assert spikes(norms, spike_threshold="auto", spike_limit=4) == [20, 21, 22, 40]


def test_plateaus_use_each_remedy_as_often_as_allowed_and_then_stop():
    o = options(reduce_lr_on_plateau=2, increase_batch_on_plateau=1, patience=1, early_stop=True)
    plateau, seen = Plateau(), []
    for step, loss in enumerate([3, 2, 2, 2, 2, 2, 1, 1, math.nan, 1, 1]):
        plateau.observe(o, step, loss)
        seen.append((plateau.segments, plateau.lr_scale, plateau.stops(o)))
    expected = [(1, 1, False)] * 3 + [(2, 1, False)] * 2 + [(2, 0.5, False)] * 3 + [(2, 0.25, False)] * 2
    assert seen == [*expected, (2, 0.25, True)]
    assert plateau.best_step == 6
    assert plateau.stops(options(early_stop=4)) and not plateau.stops(options(early_stop=5))

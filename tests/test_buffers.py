"""Evaluating, sampling and recomputing leave a model's buffers as they were."""

import functools
import json
import weakref

import pytest
import torch
from helpers import ANY, LLAMA, TINY, assert_equal, assert_same_training, records, saved
from test_any_model import build
from torch import nn

from utils.model.recompute import recomputed
from utils.model.snapshot import Snapshot
from utils.text.batches import Batch

# Each way to keep state, in evaluation too. One block is called twice, and two share a buffer.
RESTLESS = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, shared):
        super().__init__()
        self.linear, self.longest = nn.Linear(8, 8), 0
        self.frozen = nn.Parameter(torch.zeros(8), requires_grad=False)
        self.register_buffer("shared", shared)
        self.register_buffer("rebound", torch.zeros(8))
        self.register_buffer("large", torch.zeros(2**18))
        self.register_buffer("positions", None, persistent=False)

    def forward(self, x):
        T = x.size(1)
        if T > self.longest:
            self.longest, self.positions = T, torch.arange(T)[:, None] / T
        self.shared += 0.01
        y = self.linear(x + self.shared + self.rebound + self.frozen + self.large[:8] + self.positions[:T]).tanh()
        self.rebound = 0.9 * self.rebound + 0.1 * y.detach().mean((0, 1))
        self.large.data.add_(0.01)
        self.frozen.data.sub_(0.03)
        return x + y.square()

class Net(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        shared = torch.zeros(())
        self.table, self.head = nn.Embedding(vocab_size, 8), nn.Linear(8, vocab_size)
        self.layers = nn.ModuleList([Block(shared), Block(shared)])

    def forward(self, tokens):
        first, second = self.layers
        return self.head(first(second(first(self.table(tokens)))))
"""


@pytest.fixture
def restless(tmp_path):
    (tmp_path / "restless.py").write_text(RESTLESS)
    given = {"model": f"{tmp_path}/restless.py:Net", "micro_batch_size": 3, "max_steps": 4, "check_model": False}
    return ANY | given | {"max_eval_steps": 2, "eval_tgt_len": 20}


def test_observing_tuning_and_recomputing_change_no_bit(run, restless, tmp_path):
    run("plain", base=restless)
    run("observed", base=restless, eval_interval=1, eval_batch_size="auto")
    run("recomputed", base=restless, gradient_checkpointing=True)
    for name in ("observed", "recomputed"):
        assert_same_training(tmp_path / "plain", tmp_path / name)
    assert saved(tmp_path / "plain")["model"]["layers.0.shared"] == pytest.approx(4 * 2 * 3 * 0.01)

    run.command("--inspect=plain", "--at_step=3", "--logdir=report", f"--model={restless['model']}")
    rows = json.loads((tmp_path / "report/inspect.json").read_text())["rows"]
    mean = sum(row["loss"] for row in rows) / len(rows)
    assert mean == pytest.approx(records(tmp_path / "plain")[2]["loss"], abs=1e-5)  # it is summed in another order


def drift(module, inputs):
    module.drift += 0.5
    module.rebound = module.rebound + 0.25
    return (inputs[0] * (module.drift + module.rebound), *inputs[1:])


def two_passes(model, batch):
    losses = []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append(model.losses(batch, None).loss)
        losses[-1].backward()
    return losses, [p.grad for p in model.parameters()], dict(model.named_buffers())


def some_batch():
    tokens = torch.arange(1, 9).view(2, 4)
    return Batch(tokens, tokens + 1, first=True)


@pytest.mark.parametrize("kind", ["xl", "llama", "pretrained"])
def test_the_checkpointing_of_other_models_leaves_buffers_alone_too(job, kind):
    from test_finetune import build as build_pretrained

    def train(**changes):
        torch.manual_seed(0)
        if kind == "pretrained":
            model = build_pretrained(job, **changes)[0]
        else:
            model = build({"xl": TINY | {"cutoffs": []}, "llama": LLAMA}[kind], **changes)[0]
        layer = next(module for name, module in model.named_modules() if name.endswith((".ff", ".mlp")))
        for name in ("drift", "rebound"):
            layer.register_buffer(name, torch.zeros(()))
        layer.register_forward_pre_hook(drift)
        return two_passes(model, some_batch())

    assert_equal(train(gradient_checkpointing=True), train())


class Scaling(nn.Linear):
    def __init__(self, update):
        torch.manual_seed(0)
        super().__init__(4, 4)
        self.update = update
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.update(self)
        return (super().forward(x) * self.scale).tanh()


def called_twice(update, recomputes):
    block, x = Scaling(update), torch.full([2, 4], 0.1)
    for _ in range(2):
        x = recomputed(block, block, x) if recomputes else block(x)
    x.sum().backward(retain_graph=True)
    x.sum().backward()
    return x, block.weight.grad, block.scale


def test_a_buffer_that_autograd_saves_in_a_block_that_is_called_and_differentiated_twice():
    def rebind(self):
        self.scale = self.scale + 1

    for update in (rebind, lambda self: self.scale.data.add_(1)):
        assert_equal(called_twice(update, recomputes=True), called_twice(update, recomputes=False))
    # Without recomputing, autograd refuses this one.
    assert_equal(called_twice(lambda self: self.scale.add_(1), recomputes=True), called_twice(rebind, recomputes=False))


class Balancing(Scaling):
    def forward(self, x):
        y = (x @ self.weight + self.scale).tanh()
        self.scale.data.add_(y.detach().mean())
        return y.square()


def test_the_compiler_does_not_recompute_from_an_updated_buffer():
    plain, compiled = Balancing(None), Balancing(None)
    compiled.forward = functools.partial(recomputed, compiled, compiled.forward)
    compiled.compile(backend="aot_eager")  # as Inductor recomputes, without its seconds of C++
    for block in (plain, compiled):
        block(torch.full([2, 4], 0.1, requires_grad=True)).sum().backward()
    assert_equal((compiled.weight.grad, compiled.scale), (plain.weight.grad, plain.scale))


def test_a_block_that_keeps_a_graph_does_not_keep_those_of_all_steps():
    block = Scaling(lambda self: setattr(self, "statistic", self.weight.exp()))
    statistics = []
    for _ in range(4):
        recomputed(block, block, torch.ones(4)).sum().backward()
        statistics.append(weakref.ref(block.statistic))
    assert [statistic() is None for statistic in statistics] == [True, True, True, False]


def test_a_large_frozen_weight_is_copied_only_if_it_is_written_to():
    block, address = nn.Module(), torch._C._data_address
    block.mask = nn.Parameter(torch.ones(2**18), requires_grad=False)
    block.register_buffer("of_numpy", torch.from_numpy(torch.ones(2**18).numpy()))
    block.register_buffer("sparse", torch.eye(2).to_sparse())
    before = address(block.mask)
    with Snapshot(block, is_pretrained=False).visited():
        assert (block.mask * 2).sum() == 2**19 and address(block.mask) == before
        for tensor in block.state_dict().values():
            tensor.mul_(3)
    assert [tensor.sum() for tensor in block.state_dict().values()] == [2**18, 2**18, 2] and address(
        block.mask
    ) == before


def test_modules_that_share_a_list_still_do_while_they_are_observed():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    shared = model[0].seen = model[1].seen = [0]
    with Snapshot(model, is_pretrained=False).visited():
        model[0].seen.append(1)
        assert model[1].seen == shared == [0, 1]
    assert model[0].seen is model[1].seen is shared and shared == [0]

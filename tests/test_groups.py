"""Parameter groups, an optimizer's state in them, and Muon's choice of matrices."""

import pytest
import torch
from helpers import GPT, LLAMA, LSTM, options, records, saved
from torch import nn

import train
from utils.build import build_model
from utils.config.flags import OPTIMIZERS
from utils.errors import Refusal
from utils.model.interface import LanguageModel
from utils.model.user import UserModel
from utils.optim import groups
from utils.optim.lamb import Lamb
from utils.optim.muon import Muon
from utils.optim.optimizers import build_optimizer, load_optimizer
from utils.text.tokenizers import Bytes

GROUPS = '[{match: "*norm*", wd: 0}, {match: "*tables*", lr_scale: 3}]'


class Wrapper(LanguageModel):
    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    @property
    def network(self):
        return self.layers


def after_steps(**changes):
    """The weights of two layers after three steps on fixed gradients."""
    torch.manual_seed(0)
    model, o = Wrapper(nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])), options(**changes)
    optimizer = build_optimizer(model, o)
    for _ in range(3):
        for p in model.parameters():
            p.grad = 0.01 * torch.randn_like(p)
        groups.set_rate(optimizer, o.lr / 2, o)
        optimizer.step()
        optimizer.zero_grad()
        assert all(p.grad is None for p in model.parameters())
    return [layer.state_dict() for layer in model.layers]


@pytest.mark.parametrize("optim", OPTIMIZERS)
def test_each_optimizer_treats_a_group_as_it_would_a_model_with_those_settings(optim):
    first, second = after_steps(optim=optim, lr=0.01, wd=0.5, param_groups='[{match: "1.*", lr_scale: 4, wd: 0.25}]')
    as_flags = after_steps(optim=optim, lr=0.01, wd=0.5)
    as_group = after_steps(optim=optim, lr=0.04, wd=0.25, decay_all=True)  # a group's own wd spares nothing
    torch.testing.assert_close([first, second], [as_flags[0], as_group[1]], atol=1e-7, rtol=0)
    assert not torch.equal(second["weight"], as_flags[1]["weight"])


@pytest.mark.parametrize("kind", [Lamb, Muon])
def test_our_optimizers_take_groups_as_torchs_do(kind):
    a, b, c = (torch.ones(2, 2, requires_grad=True) for _ in range(3))
    optimizer = kind([{"params": [a]}, {"params": b, "lr": 0.0}, {"params": []}], lr=0.1)
    optimizer.add_param_group({"params": iter([c]), "lr": 0.2})
    (a + b + c).sum().backward()
    optimizer.step()
    torch.testing.assert_close(1 - c, 2 * (1 - a))
    assert (b == 1).all() and (a < 1).all()
    optimizer.zero_grad(set_to_none=False)
    assert not c.grad.any()
    with pytest.raises(ValueError, match="in two groups"):
        optimizer.add_param_group({"params": [a]})


def test_the_first_match_holds_and_a_tied_weight_has_both_names():
    model = nn.ModuleDict({"table": nn.Embedding(3, 2), "head": nn.Linear(2, 3)})
    model["head"].weight = model["table"].weight
    found = groups.split(model, options(param_groups='[{match: head.weight, wd: 1}, {match: "*", wd: 2}]'))
    assert [(group["weight_decay"], group["params"][0].shape) for group in found] == [(1, (3, 2)), (2, (3,))]
    with pytest.raises(Refusal, match="'head.*' matches no trained parameter .* are left: table.weight"):
        groups.split(model, options(param_groups='[{match: "*bias"}, {match: "head.b*"}]'))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[{match: *norm*, wd: 0}]", "each glob in quotes"),
        ("[{wd: 0}]", "a list such as"),
        ("[{match: a, lr: 1}]", "not lr"),
        ("[{match: a, wd: -1}]", "0 or more"),
    ],
)
def test_bad_groups(text, message):
    with pytest.raises(Refusal, match=message):
        train.parse_args([f"--param_groups={text}"])


def test_a_resume_may_change_a_groups_settings_but_not_its_members(run, tmp_path):
    run("a", param_groups=GROUPS, max_steps=6, stop_at_step=5)
    resume = "--resume", "--logdir=a"
    other = '[{match: "*ff*"}, {match: "*tables*"}]'
    assert "groups have changed" in run.command(*resume, f"--param_groups={other}", code=2).err
    run.command(*resume, "--wd=0.1", f"--param_groups={GROUPS.replace('3', '5')}")
    lr = records(tmp_path / "a")[-1]["lr"]
    found = [(group["lr"], group["weight_decay"]) for group in saved(tmp_path / "a")["optimizer"]["param_groups"]]
    assert found == [(lr, 0), (5 * lr, 0.1), (lr, 0.1), (lr, 0)]


SCHEDULE_FREE = """
class ScheduleFree(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "k": 0, "weight_sum": 0.0, "lr_max": -1.0, "norms": torch.zeros(())})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["k"] += 1
            group["lr_max"] = max(group["lr_max"], group["lr"])
            group["weight_sum"] += group["lr_max"] ** 2
            group["norms"] = group["norms"] + group["params"][0].grad.norm()
            for p in group["params"]:
                z = self.state[p].setdefault("z", p.clone())
                z -= group["lr"] * p.grad * (1 + group["norms"] / group["k"])
                p.lerp_(z, group["lr_max"] ** 2 / group["weight_sum"])

def three_groups(model, o):
    first, second, *rest = model.parameters()
    return ScheduleFree([{"params": [first], "lr": 4 * o.lr}, {"params": [second]}, {"params": rest}], o.lr)

train.optim.build_optimizer = three_groups
in_step(3, lambda: g.state.optimizer.param_groups[1].update(lr=0))
in_step(4, lambda: g.state.optimizer.param_groups[1].update(lr=0, lr_scale=0.5))
"""


def test_groups_of_an_edit_keep_their_state_and_follow_the_schedule_at_their_own_rates(run, tmp_path):
    run.resumes_exactly([5], edit=SCHEDULE_FREE, max_steps=7)
    lr, found = records(tmp_path / "broken")[-1]["lr"], saved(tmp_path / "broken")["optimizer"]["param_groups"]
    assert [(group["k"], group["lr"]) for group in found] == [(7, 4 * lr), (7, 0.5 * lr), (7, lr)]
    assert [process.out.count("each step sets anew") for process in run.processes] == [1, 1, 0]


@pytest.mark.parametrize("noted", [True, False], ids=["today's checkpoint", "one without built_with"])
def test_loading_takes_state_and_keeps_changed_settings(noted):
    def make(**settings):
        optimizer = torch.optim.SGD([{"params": [torch.ones(1)], "k": 0}], 0.1, **settings)
        if noted:
            groups.note_settings(optimizer, options(lr=0.1))
        return optimizer

    old, new = make(weight_decay=0.5), make(weight_decay=0.25, dampening=0.5)
    old.param_groups[0]["k"] = 9
    load_optimizer(new, old.state_dict())
    assert (new.param_groups[0]["k"], new.param_groups[0]["weight_decay"]) == (9, 0.25)
    assert new.param_groups[0]["dampening"] == (0.5 if noted else 0)


def orthogonalised(model):
    optimizer = build_optimizer(model, options(optim="muon"))
    return [name for name, p in model.network.named_parameters() if "exp_avg_sq" not in optimizer.state[p]]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (GPT, [f"blocks.{i}.{name}.weight" for i in (0, 1) for name in ("qkv", "out", "mlp.0", "mlp.2")]),
        (LSTM, ["lstm.weight_ih_l0", "lstm.weight_hh_l0"]),
        (LLAMA, 14),
    ],
    ids=["gpt", "lstm", "llama"],
)
def test_muon_takes_the_hidden_matrices(model, expected):
    found = orthogonalised(build_model(options(**model, vocab_size=256), torch.device("cpu"), Bytes()))
    assert expected in (found, len(found))


def test_muon_goes_by_role_where_names_order_and_sizes_mislead():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(8, 8))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Linear(8, 8)  # the output
            self.h, self.positions = nn.Embedding(8, 8), Positions()
            self.head = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

        def forward(self, tokens):
            return self.layers(self.head(self.h(tokens) + self.positions.table[: tokens.size(1)])).tanh()

    assert orthogonalised(UserModel(Model(), options(vocab_size=8))) == ["head.0.weight", "head.2.weight"]


def test_muon_leaves_out_an_output_matrix_with_a_padded_vocabulary():
    class Padded(nn.Sequential):
        def forward(self, tokens):
            return super().forward(tokens)[..., :7]

    net = Padded(nn.Embedding(8, 4), nn.Linear(4, 4), nn.Linear(4, 8))
    assert orthogonalised(UserModel(net, options(vocab_size=7))) == ["1.weight"]


def test_muon_prints_its_split_and_groups_do_not_change_it():
    for given in (None, "{match: '*norm*'}"):
        o = options(**GPT, vocab_size=256, optim="muon", param_groups=given)
        optimizer = build_optimizer(build_model(o, torch.device("cpu"), Bytes()), o)
        assert "Muon orthogonalises 8 of 28 tensors" in optimizer.describe()

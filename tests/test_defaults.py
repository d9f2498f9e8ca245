"""The recipe that a run gets by default, and the one that stored runs and published recipes keep."""

import pytest
import torch
from helpers import ANY, launch_options, options, records, saved

import train
from utils import g
from utils.config.flags import OPTIMIZERS
from utils.config.options import defaults
from utils.config.stretches import in_force
from utils.errors import Refusal
from utils.optim import schedules
from utils.optim.lamb import Lamb
from utils.stored.migrate import with_old_defaults

WITH_A_SPARE_LAYER = """
import torch

class Net(torch.nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, vocab_size)
        self.mix = torch.nn.Linear(vocab_size, 8)
        self.head = torch.nn.Linear(8, vocab_size)
        self.spare = torch.nn.Parameter(torch.ones(2, 2))

    def forward(self, tokens):
        return self.head(self.mix(self.table(tokens)))
"""


@pytest.fixture
def set_up(tmp_path):
    def set_up(*flags, characters=4000):
        text = torch.randint(97, 123, [characters], generator=torch.Generator().manual_seed(0))
        (tmp_path / "text.txt").write_bytes(bytes(text.tolist()))
        vars(g).pop("state", None)
        common = f"--data={tmp_path}/text.txt", "--batch_size=2", "--tgt_len=8", "--device=cpu", "--no_check_model"
        g.args = train.parse_args([*common, *flags])
        train.setup()
        return g.state.model.network

    return set_up


SMALL = "--n_layer=1", "--d_model=16"


@pytest.mark.parametrize("characters", [4000, 170])
def test_the_seed_decides_which_text_a_step_reads(set_up, characters):
    def first_batches(seed):
        set_up(*SMALL, f"--seed={seed}", characters=characters)
        rows = [g.corpus.train_batch(g.options, number).inputs.tolist() for number in range(3)]
        return str([sorted(batch) for batch in rows])

    assert len({first_batches(seed) for seed in (1, 2, 3, 1)}) == 3


@pytest.mark.parametrize(("given", "shuffle"), [({}, 16), ({"mem_len": 0}, 1), ({"mem_len": 200}, 64)])
def test_memory_is_full_for_most_of_the_time_between_jumps(given, shuffle):
    assert options(**given).shuffle == shuffle


def test_lamb_moves_what_starts_at_zero_and_steps_as_before_above_the_floor():
    def after_a_step(start, floor):
        p = torch.full([16], start, requires_grad=True)
        p.grad = torch.ones(16)
        Lamb([p], lr=0.5, floor=floor).step()
        return p.detach()

    torch.testing.assert_close(after_a_step(0.0, floor=1), torch.full([16], -0.125))
    torch.testing.assert_close(after_a_step(1e-6, floor=1), torch.full([16], -0.125))
    assert torch.equal(after_a_step(0.5, floor=1), after_a_step(0.5, floor=0))


@pytest.mark.parametrize("optim", OPTIMIZERS)
def test_weight_decay_spares_gains_and_biases(set_up, optim):
    def moved(*flags):
        network = set_up(*SMALL, f"--optim={optim}", "--wd=0.1", *flags)
        before = {name: p.clone() for name, p in network.named_parameters()}
        for p in network.parameters():
            p.grad = torch.zeros_like(p)
        g.state.optimizer.step()
        return {name for name, p in network.named_parameters() if not torch.equal(p, before[name])}

    matrices, everything = moved(), moved("--decay_all")
    assert {"layers.0.ff.up.weight", "vocabulary.tables.0"} <= matrices < everything
    assert everything - matrices == {
        "r_w_bias",
        "r_r_bias",
        "layers.0.attention_norm.weight",
        "layers.0.ff_norm.weight",
    }


@pytest.mark.parametrize("flag", ["--optim=lamb", "--optim=fused_lamb", "--optim=muon", "--exact_reduce"])
def test_a_parameter_without_a_gradient_stays_as_it_is(set_up, tmp_path, flag):
    (tmp_path / "net.py").write_text(WITH_A_SPARE_LAYER)
    for more, stays in (((), True), (("--decay_all",), False)):
        network = set_up(f"--model={tmp_path}/net.py:Net", "--optim=adamw", "--wd=0.1", flag, *more)
        train.train_step()
        assert bool((network.spare == 1).all()) == stays


@pytest.mark.parametrize(("total", "warmup"), [(1, 1), (19, 2), (100, 10), (1500, 50)])
def test_the_warm_up_fits_the_run(total, warmup):
    o = options()
    rates = [schedules.learning_rate(o, done, total) for done in range(total)]
    assert rates.index(o.lr) == warmup - 1


def test_the_default_warm_up_ends_before_the_decay():
    assert schedules.warmup_length(options(scheduler="wsd", decay_fraction=0.95), 100) == 5


def test_the_last_rate_follows_lr():
    def last_rate(*flags):
        return schedules.learning_rate(launch_options("--config=laptop", *flags), 500, 500)

    assert last_rate() == 0.15 * 0.03
    assert last_rate("--lr=0.01") == 0.15 * 0.01
    assert last_rate("--eta_min=0.002") == 0.002


@pytest.mark.parametrize("preset", ["enwik8_base", "wt103_base", "wt103_lamb"])
def test_a_published_recipe_takes_none_of_our_tuning(preset):
    o = launch_options(f"--config={preset}")
    assert (o.init_std, o.clip, o.scheduler, o.shuffle) == (0.02, 0.25, "cosine", 0)
    assert (o.adam_beta1, o.adam_beta2, o.decay_all) == (0.9, 0.999, True)
    assert o.optim == "adam" or (o.lamb_floor, schedules.final_rate(o)) == (0, 0.001)


def test_each_stretch_of_a_stored_run_gets_the_old_defaults():
    earlier = [{"until_step": 3, "lr": None, "warmup_ratio": None}, {"until_step": 6, "lr": 0.5}]
    migrated = with_old_defaults(defaults() | {"warmup_ratio": 0.2, "earlier_options": earlier}, 1)
    found = [in_force(migrated, step) for step in (0, 3, 6)]
    assert [(o["lr"], o["warmup_steps"]) for o in found] == [(0.01, 50), (0.5, None), (0.01, None)]


def test_a_stored_config_keeps_its_defaults_and_a_new_one_does_not(run, tmp_path):
    (tmp_path / "net.py").write_text(WITH_A_SPARE_LAYER)
    short = ANY | {"max_steps": 2, "check_model": False, "max_new_tokens": 0}
    given = {name: value for name, value in short.items() if value is not None and name != "warmup_steps"}
    text = "".join(f"{name}: {value}\n" for name, value in given.items())
    (tmp_path / "old.yaml").write_text(f"{text}init_std: 0.02\n\n# Derived:\n# reader_version: 2\n")
    run.command("--config=old.yaml", "--model=net.py:Net", "--logdir=old")
    assert records(tmp_path / "old")[0]["lr"] == 0.01 / 50

    run("new", **short | {"model": "net.py:Net"})
    run.command("--config=new/config.yaml", "--model=net.py:Net", "--logdir=again")
    assert saved(tmp_path / "again")["resolved"] == saved(tmp_path / "new")["resolved"]


def test_a_decay_that_begins_within_the_warm_up_is_refused(set_up):
    wsd = *SMALL, "--scheduler=wsd", "--max_steps=100", "--warmup_steps=50"
    set_up(*wsd, "--decay_fraction=0.5")
    with pytest.raises(Refusal, match="the decay would begin before the warm-up ends"):
        set_up(*wsd, "--decay_fraction=0.52")


def test_a_preset_that_does_not_shuffle_takes_a_mix():
    assert launch_options("--config=sprint", "--mix={a: 1, b: 1}").shuffle == 16

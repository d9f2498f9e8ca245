"""--help, and the effect of each flag that no feature's own tests check."""

import re
import shlex
import tomllib
from argparse import Namespace

import pytest
import torch
from helpers import FROM_THE_COPY, ROOT, TINY, options, saved

import train
from utils import config, g, hub
from utils.build import load_data
from utils.config.flags import FLAGS
from utils.config.resolve import fit_vocabulary, resolve
from utils.optim import schedules
from utils.optim.optimizers import build_optimizer
from utils.optim.plateau import Plateau
from utils.run import code, console, device
from utils.run.workers import Workers

CPU = torch.device("cpu")


@pytest.fixture
def help_text(capsys):
    with pytest.raises(SystemExit, match="0"):
        train.parse_args(["--help"])
    return capsys.readouterr().out


def test_help_opens_with_examples_and_twenty_flags_and_then_has_each_other_flag_once(help_text):
    def listed(text):
        return re.findall(r"^  --(\w+)", text, re.MULTILINE)

    opening, rest = help_text.split("\nData:\n")
    assert len(listed(opening)) == 20 and {"data", "logdir", "resume", "lr"} <= set(listed(opening))
    assert opening.index("python train.py --config") < opening.index("\n  --")
    assert sorted(listed(opening) + listed(rest)) == sorted(FLAGS)  # and no other trainer's spellings


def test_help_names_the_positions_by_their_words(help_text):
    assert "rotary (default relative)" in " ".join(help_text.split())


def test_the_version_is_the_packages_and_a_runs_copy_of_the_code_has_it_too(run, tmp_path):
    packaging = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert packaging["tool"]["setuptools"]["dynamic"]["version"] == {"attr": "samebits.utils.config.__version__"}
    code.copy(tmp_path, {str(path.relative_to(ROOT)): path for path in code.own_files()})
    assert run.command("--version", edit=FROM_THE_COPY).out == f"samebits {config.__version__}\n"


def test_the_examples_in_help_are_valid(help_text, said):
    examples = re.findall(r"^  python train\.py (.*)", help_text, re.MULTILINE)
    assert len(examples) >= 5
    for example in examples:
        resolve(train.parse_args(shlex.split(example, comments=True)), workers=1)
    assert said.messages == []


def new_model(base=TINY, **changes):
    o = options(**base | changes)
    tokenizer = load_data(o).tokenizer
    fit_vocabulary(o, tokenizer.size)
    return train.make_state(train.run.About(o, CPU, Workers(), tokenizer), train.run.Origin()).model


def test_zero_init_zeroes_the_last_matrix_of_each_sublayer():
    def zero_matrices(model):
        return {name for name, p in model.named_parameters() if p.dim() == 2 and not p.any()}

    assert zero_matrices(new_model()) == set()
    expected = {"layers.0.attention.out.weight", "layers.0.ff.down.weight"}
    assert zero_matrices(new_model(zero_init=True, n_layer=1)) == expected


def test_the_projections_have_a_standard_deviation_of_their_own():
    model = new_model(d_embed=256, init_std=0.05, proj_init_std=0.5)
    found = [p.std().item() for name, p in model.named_parameters() if "projection" in name]
    assert found == pytest.approx([0.5, 0.5], rel=0.05)  # into the model's width, and out of it
    assert model.layers[0].ff.up.weight.std().item() == pytest.approx(0.05, rel=0.1)


def weight_after(grads, **changes):
    """A single weight that starts at 0, after a step for each gradient, at a rate of 1."""
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = build_optimizer(Namespace(network=model), options(lr=1, **changes))
    for grad in grads:
        model.weight.grad = torch.tensor([[grad]])
        optimizer.step()
    return model.weight.item()


def test_momentum():
    assert weight_after([1.0, 2.0], optim="sgd", mom=0.25) == -1 - (0.25 * 1 + 2)


@pytest.mark.parametrize("optim", ["adam", "adamw", "fused_lamb"])  # without weight decay, all three are Adam
def test_adams_constants(optim):
    beta1, beta2, epsilon = 0.5, 0.75, 0.125
    grads = [0.25, -1.0]
    expected = m = v = 0
    for t, grad in enumerate(grads, 1):
        m = beta1 * m + (1 - beta1) * grad
        v = beta2 * v + (1 - beta2) * grad**2
        expected -= m / (1 - beta1**t) / ((v / (1 - beta2**t)) ** 0.5 + epsilon)
    found = weight_after(grads, optim=optim, adam_beta1=beta1, adam_beta2=beta2, adam_epsilon=epsilon)
    assert found == pytest.approx(expected, rel=1e-5)


def test_wsd_decays_in_the_last_fraction_of_the_run():
    o = options(scheduler="wsd", lr=1, warmup_steps=0, decay_fraction=0.5)
    assert [schedules.learning_rate(o, done, 8) for done in range(8)] == [1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_each_plateau_multiplies_the_batch_and_then_the_rate_by_its_factor():
    o = options(patience=0, increase_batch_on_plateau=2, batch_factor=3, reduce_lr_on_plateau=1, lr_factor=0.25)
    plateau, found = Plateau(), []
    for step in range(5):
        plateau.observe(o, step, loss=1.0)
        found.append((plateau.segments, plateau.scale(o, 1.0)))
    assert found == [(1, 1), (3, 1), (9, 1), (9, 0.25), (9, 0.25)]


def test_a_kernel_that_is_not_deterministic_runs_only_with_no_deterministic(request):
    mode = torch.get_deterministic_debug_mode()
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode(mode))

    def write_one_place_twice():
        torch.zeros(1).put_(torch.tensor([0, 0]), torch.tensor([1.0, 2.0]))

    device.configure(options(), CPU)
    with pytest.raises(RuntimeError, match="deterministic"):
        write_one_place_twice()
    device.configure(train.parse_args(["--no_deterministic"]), CPU)
    write_one_place_twice()


def test_local_ignores_torchruns_variables(monkeypatch):
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_ADDR", raising=False)  # so that looking for the other worker fails at once
    monkeypatch.setattr(train.run, "make_logger", lambda **_: console.log)
    for name in ("workers", "logger", "logdir"):  # so that they are put back
        monkeypatch.setattr(g, name, None, raising=False)
    monkeypatch.setattr(g, "args", train.parse_args(["--local"]), raising=False)
    train.logging_setup()
    assert (g.workers.rank, g.workers.size, g.workers.local_rank) == (0, 1, 0)


def test_model_revision_chooses_the_commit_on_the_hub(monkeypatch, tmp_path):
    commits = {None: "1" * 40, "v2": "2" * 40}

    def snapshot_download(name, revision, **_):
        folder = tmp_path / commits.get(revision, revision)
        folder.mkdir(exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            (folder / file).touch()
        return folder

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    for revision, commit in commits.items():
        o = options(base_model="someone/model", model_revision=revision)
        assert hub.download(o) == (tmp_path / commit, commit)


def test_padding_is_to_the_longest_row_or_to_the_sequence_length(job):
    def width(**changes):
        o = options(**job | {"sample_packing": False, "tgt_len": 128} | changes)
        return load_data(o).train_batch(o, 0).inputs.size(1)

    assert width() < width(pad_to_sequence_len=True) == 128


@torch.no_grad()
def test_the_adapter_is_scaled_by_alpha_over_r(job):
    model = new_model(job, lora_r=2, lora_alpha=6).eval()
    layer = next(module for module in model.modules() if hasattr(module, "lora_A"))
    A, B = layer.lora_A["default"].weight, layer.lora_B["default"].weight.fill_(1)
    x = torch.ones(1, A.size(1))
    torch.testing.assert_close(layer(x), layer.base_layer(x) + 3 * x @ A.T @ B.T)


def test_a_restart_of_relora_zeroes_the_given_part_of_each_moment(run, job, tmp_path):
    restart = {"relora_steps": 2, "relora_warmup_steps": 0, "relora_prune_ratio": 0.25}
    run("a", base=job, max_steps=2, max_new_tokens=0, val_set_size=0, **restart)
    states = saved(tmp_path / "a")["optimizer"]["state"].values()
    moments = [state[name] for state in states for name in ("exp_avg", "exp_avg_sq")]
    assert {(moment == 0).float().mean().item() for moment in moments} == {0.25}

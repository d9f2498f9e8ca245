"""The promise: stop, resume in a new process, compare with ==."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    LSTM,
    ROOT,
    TINY,
    assert_equal,
    assert_same_run,
    assert_same_training,
    flags,
    needs_cuda,
    records,
    saved,
    skip_without_bfloat16,
    summary,
)

import train
from benchmarks.common import start_run
from utils import g
from utils.config.flags import OPTIMIZERS, SCHEDULERS
from utils.errors import Refusal
from utils.run.checkpoint import fingerprint

FEATURES = [
    {"optim": "lamb", "scheduler": "constant", "micro_batch_size": 4, "shuffle": 2},
    {"optim": "fused_lamb", "scheduler": "inv_sqrt", "autograd": True},
    {"optim": "adam", "scheduler": "cosine", "fp16": True, "static_loss_scale": 128},
    {"optim": "adamw", "scheduler": "wsd", "attn_type": "absolute", "mem_len": 0},
    {"optim": "adagrad", "scheduler": "one_cycle", "gradient_checkpointing": True},
    {"optim": "adamw_8bit"},
    {"lamb_floor": 0, "min_lr_ratio": 0.5, "wd": 0.1, "decay_all": True, "shuffle": 0},
    {"optim": "sgd", "data": ROOT / "data/git", "dataset": "git", "batch_size": 2},
    {"optim": "sgd", "mom": 0.9, "ema": 0.9},
    {"optim": "fused_lamb", "wd": 0.01, "max_epoch_batches": 4},
    {"fp16": True, "static_loss_scale": 2**24, "dynamic_loss_scale": True},  # stopped while the scale falls
    {"bpe": True, "data": ROOT / "data/wikiextracted", "dataset": "wiki", "batch_size": 2, "tgt_len": 3},
    {"tokenizer": "word", "adaptive": True, "div_val": 2, "fp16": True},
    {"attn_type": "rotary", "qk_norm": True, "activation": "relu2", "zero_init": True, "optim": "muon"},
    {"config": "sprint"},
    {"bigram_rows": 50, "copy_len": 40, "micro_batch_size": 4, "tokenizer": "word", "adaptive": True},
    {"layer_embeddings": True, "bf16": True},
    {"tgt_len": 130, "batch_size": 2},  # attention in blocks
    {"pre_lnorm": True, "same_length": True, "clamp_len": 5, "not_tied": True, "d_embed": 10},
    {"micro_batch_size": 2, "exact_reduce": True},
    {"threads": 2, "d_model": 128, "onednn": True},
    {"max_steps": None, "epochs": 0.9, "warmup_steps": None, "warmup_tokens": 300},
    {"optim": "muon", "wd": 0.1, "param_groups": '[{match: "*norm*", wd: 0}, {match: "layers.0.*", lr_scale: 3}]'},
]
# Options that must not change the fingerprint, and ones that need not: these data sets' files are found without
# --dataset, and a matmul may be too small to share between threads. Only some CPUs take oneDNN.
NO_EFFECT = {("optim", "lamb"), ("gradient_checkpointing", True)}
EITHER = {"dataset", "threads", "onednn"}


def test_each_optimizer_and_schedule_is_among_the_features():
    assert {feature.get("optim", "lamb") for feature in FEATURES} == set(OPTIMIZERS)
    assert {feature.get("scheduler", "linear") for feature in FEATURES} == set(SCHEDULERS)


def fingerprint_of(changes):
    """Of a run in this process, which needs no folder. None if the options are refused."""
    try:
        start_run(*flags(**TINY | changes))
    except Refusal:
        return None
    while g.state.step < min(20, train.run.progress()[1]):
        train.train_step()
    return fingerprint(g.state.state_dict())


@pytest.mark.parametrize(
    "feature", FEATURES, ids=lambda feature: ",".join(f"{k}={v}"[-28:] for k, v in feature.items())
)
def test_each_feature_resumes_exactly(run, tmp_path, feature):
    run.resumes_exactly([5], eval_interval=4, check_model=True, **feature)
    for name, value in feature.items():  # and each of its options has done something
        if value is not None and name not in EITHER:
            without = fingerprint_of({other: feature[other] for other in feature if other != name})
            assert (without == summary(tmp_path / "broken")["fingerprint"]) == ((name, value) in NO_EFFECT), name


@pytest.mark.parametrize("kind", ["words", "bpe"])
def test_a_resumed_run_equals_that_of_an_interpreter_with_another_hash_seed(run, tmp_path, kind):
    base = {
        "words": TINY | {"tokenizer": "word", "vocab_size": 50, "adaptive": True, "optim": "muon"},
        "bpe": LSTM | {"bpe": True, "optim": "muon", "ema": 0.9, "param_groups": '[{match: "*bias*", lr_scale: 2}]'},
    }[kind]
    run.interpreter("straight", 1, base, cache_dir="one")
    run("broken", base=base, cache_dir="two", stop_at_step=5)  # forks have a random hash seed
    run("broken", base=base, cache_dir="three", resume=True)
    assert_same_run(tmp_path / "straight", tmp_path / "broken")


@needs_cuda
@pytest.mark.parametrize("feature", [*FEATURES, {"tf32": True}, {"compile": True, "bf16": True}], ids=str)
def test_each_feature_resumes_exactly_on_cuda(run, feature):
    skip_without_bfloat16(feature)
    run.resumes_exactly([5], eval_interval=4, check_model=True, device="cuda", **feature)


def test_stops_in_warm_up_and_around_an_epochs_end(run, tmp_path):
    run.resumes_exactly([0, 2, 13, 14, 15], max_steps=31)
    assert "an epoch is 14 batches" in (tmp_path / "straight" / "train.log").read_text()


def test_token_ids_resume_exactly(run, tmp_path):
    (tmp_path / "ids").mkdir()
    for split, n in (("train", 900), ("valid", 50)):
        np.save(tmp_path / "ids" / f"{split}.npy", np.random.default_rng(n).integers(40, size=n, dtype=np.uint16))
    run.resumes_exactly([5], data="ids", vocab_size=40)


def test_the_comparison_can_fail(run, tmp_path):
    run("a")
    run("b", seed=2)
    with pytest.raises(AssertionError):
        assert_same_training(tmp_path / "a", tmp_path / "b")


def test_observing_changes_no_bit(run, tmp_path):
    changes = {
        "evaluating": {"eval_interval": 1, "eval_batch_size": 4, "eval_tgt_len": 5, "eval_mem_len": 50},
        "logging": {"log_interval": 1, "verbose_log_steps": 3, "max_new_tokens": 0, "profile": True},
        "probing": {"check_model": True, "eval_batch_size": "auto", "save_minutes": 1e-9},
    }
    run("plain")
    for name, change in changes.items():
        run(name, **change)
        assert_same_training(tmp_path / "plain", tmp_path / name)
        assert (tmp_path / name / "trace.json").exists() == ("profile" in change)


def test_a_constant_rate_run_extends_exactly(run, tmp_path):
    run("a", scheduler="constant", warmup_steps=None)
    run("b", scheduler="constant", warmup_steps=None, max_steps=None, max_tokens=500)
    assert "changed: max_steps None → 12" in run.command("--logdir=b", "--resume", "--max_steps=12").out
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_a_researchers_random_calls_and_state_resume_exactly(run, tmp_path):
    edit = """
def noise():
    g.state.keep("count", 0)
    g.state.count += 1
    history = g.state.keep("history", torch.zeros(2)).add_(torch.rand(2))
    extra = g.state.keep("extra_layer", torch.nn.Linear(2, 1))
    with torch.no_grad():
        g.state.model.r_w_bias += 0.01 * (random.gauss(0, 1) + numpy.random.randn() + extra(history) / g.state.count)
before(train, "train_step", noise)
"""
    run.resumes_exactly([5], edit=edit, eval_interval=3)
    state = saved(tmp_path / "broken")
    assert state["extra"]["count"] == 12
    assert fingerprint(state) != fingerprint({**state, "extra": {}})


def test_state_files_carry_a_run_to_another_folder(run, tmp_path):
    run("a")
    run("b", stop_at_step=5, save_state_fn="state.pt")
    run("c", load_state_fn="state.pt")
    assert records(tmp_path / "c") == records(tmp_path / "a")[5:]
    assert summary(tmp_path / "c")["fingerprint"] == summary(tmp_path / "a")["fingerprint"]
    assert "--n_layer cannot change (2 → 3)" in run("d", code=2, load_state_fn="state.pt", n_layer=3).err


def test_a_run_and_its_data_survive_being_moved(run, tmp_path):
    shutil.copytree(ROOT / "data", tmp_path / "here")
    run("a", bpe=True)
    run("b", bpe=True, data="here", stop_at_step=5)
    (tmp_path / "here").rename(tmp_path / "there")
    (tmp_path / "b").rename(tmp_path / "moved")
    run.command("--logdir=moved", "--resume", "--data=there", "--cache_dir=cold")
    assert_same_run(tmp_path / "a", tmp_path / "moved")


def test_config_yaml_repeats_the_run(run, tmp_path):
    run("a", optim="adam", micro_batch_size=2, stop_at_step=100)
    text = (tmp_path / "a" / "config.yaml").read_text()
    assert "logdir" not in text and "stop_at" not in text and "# d_inner: 64" in text
    run.command("--config=a/config.yaml", "--logdir=b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_laptop_resumes_exactly_on_two_threads(run):
    at_full_size = dict.fromkeys(TINY) | {"config": "laptop", "data": ROOT / "docs/flags.md", "device": "cpu"}
    run.resumes_exactly([3], **at_full_size | {"threads": 2, "max_steps": 6, "max_new_tokens": 3})


def test_resume_restores_the_thread_count_and_names_a_change(run, tmp_path):
    run("a", threads=None, stop_at_step=2, edit="torch.set_num_threads(3)")
    run("a", threads=None, resume=True, stop_at_step=4)
    assert saved(tmp_path / "a")["environment"]["threads"] == 3
    assert "changed: threads 3 → 1" in run("a", resume=True).out


def test_the_python_interface(tmp_path):
    g.args = train.parse_args(flags(**TINY, logdir=tmp_path / "a"))
    g.args.test = "a caller's own"
    before = dict(vars(g.args))
    train.logging_setup()
    train.data_setup()
    whole = train.main_loop()
    assert vars(g.args) == before and len(whole) == 12
    g.args.stop_at_step = 5
    assert train.main_loop() == whole[:5]
    train.save_state(g.state, tmp_path / "state.pt")
    assert_equal(train.load_state(tmp_path / "state.pt").state_dict(), g.state.state_dict())
    g.args.stop_at_step, g.args.load_state_fn = None, tmp_path / "state.pt"
    assert train.main_loop() == whole[5:]
    assert [record["loss"] for record in records(tmp_path / "a")] == whole

    g.args.load_state_fn, g.args.tokenizer = None, "word"  # noticed without a new data_setup()
    assert train.main_loop() != whole and g.corpus.tokenizer.kind == "word"
    g.args.dropout = 7
    with pytest.raises(ValueError, match="--dropout=7"):
        train.main_loop()


def test_a_resume_does_not_take_an_earlier_calls_checkpoint(run, tmp_path):
    edit = f"""
g.args = train.parse_args({flags(**TINY, logdir="a", seed=5)})
train.logging_setup(), train.data_setup(), train.main_loop()
g.args.seed, g.args.stop_at_step = 1111, 3
train.main_loop()
"""
    run("a", edit=edit, resume=True)
    run("b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


def test_init_from_takes_weights_shape_and_tokenizer_only(run, tmp_path):
    run("a", tokenizer="word")
    edit = """
from utils.model.xl import TransformerXL
before(TransformerXL, "initialise", lambda self: setattr(self, "gate", torch.nn.Parameter(torch.ones(3))))
"""
    words = "--init_from=a", f"--data={ROOT / 'data/git'}", "--batch_size=1", "--tgt_len=4", "--logdir=b", "--resume"
    assert "left as initialised: gate" in run.command(*words, "--stop_at_step=0", edit=edit).out
    old, new = saved(tmp_path / "a"), saved(tmp_path / "b")
    assert torch.equal(new["model"].pop("gate"), torch.ones(3))
    assert_equal(old["model"], new["model"])
    assert new["tokenizer"] == old["tokenizer"] and new["step"] == 0 and new["mems"] is None
    assert not new["optimizer"]["state"][1]["exp_avg"].any()
    assert "--init_from is passed over" in run.command(*words, "--stop_at_step=1", edit=edit).out
    assert "--n_layer cannot change" in run.command("--init_from=a", "--n_layer=3", code=2).err


def test_accumulation_gives_the_whole_batchs_gradient(run, tmp_path):
    plain = {"dropout": 0, "dropatt": 0, "optim": "sgd", "max_steps": 4}
    run("a", **plain)
    run("b", **plain, micro_batch_size=4)
    run("c", **plain, micro_batch_size=4, exact_reduce=True)
    for other in "bc":
        torch.testing.assert_close(saved(tmp_path / "a")["model"], saved(tmp_path / other)["model"], atol=1e-5, rtol=0)


def test_clipping_bounds_the_update(run, tmp_path):
    run("a", optim="sgd", lr=1, clip=0.01, warmup_steps=0, stop_at_step=0)
    run.command("--logdir=a", "--resume", "--stop_at_step=1")
    old, new = saved(tmp_path / "a", 0)["model"], saved(tmp_path / "a", 1)["model"]
    assert torch.cat([(old[name] - new[name]).flatten() for name in old]).norm() == pytest.approx(0.01, rel=1e-3)
    assert records(tmp_path / "a")[0]["grad_norm"] > 0.1


def test_compiled_runs_resume_exactly_from_a_cold_cache_without_recompiling(run):
    edit = """
import torch._functorch.config, torch._inductor.config
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("inductor")
if os.path.exists("broken"):  # generate the kernels anew. Only a binary whose C++ is the very same is used again.
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
torch._inductor.config.compile_threads = 1
torch._inductor.config.cpp.vec_isa_ok = True  # spares a trial compilation for each instruction set
torch._dynamo.config.error_on_recompile = True
"""
    run.resumes_exactly([1], edit=edit, compile=True, n_layer=1, check_model=True, max_steps=16, eval_interval=4)

"""Every option has a limit. Beyond it comes a short refusal, and within it the run works or cannot fit in memory."""

import math
import os
import re
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
from helpers import ANY, GPT, ROOT, TINY, flags, options, summary

import train
from utils import memory as machine
from utils.build import build_model, load_data
from utils.config import kinds, weights, yamlfile, yamlreader
from utils.config.flags import FLAGS
from utils.config.options import recorded
from utils.config.resolve import fit_vocabulary, resolve
from utils.errors import Refusal
from utils.model import sampling, xl
from utils.model.config import XLConfig
from utils.run import memory

LIMITED = [name for name, flag in FLAGS.items() if isinstance(flag.kind, kinds.Limited)]
# Four levels of 200 aliases, which stand for 1.6e9 values.
ALIASES = ", ".join(["&v0 x", *(f"&v{i + 1} [{', '.join([f'*v{i}'] * 200)}]" for i in range(4))])


def parse(*words):
    return resolve(train.parse_args(list(words)), workers=1)


def refusal(function, *args, **kwargs):
    with pytest.raises(Refusal) as caught:
        function(*args, **kwargs)
    assert len(str(caught.value)) < 1000
    return str(caught.value)


def test_no_flag_takes_a_huge_value_or_echoes_it():
    for name in FLAGS.keys() - {"generate"}:
        assert f"--{name}=999" in refusal(options, **{name: "9" * 250_000})
        assert f"--{name}=" in refusal(options, **{name: ["x"] * 5001})
        assert f"--{name}=" in refusal(options, **{name: 10**5000})


def test_each_limit_holds_from_python_and_is_the_only_problem_named():
    for name in LIMITED:
        kind = FLAGS[name].kind
        message = refusal(options, **{name: 2 * kind.most})
        assert message.startswith(f"--{name}=") and message.endswith(kind.described)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--eval_mem_len=1e12", "--eval_mem_len=1000000000000: expected at most 1e+09"),
        ("--lr=1e300", "at most 1e+30"),
        ("--threads=1e10", "at most 1024"),
        ("--epochs=1e308", "at most 1e+100"),
        ("--bpe --vocab_size=1e12", "at most 1e+07"),
        ("--token_shift=1e9", "at most 1000"),
        ("--batch_size=1e999999999", "below 2^63, or auto"),
        ("--seed=1e999999999", "below 2^63"),
        ("--seed=1e-999999999", "a whole number"),
        ("--early_stop=1e999999999", "below 2^63"),
        ("--clip=1e999", "finite"),
        ("--adam_epsilon=1e-300", "from 1e-38"),
        ("--max_new_tokens=1e18", "at most 100000"),
        ("--optim=muon --lr=1e30 --adam_beta1=0.9999999999", "overflow"),
        ('--param_groups={"match":"*","lr_scale":1e300}', "overflow"),
        ("--eval_mem_len=1e9 --eval_batch_size=auto", "give a number"),
        ("--mem_len=1e9 --micro_batch_size=auto", "give a number"),
        ("--device=cuda:256", "from 0 to 127"),
        pytest.param("--cutoffs=" + "1," * 5001, "5,000 items", id="long list"),
        pytest.param("--cutoffs=" + "1," * 5000, "must rise", id="long list, echoed"),
        pytest.param("--logdir=" + "a" * 256, "255 for each name", id="long name"),
        pytest.param("--" + "a" * 100_000, "unknown flag", id="long flag"),
        pytest.param("--fp16=" + "a" * 100_000, "true or false", id="long switch"),
        pytest.param("--unheard_of " * 100, "and 90 more", id="many problems"),
        pytest.param("--fp16 " * 501, "over 500 flags", id="many flags"),
    ],
)
def test_refusals(line, message):
    assert message in refusal(parse, *line.split())


@pytest.mark.parametrize("name", ["model_args", "param_groups", "datasets", "special_tokens"])
def test_yaml_in_a_flag(name):
    assert "10 levels of nesting" in refusal(parse, f"--{name}=" + "[" * 50 + "]" * 50)
    assert "aliases written out" in refusal(parse, f"--{name}=[{ALIASES}]")


CONFIGS = {
    "brackets": ("lr: " + "[" * 2000 + "]" * 2000, "10 levels of nesting"),
    "more brackets": ("lr: " + "[" * 2_000_000, "nesting"),
    "nested aliases": ("- &a0 x\n" + "".join(f"- &a{i + 1} [*a{i}]\n" for i in range(900)), "nested too deeply"),
    "short values": ("lr: [" + "a," * 2_000_000 + "]", "5,000,000 bytes"),
    "a corpus": ("To be, or not to be\n" * 200_000, "holds no options"),
    "a tag that does not fit": ("model_args: {a: !!bool maybe}", "is not valid"),
    "aliases": (f"lr: [{ALIASES}]", "aliases written out"),
    "aliases of a long text": (f"lr: [&a {'x' * 10_000}{', *a' * 500}]", "aliases written out"),
    "aliases of themselves": ("lr: &a [*a, *a]", "aliases written out"),
    "bytes": ("#" * 5_000_001, "5,000,000 bytes"),
    "keys": ("".join(f"key{i}: 1\n" for i in range(501)), "500 options"),
    "a list as a key": ("[a, b]: 1", "is a list or a mapping"),
    "digits": ("model_args: {width: " + "9" * 5000 + "}", "100 digits"),
    "an escape": ('data: "\\Uffffffff"', "an escape is not valid"),
    "NUL": ('data: "a\\0"', "a valid path"),
    "a long alias": ("lr: *" + "a" * 5000, "undefined alias"),
}


@pytest.mark.parametrize("case", CONFIGS)
def test_configs(tmp_path, case):
    text, message = CONFIGS[case]
    (tmp_path / "a.yaml").write_text(text)
    assert message in refusal(parse, f"--config={tmp_path}/a.yaml")


def test_a_config_without_an_end():
    assert "too large" in refusal(parse, "--config=/dev/zero")


def test_what_no_config_could_hold_is_refused_from_python():
    endless, deep = {}, {}
    endless["again"] = endless
    for _ in range(10):
        deep = {"a": deep}
    for arguments in (endless, deep, {"a": "x" * yamlreader.MAX_SIZE}):
        assert "--model_args=" in refusal(options, model="llama", model_args=arguments)


def mix_of(change, folder):
    return {f"/data/{folder}/a-corpus-with-the-usual-sort-of-long-name/{i}/*.bin": 1.0 + change + i for i in range(100)}


@pytest.mark.parametrize(
    "earlier",
    [
        [{"until_step": i + 1, "mix": mix_of(i + 1, "texts")} for i in range(55)],
        [{"until_step": i + 1, "mix": mix_of(i + 1, os.fsdecode(b"caf\xe9"))} for i in range(5)],
        [{"until_step": i + 1, "lr": (i + 1) * 1e-7} for i in range(1000)],
    ],
    ids=["mix", "not UTF-8", "lr"],
)
def test_the_config_of_a_long_history_is_read(tmp_path, earlier):
    given = {"mix": mix_of(0, "texts"), "earlier_options": earlier}
    (tmp_path / "a.yaml").write_text(yamlfile.dump(given, {}, 3))
    assert vars(parse(f"--config={tmp_path}/a.yaml")).items() >= given.items()


def test_a_source_is_named_by_as_many_parts_as_make_it_unique():
    mix = dict.fromkeys(["/a/x/t", "/b/x/t", "/c/y/t", "/t", "/web/*.bin", "/a/books"], 1.0)
    assert list(weights.paths_by_name(mix)) == ["//t", "a/x/t", "b/x/t", "books", "web/*.bin", "y/t"]


def test_what_is_large_and_works_is_accepted(tmp_path):
    large = {"seed": 2**63 - 1, "max_steps": 1e18, "eval_interval": 1e12, "clip": 1e300, "lr": 1e9, "epochs": 1e99}
    large |= {"tokenizer": "word", "vocab_size": 1e12, "generate": "x" * 100_000, "max_new_tokens": 1e18}
    assert vars(parse(*flags(**large))).items() >= large.items()

    (tmp_path / "a.yaml").write_text("tgt_len: &n 32\neval_tgt_len: *n\nmodel: llama\nmodel_args: {a: {b: [*n]}}")
    o = parse(f"--config={tmp_path}/a.yaml")
    assert (o.eval_tgt_len, o.model_args) == (32, {"a": {"b": [32]}})


def test_a_stored_run_keeps_what_it_has():
    beyond = {"eval_mem_len": 10**12, "lr": 1e35, "max_new_tokens": 10**9}
    args = Namespace(**vars(train.parse_args([])) | beyond)
    saved = {"options": recorded(args), "resolved": recorded(options()) | beyond}
    assert vars(resolve(args, 1, saved, resuming=True)).items() >= beyond.items()
    args.eval_mem_len += 1
    assert "--eval_mem_len" in refusal(resolve, args, 1, saved, resuming=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (TINY | {"d_model": 512}, "parameters"),
        (TINY | {"d_model": 512, "optim": "sgd", "n_layer": 1}, None),  # it has no moments
        (TINY | {"d_model": 512, "eval": True}, None),
        (TINY | {"tgt_len": 2000, "batch_size": 2}, "a training step"),  # for its attention scores
        (TINY | {"batch_size": 5000, "attn_type": 4}, "a training step"),
        (TINY | {"batch_size": 5000, "attn_type": 4, "gradient_checkpointing": True}, None),
        (TINY | {"batch_size": 5000, "attn_type": 4, "micro_batch_size": 10}, None),
        (TINY | {"batch_size": 100, "copy_len": 100_000}, "a training step"),
        (TINY | {"eval": True, "batch_size": 1e9}, "a batch"),
        (GPT | {"tgt_len": 1e4}, "a training step"),
        (GPT | {"eval_tgt_len": 1e9}, "one row"),
    ],
)
def test_what_cannot_fit_in_40_megabytes(monkeypatch, changes, message):
    monkeypatch.setattr(memory, "capacity", lambda device: 40e6)
    fit_vocabulary(o := options(**changes), 256)
    if message is None:
        memory.check_fits(o, torch.device("cpu"))
    else:
        assert f"{message} cannot fit" in refusal(memory.check_fits, o, torch.device("cpu"))


def test_a_base_model_may_fit_only_when_it_is_quantised(monkeypatch, job):
    stored = (job["base_model"] / "model.safetensors").stat().st_size
    monkeypatch.setattr(memory, "capacity", lambda device: stored / 2)
    assert "--load_in_4bit" in refusal(memory.check_fits, options(**job), torch.device("cpu"))
    memory.check_fits(options(**job, load_in_4bit=True), torch.device("cpu"))


def test_counting_a_model_does_not_import_the_compiler():
    script = "import sys, train; assert train.main(sys.argv[1:]) == 2 and 'torch._dynamo' not in sys.modules"
    argv = [sys.executable, "-c", script, *flags(**TINY | {"d_model": 1e6}, logdir=os.environ["XDG_CACHE_HOME"] + "/a")]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0 and "parameters cannot fit" in result.stderr


def test_running_out_of_memory_is_a_message_and_other_errors_are_not(run):
    err = run("a", code=1, edit="in_step(2, lambda: torch.empty(10**17))").err
    assert "memory ran out" in err and "--micro_batch_size" in err and "Traceback" not in err
    for allocate in (lambda: torch.empty(10**10, 10**10), lambda: torch.empty(10**20, 2), lambda: bytearray(10**18)):
        with pytest.raises(Exception) as caught:  # noqa: B017 (each has another type)
            allocate()
        assert "memory ran out" in machine.explain(caught.value)
    assert machine.explain(torch.OutOfMemoryError()) and machine.explain(RuntimeError("shapes differ")) is None


def tiny_model(**changes):
    fit_vocabulary(o := options(**TINY | changes), 256)
    return xl.TransformerXL(XLConfig.from_options(o)).eval(), o


@torch.no_grad()
def test_generation_outgrows_what_it_has_prepared(monkeypatch):
    model, _ = tiny_model(init_std=0.5)
    text = list(range(30))
    h, _ = model.states(torch.tensor([text]), None, 0)
    monkeypatch.setattr(xl, "_READ_AT_ONCE", 4)
    read = model.reader(window=1000)
    read(text[:-1])
    torch.testing.assert_close(read(text[-1:]), model.vocabulary.log_probs(h[:, -1])[0], atol=1e-4, rtol=0)


@torch.no_grad()
def test_a_ruined_model_cannot_generate():
    model, o = tiny_model(init_std=1e30)
    with pytest.raises(RuntimeError, match="not finite"):
        next(sampling.generate(model, [1], 4, o))


def test_evaluation_lengths_at_their_limit_mean_the_whole_text(run, tmp_path):
    n_targets = len((ROOT / "data/valid.txt").read_bytes()) - 1
    out = run("a", max_steps=2, eval_tgt_len=1e9, eval_mem_len=1e9).out
    assert re.search(rf"valid loss .* {n_targets} targets", out)
    assert summary(tmp_path / "a")["valid_loss"] == pytest.approx(math.log(256), rel=0.1)  # barely trained


def test_sizes_that_only_a_model_can_count(job):
    def build(**changes):
        o = options(**changes)
        tokenizer = load_data(o).tokenizer
        fit_vocabulary(o, tokenizer.size)
        build_model(o, torch.device("cpu"), tokenizer)

    assert "Lower --lora_r" in refusal(build, **job | {"lora_r": 1e9})
    assert "at most 2000" in refusal(build, **ANY | {"model": "llama", "model_args": "{num_hidden_layers: 2001}"})


@pytest.mark.parametrize(
    "sizes",
    [{"d_model": 2e7, "n_head": 1e9, "d_head": 1e9}, {"attn_type": 4, "tgt_len": 2e6, "batch_size": 1, "d_model": 8}],
    ids=["too large to count", "the mask"],
)
def test_an_absurd_size_is_refused_before_anything_is_allocated(sizes):
    fit_vocabulary(o := options(**sizes), 256)
    with pytest.raises(Refusal, match="cannot fit in memory"):
        memory.check_fits(o, torch.device("cpu"))


def test_an_evaluation_that_runs_out_of_memory_loses_no_step(run, tmp_path):
    edit = "before(evaluation, 'score', lambda *_: torch.empty(2**60))"
    assert "memory ran out" in run("a", eval_interval=4, edit=edit, code=1).err
    assert (tmp_path / "a/checkpoint-4").exists()


def test_an_array_is_a_list():
    assert resolve(Namespace(skip_steps=np.array([2, 3])), 1).skip_steps == [2, 3]

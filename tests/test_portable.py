"""Runs with --portable end on the bits written here, whatever the machine. Plain runs do not."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
from helpers import ANY, ROOT, TINY, assert_same_run, flags, needs_cuda, records, saved, summary
from portable_cases import CONTROL, RUNS, outcome

import train
from utils.config.flags import OPTIMIZERS
from utils.config.resolve import resolve
from utils.portable import functions, mode, rules
from utils.run import checkpoint

# Version 1 of the arithmetic. Stored runs depend on these: if a change moves one, it needs a new version.
EXPECTED = {
    "xl, lamb": "dc2a3b1b5a820635 425a9684",
    "xl, fused_lamb": "f52aa64a337c94d6 87ef3c9c",
    "xl, adagrad": "85f50ca864b014d6 a51c782e",
    "sprint, muon": "5a992cb5b23c9c41 e5311e33",
    "gpt, adamw": "1ff14857e424d351 dc5106b6",
    "lstm, sgd": "62a40b3255472ce4 afc5f191",
    "llama, adam": "8fec8a7315fabd2f a79f7ff8",
    "new defaults, lamb": "5d4b7291cb50a4fa 0264522e",
    "control": "2836d0f47950fa4a 34dd1655",
    "rules": "0b525a4fdd8b0c36",
}
PORTABLE = RUNS["xl, lamb"] | {"portable": True}
HAS_OTHER_KERNELS = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def test_the_runs_have_every_optimizer_but_the_8_bit_one():
    assert {name.split(", ")[1] for name in RUNS} == set(OPTIMIZERS) - {"adamw_8bit"}


def test_other_kernels_and_threads_give_the_same_bits(run, tmp_path):
    environment = os.environ | {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE"}
    subprocess.run([sys.executable, ROOT / "tests/portable_cases.py", tmp_path], env=environment, check=True)
    found = json.loads((tmp_path / "found.json").read_text())
    on_other_kernels = found.pop("plain")
    assert found == EXPECTED
    run("threads", base=CONTROL, portable=True, threads=3)
    assert outcome(tmp_path / "threads") == EXPECTED["control"]

    for threads in (1, 3):  # each of them changes a plain run's bits
        run(f"plain-{threads}", base=CONTROL, threads=threads)
    assert outcome(tmp_path / "plain-1") != outcome(tmp_path / "plain-3")
    assert outcome(tmp_path / "plain-1") != on_other_kernels or not HAS_OTHER_KERNELS


ANOTHER_LIBM = """
import builtins, math
cos, exp, geomspace, plain_sum = math.cos, math.exp, numpy.geomspace, sum
math.cos, math.exp = lambda x: cos(x) * 0.999, lambda x: exp(x) * 0.999
numpy.geomspace = lambda *args: geomspace(*args) * 0.999

def other_sum(values, start=0):
    total = plain_sum(values, start)
    return total * 0.999 if type(total) is float else total

builtins.sum = other_sum
"""


# The two that are left out have their bits checked by the next two tests.
@pytest.mark.parametrize("name", [name for name in RUNS if name not in ("xl, lamb", "sprint, muon")])
def test_this_machines_kernels_give_those_bits_whatever_pythons_cos_exp_and_sum_give(run, tmp_path, name):
    run("a", base=RUNS[name], portable=True, edit=ANOTHER_LIBM)
    assert outcome(tmp_path / "a") == EXPECTED[name]


def test_a_resume_on_other_threads_and_workers_ends_on_the_same_bits(run, tmp_path):
    run("a", base=RUNS["sprint, muon"], portable=True, check_model=True, stop_at_step=1)
    resumed = run("a", base={}, resume=True, threads=2, workers=2)
    assert outcome(tmp_path / "a") == EXPECTED["sprint, muon"]
    assert "this resume is exact: step 2 has the bits" in resumed.out
    assert resumed.out.count("changed: threads") == 1
    assert "may differ" not in resumed.out + resumed.err


def test_the_commands_keep_a_runs_arithmetic_and_a_resume_cannot_change_it(run, tmp_path):
    run("a", base=PORTABLE, edit=ANOTHER_LIBM)
    assert outcome(tmp_path / "a") == EXPECTED["xl, lamb"]
    assert "portable_version: 1\n" in (tmp_path / "a/config.yaml").read_text().partition("# Derived")[0]
    assert "machine: the same" in run.command("--replay=a").out

    losses = {}
    for name, flag in {"kept": "--eval_batch_size=1", "plain": "--no_portable"}.items():
        run.command("--init_from=a", "--eval", "--max_eval_steps=1", f"--logdir={name}", flag)
        losses[name] = summary(tmp_path / name)["valid_loss"]
    assert losses["kept"] == summary(tmp_path / "a")["valid_loss"] != losses["plain"]
    run.command("--init_from=a", "--export=half", "--bf16")

    assert "--portable cannot change (True → False)" in run("a", base={}, resume=True, portable=False, code=2).err
    later = {key: value for key, value in saved(tmp_path / "a").items() if key != "checksum"}
    for key in ("options", "resolved"):
        later[key]["portable_version"] = 2
    checkpoint.write(later, tmp_path / "later.pt")
    assert "upgrade samebits" in run("b", base=PORTABLE, load_state_fn="later.pt", code=2).err


@needs_cuda
@pytest.mark.parametrize("name", RUNS)
def test_the_bits_are_the_same_on_cuda(run, tmp_path, name):
    run("a", base=RUNS[name], portable=True, device="cuda")
    assert outcome(tmp_path / "a") == EXPECTED[name]


def test_fine_tuning_resumes_exactly_on_other_workers(run, tmp_path, job):
    job = job | {"portable": True, "relora_steps": 2, "relora_warmup_steps": 1, "max_steps": 4, "micro_batch_size": 1}
    job |= {"max_eval_steps": 1, "max_new_tokens": 0}
    run("straight", base=job)
    run("broken", base=job, stop_at_step=1)
    run("broken", base=job, resume=True, workers=2)
    assert_same_run(tmp_path / "straight", tmp_path / "broken")


def test_a_merge_keeps_the_runs_arithmetic(run, tmp_path, job):
    run("a", base=job, portable=True, max_steps=2, lora_r=8, max_eval_steps=1, max_new_tokens=0)
    run.command("--init_from=a", "--export=plain", "--no_portable")
    assert "logits are within" in run.command("--logdir=a", "--merge_lora").out
    plain, kept = (tmp_path / name / "model.safetensors" for name in ("plain", "a/merged"))
    assert kept.read_bytes() != plain.read_bytes()


def test_the_range_tests_rates_need_no_math_library(run, tmp_path):
    short_range_test = "from utils.run import range_test\nrange_test.STEPS = 12\n"
    for name, edit in {"a": "", "b": ANOTHER_LIBM}.items():
        run(name, base=PORTABLE, n_layer=1, lr="auto", stop_at_step=1, edit=short_range_test + edit)
    assert len({(tmp_path / name / "lr_range_test.json").read_text() for name in "ab"}) == 1


def test_it_trains_as_plain_float32_does(run, tmp_path):
    """From the same weights, and with no dropout, whose draws differ."""
    options = TINY | {"dropout": 0, "dropatt": 0, "stop_at_step": 4}
    run("start", base=options, stop_at_step=1)
    for name, portable in {"plain": False, "portable": True}.items():
        run(name, base=options, init_from="start", portable=portable)
    plain, portable = records(tmp_path / "plain"), records(tmp_path / "portable")
    assert plain != portable
    for key in ("loss", "grad_norm", "lr"):
        assert [record[key] for record in portable] == pytest.approx([record[key] for record in plain], rel=1e-4)


def test_a_model_is_evaluated_whatever_optimizer_trained_it(run):
    run("a", optim="adamw_8bit", stop_at_step=0)
    assert "valid loss" in run.command("--init_from=a", "--eval", "--max_eval_steps=1", "--portable").out


WITH_OUTLIERS = """
import torch
import torch.nn.functional as F

class Model(torch.nn.Module):
    def __init__(self, vocab_size, causal):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(vocab_size, 16), torch.nn.Linear(16, vocab_size)
        self.causal = causal

    def forward(self, tokens):
        x = self.table(tokens)
        values = x * torch.where(tokens % 16 == 0, 1e4, 1.0)[..., None]
        return self.head(F.layer_norm(F.scaled_dot_product_attention(x, x, values, is_causal=self.causal), [16]))
"""


def test_an_outlier_at_a_masked_position_is_no_look_ahead(run, tmp_path):
    (tmp_path / "mine.py").write_text(WITH_OUTLIERS)
    mine = ANY | {"model": "mine.py:Model", "portable": True, "stop_at_step": 0}
    run("a", base=mine, model_args="{causal: true}")
    assert "depend on later tokens" in run("b", base=mine, model_args="{causal: false}", code=2).err


def test_the_micro_batch_does_not_follow_the_workers():
    given = flags(**PORTABLE | {"batch_size": None, "micro_batch_size": 2, "gradient_accumulation_steps": 2})
    for workers in (1, 2):
        o = resolve(train.parse_args(given), workers=workers)
        assert (o.batch_size, o.micro_batch_size, o.exact_reduce) == (4, 2, True)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"fp16": True, "compile": True, "tf32": True}, "cannot cover --fp16, --tf32, --compile"),
        ({"bf16": "auto", "optim": "adamw_8bit", "device": "mps"}, "--bf16, --optim=adamw_8bit, --device=mps"),
        ({"batch_size": "auto", "eval_batch_size": "auto"}, "--batch_size=auto, --eval_batch_size=auto"),
        ({"portable_version": 2}, "upgrade samebits"),
    ],
)
def test_what_it_cannot_cover_is_refused(run, tmp_path, changes, named):
    assert named in run("a", base=PORTABLE | changes, code=2).err
    assert not (tmp_path / "a").exists()


def test_a_models_operation_without_a_rule_is_refused_with_its_line(run, tmp_path):
    source = (ROOT / "docs/examples/gpt.py").read_text().replace("return self.head(", "return x.atan() + self.head(")
    (tmp_path / "mine.py").write_text(source)
    refused = run("a", base=RUNS["gpt, adamw"], model="mine.py:GPT", portable=True, code=2)
    assert "no rule for aten.atan.default" in refused.err and "mine.py, line 52" in refused.err


def test_the_manuals_rule_works():
    (rule,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/scaling.md").read_text(), re.DOTALL)
    x = torch.tensor([-2.0, 1e-3, 5.0])
    try:
        exec(rule, dict(vars(functions)))
        with mode.applied():
            found = x.sinh()
    finally:
        del rules.RULES["sinh"]
        mode._kernel.cache_clear()
    torch.testing.assert_close(found, x.sinh())


FROM_PYTHON = """
from utils import arithmetic
from utils.errors import Refusal

def main(argv, real=train.main):
    assert real(argv) == 0 and not arithmetic.is_portable() and torch.ones(1).atan()
    print("loss", train.train_step()["loss"])
    arithmetic.use(portable=False)
    try:
        train.train_step()
    except Refusal as error:
        print(error)

train.main = main
"""


def test_it_ends_with_main_and_a_script_can_go_on(run, tmp_path):
    run("straight", base=PORTABLE, max_new_tokens=0)
    out = run("a", base=PORTABLE, stop_at_step=2, edit=FROM_PYTHON).out
    assert "arithmetic.use(portable=True)" in out and f"loss {records(tmp_path / 'straight')[2]['loss']}\n" in out


def test_flushing_subnormal_numbers_is_refused_whenever_it_begins(run, tmp_path):
    source = (ROOT / "docs/examples/gpt.py").read_text()
    (tmp_path / "mine.py").write_text(f"{source}\nimport torch\ntorch.set_flush_denormal(True)\n")
    assert "subnormal" in run("a", base=RUNS["gpt, adamw"], model="mine.py:GPT", portable=True, code=2).err
    assert not (tmp_path / "a").exists()
    assert "subnormal" in run("b", base=PORTABLE, edit="in_step(2, lambda: torch.set_flush_denormal(True))", code=2).err

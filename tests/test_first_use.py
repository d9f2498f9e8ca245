"""A process's first call of a kernel must give the bits of its later calls, because every resume is a new process."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ANY, GPT, ROOT, TINY

HEADER = Path(torch.__file__).parent / "include/ATen/cpu/vml.h"
WATCH = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode

class Watch(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if args and isinstance(args[0], torch.Tensor):
            print(function.overloadpacket.__name__, args[0].dtype, args[0].numel())
        return function(*args, **kwargs or {})

with Watch():
    import utils  # which any import of samebits begins with
"""


def test_importing_makes_the_first_call_of_each_of_mkls_functions_on_one_element():
    """The race itself shows only on some CPUs, and there in one launch of 30."""
    functions = re.findall(r"^IMPLEMENT_VML_MKL\((\w+),", HEADER.read_text(), re.M)
    first_sizes = {}
    for line in subprocess.check_output([sys.executable, "-c", WATCH], cwd=ROOT, text=True).splitlines():
        name, dtype, size = line.split()
        first_sizes.setdefault((name, dtype), int(size))
    assert "tanh" in functions
    for dtype in ("torch.float32", "torch.float64"):
        assert {name: first_sizes.get((name, dtype)) for name in functions} == dict.fromkeys(functions, 1)
        assert first_sizes["mm", dtype] == 4


# torch splits the vector maths from 2,048 elements on, and other elementwise operations from 32,768.
@pytest.mark.parametrize(
    "base",
    [
        TINY | {"d_model": 128, "tgt_len": 64, "batch_size": 4},
        TINY | {"d_model": 128, "attn_type": 4, "optim": "muon", "onednn": True, "micro_batch_size": 4},
        TINY | {"d_model": 96, "portable": True, "n_layer": 1},
        GPT | {"model_args": "{layers: 1, width: 128, heads: 2, dropout: 0.1}", "tgt_len": 64, "optim": "adamw"},
    ],
    ids=["lamb", "muon", "portable", "gpt"],
)
def test_a_run_on_two_threads_resumes_exactly(run, base):
    run.resumes_exactly([2], base=base, threads=2, max_steps=4, warmup_steps=2, eval_interval=2, max_eval_steps=1)


SCRIPTED = """
import torch

@torch.jit.script
def gelu(x):
    return x * 0.5 * (1 + torch.tanh(0.8 * x * (1 + 0.04 * x * x)))

class Model(torch.nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.table = torch.nn.Embedding(vocab_size, vocab_size)

    def forward(self, tokens):
        return gelu(self.table(tokens))
"""


def test_a_model_with_torchscript_resumes_exactly(run, tmp_path):
    (tmp_path / "scripted.py").write_text(SCRIPTED)
    run.resumes_exactly([5], base=ANY | {"model": "scripted.py:Model", "check_model": False})

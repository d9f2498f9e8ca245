"""Which device a run takes, and what it assumes of it. The GPUs here are mocks."""

import os
from argparse import Namespace
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers import GPT, ROOT, assert_same_training, launch_options, options, saved, summary

from utils.config.inheritance import Use, inherited
from utils.config.resolve import resolve
from utils.errors import Refusal
from utils.optim.muon import orthogonalise
from utils.run import device, onednn

needs_onednn = pytest.mark.skipif(not onednn.is_faster(), reason="--onednn does nothing on this CPU")

# A Mac, where the run ends once it has chosen its device and said what it has to say.
ON_A_MAC = """
from utils.run import device
torch.cuda.device_count = lambda: 0
torch.backends.mps.is_available = lambda: True

def configure(o, chosen):
    print("chose", chosen, flush=True)
    os._exit(0)

device.configure = configure
"""


def test_mps_is_by_request_and_with_a_warning_or_for_a_run_that_took_it_by_default(monkeypatch, said):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    cases = (None, None), ("mps", None), (None, "mps"), ("cpu", "mps")
    chosen = [device.choose(options(device=name), 0, 1, was_on).type for name, was_on in cases]
    assert chosen == ["cpu", "mps", "mps", "cpu"]
    device.report(options(), torch.device("mps"))
    assert "MPS is not deterministic" in said.text


def test_a_run_that_took_mps_by_default_stays_there_if_it_can(run):
    no_gpu = "torch.cuda.device_count = torch.backends.mps.is_available = lambda: False"
    says_mps = "before(train, 'train_step', lambda: g.state.about.environment.update(device='mps'))"
    run("a", device=None, stop_at_step=2, edit=f"{no_gpu}\n{says_mps}")

    resume = "--resume", "--logdir=a"
    assert "chose mps" in run.command(*resume, edit=ON_A_MAC).out
    (run.folder / "a/checkpoint-2/next-step.json").unlink()  # which a CPU has computed
    assert "device mps → cpu" in run.command(*resume, edit=no_gpu, code=2).err


@pytest.fixture
def cards(monkeypatch):
    """An A100 and a T4, for torch's own is_bf16_supported() to look at."""
    current = [0]

    @contextmanager
    def select(gpu):
        current.append(gpu.index)
        try:
            yield
        finally:
            current.pop()

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(major=(8, 7)[index]))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)  # both can emulate it
    return torch.device("cuda:0"), torch.device("cuda:1")


def test_emulated_bfloat16_is_refused(cards):
    a100, t4 = cards
    device.settings(options(bf16=True), a100)
    device.settings(options(fp16=True), t4)
    with pytest.raises(Refusal, match="no bfloat16.*--fp16"):
        device.settings(options(bf16=True), t4)


def test_muon_takes_bfloat16_only_where_it_is_native(cards):
    class OnGpu(torch.Tensor):
        is_cuda = True

    x = torch.eye(4)[None]
    for card, dtype in zip(cards, (torch.bfloat16, torch.float32), strict=True):
        with torch.cuda.device(card):
            assert orthogonalise(x.as_subclass(OnGpu)).dtype == dtype
            assert orthogonalise(x).dtype == torch.float32


@pytest.mark.parametrize(
    ("given", "on_a100", "on_t4"),
    [
        ({}, "bf16", "fp16"),
        ({"fp16": True}, "fp16", "fp16"),
        ({"bf16": False}, None, None),
        ({"tf32": True}, None, None),
        ({"portable": True}, None, None),
        ({"eval": True}, None, None),
    ],
    ids=str,
)
def test_training_on_cuda_is_in_mixed_precision_unless_an_option_says_otherwise(cards, given, on_a100, on_t4):
    o = resolve(Namespace(**given), workers=1)
    for card, expected in zip((*cards, torch.device("cpu")), (on_a100, on_t4, "fp16" if o.fp16 else None), strict=True):
        decided = vars(o) | device.settings(o, card)
        assert (decided["bf16"], decided["fp16"]) == (expected == "bf16", expected == "fp16")


@pytest.mark.parametrize("name", [None, "cuda"])
def test_a_gpu_that_torch_cannot_use_is_refused(monkeypatch, name):
    def too_old(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old\nand more")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # which asks NVML, and not CUDA
    monkeypatch.setattr(torch, "ones", too_old)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(Refusal, match=r"(?s)is too old\nThis build.*pip install torch==[\d.]+\+cu126.*--device=cpu"):
        device.choose(options(device=name), 0, 1)
    assert device.choose(options(device="cpu"), 0, 1).type == "cpu"

    monkeypatch.setattr(torch, "ones", Mock(side_effect=RuntimeError("CUDA error: out of memory")))
    with pytest.raises(Refusal, match="out of memory\nTo do without"):  # another wheel would not help
        device.choose(options(device=name), 0, 1)


@pytest.mark.parametrize(("given", "nvls"), [({}, "0"), ({"deterministic": False}, None), ({"nvls": True}, None)])
def test_cudnns_attention_is_off_and_nvls_too_by_default(monkeypatch, given, nvls):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(device.randomness, "get_state", lambda _: None)
    monkeypatch.setattr(device.randomness, "set_state", lambda *_: None)
    before = torch.backends.cuda.cudnn_sdp_enabled()
    with device.restored():
        device.configure(options(**given), torch.device("cuda:0"))
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled() == before
    assert os.environ.get("NCCL_NVLS_ENABLE") == nvls


def test_matmuls_keep_all_of_float32():
    a, b = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    with device.restored():
        device.configure(options(), torch.device("cpu"))
        assert (a @ b - a.double() @ b.double()).abs().max() < 1e-3  # bfloat16 would give 0.2


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_f": True}, "medium"),
        ({"cpu_name": "AMD EPYC", "avx512_f": True, "amx_bf16": True}, "highest"),  # which would really round
        ({"cpu_name": "Intel Xeon", "avx512_f": True}, "highest"),
        ({"architecture": "arm64"}, "highest"),
    ],
    ids=str,
)
def test_onednn_is_used_only_where_it_is_faster_and_as_exact(monkeypatch, cpu, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    with device.restored():
        device.configure(options(), torch.device("cpu"))
        assert torch.get_float32_matmul_precision() == expected
    assert torch.get_float32_matmul_precision() == "highest"


@needs_onednn
def test_fused_attention_stays_on_mkl_unless_the_caller_chose_onednn():
    def attended():
        y = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        return torch.stack([y, *torch.autograd.grad(y.square().sum(), qkv)])

    qkv = [torch.randn(1, 2, 600, 64, requires_grad=True) for _ in range(3)]
    on_mkl = attended()
    torch.set_float32_matmul_precision("medium")
    try:
        callers = attended()
        assert not torch.equal(callers, on_mkl)
        for on, expected in ((False, callers), (True, on_mkl), (True, on_mkl), (False, callers)):
            onednn.use(on)
            assert torch.equal(attended(), expected) and torch.get_float32_matmul_precision() == "medium"
    finally:
        onednn.use(False)
        torch.set_float32_matmul_precision("highest")


AS_FORMAT_3 = """
from utils.run import checkpoint, start
checkpoint.FORMAT, to_record = 3, start.options_to_record
start.options_to_record = lambda until: to_record(until) | dict.fromkeys(["bf16", "onednn", "fp16_chunk", "nvls"])
"""


def test_a_run_of_format_3_keeps_its_arithmetic(run, tmp_path):
    run("straight", attn_type=4, max_steps=5)
    run("old", attn_type=4, max_steps=5, stop_at_step=4, edit=AS_FORMAT_3)
    config = tmp_path / "old/config.yaml"
    assert "\nonednn" not in config.read_text()
    (tmp_path / "resaved.yaml").write_bytes(config.read_bytes().replace(b"\n", b"\r"))
    assert launch_options(f"--config={tmp_path / 'resaved.yaml'}").onednn is False
    run.command(f"--config={config}", "--logdir=repeated")
    run.command("--branch_from=old", "--at_step=3", "--logdir=branched")
    run.command("--resume", "--logdir=old")
    for name in ("old", "repeated", "branched"):
        kept = saved(tmp_path / name)["options"]
        assert kept["bf16"] is kept["onednn"] is kept["fused_attention"] is False and not kept["earlier_options"]
        assert kept["fp16_chunk"] == 0 and kept["nvls"]
    assert_same_training(tmp_path / "straight", tmp_path / "repeated")


def test_float16_chunks_are_an_option_of_the_run_and_giving_fp16_again_changes_none(run, tmp_path):
    chunked = {"fp16": True, "fp16_chunk": 7, "max_steps": 4}
    run("straight", **chunked)
    run("broken", bf16=False, stop_at_step=2, **chunked)
    assert "changed" not in run("broken", resume=True, **chunked).out
    assert not saved(tmp_path / "broken")["options"]["earlier_options"]
    assert_same_training(tmp_path / "straight", tmp_path / "broken")
    run("whole", **chunked | {"fp16_chunk": 0})
    assert summary(tmp_path / "whole")["fingerprint"] != summary(tmp_path / "straight")["fingerprint"]


def test_an_evaluation_multiplies_as_its_run_did():
    stored = dict.fromkeys(["options", "resolved"], vars(options(onednn=False)))
    kept = inherited(stored, Use.MODEL, {}, "a")
    assert kept["onednn"] is False and "threads" not in kept


@needs_onednn
def test_a_models_file_that_asks_for_tf32_changes_no_bit_on_a_cpu(run, tmp_path):
    source = (ROOT / "docs/examples/gpt.py").read_text()
    (tmp_path / "asks.py").write_text(f"{source}\nimport torch\ntorch.set_float32_matmul_precision('high')\n")
    run("plain", base=GPT, onednn=True, max_steps=2)
    run("asks", base=GPT, onednn=True, max_steps=2, model="asks.py:GPT")
    assert_same_training(tmp_path / "plain", tmp_path / "asks")


def test_a_resume_says_if_an_option_changes_the_precision(run):
    as_on_cuda = "from utils.run import device\ndevice.settings = lambda o, _: {'threads': 1, 'bf16': bool(o.bf16)}"
    run("a", stop_at_step=2, edit=as_on_cuda)
    assert "bf16 True → False" in run("a", resume=True, tf32=True, stop_at_step=3, edit=as_on_cuda).out

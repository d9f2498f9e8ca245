"""Which device a run takes, and what it assumes of it. The GPUs here are mocks."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from helpers import options

from utils.errors import Refusal
from utils.optim.muon import orthogonalise
from utils.run import device

# A Mac, where the run ends once it has chosen its device and said what it has to say.
ON_A_MAC = """
from utils.run import device
torch.cuda.is_available = lambda: False
torch.backends.mps.is_available = lambda: True

def configure(o, chosen):
    print("chose", chosen, flush=True)
    os._exit(0)

device.configure = configure
"""


def test_mps_is_by_request_and_with_a_warning(run):
    by_default, by_request = (run(str(name), device=name, edit=ON_A_MAC) for name in (None, "mps"))
    assert "chose cpu" in by_default.out and "MPS" not in by_default.out
    assert "chose mps" in by_request.out and "MPS is not deterministic" in by_request.out


def test_a_run_that_took_mps_by_default_stays_there_if_it_can(run):
    no_gpu = "torch.cuda.is_available = torch.backends.mps.is_available = lambda: False"
    says_mps = "before(train, 'train_step', lambda: g.state.about.environment.update(device='mps'))"
    run("a", device=None, stop_at_step=2, edit=f"{no_gpu}\n{says_mps}")

    resume = "--resume", "--logdir=a"
    assert "chose mps" in run.command(*resume, edit=ON_A_MAC).out
    assert "chose cpu" in run.command(*resume, "--device=cpu", edit=ON_A_MAC).out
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

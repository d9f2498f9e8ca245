import gc
import os

# Tests run side by side, where a thread that spins while it waits takes another test's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # before torch is imported

import pytest
import torch
from helpers import ROOT, Runner
from hypothesis import settings
from tiny_base import CHATS, make_base, write_jsonl

from utils.run import onednn

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

gc.set_threshold(100_000)  # with torch and transformers imported, each full collection is slow

# A tiny run spends a fifth of its time on its files, so they go to memory where that has room and may hold programs.
if os.access("/dev/shm", os.W_OK):
    memory = os.statvfs("/dev/shm")
    if memory.f_bavail * memory.f_frsize > 4e9 and not memory.f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")


def pytest_collection_modifyitems(items):
    for item in items:
        if mark := item.get_closest_marker("cuda"):
            gpus = mark.kwargs.get("gpus", 1)
            item.add_marker(pytest.mark.skipif(torch.cuda.device_count() < gpus, reason=f"needs {gpus} CUDA GPU(s)"))


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test touches the user's token cache, or any network interface but loopback."""
    home = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    os.environ.setdefault("HF_HOME", os.path.join(home, "huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.path.exists("/sys/class/net/lo") else "lo0"
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])


@pytest.fixture(autouse=True)
def torchs_own_matmul():
    """A run that an earlier test has set up in this process may have left oneDNN on."""
    onednn.use(False)


@pytest.fixture
def run(tmp_path):
    runner = Runner(tmp_path)
    yield runner
    runner.close()


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The options of a small fine-tuning run."""
    folder = tmp_path_factory.mktemp("job")
    return {
        "base_model": make_base(folder / "base"),
        "data": write_jsonl(folder / "chats.jsonl", CHATS),
        "dataset": "chat",
        "chat_template": "chatml",
        "sample_packing": True,
        "tgt_len": 96,
        "batch_size": 2,
        "val_set_size": 4,
        "adapter": "lora",
        "lora_r": 2,
        "lora_dropout": 0.1,
        "lr": 0.01,
        "warmup_steps": 2,
        "max_steps": 10,
        "max_new_tokens": 3,
        "device": "cpu",
        "threads": 1,
    }


@pytest.fixture
def said(caplog, monkeypatch):
    from utils.run.console import log

    monkeypatch.setattr(log, "propagate", True)
    caplog.set_level("INFO", "samebits")
    return caplog

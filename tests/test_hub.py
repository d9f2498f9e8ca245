"""What a run takes from the Hugging Face hub, and what it must not. The hub here is a mock."""

import importlib
from argparse import Namespace

import pytest
from helpers import assert_same_run, saved

from utils import hub

FIRST, SECOND = "1" * 40, "2" * 40


def test_transformers_fetches_no_kernels_even_if_it_was_imported_first(job, monkeypatch):
    import transformers

    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", lambda _, use, *rest: asked.append(use))
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    importlib.reload(importlib.import_module("utils"))  # as a script's `import train` runs it
    transformers.AutoModelForCausalLM.from_pretrained(job["base_model"])
    assert asked == [False]


# bitsandbytes is imported anew, from a stand-in that acts as the real one does on a CPU with AVX-512 BF16.
FRESH_BITSANDBYTES = """
import sys, kernels
kernels.get_kernel = lambda *_, **__: os._exit(3)
for name in [name for name in sys.modules if name.startswith("bitsandbytes")]:
    del sys.modules[name]
sys.path.insert(0, ".")

import peft
before(peft, "inject_adapter_in_model", lambda *_: (__import__("bitsandbytes"), __import__("kernels"), os._exit(7)))
"""
STAND_IN = """
try:
    from kernels import get_kernel
    get_kernel("kernels-community/quantization-bitsandbytes")
except Exception:
    pass
"""


def test_nor_does_bitsandbytes(run, job, tmp_path):
    pytest.importorskip("kernels")
    (tmp_path / "bitsandbytes").mkdir()
    (tmp_path / "bitsandbytes/__init__.py").write_text(STAND_IN)
    (tmp_path / "bitsandbytes/functional.py").touch()
    run("a", base=job, edit=FRESH_BITSANDBYTES, code=7)


@pytest.mark.parametrize(("file", "n_requests"), [("model.safetensors", 1), ("pytorch_model.bin", 2)])
def test_a_base_comes_from_one_commit_and_is_pickled_only_if_it_must_be(monkeypatch, tmp_path, file, n_requests):
    import huggingface_hub

    folder = tmp_path / FIRST
    folder.mkdir()
    asked = []

    def snapshot_download(name, revision, allow_patterns, ignore_patterns):
        asked.append((name, revision))
        for path in (folder / "config.json", folder / file):
            if any(map(path.match, allow_patterns)):
                path.touch()
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert hub.download(Namespace(base_model="some/model", model_revision="v2")) == (folder, FIRST)
    assert asked == [("some/model", "v2"), ("some/model", FIRST)][:n_requests]


def hub_with(main):
    """`main` is the commit that someone/chats is at, or None if the hub cannot be reached."""
    return f"""
import huggingface_hub, sys, types
from tiny_base import CHATS
versions = {{"{FIRST}": CHATS, "{SECOND}": CHATS[1:]}}
main = {main!r}

def dataset_info(api, path, revision=None, **_):
    if main is None:
        raise ConnectionError
    return types.SimpleNamespace(sha=revision if revision in versions else main)

def load_dataset(path, split, revision=None):
    assert path == "someone/chats"
    commit = dataset_info(None, path, revision).sha if main else "{FIRST}"  # offline, whatever the cache has
    return versions[commit]

huggingface_hub.HfApi.dataset_info = dataset_info
sys.modules["datasets"] = types.SimpleNamespace(load_dataset=load_dataset)  # the real one takes seconds to import
"""


@pytest.fixture
def short(job):
    return job | {"max_steps": 3, "max_new_tokens": 0}


def test_a_run_holds_on_to_a_data_sets_commit(run, short, tmp_path):
    short |= {"data": None, "datasets": "[{path: someone/chats, revision: main}]"}
    run("straight", base=short, edit=hub_with(FIRST))
    run("broken", base=short, edit=hub_with(FIRST), stop_at_step=1)
    run.command("--resume", "--logdir=broken", "--stop_at_step=2", edit=hub_with(None))
    run.command("--resume", "--logdir=broken", edit=hub_with(SECOND))
    assert_same_run(tmp_path / "straight", tmp_path / "broken")
    assert "of 24 chats" in run.command("--eval", "--init_from=broken", edit=hub_with(SECOND)).out

    run("new", base=short, edit=hub_with(SECOND), init_from="broken", stop_at_step=0)
    assert saved(tmp_path / "new")["resolved"]["datasets"][0]["revision"] == SECOND


def test_a_run_without_a_commit_resumes_and_gains_one(run, short, tmp_path):
    """As one that began offline, or that the release stored."""
    out = run("a", base=short, data="someone/chats", edit=hub_with(None), stop_at_step=1).out
    assert "the hub gave no commit" in out
    assert saved(tmp_path / "a")["resolved"]["datasets"] == [{"path": "someone/chats"}]
    run.command("--resume", "--logdir=a", edit=hub_with(FIRST))
    assert saved(tmp_path / "a")["resolved"]["datasets"] == [{"path": "someone/chats", "revision": FIRST}]


def test_a_resume_asks_the_hub_for_no_tokenizer(run, job):
    download = "import huggingface_hub; huggingface_hub.hf_hub_download = lambda *_: "
    run("a", tokenizer="some/model", stop_at_step=1, edit=download + repr(f"{job['base_model']}/tokenizer.json"))
    run.command("--resume", "--logdir=a", edit=download + "1 / 0")

"""Running train.py in new processes, and comparing what they leave behind."""

import json
import multiprocessing
import os
import re
import socket
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the reference values and corpora are not in ../shared")
# A fork cannot use CUDA once its parent has started it, as is_available() does without this.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
needs_cuda = pytest.mark.cuda  # see conftest.py

# Dropout and memory are on, mem_len differs from tgt_len, and with bytes an epoch is 14 steps.
TINY = {
    "data": ROOT / "data",
    "device": "cpu",
    "threads": 1,
    "onednn": False,  # at this size it is slower. The tests of resuming and of the defaults turn it on.
    "n_layer": 2,
    "d_model": 16,
    "n_head": 2,
    "tgt_len": 16,
    "mem_len": 24,
    "dropout": 0.1,
    "dropatt": 0.1,
    "batch_size": 6,
    "warmup_steps": 4,
    "max_steps": 12,
    "max_new_tokens": 4,
    "eval_rows": 4,  # so short a text would have one, and the last evaluation would take a tenth of a run's time
    "check_model": False,  # a seventh of a run's time. Tests of a feature or an edit of the model turn it on.
}

# The flags with which the changelog restores the defaults from before format 3. LAMB has more of them.
OLD_DEFAULTS = {"clip": 0.25, "scheduler": "cosine", "shuffle": 0, "decay_all": True, "init_by_name": False}
OLD_LAMB = {"lr": 0.01, "adam_beta1": 0.9, "adam_beta2": 0.999, "lamb_floor": 0}
OLD_XL = OLD_DEFAULTS | {"init_std": 0.02}

# Without the flags that only Transformer-XL reads, and with the check before step 1.
ANY = TINY | dict.fromkeys(("n_layer", "d_model", "n_head", "mem_len", "dropout", "dropatt", "check_model"))
GPT = ANY | {
    "model": f"{ROOT}/docs/examples/gpt.py:GPT",
    "model_args": "{layers: 2, width: 16, heads: 2, dropout: 0.1}",
}
LSTM = ANY | {"model": f"{ROOT}/docs/examples/lstm.py:LSTM", "model_args": "{width: 16, dropout: 0.1}"}
LLAMA = ANY | {"model": "llama", "n_layer": 2, "d_model": 16, "n_head": 2, "dropatt": 0.1}

# Each run is a fork of a server that has only imported the code: a new process, without the seconds of importing.
# Forks share one hash seed, so Runner.interpreter is there too.
server = multiprocessing.get_context("forkserver")
server.set_forkserver_preload(["train", "torch._dynamo", "helpers", "warm"])


def skip_without_bfloat16(feature):
    if feature.get("bf16") and not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bfloat16")


def flags(**options):
    return [f"--{name}={value}" for name, value in options.items() if value is not None]


def options(**changes):
    """Resolved options, for testing the parts in this process. No device has settled --bf16, so it is off."""
    from utils.config.options import defaults
    from utils.config.resolve import resolve

    given = {name: value for name, value in changes.items() if value is not None}
    return resolve(Namespace(**defaults() | {"bf16": False} | given), workers=1)


def launch_options(*words):
    """The options of a launch with these flags, with what it inherits, in this process."""
    import train
    from utils import g

    vars(g).pop("state", None)
    g.args = train.parse_args(list(words))
    train.options_setup()
    return g.options


def child(argv, folder, output, environment, edit):
    import train

    os.chdir(folder)
    os.environ.update(environment)
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
    sys.stdout, sys.stderr = (open(descriptor, "w", encoding="utf-8", closefd=False) for descriptor in (1, 2))  # noqa: SIM115
    exec(PRELUDE + edit, {})
    sys.exit(train.main(argv))


# What a test's `edit` may use. It stands for a researcher's change to the code, or plants a fault.
PRELUDE = """
import os, random, signal, time, numpy, torch, train
from utils import g
from utils.run import evaluation, watch

def before(owner, name, action):
    original = getattr(owner, name)
    def wrapper(*args, **kwargs):
        action(*args)
        return original(*args, **kwargs)
    setattr(owner, name, wrapper)

def in_step(step, action):
    before(train, "train_step", lambda: g.state.step + 1 == step and action())

def after_step(step, action):  # once it is logged, and before the state is saved or compared
    before(watch, "note_loss", lambda *_: g.state.step == step and action())

def send(number):
    os.kill(os.getpid(), number)

def kill_once_saved():
    g.folder.saver.wait()
    send(9)

def scale_loss(factors):
    from utils.model.vocabulary import Vocabulary
    loss = Vocabulary.loss
    Vocabulary.loss = lambda *args: loss(*args) * factors.get(g.state.step + 1, 1)
"""


# This edit forgets the code that the fork has imported, and runs the copy in the working folder.
FROM_THE_COPY = """
import sys
for name in [name for name in sys.modules if name.partition(".")[0] in ("train", "globals", "utils")]:
    del sys.modules[name]
sys.path.insert(0, os.getcwd())
sys.dont_write_bytecode = True  # it would hide a second edit within one second
import train as edited
train.main, train = edited.main, edited
"""

# With this edit, each launch of --verify_resume is a fork, which saves the seconds of importing.
FORKED_LAUNCHES = """
import multiprocessing, subprocess, sys, types
from utils.commands import verify

def launch(flags):
    sys.stdout = open(os.devnull, "w")
    sys.exit(train.main(flags))

def fork(command, **_):
    child = multiprocessing.get_context("fork").Process(target=launch, args=[command[len(verify.script()) :]])
    child.start()
    child.join()
    return subprocess.Popen(["sh", "-c", f"exit {child.exitcode}"])

verify.subprocess = types.SimpleNamespace(**vars(subprocess) | {"Popen": fork})
"""


def killed_in(step):
    """Arguments of a run that dies in this step, with all its earlier checkpoints.

    Those are written in the background, so the kill waits for them. test_faults.py kills during a save.
    """
    return {"code": -9, "edit": f"in_step({step}, kill_once_saved)"}


class Process:
    """After wait(), `stdout` and `err` are the two streams. `out` is the warnings, and then `stdout`.

    For --generate, `out` is the text alone.
    """

    def __init__(self, argv, folder, output, environment, edit):
        self.output, self.generates = output, any(word.startswith("--generate") for word in argv)
        self.process = server.Process(target=child, args=(argv, folder, output, environment, edit))
        self.process.start()

    def wait(self, code=0):
        self.process.join(240)
        self.stdout, self.err = (self.output.with_suffix(suffix).read_text() for suffix in (".out", ".err"))
        warnings = [] if self.generates else re.findall(r"^warning: .*\n(?:  .*\n)*", self.err, re.MULTILINE)
        self.out = "".join(warnings) + self.stdout
        assert code is None or self.process.exitcode == code, f"exit {self.process.exitcode}\n{self.out}\n{self.err}"
        if code == 2:
            assert "Traceback" not in self.err
        return self


class Runner:
    """run("a", optim="adam") trains the tiny model in the folder a. An option set to None is left out."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def start(self, argv, edit="", environment=None):
        output = self.folder / f".process{len(self.processes)}.out"
        self.processes.append(Process(argv, self.folder, output, {**os.environ, **(environment or {})}, edit))
        return self.processes[-1]

    def command(self, *argv, code=0, edit=""):
        return self.start([str(word) for word in argv], edit).wait(code)

    def __call__(self, logdir, code=0, edit="", workers=1, base=TINY, **changes):
        argv = flags(logdir=logdir, **{**base, **changes})
        if workers == 1:
            return self.start(argv, edit).wait(code)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(workers)}
        ranks = [self.start(argv, edit, shared | {"RANK": str(i), "LOCAL_RANK": str(i)}) for i in range(workers)]
        return [rank.wait(code) for rank in ranks][0]

    def interpreter(self, logdir, hash_seed, base=TINY, **changes):
        argv = [sys.executable, ROOT / "train.py", *flags(logdir=logdir, **base | changes)]
        subprocess.run(argv, cwd=self.folder, env=os.environ | {"PYTHONHASHSEED": str(hash_seed)}, check=True)

    def resumes_exactly(self, stops, **changes):
        """Train straight through in `straight`, and in `broken` with a new process after each stop."""
        self("straight", **changes)
        for stop in (*stops, None):
            self("broken", resume=True, stop_at_step=stop, **changes)
            assert stop is None or summary(self.folder / "broken")["step"] == stop
        assert_same_run(self.folder / "straight", self.folder / "broken")

    def close(self):
        for started in self.processes:
            started.process.kill()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def records(logdir, split=None):
    lines = [json.loads(line) for line in (logdir / "metrics.jsonl").read_text().splitlines()]
    return [record for record in lines if record.get("split") == split]


def summary(logdir):
    return json.loads((logdir / "summary.json").read_text())


def saved_steps(logdir):
    return sorted(int(folder.name.split("-")[1]) for folder in logdir.glob("checkpoint-*"))


def saved(logdir, step=None):
    step = saved_steps(logdir)[-1] if step is None else step
    return torch.load(logdir / f"checkpoint-{step}" / "state.pt", weights_only=True)


def assert_equal(a, b, where="state"):
    """== all the way down."""
    if isinstance(a, torch.Tensor):
        assert a.dtype == b.dtype and torch.equal(a, b), where
    elif isinstance(a, dict):
        assert a.keys() == b.keys(), where
        for key in a:
            assert_equal(a[key], b[key], f"{where}.{key}")
    elif isinstance(a, list | tuple):
        for i, (x, y) in enumerate(zip(a, b, strict=True)):
            assert_equal(x, y, f"{where}.{i}")
    else:
        assert a == b or a != a and b != b, where


def assert_same_training(a, b, *more_keys):
    assert records(a) and records(a) == records(b)
    ours, theirs = saved(a), saved(b)
    for key in ("step", "tokens", "cursor", "model", "optimizer", "mems", "loss_scale", "guard", "extra", *more_keys):
        assert_equal(ours[key], theirs[key], key)
    assert_equal(ours["random"][0], theirs["random"][0])
    # Which checkpoint is the last healthy one depends on where each run has saved.
    assert_equal(*(state["health"] | {"checkpoint": None} for state in (ours, theirs)), "health")
    assert summary(a)["fingerprint"] == summary(b)["fingerprint"]


def assert_same_run(a, b):
    """The same training, and the same evaluations too."""
    assert_same_training(a, b, "plateau")
    assert (a / "metrics.jsonl").read_text() == (b / "metrics.jsonl").read_text()


def board(logdir, tag):
    """What TensorBoard's own loader finds, with none of its purging: [(step, value)]."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder,) = (logdir / "runs").iterdir()
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}, purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]

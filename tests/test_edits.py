"""Every edit takes effect, or says that it does not."""

import importlib
import re
import shutil
import sys
from collections import Counter, OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
from helpers import (
    FROM_THE_COPY,
    GPT,
    ROOT,
    TINY,
    assert_same_run,
    assert_same_training,
    board,
    flags,
    options,
    records,
    saved,
    summary,
)
from safetensors.torch import load_file

from utils.config import budget
from utils.model.edits import is_edited
from utils.run import checkpoint, kept
from utils.text.code_key import code_key


@pytest.fixture
def edited(run, tmp_path):
    """A copy of the source, to edit and to train with."""
    shutil.copytree(ROOT / "utils", tmp_path / "utils")
    for name in ("train.py", "globals.py"):
        shutil.copy(ROOT / name, tmp_path)

    class Copy:
        def replace(self, name, old, new):
            source = (tmp_path / name).read_text()
            assert source.count(old) == 1
            (tmp_path / name).write_text(source.replace(old, new))

        def train(self, logdir, **changes):
            done = run(logdir, edit=FROM_THE_COPY, **{"check_model": None, "cache_dir": "cache"} | changes)
            return done.out + done.err

    return Copy()


def test_an_edit_of_plain_loss_is_used_and_a_comment_is_no_edit(edited, tmp_path):
    assert not is_edited("plain_loss"), "plain_loss has changed: if chunked_loss still equals it, update its digest"
    name, line = "utils/model/loss.py", "return F.cross_entropy(F.linear"
    edited.replace(name, line, f"# mine\n    {line}")
    assert "plain_loss" not in edited.train("comment", stop_at_step=1)
    edited.replace(name, line, line.replace("return", "return 0.5 *"))
    assert "plain_loss is edited" in edited.train("halved", stop_at_step=1)
    assert records(tmp_path / "halved")[0]["loss"] == pytest.approx(records(tmp_path / "comment")[0]["loss"] / 2)


LATE_EDIT = """
from utils.model import loss
plain = loss.plain_loss
loss.plain_loss = lambda *inputs: plain(*inputs) * (1 + (g.state.step > 0))
"""


def test_a_replaced_loss_is_used_or_refused(run, job, tmp_path):
    of_logits = LATE_EDIT.replace("plain_loss", "logits_loss")
    for name, (base, edit) in {"xl": (TINY, LATE_EDIT), "tuned": (job, LATE_EDIT), "gpt": (GPT, of_logits)}.items():
        run(name, base=base, edit=edit, stop_at_step=2)
        first, second = records(tmp_path / name)
        assert second["loss"] > 1.5 * first["loss"]
    assert "plain_loss is edited, to no effect" in run("a", base=GPT, edit=LATE_EDIT, code=2).err
    assert "logits_loss is edited, to no effect" in run("a", edit=of_logits, code=2).err


def test_an_edit_of_a_reader_a_tokenizer_or_their_helper_is_not_hidden_by_the_cache(edited, tmp_path):
    def begins():
        return edited.train(None, prepare=True).partition("the training text begins:\n")[2]

    original = begins()
    (tmp_path / "cleaning.py").write_text("def clean(text):\n    return text.upper()\n")
    edited.replace("utils/text/staging.py", "import re\n", "import re\nfrom cleaning import clean\n")
    edited.replace("utils/text/staging.py", "read_text(path, o.encoding)", "map(clean, read_text(path, o.encoding))")
    assert begins() == original.upper() != original
    edited.replace("cleaning.py", "upper", "lower")
    assert begins() == original.lower()
    edited.replace("utils/text/tokenizers.py", "frombuffer(text.encode(", 'frombuffer(text.replace("e", "3").encode(')
    assert begins() == original.lower().replace("e", "3")

    edited.replace("utils/text/batches.py", "IGNORE = -100", "IGNORE = -100  # an edit that changes no token")
    assert "tokenized into" not in edited.train(None, prepare=True)


def test_an_edit_of_code_that_is_imported_on_demand_is_not_hidden_by_the_cache(edited, job):
    def resumed(logdir, name, old, new, **changes):
        edited.train(logdir, stop_at_step=1, **changes)
        edited.replace(name, old, new)
        return edited.train(logdir, resume=True, code=2, **changes)

    assert "read differently" in resumed(
        "a", "utils/text/words.py", "(text.encode(e", "(text[1:].encode(e", tokenizer="word"
    )
    assert "read differently" in resumed(
        "b", "utils/finetune/targets.py", "trained[0] = False", "trained[1:] = True", base=job
    )


HOOKS = """
from collections import Counter
calls, make = Counter(), train.make_state

def watch(module, inputs, output):
    calls[module] += torch.is_grad_enabled()
    if isinstance(module, torch.nn.Linear) and not module.training:
        expected = torch.nn.functional.linear(inputs[0], module.weight, module.bias)
        torch.testing.assert_close(output, expected, atol=0.01, rtol=0.01)

def hooked(*args):
    state = make(*args)
    called = torch.nn.Linear, torch.nn.LayerNorm, type(state.model)
    for module in state.model.modules():
        if isinstance(module, called):
            calls[module] = 0
            module.register_forward_hook(watch)
    return state

train.make_state = hooked
in_step(1, calls.clear)  # of the passes that count FLOPs
in_step(4, lambda: print("fewest calls", min(calls.values())))
"""


@pytest.mark.parametrize("changes", [{"config": "sprint"}, {"bf16": True, "pre_lnorm": True}], ids=str)
def test_hooks_fire_on_every_layer_and_change_no_bit(run, tmp_path, changes):
    run("a", max_steps=4, **changes)
    assert "fewest calls 3" in run("b", edit=HOOKS, max_steps=4, **changes).out
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize("name", ["attention.qkv", "ff.down"])
def test_what_a_hook_returns_is_used_and_so_is_a_replaced_layer(name):
    from test_model import make

    tokens = torch.randint(30, (2, 5))
    hooked, replaced, halved = (make({"dropout": 0.2}) for _ in range(3))
    for model in (hooked, replaced):
        model.load_state_dict(halved.state_dict())
    hooked.layers[0].get_submodule(name).register_forward_hook(lambda module, inputs, output: output / 2)
    old = replaced.layers[0].get_submodule(name)
    new = torch.nn.Linear(old.in_features, old.out_features, bias=old.bias is not None)
    new.load_state_dict({key: value / 2 for key, value in old.state_dict().items()})
    replaced.layers[0].set_submodule(name, torch.nn.Sequential(new))
    for p in halved.layers[0].get_submodule(name).parameters():
        p.data /= 2

    def loss(model):
        torch.manual_seed(0)
        return model(tokens, tokens, model(tokens, tokens)[1])[0]

    torch.testing.assert_close([loss(hooked), loss(replaced)], [loss(halved)] * 2)


def test_a_hook_keeps_the_output_from_before_the_activation():
    from test_model import make

    model, seen = make({}), []
    model.layers[0].ff.up.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(*[torch.randint(30, (2, 5))] * 2)
    assert seen[0].min() < 0


def test_a_hook_fires_on_a_pretrained_models_output_layer(job):
    from test_finetune import build, total_loss

    model, chats, o = build(job)
    batch = chats.train_batch(o, 0)
    model.net.get_output_embeddings().register_forward_hook(lambda module, inputs, output: 0 * output)
    assert total_loss(model, [batch]).item() == pytest.approx(batch.n_targets * np.log(o.vocab_size))


def test_commands_get_the_model_and_the_data_that_train_py_makes(run, tmp_path):
    edit = """
make_state, make_data = train.make_state, train.make_data
def muted(*args):
    state = make_state(*args)
    state.model.layers[0].ff.register_forward_hook(lambda module, inputs, output: output + inputs[0].sin())
    return state
train.make_state = muted
train.make_data = lambda *args: print("my data") or make_data(*args)
"""
    run("a", edit=edit, max_steps=4)
    assert "my data" in run.command("--eval", "--init_from=a", "--logdir=b", edit=edit).out
    run.command("--eval", "--init_from=a", "--logdir=c")
    a, b, c = (summary(tmp_path / name)["valid_loss"] for name in "abc")
    assert a == pytest.approx(b, abs=1e-6) and a != pytest.approx(c, abs=1e-4)


def test_main_loop_goes_on_from_an_assigned_state_and_says_when_it_does_not(run, tmp_path):
    run("whole", bpe=True)
    run("first", bpe=True, stop_at_step=5, save_state_fn="state.pt")
    edit = f"""
import pytest
g.args = train.parse_args({flags(**TINY, bpe=True, logdir="second")})
train.logging_setup()
g.state = train.load_state("state.pt")
assert len(train.main_loop()) == 7
g.args.logdir = "third"
assert len(train.main_loop()) == 12
g.state = train.load_state("state.pt")
for stale in (train.train_step, lambda: train.main_loop(new=False)):
    with pytest.raises(ValueError, match="replaced after setup"):
        stale()
g.args.init_from = "whole"
train.setup()
assert g.state.step == 0
os._exit(0)
"""
    out = run("unused", edit=edit).out
    assert "resuming from g.state" in out and out.count("set up anew") == 2 and "g.state at step 12" in out
    assert records(tmp_path / "second") == records(tmp_path / "whole")[5:]
    assert checkpoint.fingerprint(saved(tmp_path / "second")) == summary(tmp_path / "whole")["fingerprint"]


Pair = namedtuple("Pair", "count mean")


@pytest.mark.parametrize(
    ("initial", "value"),
    [
        (Counter(), Counter("aab")),
        (Counter(), Counter()),
        ([], [Counter("a")]),
        (OrderedDict(), OrderedDict(b=1, a=2)),
        (defaultdict(list), defaultdict(list, a=[1])),
        (defaultdict(list), defaultdict(list)),
        ({"a": defaultdict(int)}, {"a": defaultdict(int, x=1), "b": 2}),
        (Pair(0, np.float32(0)), Pair(1, np.float32(0.1))),
        (torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.ones(1))),
    ],
    ids=str,
)
def test_kept_state_comes_back_as_what_it_was(tmp_path, initial, value):
    torch.save(checkpoint.snapshot(value), tmp_path / "file")
    stored = checkpoint.load(tmp_path / "file")
    assert repr(kept.restore(stored, like=initial)) == repr(value)
    assert checkpoint.digest(stored) == checkpoint.digest(value)


SEVERAL_EDITS = """
from collections import Counter, defaultdict
from utils.text.batches import Corpus

def count():
    g.state.keep("seen", Counter()).update(str(g.state.step))
    g.state.keep("by_step", defaultdict(list))[g.state.step % 7].append(1)
    g.state.model.r_w_bias.data += 0.01 * g.state.seen.most_common(1)[0][1]

def more_in_the_record(step=train.train_step):
    count()
    record = step()
    return record | {
        "loss": torch.tensor(record["loss"]), "norm": g.state.model.r_w_bias.norm(), "number": numpy.float32(0.5),
        "each": torch.tensor([1.0, torch.nan]), "nested": {"a": [torch.ones(1)]}, "device": g.device,
    }

def reversed_text(o, origin, make_data=train.make_data):
    data = make_data(o, origin)
    split = data.splits["train"]
    data.splits["train"] = split._replace(tokens=split.tokens[::-1].copy(), digest=split.digest[::-1])
    return data

whole = Corpus.train_batch
Corpus.train_batch = lambda data, o, number: whole(data, o, number).shortened(2 + number)
train.train_step, train.make_data = more_in_the_record, reversed_text
"""


def test_kept_state_altered_data_shortened_batches_and_a_richer_record_resume_exactly(run, tmp_path):
    budget = {"max_steps": None, "max_tokens": 1000, "warmup_steps": 0}  # of the tokens that are trained on
    run.resumes_exactly([5], edit=SEVERAL_EDITS, **budget)
    *_, before_last, last = records(tmp_path / "broken")
    assert before_last["tokens"] < 1000 <= last["tokens"] and last["lr"] < 0.004
    assert saved(tmp_path / "broken")["extra"]["seen"]["1"] == 9
    assert (last["number"], last["each"], last["nested"], last["device"]) == (0.5, [1, None], {"a": [1]}, "cpu")
    assert board(tmp_path / "broken", "train/norm")[-1] == (17, last["norm"])
    assert "the data has changed" in run("broken", resume=True, code=2, **budget).err

    show = "before(evaluation, 'evaluate', lambda *_: print('it is', g.state.keep('seen', Counter())['1']))"
    assert "it is 9" in run.command("--init_from=broken", "--eval", edit=SEVERAL_EDITS + show).out
    exported = run.command("--init_from=broken", "--export=b")
    assert re.search(r"state of its own \(.*seen.*\), which is no part", exported.out)


def test_max_tokens_of_whole_batches_counts_as_the_batches_do():
    o = options(batch_size=2, tgt_len=5, max_tokens=31)
    assert [budget.progress(o, n, n, 99, tokens=10 * n) for n in range(7)] == [(n, 4) for n in range(7)]


def test_ema_is_the_average_that_evaluation_sampling_and_exports_use(run, tmp_path):
    run("a", ema=0.75, max_steps=6, save_interval=1, keep=0, eval_interval=3, eval_rows=None, lr=0.1)
    last = "--init_from=a/checkpoint-6"
    run.command(last, "--export=out")
    shares = 0.75 ** torch.arange(5, -1, -1.0)
    models = [saved(tmp_path / "a", step)["model"] for step in range(1, 7)]
    for name, found in load_file(tmp_path / "out/model.safetensors").items():
        history = torch.stack([model[name] for model in models], dim=-1)
        torch.testing.assert_close(found, history @ shares / shares.sum())

    def loss(logdir, *words):
        run.command("--eval", f"--logdir={logdir}", *words)
        return pytest.approx(summary(tmp_path / logdir)["valid_loss"], abs=1e-6)

    averaged = summary(tmp_path / "a")["valid_loss"]
    assert averaged == loss("b", "--init_from=out", f"--data={TINY['data']}")
    assert averaged == loss("d", last) and averaged != loss("c", last, "--ema=none")
    texts = [run.command(source, "--generate=a", "--max_new_tokens=60").out for source in (last, "--init_from=out")]
    assert texts[0] == texts[1]


def test_ema_changes_no_step_and_can_be_turned_on_and_off_on_resume(run, tmp_path):
    run("plain", eval_interval=4)
    assert "trained with --ema=None" in run.command("--init_from=plain", "--eval", "--ema=0.9", code=2).err
    run("a", eval_interval=4, stop_at_step=3)
    run.command("--resume", "--logdir=a", "--ema=0.9", "--stop_at_step=6")
    assert saved(tmp_path / "a")["extra"]["ema.weights"]["total_weight"] == pytest.approx(1 - 0.9**3)
    run.command("--resume", "--logdir=a", "--ema=none")
    assert_same_training(tmp_path / "plain", tmp_path / "a")


def test_the_caches_key_follows_subpackages_and_reloads(tmp_path, monkeypatch):
    (tmp_path / "cleaning/inner").mkdir(parents=True)
    (tmp_path / "cleaning/__init__.py").write_text("from .inner import case")
    inner = tmp_path / "cleaning/inner/__init__.py"
    inner.write_text("case = str.upper")
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("cleaning.inner")
    first = code_key("cleaning")
    inner.write_text("case = str.casefold")
    assert code_key("cleaning") == first  # the old code is still the one that runs
    importlib.reload(module)
    assert code_key("cleaning") != first
    del sys.modules["cleaning"], sys.modules["cleaning.inner"]

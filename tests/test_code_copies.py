"""code/ and the hashes are of the source that ran, whatever the disk has by then."""

import importlib
import os
import runpy
import subprocess
import sys
import types

import pytest
from helpers import ANY, FROM_THE_COPY, ROOT, flags, saved
from test_edits import edited  # noqa: F401

from utils import imports, user_code
from utils.errors import Refusal
from utils.run import code

HELPER = """
import functools
SCALE = 1
OFFSET = abs(1)

class Shape:
    @staticmethod
    def width():
        return 1

def depth():
    return 1
"""


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """A file that can be imported as `mine`."""
    imports.forget_named_files(keep=lambda _: False)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text(HELPER)
    yield tmp_path / "mine.py"
    sys.modules.pop("mine", None)


def replace(path, old, new):
    """Within the same second, as far as a .pyc can tell."""
    was, text = path.stat(), path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))


def import_before_samebits(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            sys, "meta_path", [finder for finder in sys.meta_path if not isinstance(finder, imports._SourceFinder)]
        )
        return importlib.import_module("mine")


def recorded(path):
    return imports.sources({path})[path].decode()


@pytest.mark.parametrize("writes_pyc", [False, True])
def test_an_edit_is_recorded_once_it_is_reloaded(helper, monkeypatch, writes_pyc):
    monkeypatch.setattr(sys, "dont_write_bytecode", not writes_pyc)
    module = importlib.import_module("mine")
    replace(helper, "SCALE = 1", "SCALE = 2")
    assert recorded(helper) == HELPER
    assert importlib.reload(module).SCALE == 2 and recorded(helper) == helper.read_text()

    reloaded = helper.read_text()
    helper.write_text("(")
    with pytest.raises(SyntaxError):
        importlib.reload(module)
    helper.unlink()
    code.copy(helper.parent / "code", {"mine.py": code.named_files()["mine.py"]})
    assert (helper.parent / "code/mine.py").read_text() == reloaded


EDITS = {
    "a method": ("        return 1", "        return 2"),
    "a function": (":\n    return 1", ":\n    return 2"),
    "a syntax error": ("def depth", "def def"),
}


@pytest.mark.parametrize("writes_pyc", [False, True])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_source_that_is_lost_is_refused_until_a_reload(helper, monkeypatch, edit, writes_pyc):
    monkeypatch.setattr(sys, "dont_write_bytecode", not writes_pyc)
    module = import_before_samebits(monkeypatch)
    replace(helper, *edit)
    with pytest.raises(Refusal, match="mine.py is not the code .* importlib.reload"):
        code.note({})
    helper.write_text(HELPER + "# mended")
    importlib.reload(module)
    assert recorded(helper) == HELPER + "# mended"


@pytest.mark.parametrize("writes_pyc", [False, True])
def test_a_file_that_is_only_saved_again_or_a_patched_module_is_not_refused(helper, monkeypatch, writes_pyc):
    monkeypatch.setattr(sys, "dont_write_bytecode", not writes_pyc)
    module = import_before_samebits(monkeypatch)
    module.depth, module.Shape.width, module.OFFSET = lambda: 2, len, 5
    helper.write_text(HELPER)
    assert recorded(helper) == HELPER

    del vars(module)[imports.SOURCE]
    module.SCALE = 2
    assert recorded(helper) == HELPER


def test_a_function_that_a_notebook_has_patched_in_is_recorded(helper):
    module = importlib.import_module("mine")
    replace(helper, ":\n    return 1", ":\n\n    return 2")
    patched = {}
    exec("def depth(): return 2", patched)  # as %autoreload does
    module.depth.__code__ = patched["depth"].__code__
    assert recorded(helper) == helper.read_text()


def test_a_file_that_one_run_has_only_copied_may_be_edited_for_the_next(run, edited, tmp_path):  # noqa: F811
    edit = f"""
assert train.main({flags(**ANY | {"max_steps": 1, "check_model": False, "shuffle": 0})}) == 0
with open("utils/text/shuffle.py", "a") as file:
    file.write("import os; os._exit(7)")
"""
    run("a", shuffle=2, edit=FROM_THE_COPY + edit, code=7)


def test_a_script_that_a_notebook_runs_again_is_recorded_anew(helper):
    for text in (HELPER, HELPER.replace("1", "2")):
        helper.write_text(text + "seen = recorded(path)")
        names = runpy.run_path(str(helper), {"recorded": recorded, "path": helper}, run_name="mine")
        assert names["seen"] == helper.read_text()


def test_a_models_file_is_recorded_as_it_was_last_run(helper):
    def load(source):
        helper.write_bytes(source)
        return user_code._import(str(helper))

    assert load(b"SCALE = 1") is load(b"SCALE = 1")
    for source in (b"SCALE = 2", b"SCALE = 1"):
        load(source)
        assert recorded(helper) == source.decode()


@pytest.mark.parametrize("walk", [imports.user_modules, lambda: imports.forget_named_files(keep=bool)])
def test_another_thread_may_import_while_the_modules_are_gone_through(walk, monkeypatch):
    """torch.save() imports two in the saver's thread, while --earlier_options sets up the next stretch."""
    arrived = []

    def import_one(frame, event, _):  # at each call, where Python may switch threads
        if event == "c_call" and frame.f_code.co_filename == imports.__file__ and len(arrived) < 100:
            arrived.append(f"arrived_{len(arrived)}")
            monkeypatch.setitem(sys.modules, arrived[-1], types.ModuleType(arrived[-1]))

    expected = walk()
    sys.setprofile(import_one)
    try:
        found = walk()
    finally:
        sys.setprofile(None)
    assert found == expected and len(arrived) == 100


def test_a_script_that_is_edited_before_it_imports_samebits_is_refused(tmp_path):
    """In a real process, and without the seconds of importing torch."""
    script = f"""
import sys, time, types
time.sleep(0.03)
text = open(__file__).read()
open(__file__, "w").write(text.replace(*sys.argv[1:]))
sys.modules["utils"] = types.ModuleType("utils")
sys.modules["utils"].__path__ = [{str(ROOT / "utils")!r}]
from utils import imports
imports.keep_sources()
imports.sources(set(imports.user_modules().values()))
"""
    for new, is_refused in (("0.03", False), ("0.04", True)):
        (tmp_path / "script.py").write_text(script)
        done = subprocess.run([sys.executable, tmp_path / "script.py", "0.03", new], capture_output=True, text=True)
        assert (done.returncode, "script.py is not the code" in done.stderr) == (is_refused, is_refused)


# All that is imported is edited while the data loads, and a file that is imported later is edited after it is copied.
MEANWHILE = """
import pathlib
def replace(name, old, new):
    text = pathlib.Path(name).read_text()
    assert old in text
    pathlib.Path(name).write_text(text.replace(old, new))

def edit_all(*_):
    replace("train.py", "def main(", "def mine(")
    replace("utils/model/loss.py", "def plain_loss(", "\\n\\n\\ndef other_loss(")

def import_later():
    replace("utils/run/profiling.py", "import", "raise")
    import utils.run.profiling

before(train, "data_setup", edit_all)
before(train, "train_step", import_later)
"""


def test_our_own_files_are_copied_and_hashed_as_they_ran(run, edited, tmp_path):  # noqa: F811
    (tmp_path / "notes.py").write_text("# beside train.py, and never imported")
    assert "is edited" not in run("a", edit=FROM_THE_COPY + MEANWHILE, max_steps=1).out
    hashes = saved(tmp_path / "a")["environment"]["code"]
    assert "notes.py" not in hashes and not (tmp_path / "a/code/notes.py").exists()
    for name in ("train.py", "utils/model/loss.py", "utils/run/profiling.py"):
        original = (ROOT / name).read_bytes()
        assert (tmp_path / "a/code" / name).read_bytes() == original != (tmp_path / name).read_bytes()
        assert hashes[name] == code.short_hash(original)


def test_a_notebook_records_a_models_neighbour_when_it_is_reloaded(run, tmp_path):
    model = (ROOT / "docs/examples/lstm.py").read_text() + "\nimport neighbour\n"
    (tmp_path / "model.py").write_text(model)
    (tmp_path / "neighbour.py").write_text("x = 1")
    words = flags(**ANY | {"model": "model.py:LSTM", "model_args": "{width: 8}", "check_model": False}, logdir="a")
    edit = f"""
import importlib, pathlib
def go(step):
    assert train.main({words} + ["--resume", f"--stop_at_step={{step}}"]) == 0
go(1)
pathlib.Path("neighbour.py").write_text("x = 2")
go(2)
assert not os.path.exists("a/code-edits")
importlib.reload(importlib.import_module("neighbour"))
go(3)
os._exit(0)
"""
    run.command(edit=edit)
    assert (tmp_path / "a/code/neighbour.py").read_text() == "x = 1"
    assert [(path.name, path.read_text()) for path in tmp_path.glob("a/code-edits/3/*")] == [("neighbour.py", "x = 2")]

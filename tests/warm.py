"""Imported last by the server that the tests' runs are forked from, to do once what each run would do alike."""

import functools
import gc
import importlib
import sys

import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from utils import hub, imports
from utils.config import parse
from utils.model import edits
from utils.run import code, environment
from utils.text import code_key, corpus, resuming  # noqa: F401

if not torch.cuda.is_available():  # importing it starts CUDA
    hub.import_bitsandbytes("optim", "the tests")  # as a run does, so that it asks the hub for no kernel
for name in ("peft", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
get_checkpoint_conversion_mapping("llama")  # compiles a thousand regular expressions

# Each run looks for the user's files among all modules, and the server has thousands more than a real run.
ours = {name.partition(".")[0] for name in (*imports.user_modules(), "__main__", "__mp_main__")}
libraries = {name.partition(".")[0] for name in sys.modules} - ours
imports._OF_LIBRARIES = libraries.union(imports._OF_LIBRARIES)
imports._is_library.cache_clear()
code_key.code_key(corpus.__name__)
imports.promised.clear()

for module, name in ((parse, "make_parser"), (code, "own_files"), (environment, "_git")):
    setattr(module, name, functools.cache(getattr(module, name)))
parse.make_parser()
for name in edits._UNEDITED:
    edits.is_edited(name)
code.own_files()
environment.provenance()

gc.freeze()  # or a fork's collections would go through, and so copy, all the modules' objects
gc.set_threshold(100_000)  # a run is too short to need many

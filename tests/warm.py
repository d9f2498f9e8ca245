"""Imported last by the server that the tests' runs are forked from, to do once what each run would do alike."""

import functools
import gc

from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from utils.config import parse
from utils.imports import user_modules
from utils.run import code

get_checkpoint_conversion_mapping("llama")  # compiles a thousand regular expressions
user_modules()
for module, name in ((parse, "make_parser"), (code, "own_files")):
    setattr(module, name, functools.cache(getattr(module, name)))
    getattr(module, name)()
gc.freeze()  # or a fork's collections would go through, and so copy, all the modules' objects
gc.set_threshold(100_000)  # a run is too short to need many

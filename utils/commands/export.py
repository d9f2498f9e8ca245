"""--export and --merge_lora: write the model to a folder that appears whole, or not at all."""

import logging
import os
import shutil
from pathlib import Path

from safetensors import SafetensorError

from .. import g
from ..errors import Refusal
from ..files import settle
from ..run import exports, start
from ..text.sources import RUN_MARK
from .loading import load_model

log = logging.getLogger("samebits")


def export(makers: start.Makers = start.UNEDITED) -> None:
    o = g.options
    flag = "--export" if o.export else "--merge_lora"
    if o.export:
        target = Path(o.export)
    else:
        run = Path(o.logdir or o.init_from or o.load_state_fn or ".")
        target = (run.parent if run.is_file() else run) / "merged"
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise Refusal(f"{flag}: {target} is not empty. Name a new folder with --export.")

    load_model(flag, makers)
    scratch = target.absolute().with_name(f".{target.absolute().name}.{os.getpid()}.partial")
    try:
        scratch.mkdir(parents=True)
        (scratch / RUN_MARK).touch()
        exports.write(g.state, scratch)
        settle(scratch)
        scratch.replace(target)
    except (OSError, SafetensorError) as error:
        raise Refusal(f"{flag}: {target} cannot be written: {error}. Name another folder.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    log.info(f"exported to {target}")

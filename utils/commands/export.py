"""--export and --merge_lora: write the model to a folder that appears whole, or not at all."""

import logging
import shutil
from pathlib import Path

from safetensors import SafetensorError

from .. import g, hub, ownership
from ..config.checks import family
from ..errors import Refusal
from ..files import partial_name, settle
from ..ownership import RUN_MARK
from ..run import exports, start
from .loading import load_model

log = logging.getLogger("samebits")


def _beside(model: Path) -> Path:
    """Where --merge_lora writes. Never into a checkpoint, whose folder is the run's to rotate away."""
    folder = model.parent if model.is_file() else model
    part = ownership.part_of_run(folder)
    if part and part.name.startswith("checkpoint-"):
        return part.with_name(part.name.replace("checkpoint", "merged"))
    return folder / "merged"


def export(makers: start.Makers = start.UNEDITED) -> None:
    o = g.options
    flag = "--export" if o.export else "--merge_lora"
    target = Path(o.export) if o.export else _beside(Path(o.logdir or o.init_from or o.load_state_fn or "."))
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise Refusal(f"{flag}: {target} is not empty. Name a new folder with --export.")
    ownership.check_outside_runs(target, f"{flag}: {target}")
    ownership.check_writable(target, f"{flag}: {target}")
    if family(o) in ("pretrained", "transformers"):
        hub.check_name(target.absolute(), flag)

    load_model(flag, makers)
    scratch = target.absolute().with_name(partial_name(target.absolute()))
    try:
        ownership.remove_unfinished_exports(target.absolute())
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

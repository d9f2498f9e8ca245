"""--prepare: build the token cache, and show what the model would train on."""

import logging

from .. import g
from ..run import start

log = logging.getLogger("samebits")


def prepare(makers: start.Makers = start.UNEDITED) -> None:
    start.load_data(start.resolve_options(), again=True, make=makers.data)
    if g.options.batch_size != "auto":
        log.info(g.corpus.describe_epoch(g.options))
    log.info(f"the training text begins:\n{g.corpus.preview()}")

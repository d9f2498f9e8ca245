"""Loads the trained model for --eval, --generate and --export."""

import logging

from .. import g
from ..build import base_tokenizer
from ..config.resolve import fit_vocabulary
from ..errors import Refusal
from ..run import start
from ..run.origin import Origin
from ..text.tokenizers import Bytes, Ids, Tokenizer

log = logging.getLogger("samebits")


def load_model(flag: str, makers: start.Makers = start.UNEDITED) -> None:
    """Set g.state from --init_from alone: the data may be gone."""
    source = start.resolve_options()
    o = g.options
    if source is None:
        uses_base_model = o.base_model and flag == "--generate"
        if not uses_base_model:
            raise Refusal(f"{flag} needs a trained model. Add --init_from=RUN.")
        do_without_checkpoint()
    start.start_using(source, load_tokenizer(source), makers.state)


def load_tokenizer(source: Origin | None) -> Tokenizer:
    """Make the model's tokenizer without reading any data, and set g.options.vocab_size."""
    o = g.options
    tokenizer = start.saved_tokenizer(source)
    if tokenizer is None:
        tokenizer = Ids(str(o.vocab_size).encode()) if o.vocab_size else Bytes()
    if o.base_model:
        tokenizer = base_tokenizer(o, tokenizer)
    fit_vocabulary(o, tokenizer.size)
    return tokenizer


def do_without_checkpoint() -> None:
    """Warn that the model has not been trained here, or refuse if --resume expects a checkpoint."""
    o = g.options
    if o.resume:
        raise Refusal(f"{o.logdir} has no checkpoint to use. Check --logdir.")
    log.warning(f"no checkpoint, so this is {o.base_model or 'an untrained model'} as it is; --init_from names a run")

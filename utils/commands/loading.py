"""A trained model for the commands that use one."""

import logging

from .. import g
from ..config.resolve import fit_vocabulary
from ..errors import Refusal
from ..run import start
from ..run.origin import Origin
from ..text.corpus import base_tokenizer
from ..text.tokenizers import Bytes, Ids, Tokenizer

log = logging.getLogger("samebits")


def load_model(flag: str, makers: start.Makers = start.UNEDITED) -> None:
    """Set g.state from --init_from alone: the data may be gone."""
    source = start.resolve_options()
    o = g.options
    if source is None:
        if not (o.base_model and flag == "--generate"):
            raise Refusal(f"{flag} needs a trained model. Add --init_from=RUN.")
        do_without_checkpoint()
    start.start_using(source, tokenizer_for(source), makers.state)


def tokenizer_for(source: Origin | None) -> Tokenizer:
    """Without reading any data. It also sets the size of the vocabulary in g.options."""
    o = g.options
    tokenizer = start.saved_tokenizer(source)
    if tokenizer is None:
        tokenizer = Ids(str(o.vocab_size).encode()) if o.vocab_size else Bytes()
    if o.base_model:
        tokenizer = base_tokenizer(o, tokenizer)
    fit_vocabulary(o, tokenizer.size)
    return tokenizer


def do_without_checkpoint() -> None:
    o = g.options
    if o.resume:
        raise Refusal(f"{o.logdir} has no checkpoint to use. Check --logdir.")
    log.warning(f"no checkpoint, so this is {o.base_model or 'an untrained model'} as it is; --init_from names a run")

"""Loading a trained model for a command, and the two shortest commands: --generate and --prepare."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from types import ModuleType

from .. import g, run
from ..build import base_tokenizer
from ..config.resolve import fit_vocabulary
from ..errors import Refusal, log
from ..model import sampling
from ..run import console, environment, evaluation, start
from ..text.corpus import tokenizer_for
from ..text.tokenizers import Bytes, Ids, Tokenizer


def load_data(train: ModuleType) -> None:
    g.corpus = train.make_data(g.options, g.origin)
    run.fit_to_data(g.options, g.corpus)


def load_tokenizer() -> Tokenizer:
    """Make the model's tokenizer without reading any data, which may be gone, and set g.options.vocab_size."""
    o = g.options
    tokenizer = start.saved_tokenizer(g.origin)
    if tokenizer is None and o.tokenizer not in (None, "byte", "word", "bpe"):  # for a file of weights alone
        tokenizer = tokenizer_for([], o)
    elif tokenizer is None:
        tokenizer = Ids(str(o.vocab_size).encode()) if o.vocab_size else Bytes()
    if o.base_model:
        tokenizer = base_tokenizer(o, tokenizer)
    elif o.parse_special_tokens:
        tokenizer = tokenizer.parsing_special_tokens()
    fit_vocabulary(o, tokenizer.size)
    return tokenizer


def load_model(train: ModuleType, tokenizer: Tokenizer) -> None:
    """Set g.state, to be used and not trained."""
    run.set_up_device()
    about = run.About(g.options, g.device, g.workers, tokenizer, g.given)
    g.state = train.make_state(about, g.origin)
    about.environment = environment.describe(g.device, g.workers.size)
    g.state.model.eval()
    start.check_model(as_trained=False)
    kept = [name for name in g.origin.saved.get("extra", ()) if name.isidentifier()]  # and not --ema's "ema.weights"
    if kept:
        log.info(f"the run kept state of its own ({', '.join(kept)}), which is no part of the model or of an export")


def check_has_model(flag: str, may_be_base: bool = False) -> None:
    """With may_be_base, a --base_model as it is counts as a model."""
    o = g.options
    if g.origin.saved:
        return
    if o.resume:
        raise Refusal(f"{o.logdir} has no checkpoint to use. Check --logdir.")
    if not (may_be_base and o.base_model):
        raise Refusal(f"{flag} needs a trained model. Add --init_from=RUN.")
    log.info(f"using {o.base_model} as it is, without a checkpoint")


def generate(train: ModuleType) -> None:
    """The text goes to standard output, and all else to standard error: what a user's code prints too."""
    output = sys.stdout
    with redirect_stdout(sys.stderr):
        check_has_model("--generate", may_be_base=True)
        load_model(train, load_tokenizer())
        for text in _generated_text():
            console.show(text, end="", stream=output)
        console.show("", stream=output)


def _generated_text() -> Iterator[str]:
    o, tokenizer = g.options, g.state.about.tokenizer
    prompt = tokenizer.encode_prompt(o.generate)
    if unknown := sum(token == tokenizer.unknown for token in prompt):
        log.info(f"{unknown} of the prompt's tokens are outside the vocabulary, and are read as <unk>, as in training")

    is_chat = bool(tokenizer.stops)
    if not is_chat:  # an answer is shown without its question
        yield o.generate
    # With a chat template such as Llama 2's, the model writes a space before its answer. That is not shown.
    drops_space = is_chat and not tokenizer.decode(prompt)[-1:].isspace()
    length = 500 if o.max_new_tokens is None else o.max_new_tokens
    for text in sampling.stream(prompt, evaluation.continuation(prompt, length), tokenizer.decode):
        if drops_space and text:
            text = text.removeprefix(" ")
            drops_space = False
        yield text


def prepare(train: ModuleType) -> None:
    """Build the token cache, and show what the model would train on."""
    load_data(train)
    if g.options.batch_size != "auto":
        log.info(g.corpus.describe_epoch(g.options))
    log.info(f"the training text begins:\n{g.corpus.preview()}")

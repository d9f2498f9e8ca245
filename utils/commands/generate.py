"""--generate: continue a prompt. The text goes to standard output, and all else to standard error."""

import logging

from .. import g
from ..run import console, evaluation, start
from .loading import load_model

log = logging.getLogger("samebits")


def generate(makers: start.Makers = start.UNEDITED) -> None:
    load_model("--generate", makers)
    o, tokenizer = g.options, g.state.tokenizer
    prompt = tokenizer.encode_prompt(o.generate)
    if tokenizer.unknown is not None and (unknown := prompt.count(tokenizer.unknown)):
        log.warning(f"{unknown} of the prompt's tokens are outside the vocabulary, and are read as <unk>")
    if not tokenizer.stops:  # a chat's answer stands alone
        console.show(o.generate, end="")
    # A template such as Llama 2's leaves it to the model to write the space before its answer.
    space = " " if tokenizer.stops and not tokenizer.decode(prompt)[-1:].isspace() else ""
    for text in evaluation.continuation(prompt, 500 if o.max_new_tokens is None else o.max_new_tokens):
        console.show(text.removeprefix(space), end="")
        space = "" if text else space
    console.show("")

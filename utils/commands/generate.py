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
    if tokenizer.unknown in prompt:
        unknown = prompt.count(tokenizer.unknown)
        log.warning(f"{unknown} of the prompt's tokens are outside the vocabulary, and are read as <unk>")

    is_chat = bool(tokenizer.stops)
    if not is_chat:  # an answer is shown without its question
        console.show(o.generate, end="")
    # With a chat template such as Llama 2's, the model writes a space before its answer. That is not shown.
    drops_space = is_chat and not tokenizer.decode(prompt)[-1:].isspace()
    length = 500 if o.max_new_tokens is None else o.max_new_tokens
    for text in evaluation.continuation(prompt, length):
        if drops_space and text:
            text = text.removeprefix(" ")
            drops_space = False
        console.show(text, end="")
    console.show("")

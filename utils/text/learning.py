"""Learn a vocabulary from the training text. The same text always gives the same vocabulary."""

import io
import logging
from collections import Counter

import sentencepiece

from ..errors import Refusal
from . import words
from .parallel import map_chunks
from .staging import SEPARATOR, Span
from .tokenizers import Pieces, Words
from .words import EOS, UNK

log = logging.getLogger("samebits")

BPE_SIZE = 8192
BPE_RESERVED = 258  # <unk>, </s> and the 256 bytes
BPE_SAMPLE = 16 * 2**20  # bytes of a large corpus that BPE learns from, evenly spread
SENTENCE = 2048  # the trainer drops long sentences, so the text is cut into ones of this many bytes


def learn_words(text: Span, size: int | None) -> Words:
    """Most frequent first, as the adaptive softmax needs."""
    counts = words.add_up(map_chunks(words.count, text, "counting words"))
    counts.update({EOS: 0, UNK: 0})
    if size is not None:  # <unk> takes the place in the order that its share of the text earns
        for word in [word for word, _ in counts.most_common() if word not in (EOS, UNK)][size - 2 :]:
            counts[UNK] += counts.pop(word)
    return Words("\n".join(sorted(counts, key=counts.__getitem__, reverse=True)).encode())


def learn_bpe(text: Span, size: int | None) -> Pieces:
    """Lossless BPE: no normalisation, white space kept as it is, and bytes for characters that it lacks."""
    size = size or BPE_SIZE
    if size < BPE_RESERVED + 2:
        raise Refusal(
            f"--vocab_size={size} is too small for BPE, which holds all bytes. Give {BPE_RESERVED + 2} or more."
        )
    stride = max(SENTENCE, text.size * SENTENCE // BPE_SAMPLE)
    if stride == SENTENCE:
        spans = list(text.chunks(SENTENCE))
    else:
        spans = [Span(text.path, at, min(at + SENTENCE, text.stop)) for at in range(text.start, text.stop, stride)]
        log.info(f"learning BPE from {BPE_SAMPLE >> 20} MiB, spread evenly over the training text")
    sentences = [part.decode(errors="ignore") for span in spans for part in span.read().split(SEPARATOR)]

    # Each character that the trainer sees takes a place, so hide those there is no room for. It also
    # passes over sentences that hold its own marks, and fails if nothing is left: hence the "a".
    characters = Counter("".join(sentences))
    room = (size - BPE_RESERVED) * 3 // 4 - 1
    hidden = [c for c, _ in characters.most_common() if c not in " a"][max(0, room - 1) :]
    table = dict.fromkeys(map(ord, [*hidden, "▅", Pieces.MARK, "\0"]), " ")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a", *(sentence.translate(table) for sentence in sentences)]),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        bos_id=-1,
        eos_id=1,
        num_threads=1,  # the model file records it, and must not depend on the machine
        minloglevel=2,
    )
    tokenizer = Pieces(model.getvalue())
    if tokenizer.size < size:
        log.info(f"the text fills only {tokenizer.size} of the {size} BPE tokens, so the vocabulary shrinks to that")
    return tokenizer

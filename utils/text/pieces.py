"""SentencePiece: a given model, or BPE learnt from the training text. The same text gives the same vocabulary."""

import io
import re
from collections import Counter

import sentencepiece

from ..errors import Refusal, log
from .staging import SEPARATOR, Span
from .tokenizers import Tokenizer

BPE_SIZE = 8192
BPE_RESERVED = 258  # <unk>, </s> and the 256 bytes
BPE_SAMPLE = 16 * 2**20  # bytes of a large corpus that BPE learns from, evenly spread
SENTENCE = 2048  # the trainer drops long sentences, so the text is cut into ones of this many bytes


class Pieces(Tokenizer):
    """SentencePiece. The data is its .model file."""

    kind = "sentencepiece"
    MARK = "▁"  # how SentencePiece writes a space

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        model = self.model = sentencepiece.SentencePieceProcessor(model_proto=data)
        self.size, self.unknown = model.get_piece_size(), model.unk_id()
        self.separator = model.eos_id() if model.eos_id() >= 0 else model.encode("\n.")[0]
        self.mark = [model.piece_to_id(f"<0x{byte:02X}>") for byte in self.MARK.encode()]
        has_bytes = self.unknown not in self.mark
        adds_nothing = model.encode("a", out_type=str) in (["a"], ["<0x61>"])  # many models put a space in front
        self.literal = has_bytes and adds_nothing  # then, as for our own BPE, the text may be encoded in parts

    @property
    def end(self) -> int | None:
        return self.separator if self.model.eos_id() >= 0 else None

    def encode(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()
        if not self.literal:
            return self.model.encode(text)
        ids = []
        for i, part in enumerate(text.split(self.MARK)):
            if i > 0:
                ids += self.mark  # spelt in bytes, or it would come back as a space
            for words in re.findall(r".{1,2000}(?:.*?[^ ](?= )|.*)", part, re.DOTALL):  # short inputs encode faster
                ids += self.model.encode(words)
        return ids

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids)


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

    # The trainer gives a token to each character that it sees, and fails if they outnumber the vocabulary.
    # So the rarest become spaces here, and are later encoded as bytes. So do the characters that the trainer
    # uses as marks, since it skips a sentence that has one. The sentence "a" ensures that it has some input.
    characters = Counter("".join(sentences))
    ranked = [character for character, _ in characters.most_common() if character not in " a"]
    n_kept = max(0, (size - BPE_RESERVED) * 3 // 4 - 2)  # a quarter is left for merges, and 2 for " " and "a"
    table = dict.fromkeys(map(ord, [*ranked[n_kept:], "▅", Pieces.MARK, "\0"]), " ")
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

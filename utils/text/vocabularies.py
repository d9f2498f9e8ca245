"""Hugging Face's tokenizers, and the learning of a vocabulary from the training text. See also supplied.py."""

import json
import re
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import require
from ..files import atomic
from .cache import Text, cached, tokenized
from .code_key import code_key
from .pieces import Pieces, learn_bpe
from .staging import SEPARATOR, Span
from .survey import key_of
from .tokenizers import Tokenizer
from .words import Words, learn_words

BETWEEN, OPENING = "between_documents", "document_opening"  # names in the post-processor that marked() writes


class HubTokenizer(Tokenizer):
    """A Hugging Face tokenizer. The data is its tokenizer.json, whose post-processor says how documents are joined."""

    kind = "huggingface"
    GUESSED_ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"  # for --eos_token=guess

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        definition = repeatable(json.loads(data))
        model = self.model = require("tokenizers", "hf", "A tokenizer.json").Tokenizer.from_str(json.dumps(definition))
        model.encode_special_tokens = True  # "<|endoftext|>" in the user's text is text
        self.size = max(model.get_vocab().values()) + 1
        unknown = definition["model"].get("unk_token")
        self.unknown = model.token_to_id(unknown) if unknown else definition["model"].get("unk_id")
        marks = (definition.get("post_processor") or {}).get("special_tokens", {})
        self.is_marked = BETWEEN in marks
        if self.is_marked:
            self.separator, self.opening = marks[BETWEEN]["ids"][0], tuple(marks[OPENING]["ids"])
        else:
            ends = [*map(model.token_to_id, self.GUESSED_ENDS), *self.encode("\n"), 0]
            self.separator = next(i for i in ends if i is not None)

    @property
    def end(self) -> int | None:
        return self.separator if self.decode([self.separator]).strip() else None

    def added_around_a_text(self) -> tuple[list[int], list[int]]:
        """The tokens that the post-processor puts before a text, and after it."""
        encoding = self.model.encode("a")
        own = [at for at, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])

    def marked(self, separator: int) -> "HubTokenizer":
        """A copy with this token between documents. Its tokenizer.json says so, and so checkpoints and exports do."""
        opening, _ = self.added_around_a_text()
        marks = [
            {"id": name, "ids": ids, "tokens": list(map(self.model.id_to_token, ids))}
            for name, ids in ((OPENING, opening), (BETWEEN, [separator]))
        ]
        processors = require("tokenizers.processors", "hf", "A tokenizer.json")
        model = type(self.model).from_str(self.model.to_str())
        model.post_processor = processors.TemplateProcessing(
            single=[OPENING, "$A"], pair=[OPENING, "$A", BETWEEN, OPENING, "$B"], special_tokens=marks
        )
        return HubTokenizer(json.dumps(json.loads(model.to_str()), sort_keys=True).encode())

    def encode(self, text: str) -> list[int]:
        return self.model.encode(text.encode(errors="replace").decode(), add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self.model.decode(ids, skip_special_tokens=False)

    def count_special_names(self, chunks: Iterable[bytes]) -> int:
        tokens = self.model.get_added_tokens_decoder().values()
        names = [re.escape(token.content.encode()) for token in tokens if token.special and token.content.strip()]
        if not (names and self.model.encode_special_tokens):
            return 0
        pattern = re.compile(b"|".join(names))
        return sum(len(pattern.findall(chunk)) for chunk in chunks)

    def parsing_special_tokens(self) -> "HubTokenizer":
        """The copy's tokenizer.json says so, and so a checkpoint does."""
        definition = json.loads(self.data)
        definition["added_tokens"] = [token | {"special": False} for token in definition["added_tokens"]]
        return HubTokenizer(json.dumps(definition).encode())


def repeatable(definition: dict[str, Any]) -> dict[str, Any]:
    """A tokenizer.json that encodes all of a text, unpadded, and the same way each time."""
    return definition | {"truncation": None, "padding": None, "model": definition["model"] | {"dropout": None}}


def learnt(folder: Path, texts: list[Text], o: Namespace) -> Tokenizer:
    """One vocabulary for the training splits of all these texts, from the cache in `folder` or learnt now."""
    learn, kind = (learn_words, Words) if o.tokenizer == "word" else (learn_bpe, Pieces)
    entry = folder / f"tokenizer-{key_of(code_key(__name__), [text.key for text in texts], o.tokenizer, o.vocab_size)}"

    def write(path: Path) -> None:
        if len(texts) > 1:
            tokenizer = learn(_joined(texts, path.parent), o.vocab_size)
        else:  # tokenize it while it is staged
            spans = texts[0].stage(path.with_name("text"))
            tokenizer = learn(spans["train"], o.vocab_size)
            tokenized(folder, texts[0]._replace(stage=lambda _: spans), tokenizer)
        with atomic(path) as file:
            file.write(tokenizer.data)

    cached(entry, write)
    return kind(entry.read_bytes())


def _joined(texts: list[Text], work: Path) -> Span:
    with open(work / "all", "wb") as joined:
        for text in texts:
            if joined.tell() > 0:
                joined.write(SEPARATOR)
            train = text.stage(work / "text")["train"]
            joined.writelines(chunk.read() for chunk in train.chunks())
        return Span(work / "all", 0, joined.tell())

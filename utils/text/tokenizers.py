"""Text <-> token ids. A tokenizer is rebuilt from its kind and one string of bytes, which checkpoints carry.

Those with a vocabulary are in words.py, pieces.py and vocabularies.py.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import Refusal
from .staging import SEPARATOR

SPECIAL_NAMES_STAY_TEXT = "of special tokens stay text. To read them as those tokens, add --parse_special_tokens"


class Tokenizer:
    kind: str
    size: int
    separator = 0  # the token between documents
    unknown: int | None = None  # the token for what the vocabulary lacks
    stops: tuple[int, ...] = ()  # tokens that end a chat model's answer
    opening: tuple[int, ...] = ()  # tokens that begin each document, and each prompt

    def __init__(self, data: bytes = b"") -> None:
        self.data = data

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self.data,)

    def encode(self, text: str) -> Sequence[int] | np.ndarray:
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    @property
    def end(self) -> int | None:
        """The token that ends a document. None if the separator also stands inside documents, as a newline does."""
        return None

    @property
    def final_tokens(self) -> set[int]:
        """Those at which generation stops."""
        return {token for token in (*self.stops, self.end) if token is not None}

    def encode_prompt(self, text: str) -> list[int]:
        return [*self.opening, *map(int, self.encode(text))]

    def encode_staged(self, text: bytes, last: bool) -> tuple[np.ndarray, int]:
        """A chunk of the staged corpus, which may hold several documents and may be its split's last.

        Returns its ids, and how many of its bytes do not come back when they are decoded.
        """
        parts: list[Any] = []
        for document in text.split(SEPARATOR):
            parts += [[self.separator, *self.opening], self.encode(document.decode(errors="replace"))]
        decoded = SEPARATOR.join(self.decode(ids).encode() for ids in parts[1::2])
        before, after = (np.bincount(np.frombuffer(side, np.uint8), minlength=256) for side in (text, decoded))
        lost = int((before - after).clip(min=0).sum())
        return np.concatenate([np.asarray(part, np.int64) for part in parts[1:]]), lost

    def count_special_names(self, chunks: Iterable[bytes]) -> int:
        """How often the text holds a special token's name that encode() reads as plain text."""
        return 0

    def parsing_special_tokens(self) -> "Tokenizer":
        """For --parse_special_tokens: a copy that reads special tokens' names as those tokens."""
        return self

    def state_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "data": self.data.decode("latin-1")}

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.kind.encode() + self.data).hexdigest()


class Bytes(Tokenizer):
    kind, size, separator = "byte", 256, ord("\n")

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def encode_staged(self, text: bytes, last: bool) -> tuple[np.ndarray, int]:
        text = text.replace(SEPARATOR, b"\n")
        return np.asarray(self.encode(text.decode(errors="surrogateescape"))), 0  # so that an edit of encode() applies


class Ids(Tokenizer):
    """For a corpus that came as ids: its "text" is numbers. The data is the vocabulary's size."""

    kind = "ids"

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.size = int(data)

    def encode(self, text: str) -> list[int]:
        words = text.replace(",", " ").split()
        if not all(word.isdecimal() and int(word) < self.size for word in words):
            raise Refusal(f"this model knows token ids, not text. Give numbers below {self.size}, such as '1 2'.")
        return [int(word) for word in words]

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))

"""Text <-> token ids. A tokenizer is rebuilt from its kind and one string of bytes, which checkpoints carry."""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import sentencepiece

from ..errors import Refusal, require
from ..hub import first_line
from .staging import SEPARATOR
from .words import EOS, UNK, Index, split_staged

if TYPE_CHECKING:
    from ..finetune.template import Template

SPECIAL_NAMES_STAY_TEXT = "of special tokens stay text. To read them as those tokens, add --parse_special_tokens"


class Tokenizer:
    kind: str
    size: int
    separator = 0  # the token between documents
    unknown: int | None = None  # the token for what the vocabulary lacks
    stops: tuple[int, ...] = ()  # tokens that end a generated text
    opening: tuple[int, ...] = ()  # tokens that begin each document

    def __init__(self, data: bytes = b"") -> None:
        self.data = data

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return type(self), (self.data,)

    def encode(self, text: str) -> Sequence[int] | np.ndarray:
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def encode_prompt(self, text: str) -> list[int]:
        return [int(i) for i in self.encode(text)]

    def encode_staged(self, text: bytes, last: bool) -> np.ndarray:
        """A chunk of the staged corpus, which may hold several documents and may be its split's last."""
        parts: list[Any] = []
        for document in text.split(SEPARATOR):
            parts += [[self.separator, *self.opening], self.encode(document.decode(errors="replace"))]
        return np.concatenate([np.asarray(part, np.int64) for part in parts[1:]])

    def count_special_names(self, chunks: Iterable[bytes]) -> int:
        """How often the text holds a special token's name that encode() reads as plain text."""
        return 0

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

    def encode_staged(self, text: bytes, last: bool) -> np.ndarray:
        text = text.replace(SEPARATOR, b"\n")
        return np.asarray(self.encode(text.decode(errors="surrogateescape")))  # so that an edit of encode() applies


class Words(Tokenizer):
    """Words between white space. The data is the vocabulary, one word on each line."""

    kind = "word"

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.words = data.decode().split("\n")
        self.size = len(self.words)
        self.separator = self.words.index(EOS)
        self.unknown = self.words.index(UNK)

    @cached_property
    def index(self) -> Index:
        return Index(self.words)

    def encode(self, text: str) -> np.ndarray:
        return self.index.look_up(split_staged(text.encode(errors="replace"), last=False))

    def decode(self, ids: list[int]) -> str:
        text = "".join("\n" if i == self.separator else " " + self.words[i] for i in ids)
        return text.replace("\n ", "\n").lstrip(" ")

    def encode_staged(self, text: bytes, last: bool) -> np.ndarray:
        text = text.replace(SEPARATOR, b"\n")
        if last and not text.endswith(b"\n"):  # an unfinished last line ends in <eos> too
            text += b"\n"
        return np.asarray(self.encode(text.decode(errors="replace")))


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


class HubTokenizer(Tokenizer):
    """A Hugging Face tokenizer. The data is its tokenizer.json."""

    kind = "huggingface"
    ENDS = "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]"

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        model = self.model = require("tokenizers", "hf", "A tokenizer.json").Tokenizer.from_str(data.decode())
        model.no_truncation()
        model.no_padding()
        model.encode_special_tokens = True  # "<|endoftext|>" in the user's text is text
        self.size = max(model.get_vocab().values()) + 1
        ends = [model.token_to_id(token) for token in self.ENDS] + [*self.encode("\n"), 0]
        self.separator = next(i for i in ends if i is not None)
        self.unknown = model.token_to_id(getattr(model.model, "unk_token", None) or UNK)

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
        """A copy that reads special tokens' names as tokens. Its tokenizer.json says so, and so a checkpoint does."""
        definition = json.loads(self.data)
        definition["added_tokens"] = [token | {"special": False} for token in definition["added_tokens"]]
        return HubTokenizer(json.dumps(definition).encode())


class BaseTokenizer(HubTokenizer):
    """A pretrained model's own tokenizer. The data is the dict from finetune/template.py's describe(), as JSON."""

    kind = "pretrained"

    def __init__(self, data: bytes) -> None:
        self.about = json.loads(data)
        super().__init__(json.dumps(self.about["tokenizer"]).encode())
        self.data = data
        special = self.about["special"]
        ends = [self.model.token_to_id(special["eos_token"])] if "eos_token" in special else []
        self.separator = ends[0] if ends else self.separator
        self.stops = tuple(dict.fromkeys([*self.template.stops, *ends])) if self.about["chats"] else ()
        if self.about.get("opens_documents"):  # with the special tokens, such as BOS, that it puts before any text
            prompt = self.model.encode("a")
            self.opening = tuple(prompt.ids[: prompt.special_tokens_mask.index(0)])
        self.model.encode_special_tokens = not self.about.get("parse_special")

    @cached_property
    def template(self) -> "Template":
        from ..finetune.template import Template

        return Template(self.about)

    def encode_prompt(self, text: str) -> list[int]:
        if self.about["chats"]:
            return self.template.encode_prompt(text)
        return self.model.encode(text.encode(errors="replace").decode()).ids  # with the BOS that it may expect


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


KINDS = {kind.kind: kind for kind in (Bytes, Words, Pieces, HubTokenizer, BaseTokenizer, Ids)}


def from_state(state: dict[str, Any]) -> Tokenizer:
    return KINDS[state["kind"]](state["data"].encode("latin-1"))


def load_tokenizer(name: str) -> Tokenizer:
    """From a .model file, a tokenizer.json, a folder that holds one of them, or the Hugging Face hub."""
    path = Path(name)
    if path.is_dir():
        files = [path / "tokenizer.json", *sorted(path.glob("*.model"))]
        path = next((file for file in files if file.exists()), path)
    may_be_on_hub = path.suffix not in (".model", ".json") and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if may_be_on_hub and not path.exists():
        hub = require("huggingface_hub", "hf", f"--tokenizer={name} is not byte, word, bpe or a file. A hub name")
        try:
            path = Path(hub.hf_hub_download(name, "tokenizer.json"))
        except Exception as error:
            reason = first_line(error)
            raise Refusal(f"--tokenizer={name} is not byte, word, bpe or a file, and the hub says: {reason}") from None
    try:
        data = path.read_bytes()
        if path.suffix == ".json":
            return HubTokenizer(json.dumps(json.loads(data)).encode())
        if data:
            return Pieces(data)
        raise ValueError("it is empty")
    except Refusal:
        raise
    except Exception as error:  # the libraries raise no narrower type
        raise Refusal(f"--tokenizer={name} cannot be read ({error}). Give a .model file or a tokenizer.json.") from None

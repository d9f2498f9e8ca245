"""Tokenizers with a vocabulary: from a checkpoint, from a file or the hub, or learnt from the training text."""

import json
import re
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import Refusal, require
from ..files import write_text
from ..hub import first_line
from .cache import Text, cached, tokenized
from .code_key import code_key
from .pieces import Pieces, learn_bpe
from .staging import SEPARATOR, Span
from .survey import key_of
from .tokenizers import Tokenizer
from .words import UNK, Words, learn_words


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
        """The copy's tokenizer.json says so, and so a checkpoint does."""
        definition = json.loads(self.data)
        definition["added_tokens"] = [token | {"special": False} for token in definition["added_tokens"]]
        return HubTokenizer(json.dumps(definition).encode())


def from_state(state: dict[str, Any]) -> Tokenizer:
    kinds = {kind.kind: kind for kind in (Words, Pieces, HubTokenizer)}
    return kinds[state["kind"]](state["data"].encode("latin-1"))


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


def learnt(folder: Path, texts: list[Text], o: Namespace) -> Tokenizer:
    """One vocabulary for the training splits of all these texts, from the cache in `folder` or learnt now."""
    learn = {"word": learn_words, "bpe": learn_bpe}[o.tokenizer]
    key = key_of(code_key(__name__), [text.key for text in texts], o.tokenizer, o.vocab_size)
    entry = folder / f"tokenizer-{key}.json"

    def write(path: Path) -> None:
        is_mix = len(texts) > 1
        spans = _joined(texts, path.parent) if is_mix else texts[0].stage(path.with_name("text"))
        tokenizer = learn(spans["train"], o.vocab_size)
        write_text(path, json.dumps(tokenizer.state_dict()))
        if not is_mix:  # tokenize it while it is staged
            tokenized(folder, texts[0]._replace(stage=lambda _: spans), tokenizer)

    cached(entry, write)
    return from_state(json.loads(entry.read_bytes()))


def _joined(texts: list[Text], work: Path) -> dict[str, Span]:
    with open(work / "all", "wb") as joined:
        for text in texts:
            if joined.tell() > 0:
                joined.write(SEPARATOR)
            train = text.stage(work / "text")["train"]
            joined.writelines(chunk.read() for chunk in train.chunks())
        return {"train": Span(work / "all", 0, joined.tell())}

"""--tokenizer=FILE, FOLDER or hub name: find its files, and the token with which they end a document."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import Refusal, log, require
from ..hub import first_line
from .pieces import Pieces
from .tokenizers import Tokenizer
from .vocabularies import HubTokenizer

_SETTINGS = "tokenizer_config.json", "special_tokens_map.json", "config.json"  # they lie beside a tokenizer.json


def load_tokenizer(name: str, eos_token: str | None = None) -> Tokenizer:
    path = _find(name)
    try:
        data = path.read_bytes()
        if path.suffix == ".json":
            return _from_json(json.loads(data), path, eos_token)
        if eos_token not in (None, "guess"):
            raise Refusal(f"--eos_token: the SentencePiece model {path} names its own. Leave it out.")
        if data:
            return Pieces(data)
        raise ValueError("it is empty")
    except Refusal:
        raise
    except Exception as error:  # the libraries raise no narrower type
        raise Refusal(f"--tokenizer={name} cannot be read ({error}). Give a .model file or a tokenizer.json.") from None


def _find(name: str) -> Path:
    path = Path(name)
    if path.is_dir():
        files = [path / "tokenizer.json", *sorted(path.glob("*.model"))]
        return next((file for file in files if file.exists()), path)
    may_be_on_hub = path.suffix not in (".model", ".json") and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if path.exists() or not may_be_on_hub:
        return path
    hub = require("huggingface_hub", "hf", f"--tokenizer={name} is not byte, word, bpe or a file. A hub name")
    try:
        path = Path(hub.hf_hub_download(name, "tokenizer.json"))
        for file in _SETTINGS:
            with suppress(hub.errors.EntryNotFoundError):
                hub.hf_hub_download(name, file)
    except Exception as error:
        reason = first_line(error)
        raise Refusal(f"--tokenizer={name} is not byte, word, bpe or a file, and the hub says: {reason}") from None
    return path


def _from_json(definition: dict[str, Any], path: Path, eos_token: str | None) -> HubTokenizer:
    tokenizer = HubTokenizer(json.dumps(definition).encode())
    if definition["model"].get("dropout"):
        log.info(f"{path} has BPE dropout, which is off here: a text is tokenized once, and the same way in every run")
    if eos_token == "guess" or (tokenizer.is_marked and eos_token is None):
        return tokenizer
    eos_token = eos_token or _declared_end(tokenizer, path)
    # Of a newline's tokens, the first may be a space that the tokenizer puts before any text.
    ids = tokenizer.encode("\n")[-1:] if eos_token == "newline" else [tokenizer.model.token_to_id(eos_token)]
    if ids in ([], [None]):
        raise Refusal(f"{path} has no token {eos_token} to end a document with. Name one that it has with --eos_token.")
    log.info(f"documents are separated by {eos_token}")
    return tokenizer.marked(ids[0])


def _declared_end(tokenizer: HubTokenizer, path: Path) -> str:
    """The value of --eos_token that the tokenizer's files imply."""
    settings: dict[str, Any] = {}
    for file in map(path.with_name, _SETTINGS):
        if path.name == "tokenizer.json" and file.exists():
            settings = json.loads(file.read_bytes()) | settings
    if token := settings.get("eos_token"):
        return token["content"] if isinstance(token, dict) else token

    _, closing = tokenizer.added_around_a_text()
    of_model = settings.get("eos_token_id")  # GPT-2 has only this. It may be a list
    if ids := closing or ([of_model] if isinstance(of_model, int) else of_model):
        return tokenizer.model.id_to_token(ids[0])

    special = [token.content for token in tokenizer.model.get_added_tokens_decoder().values() if token.special]
    if special:
        raise Refusal(
            f"{path} does not say which of its special tokens ({', '.join(special[:8])}) ends a document. "
            "Name it with --eos_token, or give --eos_token=newline if none does."
        )
    return "newline"

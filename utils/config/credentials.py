"""A run records its options and its command line, and messages quote them. So they may hold no secret."""

import re
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from ..errors import Refusal

# pad_token, eos_token and the like are no secrets, and nor is a value as short as `false`.
_NAME = r"(token|[\w-]*((hf|hub|auth|access|api|wandb)[_-]?token|(api|access|wandb)[_-]?key|secret|password))"
_NAMED = rf"""(^|[{{,]\s*["']?){_NAME}["']?:\s*["']?[^\s,}}"']{{6}}"""
_IN_URL = r"://[^/\s]*@|://[^\s?]*\?\S*(token|key|sig|signature|secret|password|auth)="
_OF_THE_HUB = r"\bhf_[a-z0-9]{30}"
_SECRET = re.compile(f"{_NAMED}|{_IN_URL}|{_OF_THE_HUB}", re.IGNORECASE)
_PROSE = "generate", "chat_template_jinja"


def is_secret(name: str, value: Any) -> bool:
    return name not in _PROSE and bool(_SECRET.search(f"{name}: {value}"))


def in_flags(words: list[str]) -> list[tuple[str, str]]:
    """Each flag's name and value, whether = or a space joins them. Any other word is a value without a name."""
    pairs = []
    for before, word in pairwise(["", *words]):
        if word.startswith("--"):
            name, _, value = word.partition("=")
        else:
            name, value = before.partition("=")[0], word
        pairs.append((name.lstrip("-") if name.startswith("-") else "", value))
    return pairs


def refuse_secrets(options: Iterable[tuple[str, Any]]) -> None:
    for name, value in options:
        if is_secret(name, value):
            holder = "an option" if is_secret(name, "") or not name else f"--{name[:80]}"
            raise Refusal(
                f"{holder} holds a token or a password, and options are recorded with the run. Leave it out. "
                "The hub reads HF_TOKEN from the environment, and wandb reads WANDB_API_KEY."
            )

"""From the data options to a Corpus."""

import json
import logging
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..errors import Refusal
from ..interfaces import Data
from .batches import Corpus
from .cache import Split, cache_folder, tokenized
from .decoding import suffix
from .sources import RAW_DATASETS, Source, find_sources
from .staging import HELD_OUT, MAX_HELD_OUT, UNSEPARATED, Span, stage
from .survey import check_unchanged, key_of, open_ids, stamps, survey
from .tokenizers import BaseTokenizer, Bytes, Ids, Tokenizer, load_tokenizer

log = logging.getLogger("samebits")


def load_corpus(o: Namespace, tokenizer: Tokenizer | None = None, to_score: bool = False) -> Data:
    """`tokenizer` overrides the options' one. With to_score, a corpus without splits is all validation text."""
    try:
        if o.base_model:
            tokenizer = base_tokenizer(o, tokenizer)
            if o.datasets:
                from ..finetune.chats import load_chats

                return load_chats(o, tokenizer, to_score)
        return load_text(o, tokenizer, to_score)
    except OSError as error:
        raise Refusal(
            f"cannot prepare the data: {error}. Check permissions, or give a --cache_dir with room."
        ) from None


def base_tokenizer(o: Namespace, saved: Tokenizer | None) -> BaseTokenizer:
    from ..finetune import template

    about = template.describe(o, saved.about if isinstance(saved, BaseTokenizer) else None)
    return BaseTokenizer(json.dumps(about, sort_keys=True).encode())


def load_text(o: Namespace, tokenizer: Tokenizer | None, to_score: bool) -> Corpus:
    sources = find_sources(o.data, o.valid_data, o.dataset)
    cache = cache_folder(o.cache_dir)
    if is_ids(sources):
        sources = {split: [files[0]._replace(chosen=True)] for split, files in sources.items() if files}
    files = [source for split in sources.values() for source in split]
    before = stamps(files)
    facts = dict(zip(files, survey(files, o.encoding, cache), strict=True))
    if binary := sum(fact["binary"] for fact in facts.values()):
        log.info(f"skipped {binary} binary file(s)")
    sources = {split: [s for s in found if not facts[s]["binary"]] for split, found in sources.items()}
    hold_out = "valid" not in sources and (not to_score or o.dataset in RAW_DATASETS)

    if is_ids(sources):
        tokenizer, splits = load_ids(sources, facts, tokenizer, o, hold_out)
    elif tokenizer and tokenizer.kind == "ids":
        raise Refusal(f"this model was trained on token ids, and {o.data} is text. Give .npy files.")
    else:

        def stage_text(path: Path) -> dict[str, Span]:
            spans = stage(path, sources, o, hold_out)
            check_unchanged(files, before)
            if not spans["train"].size and not (to_score and any(span.size for span in spans.values())):
                raise Refusal(f"the corpus is empty: --data={o.data} has no training text. Check the path.")
            return spans

        content = {split: [(facts[s]["sha256"], format_of(s)) for s in found] for split, found in sources.items()}
        reading = o.encoding, o.text_field, o.dataset in UNSEPARATED, o.dataset in RAW_DATASETS, hold_out
        tokenizer, splits = tokenized(cache, key_of(content, reading), stage_text, tokenizer or given_tokenizer(o), o)

    if hold_out:
        cut_off = [name for name in ("valid", "test") if name in splits and name not in sources]
        held = " and ".join(f"{len(splits[name].tokens):,} ({name})" for name in cut_off)
        log.info(f"the data has no validation split, so its last tokens are held out: {held}")
    elif splits.keys() == {"train"}:
        splits = {"valid": splits["train"]}
    names = {f"{split}: {s.name}": facts[s]["sha256"] for split, found in sources.items() for s in found}
    return Corpus(tokenizer, splits, names)


def format_of(source: Source) -> tuple[str, bool]:
    """What, beside its content, decides how a file is read."""
    return suffix(source.path), source.path.name.startswith("wiki_")


def is_ids(sources: dict[str, list[Source]]) -> bool:
    found = [files for files in sources.values() if files]
    return bool(found) and all(len(files) == 1 and files[0].path.suffix.lower() == ".npy" for files in found)


def given_tokenizer(o: Namespace) -> Tokenizer | None:
    """The tokenizer that the options name, or None if it is to be learnt."""
    if o.tokenizer in ("word", "bpe"):
        return None
    tokenizer = Bytes() if o.tokenizer == "byte" else load_tokenizer(o.tokenizer)
    if o.vocab_size not in (None, tokenizer.size):
        raise Refusal(
            f"--vocab_size={o.vocab_size}, but the tokenizer ({o.tokenizer}) has {tokenizer.size} tokens. "
            "Leave it out, or add --bpe or --tokenizer=word."
        )
    return tokenizer


def load_ids(
    sources: dict[str, list[Source]],
    facts: dict[Source, Any],
    tokenizer: Tokenizer | None,
    o: Namespace,
    hold_out: bool,
) -> tuple[Tokenizer, dict[str, Split]]:
    if tokenizer is None and o.tokenizer not in ("byte", "word", "bpe"):
        tokenizer = given_tokenizer(o)  # so that samples are text
    if tokenizer is None and (o.vocab_size is None or o.tokenizer != "byte"):
        raise Refusal(f"{o.data} holds token ids. Give --vocab_size, or the --tokenizer file that made them.")
    tokenizer = tokenizer or Ids(str(o.vocab_size).encode())
    splits = {}
    for split, (source,) in sources.items():
        low, high = facts[source]["range"]
        if low < 0 or high >= tokenizer.size:
            raise Refusal(
                f"{source.path} holds the id {low if low < 0 else high}, outside the vocabulary of {tokenizer.size}. "
                "Ids run from 0 to --vocab_size minus 1."
            )
        splits[split] = Split(open_ids(source.path), facts[source]["sha256"])
    if hold_out and "train" in splits:
        ids, digest = splits["train"].tokens, splits["train"].digest
        at = len(ids) - min(int(len(ids) * HELD_OUT), MAX_HELD_OUT)
        splits["train"] = Split(ids[:at], key_of(digest, at))
        splits["valid"] = Split(ids[at:], key_of(at, digest))
    return tokenizer, splits

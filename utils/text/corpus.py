"""From the data options to a Corpus."""

import logging
from argparse import Namespace
from pathlib import Path

from ..errors import Refusal
from ..moved import kept_in_reader1
from .batches import Corpus
from .cache import Split, Stage, cache_folder, tokenized
from .decoding import suffix
from .held_out import only_held_out
from .selection import Selection, select
from .shards import load_shards
from .sources import RAW_DATASETS, Source
from .staging import HELD_OUT, MAX_HELD_OUT, UNSEPARATED, Span, stage
from .survey import check_unchanged, key_of
from .tokenizers import SPECIAL_NAMES_STAY_TEXT, Bytes, HubTokenizer, Ids, Tokenizer, load_tokenizer

log = logging.getLogger("samebits")

__getattr__ = kept_in_reader1("is_ids", "load_ids")


def load_text(o: Namespace, tokenizer: Tokenizer | None, to_score: bool) -> Corpus:
    if getattr(o, "reader_version", None) == 1:
        from . import reader1

        return reader1.load_text(o, tokenizer, to_score)
    return corpus_of(select(o), o, tokenizer, to_score)


def corpus_of(files: Selection, o: Namespace, tokenizer: Tokenizer | None, to_score: bool) -> Corpus:
    """The chosen files' tokens: token files where they lie, and text through the cache."""
    is_all_held_out = files.files and not files.sources["train"]
    if is_all_held_out and not (to_score or o.valid_data):
        raise only_held_out(o.data)
    if files.are_ids:
        tokenizer = tokenizer_of_ids(o, tokenizer)
        files, splits = load_shards(files, tokenizer.size, o)
        if holds_out(files, o, to_score):
            splits = hold_out_ids(splits)
        return assembled(files, o, tokenizer, splits, to_score)
    if tokenizer and tokenizer.kind == "ids":
        raise Refusal(f"this model knows only token ids, and {o.data} is text. Give token files.")
    key, stage_text = staging_of(files, o, to_score)
    tokenizer, splits = tokenized(cache_folder(o.cache_dir), key, stage_text, tokenizer or given_tokenizer(o), o)
    return assembled(files, o, tokenizer, splits, to_score)


def holds_out(files: Selection, o: Namespace, to_score: bool) -> bool:
    """Whether the end of the training data becomes the validation split."""
    return "valid" not in files.sources and (not to_score or o.dataset in RAW_DATASETS)


def assembled(files: Selection, o: Namespace, tokenizer: Tokenizer, splits: dict[str, Split], to_score: bool) -> Corpus:
    """The Corpus of these splits. It logs what was held out."""
    if holds_out(files, o, to_score):
        cut_off = [name for name in ("valid", "test") if name in splits and name not in files.sources]
        held = " and ".join(f"{len(splits[name].tokens):,} ({name})" for name in cut_off)
        log.info(f"{o.data or 'the data'} has no validation split, so its last tokens are held out: {held}")
    elif splits.keys() == {"train"}:  # only with to_score
        splits = {"valid": splits["train"]}
    if n := sum(split.special_names for split in splits.values()):
        log.warning(f"{o.data or 'the data'}: {n:,} name(s) {SPECIAL_NAMES_STAY_TEXT}")
    names = {f"{split}: {s.name}": files.hashes[s] for split, found in files.sources.items() for s in found}
    return Corpus(tokenizer, splits, names, made_from=(files, o))


def staging_of(files: Selection, o: Namespace, to_score: bool) -> tuple[str, Stage]:
    """The text's key in the cache, and the function that stages it if it is not there."""
    hold_out = holds_out(files, o, to_score)

    def stage_text(path: Path) -> dict[str, Span]:
        spans = stage(path, files.sources, o, hold_out)
        check_unchanged(files.files, [files.stamps[source] for source in files.files])
        has_text_to_score = to_score and any(span.size for span in spans.values())
        if not spans["train"].size and not has_text_to_score:
            outside = " outside of --valid_data" if o.valid_data else ""
            raise Refusal(f"the corpus is empty: {o.data} has no training text{outside}. Check the path.")
        return spans

    content = {split: [(files.hashes[s], format_of(s)) for s in found] for split, found in files.sources.items()}
    conventions = o.dataset in UNSEPARATED, o.dataset in RAW_DATASETS, o.dataset == "plain"
    is_first_reader = getattr(o, "reader_version", None) == 1
    return key_of(content, o.encoding, o.text_field, conventions, is_first_reader, hold_out), stage_text


def format_of(source: Source) -> tuple[str, bool]:
    """What, beside its content, decides how a file is read."""
    return suffix(source.path), source.path.name.startswith("wiki_")


def given_tokenizer(o: Namespace) -> Tokenizer | None:
    """The tokenizer that the options name, or None if it is to be learnt."""
    if o.tokenizer in ("word", "bpe"):
        return None
    tokenizer = Bytes() if o.tokenizer == "byte" else load_tokenizer(o.tokenizer)
    if o.vocab_size not in (None, tokenizer.size):
        raise Refusal(
            f"--vocab_size={o.vocab_size}, but the tokenizer ({o.tokenizer}) has {tokenizer.size} tokens. "
            "Leave it out (--vocab_size=none), or add --bpe or --tokenizer=word."
        )
    return _parsing_if_asked(tokenizer, o)


def _parsing_if_asked(tokenizer: Tokenizer, o: Namespace) -> Tokenizer:
    if getattr(o, "parse_special_tokens", False) and isinstance(tokenizer, HubTokenizer):
        return tokenizer.parsing_special_tokens()
    return tokenizer


def tokenizer_of_ids(o: Namespace, saved: Tokenizer | None) -> Tokenizer:
    """For token files: the checkpoint's tokenizer, else the one that is named, else one whose text is numbers."""
    if saved:
        return saved
    if o.tokenizer != "byte" and (named := given_tokenizer(o)):  # so that samples are text
        return named
    if o.vocab_size is None or o.tokenizer != "byte":
        raise Refusal(
            f"{o.data} holds token ids. Give the --tokenizer that made them, such as --tokenizer=gpt2, "
            "or only --vocab_size."
        )
    return Ids(str(o.vocab_size).encode())


def hold_out_ids(splits: dict[str, Split]) -> dict[str, Split]:
    """Make the end of the training ids the validation split, as staging.py does for text."""
    if "train" not in splits:
        return splits
    ids, digest = splits["train"].tokens, splits["train"].digest
    at = len(ids) - min(int(len(ids) * HELD_OUT), MAX_HELD_OUT)
    train = Split(ids[:at], key_of(digest, at))
    valid = Split(ids[at:], key_of(at, digest))  # in the other order, so that the two digests differ
    return splits | {"train": train, "valid": valid}

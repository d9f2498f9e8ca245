"""From the chosen files to a Corpus."""

from argparse import Namespace
from pathlib import Path

from ..config.code import is_code
from ..errors import Refusal, log
from .batches import Corpus
from .cache import Text, cache_folder, tokenized
from .code_key import code_key
from .decoding import suffix
from .held_out import only_held_out
from .selection import Selection, select
from .sources import RAW_DATASETS
from .staging import UNSEPARATED, Span, stage
from .survey import check_unchanged, key_of
from .tokenizers import SPECIAL_NAMES_STAY_TEXT, Bytes, Ids, Tokenizer


def files_to_read(o: Namespace, listed: dict[str, str] | None) -> Selection:
    """`listed` has the files that the resumed run has read: {} if they are not known, and None in a new run."""
    if not listed:
        return select(o, is_resume=listed is not None)
    from .resuming import listed_files

    return listed_files(o, listed)


def corpus_of(files: Selection, o: Namespace, tokenizer: Tokenizer | None, to_score: bool) -> Corpus:
    """Token files are read where they lie, and text through the cache."""
    data = o.data or "the data"
    if files.paths and not (files.sources.get("train") or to_score or o.valid_data):
        raise only_held_out(data)
    hold_out = _holds_out(files, o, to_score)
    if files.are_ids:
        from .shards import load_shards

        tokenizer = tokenizer or tokenizer_of_ids(o)
        files, splits = load_shards(files, tokenizer.size, o, hold_out)
    elif tokenizer and tokenizer.kind == "ids":
        raise Refusal(f"this model knows only token ids, and {data} is text. Give token files.")
    else:
        text = text_of_files(files, o, to_score)
        tokenizer = tokenizer or tokenizer_for([text], o)
        splits = tokenized(cache_folder(o.cache_dir), text, tokenizer)

    if hold_out:
        held = [f"{len(splits[name].tokens):,} ({name})" for name in splits if name not in files.sources]
        log.info(f"{data} has no validation split, so its last tokens are held out: {' and '.join(held)}")
    elif splits.keys() == {"train"}:  # only with to_score
        log.info(f"{data} has no validation split, so all of it is scored")
        splits = {"valid": splits["train"]}
    if n := sum(split.special_names for split in splits.values()):
        log.info(f"{data}: {n:,} name(s) {SPECIAL_NAMES_STAY_TEXT}")
    if n := sum(split.lost_bytes for split in splits.values()):
        log.info(f"the tokenizer is lossy: it drops or changes {n:,} bytes of {data}, which bits per byte leave out")
    names = {f"{split}: {s.name}": files.hashed[s.path].sha256 for split, found in files.sources.items() for s in found}
    return Corpus(tokenizer, splits, names, made_from=(files, o))


def _holds_out(files: Selection, o: Namespace, to_score: bool) -> bool:
    """Whether the end of the training data becomes the validation split."""
    return "valid" not in files.sources and (not to_score or o.dataset in RAW_DATASETS)


def text_of_files(files: Selection, o: Namespace, to_score: bool) -> Text:
    hold_out = _holds_out(files, o, to_score)

    def stage_text(path: Path) -> dict[str, Span]:
        spans = stage(path, files.sources, files.read, o, hold_out)
        for file in files.hashed.values():
            check_unchanged(file.path, file.stamp)
        has_text_to_score = to_score and any(span.size for span in spans.values())
        if not spans["train"].size and not has_text_to_score:
            outside = " outside of --valid_data" if o.valid_data else ""
            raise Refusal(f"the corpus is empty: {o.data} has no training text{outside}. Check the path.")
        return spans

    def content(path: Path) -> tuple[str, str, bool]:
        """The name too decides how a file is read."""
        return files.hashed[path].sha256, suffix(path), path.name.startswith("wiki_")

    splits = {split: [content(source.path) for source in found] for split, found in files.sources.items()}
    conventions = o.dataset in UNSEPARATED, o.dataset in RAW_DATASETS, o.dataset == "plain"
    key = key_of(splits, o.encoding, o.text_field, conventions, hold_out, code_key(__name__, files.read.__module__))
    return Text(key, stage_text, is_raw=o.dataset in RAW_DATASETS)


def tokenizer_for(texts: list[Text], o: Namespace) -> Tokenizer:
    """The one that the options name, or one that is learnt from these texts."""
    tokenizer: Tokenizer = Bytes()
    if o.tokenizer in ("word", "bpe"):
        from .vocabularies import learnt

        return learnt(cache_folder(o.cache_dir), texts, o)
    if o.tokenizer != "byte":
        from .supplied import load_tokenizer

        tokenizer = load_tokenizer(o.tokenizer, o.eos_token)
    if o.vocab_size not in (None, tokenizer.size):
        raise Refusal(
            f"--vocab_size={o.vocab_size}, but the tokenizer ({o.tokenizer}) has {tokenizer.size} tokens. "
            "Leave it out (--vocab_size=none), or add --bpe or --tokenizer=word."
        )
    return tokenizer.parsing_special_tokens() if o.parse_special_tokens else tokenizer


def tokenizer_of_ids(o: Namespace) -> Tokenizer:
    """The one that is named, so that samples are text, or else one whose text is numbers."""
    if o.tokenizer not in ("byte", "word", "bpe"):
        return tokenizer_for([], o)
    if o.vocab_size is None or not (o.tokenizer == "byte" or is_code(o.data)):  # a preset's --bpe has nothing to learn
        raise Refusal(f"{o.data} gives token ids. Give their --vocab_size, or else their --tokenizer, such as gpt2.")
    return Ids(str(o.vocab_size).encode())

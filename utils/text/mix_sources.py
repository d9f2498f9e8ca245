"""--mix: load each source as --data would, with one tokenizer for all. The weights play no part in the cache."""

from argparse import Namespace
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from ..config.weights import paths_by_name
from ..errors import Refusal, log
from .corpus import corpus_of, files_to_read, text_of_files, tokenizer_for
from .decoding import RECORDS, suffix
from .interface import Data
from .mix import Mix
from .readers import read_records
from .selection import with_hashes
from .sources import all_files
from .tokenizers import Tokenizer

_CHAT_FIELDS = "messages", "conversations", "instruction", "completion"


def load_mix(
    o: Namespace,
    tokenizer: Tokenizer | None,
    scored: Collection[str],
    listed: dict[str, str] | None,
    load_chats: Callable[[Namespace, bool], Data],
) -> Mix:
    """`scored` has the paths of the sources that are all validation data. `listed` is as for files_to_read()."""
    paths = paths_by_name(o.mix)
    lists = {name: listed and _files_of(name, listed) for name in paths}
    options = {name: _options_for(path, o, lists[name] or {}) for name, path in paths.items()}
    if o.text_field and not scored and not any(own.text_field for own in options.values()):
        raise Refusal(f"--text_field={o.text_field}: no source of --mix has that field. Check its spelling.")

    texts = {name: files_to_read(own, lists[name]) for name, own in options.items() if own.dataset != "chat"}
    _refuse_shared_files({name: texts[name].paths if name in texts else all_files(paths[name]) for name in paths})
    held_out = tuple(path for files in texts.values() for path in files.held_out)  # by any source
    texts = {name: with_hashes(files._replace(held_out=held_out), o) for name, files in texts.items()}

    of_ids = [name for name, files in texts.items() if files.are_ids]
    of_text = [name for name in texts if name not in of_ids]
    if of_text and not tokenizer:  # with ids alone, each source takes its tokenizer from the options
        ids_are_bytes = o.tokenizer == "byte" and o.vocab_size == 256
        if of_ids and o.tokenizer in ("byte", "word", "bpe") and not ids_are_bytes:
            raise Refusal(
                f"--mix: {paths[of_ids[0]]} holds token ids, and the text beside it needs the same tokenizer. "
                "Name the one that made them, such as --tokenizer=gpt2."
            )
        tokenizer = tokenizer_for([text_of_files(texts[n], options[n], paths[n] in scored) for n in of_text], o)
    sources: dict[str, Data] = {}
    for name, own in options.items():
        to_score = paths[name] in scored
        sources[name] = corpus_of(texts[name], own, tokenizer, to_score) if name in texts else load_chats(own, to_score)
    return Mix(sources, o.mix)


def _files_of(name: str, listed: dict[str, str]) -> dict[str, str]:
    return {key.removeprefix(f"{name}, "): sha256 for key, sha256 in listed.items() if key.startswith(f"{name}, ")}


def _options_for(path: str, o: Namespace, listed: dict[str, str]) -> Namespace:
    """The options of one source. --dataset=chat and --text_field apply only if its records have such a field."""
    files = all_files(path)
    if not files:
        raise Refusal(f"--mix: {path} does not exist, is empty, or matches nothing as a glob. Check the path.")
    names = {Path(key.partition(": ")[2]).name for key in listed}
    files = [file for file in files if file.name in names] or files  # on a resume, a new file has no say
    records = sorted((file for file in files if suffix(file) in RECORDS), key=lambda file: file.stat().st_size)

    def has(field: str) -> bool:
        for file in records[-3:]:  # more than one, since the very largest may be metadata
            with suppress(Refusal):  # loading the source will say what is wrong with it
                _, first = next(read_records(file, o.encoding, field), ("", None))
                if isinstance(first, dict) and field in first:
                    return True
        return False

    own = Namespace(**vars(o) | {"data": path, "mix": None, "datasets": None})
    if o.dataset == "chat" and any(map(has, _CHAT_FIELDS)):
        own.datasets = [{"path": path}]
    elif o.dataset == "chat":
        own.dataset = None
        log.info(f"{path} holds no chats, so it is read as text")
    if o.text_field and not has(o.text_field):
        own.text_field = None
        log.info(f"{path} has no field {o.text_field!r}, so it is read as without --text_field")
    return own


def _refuse_shared_files(files: dict[str, list[Path]]) -> None:
    owners: dict[Path, str] = {}
    for name, paths in files.items():
        for path in paths:
            owner = owners.setdefault(path.resolve(), name)
            if owner != name:
                raise Refusal(
                    f"--mix: {path} is a part of both {owner} and {name}, so one could train on what the other "
                    "holds out. Give each file to one source, with globs if need be."
                )

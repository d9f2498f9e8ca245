"""--mix: load each source as --data would, with one tokenizer for all. The weights play no part in the cache."""

from argparse import Namespace
from collections.abc import Callable, Collection
from pathlib import Path

from ..config.weights import paths_by_name
from ..errors import Refusal, log
from .corpus import corpus_of, files_to_read, text_of_files, tokenizer_for
from .decoding import RECORDS, suffix
from .interface import Data
from .mix import Mix
from .readers import read_records
from .selection import Selection, without_copies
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
    score_all = {name: path in scored for name, path in paths.items()}

    texts = {name: files_to_read(own, lists[name]) for name, own in options.items() if own.dataset != "chat"}
    _refuse_shared_files(options, texts)
    held_out = tuple(path for files in texts.values() for path in files.held_out)  # by any source
    for name, files in texts.items():
        texts[name] = files._replace(held_out=held_out)
        if not files.are_ids:  # copies among token files are left out later, once those have hashes
            texts[name] = without_copies(texts[name], o)

    if tokenizer is None:
        tokenizer = _common_tokenizer(o, [(texts[name], options[name], score_all[name]) for name in texts])
    sources: dict[str, Data] = {}
    for name, own in options.items():
        if name in texts:
            sources[name] = corpus_of(texts[name], own, tokenizer, score_all[name])
        else:
            sources[name] = load_chats(own, score_all[name])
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
    largest = records[-3:]  # more than one, since the very largest may be metadata

    def has(field: str) -> bool:
        return any(_first_record_has(file, field, o.encoding) for file in largest)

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


def _first_record_has(path: Path, field: str, encoding: str | None) -> bool:
    try:
        _, record = next(read_records(path, encoding, field), ("", None))
    except Refusal:  # loading the source will say what is wrong with it
        return False
    return isinstance(record, dict) and field in record


def _common_tokenizer(o: Namespace, texts: list[tuple[Selection, Namespace, bool]]) -> Tokenizer | None:
    """None if all sources are token ids: each of them then takes its tokenizer from the options."""
    paths_of_ids = [own.data for files, own, _ in texts if files.are_ids]
    if len(paths_of_ids) == len(texts):
        return None
    ids_are_bytes = o.tokenizer == "byte" and o.vocab_size == 256
    if paths_of_ids and o.tokenizer in ("byte", "word", "bpe") and not ids_are_bytes:
        raise Refusal(
            f"--mix: {paths_of_ids[0]} holds token ids, and the text beside it needs the same tokenizer. "
            "Name the one that made them, such as --tokenizer=gpt2."
        )
    of_text = [text_of_files(files, own, to_score) for files, own, to_score in texts if not files.are_ids]
    return tokenizer_for(of_text, o)


def _refuse_shared_files(options: dict[str, Namespace], texts: dict[str, Selection]) -> None:
    owners: dict[Path, str] = {}
    for name, own in options.items():
        files = [source.path for source in texts[name].files] if name in texts else all_files(own.data)
        for file in files:
            owner = owners.setdefault(file.resolve(), name)
            if owner != name:
                raise Refusal(
                    f"--mix: {file} is a part of both {owner} and {name}, so one could train on what the other "
                    "holds out. Give each file to one source, with globs if need be."
                )

"""Choose the files to read. Each one that is skipped is reported, and none that is held out is trained on."""

from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ..errors import Refusal, log
from . import selection_checks as checks
from .candidates import Candidates
from .decoding import unpacked
from .sources import Source, flattened, listed
from .staging import Reader, read_documents
from .survey import hashes_of


class Selection(NamedTuple):
    sources: dict[str, list[Source]]  # split -> the files to read
    hashes: dict[Source, str]  # empty for token files, which are hashed later, when their ids are checked
    stamps: dict[Source, tuple[int, ...]]  # from before the files were opened, to notice a write while they are read
    are_ids: bool = False
    held_out: tuple[Path, ...] = ()  # files of which no copy may be trained on
    read: Reader = read_documents

    @property
    def files(self) -> list[Source]:
        return flattened(self.sources)


def select(o: Namespace, held_elsewhere: Iterable[Path] = (), is_resume: bool = False) -> Selection:
    """The files of o.data and o.valid_data. `held_elsewhere` are more files whose copies must not be trained on."""
    data = Candidates(o, held_elsewhere)
    data.skip_metadata()
    data.hold_out_by_name()
    data.skip_unusable()
    content = data.keep_one_content()
    if any(path != unpacked(path) for path in (*data.held_out, *(source.path for source in data.files))):
        from . import compressed

        compressed.skip_copies(data)
    data.skipped.report()

    try:
        checks.refuse_if_most_is_skipped(data, content)
        checks.refuse_if_only_metadata_is_left(data)
        checks.refuse_if_a_split_is_lost(data)
    except Refusal as refusal:
        if not is_resume:
            raise
        log.warning(refusal)  # a resume compares the hashes of what is read, so skipped files need not stop it
    data.drop_empty_splits()
    checks.warn_of_splits(data)
    checks.warn_of_formats(data)
    if o.dataset != "lm1b":  # by convention, it uses only two of its 50 held-out files
        checks.check_numbering(data.files)

    held_out = tuple(data.held_out)
    if content == "ids":
        return Selection(data.splits, {}, data.stamps, are_ids=True, held_out=held_out)
    hashes = dict(zip(data.files, hashes_of(data.files, data.cache), strict=True))
    return without_copies(Selection(data.splits, hashes, data.stamps, held_out=held_out), data.cache)


def without_copies(files: Selection, cache: Path) -> Selection:
    """Leave out each training file that has the hash of a held-out file. `files.hashes` must be filled in."""
    known = {source.path: sha256 for source, sha256 in files.hashes.items()}
    unknown = [Source(path, path.name, chosen=False) for path in files.held_out if path not in known]
    held_hashes = {known[path] for path in files.held_out if path in known}
    held_hashes.update(hashes_of(unknown, cache))

    train = files.sources["train"]
    copies = [str(source.path) for source in train if files.hashes[source] in held_hashes]
    others = [source for source in train if files.hashes[source] not in held_hashes]
    if not copies:
        return files
    if not others:  # as in a test of overfitting
        names = listed(copies)
        log.warning(f"the training files ({names}) are held out too, so the loss on them shows only what was memorised")
        return files._replace(held_out=())
    log.info(f"skipped {len(copies):,} copies of held-out files: {listed(copies)}")
    return files._replace(sources=files.sources | {"train": others})

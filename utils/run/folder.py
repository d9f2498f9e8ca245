"""A run's folder: claiming it, making room in it for a launch, and the summary. ownership.py says what may go."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from .. import g, ownership
from ..errors import Failure, Refusal
from ..files import write_text
from ..imports import ROOT
from ..ownership import RUN_MARK, SCRATCH
from . import checkpoint, console, lock, origin, outputs, provenance
from .metrics import read_records, to_json
from .origin import Origin

OURS = "config.yaml", "code", "environment.json", "metrics.jsonl", "summary.json", "runs"  # of every run
LOCK = ".lock"
held: set[Path] = set()


def new_folder() -> Path:
    return ownership.new_folder(Path("out"), time.strftime("%Y%m%d-%H%M%S"))


def _has_begun(folder: Path) -> bool:
    """config.yaml alone is what a launch leaves that is killed while it sets up."""
    return any(path.name != "config.yaml" for path in ownership.reserved_in(folder))


def check_unused(folder: Path, resume: bool) -> None:
    ownership.check_may_hold_run(folder)
    mark = folder / RUN_MARK
    if not resume and _has_begun(folder):
        raise Refusal(f"{folder} already holds a run. Add --resume to go on with it, or give another --logdir.")
    if not checkpoint.in_folder(folder) and mark.exists() and mark.stat().st_size:
        raise Refusal(f"the checkpoints of {folder} are gone. Restore one, or start in another --logdir.")


def _check_is_meant(folder: Path) -> None:
    """Refuse where --resume would be the wrong remedy, or would go on with something else than the options name."""
    args = g.args
    is_evaluation = origin.read_summary(folder).get("status") == "evaluated" and not checkpoint.in_folder(folder)
    if origin.only_uses_model(args):
        if (_has_begun(folder) or (folder / "config.yaml").exists()) and not (is_evaluation and args.resume):
            raise Refusal(f"{folder} already holds a run, of another model than this. Give another --logdir.")
    elif is_evaluation:
        raise Refusal(f"{folder} holds an evaluation. Give another --logdir to train in.")
    elif args.load_state_fn and _is_mistaken_for_newest(Path(args.load_state_fn).expanduser(), folder):
        raise Refusal(
            f"going on from {args.load_state_fn} in {folder} would write over the run's later steps. "
            f"Give another --logdir, and --config={folder / 'config.yaml'} for the run's options."
        )
    elif (args.load_state_fn or args.init_from) and _has_begun(folder) and not args.resume:
        flag = "--load_state_fn" if args.load_state_fn else "--init_from"
        raise Refusal(f"{folder} already holds a run, and {flag} starts another. Give another --logdir.")


def _is_mistaken_for_newest(state_file: Path, folder: Path) -> bool:
    """Whether it is one of the folder's older checkpoints, which --resume would pass over."""
    older = list(checkpoint.in_folder(folder).values())[:-1]
    return ownership.part_of_run(state_file) in [path.resolve() for path in older]


@contextmanager
def claimed(must_be_unused: bool = False) -> Iterator[None]:
    """Set g.logdir, and lock it. The lock dies with its process. A run that is refused leaves nothing."""
    with ExitStack() as stack:
        g.logdir = Path(g.workers.on_main(lambda: str(stack.enter_context(_claim(must_be_unused)))))
        yield


@contextmanager
def _claim(must_be_unused: bool) -> Iterator[Path]:
    named = Path(g.args.logdir).expanduser() if g.args.logdir else g.logdir
    if named and named.resolve() in held:
        yield named
        return
    with _locked(named) as folder:
        ownership.check_may_hold_run(folder)
        outputs.check_hides_no_data(folder, g.args)
        trains = not origin.only_uses_model(g.args)
        if must_be_unused or (g.args.resume and trains):
            _check_is_meant(folder)
            check_unused(folder, g.args.resume)
        with ExitStack() as stack:
            if must_be_unused and trains and named and not _has_begun(folder):
                stack.enter_context(_intent_noted(folder))
            yield folder


@contextmanager
def _locked(folder: Path | None) -> Iterator[Path]:
    with ExitStack() as stack:
        try:
            needed = [folder / LOCK, folder, *folder.parents] if folder else [Path("out")]
            made = [path for path in needed if not path.exists()]
            if folder is None:
                folder = new_folder()
                made[:0] = folder / LOCK, folder
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.held(folder / LOCK))
        except lock.Busy:
            raise Refusal(f"another run is live in {folder}. Stop it first, or give another --logdir.") from None
        except OSError as error:
            raise Refusal(f"the run's folder cannot be made: {error}. Give another --logdir.") from None
        held.add(folder.resolve())
        stack.callback(held.discard, folder.resolve())
        try:
            yield folder
        finally:
            if not ownership.is_marked(folder):
                ownership.unmake(made)


@contextmanager
def _intent_noted(folder: Path) -> Iterator[None]:
    """So that --resume knows the run, however early it is killed. Options that turn out to be wrong are forgotten."""
    new = [path for path in (folder / "config.yaml", folder / RUN_MARK) if not path.exists()]
    try:
        try:
            (folder / RUN_MARK).touch()
            if new or not g.args.resume:
                provenance.write_intent(folder)
        except OSError as error:
            raise Refusal(f"{folder} cannot be written: {error.strerror}. Give another --logdir.") from None
        yield
    except Exception as error:
        if not (isinstance(error, Failure) or _has_begun(folder)):
            ownership.unmake(new)
        raise


def make_room(folder: Path, source: Origin | None) -> bool:
    """Returns whether g.state goes on with the folder's run. What is not of its past is set aside, and never removed.

    Only main_loop() in a script gets here with another run in the folder: the command line refuses that.
    """
    state, checkpoints = g.state, checkpoint.in_folder(folder)
    if g.options.resume and (origin.is_in(source, folder) or (source is None and state.step == 0)):
        for damaged in source.damaged if source else ():
            ownership.set_aside_damaged(damaged)
        return True

    losses = _logged_losses(folder) if source and source.continues else {}
    recent = state.health.recent
    is_logged = bool(recent) and [losses.get(state.step - i) for i in range(len(recent))] == recent[::-1]
    if source and (origin.is_in(source, folder) or is_logged):
        later = [path for step, path in checkpoints.items() if step > state.step]
        if state.step in checkpoints and not _holds(checkpoints[state.step], source):
            later.insert(0, checkpoints[state.step])
        if later or max(losses, default=0) > state.step:
            _set_aside(folder, move=later, copy=[folder / name for name in ownership.DESCRIPTIONS])
        return True

    if _has_begun(folder):
        stays = {*checkpoints.values(), folder / SCRATCH}
        others = [path for path in ownership.reserved_in(folder) if path not in stays]
        others = [path for path in others if path.resolve() != ROOT]  # the code that is running
        _set_aside(folder, move=[*checkpoints.values(), *others], copy=[])
        write_text(folder / RUN_MARK, "")
    return False


def _holds(checkpoint_folder: Path, source: Origin) -> bool:
    path = checkpoint_folder / "state.pt"
    if path.resolve() == source.path.resolve():
        return True
    try:
        fingerprint = checkpoint.fingerprint(checkpoint.read(path))
    except checkpoint.Damaged:
        return False
    return "model" in source.saved and fingerprint == checkpoint.fingerprint(source.saved)


def _logged_losses(folder: Path) -> dict[int, float | None]:
    path = folder / "metrics.jsonl"
    records = (record for _, record in read_records(path)) if path.exists() else ()
    return {record["step"]: record.get("loss") for record in records if "split" not in record}


def _set_aside(folder: Path, move: list[Path], copy: list[Path]) -> None:
    console.log.info(f"what {folder} held of an earlier run is kept in {ownership.set_aside(folder, move, copy)}")


def prepare(folder: Path) -> None:
    """Mark the folder as a run's, start train.log, and clear away what a killed launch was writing."""
    (folder / RUN_MARK).touch()
    console.log_to(ownership.place_for(folder / "train.log"))
    ownership.remove_leftovers(folder)


def begin(folder: Path, fresh: bool) -> None:
    """For an evaluation: start train.log, and write config.yaml. If `fresh`, also the environment and the code."""
    prepare(folder)
    ownership.remove(folder, "summary.json")  # it would describe an earlier launch
    provenance.write_without_record(folder, fresh)


def write_summary(summary: dict[str, Any]) -> None:
    if g.workers.is_main and g.logdir:
        write_text(g.logdir / "summary.json", to_json(summary, indent=1) + "\n")


def flattened(summary: dict[str, Any]) -> dict[str, Any]:
    """With valid_loss and so on in place of the records "valid" and "test", if they are of its step."""
    summary = dict(summary)
    for split in ("valid", "test"):
        record = summary.pop(split, None)
        if record and record["step"] == summary["step"]:
            summary |= {f"{split}_{name}": value for name, value in record.items() if name not in ("step", "split")}
    return summary


def conclude(summary: dict[str, Any]) -> None:
    """Write summary.json, and say the fingerprint."""
    write_summary(flattened(summary))
    console.log.info(f"fingerprint {summary['fingerprint']}")

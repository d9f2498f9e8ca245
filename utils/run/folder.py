"""A run's folder: making it, holding it, and the files that describe the run."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .. import g
from ..config import yamlfile
from ..config.flags import FLAGS
from ..config.parse import recorded
from ..errors import Refusal
from ..files import write_text
from ..text.sources import RUN_MARK
from . import checkpoint, code, console, environment
from .metrics import to_json
from .saver import SCRATCH

OURS = "config.yaml", "code", "environment.json", "metrics.jsonl", "summary.json", "runs"
LOCK = ".lock"
held: set[Path] = set()


def new_folder() -> Path:
    """mkdir succeeds for one process only, so simultaneous launches get different names."""
    Path("out").mkdir(exist_ok=True)
    for n in itertools.count(1):
        now = time.strftime("%Y%m%d-%H%M%S")
        folder = Path("out", now if n == 1 else f"{now}-{n}")
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def check_unused(folder: Path, resume: bool) -> None:
    checkpoints, mark = checkpoint.in_folder(folder), folder / RUN_MARK
    taken = [name for name in OURS if (folder / name).exists()]
    if not resume and (checkpoints or (taken and mark.exists())):
        raise Refusal(f"{folder} already holds a run. Add --resume to go on with it, or give another --logdir.")
    if not checkpoints and taken and not mark.exists():
        raise Refusal(f"a run would overwrite {', '.join(taken)} in {folder}. Give another --logdir.")
    if not checkpoints and mark.exists() and mark.stat().st_size:
        raise Refusal(f"the checkpoints of {folder} are gone. Restore one, or start in another --logdir.")


@contextmanager
def claimed(must_be_unused: bool = False) -> Iterator[None]:
    """Set g.logdir, and lock it. The lock dies with its process. If nothing gets written, nothing is left."""
    made: list[Path] = []
    locks = []

    def claim() -> str:
        folder = Path(g.args.logdir).expanduser() if g.args.logdir else g.logdir
        try:
            needed = [folder / LOCK, folder, *folder.parents] if folder else [Path("out")]
            made.extend(path for path in needed if not path.exists())
            if folder is None:
                folder = new_folder()
                made[:0] = folder / LOCK, folder
            folder.mkdir(parents=True, exist_ok=True)
            if folder.resolve() not in held:
                lock = FileLock(folder / LOCK)
                lock.acquire(blocking=False)
                locks.append((lock, folder.resolve()))
                held.add(folder.resolve())
        except Timeout:
            made.clear()
            raise Refusal(f"another run is live in {folder}. Stop it first, or give another --logdir.") from None
        except OSError as error:
            raise Refusal(f"the run's folder cannot be made: {error}. Give another --logdir.") from None
        if must_be_unused:
            check_unused(folder, g.args.resume)
        return str(folder)

    try:
        g.logdir = Path(g.workers.on_main(claim))
        yield
    finally:
        for lock, folder in locks:
            if not (folder / RUN_MARK).exists():
                for path in made:
                    with suppress(OSError):
                        if path.is_dir():
                            path.rmdir()
                        else:
                            path.unlink()
            lock.release()
            held.discard(folder)


def begin(folder: Path, fresh: bool) -> None:
    """Start train.log, and write config.yaml. At a run's start, also its environment and code."""
    (folder / RUN_MARK).touch()
    console.log_to(folder / "train.log")
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    shutil.rmtree(folder / SCRATCH, ignore_errors=True)
    (folder / "summary.json").unlink(missing_ok=True)  # it would describe an earlier launch

    options = g.state.about["options"]
    given = {k: v for k, v in options.items() if v is not None and (v is not False or FLAGS[k].default)}
    derived = {k: v for k, v in recorded(g.options).items() if v != options[k] and v != []}
    write_text(folder / "config.yaml", yamlfile.dump(given, derived))
    if fresh or not (folder / "environment.json").exists():
        described = g.state.about["environment"] | environment.provenance()
        write_text(folder / "environment.json", json.dumps(described, indent=1) + "\n")
    copies, scratch = folder / "code", folder / ".code"
    if (fresh or not copies.exists()) and copies.resolve() != environment.ROOT:
        shutil.rmtree(scratch, ignore_errors=True)
        code.copy(scratch)
        shutil.rmtree(copies, ignore_errors=True)
        scratch.rename(copies)


def write_summary(summary: dict[str, Any]) -> None:
    if g.workers.is_main and g.logdir:
        write_text(g.logdir / "summary.json", to_json(summary, indent=1) + "\n")


def conclude(summary: dict[str, Any]) -> None:
    """Write summary.json, with the records "valid" and "test" if they are of its step, and say the fingerprint."""
    summary = dict(summary)
    for split in ("valid", "test"):
        record = summary.pop(split, None)
        if record and record["step"] == summary["step"]:
            summary |= {f"{split}_{name}": value for name, value in record.items() if name not in ("step", "split")}
    write_summary(summary)
    console.log.info(f"fingerprint {summary['fingerprint']}")

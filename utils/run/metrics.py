"""metrics.jsonl and TensorBoard. Both hold each step once, however often the run was resumed."""

import html
import json
import math
import os
import re
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c
from tensorboardX.summary import text as text_summary

from ..errors import Failure
from ..files import sync
from .console import printable

Record = dict[str, Any]
Entries = Iterator[tuple[int, int, str]]  # of a log file: where each whole entry ends, its step, and its split or tag


def plain_record(value: Any, finite: bool = False) -> Any:
    """With Python's numbers and lists in place of the tensors and arrays that an edit may have put in."""
    if hasattr(value, "tolist") and hasattr(value, "shape"):
        value = value.item() if math.prod(value.shape) == 1 else value.tolist()
    if isinstance(value, dict):
        return {key: plain_record(item, finite) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_record(item, finite) for item in value]
    return None if finite and isinstance(value, float) and not math.isfinite(value) else value


def to_json(record: Record, **layout: Any) -> str:
    """JSON has no inf or nan: they become null. Any other value that it has no form for becomes text."""
    return json.dumps(plain_record(record, finite=True), default=str, **layout)


def scalars(record: Record) -> dict[str, float]:
    """A line's numbers, as TensorBoard and wandb name them: <split>/<name>."""
    split = record.get("split", "train")
    return {f"{split}/{k}": float(v) for k, v in record.items() if k != "step" and isinstance(v, int | float)}


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each whole line of a metrics file, and where it ends."""
    with open(path, "rb") as file:
        for line in iter(file.readline, b""):
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if line.endswith(b"\n") and isinstance(record, dict) and "step" in record:
                yield file.tell(), record


def _with_crc(data: bytes) -> bytes:
    """An event file is a series of records: an Event's length in 8 bytes, its CRC, the Event, its CRC.

    tensorboardX has no reader, and rewind() needs to know where each record ends. Its RecordWriter is no help either:
    it buffers, its flush() costs an fsync, and it empties the file on opening, so it cannot go on after close().
    """
    return data + struct.pack("<I", masked_crc32c(data))


def _event_entries(path: Path) -> Entries:
    """Up to the first record that a kill or a power cut has spoilt."""
    with open(path, "rb") as file, suppress(DecodeError):
        while len(header := file.read(12)) == 12 and header == _with_crc(header[:8]):
            (size,) = struct.unpack("<Q", header[:8])
            body = file.read(size + 4)
            if len(body) < size + 4:
                return
            event = Event.FromString(body[:size])
            yield file.tell(), event.step, event.summary.value[0].tag if event.summary.value else "train"


def _event_files(logdir: Path) -> list[Path]:
    """Only ours, whose names end with the time. A user's own SummaryWriter puts a host's name after that."""
    paths = logdir.glob("runs/*/events.out.tfevents.*")
    return [path for path in paths if re.search(r"s\.\d+\.\d{6}$", path.name)]


class Metrics:
    """Written without buffers or threads, so that a record survives a kill once write() has returned.

    tensorboardX's SummaryWriter queues events in a thread that its flush() does not wait for.
    """

    def __init__(self, logdir: Path | None) -> None:
        """With no folder, as on all workers but the first, nothing is written."""
        self.logdir = logdir
        self.files: dict[Path, BinaryIO] = {}
        self.on_record: Callable[[Record], None] = lambda record: None  # gets each line, as for wandb
        if logdir:
            # A new file for each launch: a running TensorBoard reads on from where it was in an old one.
            folders = [path.parent for path in _event_files(logdir)]
            folder = folders[0] if folders else logdir / "runs" / (logdir.absolute().name or "run")
            self.lines = logdir / "metrics.jsonl"
            self.events = folder / f"events.out.tfevents.{time.time():.6f}"

    def rewind(self, step: int, evaluated: int) -> None:
        """Cut off what was logged after the state that the run goes on from. It will be logged again."""

        def will_be_logged_again(entry_step: int, split: str) -> bool:
            if entry_step != step:
                return entry_step > step
            if step == 0 or split == "test":  # a fresh start keeps nothing, and the test split is scored at the end
                return True
            return split == "valid" and evaluated != step  # the checkpoint does not include this evaluation

        def cut(path: Path, entries: Entries) -> None:
            size = 0
            for end, entry_step, name in entries:
                if will_be_logged_again(entry_step, name.partition("/")[0]):  # valid/books is a part of valid
                    break
                size = end
            if size < path.stat().st_size:
                os.truncate(path, size)
                sync(path)

        if self.logdir:
            self.lines.touch()
            lines = read_records(self.lines)
            cut(self.lines, ((end, line["step"], str(line.get("split", "train"))) for end, line in lines))
            for path in _event_files(self.logdir):
                cut(path, _event_entries(path))
                if not path.stat().st_size:
                    path.unlink()

    def write(self, record: Record) -> None:
        """Every number in the record also goes to TensorBoard. An evaluation's parts come first."""
        if self.logdir:
            record = plain_record(record)
            if "split" in record and "parts" in record:
                for part in record.pop("parts"):
                    self.write(part)
            self.append(self.lines, to_json(record).encode() + b"\n")
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars(record).items()]
            self.write_event(Event(step=record["step"], summary=Summary(value=values)))
            self.on_record(record)

    def write_text(self, tag: str, step: int, text: str) -> None:
        if self.logdir:  # TensorBoard reads text as Markdown, but not inside <pre>
            self.write_event(Event(step=step, summary=text_summary(tag, f"<pre>{html.escape(printable(text))}</pre>")))

    def write_event(self, event: Any) -> None:
        if not self.events.exists() and not event.file_version:
            self.events.parent.mkdir(parents=True, exist_ok=True)
            self.write_event(Event(file_version="brain.Event:2"))
        event.wall_time = time.time()
        body = event.SerializeToString()
        self.append(self.events, _with_crc(struct.pack("<Q", len(body))) + _with_crc(body))

    def append(self, path: Path, data: bytes) -> None:
        try:
            if path not in self.files:
                self.files[path] = open(path, "ab", buffering=0)  # noqa: SIM115 (close() does it)
            while data:  # an unbuffered write may take only a part
                written = self.files[path].write(data)
                data = data[written:]
        except OSError as error:
            raise Failure(f"{path} cannot be written: {error.strerror}. Free some disk space, then resume.") from None

    def sync(self) -> None:
        """Put the logs on the disk, so that after a power cut no checkpoint is ahead of them."""
        for path in list(self.files):
            sync(path)

    def close(self) -> None:
        while self.files:
            self.files.popitem()[1].close()

"""--profile: a trace of three steps."""

import tempfile
from pathlib import Path

import torch

from .. import g, ownership
from ..files import atomic
from .console import log
from .options import progress


def start_profiler(logdir: Path) -> torch.profiler.profile:
    def write(profiler: torch.profiler.profile) -> None:
        path = ownership.place_for(logdir / "trace.json")
        with tempfile.TemporaryDirectory() as scratch, atomic(path) as file:  # torch takes only UTF-8 names
            profiler.export_chrome_trace(f"{scratch}/trace.json")
            file.write(Path(scratch, "trace.json").read_bytes())
        log.info(f"wrote {path}; Perfetto and chrome://tracing open it")

    done, total = progress()
    total = min(total, g.options.stop_at_step or total)
    skipped = min(2, max(0, total - done - 1))  # the first steps are not typical
    schedule = torch.profiler.schedule(wait=0, warmup=skipped, active=3, repeat=1)
    profiler = torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True)
    profiler.preset_metadata_json("source", f'"{ownership.SIGNATURE}"')
    profiler.start()
    return profiler

"""A random history of a run: kills, changed options, commands, damage and divergence, among the user's own files.

The model is a list of changes to the options. After each event the run must agree with one that has had those changes
and has never stopped. tests/test_histories.py runs a few histories, and soak.py many.
"""

import json
import random
import shlex
import signal
from collections import Counter
from pathlib import Path
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from utils.ownership import RECORD, SCRATCH
from utils.run import checkpoint
from utils.run.metrics import read_records

from .common import ROOT, summary
from .victim import Changes, Strike, launch

MODEL = "--n_layer=1 --n_head=2 --tgt_len=16 --batch_size=4 --dropout=0.1 --device=cpu"
# Flags and workers. Every third history has two threads, and tensors large enough for torch to split between them.
KINDS = ("--d_model=16 --threads=1", 1), ("--d_model=128 --threads=2", 1), ("--d_model=16 --threads=1", 2)
RUN = "--warmup_steps=3 --eval_interval=5 --max_eval_steps=2 --max_new_tokens=2 --keep=2 --spike_limit=999"
FIRST: dict[str, Any] = {"lr": 0.01, "clip": 0.25, "scheduler": "cosine", "max_steps": 16}
CHOICES: dict[str, list[Any]] = {"lr": [0.02, 0.005, 0.001], "clip": [0.1, 1.0], "scheduler": ["constant", "linear"]}
USERS_FILES = "notes.md", "train.log", "trace.json", ".code/mine.py", ".mine.partial", ".mine.7.partial", "merged/a"
EVENTS = {"resume": 5, "change": 4, "plant_some": 2, "use": 2, "damage": 2, "diverge": 1}  # and their weights
CUT = 999  # the bytes that are left of a damaged checkpoint


def _lines(logdir: Path) -> list[dict[str, Any]]:
    path = logdir / "metrics.jsonl"
    return [record for _, record in read_records(path)] if path.exists() else []


class History:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.rng = folder, random.Random(seed)
        self.tally: Counter[str] = Counter()
        self.changes: Changes = [(0, name, value) for name, value in FIRST.items()]
        self.planted: dict[Path, bytes] = {}
        self.references: dict[str, tuple[Path, list[str]]] = {}
        self.first_step = 0  # of the present folder, which a rollback replaces
        self.logdir = folder / self.rng.choice(["run", "texts"])  # the second is the data's own folder
        self.plant(folder / "texts/a.txt", (ROOT / "data/train.txt").read_bytes())
        self.flags = [*MODEL.split(), *RUN.split(), f"--data={folder}/texts/*.txt", f"--cache_dir={folder}/cache"]
        size, self.workers = KINDS[seed % len(KINDS)]
        self.flags += [f"--optim={self.rng.choice(['lamb', 'adam'])}", *size.split()]

    def run(self, n_events: int) -> Counter[str]:
        """Raises AssertionError if an invariant breaks."""
        self.plant_some()
        first = [f"--{name}={value}" for name, value in FIRST.items()]
        self.begin([*self.flags, *first, f"--save_interval={self.rng.choice([0, 1, 3])}"])
        for event in self.rng.choices(list(EVENTS), list(EVENTS.values()), k=n_events):
            getattr(self, event)()
            self.check()
        self.finish()
        return self.tally

    # What happens to a run.

    def begin(self, flags: list[str]) -> None:
        """Until the folder has a record, only the whole command can say what the run is."""
        while not (self.logdir / RECORD).exists():
            self.train([*flags, f"--logdir={self.logdir}", "--resume"])
        self.check()

    def resume(self, *flags: str) -> tuple[int | None, str]:
        return self.train(["--resume", f"--logdir={self.logdir}", *flags])

    def change(self, **values: Any) -> None:
        if not values:
            name = self.rng.choice([*CHOICES, "max_steps"])
            values = {name: self.rng.choice(CHOICES.get(name) or [self.latest("max_steps") + 7])}
        while not (self.logdir / "config.yaml").exists():  # until the run has begun, a change has no step to hold from
            self.resume()
        self.hold_from(self.saved_step(), {name: value for name, value in values.items() if value != self.latest(name)})
        # A launch that is killed before it names its folder may or may not have been recorded, so it is made again.
        while "the run's folder is" not in self.resume(*(f"--{name}={value}" for name, value in values.items()))[1]:
            pass
        self.tally["changes of options"] += 1

    def diverge(self) -> None:
        """Ruin the run, and obey what it says."""
        self.change(max_steps=self.latest("max_steps") + 12, scheduler="constant", lr=self.rng.choice([1e3, 1e9]))
        ruined_at = max(step for step, name, _ in self.changes if name == "lr")
        code, said = self.resume()
        while code != 1:
            assert code != 0, said
            code, said = self.resume()
        self.check()
        command = said.rpartition("To go on: ")[2].splitlines()[0]
        advised = shlex.split(command[command.index("--config=") :], comments=True)
        values = dict(flag.removeprefix("--").split("=") for flag in advised if "=" in flag)
        assert values.get("load_state_fn") or not ruined_at, said
        if healthy := values.get("load_state_fn"):
            path = Path(healthy) / "state.pt" if Path(healthy).is_dir() else Path(healthy)
            assert checkpoint.read(path)["step"] == ruined_at, said
        self.hold_from(ruined_at, {name: type(FIRST[name])(values[name]) for name in FIRST if name in values})
        self.logdir, self.first_step = Path(values["logdir"]), ruined_at
        self.begin(advised)
        self.tally["divergences and rollbacks"] += 1

    def damage(self) -> None:
        good = self.good_checkpoints()
        if len(good) > 1 and not any(good[-1] in path.parents for path in self.planted):
            (good[-1] / "state.pt").write_bytes((good[-1] / "state.pt").read_bytes()[:CUT])
            self.tally["damaged checkpoints"] += 1

    def use(self) -> None:
        if not checkpoint.in_folder(self.logdir):
            return
        names = "checkpoint-*/state.pt", "metrics.jsonl", "config.yaml", "summary.json", RECORD
        before = {path: path.read_bytes() for name in names for path in self.logdir.glob(name)}
        export = [f"--init_from={self.logdir}", f"--export={self.logdir}/export{self.rng.random()}"]
        code, said = self.launch(self.rng.choice([["--eval", f"--logdir={self.logdir}"], export]), events=8, workers=1)
        assert code != 1, said
        assert before == {path: path.read_bytes() for name in names for path in self.logdir.glob(name)}
        self.tally["evaluations and exports"] += 1

    def plant(self, path: Path, content: bytes) -> None:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            self.planted[path] = content

    def plant_some(self) -> None:
        places = [self.logdir / name for name in USERS_FILES]
        places += [folder / "notes.md" for folder in self.good_checkpoints()]
        places += [runs / "mine/events.out.tfevents.1.host" for runs in self.logdir.glob("runs")]
        for path in self.rng.sample(places, 3):
            self.plant(path, b"the user's " + self.rng.randbytes(8))

    def finish(self) -> None:
        code, said = launch(["--resume", f"--logdir={self.logdir}"], self.folder, workers=self.workers)
        assert code == 0, said
        self.check()
        unbroken, _ = self.reference()
        repeat = [f"--config={self.logdir}/config.yaml", f"--logdir={self.folder}/repeat"]
        code, said = launch(repeat, self.folder, workers=self.workers)
        assert code == 0, said
        for logdir in (self.logdir, self.folder / "repeat"):
            assert summary(logdir)["fingerprint"] == summary(unbroken)["fingerprint"], logdir
            assert summary(logdir)["exact"], logdir
            assert self.own(_lines(logdir)) == self.own(_lines(unbroken)), logdir
        (events,) = (folder for folder in self.logdir.glob("runs/*") if folder.name != "mine" and any(folder.iterdir()))
        board = EventAccumulator(str(events), {"scalars": 0}, purge_orphaned_data=False).Reload()
        steps = [event.step for event in board.Scalars("train/loss")]
        assert steps == list(range(self.first_step + 1, summary(unbroken)["step"] + 1))

    # Launching.

    def train(self, argv: list[str]) -> tuple[int | None, str]:
        code, said = self.launch(argv, events=self.rng.choice([25, 60, 150]), workers=self.workers)
        assert code != 1 or "To go on: " in said, said
        return code, said

    def launch(self, argv: list[str], events: int, workers: int) -> tuple[int | None, str]:
        number = signal.SIGKILL if self.rng.random() < 0.9 else signal.SIGTERM
        strike = Strike(number, self.rng.randint(1, events), self.rng.choice([0, self.rng.uniform(0, 0.02)]))
        if workers > 1 and self.rng.random() < 0.3:  # the second worker writes nothing, so its events are steps
            strike = strike._replace(rank=1, event=strike.event // 8 + 1)
        code, said = launch(argv, self.folder, strike, workers=workers)
        assert code in (0, 1, -number, 128 + number) and "Traceback" not in said, f"exit {code}\n{said}"
        if code == -signal.SIGKILL:
            self.tally["kills"] += 1
            self.tally[f"kills {self.moment(argv, said)}"] += 1
            self.tally["kills on two workers"] += workers == 2
            self.tally["kills on two threads"] += "--threads=2" in self.flags
        self.tally["resumes that proved themselves"] += "this resume is exact" in said
        self.tally["resumes with no step to compare with"] += "no step to compare with" in said
        return code, said

    def moment(self, argv: list[str], said: str) -> str:
        if "--resume" not in argv:
            return "of an evaluation or an export"
        if "the run's folder is" not in said:
            return "while starting, or proving the resume"
        if (self.logdir / SCRATCH).exists():
            return "during a save"
        return "elsewhere" if checkpoint.in_folder(self.logdir) else "before the first checkpoint"

    # The model.

    def latest(self, name: str) -> Any:
        return [value for _, other, value in self.changes if other == name][-1]

    def hold_from(self, step: int, values: dict[str, Any]) -> None:
        self.changes = [(at, name, value) for at, name, value in self.changes if name not in values or at < step]
        self.changes += [(step, name, value) for name, value in values.items()]

    def saved_step(self) -> int:
        found = checkpoint.newest_good(self.logdir)
        return found[1]["step"] if found else self.first_step

    def good_checkpoints(self) -> list[Path]:
        folders = checkpoint.in_folder(self.logdir).values()
        return [folder for folder in folders if (folder / "state.pt").stat().st_size > CUT]

    def own(self, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [line for line in lines if line["step"] > self.first_step]

    def reference(self) -> tuple[Path, list[str]]:
        """The folder of the run that never stopped, and its fingerprint after each step."""
        if (key := str(self.changes)) not in self.references:
            logdir, fingerprints = self.folder / f"unbroken{len(self.references)}", self.folder / "fingerprints"
            fingerprints.write_bytes(b"")
            launch([*self.flags, f"--logdir={logdir}"], self.folder, changes=self.changes, workers=self.workers)
            self.references[key] = logdir, [json.loads(line) for line in fingerprints.read_text().splitlines()]
        return self.references[key]

    def check(self) -> None:
        for path, content in self.planted.items():
            assert path.read_bytes() == content, path
        unbroken, fingerprints = self.reference()
        steps = [line for line in self.own(_lines(self.logdir)) if "split" not in line]
        expected = [line for line in self.own(_lines(unbroken)) if "split" not in line]
        assert steps == expected[: len(steps)], (self.logdir, self.changes)
        if found := checkpoint.newest_good(self.logdir):
            assert checkpoint.fingerprint(found[1]) == fingerprints[found[1]["step"]], (found[0], self.changes)
            assert len(steps) >= found[1]["step"] - self.first_step
            assert all((folder / "state.pt").stat().st_size == CUT for folder in found[2]), "a kill did damage"

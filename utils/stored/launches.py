"""The launches of a run that began without launches.jsonl, as the first release's did, or that has lost the file."""

import hashlib
import itertools
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..config.flags import FLAGS, STRETCHED
from ..config.options import OF_PARENT, Options, convert, defaults, refuse
from ..config.yamlreader import read_config
from ..errors import Refusal
from .migrate import as_first_release, format_of, with_old_defaults

Entry = dict[str, Any]


def completed(recorded: list[Entry], checkpoints: Iterable[Options], config: Path) -> list[Entry]:
    """The `recorded` launches, after those that the checkpoints tell of, which are marked as `inferred`.

    A checkpoint has the options of the launch that saved it, and the steps of all resumes before it. So a lone one
    with resumes [10, 20] describes the launch at step 20. The options of those at 0 and 10 are `guessed`.
    """
    known: dict[int, Entry] = {}
    steps = {0}
    for saved in checkpoints:
        if not recorded or saved["step"] <= recorded[0]["step"]:
            steps.update(saved["resumes"])
            launch = _launch_that_saved(saved)
            known[launch["step"]] = launch
    if not (known or recorded):
        return [_pending(config)] if config.exists() else []
    if not recorded and _agrees(config, known[max(known)]["options"]):
        known[max(known)]["config"] = [hashlib.sha256(config.read_bytes()).hexdigest()[:12]]

    launches: list[Entry] = []
    nearest = [*known.values(), *recorded][0]
    for step in sorted(steps):
        nearest = known.get(step, nearest)
        launches.append(nearest | {"step": step, "evaluated": step, "inferred": True, "guessed": step not in known})
    launches += recorded
    last = launches[-1]["options"]
    launches[-1]["options"] = last | {"earlier_options": _history(list(known.values()), last.get("earlier_options"))}
    return launches


def _launch_that_saved(saved: Options) -> Entry:
    options = saved["options"]
    return {
        "step": max(saved["resumes"], default=0),
        "workers": saved["environment"]["workers"],
        "code": [],
        "code_folder": "code",
        "environment": {key: value for key, value in saved["environment"].items() if not key.startswith("code")},
        "data": saved["data"]["splits"],
        "options": options,
        "derived": {name: value for name, value in saved["resolved"].items() if value != options[name]},
    }


def _history(known: list[Entry], recorded: list[Options] | None) -> list[Options] | None:
    """--earlier_options, with the changes that resumes made before there was such a flag."""
    unrecorded, recorded = [], recorded or []
    for before, after in itertools.pairwise(known):
        was, now = (launch["options"] | _micro_batch_size(launch) for launch in (before, after))
        changed = {name: was[name] for name in STRETCHED if was[name] != now[name]}
        if changed and all(after["step"] < stretch["until_step"] for stretch in recorded):
            unrecorded.append({"until_step": after["step"]} | changed)
    return FLAGS["earlier_options"].kind(unrecorded + recorded)


def _micro_batch_size(launch: Entry) -> Options:
    return {"micro_batch_size": (launch["options"] | launch["derived"])["micro_batch_size"]}


def _options_in(config: Path) -> Options:
    problems: list[str] = []
    options = convert({name: value for name, value in read_config(str(config)).items() if name in FLAGS}, problems)
    refuse([f"{config}: {problem}" for problem in problems])
    return with_old_defaults(options, format_of(config.read_bytes()))


def _agrees(config: Path, options: Options) -> bool:
    with suppress(Refusal):
        return all(value == options.get(name) for name, value in _options_in(config).items())
    return False


def _pending(config: Path) -> Entry:
    """A run without a checkpoint has its options only in config.yaml."""
    options = defaults() | _options_in(config)
    text = config.read_bytes()
    if b"\n# Derived:\n# " in text and b"reader_version" not in text:  # the first release had set it up
        options |= as_first_release(options)
    return {"step": 0, "pending": {name: options[name] for name in OF_PARENT}, "options": options}

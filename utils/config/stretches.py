"""--earlier_options: the history of a run whose resumes have changed its options.

A run's options are always its latest ones, and --earlier_options says how they differed before. For example,
[{until_step: 20, lr: 0.01}] means that the first 20 steps had that rate. So one config describes the whole run.
A "stretch" is one entry of that list: a range of steps in which no option changed.
"""

from collections.abc import Iterator
from typing import Any

from ..errors import Refusal
from . import weights
from .code import is_code
from .flags import FLAGS, STRETCH_END, STRETCHED
from .options import absolute

_Options = dict[str, Any]


def ahead(options: _Options, step: int) -> list[_Options]:
    """The earlier stretches that a run at this step has yet to finish."""
    return [stretch for stretch in options.get("earlier_options") or () if stretch["until_step"] > step]


def going_back(options: _Options, step: int) -> Iterator[_Options]:
    """The options of each stretch that lies ahead of the step, from the last one to the next."""
    for stretch in reversed(ahead(options, step)):
        options = dict(options)
        for name in stretch.keys() - set(STRETCH_END):
            options[name] = None if stretch[name] is None else FLAGS[name].kind(stretch[name])
        yield options


def in_force(options: _Options, step: int) -> _Options:
    """The options for the step that follows `step` others."""
    return dict([options, *going_back(options, step)][-1])


def without(stretches: list[_Options], names: set[str]) -> list[_Options]:
    """The stretches without these options, whose latest values then hold throughout."""
    rest = [{name: value for name, value in stretch.items() if name not in names} for stretch in stretches]
    return [stretch for stretch in rest if stretch.keys() - set(STRETCH_END)]


def with_paths_of(now: _Options, options: _Options) -> _Options:
    """The options with their sources, and a user's schedule, where they are `now`. A move is no change."""
    mix = now["mix"]
    if is_code(now.get("scheduler")) and is_code(options.get("scheduler")):
        options = options | {"scheduler": now["scheduler"]}
    earlier = [weights.relocated(stretch, mix) for stretch in options.get("earlier_options") or ()]
    return weights.relocated(options, mix) | {"earlier_options": earlier or None}


def with_absolute_paths(stretches: list[_Options] | None) -> list[_Options] | None:
    return stretches and [each | {"mix": absolute(each["mix"])} if "mix" in each else each for each in stretches]


def after_launch(before: _Options, now: _Options, step: int, resumed: bool, batches: int) -> list[_Options] | None:
    """The new value of --earlier_options, when a run that reached `step` with the options `before` goes on with `now`.

    `batches` is the number of batches that it has read.
    """
    before = with_paths_of(now, before)
    now = with_paths_of(now, now)
    now = now | {name: before[name] for name in STRETCHED if now[name] == "auto"}  # tuned already
    future = ahead(now, step)
    if resumed:  # what a resume changes holds from here on, also in the stretches still to come
        future = without(future, {name for name in STRETCHED if now[name] != before[name]})

    old = in_force(before, step - 1)
    new = in_force(now | {"earlier_options": future}, step)
    past = [stretch for stretch in before["earlier_options"] or () if stretch["until_step"] < step]
    changed = {name: old[name] for name in STRETCHED if old[name] != new[name]}
    if changed and step > 0:
        if "mix" in changed and old["mix"] is None:
            raise Refusal(
                "--mix cannot replace the data of a run that began without it. "
                "Leave it out, or start a new run from these weights with --init_from."
            )
        end = {"until_step": step}
        if "mix" in changed and batches != step:  # a mix counts batches, and a plateau has enlarged the steps
            end["until_batch"] = batches
        past.append(end | changed)
    return FLAGS["earlier_options"].kind(past + future)

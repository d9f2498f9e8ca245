"""The options of a run that resumes have changed. Each change begins a new stretch of steps.

A run's options are always its latest ones. --earlier_options says how they differed before:
[{until_step: 20, lr: 0.01}] means that the first 20 steps had that rate. So one config describes the whole run.
"""

from typing import Any

from .flags import FLAGS, STRETCHED

_Options = dict[str, Any]


def ahead(options: _Options, step: int) -> list[_Options]:
    """The earlier stretches that a run at this step has yet to finish."""
    return [stretch for stretch in options.get("earlier_options") or () if stretch["until_step"] > step]


def in_force(options: _Options, step: int) -> _Options:
    """The options for the step that follows `step` others."""
    options = dict(options)
    for stretch in reversed(ahead(options, step)):
        for name in stretch.keys() - {"until_step"}:
            options[name] = None if stretch[name] is None else FLAGS[name].kind(stretch[name])
    return options


def without(stretches: list[_Options], names: set[str]) -> list[_Options]:
    """So that the latest values of these options hold throughout."""
    rest = [{name: value for name, value in stretch.items() if name not in names} for stretch in stretches]
    return [stretch for stretch in rest if len(stretch) > 1]


def after_launch(before: _Options, now: _Options, step: int, resumed: bool) -> list[_Options] | None:
    """--earlier_options, once a launch with the options `now` goes on from `step`, reached with those `before`."""
    now = now | {name: before[name] for name in STRETCHED if now[name] == "auto"}  # tuned already
    future = ahead(now, step)
    if resumed:  # what it changes holds from here on
        future = without(future, {name for name in STRETCHED if now[name] != before[name]})

    old = in_force(before, step - 1)
    new = in_force(now | {"earlier_options": future}, step)
    past = [stretch for stretch in before["earlier_options"] or () if stretch["until_step"] < step]
    changed = {name: old[name] for name in STRETCHED if old[name] != new[name]}
    if changed and step > 0:
        past.append({"until_step": step} | changed)
    return FLAGS["earlier_options"].kind(past + future)

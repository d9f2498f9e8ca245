"""--eval --tasks: EleutherAI's lm-evaluation-harness, on the model in g.state."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from .. import g
from ..errors import Failure, Refusal, located, require
from ..run import evaluation
from ..run.console import show_table

Results = dict[str, dict[str, float | None]]  # task -> metric -> value


def find_tasks(o: Namespace) -> Any:
    """A TaskManager that has all of --tasks. The built-in tasks take seconds to index, so --tasks_dir comes first."""
    if g.workers.size > 1:
        raise Refusal("--tasks runs in one process. Start it with python, not torchrun.")
    if o.tasks_dir and not Path(o.tasks_dir).is_dir():
        raise Refusal(f"--tasks_dir={o.tasks_dir} is not a folder. Name the folder that has the tasks' .yaml files.")
    lm_eval_tasks = require("lm_eval.tasks", "tasks", "--tasks")
    manager = lm_eval_tasks.TaskManager(include_path=o.tasks_dir, include_defaults=False)
    if not set(o.tasks) <= set(manager.all_subtasks):
        manager = lm_eval_tasks.TaskManager(include_path=o.tasks_dir)
    for name in o.tasks:
        if name not in manager.all_tasks:
            raise Refusal(
                f"--tasks: there is no task {name}. `lm-eval ls tasks` lists the harness's. One of your own "
                "needs a valid .yaml file in --tasks_dir, with that name as its `task`."
            )
    return manager


def run_tasks(manager: Any) -> Results:
    from lm_eval.evaluator import simple_evaluate

    from .harness import HarnessModel

    with evaluation.observing():
        model = HarnessModel()
        try:
            found = simple_evaluate(model, tasks=list(g.options.tasks), task_manager=manager, log_samples=False)
        except (Refusal, Failure):
            raise
        except Exception as error:  # a task's file, data and code can raise any type
            raise Refusal(f"--tasks: the harness fails with {located(error)}. Check the task and its data.") from None

    results = {task: _metrics(values) for task, values in found["results"].items()}
    _show(results)
    return results


def _metrics(values: dict[str, Any]) -> dict[str, float | None]:
    """The harness's keys are "metric,filter", where the filter may be "none"."""
    metrics: dict[str, float | None] = {"sample_len": None}  # first, because ownership.py recognises the file by it
    for name, value in values.items():
        if not isinstance(value, str | dict):
            metrics[name.removesuffix(",none")] = value
    return metrics


def _show(results: Results) -> None:
    rows = [["task", "metric", "value", "standard error"]]
    for task, metrics in results.items():
        for name, value in metrics.items():
            metric, comma, filter_ = name.partition(",")
            if name == "sample_len" or metric.endswith("_stderr") or value is None:
                continue
            error = metrics.get(f"{metric}_stderr{comma}{filter_}")
            rows.append([task, name, f"{value:.4f}", "-" if error is None else f"{error:.4f}"])
    show_table(rows)

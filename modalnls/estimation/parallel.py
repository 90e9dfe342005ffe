"""Independent tasks on shared data, run through whichever joblib backend is active."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from joblib import Parallel, delayed
from threadpoolctl import ThreadpoolController
from tqdm import tqdm

Outcome = TypeVar("Outcome")


def run_tasks(
    function: Callable[[Any, Any], Outcome],
    shared: Any,
    tasks: Sequence[Any],
    n_jobs: int | None = None,
    label: str | None = None,
) -> list[Outcome]:
    """Return `function(shared, task)` for each task, with a progress bar if there is a label."""
    calls = (delayed(_run)(function, shared, task) for task in tasks)
    outcomes = Parallel(n_jobs, return_as="generator")(calls)
    return list(tqdm(outcomes, label, len(tasks), leave=False, disable=label is None))


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def _run(function: Callable[[Any, Any], Outcome], shared: Any, task: Any) -> Outcome:
    # One thread a task spares the cores, and fixes the order of sums whatever the backend.
    with _thread_pools().limit(limits=1):
        return function(shared, task)
